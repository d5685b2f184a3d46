"""Indexing. Integers, slices, `None` and `...` give views; arrays are left to `advanced`."""

from __future__ import annotations

from types import EllipsisType, NoneType
from typing import Any

from fusile._core.array import Array
from fusile._core.views import as_mutable, as_scalar
from fusile._native import indexed
from fusile._numpy import advanced, assignment

_BASIC = frozenset([int, slice, NoneType, EllipsisType])


def get(x: Array, index: Any) -> Array:
    parts = index if type(index) is tuple else advanced.as_parts(index)
    if not _BASIC.issuperset(map(type, parts)) and any(map(advanced.is_array, parts)):
        return advanced.get(x, parts)
    result = indexed(as_mutable(x), parts)
    if result.shape or any(part is Ellipsis for part in parts):
        return result
    return as_scalar(result)  # a snapshot, so that `a[0], a[1] = a[1], a[0]` swaps


def put(x: Array, index: Any, value: Any) -> None:
    parts = index if type(index) is tuple else advanced.as_parts(index)
    if not _BASIC.issuperset(map(type, parts)) and any(map(advanced.is_array, parts)):
        advanced.put(x, parts, value)
    else:
        assignment.assign(indexed(x, parts), value)
