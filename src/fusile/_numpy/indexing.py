"""NumPy's indexing. Integers, slices, `None` and `...` give a view, and arrays a selection from one.

An array of integers on the host is checked at once, and one on the device by the kernel that uses it.
"""

from __future__ import annotations

import math
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms import addressing
from fusile._algorithms.addressing import Bounds
from fusile._algorithms.groups import position_type
from fusile._algorithms.index_sites import calling_site
from fusile._compiler import ops
from fusile._core import batching, borrowing, host_data, mirrors
from fusile._core.array import Array, Mode, check_writable
from fusile._core.elementwise import type_of
from fusile._core.recipes import repeatable
from fusile._core.views import as_mutable, as_scalar, reshaped_view
from fusile._fusion.graph import lock
from fusile._fusion.layout import Shape
from fusile._native import bytes_at_hand, checked_at_hand, indexed
from fusile._numpy import assignment, creation, elementwise
from fusile._primitives import gather_scatter, selection
from fusile._primitives.compact import true_positions
from fusile._primitives.selection import Index
from fusile._runtime import Engine, may_read_back

#: An array of indices, on the device or still on the host.
Positions: TypeAlias = Array | host_data.Host

_BASIC = frozenset([int, slice, NoneType, EllipsisType])

#: Up to this many indices on the host are searched for repeats, which a write must otherwise settle.
#: As many that are at hand on the device are treated alike, which saves their kernel a record of faults.
_FEW = 4096

_UNCHANGING = frozenset([Array, slice, NoneType, EllipsisType])


class _Part(NamedTuple):
    """An array in an index."""

    array: Any  #: on the device or on the host
    axis: int  #: its first in the view
    shown: int  #: its first in the array that is indexed

    @property
    def is_mask(self) -> bool:
        return self.array.dtype.kind == "b"


class _Parsed(NamedTuple):
    view: Array  #: with the axes that arrays index left whole; a 0-d mask has a new one
    parts: list[_Part]
    at: int  #: how many of the view's other axes come before those of the arrays in the result


def get(x: Array, index: Any) -> Array:
    if (picked := borrowing.pick(x, index)) is not None:
        return picked
    parts = tuple(index) if isinstance(index, tuple) else (index,)
    if any(map(_is_array, parts)):
        if _may_repeat(x, parts):
            return _get_by_recipe(x, parts, calling_site(0))
        return _get_selected(x, parts)
    result = indexed(as_mutable(x), parts)
    if result.shape or any(part is Ellipsis for part in parts):
        return result
    return as_scalar(result)  # a snapshot, so that `a[0], a[1] = a[1], a[0]` swaps


def put(x: Array, index: Any, value: Any) -> None:
    if borrowing.assign(x, index, value):
        return
    parts = tuple(index) if isinstance(index, tuple) else (index,)
    if not any(map(_is_array, parts)):
        assignment.assign(indexed(x, parts), value)
    elif type(value) is Array and _may_repeat(x, parts):
        _put_by_recipe(x, parts, value, calling_site(0))
    else:
        _put_selected(x, parts, value)


def _may_repeat(x: Array, parts: tuple[Any, ...]) -> bool:
    """No number in the index may change from call to call, and the host cannot look at the positions."""
    return x._value.engine.limits.simt and _UNCHANGING.issuperset(map(type, parts))


@repeatable
def _get_by_recipe(x: Array, index: tuple[Any, ...], site: int) -> Array:
    """A fault names the user's line, so each `site` has a recipe of its own."""
    return _get_selected(x, index)


@repeatable
def _put_by_recipe(x: Array, index: tuple[Any, ...], value: Array, site: int) -> tuple[()]:
    _put_selected(x, index, value)
    return ()


def _is_array(part: Any) -> bool:
    """Whether a part of an index calls for advanced indexing."""
    if type(part) in _BASIC:
        return False
    if isinstance(part, (Array, list, np.ndarray, np.bool_, bool)):
        return True
    return hasattr(part, "__len__") and not isinstance(part, str | bytes | dict | set)


