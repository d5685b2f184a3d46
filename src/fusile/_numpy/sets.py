"""Arrays as sets. The distinct elements are found by sorting, and their number is read back."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import arguments
from fusile._core.array import Array
from fusile._numpy import creation, elementwise, joining, ranges, reductions, scans, searching, sorting, views
from fusile._primitives import gather_scatter, selection
from fusile._primitives.compact import true_positions

__all__ = [
    "UniqueAllResult",
    "UniqueCountsResult",
    "UniqueInverseResult",
    "intersect1d",
    "isin",
    "setdiff1d",
    "setxor1d",
    "union1d",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]

#: Up to this many candidates are compared one by one, in the reader's kernel.
_FEW = 16


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or slices along `axis`, in order whether or not `sorted` demands it.

    On request, also where each first occurs, which of them each element is, and how often each occurs.
    """
    x = creation.operand("unique", ar)
    if axis is None:
        items = x.reshape(x.size)
        order = sorting.order_of(items) if return_index or return_inverse else None
    else:
        along = arguments.as_axis("unique", axis, x.ndim)
        items = views.moveaxis(x, along, 0)
        columns = items.reshape(len(items), math.prod(items.shape[1:])).T
        order = sorting.lexsort(columns[::-1]) if len(columns) else ranges.arange(len(items), device=x.device)
    ordered = sorting.sort(items) if order is None else gather_scatter.take(items, order)
    is_first = _begins_a_run(ordered, equal_nan and items.ndim == 1)
    firsts = true_positions(is_first, "unique")
    values = gather_scatter.take(ordered, firsts)

    results = [views.moveaxis(values, 0, along).copy() if axis else values]
    if order is not None and return_index:
        results.append(gather_scatter.take(order, firsts).astype(dt.int64))
    if order is not None and return_inverse:
        inverse = creation.empty(len(items), dt.int64, device=x.device)
        back = selection.select(inverse.shape, [selection.Index(0, order, distinct=True)], 0)
        gather_scatter.assign(inverse, back, scans.scan("add", is_first, 0) - 1)
        results.append(inverse.reshape(x.shape) if axis is None else inverse)
    if return_counts:
        ends = creation.full(firsts.shape, len(items), dt.int64, device=x.device)
        ends[:-1] = firsts[1:]
        results.append(ends - firsts)
    return tuple(results) if len(results) > 1 else results[0]


def _begins_a_run(ordered: Array, equal_nan: bool) -> Array:
    earlier, later = ordered[:-1], ordered[1:]
    differs = earlier != later
    if equal_nan:  # whatever follows a NaN is one
        differs &= earlier == earlier
    is_first = creation.ones(len(ordered), dt.bool_, device=ordered.device)
    is_first[1:] = reductions.any(differs, range(1, differs.ndim)) if differs.ndim > 1 else differs
    return is_first


def unique_values(x: Any, /) -> Array:
    """The distinct elements, in order. Every NaN is distinct."""
    return unique(x, equal_nan=False)


def unique_counts(x: Any, /) -> UniqueCountsResult:
    """`unique_values`, and how often each occurs."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """`unique_values`, and the indices into them that rebuild `x`."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_all(x: Any, /) -> UniqueAllResult:
    """`unique_values`, where each first occurs, the indices that rebuild `x`, and how often each occurs."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def isin(
    x1: Any, x2: Any, /, assume_unique: bool = False, invert: bool = False, *, kind: str | None = None
) -> Array:
    """Whether each element of `x1` equals one of `x2`. `assume_unique` and `kind` are unused hints."""
    if kind not in (None, "sort", "table"):
        raise ValueError(f'isin: kind must be "sort", "table" or None, not {kind!r}')
    x, candidates = creation.operands("isin", x1, x2)
    candidates = candidates.reshape(candidates.size)
    if candidates.size <= _FEW:
        found = reductions.any(x[..., None] == candidates, -1)
    else:
        ordered, sought = sorting.sort(candidates), x
        if {x.dtype.kind, ordered.dtype.kind} == {"i", "u"}:
            # Their common dtype may be a float. Wrapping can only suggest a match, which `==` then refuses.
            sought = x.astype(ordered.dtype)
        place = elementwise.apply(ops.minimum, searching.searchsorted(ordered, sought), ordered.size - 1)
        found = gather_scatter.take(ordered, place) == x
    return ~found if invert else found


def union1d(ar1: Any, ar2: Any) -> Array:
    """The sorted values that are in either array. It waits for their number."""
    return unique(joining.concat([ar1, ar2], None))


def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    """The sorted values that are in both arrays, and with `return_indices` where each has them first."""
    a, b = creation.operands("intersect1d", ar1, ar2)
    dtype = ops.result_type(a.dtype, b.dtype)
    if not return_indices:
        values = sorting.sort(a.ravel()) if assume_unique else unique(a)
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
    return sorting.sort(
        joining.concat([setdiff1d(ar1, ar2, assume_unique), setdiff1d(ar2, ar1, assume_unique)])
    )
