"""Indexing. Integers, slices, `None` and `...` give views, here; arrays are left to `advanced`."""

from __future__ import annotations

import operator
from types import EllipsisType, NoneType
from typing import Any

from fusile._algorithms.addressing import out_of_bounds
from fusile._array import advanced, assignment, views
from fusile._array.array import Array, window
from fusile._fusion.graph import as_view

_BASIC = frozenset([int, slice, NoneType, EllipsisType])


def get(x: Array, index: Any) -> Array:
    parts = index if type(index) is tuple else as_parts(index)
    if not _BASIC.issuperset(map(type, parts)) and any(map(advanced.is_array, parts)):
        return advanced.get(x, parts)
    result = basic(views.as_mutable(x), parts)
    if result.shape or any(part is Ellipsis for part in parts):
        return result
    return views.as_scalar(result)  # a snapshot, so that `a[0], a[1] = a[1], a[0]` swaps


def put(x: Array, index: Any, value: Any) -> None:
    parts = index if type(index) is tuple else as_parts(index)
    if not _BASIC.issuperset(map(type, parts)) and any(map(advanced.is_array, parts)):
        advanced.put(x, parts, value)
    else:
        assignment.assign(basic(x, parts), value)


def as_parts(index: Any) -> tuple[Any, ...]:
    return tuple(index) if isinstance(index, tuple) else (index,)


def basic(x: Array, parts: tuple[Any, ...]) -> Array:
    view = as_view(x._value)
    kinds = list(map(type, parts))
    ellipses = kinds.count(EllipsisType)
    unnamed = len(view.shape) - len(parts) + kinds.count(NoneType) + ellipses
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    if unnamed < 0:
        raise IndexError(f"too many indices for shape {view.shape}: {len(view.shape) - unnamed} were given")

    shape: list[int] = []
    strides: list[int] = []
    offset, axis = view.offset, 0
    for part in parts if ellipses else (*parts, ...):
        if part is None:
            shape.append(1)
            strides.append(0)
        elif part is Ellipsis:
            shape += view.shape[axis : axis + unnamed]
            strides += view.strides[axis : axis + unnamed]
            axis += unnamed
        elif type(part) is slice:
            start, stop, step = part.indices(view.shape[axis])
            count = len(range(start, stop, step))
            shape.append(count)
            strides.append(view.strides[axis] * (step if count > 1 else 1))
            offset += start * view.strides[axis] if count else 0
            axis += 1
        else:
            offset += _position(part, axis, view.shape[axis]) * view.strides[axis]
            axis += 1
    return window(x, tuple(shape), tuple(strides), offset)


def _position(index: Any, axis: int, extent: int) -> int:
    try:
        position = operator.index(index)
    except TypeError:
        raise IndexError(
            f"{index!r} is not an index: use integers, slices, `...`, None, or arrays of integers or booleans"
        ) from None
    if not -extent <= position < extent:
        raise IndexError(out_of_bounds(position, axis, extent))
    return position % extent
