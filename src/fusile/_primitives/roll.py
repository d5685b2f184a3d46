"""A roll, as an elementwise read at a shifted position, so that a periodic stencil is one kernel.

A roll of a pending roll reads that one's source, with the shifts of both.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias, cast

from fusile._algorithms.groups import position_type
from fusile._compiler.builder import Builder
from fusile._compiler.op import own_op
from fusile._compiler.scalar import Scalar
from fusile._core import taping
from fusile._core.array import Array, own
from fusile._core.primitive import Primitive, Result, Saved, bind, like_operand
from fusile._fusion import boundary
from fusile._fusion.evaluation import evaluate, locate, pending
from fusile._fusion.graph import Constant, Node, Operand, Table, as_view, lock
from fusile._fusion.layout import Shape, c_strides, is_contiguous
from fusile._fusion.operations import Special

#: Shifts up to this far are a stencil's, and get a recipe each. Others may differ at every call.
NEAR = 4

Shifts: TypeAlias = tuple[tuple[int, int], ...]


def roll(x: Array, shifts: dict[int, int]) -> Array:
    """The shifts are by axis."""
    is_near = all(abs(shift) <= NEAR for shift in shifts.values())
    return bind(_near_roll if is_near and not _is_pending_roll(x) else _roll, x, shifts=tuple(shifts.items()))


def _is_pending_roll(x: Array) -> bool:
    """Whether a roll of `x` can read what `x` itself would. A recipe cannot tell."""
    node = x._value
    if type(node) is not Node or node.op is not ROLLED or node.memory is not None or node.batches:
        return False
    # A recording must read an array from outside as it is at each replay, whatever it was made of.
    return boundary.is_mine(node) if boundary.current() else not node.recorded


@own_op("roll", cost=4)
def _rolled(b: Builder, table: Any, position: Scalar, offset: Scalar, *axes: Scalar) -> Scalar:
    """Each rolled axis has an index, a shift, and the step back to its other end."""
    for index, shift, wrap in zip(axes[::3], axes[1::3], axes[2::3], strict=True):
        offset = offset + b.select(index < shift, wrap, 0)
    return table[(position + offset).astype(b.index)]


ROLLED = _rolled()


def _source(x: Array) -> tuple[Node, int, Counter[int]]:
    """A stored node, the position where the elements of `x` start in it, and the shifts that they need."""
    if _is_pending_roll(x):
        table, _, offset, *axes = cast("Any", x._value).args
        pairs = zip(axes[::3], axes[1::3], strict=True)
        shifts = Counter({x.ndim - len(index.shape): shift.real for index, shift in pairs})
        return table.base, offset.real + _distance(x.shape, shifts), shifts
    (view,) = locate([x._value])
    if not is_contiguous(view.shape, view.strides):
        view = as_view(taping.detached(x)._value)
        evaluate([view.base])
    return view.base, view.offset, Counter()


def _distance(shape: Shape, shifts: dict[int, int]) -> int:
    return sum([shift % shape[axis] * c_strides(shape)[axis] for axis, shift in shifts.items()])


def _lower(result: Result, x: Array, shifts: Shifts) -> Array:
    engine, shape, units = x._value.engine, x.shape, c_strides(x.shape)
    with lock:  # no write may come between finding the memory and becoming its reader
        base, start, totals = _source(x)
        totals.update(dict(shifts))
        dtype = position_type(math.prod(base.shape))
        axes: list[Operand] = []
        for axis, shift in totals.items():
            extent = shape[axis]
            index = pending(engine, Special.IOTA, (), dtype, (extent,) + (1,) * (len(shape) - 1 - axis))
            axes += [index, Constant(shift % extent, dtype), Constant(extent * units[axis], dtype)]
        position = pending(engine, Special.IOTA, (), dtype, shape)
        args = Table(base), position, Constant(start - _distance(shape, totals), dtype), *axes
        return own(pending(engine, ROLLED, args, x.dtype, shape))


def _pullback(g: Array, wanted: Sequence[bool], saved: Saved, shifts: Shifts) -> list[Array]:
    return [roll(g, {axis: -shift for axis, shift in shifts})]


_roll = Primitive("roll", like_operand, _lower, _pullback)
_near_roll = replace(_roll, depends_on="layouts")
