"""Reading and writing the elements that integer arrays pick. Each is the other's transpose.

A gather is pending, and fuses on both sides. Where an element is written twice, order is NumPy's. The last
assignment to it wins. An op is applied once for each pick: atomically where a device can do that, which for
floats leaves the order of a sum open, and otherwise in order, after sorting the picks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from fusile import _dtypes as dt
from fusile._algorithms.addressing import NOWHERE, Bounds, folding, gathering, has_atomic, scattering
from fusile._algorithms.groups import position_type
from fusile._compiler import ops
from fusile._compiler.op import OPS, Type
from fusile._core import filling, taping, transfer, views
from fusile._core.array import Array, own, window
from fusile._core.elementwise import apply, as_dtype
from fusile._core.primitive import Primitive, Result, Saved, bind, lined_up
from fusile._core.recipes import repeatable
from fusile._dtypes import DType
from fusile._fusion import writes
from fusile._fusion.evaluation import evaluate, locate, pending
from fusile._fusion.graph import Constant, Table, as_view, base_of, lock
from fusile._fusion.layout import Shape, c_strides
from fusile._primitives import sort
from fusile._primitives.search import search
from fusile._primitives.selection import Index, Selection, addresses, select, starts, unindexed
from fusile._primitives.write import finished, refresh_mirrors
from fusile._runtime.interrupts import uninterrupted

#: Repeats are settled in a table of all the places, unless that is this many times larger than the picks.
_SPARSE = 32
_SMALL_TABLE = 1 << 16

#: The fields of each `Index` but its positions. They hold no sizes, so one recipe serves many.
Rules: TypeAlias = tuple[tuple[int, Bounds, bool, int], ...]


def gather(x: Array, selection: Selection) -> Array:
    """The selected elements, as a new array."""
    return gather_by(x, selection.indices, selection.at)


def gather_by(x: Array, indices: Sequence[Index], at: int) -> Array:
    """`gather` of what `select` makes of these."""
    rules = tuple([(axis, bounds, distinct, site) for axis, _, bounds, distinct, site in indices])
    return _gathered(x, rules, at, [index.positions for index in indices])


@repeatable
def _gathered(x: Array, rules: Rules, at: int, positions: list[Array]) -> Array:
    return bind(_gather, x, *positions, rules=rules, at=at)


def take(x: Array, positions: Array, axis: int = 0) -> Array:
    """The slices at positions that are known to be in range."""
    return gather_by(x, [Index(axis, positions)], axis)


@uninterrupted
def assign(target: Array, selection: Selection, values: Array) -> None:
    """`target[selection] = values`, which have the target's dtype."""
    own_extents = ((1,) * len(selection.shape) + values.shape)[-len(selection.shape) :]
    varies = math.prod(own_extents[selection.at : selection.at + len(selection.block)]) > 1
    contested = not selection.distinct and (varies or taping.is_tracked(values)) and 0 not in selection.shape
    wins = [_last_picks(target.shape, selection.checking("drop"))] if contested else []
    bind(_assign, target, values, *selection.positions, *wins, picks=selection.pattern())
    refresh_mirrors(base_of(target._value))


@uninterrupted
def update(op: str, target: Array, selection: Selection, values: Array) -> None:
    """`target[pick] = op(target[pick], value)` for each pick in turn. The values have the `operand_type`."""
    if op == "subtract" and _is_atomic("add", target, values.dtype):
        op, values = "add", -values
    if taping.is_tracked(target, values) and op not in _UPDATES:
        raise TypeError(f"{op}.at has no derivative. add, subtract, multiply, minimum and maximum have one.")
    bind(_UPDATES.get(op, _update), target, values, *selection.positions, picks=selection.pattern(), op=op)
    refresh_mirrors(base_of(target._value))


def operand_type(op: str, target: Array, given: Type) -> DType:
    """The dtype for values of that type: the target's own, where that lets an atomic give NumPy's result."""
    typed = OPS[op].resolve((target.dtype, given))
    exact = dt.kind(typed.output) == dt.kind(target.dtype) and typed.inputs[1] is typed.output
    if op in ("minimum", "maximum") and target.dtype.kind != "f":
        exact = exact and typed.output is target.dtype  # narrowing a value first would change its rank
    is_atomic = exact and _is_atomic("add" if op == "subtract" else op, target, target.dtype)
    return target.dtype if is_atomic else typed.inputs[1]


def summed(shape: Shape, selection: Selection, values: Array) -> Array:
    """Zeros with the values added in: the transpose of a gather. Half precision is summed in float32."""
    total = filling.full(values._value.engine, shape, dt.widened(values.dtype), 0)
    _add(total, selection, values)
    return finished(total)


def _add(total: Array, selection: Selection, values: Array) -> None:
    update("add", total, selection, as_dtype(values, operand_type("add", total, values.dtype)))


