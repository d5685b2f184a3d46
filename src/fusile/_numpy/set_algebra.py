"""Unions, intersections and differences of arrays, in terms of `unique` and `isin`."""

from __future__ import annotations

from typing import Any

from fusile._core.array import Array
from fusile._numpy import creation
from fusile._numpy.dtypes import result_type
from fusile._numpy.joining import concat
from fusile._numpy.sets import isin, unique
from fusile._numpy.sorting import sort

__all__ = ["intersect1d", "setdiff1d", "setxor1d", "union1d"]


def union1d(ar1: Any, ar2: Any) -> Array:
    """The sorted values that are in either array. It waits for their number."""
    return unique(concat([ar1, ar2], None))


def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    """The sorted values that are in both arrays, and with `return_indices` where each has them first."""
    a, b = creation.operands("intersect1d", ar1, ar2)
    dtype = result_type(a, b)
    if not return_indices:
        values = sort(a.ravel()) if assume_unique else unique(a)
        return values[isin(values, b)].astype(dtype, copy=False)
    (of_a, in_a), (of_b, in_b) = unique(a, return_index=True), unique(b, return_index=True)
    shared = isin(of_a, of_b)
    return of_a[shared].astype(dtype, copy=False), in_a[shared], in_b[isin(of_b, of_a)]


def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    """The values of `ar1` that are not in `ar2`: sorted, unless `assume_unique` keeps their order."""
    a, b = creation.operands("setdiff1d", ar1, ar2)
    values = a.ravel() if assume_unique else unique(a)
    return values[~isin(values, b)]


def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    """The sorted values that are in exactly one of the arrays."""
    return sort(concat([setdiff1d(ar1, ar2, assume_unique), setdiff1d(ar2, ar1, assume_unique)]))
