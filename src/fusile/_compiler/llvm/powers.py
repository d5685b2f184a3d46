"""Powers, roots and remainders. Whole powers and their roots come out exactly, as every remainder does."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import TypeAlias

from fusile import _dtypes as dt
from fusile._compiler import coefficients
from fusile._compiler.llvm.exponential import EXPONENT_LIMIT, exp2, log2, scaled, split_binary
from fusile._compiler.llvm.floats import (
    BIAS,
    FRACTION_BITS,
    HALF_BITS,
    LN2,
    clamped,
    copysign,
    fma,
    nearest_integer,
    pieces,
    polynomial,
    rounded,
    sqrt,
    where,
)
from fusile._compiler.scalar import Scalar

#: A number as an unrounded sum, whose second part is much the smaller.
Pair: TypeAlias = tuple[Scalar, Scalar]

#: 3 atanh(s) = 3 s + s^3 + s^5 P(s^2).
_ATANH_TAIL = {dt.float64: [3 / n for n in range(5, 29, 2)]}


#: Up to here a whole quotient times a float32, or times half of a float64, is exact.
_LARGEST_QUOTIENT = 2.0**25

#: Beyond this, rounding the divisor or multiplying it may overflow.
_LARGEST_DIVISOR = 2.0**990


def _exact_sum(large: Scalar | float, small: Scalar) -> Pair:
    total = large + small
    return total, small - (total - large)


def _split(high: Scalar, low: Scalar | float = 0) -> Pair:
    """The same sum, with a first part that multiplies exactly."""
    short = rounded(high + low, HALF_BITS)
    return short, (high - short) + low


def _product(x: Pair, y: Pair | Fraction) -> Pair:
    x_high, x_low = _split(*x)
    y_high, y_low = pieces(y, 2, HALF_BITS) if isinstance(y, Fraction) else y
    return x_high * y_high, fma(x_high, y_low, x_low * (y_high + y_low))


def _wide_log2(x: Scalar) -> Pair:
    """To 63 bits, since an exponent multiplies its error by up to a thousand."""
    k, f = split_binary(x)
    # log(1 + f) = 2 atanh(s), where s = f / (2 + f). The cube of s's leading third is exact.
    reciprocal = 1 / (2 + f)
    s_high, (f_high, f_low) = rounded(f * reciprocal, 17), _split(f)
    s_low = (f - 2 * s_high - s_high * f_high - s_high * f_low) * reciprocal
    s = s_high + s_low
    square = s * s
    high, low = _exact_sum(3 * s_high, s_high * s_high * s_high)
    low += s_low * (3 + fma(s_high, s + s_high, square))
    low = fma(s * square * square, polynomial(square, _ATANH_TAIL), low)
    high, low = _product((high, low), 2 / (3 * LN2))
    high, lost = _exact_sum(k, high)
    return high, low + lost


def _wide_exp2(high: Scalar, low: Scalar) -> Scalar:
    limit = EXPONENT_LIMIT[dt.float64]
    within = clamped(high, -limit, limit)
    k, exponent = nearest_integer(within, 1, 2 * BIAS[dt.float64])
    r_high, r_low = _product((within - k, where(within == high, low, 0)), LN2)
    r = r_high + r_low
    total, lost = _exact_sum(1, r_high)
    return scaled(total + fma(r * r, polynomial(r, coefficients.EXP), r_low + lost), exponent)


def pow(x: Scalar, y: Scalar) -> Scalar:
    b, size = x.builder, abs(x)
    if x.dtype is dt.float32:  # the spare bits of float64 absorb the error that the exponent multiplies
        power = exp2(y.astype(dt.float64) * log2(size.astype(dt.float64))).astype(dt.float32)
    else:
        decisive = 2.0**70  # takes every base but 1 out of range
        power = _wide_exp2(*_product(_wide_log2(size), _split(clamped(y, -decisive, decisive))))
        extreme = where(y > 0, size, where(y < 0, 1 / size, y))
        power = where((size > 0) & (size < math.inf), power, extreme)
    power = where((y == 0) | ((size == 1) & ((y == y) | (x == 1))), 1, power)
    is_whole = b.call("trunc", y) == y
    is_odd = is_whole & (b.call("trunc", y * 0.5) != y * 0.5)
    has_no_root = (x < 0) & (x != -math.inf) & ~is_whole
    return where(has_no_root, math.nan, where(b.signbit(x) & is_odd, -power, power))


def cbrt(x: Scalar) -> Scalar:
    """One step of Halley's method, from an estimate whose square is exact."""
    size = abs(x)
    root = rounded(exp2(log2(size) * (1 / 3)), (FRACTION_BITS[x.dtype] + 1) // 2)
    quotient = size / (root * root)
    root = fma(root, (quotient - root) / (2 * root + quotient), root)
    return where((size > 0) & (size < math.inf), copysign(root, x), x)


def hypot(x: Scalar, y: Scalar) -> Scalar:
    """Scaled by a power of two where the squares would leave the range."""
    larger = where(abs(x) > abs(y), abs(x), abs(y))
    edge, step = 2.0 ** (BIAS[x.dtype] * 3 // 8), 2.0 ** (BIAS[x.dtype] * 3 // 4)
    is_large, is_small, one = larger > edge, larger < 1 / edge, x.builder.constant(1, x.dtype)
    scale, back = (where(is_large, by, where(is_small, 1 / by, one)) for by in (1 / step, step))
    a, b = x * scale, y * scale
    return where((abs(x) == math.inf) | (abs(y) == math.inf), math.inf, sqrt(fma(a, a, b * b)) * back)


def fmod(x: Scalar, y: Scalar) -> Scalar:
    """Huge quotients and special operands take a branch, which nothing else here does."""
    b, size, divisor = x.builder, abs(x).astype(dt.float64), abs(y).astype(dt.float64)
    quotient = b.call("trunc", size / divisor)
    if x.dtype is dt.float32:
        rest = size - quotient * divisor
    else:
        high = rounded(divisor, HALF_BITS)
        rest = size - quotient * high - quotient * (divisor - high)
        rest = where(rest < 0, rest + divisor, rest)  # the division rounded up to a whole number
    result = b.variable(copysign(rest.astype(x.dtype), x))
    with b.when(~((quotient < _LARGEST_QUOTIENT) & (divisor < _LARGEST_DIVISOR))):
        result.set(b.call("fmod", x, y))
    return result