def _get_selected(x: Array, index: tuple[Any, ...]) -> Array:
    parsed = _parse(x, index)
    # NumPy's integers give a view. That takes their values, so it is a copy only where they cannot be read.
    is_view = len(parsed.parts) < parsed.view.ndim and all(map(_stands_for_an_integer, parsed.parts))
    if is_view and may_read_back() and not batching.batches_of([part.array for part in parsed.parts]):
        return indexed(x, index)
    source, indices = _indices(parsed)
    if is_view:
        picks = selection.select(source.shape, indices, parsed.at)
        return mirrors.mirror(
            source,
            lambda rows: gather_scatter.gather(rows, picks),
            Mode.PICKED,
            lambda rows, value: assignment.assign_selected(rows, picks, value),
        )
    result = gather_scatter.gather_by(source, indices, parsed.at)
    if not result.shape and any(part is Ellipsis for part in index):
        result._mode = Mode.WRITABLE
    return result


def _put_selected(x: Array, index: tuple[Any, ...], value: Any) -> None:
    parsed = _parse(x, index)
    view, (first, *others), at = parsed
    if not others and first.is_mask:
        check_writable(view)
        if not isinstance(value, creation.NUMBERS):
            value = creation.operand("assignment", value, view._value.engine, view.dtype)
        # A value that is the same for every pick needs no count of them.
        after = view.shape[first.axis + max(first.array.ndim, 1) :]
        if at == first.axis and math.prod(getattr(value, "shape", ())[: -len(after) or None]) == 1:
            mask = creation.operand("indexing", first.array, view._value.engine)
            values = assignment.fitted(value, (1, *after), view)
            mask = mask[(..., *[None] * len(after))] if after else mask
            with lock:  # the other elements are written back, and must not undo another thread's write
                view[...] = elementwise.apply(ops.where, mask, values, view)
            return
    assignment.assign_selected(*_resolve(parsed, True), value)


def scatter(op: str, target: Array, index: Any, value: Any) -> None:
    """`target[index] = op(target[index], value)`, once for each time that an element is picked."""
    if borrowing.update(op, target, index, value):
        return
    parts = tuple(index) if isinstance(index, tuple) else (index,)
    if not any(map(_is_array, parts)):
        target, parts = indexed(target, parts)[None], (np.zeros((), np.int64),)
    view, picks = _resolve(_parse(target, parts))
    check_writable(view)
    if not isinstance(value, creation.NUMBERS):
        value = creation.operand(op, value, view._value.engine)
    dtype = gather_scatter.operand_type(op, view, dt.bool_ if type(value) is bool else type_of(value))
    values = assignment.fitted(value, picks.shape, view, dtype)
    gather_scatter.update(op, view, picks.checking("drop"), values)


def _stands_for_an_integer(part: _Part) -> bool:
    return type(part.array) is Array and part.array._mode is Mode.SCALAR and not part.is_mask


def _parse(x: Array, index: tuple[Any, ...]) -> _Parsed:
    arrays = {place: _as_array(x, part) for place, part in enumerate(index) if _is_array(part)}
    if len(arrays) == 1 and 0 in arrays and len(index) <= x.ndim:  # the usual cases are quickly told
        only = _Part(arrays[0], 0, 0)
        if len(index) == 1 and (not only.is_mask or only.array.shape == x.shape):
            return _Parsed(x, [only], 0)
        if not only.is_mask:
            return _Parsed(indexed(x, (slice(None), *index[1:])), [only], 0)
    widths = [
        arrays[place].ndim
        if place in arrays and arrays[place].dtype.kind == "b"
        else int(part is not None and part is not Ellipsis)
        for place, part in enumerate(index)
    ]
    unnamed = max(x.ndim - sum(widths), 0)

    plain: list[Any] = []
    parts: list[_Part] = []
    picking: list[tuple[int, int]] = []  # where arrays and integers stand in the index and in the view
    axis = shown = 0
    for place, (part, width) in enumerate(zip(index, widths, strict=True)):
        if place in arrays:
            parts.append(_Part(arrays[place], axis, shown))
            picking.append((place, axis))
            plain += [slice(None)] * width or [None]
            axis += width or 1
        else:
            plain.append(part)
            if part is Ellipsis:
                axis, shown = axis + unnamed, shown + unnamed
            elif part is None or type(part) is slice:
                axis += 1
            else:
                picking.append((place, axis))
        shown += width

    view = indexed(x, tuple(plain))
    for mask, axis, shown in (part for part in parts if part.is_mask):
        extents = view.shape[axis : axis + mask.ndim]
        if 0 in mask.shape:  # as in NumPy, an empty axis of a mask fits any extent
            view = view[(*[slice(None)] * axis, *[slice(None if n else 0) for n in mask.shape])]
        if mask.shape != view.shape[axis : axis + mask.ndim]:
            raise IndexError(
                f"a boolean index of shape {mask.shape} does not match the extents {extents} "
                f"from axis {shown} of shape {x.shape}"
            )
    adjacent = picking[-1][0] - picking[0][0] == len(picking) - 1
    return _Parsed(view, parts, picking[0][1] if adjacent else 0)


