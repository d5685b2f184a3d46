"""NumPy's reductions, with `where=`, `initial=` and their dtypes."""

from __future__ import annotations

import builtins
import math
from functools import lru_cache
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.op import OPS
from fusile._core import arguments, taping
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._core.elementwise import abs_squared, as_dtype, converted
from fusile._core.recipes import repeatable
from fusile._core.views import as_scalar
from fusile._dtypes import DType
from fusile._fusion import operations
from fusile._fusion.layout import Shape
from fusile._fusion.operations import Reducer
from fusile._numpy import assignment, creation, elementwise
from fusile._primitives import reduce as primitive

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"]


#: By kind, the dtype in which booleans and integers are summed or multiplied.
TOTAL_TYPES = {"b": dt.int64, "i": dt.int64, "u": dt.uint64}


@repeatable
def sum(
    x: Any,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """The sum over `axis`. Small integers are summed in 64 bits, and half precision in float32."""
    result = _arithmetic(operations.SUM, x, axis, dtype, keepdims, initial, where)
    return assignment.store_result("sum", out, result)


@repeatable
def prod(
    x: Any,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """The product over `axis`."""
    result = _arithmetic(operations.PROD, x, axis, dtype, keepdims, initial, where)
    return assignment.store_result("prod", out, result)


@repeatable
def min(
    x: Any,
    /,
    axis: Axes = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """The least element over `axis`, or NaN if there is one. `where` needs an `initial`."""
    return assignment.store_result("min", out, _extreme(operations.MIN, x, axis, keepdims, initial, where))


@repeatable
def max(
    x: Any,
    /,
    axis: Axes = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """The greatest element over `axis`, or NaN if there is one. `where` needs an `initial`."""
    return assignment.store_result("max", out, _extreme(operations.MAX, x, axis, keepdims, initial, where))


@repeatable
def any(
    x: Any, /, axis: Axes = None, out: Array | None = None, keepdims: bool = False, *, where: Any = True
) -> Array:
    """Whether some element over `axis` is not zero."""
    x = masked("any", x, where, False)
    return assignment.store_result("any", out, reduce(operations.ANY, x, axis, keepdims, dt.bool_))


@repeatable
def all(
    x: Any, /, axis: Axes = None, out: Array | None = None, keepdims: bool = False, *, where: Any = True
) -> Array:
    """Whether no element over `axis` is zero."""
    x = masked("all", x, where, True)
    return assignment.store_result("all", out, reduce(operations.ALL, x, axis, keepdims, dt.bool_))


@repeatable
def argmin(x: Any, /, axis: int | None = None, out: Array | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first least element along `axis`, or in the flattened array."""
    return assignment.store_result("argmin", out, reduce(operations.ARGMIN, x, axis, keepdims))


@repeatable
def argmax(x: Any, /, axis: int | None = None, out: Array | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first greatest element along `axis`, or in the flattened array."""
    return assignment.store_result("argmax", out, reduce(operations.ARGMAX, x, axis, keepdims))


@repeatable
def mean(
    x: Any,
    /,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Array:
    """The mean over `axis`. That of integers is a float64."""
    x = creation.operand("mean", x)
    axes, dtype = arguments.as_axes("mean", axis, x.ndim), _floating(x, dtype)
    total = reduce(operations.SUM, masked("mean", x, where, False), axes, keepdims, dt.widened(dtype))
    result = total / _counted("mean", x, axes, keepdims, where, total.dtype)
    return assignment.store_result("mean", out, as_dtype(result, dtype))


@repeatable
def var(
    x: Any,
    /,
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
    """The variance over `axis`. The divisor is the count less `ddof`, also called `correction`."""
    variance, dtype = _variance("var", x, axis, dtype, ddof, correction, keepdims, where, mean)
    return assignment.store_result("var", out, as_dtype(variance, dtype))


@repeatable
def std(
    x: Any,
    /,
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
    """The square root of `var`."""
    variance, dtype = _variance("std", x, axis, dtype, ddof, correction, keepdims, where, mean)
    return assignment.store_result("std", out, as_dtype(deviation(variance), dtype))


def deviation(variance: Array) -> Array:
    """Its root. Equal elements get a slope of 0, like that of `abs` at 0."""
    root = elementwise.apply(ops.sqrt, variance)
    if taping.is_tracked(variance):
        root = as_scalar(elementwise.apply(ops.where, variance == 0, 0, root))
    return root


def _variance(
    name: str,
    x: Any,
    axis: Axes,
    dtype: Any,
    ddof: float,
    correction: float | None,
    keepdims: bool,
    where: Any,
    centre: Any,
) -> tuple[Array, DType]:
    """The variance in full precision, and the dtype that the caller gives it."""
    if correction is not None and ddof:
        raise ValueError(f"{name}: ddof and correction are the same thing. Pass one of them.")
    x = creation.operand(name, x)
    axes, dtype = arguments.as_axes(name, axis, x.ndim), _floating(x, dtype)
    wide = dt.widened(ops.result_type(dtype, complex) if x.dtype in dt.COMPLEX else dtype)
    centre = mean(x, axes, wide, keepdims=True, where=where) if centre is None else centre
    deviation = as_dtype(x, wide) - centre
    deviation = masked(name, deviation, where, False)
    squares = abs_squared(deviation)
    lost = float(ddof if correction is None else correction)
    freedom = _counted(name, x, axes, keepdims, where, wide) - lost
    freedom = builtins.max(freedom, 0) if where is True else elementwise.apply(ops.maximum, freedom, 0)
    return sum(squares, axes, keepdims=keepdims) / freedom, dt.real_part(dtype)


def _floating(x: Array, dtype: Any) -> DType:
    return dt.inexact(x.dtype) if dtype is None else dt.canonical(dtype)


def _counted(name: str, x: Array, axes: Shape, keepdims: bool, where: Any, dtype: DType) -> Any:
    """How many elements go into each result: a number, or under a mask an array that can divide `dtype`."""
    if where is True:
        return math.prod([x.shape[axis] for axis in axes])
    return sum(_mask(name, where, x), axes, keepdims=keepdims).astype(dt.real_part(dtype))


def _mask(name: str, where: Any, x: Array) -> Array:
    mask = creation.mask(name, where, x)
    if not arguments.broadcasts_to(mask.shape, x.shape):
        raise ValueError(f"{name}: where= of shape {mask.shape} does not broadcast to shape {x.shape}")
    return converted(mask, dt.bool_, x.shape)


def masked(name: str, x: Any, where: Any, neutral: Any) -> Array:
    """`x` with `neutral` at the places that `where=` leaves out."""
    x = creation.operand(name, x)
    return x if where is True else elementwise.apply(ops.where, _mask(name, where, x), x, neutral)


def _extreme(reducer: Reducer, x: Any, axis: Axes, keepdims: bool, initial: Any, where: Any) -> Array:
    if initial is None:
        if where is not True:
            raise ValueError(f"{reducer.name}: where= needs initial=, for when it leaves out everything")
        return reduce(reducer, x, axis, keepdims)
    x = creation.operand(reducer.name, x)
    initial = creation.full_like(x, initial, shape=())
    if not x.size:
        return converted(initial, x.dtype, sum(x, axis, keepdims=keepdims).shape)[()]
    result = reduce(reducer, masked(reducer.name, x, where, initial), axis, keepdims)
    return elementwise.apply(OPS[reducer.op], initial, result)


def _arithmetic(
    reducer: Reducer, x: Any, axis: Axes, dtype: Any, keepdims: bool, initial: Any, where: Any
) -> Array:
    x = masked(reducer.name, x, where, bool(reducer.neutral))
    if dtype is None:
        result = reduce(reducer, x, axis, keepdims, TOTAL_TYPES.get(x.dtype.kind))
    else:
        result = reduce(reducer, as_dtype(x, dt.canonical(dtype)), axis, keepdims)
    if initial is None:
        return result
    return elementwise.apply(OPS[reducer.op], creation.full_like(result, initial, shape=()), result)


def reduce(reducer: Reducer, x: Any, axis: Axes, keepdims: bool, dtype: DType | None = None) -> Array:
    """The reduction of `x`, converted to `dtype` first."""
    name = reducer.name
    x = creation.operand(name, x)
    if axis is not None and type(axis) is not int:
        if reducer.indexed and isinstance(axis, tuple | list):
            raise TypeError(f"{name}: the axis is one integer or None, not {axis}")
        axis = arguments.integers(name, axis)
    return primitive.reduce(reducer, x, _axes(name, x.ndim, axis), keepdims, dtype)


@lru_cache(maxsize=1024)
def _axes(name: str, ndim: int, axis: Axes) -> Shape:
    return () if not ndim and axis in (0, -1) else tuple(sorted(arguments.as_axes(name, axis, ndim)))
