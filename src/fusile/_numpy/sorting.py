"""Stable sorts, and selection, along an axis. NaN comes last either way, and the zeros are equal."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import arguments, filling, taping
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype
from fusile._core.recipes import repeatable
from fusile._numpy import creation, elementwise, nans, views
from fusile._primitives import gather_scatter, ranks, selection
from fusile._primitives import sort as primitive
from fusile._primitives.concat import concat

__all__ = ["argpartition", "argsort", "lexsort", "partition", "sort", "top_k"]

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")
_MOST_SPLITS = 3  # a sort is faster than more

#: `top_k` looks at blocks first where it takes at most one element in so many,
_SPARSE = 256
#: and the pass that this saves is worth more launches, on a CPU and on a GPU.
_MANY_ELEMENTS = {False: 1 << 16, True: 3 << 23}


def sort(
    x: Any,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = None,
) -> Array:
    """A copy sorted along `axis`, or flattened and sorted. It is stable, which suits every `kind`."""
    lines, along = _lines("sort", x, axis, kind, stable)
    found = None if lines.dtype in dt.COMPLEX else primitive.sorted_values(lines, descending)
    return _restored(reordered(lines, order_of(lines, descending)) if found is None else found, along)


def argsort(
    x: Any,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = None,
) -> Array:
    """The indices that `sort` takes its elements from. Equal elements keep their order."""
    x = creation.operand("argsort", x)
    lines, along = _lines("argsort", x if x.shape else x.reshape(1), axis, kind, stable)
    return _restored(as_dtype(order_of(lines, descending, wide=True), dt.int64), along)


def lexsort(keys: Any, axis: int = -1) -> Array:
    """The indices that sort by the last of the keys, and break ties by the ones before it in turn."""
    arrays = creation.operands("lexsort", *keys)
    if not arrays:
        raise TypeError("lexsort: there are no keys")
    if any(key.shape != arrays[0].shape for key in arrays):
        raise ValueError(f"lexsort: the keys differ in shape: {', '.join(str(key.shape) for key in arrays)}")
    along = arguments.as_axis("lexsort", axis, arrays[0].ndim)
    order = _order_by_keys([(views.moveaxis(key, along, -1), False) for key in arrays])
    return _restored(as_dtype(order, dt.int64), along)


@repeatable
def partition(a: Any, kth: Any, axis: int | None = -1) -> Array:
    """A copy with no greater element before position `kth` and no lesser one after."""
    lines, along, places = _to_partition("partition", a, kth, axis)
    return _restored(_partitioned(lines, places) if places else lines.copy(), along)


@repeatable
def argpartition(a: Any, kth: Any, axis: int | None = -1) -> Array:
    """The indices that would `partition` the array."""
    lines, along, places = _to_partition("argpartition", a, kth, axis)
    return _restored(_partition_order(lines, places), along)


@repeatable
def top_k(x: Any, k: int, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest elements along `axis`, largest first, and their indices.

    They are the first `k` of a descending `sort`: equal elements keep their order, and NaN comes last.
    """
    lines, along = _lines("top_k", x, operator.index(axis), None, None)
    count, extent = operator.index(k), lines.shape[-1]
    if not 0 <= count <= extent:
        raise ValueError(f"top_k: k={k} is out of bounds for axis {along} with size {extent}")
    order = _order_of_largest(taping.untracked(lines), count)
    return _restored(reordered(lines, order), along), _restored(order, along)


def _order_of_largest(lines: Array, count: int) -> Array:
    extent = lines.shape[-1]
    if not (0 < 2 * count <= extent and ranks.beats_sorting(lines)):
        return order_of(lines, descending=True)[..., :count].astype(dt.int64)
    is_sparse = extent >= _SPARSE * count and lines.size >= _MANY_ELEMENTS[lines._value.engine.limits.simt]
    found = _in_best_blocks(lines, count) if is_sparse else ranks.largest(lines, count)
    return reordered(found, _order_of_largest(reordered(lines, found), count))


