"""Sorting along an axis. Every sort is stable; NaN comes last either way, and the zeros are equal."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import arguments
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype
from fusile._numpy import creation, elementwise, views
from fusile._primitives import gather_scatter, selection
from fusile._primitives import sort as primitive

__all__ = ["argpartition", "argsort", "lexsort", "partition", "sort", "top_k"]

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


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


def partition(a: Any, kth: Any, axis: int | None = -1) -> Array:
    """A copy with no greater element before position `kth` and no lesser one after. It is fully sorted."""
    return sort(*_to_partition("partition", a, kth, axis))


def argpartition(a: Any, kth: Any, axis: int | None = -1) -> Array:
    """The indices that would `partition` the array."""
    return argsort(*_to_partition("argpartition", a, kth, axis))


def top_k(x: Any, k: int, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest elements along `axis`, largest first, and their indices.

    They are the first `k` of a descending `sort`: equal elements keep their order, and NaN comes last.
    """
    lines, along = _lines("top_k", x, operator.index(axis), None, None)
    count, extent = operator.index(k), lines.shape[-1]
    if not 0 <= count <= extent:
        raise ValueError(f"top_k: k={k} is out of bounds for axis {along} with size {extent}")
    order = order_of(lines, descending=True)[..., :count]
    return _restored(reordered(lines, order), along), _restored(order.astype(dt.int64), along)


def _to_partition(name: str, a: Any, kth: Any, axis: int | None) -> tuple[Array, int]:
    x, axis = views.with_axis(name, a, axis)
    extent = x.shape[axis]
    if x.size and not all(-extent <= k < extent for k in arguments.integers(name, kth)):
        raise ValueError(f"{name}: kth={kth} is out of bounds for axis {axis} with size {extent}")
    return x, axis


def order_of(lines: Array, descending: bool = False, wide: bool = False) -> Array:
    """`argsort` along the last axis, in as narrow a dtype as will do. With `wide`, int64 is preferred."""
    if lines.dtype in dt.COMPLEX:
        real, imag = lines.real, lines.imag
        nans = 2 * elementwise.apply(ops.isnan, real).astype(dt.uint8) + elementwise.apply(ops.isnan, imag)
        return _order_by_keys([(imag, descending), (real, descending), (nans, False)])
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
