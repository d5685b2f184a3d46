"""`roll`, as an elementwise read at a shifted position, so that a periodic stencil is one kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusile._algorithms.groups import position_type
from fusile._array import arguments, creation, recording
from fusile._array.arguments import Axes
from fusile._array.array import Array, own
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._fusion.evaluation import evaluate, locate, pending
from fusile._fusion.graph import Constant, Operand, Table, as_view, lock
from fusile._fusion.layout import c_strides, is_contiguous
from fusile._fusion.operations import Special

__all__ = ["roll"]


@dataclass(frozen=True)
class _Rolled:
    """(table, position, offset), then for each rolled axis (index, shift, the step back to its other end)."""

    name = "roll"
    cost = 4

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        table, position, offset, *axes = operands
        for index, shift, wrap in zip(axes[::3], axes[1::3], axes[2::3], strict=True):
            offset = offset + builder.select(index < shift, wrap, 0)
        return table[(position + offset).astype(builder.index)]


def roll(x: Any, /, shift: int | Sequence[int], axis: Axes = None) -> Array:
    """The elements moved `shift` places along `axis`. Those that leave at one end come in at the other."""
    x = creation.operand("roll", x)
    if axis is None:
        return roll(x.ravel(), shift, 0).reshape(x.shape)
    shifts, axes = arguments.integers("roll", shift), arguments.integers("roll", axis)
    (count,) = arguments.broadcast("roll, in shift and axis", (len(shifts),), (len(axes),))
    totals: dict[int, int] = {}
    for i in range(count):
        each = arguments.as_axis("roll", axes[i % len(axes)], x.ndim)
        totals[each] = totals.get(each, 0) + shifts[i % len(shifts)]
    return _rolled(x, totals) if x.size and totals else x.copy()


def _rolled(x: Array, shifts: dict[int, int]) -> Array:
    engine, shape, units = x._value.engine, x.shape, c_strides(x.shape)
    with lock:  # no write may come between finding the memory and becoming its reader
        (view,) = locate([x._value])
        if not is_contiguous(view.shape, view.strides):
            view = as_view(recording.detached(x)._value)
            evaluate([view.base])
        dtype, offset = position_type(math.prod(view.base.shape)), view.offset
        axes: list[Operand] = []
        for axis, shift in shifts.items():
            extent = shape[axis]
            index = pending(engine, Special.IOTA, (), dtype, (extent,) + (1,) * (len(shape) - 1 - axis))
            axes += [index, Constant(shift % extent, dtype), Constant(extent * units[axis], dtype)]
            offset -= shift % extent * units[axis]
        args = (
            Table(view.base),
            pending(engine, Special.IOTA, (), dtype, shape),
            Constant(offset, dtype),
            *axes,
        )
        result = own(pending(engine, _Rolled(), args, x.dtype, shape))
    if recording.is_tracked(x):
        recording.record(result, [x], lambda g, wanted: [_rolled(g, {a: -s for a, s in shifts.items()})])
    return result