def _in_best_blocks(lines: Array, count: int) -> Array:
    """Rising indices that include those of the largest elements, found in one pass.

    An element is not among them if `count` other blocks each have one that comes before its own block's best.
    """
    *others, extent = lines.shape
    width = 128 if extent >= 16 * _SPARSE * count else 32
    blocks, rest = divmod(extent, width)
    bests = nans.nanmax(lines[..., : blocks * width].reshape(*others, blocks, width), -1)
    chosen = sort(_order_of_largest(bests, count))
    steps = filling.iota(lines._value.engine, (width,), dt.int64)
    found = (chosen[..., None] * width + steps).reshape(*others, count * width)
    if not rest:
        return found
    return concat([found, views.broadcast_to(blocks * width + steps[:rest], (*others, rest))], len(others))


def at_ranks(lines: Array, places: Array) -> Array:
    """What the sorted lines have at int64 `places`, which are in range and have as many axes."""
    if ranks.beats_sorting(lines, places.shape[-1]):
        return ranks.at(lines, places)
    return reordered(sort(lines), places)


def _to_partition(name: str, a: Any, kth: Any, axis: int | None) -> tuple[Array, int, list[int]]:
    """What `_lines` gives, and the positions in rising order."""
    x, axis = views.with_axis(name, a, axis)
    extent, places = x.shape[axis], arguments.integers(name, kth) if x.size else ()
    if not all(-extent <= k < extent for k in places):
        raise ValueError(f"{name}: kth={kth} is out of bounds for axis {axis} with size {extent}")
    return *_lines(name, x, axis, None, None), sorted({k % extent for k in places})


def _splits(lines: Array, places: list[int]) -> bool:
    return 0 < len(places) <= _MOST_SPLITS and ranks.beats_sorting(lines, len(places))


def _partitioned(lines: Array, places: list[int]) -> Array:
    if not _splits(lines, places):
        return sort(lines)
    return _refined(ranks.partitioned(lines, places[len(places) // 2]), places, _partitioned)


def _partition_order(lines: Array, places: list[int]) -> Array:
    def refine(order: Array, places: list[int]) -> Array:
        return reordered(order, _partition_order(reordered(lines, order), places))

    if not _splits(lines, places):
        return argsort(lines)
    return _refined(ranks.partition_order(lines, places[len(places) // 2]), places, refine)


def _refined(split: Array, places: list[int], refine: Callable[[Array, list[int]], Array]) -> Array:
    """Lines that are split at the middle one of the places, with each side split at its own."""
    if len(places) == 1:
        return split
    cut = places[middle := len(places) // 2]
    before, after = refine(split[..., :cut], places[:middle]), [k - cut - 1 for k in places[middle + 1 :]]
    rest = [split[..., cut : cut + 1], refine(split[..., cut + 1 :], after)] if after else [split[..., cut:]]
    return concat([before, *rest], split.ndim - 1)


def order_of(lines: Array, descending: bool = False, wide: bool = False) -> Array:
    """`argsort` along the last axis, in as narrow a dtype as will do. With `wide`, int64 is preferred."""
    if lines.dtype in dt.COMPLEX:
        real, imag = lines.real, lines.imag
        kinds = 2 * elementwise.apply(ops.isnan, real).astype(dt.uint8) + elementwise.apply(ops.isnan, imag)
        return _order_by_keys([(imag, descending), (real, descending), (kinds, False)])
    return primitive.order(lines, descending, wide)


def _order_by_keys(keys: Sequence[tuple[Array, bool]]) -> Array:
    order = order_of(*keys[0])
    for key, descending in keys[1:]:
        order = reordered(order, order_of(reordered(key, order), descending))
    return order


def reordered(lines: Array, order: Array) -> Array:
    """Each line along the last axis in its own order."""
    return gather_scatter.gather(lines, selection.along(lines.shape, selection.Index(lines.ndim - 1, order)))


def _lines(name: str, x: Any, axis: int | None, kind: str | None, stable: bool | None) -> tuple[Array, int]:
    """The array with the axis to sort last, and where that was."""
    if kind not in _KINDS:
        raise ValueError(f"{name}: kind must be one of {_KINDS}, not {kind!r}")
    if kind is not None and stable is not None:
        raise ValueError(f"{name}: pass kind or stable, not both")
    x = creation.operand(name, x)
    if axis is None:
        return x.reshape(x.size), 0
    along = arguments.as_axis(name, axis, x.ndim)
    return x if along == x.ndim - 1 else views.moveaxis(x, along, -1), along


def _restored(lines: Array, axis: int) -> Array:
    return lines if axis == lines.ndim - 1 else views.moveaxis(lines, -1, axis).copy()
