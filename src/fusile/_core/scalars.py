"""Loops over single elements, on a device whose memory is the host's.

An element is *at hand* if it is a constant, or lies in memory that no unfinished launch writes and no fault
has marked. `_native/graph/elements.c` then reads and writes it directly, so `a[i]` gives a constant, and a
short vector is copied with no launch. An op whose operands are all at hand gives a constant too, once it has
been used often enough to deserve a kernel of its own. That kernel is built from the op table like any other,
and is called as a plain function.

Whatever is not at hand stays pending and is launched as usual, with the same result. So does everything while
`fs.profile` or `fs.jit` is watching.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder
from fusile._compiler.op import Typed
from fusile._dtypes import DType
from fusile._errors import CompileError
from fusile._fusion.graph import Constant, Value
from fusile._native import running_loop
from fusile._runtime import Engine
from fusile._runtime.programs import Program
from fusile._runtime.streams import current_stream
from fusile._runtime.waiting import submitting

#: Those whose elements can be at hand.
DTYPES = (dt.float64, dt.float32, dt.bool_, *dt.SIGNED[::-1], *dt.UNSIGNED)
TYPES = tuple(dtype.type for dtype in DTYPES)


def entry(engine: Engine, typed: Typed, operands: Sequence[Value | Constant]) -> int:
    """The address of the op's kernel, or 0. An event loop does not wait for it to be compiled."""
    program = _program(engine, typed, tuple(x.dtype for x in operands))
    if running_loop() is None or program.job.poll(0):
        with suppress(CompileError):  # a launch of the op will report it
            program.open()
    return 0 if program.can_fault else program.entry


def catch_up(engine: Engine) -> None:
    """Waits for the current stream and raises none of its faults. An event loop does not wait."""
    if running_loop() is None and engine.failure is None:
        submitting.outside(current_stream()._lanes[engine].fence().block)


@cache
def _program(engine: Engine, typed: Typed, dtypes: tuple[DType, ...]) -> Program:
    b = Builder(typed.name, index=dt.int32, group=(1, 1, 1))
    out, *operands = [b.buffer(dtype) for dtype in (typed.output, *dtypes)]
    out[0] = typed.emit(b, [x[0] for x in operands])
    return engine.program(b.finish())
