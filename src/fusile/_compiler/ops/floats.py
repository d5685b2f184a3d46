"""Code for the real floating ops that are not one primitive or one call. All of it is free of branches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import coefficients
from fusile._compiler.scalar import Scalar

if TYPE_CHECKING:
    from fusile._compiler.builder import Builder


def _bits(b: Builder, x: Scalar) -> Scalar:
    """The bits of `x` as a signed integer of its own width."""
    if x.dtype in dt.HALVES:
        return Scalar(b, dt.uint16, b.to_half_bits(x.operand, x.dtype)).astype(dt.int16)
    return b.primitive("bitcast", x, dtype=dt.int32 if x.dtype is dt.float32 else dt.int64)


def _from_bits(b: Builder, bits: Scalar, dtype: dt.DType) -> Scalar:
    if dtype in dt.HALVES:
        return Scalar(b, dtype, b.from_half_bits(bits.astype(dt.uint16).operand, dtype))
    return b.primitive("bitcast", bits, dtype=dtype)


def signbit(b: Builder, x: Scalar) -> Scalar:
    return _bits(b, x) < 0


def sign(b: Builder, x: Scalar) -> Scalar:
    return b.select(x > 0, 1, b.select(x < 0, -1, abs(x)))


def heaviside(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    return b.select(x > 0, 1, b.select(x < 0, 0, b.select(x == 0, y, x)))


def _wrong_sign(rest: Scalar, y: Scalar) -> Scalar:
    return (rest != 0) & ((rest < 0) ^ (y < 0))


def remainder(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    rest = b.fmod(x, y)
    return b.select(rest == 0, b.copysign(0, y), b.select(_wrong_sign(rest, y), rest + y, rest))


def floor_divide(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """Python's algorithm, which NumPy shares: consistent with the remainder, where `floor(x / y)` is not."""
    rest, plain = b.fmod(x, y), x / y
    nearly = (x - rest) / y
    nearly = b.select(_wrong_sign(rest, y), nearly - 1, nearly)
    whole = b.floor(nearly)
    whole = b.select(nearly - whole > 0.5, whole + 1, whole)
    return b.select(y == 0, plain, b.select(nearly == 0, b.copysign(0, plain), whole))


def hypot(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """A leg too short to matter is left out: CUDA's function rounds the largest double up to infinity."""
    long, short = b.maximum(abs(x), abs(y)), b.minimum(abs(x), abs(y))
    negligible = short <= long * (math.sqrt(np.finfo(x.dtype).eps) / 2)
    return b.select(negligible, long, b.call("hypot", x, y))


def logaddexp(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    return b.maximum(x, y) + b.select(x == y, math.log(2), b.log1p(b.exp(-abs(x - y))))


def logaddexp2(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    return b.maximum(x, y) + b.select(x == y, 1, b.log1p(b.exp2(-abs(x - y))) * math.log2(math.e))


def leg_ratio(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """In units of the longer leg, so that neither an infinite one nor a square gets in the way."""
    long = b.maximum(abs(x), abs(y))
    u, v = (b.select(abs(leg) == long, b.sign(leg), leg / long) for leg in (x, y))
    return b.select(long == 0, x, u / b.sqrt(u * u + v * v))


def _decay(b: Builder, x: Scalar, rate: int = 1) -> Scalar:
    """exp(-rate * x) or exp(rate * x), whichever cannot overflow. It serves complex numbers too."""
    away = abs(x) if x.dtype.kind == "f" else b.select(x.real < 0, -x, x)
    return b.exp(-away if rate == 1 else -rate * away)


def _of_one_more(b: Builder, small: Scalar) -> Scalar:
    """1 / (1 + small). With no branch in it, a GPU overlaps the sigmoids of one item."""
    return (
        b.primitive("reciprocal", 1 + small) if small.dtype in (dt.float32, dt.float64) else 1 / (1 + small)
    )


def sigmoid(b: Builder, x: Scalar) -> Scalar:
    small = _decay(b, x)
    return b.select(x.real < 0, small, 1) * _of_one_more(b, small)


def sigmoid_slope(b: Builder, x: Scalar) -> Scalar:
    """In a kernel that has the sigmoid too, all but the two products are shared."""
    small = _decay(b, x)
    large = _of_one_more(b, small)
    return small * large * large


def tanh_slope(b: Builder, x: Scalar, tanh: Scalar) -> Scalar:
    """(1 - t) (1 + t) for t = |tanh|, where the first factor, which would cancel, is exp(-2 |x|) (1 + t)."""
    above = 1 + (abs(tanh) if x.dtype.kind == "f" else b.select(x.real < 0, -tanh, tanh))
    return _decay(b, x, 2) * (above * above)


def horner(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = x.builder.constant(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = x.builder.primitive("fma", total, x, coefficient)
    return total


def normal_cdf(b: Builder, x: Scalar) -> Scalar:
    """One formula for the whole tail, so it costs about what `erf` does, and far less than `erfc`."""
    r = 1 / (abs(x) + 5)
    rest = horner(b.multiply_add(r, 5, -0.5), coefficients.NORMAL[x.dtype])
    tail = b.exp(-0.5 * x * x) * (rest * r)
    return b.select(x < 0, tail, 1 - tail)


def safe_sizes(dtype: dt.DType) -> tuple[float, float, float]:
    """The least and greatest sizes that are safe to square and sum, and a factor that brings others there."""
    eighth = np.finfo(dt.widened(dtype)).maxexp // 8
    return 2.0 ** (-2 * eighth), 2.0 ** (3 * eighth), 2.0 ** (5 * eighth)


def safe_scale(b: Builder, size: Scalar, floor: Scalar) -> Scalar:
    least, greatest, step = safe_sizes(size.dtype)
    grown = b.select((size < least) & (floor < least), step, b.constant(1, size.dtype))
    return b.select(size > greatest, 1 / step, grown)


def nextafter(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """Neighbouring floats of one sign have neighbouring bits, in half precision too."""
    bits = _bits(b, b.select(x == 0, b.copysign(x, y), x))
    outwards = (x == 0) | ((x < y) ^ (x < 0))
    stepped = _from_bits(b, b.select(outwards, bits + 1, bits - 1), x.dtype)
    return b.select(b.isnan(x), x, b.select(b.isnan(y) | (x == y), y, stepped))


def ldexp(b: Builder, x: Scalar, n: Scalar) -> Scalar:
    """Three exact powers of two. Steps down stop short of the subnormals, so that only the last rounds."""
    info = np.finfo(x.dtype)
    top, bottom = info.maxexp - 1, info.minexp
    down = bottom + info.nmant + 1
    n = b.minimum(b.maximum(n, 2 * down + bottom), 3 * top).astype(dt.int32)
    for _ in range(2):
        step = b.select(n > top, top, b.select(n < bottom, down, b.constant(0, dt.int32)))
        x, n = x * _power_of_two(b, step, x.dtype), n - step
    return x * _power_of_two(b, n, x.dtype)


def _power_of_two(b: Builder, n: Scalar, dtype: dt.DType) -> Scalar:
    info = np.finfo(dtype)
    biased = (n + (info.maxexp - 1)).astype(dt.int32 if dtype is dt.float32 else dt.int64)
    return _from_bits(b, biased << info.nmant, dtype)
