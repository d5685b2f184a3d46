"""What the math routines share: the bits of floats, polynomials, and constants in several pieces.

The routines use FMA where the CPU has it, and are accurate without.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from fusile import _dtypes as dt
from fusile._compiler.ops.floats import horner
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType

FRACTION_BITS = {dt.float32: 23, dt.float64: 52}
BIAS = {dt.float32: 127, dt.float64: 1023}

#: A product of two float64 with this many bits is exact.
HALF_BITS = 26

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")
LN10 = Fraction("2.302585092994045684017991454684364207601101488628773")
PI = Fraction("3.141592653589793238462643383279502884197169399375106")


def bits_of(x: Scalar) -> Scalar:
    return x.builder.primitive("bitcast", x, dtype=dt.WORDS[x.dtype.itemsize])


def from_bits(bits: Scalar) -> Scalar:
    return bits.builder.primitive(
        "bitcast", bits, dtype=dt.float32 if bits.dtype is dt.uint32 else dt.float64
    )


def where(condition: Scalar, yes: Scalar | float, no: Scalar | float) -> Scalar:
    return condition.builder.select(condition, yes, no)


def at_most(x: Scalar, limit: float) -> Scalar:
    """Keeps a NaN."""
    return where(x > limit, limit, x)


def clamped(x: Scalar, low: float, high: float) -> Scalar:
    """Keeps a NaN."""
    x = at_most(x, high)
    return where(x < low, low, x)


def copysign(size: Scalar, sign: Scalar) -> Scalar:
    return size.builder.call("copysign", size, sign)


def sqrt(x: Scalar) -> Scalar:
    return x.builder.call("sqrt", x)


def fma(x: Scalar, y: Scalar | float, z: Scalar | float) -> Scalar:
    return x.builder.primitive("fma", x, y, z)


def polynomial(x: Scalar, table: Mapping[DType, Sequence[float]]) -> Scalar:
    coefficients = table[x.dtype]
    if len(coefficients) <= 6:
        return horner(x, coefficients)
    # Two chains of half the length run side by side. They round worse, so the leading terms stay out of them.
    square = x * x
    tail = fma(horner(square, coefficients[3::2]), x, horner(square, coefficients[2::2]))
    return fma(fma(tail, x, coefficients[1]), x, coefficients[0])


def odd_series(x: Scalar, table: Mapping[DType, Sequence[float]]) -> Scalar:
    """x + x^3 P(x^2)."""
    square = x * x
    return fma(x * square, polynomial(square, table), x)


def rounded(x: Scalar, bits: int) -> Scalar:
    """To its leading bits (Veltkamp's method)."""
    larger = x * (2.0 ** (FRACTION_BITS[x.dtype] + 1 - bits) + 1)
    return larger - (larger - x)


def nearest_integer(x: Scalar, factor: float, offset: int = 0) -> tuple[Scalar, Scalar]:
    """The integer nearest to x * factor: as a float, and plus `offset` in the low bits of a word."""
    shift = 1.5 * 2.0 ** FRACTION_BITS[x.dtype] + offset  # floats of this size are 1 apart
    shifted = fma(x, factor, shift)
    return shifted - shift, bits_of(shifted)


def pieces(constant: Fraction, count: int, bits: int) -> list[float]:
    """Floats that add up to `constant`. All but the last have only `bits` bits, so their small multiples
    are exact (Cody and Waite's method)."""
    found = []
    for _ in range(count - 1):
        fraction, exponent = math.frexp(constant)
        found.append(math.ldexp(round(math.ldexp(fraction, bits)), exponent - bits))
        constant -= Fraction(found[-1])
    return [*found, float(constant)]


def minus_multiple(x: Scalar, multiple: Scalar, constant: Sequence[float]) -> Scalar:
    for piece in constant:
        x = fma(multiple, -piece, x)
    return x