def _is_atomic(op: str, target: Array, dtype: DType) -> bool:
    return dtype is target.dtype and has_atomic(op, dtype, target._value.engine.limits)


# Lowering


def _infer(x: Array, *others: Array, picks: Selection, op: str | None = None) -> Result:
    return Result(picks.shape, x.dtype)


def _selection(shape: Shape, positions: Sequence[Array], rules: Rules, at: int) -> Selection:
    return select(shape, [Index(rule[0], x, *rule[1:]) for rule, x in zip(rules, positions, strict=True)], at)


def _infer_gather(x: Array, *positions: Array, rules: Rules, at: int) -> Result:
    return Result(_selection(x.shape, positions, rules, at).shape, x.dtype)


def _lower_gather(result: Result, x: Array, *positions: Array, rules: Rules, at: int) -> Array:
    selection = _selection(x.shape, positions, rules, at)
    with lock:  # no write may come between finding the memory and becoming its reader
        (view,) = locate([x._value])
        start, rest = addresses(view, selection)
        args = Table(view.base), selection.spread(start)._value, rest
        return own(pending(view.engine, gathering(), args, x.dtype, selection.shape), True)


def _lower_assign(result: Result, target: Array, values: Array, *indices: Array, picks: Selection) -> None:
    """After the positions may come which picks win. Those with a bad index have been reported, and do not."""
    wins = indices[len(picks.indices) :]
    _scatter(None, target, picks.over(indices).checking("trust" if wins else "drop"), values, *wins)


def _lower_update(
    result: Result, target: Array, values: Array, *positions: Array, picks: Selection, op: str
) -> None:
    if _is_atomic(op, target, values.dtype):
        _scatter(op, target, picks.over(positions), values)
    else:
        _fold(op, target, picks.over(positions), taping.detached(values))


def _scatter(
    op: str | None, target: Array, selection: Selection, values: Array, only: Array | None = None
) -> None:
    view = as_view(target._value)
    with lock:
        start, rest = addresses(view, selection)
        if only is not None:
            start = apply(ops.where, only, start, NOWHERE)
        value = taping.detached(values)  # a reader of the target, if it is a view of it
        evaluate([view.base])
        args = Table(view.base), selection.spread(start)._value, rest, value._value
        writes.apply_effect(view.base, scattering(op=op), args, selection.shape)


def _fold(op: str, target: Array, selection: Selection, values: Array) -> None:
    """Sorts the picks by their place. The first of each run then applies all of the run's values."""
    view, count = as_view(target._value), math.prod(selection.block)
    others = unindexed(target.shape, selection.indices)
    block = range(selection.at, selection.at + len(selection.block))
    rows = views.moved(views.repeated(values, selection.shape), block, range(len(block)))
    start, rest = addresses(view, selection._replace(block=(count,), at=0))
    order, places = _sorted_picks(start)
    number = filling.iota(view.engine, (count,), dt.int64)
    heads = apply(ops.where, search(places, places) == number, places, NOWHERE)
    stops = search(places, places, right=True)

    width, column = math.prod(others), (count,) + (1,) * len(others)
    ordered = take(rows.reshape(count, width), order)
    first = filling.iota(view.engine, (count, *others), dt.int64)
    with lock:
        transfer.eval(ordered)
        evaluate([view.base])
        bounds = first._value, (stops * width).reshape(column)._value, Constant(width, dt.int64)
        table = Table(as_view(ordered._value).base)
        args = Table(view.base), heads.reshape(column)._value, rest, table, *bounds
        writes.apply_effect(view.base, folding(op=op), args, first.shape)


def _sorted_picks(places: Array) -> tuple[Array, Array]:
    flat = places.reshape(-1)
    order = sort.order(flat)
    return order, take(flat, order)


def _last_picks(shape: Shape, selection: Selection) -> Array:
    """For each pick, whether its index is good and no later pick is of the same place."""
    indexed = {index.axis for index in selection.indices}
    space = tuple([extent if axis in indexed else 1 for axis, extent in enumerate(shape)])
    size, count = math.prod(space), math.prod(selection.block)
    engine = selection.positions[0]._value.engine
    places = own(starts(selection.indices, space, c_strides(space), 0, position_type(size)))
    locate([places._value])  # once, so that a bad index is reported once
    number = filling.iota(engine, selection.block, position_type(count))
    if size > max(_SPARSE * count, _SMALL_TABLE) or not has_atomic("maximum", number.dtype, engine.limits):
        order, ordered = _sorted_picks(places)
        last = take(order, search(ordered, places, right=True) - 1)
    else:
        claims = filling.full(engine, (size,), number.dtype, 0)
        picks = select(claims.shape, [Index(0, places)], 0)
        _scatter("maximum", claims, picks, number, places >= 0)
        last = gather(claims, picks)
    return (last == number) & (places >= 0)


# Derivatives


