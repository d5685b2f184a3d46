"""The functions that pick elements by their indices, or repeat them."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms.addressing import Bounds
from fusile._core import arguments, transfer
from fusile._core.array import Array, check_writable
from fusile._core.views import reshaped_view
from fusile._numpy import assignment, creation, indexing, joining, scans, views
from fusile._primitives import gather_scatter, selection
from fusile._primitives.search import search

__all__ = ["put", "put_along_axis", "repeat", "take", "take_along_axis"]


def take(
    x: Any, /, indices: Any, axis: int | None = None, out: Array | None = None, mode: str = "raise"
) -> Array:
    """The elements at `indices` along `axis`, or in the flattened array.

    An index out of range is an `IndexError`, unless `mode` says to "wrap" or to "clip" it.
    """
    x, along = _with_axis("take", x, indices, axis)
    index = indexing.checked(x, along, _integers("take", indices, x), _bounds("take", mode), along)
    taken = gather_scatter.gather(x, selection.select(x.shape, [index], along))
    return assignment.store_result("take", out, taken)


def put(a: Array, ind: Any, v: Any, mode: str = "raise") -> None:
    """Writes the values `v`, repeated as needed, at the positions `ind` of the flattened array."""
    assignment.check_destination("put", a)
    check_writable(a)
    positions, bounds = _integers("put", ind, a).reshape(-1), _bounds("put", mode)
    values = creation.operand("put", v, a._value.engine, a.dtype).reshape(-1)
    if not values.size:
        return
    if values.size not in (1, positions.size):
        values = take(values, creation.iota(positions.size, dt.int64, a.device), mode="wrap")
    flat = reshaped_view(a, (a.size,))
    target = a.flatten() if flat is None else flat
    index = indexing.checked(target, 0, positions, bounds, 0, seeks_repeats=True)
    assignment.assign_selected(target, selection.select(target.shape, [index], 0), values)
    if flat is None:
        a[...] = target.reshape(a.shape)


def take_along_axis(x: Any, /, indices: Any, axis: int | None = -1) -> Array:
    """For each line along `axis`, its elements at the matching line of `indices`."""
    x, along = _with_axis("take_along_axis", x, indices, axis)
    return gather_scatter.gather(x, _along("take_along_axis", x, indices, along))


def put_along_axis(arr: Array, indices: Any, values: Any, axis: int | None) -> None:
    """The inverse of `take_along_axis`: writes the values where that would read."""
    assignment.check_destination("put_along_axis", arr)
    check_writable(arr)
    if axis is None:
        if np.ndim(indices) != 1:
            raise ValueError(
                f"put_along_axis: with axis=None indices need one axis, not shape {np.shape(indices)}"
            )
        put(arr, indices, assignment.fitted(values, np.shape(indices), arr))
    else:
        along = arguments.as_axis("put_along_axis", axis, arr.ndim)
        assignment.assign_selected(arr, _along("put_along_axis", arr, indices, along), values)


def repeat(x: Any, /, repeats: Any, axis: int | None = None) -> Array:
    """Each element along `axis`, or of the flattened array, as many times as `repeats` says.

    Counts that are on the device decide the result's shape, so their sum is read back.
    """
    x, along = _with_axis("repeat", x, repeats, axis)
    before, extent, after = x.shape[:along], x.shape[along], x.shape[along + 1 :]
    counts = _integers("repeat", repeats, x)
    if counts.ndim > 1 or counts.size not in (1, extent):
        raise ValueError(f"repeat: counts of shape {counts.shape} do not match an axis of {extent} elements")
    least, total = _least_and_total(counts) if counts.size else (0, 0)
    if least < 0:
        raise ValueError(f"repeat: a count, {least}, is negative")
    arguments.check_size("repeat", (*before, total * extent if counts.size == 1 else total, *after))
    if counts.size == 1:
        spread = views.broadcast_to(views.expand_dims(x, along + 1), (*before, extent, total, *after))
        return spread.copy().reshape((*before, extent * total, *after))
    ends = scans.scan("add", creation.operand("repeat", counts, x._value.engine), 0, dt.int64)
    sources = search(ends, creation.iota(total, dt.int64, x.device), right=True)
    return gather_scatter.take(x, sources, along)


def _least_and_total(counts: indexing.Positions) -> tuple[int, int]:
    """The halves of the counts are summed apart, so that the total cannot wrap."""
    wide = counts.astype(dt.uint64)
    found: Any = [counts.min().astype(dt.uint64), (wide >> 32).sum(), (wide & 0xFFFFFFFF).sum()]
    if isinstance(counts, Array):
        found = transfer.peek(joining.stack(found), "repeat")
    least = found[0].astype(counts.dtype)
    return int(least), (int(found[1]) << 32) + int(found[2])


def _with_axis(name: str, a: Any, beside: Any, axis: int | None) -> tuple[Array, int]:
    """The operand and its checked axis. Host data goes to the device of `beside`, if that is an array."""
    x = creation.operand(name, a, creation.engine_among([beside]))
    if axis is None or not x.shape:
        x = x.reshape(x.size)
    return x, arguments.as_axis(name, axis or 0, x.ndim)


def _bounds(name: str, mode: str) -> Bounds:
    match mode:
        case "raise" | "wrap" | "clip":
            return mode
    raise ValueError(f'{name}: mode must be "raise", "wrap" or "clip", not {mode!r}')


def _integers(name: str, given: Any, like: Array) -> indexing.Positions:
    found = indexing.as_positions(name, given, like._value.engine)
    if found.dtype.kind not in "biu":
        raise TypeError(f"{name}: expected integers, got {found.dtype}. Use astype.")
    return found.astype(dt.uint8) if found.dtype.kind == "b" else found


def _along(name: str, x: Array, indices: Any, axis: int) -> selection.Selection:
    positions = indexing.as_positions(name, indices, x._value.engine)
    if positions.dtype.kind not in "iu":
        raise IndexError(f"{name}: indices must be integers, not {positions.dtype}")
    if positions.ndim != x.ndim:
        raise ValueError(f"{name}: indices of shape {positions.shape} need as many axes as shape {x.shape}")
    return selection.along(x.shape, indexing.checked(x, axis, positions, "raise", axis))
