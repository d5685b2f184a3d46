"""Exponentials, logarithms and what is made of them, without branches and within 4 ulp."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import coefficients
from fusile._compiler.llvm.floats import (
    BIAS,
    FRACTION_BITS,
    LN2,
    LN10,
    at_most,
    bits_of,
    clamped,
    copysign,
    fma,
    from_bits,
    minus_multiple,
    nearest_integer,
    odd_series,
    pieces,
    polynomial,
    sqrt,
    where,
)
from fusile._compiler.scalar import Scalar

#: Powers of two beyond this overflow or underflow.
EXPONENT_LIMIT = {dt.float32: 160, dt.float64: 1100}
#: A constant with this many bits times an exponent is exact.
_SHORT = {dt.float32: 15, dt.float64: 41}


def _near_one(r: Scalar) -> Scalar:
    """exp(r) - 1, for |r| <= log(2) / 2."""
    return fma(r * r, polynomial(r, coefficients.EXP), r)


def _split_exp(x: Scalar, offset: int) -> tuple[Scalar, Scalar]:
    """e and k + offset, such that exp(x) = (1 + e) 2^k."""
    k, exponent = nearest_integer(x, 1 / math.log(2), offset)
    return _near_one(minus_multiple(x, k, pieces(LN2, 2, _SHORT[x.dtype]))), exponent


def _power_of_two(biased: Scalar) -> Scalar:
    return from_bits(biased << (23 if biased.dtype is dt.uint32 else 52))


def scaled(x: Scalar, twice_biased: Scalar) -> Scalar:
    """x 2^k, in two steps, so that neither factor overflows and a subnormal result is rounded once."""
    half = twice_biased >> 1
    return x * _power_of_two(half) * _power_of_two(twice_biased - half)


def _exp_times_power(x: Scalar, power: int) -> Scalar:
    limit = EXPONENT_LIMIT[x.dtype] * math.log(2)
    e, exponent = _split_exp(clamped(x, -limit, limit), 2 * BIAS[x.dtype] + power)
    return scaled(1 + e, exponent)


def exp(x: Scalar) -> Scalar:
    return _exp_times_power(x, 0)


def exp2(x: Scalar) -> Scalar:
    x = clamped(x, -EXPONENT_LIMIT[x.dtype], EXPONENT_LIMIT[x.dtype])
    k, exponent = nearest_integer(x, 1, 2 * BIAS[x.dtype])
    return scaled(1 + _near_one((x - k) * math.log(2)), exponent)


def expm1(x: Scalar) -> Scalar:
    bias = BIAS[x.dtype]
    e, exponent = _split_exp(clamped(x, -40, (bias + 1.25) * math.log(2)), bias - 1)
    half_scale = _power_of_two(exponent)  # the whole of it may overflow where the result does not
    return where(abs(x) < 2.0**-60, x, 2 * fma(half_scale, e, half_scale - 0.5))


def tanh(x: Scalar) -> Scalar:
    e, exponent = _split_exp(2 * at_most(abs(x), 20), BIAS[x.dtype])
    scale = _power_of_two(exponent)
    growth = fma(scale, e, scale - 1)
    return copysign(growth / (growth + 2), x)


def sinh(x: Scalar) -> Scalar:
    half = _exp_times_power(abs(x), -1)
    return where(abs(x) < 1, odd_series(x, coefficients.SINH), copysign(half - 0.25 / half, x))


def cosh(x: Scalar) -> Scalar:
    half = _exp_times_power(abs(x), -1)
    return half + 0.25 / half


def erf(x: Scalar) -> Scalar:
    size = at_most(abs(x), 6)
    square = size * size
    e, exponent = _split_exp(-square, BIAS[x.dtype])
    tail = (1 + e) * _power_of_two(exponent) * polynomial((size - 2) / (size + 2), coefficients.ERFC)
    return copysign(where(size < 1, fma(size, polynomial(square, coefficients.ERF), size), 1 - tail), x)


def split_binary(x: Scalar) -> tuple[Scalar, Scalar]:
    """k and f, such that a positive and finite x = (1 + f) 2^k, with 1 + f between sqrt(1/2) and sqrt(2)."""
    width, bias = FRACTION_BITS[x.dtype], BIAS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - bias)
    lowest = np.array(math.sqrt(0.5), x.dtype).view(f"u{x.dtype.itemsize}").item()
    bits = bits_of(where(is_subnormal, x * 2.0**width, x)) + ((bias << width) - lowest)
    k = (bits >> width).astype(dt.int32).astype(x.dtype) - bias
    return where(is_subnormal, k - width, k), from_bits((bits & (1 << width) - 1) + lowest) - 1


def _split_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """k and log(1 + f)."""
    k, f = split_binary(x)
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f, which leaves the exact f as the leading term.
    s = f / (2 + f)
    square = s * s
    return k, fma(s, fma(2 * square, polynomial(square, coefficients.ATANH), -f), f)


def _with_log_limits(x: Scalar, ordinary: Scalar) -> Scalar:
    return where(x > 0, where(x == math.inf, x, ordinary), where(x == 0, -math.inf, x * math.nan))


def _plus_multiple(x: Scalar, k: Scalar, constant: Fraction) -> Scalar:
    high, low = pieces(constant, 2, _SHORT[x.dtype])
    return fma(k, high, fma(k, low, x))


def log(x: Scalar) -> Scalar:
    k, rest = _split_log(x)
    return _with_log_limits(x, _plus_multiple(rest, k, LN2))


def log2(x: Scalar) -> Scalar:
    k, rest = _split_log(x)
    return _with_log_limits(x, fma(rest, float(1 / LN2), k))


def log10(x: Scalar) -> Scalar:
    k, rest = _split_log(x)
    return _with_log_limits(x, _plus_multiple(rest * float(1 / LN10), k, LN2 / LN10))


def log1p(x: Scalar) -> Scalar:
    total = 1 + x
    k, rest = _split_log(total)
    lost = (x - (total - 1)) / total  # what rounding the sum took from its logarithm
    return where(x == 0, x, _with_log_limits(total, _plus_multiple(rest + lost, k, LN2)))


def _log_of_sum(size: Scalar, excess: Scalar) -> Scalar:
    """log(1 + excess), where the sum tends to 2 size and may have overflowed."""
    is_huge = size > 2.0**30
    result = log1p(where(is_huge, size - 1, excess))
    return where(is_huge, result + math.log(2), result)


def asinh(x: Scalar) -> Scalar:
    square = x * x
    return copysign(_log_of_sum(abs(x), abs(x) + square / (1 + sqrt(1 + square))), x)


def acosh(x: Scalar) -> Scalar:
    above = x - 1
    return where(x < 1, math.nan, _log_of_sum(x, above + sqrt(fma(above, above, 2 * above))))


def atanh(x: Scalar) -> Scalar:
    size = abs(x)
    twice = 2 * size
    excess = where(size < 0.5, twice, 0) + where(size < 0.5, twice * size, twice) / (1 - size)
    return copysign(0.5 * log1p(excess), x)
