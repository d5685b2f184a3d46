"""A roll, as an elementwise read at a shifted position, so that a periodic stencil is one kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from fusile._algorithms.groups import position_type
from fusile._compiler.builder import Builder
from fusile._compiler.op import own_op
from fusile._compiler.scalar import Scalar
from fusile._core import taping
from fusile._core.array import Array, own
from fusile._core.primitive import Primitive, Result, Saved, bind, like_operand
from fusile._fusion.evaluation import evaluate, locate, pending
from fusile._fusion.graph import Constant, Operand, Table, as_view, lock
from fusile._fusion.layout import c_strides, is_contiguous
from fusile._fusion.operations import Special

#: Shifts up to this far are a stencil's, and get a recipe each. Others may differ at every call.
NEAR = 4

Shifts: TypeAlias = tuple[tuple[int, int], ...]


def roll(x: Array, shifts: dict[int, int]) -> Array:
    """The shifts are by axis."""
    is_near = all(abs(shift) <= NEAR for shift in shifts.values())
    return bind(_near_roll if is_near else _roll, x, shifts=tuple(shifts.items()))


@own_op("roll", cost=4)
def _rolled(b: Builder, table: Any, position: Scalar, offset: Scalar, *axes: Scalar) -> Scalar:
    """Each rolled axis has an index, a shift, and the step back to its other end."""
    for index, shift, wrap in zip(axes[::3], axes[1::3], axes[2::3], strict=True):
        offset = offset + b.select(index < shift, wrap, 0)
    return table[(position + offset).astype(b.index)]


def _lower(result: Result, x: Array, shifts: Shifts) -> Array:
    engine, shape, units = x._value.engine, x.shape, c_strides(x.shape)
    with lock:  # no write may come between finding the memory and becoming its reader
        (view,) = locate([x._value])
        if not is_contiguous(view.shape, view.strides):
            view = as_view(taping.detached(x)._value)
            evaluate([view.base])
        dtype, offset = position_type(math.prod(view.base.shape)), view.offset
        axes: list[Operand] = []
        for axis, shift in shifts:
            extent = shape[axis]
            index = pending(engine, Special.IOTA, (), dtype, (extent,) + (1,) * (len(shape) - 1 - axis))
            axes += [index, Constant(shift % extent, dtype), Constant(extent * units[axis], dtype)]
            offset -= shift % extent * units[axis]
        position = pending(engine, Special.IOTA, (), dtype, shape)
        args = Table(view.base), position, Constant(offset, dtype), *axes
        return own(pending(engine, _rolled(), args, x.dtype, shape))


def _pullback(g: Array, wanted: Sequence[bool], saved: Saved, shifts: Shifts) -> list[Array]:
    return [roll(g, {axis: -shift for axis, shift in shifts})]


_roll = Primitive("roll", like_operand, _lower, _pullback)
_near_roll = replace(_roll, depends_on="layouts")
