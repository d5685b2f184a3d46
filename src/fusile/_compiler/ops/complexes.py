"""Code for complex ops, with the special values and branch cuts of C99's Annex G.

The inverse functions and `tanh` use the formulas of Kahan's "Branch Cuts for Complex Elementary Functions".
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.op import Code
from fusile._compiler.scalar import Scalar

if TYPE_CHECKING:
    from fusile._compiler.builder import Builder

LN2 = math.log(2)


def by_parts(name: str) -> Code:
    return lambda b, *zs: b.complex(
        b.apply(name, *[z.real for z in zs]), b.apply(name, *[z.imag for z in zs])
    )


def mirrored(code: Code) -> Code:
    """`-i f(iz)` for an odd `f`: its circular or hyperbolic twin."""

    def twin(b: Builder, z: Scalar) -> Scalar:
        w = code(b, b.complex(z.imag, z.real))
        return b.complex(w.imag, w.real)

    return twin


def scaled(b: Builder, z: Scalar, factor: Scalar | float) -> Scalar:
    return b.complex(z.real * factor, z.imag * factor)


def compare(b: Builder, z: Scalar, w: Scalar, primitive: str) -> Scalar:
    """NumPy orders complex numbers by real part, then by imaginary part."""
    by_imag = b.primitive(primitive, z.imag, w.imag)
    if primitive == "ne":
        return (z.real != w.real) | by_imag
    tied = (z.real == w.real) & by_imag
    return tied if primitive == "eq" else tied | ((z.real < w.real) & ~b.isnan(z.imag) & ~b.isnan(w.imag))


def multiply(b: Builder, z: Scalar, w: Scalar) -> Scalar:
    return b.complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def multiply_add(b: Builder, z: Scalar, w: Scalar, total: Scalar) -> Scalar:
    real = b.multiply_add(-z.imag, w.imag, b.multiply_add(z.real, w.real, total.real))
    return b.complex(real, b.multiply_add(z.imag, w.real, b.multiply_add(z.real, w.imag, total.imag)))


def divide(b: Builder, z: Scalar, w: Scalar) -> Scalar:
    """Smith's algorithm, which does not square the divisor."""
    wide = abs(w.real) >= abs(w.imag)
    large, small = b.select(wide, w.real, w.imag), b.select(wide, w.imag, w.real)
    first, second = b.select(wide, z.real, z.imag), b.select(wide, z.imag, z.real)
    ratio = small / large
    imag = b.select(wide, second - first * ratio, first * ratio - second)
    quotient = scaled(b, b.complex(first + second * ratio, imag), 1 / (large + small * ratio))
    return b.select(w == 0, scaled(b, z, math.inf), quotient)


def sign(b: Builder, z: Scalar) -> Scalar:
    x, y, size = z.real, z.imag, abs(z)
    unit = b.complex(x / size, y / size)
    along_x = b.complex(b.select(b.isinf(y), math.nan, b.sign(x)), b.select(b.isinf(y), math.nan, size.imag))
    along_y = b.complex(size.imag, b.sign(y))
    return b.select(size == 0, 0, b.select(b.isinf(x), along_x, b.select(b.isinf(y), along_y, unit)))


def _rescaling(b: Builder, z: Scalar) -> Scalar:
    """A power of two whose square brings `z` away from overflow and from the subnormals."""
    info = np.finfo(z.real.dtype)
    size = b.fmax(abs(z.real), abs(z.imag))
    raised = b.select(size < 4 * float(info.tiny), 2.0**info.nmant, b.constant(1, size.dtype))
    return b.select(size > float(info.max) / 4, 0.5, raised)


def sqrt(b: Builder, z: Scalar) -> Scalar:
    factor = _rescaling(b, z)
    w = scaled(b, z, factor * factor)
    large = b.sqrt((abs(w.real) + abs(w)) * 0.5) / factor
    small = b.select(large == 0, 0, abs(z.imag) / (2 * large))
    left = z.real < 0
    root = b.complex(b.select(left, small, large), b.copysign(b.select(left, large, small), z.imag))
    return b.select(b.isinf(z.imag), b.complex(abs(z.imag), z.imag), root)


def exp(b: Builder, z: Scalar) -> Scalar:
    x, y = z.real, z.imag
    # In two halves, because a small sine or cosine can bring an overflowing exponential back in range.
    large = x > 80
    first = b.exp(b.select(large, x * 0.5, x))
    second = b.select(large, first, 1)
    real, imag = first * b.cos(y) * second, first * b.sin(y) * second
    lost = b.isinf(x) & ~b.isfinite(y)
    return b.complex(
        b.select(lost, first, real), b.select((y == 0) | (lost & (x < 0)), b.copysign(0, y), imag)
    )


def expm1(b: Builder, z: Scalar) -> Scalar:
    w, half_sine = exp(b, z), b.sin(z.imag * 0.5)
    near_zero = b.expm1(z.real) * b.cos(z.imag) - 2 * half_sine * half_sine
    return b.complex(b.select(abs(z.real) < 1, near_zero, w.real - 1), w.imag)


def _log_abs(b: Builder, z: Scalar) -> Scalar:
    factor = _rescaling(b, z)
    size = abs(scaled(b, z, factor))
    large, small = b.maximum(abs(z.real), abs(z.imag)), b.minimum(abs(z.real), abs(z.imag))
    near_one = 0.5 * b.log1p((large - 1) * (large + 1) + small * small)
    return b.select((size > 0.7) & (size < 1.5), near_one, b.log(size) - b.log(factor))


