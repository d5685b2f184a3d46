"""Elementwise functions that are formulas in the ufuncs, so each fuses into its neighbours."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import arguments, batching
from fusile._core.array import Array
from fusile._core.elementwise import type_of
from fusile._core.shortcuts import shortcut
from fusile._numpy import assignment, creation, elementwise, views
from fusile._numpy.dtypes import check_cast, finfo, inexact_type, result_type
from fusile._numpy.ufuncs import (
    abs,
    atan2,
    copysign,
    floor,
    isfinite,
    isinf,
    isnan,
    ldexp,
    log2,
    maximum,
    minimum,
    nextafter,
    pow,
    rint,
    signbit,
    sin,
    trunc,
)

__all__ = [
    "allclose", "angle", "array_equal", "array_equiv", "clip", "copyto", "divmod", "float_power", "frexp",
    "imag", "isclose", "iscomplex", "isneginf", "isposinf", "isreal", "modf", "nan_to_num", "piecewise",
    "putmask", "real", "real_if_close", "round", "select", "sinc", "spacing", "where",
]  # fmt: skip

_OutPair: TypeAlias = tuple[Array | None, Array | None]


@shortcut("apply", ops.where)
def where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    """`x` where `condition` holds and `y` elsewhere. Given the condition alone, its `nonzero`."""
    if x is None and y is None:
        return creation.operand("where", condition).nonzero()
    if x is None or y is None:
        raise ValueError("where: pass both x and y, or neither")
    return choose_by(condition, x, y)


def choose_by(condition: Any, x: Any, y: Any) -> Array:
    """`where` of three arguments, whose result is known to be one array."""
    return elementwise.apply(ops.where, condition, x, y)


@assignment.in_one_step
def clip(
    x: Any,
    /,
    min: Any = None,
    max: Any = None,
    out: Array | None = None,
    *,
    a_min: Any = None,
    a_max: Any = None,
) -> Array:
    """`x` limited to an interval. Either bound may be None, and `a_min` and `a_max` also name them."""
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("clip: pass the bounds as a_min and a_max, or as min and max, but not both ways")
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    result = x = x if type(x) in (int, float) and low is not None else creation.operand("clip", x)
    if isinstance(x, Array) and dt.kind(x.dtype) in "iu":  # a bound beyond the dtype's range binds nothing
        fitting = dt.integer_range(x.dtype)
        low = None if type(low) is int and low <= fitting[0] else low
        high = None if type(high) is int and high >= fitting[-1] else high
    if low is not None:
        result = maximum(result, low)
    if high is not None:
        result = minimum(result, high)
    return assignment.store_result("clip", out, result.copy() if result is x else result)


@assignment.in_one_step
def round(x: Any, /, decimals: int = 0, out: Array | None = None) -> Array:
    """`x` rounded to `decimals` places. Halves go to the even digit, and a negative count rounds to tens."""
    x, decimals = creation.operand("round", x), operator.index(decimals)
    kind = dt.kind(x.dtype)
    scale = 10.0 ** builtins.abs(decimals) if builtins.abs(decimals) < 309 else math.inf
    if decimals == 0 or (decimals > 0 and kind in "iu"):
        result = elementwise.apply(ops.round, x)
    elif kind == "b":
        raise TypeError("round: booleans have no decimals. Convert to a number with astype.")
    elif kind == "c":
        result = assembled(round(x.real, decimals), round(x.imag, decimals))
    else:
        result = rint(x * scale) / scale if decimals > 0 else rint(x / scale) * scale
        result = result.astype(x.dtype, copy=False)
    return assignment.store_result("round", out, result)


def assembled(real: Array, imag: Array) -> Array:
    return elementwise.apply(ops.complex_from, real, imag)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    """At each place, the choice of the first condition that holds, or `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(
            f"select: needs one choice for each of one or more conditions, got {len(condlist)} conditions "
            f"and {len(choicelist)} choices"
        )
    engine, _, values = elementwise.prepare("select", [*condlist, *choicelist, default])
    conditions, choices = values[: len(condlist)], values[len(condlist) :]
    result = creation.asarray(choices[-1], result_type(*choices), device=engine.device)
    for condition, choice in zip(conditions[::-1], choices[-2::-1], strict=True):
        if result_type(condition) is not dt.bool_:
            raise TypeError(f"select: a condition must be boolean, not {result_type(condition)}")
        result = choose_by(condition, choice, result)
    return result


def piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """At each place, the function or number of the last condition that holds. One more is the default.

    Each function is called on the elements that its condition picks, so it waits. `select` does not.
    """
    x = creation.operand("piecewise", x)
    conditions = creation.operand("piecewise", condlist, x._value.engine).astype(dt.bool_, copy=False)
    conditions = conditions[None] if conditions.ndim == x.ndim else conditions
    if len(funclist) - len(conditions) not in (0, 1):
        raise ValueError(f"piecewise: {len(conditions)} conditions do not go with {len(funclist)} functions")
    result = creation.zeros_like(x)
    for condition, piece in zip([*conditions, ~conditions.any(0)], funclist, strict=False):
        if not callable(piece):
            result = choose_by(condition, creation.asarray(piece, x.dtype, device=x.device), result)
        elif (chosen := x[condition]).size:
            result[condition] = piece(chosen, *args, **kw)
    return result


def copyto(dst: Array, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    """Writes `src` to `dst`, at the places where `where` is true."""
    assignment.check_destination("copyto", dst)
    _, _, (_, src) = elementwise.prepare("copyto", (dst, src))
    check_cast("copyto", type_of(src), dst.dtype, casting)
    if where is not True:
        src = creation.asarray(src, dst.dtype, device=dst.device)
        src = choose_by(creation.mask("copyto", where, dst), src, dst)
    dst[...] = src


def putmask(a: Array, /, mask: Any, values: Any) -> None:
    """Writes `values`, repeated to the size of `a`, at the places where `mask` is true."""
    _, mask, values = creation.operands("putmask", a, mask, values)
    if mask.size != a.size:
        raise ValueError(f"putmask: a mask of shape {mask.shape} does not fit shape {a.shape}")
    if values.size:
        copyto(a, views.cycled(values, a.shape), "unsafe", mask.reshape(a.shape) != 0)


def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`, at each place."""
    engine, _, (a, b) = elementwise.prepare("isclose", (a, b))
    dtype = inexact_type(a, b) if type(b) in (int, float) else inexact_type(b)
    b = creation.asarray(b, dtype, device=engine.device)
    close = ((abs(a - b) <= atol + rtol * abs(b)) & isfinite(b)) | (b == a)
    return close | (isnan(creation.operand("isclose", a, engine)) & isnan(b)) if equal_nan else close


def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    """Whether `isclose` holds everywhere. It waits for the device."""
    return _everywhere(isclose(a, b, rtol, atol, equal_nan))


def _everywhere(holds: Array) -> Array | bool:
    """Under `vmap` each member has an answer of its own, which stays an array."""
    return holds.all() if batching.is_member(holds) else bool(holds.all())


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    """Whether the shapes and all elements are equal. It waits for the device."""
    if a1 is None or a2 is None:
        return a1 is a2
    a, b = creation.operands("array_equal", a1, a2)
    return a.shape == b.shape and _everywhere((a == b) | (isnan(a) & isnan(b)) if equal_nan else a == b)


def array_equiv(a1: Any, a2: Any) -> Any:
    """Whether the arrays broadcast together and are then equal. It waits for the device."""
    a, b = creation.operands("array_equiv", a1, a2)
    try:
        arguments.broadcast("array_equiv", a.shape, b.shape)
    except ValueError:
        return False
    return _everywhere(a == b)


def isposinf(x: Any, out: Array | None = None) -> Array:
    """Whether `x` is plus infinity."""
    return assignment.store_result("isposinf", out, isinf(x) & ~signbit(x))


def isneginf(x: Any, out: Array | None = None) -> Array:
    """Whether `x` is minus infinity."""
    return assignment.store_result("isneginf", out, isinf(x) & signbit(x))


def real(x: Any, /) -> Array:
    """The real part."""
    return creation.operand("real", x).real


def imag(x: Any, /) -> Array:
    """The imaginary part."""
    return creation.operand("imag", x).imag


def isreal(x: Any) -> Array:
    """Whether the imaginary part is zero, at each place."""
    return creation.operand("isreal", x).imag == 0


def iscomplex(x: Any) -> Array:
    """Whether the imaginary part is not zero, at each place."""
    return creation.operand("iscomplex", x).imag != 0


def real_if_close(a: Any, tol: float = 100) -> Array:
    """The real part if every imaginary part is within `tol` epsilons of 0, else `a`. It waits."""
    x = creation.operand("real_if_close", a)
    if x.dtype in dt.COMPLEX and (abs(x.imag) < (tol * finfo(x).eps if tol > 1 else tol)).all():
        return x.real
    return x


@assignment.in_one_step
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    """NaN replaced by `nan`, and the infinities by the largest numbers. `copy=False` writes to `x`."""
    x = creation.operand("nan_to_num", x)
    if dt.kind(x.dtype) not in "fc":
        return x.copy() if copy else x
    if x.dtype in dt.COMPLEX:
        result = assembled(*[nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag)])
    else:
        largest = float(finfo(x).max)
        stand_ins = [nan, largest if posinf is None else posinf, -largest if neginf is None else neginf]
        result = select([isnan(x), x == math.inf, x == -math.inf], stand_ins, x).astype(x.dtype, copy=False)
    return assignment.store_result("nan_to_num", None if copy else x, result[()])


def angle(z: Any, deg: bool = False) -> Array:
    """The argument of a complex number, in radians or in degrees."""
    z = creation.operand("angle", z)
    radians = atan2(z.imag, z.real)
    return radians * (180 / math.pi) if deg else radians


def sinc(x: Any) -> Array:
    """`sin(pi * x) / (pi * x)`, and 1 at 0."""
    y = math.pi * creation.operand("sinc", x)
    square, series = y * y, creation.ones_like(y)
    # Near 0 the derivatives of the quotient cancel, and those of its series do not.
    for n in range(16, 0, -2):
        series = 1 - series * square * (1 / (n * (n + 1)))
    return choose_by(abs(y) < 0.5, series, sin(y) / y)[()]


def float_power(x1: Any, x2: Any, /, out: Array | None = None) -> Array:
    """`x1 ** x2` in double precision."""
    _, _, (x1, x2) = elementwise.prepare("float_power", (x1, x2))
    return pow(x1, x2, out, dtype=result_type(x1, x2, np.float64))


def _store_pair(name: str, out: _OutPair, first: Array, second: Array) -> tuple[Array, Array]:
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError(f"{name}: there are two results, so out must be a pair, each an array or None")
    return assignment.store_result(name, out[0], first), assignment.store_result(name, out[1], second)


def divmod(x1: Any, x2: Any, /, *, out: _OutPair = (None, None)) -> tuple[Array, Array]:
    """`x1 // x2` and `x1 % x2`."""
    quotient, remainder = (elementwise.apply(op, x1, x2) for op in (ops.floor_divide, ops.remainder))
    return _store_pair("divmod", out, quotient, remainder)


def _real_floats(name: str, x: Any) -> Array:
    x = creation.operand(name, x)
    if x.dtype in dt.COMPLEX:
        raise TypeError(f"{name}: not defined for {x.dtype}. Take the real part or the magnitude first.")
    return x if dt.kind(x.dtype) == "f" else x.astype(result_type(x, dt.float16))


def frexp(x: Any, /, *, out: _OutPair = (None, None)) -> tuple[Array, Array]:
    """The mantissa, of magnitude from 0.5 up to 1, and the exponent: `x == mantissa * 2**exponent`."""
    x = _real_floats("frexp", x)
    ordinary = isfinite(x) & (x != 0)
    guess = choose_by(ordinary, floor(log2(abs(x), dtype=dt.widened(x.dtype))), 0).astype(dt.int32)
    scaled = abs(ldexp(x, -guess))  # near 1: the logarithm may have rounded across a whole number
    exponent = choose_by(ordinary, guess + (scaled >= 1) + (scaled >= 2), 0)
    return _store_pair("frexp", out, ldexp(x, -exponent), exponent[()])


def spacing(x: Any, /) -> Array:
    """The step from `x` to the next float away from zero."""
    x = _real_floats("spacing", x)
    return nextafter(x, choose_by(x < 0, -math.inf, creation.full_like(x, math.inf))) - x


def modf(x: Any, /, *, out: _OutPair = (None, None)) -> tuple[Array, Array]:
    """The fractional and the whole part, both with the sign of `x`."""
    x = _real_floats("modf", x)
    return _store_pair("modf", out, copysign(choose_by(isinf(x), 0, x - trunc(x)), x), trunc(x))
