"""Sorting along an axis. Every sort is stable; NaN comes last either way, and the zeros are equal."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms import host_sort, radix, short_rows
from fusile._algorithms.groups import position_type
from fusile._array import access, arguments, creation, elementwise, host_library, recording, selection, views
from fusile._array.array import Array, own
from fusile._compiler import ops
from fusile._fusion.graph import lock, stored

__all__ = ["argsort", "lexsort", "sort"]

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
    if lines.size and lines.dtype not in dt.COMPLEX and not recording.is_tracked(lines):
        if lines._value.engine.backend.host_memory and lines.itemsize >= 4 and lines.shape[-1] >= 8:
            return _restored(_by_numpy(lines, descending), along)
        if _is_long(lines):
            return _restored(_by_radix(lines, descending, ordering=False), along)
    return _restored(reordered(lines, order_of(lines, descending)), along)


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
    return _restored(elementwise.as_dtype(order_of(lines, descending), dt.int64), along)


def lexsort(keys: Any, axis: int = -1) -> Array:
    """The indices that sort by the last of the keys, and break ties by the ones before it in turn."""
    arrays = creation.operands("lexsort", *keys)
    if not arrays:
        raise TypeError("lexsort: there are no keys")
    if any(key.shape != arrays[0].shape for key in arrays):
        raise ValueError(f"lexsort: the keys differ in shape: {', '.join(str(key.shape) for key in arrays)}")
    along = arguments.as_axis("lexsort", axis, arrays[0].ndim)
    order = _order_by_keys([(views.moveaxis(key, along, -1), False) for key in arrays])
    return _restored(elementwise.as_dtype(order, dt.int64), along)


def order_of(lines: Array, descending: bool = False) -> Array:
    """`argsort` along the last axis, in as narrow a dtype as will do."""
    length = lines.shape[-1]
    if length == 1 or not lines.size:
        return creation.zeros(lines.shape, dt.int32, device=lines.device)
    if lines.dtype in dt.COMPLEX:
        real, imag = lines.real, lines.imag
        nans = 2 * elementwise.apply(ops.isnan, real).astype(dt.uint8) + elementwise.apply(ops.isnan, imag)
        return _order_by_keys([(imag, descending), (real, descending), (nans, False)])
    if _is_long(lines):
        return _by_radix(lines, descending, ordering=True)
    with lock:
        memory = short_rows.order(access.dense(lines), lines.dtype, lines.size // length, length, descending)
    return own(stored(memory, dt.int32, lines.shape))


def _order_by_keys(keys: Sequence[tuple[Array, bool]]) -> Array:
    order = order_of(*keys[0])
    for key, descending in keys[1:]:
        order = reordered(order, order_of(reordered(key, order), descending))
    return order


def _is_long(lines: Array) -> bool:
    return lines.size > 0 and lines.shape[-1] > short_rows.longest(lines._value.engine.limits)


def _by_radix(lines: Array, descending: bool, ordering: bool) -> Array:
    length = lines.shape[-1]
    with lock:
        memory = radix.sort(
            access.dense(lines), lines.dtype, lines.size // length, length, descending, ordering
        )
    return own(stored(memory, position_type(length) if ordering else lines.dtype, lines.shape))


def _by_numpy(lines: Array, descending: bool) -> Array:
    """NumPy's vectorized sort far outruns the kernels on a CPU, but for narrow dtypes and tiny lines."""
    routine = partial(host_sort.sort, descending=descending)
    return host_library.run("sort", routine, [lines], [(lines.shape, lines.dtype)], 64 * lines.size)[0]


def reordered(lines: Array, order: Array) -> Array:
    """Each line along the last axis in its own order."""
    return selection.gather(lines, selection.along(lines.shape, selection.Index(lines.ndim - 1, order)))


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
