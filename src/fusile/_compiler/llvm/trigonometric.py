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


def _reduced(x: Scalar, fuses: bool = False) -> tuple[Scalar, Scalar, Scalar]:
    """r, what rounding took from it, and a word whose low bits hold k, such that x = r + k pi / 2."""
    if fuses and x.dtype is dt.float32:  # a true FMA rounds no product, so the pieces may be long
        wide, constant = x, pieces(PI / 2, 3, 24)
    else:
        wide, constant = x.astype(dt.float64), pieces(PI / 2, x.dtype.itemsize // 2, 33)
    k, quarter_turns = nearest_integer(wide, 2 / math.pi)
    head, others = minus_multiple(wide, k, constant[:1]), constant[1:]
    r = minus_multiple(head, k, others).astype(x.dtype)
    lost = minus_multiple(head - r, k, others).astype(x.dtype)  # if that difference is exact
    return r, where(abs(r) > 2.0**-8, lost, 0), quarter_turns.astype(bits_of(x).dtype)


def _turned(r: Scalar, quarter_turns: Scalar) -> Scalar:
    """sin(r + k pi / 2)."""
    square = r * r
    cosine = fma(square, fma(square, polynomial(square, coefficients.COS), -0.5), 1)
    sign = (quarter_turns & 2) << 8 * r.dtype.itemsize - 2
    return from_bits(bits_of(where(quarter_turns & 1 == 0, odd_series(r, coefficients.SIN), cosine)) ^ sign)


def _unless_huge(function: str, x: Scalar, ordinary: Scalar) -> Scalar:
    b = x.builder
    result = b.variable(ordinary)
    with b.when(abs(x) > _LARGEST_ANGLE):
        result.set(b.call(function, x))
    return result


def sin(x: Scalar, *, fuses: bool = False) -> Scalar:
    r, _, quarter_turns = _reduced(x, fuses)
    return _unless_huge("sin", x, where(x == 0, x, _turned(r, quarter_turns)))


def cos(x: Scalar, *, fuses: bool = False) -> Scalar:
    r, _, quarter_turns = _reduced(x, fuses)
    return _unless_huge("cos", x, _turned(r, quarter_turns + 1))


def tan(x: Scalar) -> Scalar:
    r, lost, quarter_turns = _reduced(x)
    square = r * r
    tangent = r + fma(r * square, polynomial(square, coefficients.TAN), fma(lost, square, lost))
    return _unless_huge("tan", x, where(x == 0, x, where(quarter_turns & 1 == 0, tangent, -1 / tangent)))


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
