"""Selection by rank along the last axis, in the order that `sort` has."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms import host_pivots, pivots
from fusile._algorithms.groups import position_type
from fusile._algorithms.pivots import Goal
from fusile._compiler import ops
from fusile._core import filling, taping, views
from fusile._core.array import Array, own
from fusile._core.elementwise import apply, as_dtype
from fusile._core.primitive import Primitive, Result, Saved, bind, like_operand, with_leading_axis
from fusile._fusion.procedures import procedure
from fusile._primitives import gather_scatter, host_library, routines, selection, sort
from fusile._primitives.scan import scan
from fusile._runtime import Engine, Memory
from fusile._runtime.protocol import HostFunction

#: A GPU sorts lines with fewer elements than this for each rank, and a CPU those with fewer in all.
_ELEMENTS_A_RANK, _SHORTEST_ON_HOST = 160, 8
#: A search reads a line for each 11 bits, and a sort takes about as long as this many.
_MOST_SEARCHES = 10


def beats_sorting(lines: Array, count: int = 1) -> bool:
    """Whether to look for `count` ranks with the functions here, which only then may be called."""
    length = lines.shape[-1]
    if lines.dtype in dt.COMPLEX:
        return False
    if _has_numpy(lines):
        return length >= _SHORTEST_ON_HOST and (count <= _MOST_SEARCHES or not taping.is_tracked(lines))
    is_few = count <= min(length // _ELEMENTS_A_RANK, _MOST_SEARCHES)
    return is_few and pivots.suits(lines._value.engine.limits, length)


def at(lines: Array, ranks: Array) -> Array:
    """What the sorted lines have at int64 `ranks`, which are in range and broadcast but for the last axis."""
    return bind(_at, lines, views.repeated(ranks, (*lines.shape[:-1], ranks.shape[-1])))


def partitioned(lines: Array, rank: int) -> Array:
    """The lines with what belongs at `rank` in its place, and all else on its own side of that."""
    return bind(_partition, lines, rank=rank)


def partition_order(lines: Array, rank: int) -> Array:
    """int64 indices that do the same."""
    return bind(_split, lines, rank=rank, goal="indices")


def largest(lines: Array, count: int) -> Array:
    """The int64 indices that begin a descending sort, in another order. Those of equal elements rise."""
    return bind(_split, lines, rank=count - 1, goal="largest")


def _has_numpy(lines: Array) -> bool:
    return routines.is_offered(HostFunction("partition", host_pivots.partition, (), 0), lines)


def _with_numpy(
    function: Callable[..., None], result: Result, lines: Array, *others: Array, option: Hashable
) -> Array:
    """NumPy's vectorized code is for 32 and 64 bits, and float32 holds every value of a narrower dtype."""
    wide = as_dtype(taping.untracked(lines), lines.dtype if lines.itemsize >= 4 else dt.float32)
    spec = HostFunction("partition", function, (option,), work=16 * lines.size)
    (found,) = host_library.run(spec, [wide, *others], [result._replace(dtype=wide.dtype)])
    return as_dtype(found, result.dtype)


def _by(algorithm: Callable[..., Memory], result: Result, operands: list[Array], *options: Hashable) -> Array:
    lines, values = operands[0], [x._value for x in operands]
    sizes = math.prod(lines.shape[:-1]), lines.shape[-1]
    (node,) = procedure(_launch, values, [result], algorithm, (lines.dtype, *sizes, *options))
    return own(node)


def _launch(engine: Engine, *arguments: Any) -> list[Memory]:
    *places, algorithm, params = arguments
    return [algorithm(*[place.memory for place in places], *params)]


def _infer_at(lines: Array, ranks: Array) -> Result:
    return Result(ranks.shape, lines.dtype)


def _lower_at(result: Result, lines: Array, ranks: Array) -> Array:
    if _has_numpy(lines):
        return _with_numpy(host_pivots.find, result, lines, ranks, option=False)
    return _by(pivots.find, result, [lines, ranks], ranks.shape[-1])


def _pull_at(g: Array, wanted: Sequence[bool], saved: Saved) -> list[Array | None]:
    """Of the elements that are tied with a result, the one that a stable sort would put there gets it."""
    lines, ranks = map(taping.untracked, saved.operands)
    x, pivot = lines[..., None, :], taping.untracked(saved.results[0])[..., None]
    is_tied = (x == pivot) | (apply(ops.isnan, x) & apply(ops.isnan, pivot))
    turn = ranks - (~(x >= pivot) & ~apply(ops.isnan, x)).sum(-1)
    ties = scan("add", is_tied, lines.ndim, position_type(lines.shape[-1]))
    return [_spread(g, (ties <= turn[..., None]).sum(-1), lines.shape, distinct=False), None]


def _infer_split(lines: Array, rank: int, goal: Goal) -> Result:
    return Result((*lines.shape[:-1], rank + 1) if goal == "largest" else lines.shape, dt.int64)


def _lower_split(result: Result, lines: Array, rank: int, goal: Goal) -> Array:
    if not _has_numpy(lines):
        return _by(pivots.split, result, [lines], rank, goal)
    ranks = filling.full(lines._value.engine, (*lines.shape[:-1], 1), dt.int64, rank)
    found = _with_numpy(
        host_pivots.find, Result(ranks.shape, lines.dtype), lines, ranks, option=goal == "largest"
    )
    return _by(host_pivots.split, result, [lines, found], rank, goal)


def _lower_partition(result: Result, lines: Array, rank: int) -> Array:
    if _has_numpy(lines):
        return _with_numpy(host_pivots.partition, result, lines, option=rank)
    return _by(pivots.split, result, [lines], rank, "elements")


def _pull_partition(g: Array, wanted: Sequence[bool], saved: Saved, rank: int) -> list[Array]:
    (lines,) = saved.operands
    if not _has_numpy(lines):
        return [_spread(g, partition_order(lines, rank), g.shape)]
    # NumPy does not tell where it has put each element, so the two arrangements are matched by sorting.
    places = selection.along(g.shape, selection.Index(g.ndim - 1, sort.order(saved.results[0])))
    return [_spread(gather_scatter.gather(g, places), sort.order(lines), g.shape)]


def _spread(g: Array, indices: Array, shape: tuple[int, ...], distinct: bool = True) -> Array:
    index = selection.Index(g.ndim - 1, indices, distinct=distinct)
    return gather_scatter.summed(shape, selection.along(shape, index), g)


_at = Primitive(
    "select", _infer_at, _lower_at, _pull_at, saves=("operands", "results"), batch=with_leading_axis
)
_split = Primitive("argpartition", _infer_split, _lower_split, batch=with_leading_axis)
_partition = Primitive(
    "partition",
    like_operand,
    _lower_partition,
    _pull_partition,
    saves=("operands", "results"),
    batch=with_leading_axis,
)
