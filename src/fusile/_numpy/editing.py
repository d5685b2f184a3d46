"""Adding, dropping and choosing elements. Where data decides the shape or may be out of range, these wait."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms.addressing import out_of_bounds
from fusile._core import arguments
from fusile._core.array import Array
from fusile._core.views import as_scalar
from fusile._numpy import assignment, creation, elementwise, ranges
from fusile._numpy.grids import confined
from fusile._numpy.joining import concat
from fusile._numpy.pointwise import choose_by, select
from fusile._numpy.searching import flatnonzero, searchsorted
from fusile._numpy.sorting import sort
from fusile._numpy.views import along, broadcast_to, moveaxis, with_axis, with_rank
from fusile._primitives import checks
from fusile._primitives.write import finished

__all__ = ["apply_along_axis", "choose", "compress", "delete", "extract", "insert", "place", "trim_zeros"]


def delete(arr: Any, obj: Any, axis: int | None = None) -> Array:
    """A copy without the positions `obj` along `axis`: an index, a slice, several indices or a mask."""
    x, axis = with_axis("delete", arr, axis)
    extent = x.shape[axis]
    if isinstance(obj, int | np.integer):
        if not -extent <= obj < extent:
            raise IndexError(f"delete: {out_of_bounds(int(obj), axis, extent)}")
        obj = slice(obj % extent, obj % extent + 1)
    if not isinstance(obj, slice):
        obj = creation.operand("delete", obj, x._value.engine)
        if obj.dtype is dt.bool_ and obj.shape != (extent,):
            raise ValueError(f"delete: a mask of shape {obj.shape} does not fit an axis of size {extent}")
        obj = obj if obj.size else slice(0)
    if isinstance(obj, slice) and (gone := range(extent)[obj]).step == 1:
        after = gone.start + len(gone)
        return concat([along(x, axis, slice(gone.start)), along(x, axis, slice(after, None))], axis)
    kept = creation.ones_like(x, bool, shape=extent)
    kept[obj] = False
    return compress(kept, x, axis)


def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Array:
    """A copy with `values` before the positions `obj` along `axis`."""
    x, axis = with_axis("insert", arr, axis)
    extent = x.shape[axis]
    values = with_rank(creation.asarray(values, x.dtype, device=x.device), x.ndim)
    if isinstance(obj, slice):
        obj = ranges.arange(*obj.indices(extent), device=x.device)
    index = np.asarray(obj) if isinstance(obj, int) else creation.operand("insert", obj, x._value.engine)
    if index.ndim > 1:
        raise ValueError(f"insert: the positions must be a number or a vector, not of shape {index.shape}")
    if index.dtype == dt.bool_:
        index = flatnonzero(index)
    elif index.dtype.kind in "iu" and index.dtype.itemsize < 8:
        index = index.astype(dt.int64)
    wrong: Any = (index < -extent) | (index > extent)
    if type(index) is Array and index.size and not checks.can_read(index):
        message = f"insert: a position is out of bounds for axis {axis} with size {extent}"
        places = checks.unless(wrong, IndexError, message, choose_by(index < 0, index + extent, index))
        if index.size == 1:
            values = values if index.ndim else moveaxis(values, 0, axis)
            places = broadcast_to(places, values.shape[axis])
        return _interleaved(x, axis, places, values)
    if wrong.any():
        raise IndexError(f"insert: {out_of_bounds(obj, axis, extent)}")
    if not index.size:
        return x.copy()
    if index.size > 1:
        return _interleaved(x, axis, choose_by(index < 0, index + extent, index), values)

    cut = operator.index(index.item())
    values = values if index.ndim else moveaxis(values, 0, axis)
    block = broadcast_to(values, (*x.shape[:axis], values.shape[axis], *x.shape[axis + 1 :]))
    return concat([along(x, axis, slice(cut)), block, along(x, axis, slice(cut, None))], axis)


def _interleaved(x: Array, axis: int, places: Array, values: Array) -> Array:
    """Each element moves up by the number of new ones that go before it."""
    old, before = ranges.arange(x.shape[axis], device=x.device), (slice(None),) * axis
    result = creation.empty_like(x, shape=(*x.shape[:axis], len(old) + len(places), *x.shape[axis + 1 :]))
    result[(*before, places + places.argsort().argsort())] = values
    result[(*before, old + searchsorted(sort(places), old, side="right"))] = x
    return finished(result)


def compress(condition: Any, a: Any, axis: int | None = None, out: Array | None = None) -> Array:
    """The slices along `axis` for which the vector `condition` is true."""
    condition, a = creation.operands("compress", condition, a)
    if condition.ndim != 1:
        raise ValueError(f"compress: the condition must be a vector, not of shape {condition.shape}")
    return assignment.store_result("compress", out, a.take(flatnonzero(condition), axis))


def extract(condition: Any, arr: Any) -> Array:
    """The elements of the flattened `arr` where the flattened `condition` is true."""
    condition, arr = creation.operands("extract", condition, arr)
    return compress(condition.ravel(), arr)


def place(arr: Array, mask: Any, vals: Any) -> None:
    """Writes `vals` in turn, and over again if they run out, at the places where `mask` is true."""
    assignment.check_destination("place", arr)
    _, mask = creation.operands("place", arr, mask)
    if mask.size != arr.size:
        raise ValueError(f"place: a mask of shape {mask.shape} does not fit shape {arr.shape}")
    chosen = mask.reshape(arr.shape) != 0
    values = creation.asarray(vals, arr.dtype, device=arr.device).ravel()
    if values.size:
        turns = (chosen.cumsum() - 1).reshape(arr.shape) % values.size
        arr[...] = choose_by(chosen, values[turns], arr)
    elif chosen.any():
        raise ValueError("place: there are no values to write")


def choose(a: Any, choices: Any, out: Array | None = None, mode: str = "raise") -> Array:
    """At each place, the element of the choice that `a` numbers. `mode` is "raise", "wrap" or "clip"."""
    engine, _, (a, *options) = elementwise.prepare("choose", (a, *choices))
    index = confined("choose", creation.operand("choose", a, engine), len(options), mode)
    chosen = select([index == number for number in range(len(options))], options, options[0])
    return assignment.store_result("choose", out, as_scalar(chosen))


def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Array:
    """A view without the zeros at the front ("f"), at the back ("b"), or at both ends of each `axis`."""
    x, ends = creation.operand("trim_zeros", filt), trim.lower()
    if ends not in ("f", "b", "fb", "bf"):
        raise ValueError(f'trim_zeros: needs "f", "b" or "fb", not {trim!r}')
    index = [slice(None)] * x.ndim
    for each in arguments.as_axes("trim_zeros", axis, x.ndim):
        kept = flatnonzero(x.any(tuple(other for other in range(x.ndim) if other != each)))
        first, last = (int(kept[0]), int(kept[-1])) if kept.size else (0, -1)
        index[each] = slice(first if "f" in ends else 0, last + 1 if "b" in ends or last < 0 else None)
    return x[tuple(index)]


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Array:
    """`func1d` of each vector along `axis`. It is a Python loop, with a launch or more for each."""
    x, axis = with_axis("apply_along_axis", arr, axis)
    vectors = moveaxis(x, axis, -1)
    others = vectors.shape[:-1]
    if 0 in others:
        raise ValueError(f"apply_along_axis: shape {x.shape} holds no vector along axis {axis}")
    results = [func1d(vectors[index], *args, **kwargs) for index in np.ndindex(others)]
    stacked = creation.asarray(results, device=x.device)
    stacked = stacked.reshape(others + stacked.shape[1:])
    return moveaxis(stacked, range(len(others), stacked.ndim), range(axis, axis + stacked.ndim - len(others)))