def log(b: Builder, z: Scalar) -> Scalar:
    return b.complex(_log_abs(b, z), b.atan2(z.imag, z.real))


def log1p(b: Builder, z: Scalar) -> Scalar:
    x, y = z.real, z.imag
    w = log(b, b.complex(1 + x, y))
    near_zero = 0.5 * b.log1p(x * (2 + x) + y * y)
    return b.complex(b.select((abs(x) < 0.5) & (abs(y) < 0.5), near_zero, w.real), w.imag)


def power(b: Builder, z: Scalar, w: Scalar) -> Scalar:
    """Small whole exponents multiply, as in NumPy, so that `1j ** 2` is exactly -1."""
    result = b.variable(1, z.dtype)
    with b.when((w.imag == 0) & (w.real == b.rint(w.real)) & (abs(w.real) < 100)) as whole:
        base, bits = b.variable(z), b.variable(abs(w.real), dt.int32)
        with b.range(0, 7):
            result.set(b.select((bits & 1) != 0, b.select(result == 1, base, result * base), result))
            bits.set(bits >> 1)
            base.set(base * base)
        result.set(b.select(w.real < 0, 1 / result, result))
    with b.otherwise(whole):
        result.set(exp(b, w * log(b, z)))
    of_zero = b.select(w.real > 0, 0, b.constant(complex(math.nan, math.nan), z.dtype))
    return b.select((z == 0) & (w != 0), of_zero, result)


def _product(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """A product in which zero beats infinity and NaN."""
    return b.select((x == 0) | (y == 0), b.copysign(0, x) * b.copysign(0, y), x * y)


def sinh(b: Builder, z: Scalar) -> Scalar:
    x, y = z.real, z.imag
    real = b.select(b.isinf(x) & ~b.isfinite(y), x, _product(b, b.sinh(x), b.cos(y)))
    return b.complex(real, _product(b, b.cosh(x), b.sin(y)))


def cosh(b: Builder, z: Scalar) -> Scalar:
    x, y = z.real, z.imag
    real = b.select(b.isinf(x) & ~b.isfinite(y), math.inf, b.cosh(x) * b.cos(y))
    return b.complex(real, _product(b, b.sinh(x), b.sin(y)))


def cos(b: Builder, z: Scalar) -> Scalar:
    return cosh(b, b.complex(-z.imag, z.real))


def tanh(b: Builder, z: Scalar) -> Scalar:
    x, y = z.real, z.imag
    tangent, sine = b.tan(y), b.sinh(x)
    secant2 = 1 + tangent * tangent
    divisor = 1 + secant2 * sine * sine
    flat = abs(x) > (11 if x.dtype is dt.float32 else 22)
    real = b.select(flat & b.isfinite(y), b.sign(x), secant2 * b.cosh(x) * sine / divisor)
    imag = b.select(flat, 4 * tangent / secant2 * b.exp(-2 * abs(x)), tangent / divisor)
    limit = b.complex(b.sign(x), b.copysign(0, b.select(b.isfinite(y), tangent, y)))
    return b.select(b.isinf(x), limit, b.complex(b.select(x == 0, x, real), b.select(y == 0, y, imag)))


def _is_huge(z: Scalar) -> Scalar:
    """Whether 1 vanishes beside `z`. An infinity beside a NaN counts."""
    bound = 1 / float(np.finfo(z.real.dtype).eps)
    return (abs(z.real) > bound) | (abs(z.imag) > bound)


def _arcsine_parts(b: Builder, z: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """`sqrt(1 - z)`, `sqrt(1 + z)` and the imaginary part of `asin(z)`."""
    below, above = sqrt(b, b.complex(1 - z.real, -z.imag)), sqrt(b, b.complex(1 + z.real, z.imag))
    imag = b.asinh(below.real * above.imag - below.imag * above.real)
    return below, above, b.copysign(b.select(_is_huge(z), _log_abs(b, z) + LN2, imag), z.imag)


def asin(b: Builder, z: Scalar) -> Scalar:
    below, above, imag = _arcsine_parts(b, z)
    cosine = b.select(_is_huge(z), abs(z.imag), below.real * above.real - below.imag * above.imag)
    return b.complex(b.select(z.real == 0, z.real, b.atan2(z.real, cosine)), imag)


def acos(b: Builder, z: Scalar) -> Scalar:
    below, above, imag = _arcsine_parts(b, z)
    real = b.select(_is_huge(z), b.atan2(abs(z.imag), z.real), 2 * b.atan2(below.real, above.real))
    return b.complex(b.select(z.real == 0, math.pi / 2, real), -imag)


def acosh(b: Builder, z: Scalar) -> Scalar:
    w = acos(b, z)
    return b.complex(abs(w.imag), b.copysign(w.real, z.imag))


def atanh(b: Builder, z: Scalar) -> Scalar:
    x, y, huge = abs(z.real), z.imag, _is_huge(z)
    real = 0.25 * b.log1p(4 * x / ((1 - x) * (1 - x) + y * y))
    real = b.select((x == 1) & (abs(y) < 1e-10), 0.5 * (LN2 - b.log(abs(y))), real)
    half = abs(scaled(b, z, 0.5))
    real = b.select(huge, b.select(b.isinf(half), 0, 0.25 * x / half / half), real)
    imag = 0.5 * b.atan2(2 * y, (1 - x) * (1 + x) - y * y)
    imag = b.select(huge & ~b.isnan(y) & (b.isinf(y) | ~b.isnan(x)), b.copysign(math.pi / 2, y), imag)
    return b.complex(b.copysign(b.select(x == 0, 0, real), z.real), imag)
