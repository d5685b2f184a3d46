"""Writing to elements that integer arrays pick. Where an element is picked twice, order is NumPy's.

The last assignment to it wins. An op is applied once for each pick: atomically where a device can do that,
which for floats leaves the order of a sum open, and otherwise in order, after sorting the picks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms.addressing import NOWHERE, Fold, Scatter, has_atomic
from fusile._algorithms.groups import position_type
from fusile._array import assignment, creation, elementwise, recording, searching, sorting, transfer, views
from fusile._array import selection as selecting
from fusile._array.array import Array, own, owner_of, window
from fusile._compiler import ops
from fusile._compiler.op import OPS
from fusile._fusion import writes
from fusile._fusion.evaluation import locate
from fusile._fusion.graph import Constant, Table, as_view, lock
from fusile._fusion.layout import Shape, c_strides
from fusile._runtime.interrupts import uninterrupted

#: Repeats are settled in a table of all the places, unless that is this many times larger than the picks.
_SPARSE = 32
_SMALL_TABLE = 1 << 16


@uninterrupted
def assign(target: Array, selection: selecting.Selection, value: Any) -> None:
    """`target[selection] = value`."""
    assignment.check_writable(target)
    values = assignment.fitted(value, selection.shape, target)
    if 0 in selection.shape:
        return
    own_extents = ((1,) * len(selection.shape) + values.shape)[-len(selection.shape) :]
    varies = math.prod(own_extents[selection.at : selection.at + len(selection.block)]) > 1
    contested = not selection.distinct and (varies or recording.is_tracked(values))
    wins = _last_picks(target.shape, selection.checking("drop")) if contested else None
    tracked = recording.is_tracked(target, values)
    saved = selection.saved() if tracked else selection
    # In a contest, picks with a bad index have been reported, and do not win.
    _scatter(None, target, selection.checking("trust" if contested else "drop"), values, wins)

    def pull_back(g: Array) -> Array:
        picked = selecting.gather(g, saved)
        assign(g, saved, 0)
        return picked if wins is None else elementwise.apply(ops.where, saved.spread(wins), picked, 0)

    if tracked:
        _record(target, values, pull_back)
    assignment.refresh_mirrors(as_view(target._value).base)


@uninterrupted
def update(name: str, target: Array, selection: selecting.Selection, value: Any) -> None:
    """`target[pick] = op(target[pick], value)` for each pick in turn."""
    assignment.check_writable(target)
    if not isinstance(value, int | float | complex | np.generic):
        value = creation.operand(name, value, target._value.engine)
    typed = OPS[name].resolve((target.dtype, dt.bool_ if type(value) is bool else elementwise.type_of(value)))
    exact = dt.kind(typed.output) == dt.kind(target.dtype) and typed.inputs[1] is typed.output
    atomic = exact and has_atomic(
        "add" if name == "subtract" else name, target.dtype, target._value.engine.limits
    )
    if name in ("minimum", "maximum") and target.dtype.kind != "f":
        atomic = atomic and typed.output is target.dtype  # narrowing a value first would change its rank
    values = assignment.fitted(value, selection.shape, target, target.dtype if atomic else typed.inputs[1])
    if 0 in selection.shape:
        return
    if name == "subtract" and atomic:
        name, values = "add", -values
    tracked = recording.is_tracked(target, values)
    pull_back = _pullback(name, target, selection.checking("raise").saved(), values) if tracked else None
    if atomic:
        _scatter(name, target, selection, values)
    else:
        _fold(name, target, selection, recording.detached(values))
    if pull_back:
        _record(target, values, pull_back)
    assignment.refresh_mirrors(as_view(target._value).base)


def summed(shape: Shape, selection: selecting.Selection, values: Array) -> Array:
    """Zeros with the values added in: the transpose of a gather. Half precision is summed in float32."""
    total = creation.zeros(shape, dt.widened(values.dtype), device=values.device)
    update("add", total, selection, values)
    return assignment.finished(total)


def _scatter(
    op: str | None, target: Array, selection: selecting.Selection, values: Array, only: Array | None = None
) -> None:
    view = as_view(target._value)
    with lock:
        start, rest = selecting.addresses(view, selection)
        if only is not None:
            start = elementwise.apply(ops.where, only, start, NOWHERE)
        value = recording.detached(values)  # a reader of the target, if it is a view of it
        writes.writable(view.base)
        args = Table(view.base), selection.spread(start)._value, rest, value._value
        writes.apply_effect(view.base, Scatter(op), args, selection.shape)


def _fold(op: str, target: Array, selection: selecting.Selection, values: Array) -> None:
    """Sorts the picks by their place. The first of each run then applies all of the run's values."""
    view, count, others = as_view(target._value), math.prod(selection.block), selection.others(target.shape)
    block = range(selection.at, selection.at + len(selection.block))
    rows = views.moveaxis(views.broadcast_to(values, selection.shape), block, range(len(block)))
    start, rest = selecting.addresses(view, selection._replace(block=(count,), at=0))
    order, places = _sorted_picks(start)
    number = creation.iota(count, dt.int64, target.device)
    heads = elementwise.apply(ops.where, searching.searchsorted(places, places) == number, places, NOWHERE)
    stops = searching.searchsorted(places, places, side="right")

    width, column = math.prod(others), (count,) + (1,) * len(others)
    ordered = selecting.take(rows.reshape(count, width), order)
    first = creation.iota((count, *others), dt.int64, target.device)
    with lock:
        transfer.eval(ordered)
        writes.writable(view.base)
        bounds = first._value, (stops * width).reshape(column)._value, Constant(width, dt.int64)
        table = Table(as_view(ordered._value).base)
        args = Table(view.base), heads.reshape(column)._value, rest, table, *bounds
        writes.apply_effect(view.base, Fold(op), args, first.shape)


