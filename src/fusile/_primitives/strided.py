"""A call to a routine that reads its operands where they lie, and stores its results in any order of axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from fusile._core.array import Array, own
from fusile._core.primitive import Result
from fusile._fusion.evaluation import evaluate, origin, pending_copy
from fusile._fusion.graph import Node, View
from fusile._fusion.layout import (
    Shape,
    c_strides,
    channels_last,
    memory_order,
    picked,
    span,
    strides_in_order,
)
from fusile._fusion.operations import OperandWindow
from fusile._fusion.procedures import procedure
from fusile._primitives.routines import allocate
from fusile._runtime import Engine, Memory
from fusile._runtime.protocol import ROW_ALIGNMENT, Attention, Convolution, NativeCall, Routine, Strided
from fusile._runtime.substitutes import with_substitute
from fusile._sizes import pinned

#: Launches generated kernels that do what a spec says to its operands.
Generated: TypeAlias = Callable[[Engine, Any, list[OperandWindow]], None]


def in_rows(x: Array) -> View:
    """Where `x` lies, if its rows are dense and aligned and do not overlap. Otherwise a copy in C order."""
    base, (shape, strides, offset) = origin(x._value)
    steps = sorted((step, n) for step, n in zip(strides, shape, strict=True) if n > 1)
    reach = 1
    for step, n in steps:
        if step < reach or (step > 1 and step * x.dtype.itemsize % ROW_ALIGNMENT):
            return packed(x, tuple(range(x.ndim)))
        reach = step * n
    if (shape[-1] > 1 and strides[-1] != 1) or not _is_aligned(x, offset):
        return packed(x, tuple(range(x.ndim)))
    usual = zip(shape, strides, c_strides(shape), strict=True)
    return View(base, shape, tuple([step if n > 1 else plain for n, step, plain in usual]), offset)


def packed(x: Array, order: Shape) -> View:
    """Where `x` lies, if that is aligned and in that order with no gaps. Otherwise such a copy."""
    base, (shape, strides, offset) = origin(x._value)
    wanted = strides_in_order(shape, order)
    if _is_aligned(x, offset) and all(
        n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True)
    ):
        return View(base, shape, wanted, offset)
    source = View(base, picked(shape, order), picked(strides, order), offset)
    return View(pending_copy(source), shape, wanted, 0)


def is_channels_last(x: Array) -> bool:
    """Whether `x` lies so, or is being computed from an array that does."""
    value: Any = x._value
    while type(value) is Node:
        arrays = [arg for arg in value.args if isinstance(arg, Node | View) and arg.shape == x.shape]
        value = arrays[-1] if arrays else None
    return type(value) is View and memory_order(x.shape, value.strides) == channels_last(x.ndim)


def call(
    spec: Attention | Convolution,
    operands: Sequence[View],
    results: Sequence[tuple[Result, Shape]],
    now: bool,
    generated: Generated,
    around: Callable[[Engine, Routine, Any, list[Memory], list[Memory]], None] | None = None,
) -> list[Array]:
    """The routine's results, each stored in its order, and launched `now` or left pending.

    Like any new array they are in C order: one that is stored otherwise is given as a pending copy.
    `generated` serves if the library refuses the spec. `around` calls the routine among kernels of its own.
    """
    reads = [Strided(x.dtype, *pinned((x.shape, x.strides, x.offset))) for x in operands]
    writes = [Strided(x.dtype, *pinned((x.shape, strides_in_order(x.shape, order)))) for x, order in results]
    stored = [(picked(x.shape, order), x.dtype) for x, order in results]
    evaluate([x.base for x in operands])  # so that a model's layers all use the same plans
    spec = spec._replace(operands=(*reads, *writes))
    nodes = procedure(_launch, operands, stored, spec, generated, around, dense=False, natively=_natively)
    if now:
        evaluate(nodes)
    return [
        in_c_order(node, x.shape, order) for node, x, (_, order) in zip(nodes, writes, results, strict=True)
    ]


def in_c_order(node: Node, shape: Shape, order: Shape) -> Array:
    """The array of that shape whose axes the node has in that order."""
    if list(order) == sorted(order):
        return own(node)
    return own(pending_copy(View(node, shape, strides_in_order(shape, order), 0)))


@lru_cache(maxsize=512)
def _routine(engine: Engine, spec: Attention | Convolution, generated: Generated) -> Routine:
    def launch(memories: list[Memory]) -> None:
        generated(
            engine, spec, [OperandWindow(m, x[1:]) for m, x in zip(memories, spec.operands, strict=True)]
        )

    routine = engine.backend.routine(spec)
    assert routine is not None
    sizes = [(span(*x[1:])[1] + 1) * x.dtype.itemsize for x in spec.operands]
    return with_substitute(engine, routine, sizes, launch)


def _natively(engine: Engine, *arguments: Any) -> NativeCall | None:
    *layouts, spec, generated, around = arguments
    routine = _routine(engine, spec, generated)
    if around is not None or routine.native is None:
        return None
    further = [math.prod(x.shape) * x.dtype.itemsize for x in spec.operands[len(layouts) + 1 :]]
    return routine.native._replace(further_bytes=tuple(further))


def _launch(engine: Engine, *arguments: Any) -> list[Memory]:
    *places, spec, generated, around = arguments
    reads = [place.memory for place in places]
    writes = [allocate(engine, Result(x.shape, x.dtype)) for x in spec.operands[len(reads) :]]
    routine = _routine(engine, spec, generated)
    if around is None:
        engine.call(routine, reads + writes, reads, writes)
    else:
        around(engine, routine, spec, reads, writes)
    return writes


def _is_aligned(x: Array, offset: int) -> bool:
    return not offset * x.dtype.itemsize % ROW_ALIGNMENT
