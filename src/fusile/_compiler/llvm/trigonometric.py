"""Trigonometric functions and their inverses, within 4 ulp. Only huge angles take a branch."""

from __future__ import annotations

import math

from fusile import _dtypes as dt
from fusile._compiler import coefficients
from fusile._compiler.llvm.floats import (
    PI,
    bits_of,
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

#: Up to here the number of quarter turns times a 33-bit piece of pi / 2 is exact.
_LARGEST_ANGLE = 2.0**20


def _split_angle(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """sin(r), cos(r) and a word whose low bits hold k, such that x = r + k pi / 2."""
    wide = x.astype(dt.float64)
    k, quarter_turns = nearest_integer(wide, 2 / math.pi)
    r = minus_multiple(wide, k, pieces(PI / 2, x.dtype.itemsize // 2, 33)).astype(x.dtype)
    square = r * r
    cosine = fma(square, fma(square, polynomial(square, coefficients.COS), -0.5), 1)
    return odd_series(r, coefficients.SIN), cosine, quarter_turns.astype(bits_of(x).dtype)


def _turned(sine: Scalar, cosine: Scalar, quarter_turns: Scalar) -> Scalar:
    sign = (quarter_turns & 2) << 8 * sine.dtype.itemsize - 2
    return from_bits(bits_of(where(quarter_turns & 1 == 0, sine, cosine)) ^ sign)


def _unless_huge(function: str, x: Scalar, ordinary: Scalar) -> Scalar:
    b = x.builder
    result = b.variable(ordinary)
    with b.when(abs(x) > _LARGEST_ANGLE):
        result.set(b.call(function, x))
    return result


def sin(x: Scalar) -> Scalar:
    return _unless_huge("sin", x, where(x == 0, x, _turned(*_split_angle(x))))


def cos(x: Scalar) -> Scalar:
    sine, cosine, quarter_turns = _split_angle(x)
    return _unless_huge("cos", x, _turned(sine, cosine, quarter_turns + 1))


def tan(x: Scalar) -> Scalar:
    sine, cosine, quarter_turns = _split_angle(x)
    is_even = quarter_turns & 1 == 0
    quotient = where(is_even, sine, -cosine) / where(is_even, cosine, sine)
    return _unless_huge("tan", x, where(x == 0, x, quotient))


def atan(x: Scalar) -> Scalar:
    size = abs(x)
    angle = odd_series(where(size > 1, 1 / size, size), coefficients.ATAN)
    return copysign(where(size > 1, math.pi / 2 - angle, angle), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    slope = where(rise == run, (rise != 0).astype(x.dtype), slope)  # for 0 / 0 and inf / inf
    angle = odd_series(slope, coefficients.ATAN)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return copysign(where(x.builder.signbit(x), math.pi - angle, angle), y)


def _small_asin(size: Scalar) -> Scalar:
    """asin(size) up to 1/2, and from there on acos(size) / 2."""
    square = where(size <= 0.5, size * size, 0.5 * (1 - size))
    root = where(size <= 0.5, size, sqrt(square))
    return fma(root * square, polynomial(square, coefficients.ASIN), root)


def asin(x: Scalar) -> Scalar:
    angle = _small_asin(abs(x))
    return copysign(where(abs(x) <= 0.5, angle, fma(angle, -2, math.pi / 2)), x)


def acos(x: Scalar) -> Scalar:
    angle = _small_asin(abs(x))
    return where(
        abs(x) <= 0.5, math.pi / 2 - copysign(angle, x), where(x < 0, math.pi - 2 * angle, 2 * angle)
    )