def _sorted_picks(places: Array) -> tuple[Array, Array]:
    flat = places.reshape(-1)
    order = sorting.order_of(flat)
    return order, selecting.take(flat, order)


def _last_picks(shape: Shape, selection: selecting.Selection) -> Array:
    """For each pick, whether its index is good and no later pick is of the same place."""
    indexed = {index.axis for index in selection.indices}
    space = tuple([extent if axis in indexed else 1 for axis, extent in enumerate(shape)])
    size, count, device = math.prod(space), math.prod(selection.block), selection.indices[0].positions.device
    places = own(selecting.starts(selection.indices, space, c_strides(space), 0, position_type(size)))
    locate([places._value])  # once, so that a bad index is reported once
    number = creation.iota(selection.block, position_type(count), device)
    if size > max(_SPARSE * count, _SMALL_TABLE) or not has_atomic(
        "maximum", number.dtype, device._engine.limits
    ):
        order, ordered = _sorted_picks(places)
        last = selecting.take(order, searching.searchsorted(ordered, places, side="right") - 1)
    else:
        claims = creation.zeros(size, number.dtype, device=device)
        picks = selecting.select(claims.shape, [selecting.Index(0, places)], 0)
        _scatter("maximum", claims, picks, number, places >= 0)
        last = selecting.gather(claims, picks)
    return (last == number) & (places >= 0)


# Derivatives. Each takes the cotangent of the target, turns it into that of the target's old contents
# in place, and gives that of the values.


def _record(target: Array, values: Array, pull_back: Callable[[Array], Array]) -> None:
    view, owner = as_view(target._value), owner_of(target)
    place = view.shape, view.strides, view.offset

    def pullback(g: Array, wanted: Sequence[bool]) -> list[Array]:
        return [g, pull_back(window(g, *place))]

    recording.record(owner, [owner, values], pullback, recording.Need.OWNERSHIP)


def _pullback(
    name: str, target: Array, selection: selecting.Selection, values: Array
) -> Callable[[Array], Array]:
    if name in ("add", "subtract"):
        return lambda g: selecting.gather(g, selection) * (1 if name == "add" else -1)
    if name not in ("minimum", "maximum", "fmin", "fmax", "multiply"):
        raise TypeError(
            f"{name}.at has no derivative. add, subtract, multiply, minimum and maximum have one."
        )
    old, given = recording.save(target), recording.save(values)

    def applied(op: str, start: Array, operands: Array) -> Array:
        result = views.as_mutable(start.copy())
        update(op, result, selection, operands)
        return result

    def extreme(g: Array) -> Array:
        """Values that tie share the gradient evenly."""
        new = applied(name, recording.detached(old), recording.detached(given))
        kept, hits = old == new, given == selecting.gather(new, selection)
        share = g / elementwise.apply(ops.maximum, applied("add", kept.astype(g.dtype), hits), 1)
        g[...] = elementwise.apply(ops.where, kept | (new != new), share, 0)
        return elementwise.apply(ops.where, hits, selecting.gather(share, selection), 0)

    def product(g: Array) -> Array:
        everything = applied("multiply", creation.ones_like(old), given)
        others = selecting.gather(g * old, selection) * _product_of_other_picks(old.shape, selection, given)
        g *= everything
        return others

    return product if name == "multiply" else extreme


def _product_of_other_picks(shape: Shape, selection: selecting.Selection, values: Array) -> Array:
    """For each value, the product of the others that go to its place. Nothing divides, so zeros are fine."""
    numbers = creation.iota(shape, position_type(math.prod(shape)), values.device)
    order, places = _sorted_picks(selecting.gather(numbers, selection))
    factors = selecting.take(views.broadcast_to(values, selection.shape).reshape(-1), order)

    def earlier(factors: Array, places: Array) -> Array:
        """The product of those before each in its run of equal places, over a distance that doubles."""
        total, distance = creation.ones_like(factors), 1
        total[1:] = elementwise.apply(ops.where, places[1:] == places[:-1], factors[:-1], 1)
        while distance < len(total):
            same = places[distance:] == places[:-distance]
            total[distance:] *= elementwise.apply(ops.where, same, total[:-distance], 1)
            distance *= 2
        return total

    others = earlier(factors, places) * earlier(factors[::-1], places[::-1])[::-1]
    return selecting.take(others, sorting.order_of(order)).reshape(selection.shape)
