"""NumPy's advanced indexing: turns an index that holds arrays into a view and a selection from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile._compiler import ops
from fusile._core import mirrors
from fusile._core.array import Array, Mode, check_writable
from fusile._core.views import reshaped_view
from fusile._fusion.graph import lock
from fusile._fusion.layout import Shape
from fusile._native import indexed
from fusile._numpy import (
    assignment,
    creation,
    elementwise,
    index_arrays,
    scattering,
    searching,
)
from fusile._primitives import gather_scatter, selection
from fusile._primitives.compact import true_positions
from fusile._runtime import may_read_back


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


def is_array(part: Any) -> bool:
    """Whether a part of an index calls for advanced indexing."""
    if isinstance(part, Array | np.ndarray | np.bool_ | bool):
        return True
    return hasattr(part, "__len__") and not isinstance(part, str | bytes | dict | set)


def get(x: Array, index: tuple[Any, ...]) -> Array:
    parsed = _parse(x, index)
    # NumPy's integers give a view. That takes their values, so it is a copy only where they cannot be read.
    is_view = len(parsed.parts) < parsed.view.ndim and all(map(_stands_for_an_integer, parsed.parts))
    if is_view and may_read_back():
        return indexed(x, index)
    source, picks = _resolve(parsed)
    if is_view:
        return mirrors.mirror(
            source,
            lambda rows: gather_scatter.gather(rows, picks),
            Mode.PICKED,
            lambda rows, value: scattering.assign(rows, picks, value),
        )
    result = gather_scatter.gather(source, picks)
    if not result.shape and any(part is Ellipsis for part in index):
        result._mode = Mode.WRITABLE
    return result


def put(x: Array, index: tuple[Any, ...], value: Any) -> None:
    parsed = _parse(x, index)
    view, (first, *others), at = parsed
    if not others and first.is_mask:
        check_writable(view)
        if not isinstance(value, Array | int | float | complex | np.generic):
            value = creation.implicit("assignment", value, view._value.engine, view.dtype)
        # A value that is the same for every pick needs no count of them.
        after = view.shape[first.axis + max(first.array.ndim, 1) :]
        if at == first.axis and math.prod(np.shape(value)[: -len(after) or None]) == 1:
            mask = creation.operand("indexing", first.array, view._value.engine)
            values = assignment.fitted(value, (1, *after), view)
            mask = mask.reshape(mask.shape + (1,) * len(after))
            with lock:  # the other elements are written back, and must not undo another thread's write
                assignment.store_result("assignment", view, elementwise.apply(ops.where, mask, values, view))
            return
    scattering.assign(*_resolve(parsed), value)


def scatter(op_name: str, target: Array, index: Any, values: Any) -> None:
    """`target[index] = op(target[index], values)`, once for each time that an element is picked."""
    parts = as_parts(index)
    if not any(map(is_array, parts)):
        target, parts = indexed(target, parts)[None], (np.zeros((), np.int64),)
    view, picks = _resolve(_parse(target, parts))
    scattering.update(op_name, view, picks.checking("drop"), values)


def _stands_for_an_integer(part: _Part) -> bool:
    return type(part.array) is Array and part.array._mode is Mode.SCALAR and not part.is_mask


def _parse(x: Array, index: tuple[Any, ...]) -> _Parsed:
    arrays = {place: _as_array(x, part) for place, part in enumerate(index) if is_array(part)}
    if len(index) == 1 and x.shape:  # the usual case needs no view
        only = _Part(arrays[0], 0, 0)
        if not only.is_mask or only.array.shape == x.shape:
            return _Parsed(x, [only], 0)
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
    array = index_arrays.as_positions("indexing", part, x._value.engine)
    if array.dtype.kind not in "biu":
        raise IndexError(f"arrays used as indices must hold integers or booleans, not {array.dtype}")
    return array


def _resolve(parsed: _Parsed) -> tuple[Array, selection.Selection]:
    view, indices, merged_away = parsed.view, [], 0
    for part in parsed.parts:
        axis = part.axis - merged_away
        if not part.is_mask:
            indices.append(index_arrays.checked(view, axis, part.array, shown=part.shown))
            continue
        extents = part.array.shape or (1,)
        flat = _true_positions(part.array, view)
        merged = (*view.shape[:axis], math.prod(extents), *view.shape[axis + len(extents) :])
        if len(extents) > 1 and (as_one_axis := reshaped_view(view, merged)) is not None:
            view, merged_away, extents = as_one_axis, merged_away + len(extents) - 1, (math.prod(extents),)
        indices += _coordinates(flat, extents, axis)
    return view, selection.select(view.shape, indices, parsed.at)


def _true_positions(mask: Any, like: Array) -> Array:
    if type(mask) is Array:
        return true_positions(mask, "indexing with a mask")
    if not mask.shape:
        return creation.zeros(int(mask), np.int32, device=like.device)
    return creation.implicit("indexing", np.flatnonzero(mask), like._value.engine)


def _coordinates(flat: Array, extents: Shape, first_axis: int) -> Sequence[selection.Index]:
    found = searching.unravelled(flat, extents)
    return [selection.Index(axis, along, distinct=True) for axis, along in enumerate(found, start=first_axis)]


def as_parts(index: Any) -> tuple[Any, ...]:
    return tuple(index) if isinstance(index, tuple) else (index,)
