"""Reductions that skip NaN. Each masks its input, and the mask fuses into the reduction."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fusile import _dtypes as dt
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._numpy import assignment, creation, reductions
from fusile._numpy.pointwise import choose_by
from fusile._numpy.ufuncs import isnan
from fusile._primitives import checks

__all__ = [
    "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd",
    "nansum", "nanvar",
]  # fmt: skip


def _filled(name: str, a: Any, value: float) -> Array:
    x = creation.operand(name, a)
    return choose_by(isnan(x), value, x) if dt.kind(x.dtype) in "fc" else x


def _present(name: str, x: Array, where: Any) -> Any:
    """The mask of the elements that count."""
    if dt.kind(x.dtype) not in "fc":
        return where
    return ~isnan(x) if where is True else ~isnan(x) & creation.mask(name, where, x)


def nansum(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """`sum`, with NaN taken as 0."""
    return _filled("nansum", a, 0).sum(axis, dtype, out, keepdims, initial, where)


def nanprod(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """`prod`, with NaN taken as 1."""
    return _filled("nanprod", a, 1).prod(axis, dtype, out, keepdims, initial, where)


def nancumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    """`cumsum`, with NaN taken as 0."""
    return _filled("nancumsum", a, 0).cumsum(axis, dtype, out)


def nancumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    """`cumprod`, with NaN taken as 1."""
    return _filled("nancumprod", a, 1).cumprod(axis, dtype, out)


def _extreme(
    reduce: Callable[..., Array], worst: float, a: Any, axis: Axes, keepdims: bool, initial: Any, where: Any
) -> Array:
    name = f"nan{reduce.__name__}"
    x = creation.operand(name, a)
    result = reduce(_filled(name, x, worst), axis, None, keepdims, initial, where)
    if initial is not None or dt.kind(x.dtype) not in "fc":
        return result
    return choose_by(isnan(x).all(axis, keepdims=keepdims), math.nan, result)[()]


def nanmin(
    a: Any,
    axis: Axes = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """The least element that is not NaN, or NaN if there is none."""
    least = _extreme(reductions.min, math.inf, a, axis, keepdims, initial, where)
    return assignment.store_result("nanmin", out, least)


def nanmax(
    a: Any,
    axis: Axes = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """The greatest element that is not NaN, or NaN if there is none."""
    greatest = _extreme(reductions.max, -math.inf, a, axis, keepdims, initial, where)
    return assignment.store_result("nanmax", out, greatest)


def _searchable(name: str, a: Any, axis: int | None, worst: float) -> Array:
    x = creation.operand(name, a)
    if x.size and dt.kind(x.dtype) in "fc":
        message = f"{name}: a slice along axis {axis} holds nothing but NaN"
        x = checks.refusing(isnan(x).all(axis), ValueError, message, x)
    return _filled(name, x, worst)


def nanargmin(a: Any, axis: int | None = None, out: Array | None = None, *, keepdims: bool = False) -> Array:
    """The index of the least element that is not NaN. It waits, to check that there is one."""
    return _searchable("nanargmin", a, axis, math.inf).argmin(axis, out, keepdims=keepdims)


def nanargmax(a: Any, axis: int | None = None, out: Array | None = None, *, keepdims: bool = False) -> Array:
    """The index of the greatest element that is not NaN. It waits, to check that there is one."""
    return _searchable("nanargmax", a, axis, -math.inf).argmax(axis, out, keepdims=keepdims)


def nanmean(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Array:
    """The mean of the elements that are not NaN."""
    x = creation.operand("nanmean", a)
    return x.mean(axis, dtype, out, keepdims, where=_present("nanmean", x, where))


def nanvar(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> Array:
    """The variance of the elements that are not NaN, or NaN if there are no more than `ddof`."""
    x = creation.operand("nanvar", a)
    present = _present("nanvar", x, where)
    variance = x.var(axis, dtype, None, ddof, keepdims, where=present, mean=mean, correction=correction)
    if dt.kind(x.dtype) in "fc":
        enough = present.sum(axis, keepdims=keepdims) > (ddof if correction is None else correction)
        variance = choose_by(enough, variance, math.nan)[()]
    return assignment.store_result("nanvar", out, variance)


def nanstd(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> Array:
    """The square root of `nanvar`."""
    variance = nanvar(a, axis, dtype, None, ddof, keepdims, where=where, mean=mean, correction=correction)
    return assignment.store_result("nanstd", out, reductions.deviation(variance))