def _as_array(x: Array, part: Any) -> Any:
    array = as_positions("indexing", part, x._value.engine)
    if array.dtype.kind not in "biu":
        raise IndexError(f"arrays used as indices must hold integers or booleans, not {array.dtype}")
    return array


def _resolve(parsed: _Parsed, seeks_repeats: bool = False) -> tuple[Array, selection.Selection]:
    view, indices = _indices(parsed, seeks_repeats)
    return view, selection.select(view.shape, indices, parsed.at)


def _indices(parsed: _Parsed, seeks_repeats: bool = False) -> tuple[Array, list[Index]]:
    view, indices, merged_away = parsed.view, [], 0
    for part in parsed.parts:
        axis = part.axis - merged_away
        if not part.is_mask:
            indices.append(checked(view, axis, part.array, "raise", part.shown, seeks_repeats))
            continue
        extents = part.array.shape or (1,)
        flat = _true_positions(part.array, view)
        if len(extents) == 1:
            indices.append(Index(axis, flat, distinct=True))
            continue
        merged = (*view.shape[:axis], math.prod(extents), *view.shape[axis + len(extents) :])
        if (as_one_axis := _merged(view, merged)) is not None:
            view, merged_away, extents = as_one_axis, merged_away + len(extents) - 1, (math.prod(extents),)
        coordinates = enumerate(unravelled(flat, extents), start=axis)
        indices += [Index(each, along, distinct=True) for each, along in coordinates]
    return view, indices


def _merged(x: Array, shape: Shape) -> Array | None:
    """As `reshaped_view`, which is slower for an array that is no view."""
    return x.reshape(shape) if x._base is None else reshaped_view(x, shape)


def _true_positions(mask: Any, like: Array) -> Array:
    if type(mask) is Array:
        return true_positions(mask, "indexing with a mask")
    if not mask.shape:
        return creation.zeros(int(mask), np.int32, device=like.device)
    return creation.implicit("indexing", np.flatnonzero(mask), like._value.engine)


def unravelled(flat: Array, shape: Shape) -> list[Array]:
    """Positions in C order as an index for each axis."""
    indices = []
    for extent in shape[:0:-1]:
        indices.append(flat % extent)
        flat = flat // extent
    return [flat, *indices[::-1]]


def as_positions(name: str, given: Any, engine: Engine) -> Positions:
    """An index as an array: on the device if it is there, else on the host, where it can be checked now."""
    found = given if type(given) is Array else creation.on_a_device(given, engine)
    if found is not None:
        return creation.operand(name, found, engine)
    host = host_data.as_numpy(name, given)
    return host if host.size or isinstance(given, np.ndarray) else host.astype(np.int64)


def checked(
    x: Array, axis: int, positions: Positions, bounds: Bounds, shown: int, seeks_repeats: bool = False
) -> Index:
    """Integers that a user gave for an axis of `x`. Errors call it the axis `shown`."""
    extent, is_few = x.shape[axis], positions.size <= _FEW
    if isinstance(positions, Array):
        if bounds != "raise":
            return Index(axis, positions, bounds)
        if not is_few or (good := checked_at_hand(positions, extent)) is None:
            return Index(axis, positions, bounds, site=calling_site(shown))
        found = bytes_at_hand(good) if seeks_repeats else None
        return Index(
            axis, good, distinct=bool(found and _are_distinct(np.frombuffer(found, good.dtype), extent))
        )
    distinct = False
    if bounds == "raise" and positions.size:
        for extreme in int(positions.max()), int(positions.min()):
            if not -extent <= extreme < extent:
                raise IndexError(addressing.out_of_bounds(extreme, shown, extent))
        positions, bounds = positions.astype(position_type(extent), copy=False), "trust"
        distinct = seeks_repeats and is_few and _are_distinct(positions, extent)
    return Index(axis, creation.implicit("indexing", positions, x._value.engine), bounds, distinct)


def _are_distinct(positions: host_data.Host, extent: int) -> bool:
    return len(set((positions.astype(np.int64).ravel() % extent).tolist())) == positions.size
