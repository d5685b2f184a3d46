"""Writing down a thread's launches instead of making them.

While a thread records, its engines hand out placeholders for memory, and its launches and library calls
become steps. Nothing reaches a device, so there is nothing to read back. Other threads are not affected.
"""

from __future__ import annotations

import linecache
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias, cast

from fusile import _native
from fusile._native import Memory
from fusile._runtime.interrupts import scoped
from fusile._runtime.protocol import Routine

if TYPE_CHECKING:
    from fusile._runtime.engine import Engine
    from fusile._runtime.programs import Program
    from fusile._runtime.protocol import Extents


class Placeholder:
    """Stands where a `Memory` would. If it has `contents`, it starts out equal to them."""

    mark = pending_write = None

    def __init__(self, engine: Engine, nbytes: int, contents: Memory | None) -> None:
        self.engine = engine
        self.nbytes = nbytes
        self.contents = contents
        self.recorder = weakref.ref(local.recorder)

    @property
    def address(self) -> NoReturn:
        raise host_read_error("handing an array's memory to other code")

    handle = address

    def __repr__(self) -> str:
        return "<an array that exists only within a recording of fs.jit>"


class KernelCall(NamedTuple):
    program: Program
    grid: Extents
    group: Extents
    scalars: bytes
    overwritten: int


#: None is a copy from another device.
Work: TypeAlias = KernelCall | Routine | None


class RecordedStep(NamedTuple):
    engine: Engine
    work: Work
    operands: Sequence[Memory]
    reads: Sequence[Memory]
    writes: Sequence[Memory]


class Recorder:
    def __init__(self) -> None:
        self.steps: list[RecordedStep] = []
        self.refused_read: RuntimeError | None = None
        self.assumes_success = False  #: the function went on without learning whether `linalg` had failed

    def note(
        self,
        engine: Engine,
        work: Work,
        operands: Sequence[Memory],
        reads: Sequence[Memory],
        writes: Sequence[Memory],
    ) -> None:
        for memory in (*reads, *writes):
            if isinstance(memory, Placeholder) and memory.recorder() is not self:
                raise RuntimeError(
                    f"fs.jit: {memory} was used by another one. Return it, or make it outside."
                )
        self.steps.append(RecordedStep(engine, work, tuple(operands), tuple(reads), tuple(writes)))


class _Local(threading.local):
    recorder: Recorder | None = None
    runs_plain = False  #: a jitted function is running with no recording


local = _Local()


def placeholder(engine: Engine, nbytes: int, contents: Memory | None = None) -> Memory:
    return cast(Memory, Placeholder(engine, nbytes, contents))


def is_placeholder(memory: object) -> bool:
    return type(memory) is Placeholder


@scoped
def recording(recorder: Recorder | None) -> Iterator[None]:
    """Sends this thread's launches to `recorder`, or with None to the devices."""
    before, local.recorder = local.recorder, recorder
    _native.divert(+1)
    try:
        yield
    finally:
        _native.divert(-1)
        local.recorder = before


def is_inside_jit() -> bool:
    """Whether host reads are refused."""
    return local.recorder is not None or local.runs_plain


def users_frame() -> tuple[FrameType, int]:
    """The innermost frame that is not a library's, and the `stacklevel` at which the caller finds it."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("fusile", "numpy"):
        frame, level = frame.f_back, level + 1
    return frame, level


def host_read_error(what: str) -> RuntimeError:
    frame, _ = users_frame()
    filename, lineno = frame.f_code.co_filename, frame.f_lineno
    line = linecache.getline(filename, lineno, frame.f_globals).strip()
    error = RuntimeError(
        f"{what} cannot be replayed, so it is not allowed inside fs.jit.\n"
        f'  File "{filename}", line {lineno}\n    {line}\n'
        "Return the array and read it outside, or keep the decision on the device with fs.where."
    )
    if local.recorder:
        local.recorder.refused_read = error
    return error
