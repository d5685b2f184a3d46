"""Indexing. Integers, slices, `None` and `...` give views; arrays are left to `advanced`."""

from __future__ import annotations

import operator
from types import EllipsisType, NoneType
from typing import Any

from fusile._algorithms.addressing import out_of_bounds
from fusile._array import advanced, assignment, views
from fusile._array.array import Array
from fusile._fusion._warm import configure, indexed

_BASIC = frozenset([int, slice, NoneType, EllipsisType])


def get(x: Array, index: Any) -> Array:
    parts = index if type(index) is tuple else as_parts(index)
    if not _BASIC.issuperset(map(type, parts)) and any(map(advanced.is_array, parts)):
        return advanced.get(x, parts)
    result = indexed(views.as_mutable(x), parts)
    if result.shape or any(part is Ellipsis for part in parts):
        return result
    return views.as_scalar(result)  # a snapshot, so that `a[0], a[1] = a[1], a[0]` swaps


def put(x: Array, index: Any, value: Any) -> None:
    parts = index if type(index) is tuple else as_parts(index)
    if not _BASIC.issuperset(map(type, parts)) and any(map(advanced.is_array, parts)):
        advanced.put(x, parts, value)
    else:
        assignment.assign(indexed(x, parts), value)


def as_parts(index: Any) -> tuple[Any, ...]:
    return tuple(index) if isinstance(index, tuple) else (index,)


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


configure(position=_position)