def _pull_gather(
    g: Array, wanted: Sequence[bool], saved: Saved, rules: Rules, at: int
) -> list[taping.Sparse]:
    selection = _selection(saved.shapes[0], saved.operands[1:], rules, at)
    dense = partial(summed, saved.shapes[0], selection, g)
    return [taping.Sparse(dense, partial(_add, selection=selection, values=g))]


def _pull_assign(g: Array, wanted: Sequence[bool], saved: Saved, picks: Selection) -> list[Array]:
    written, indices = window(g, *saved.place), saved.operands[2:]
    selection = picks.over(indices)
    picked = gather(written, selection)
    assign(written, selection, filling.full(g._value.engine, (), g.dtype, 0))
    for wins in indices[len(picks.indices) :]:
        picked = apply(ops.where, selection.spread(wins), picked, 0)
    return [g, picked]


def _pull_sum(g: Array, wanted: Sequence[bool], saved: Saved, picks: Selection, op: str) -> list[Array]:
    picked = gather(window(g, *saved.place), picks.over(saved.operands[2:]).checking("raise"))
    return [g, picked if op == "add" else -picked]


def _pull_extreme(g: Array, wanted: Sequence[bool], saved: Saved, picks: Selection, op: str) -> list[Array]:
    """Values that tie share the gradient evenly."""
    written, (old, given, *positions) = window(g, *saved.place), saved.operands
    selection = picks.over(positions).checking("raise")
    new = _applied(op, taping.detached(old), selection, taping.detached(given))
    kept, hits = old == new, given == gather(new, selection)
    share = written / apply(ops.maximum, _applied("add", kept.astype(g.dtype), selection, hits), 1)
    written[...] = apply(ops.where, kept | (new != new), share, 0)
    return [g, apply(ops.where, hits, gather(share, selection), 0)]


def _pull_product(g: Array, wanted: Sequence[bool], saved: Saved, picks: Selection, op: str) -> list[Array]:
    written, (old, given, *positions) = window(g, *saved.place), saved.operands
    selection = picks.over(positions).checking("raise")
    everything = _applied(op, _ones_like(old), selection, given)
    others = gather(written * old, selection) * _product_of_other_picks(old.shape, selection, given)
    written *= everything
    return [g, others]


def _applied(op: str, start: Array, selection: Selection, values: Array) -> Array:
    result = views.as_mutable(start.copy())
    update(op, result, selection, as_dtype(values, operand_type(op, result, values.dtype)))
    return result


def _ones_like(x: Array) -> Array:
    return filling.full(x._value.engine, x.shape, x.dtype, 1)


def _product_of_other_picks(shape: Shape, selection: Selection, values: Array) -> Array:
    """For each value, the product of the others that go to its place. Nothing divides, so zeros are fine."""
    numbers = filling.iota(values._value.engine, shape, position_type(math.prod(shape)))
    order, places = _sorted_picks(gather(numbers, selection))
    factors = take(views.repeated(values, selection.shape).reshape(-1), order)

    def earlier(factors: Array, places: Array) -> Array:
        """The product of those before each in its run of equal places, over a distance that doubles."""
        total, distance = _ones_like(factors), 1
        total[1:] = apply(ops.where, places[1:] == places[:-1], factors[:-1], 1)
        while distance < len(total):
            same = places[distance:] == places[:-distance]
            total[distance:] *= apply(ops.where, same, total[:-distance], 1)
            distance *= 2
        return total

    others = earlier(factors, places) * earlier(factors[::-1], places[::-1])[::-1]
    return take(others, sort.order(order)).reshape(selection.shape)


def _batch_gather(
    primitive: Primitive, mapped: Sequence[bool], x: Array, *positions: Array, rules: Rules, at: int
) -> Array | None:
    """From a table that all members share, so that its gradient needs no table for each."""
    if mapped[0]:
        return None
    blocks = lined_up(mapped[1:], positions)
    rules = tuple([(axis, bounds, False, site) for axis, bounds, _, site in rules])
    return views.moved(bind(primitive, x, *blocks, rules=rules, at=at), [at], [0])


_gather = Primitive(
    "gather",
    _infer_gather,
    _lower_gather,
    _pull_gather,
    ("indices",),
    depends_on="layouts",
    batch=_batch_gather,
)
_assign = Primitive(
    "scatter", _infer, _lower_assign, _pull_assign, saves=("indices",), writes=True, depends_on="shapes"
)
_update = Primitive("ufunc.at", _infer, _lower_update, writes=True)
_sum = replace(_update, pullback=_pull_sum, saves=("indices",))
_extreme = replace(_update, pullback=_pull_extreme, saves=("operands",))

#: The ops that have a derivative.
_UPDATES = {
    **dict.fromkeys(("add", "subtract"), _sum),
    **dict.fromkeys(("minimum", "maximum", "fmin", "fmax"), _extreme),
    "multiply": replace(_update, pullback=_pull_product, saves=("operands",)),
}
