"""Elementary functions that give the same bits on every device, for random numbers.

Each device's own differ in the last place. These are plain series in operations that are correctly rounded
everywhere. They are good to a few ulp, on the arguments that their docstrings name.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.scalar import Scalar

if TYPE_CHECKING:
    from fusile._compiler.builder import Builder

_LN2 = math.log(2)
_LN2_HEAD = 355 / 512  # short enough that its multiples are exact
_LN2_TAIL = -2.1219444005469057e-4


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def _terms(x: Scalar, single: int, double: int) -> range:
    return range(single if x.dtype is dt.float32 else double)


def log(b: Builder, x: Scalar) -> Scalar:
    """Of a positive normal number: x = m * 2**e with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    word, point = dt.canonical(f"i{x.dtype.itemsize}"), int(np.finfo(x.dtype).nmant)
    bits = b.primitive("bitcast", x, dtype=word)
    exponent = (bits - np.array(math.sqrt(0.5), x.dtype).view(word).item()) >> point
    m = b.primitive("bitcast", bits - (exponent << point), dtype=x.dtype)
    s = (m - 1) / (m + 1)
    return (
        s * _polynomial(s * s, [2 / (2 * k + 1) for k in _terms(x, 5, 11)]) + exponent.astype(x.dtype) * _LN2
    )


def log1p(b: Builder, x: Scalar) -> Scalar:
    """Of a number above -1. The quotient makes up for the rounding of the sum."""
    rounded = 1 + x
    return b.select(rounded == 1, x, log(b, rounded) * (x / (rounded - 1)))


def exp(b: Builder, x: Scalar) -> Scalar:
    """Of any number."""
    x = b.minimum(b.maximum(x, -800), 800)
    exponent = b.rint(x * (1 / _LN2))
    rest = (x - exponent * _LN2_HEAD) - exponent * _LN2_TAIL
    series = _polynomial(rest, [1 / math.factorial(k) for k in _terms(x, 8, 14)])
    return b.ldexp(series, exponent.astype(dt.int32))


def cos_and_sin(x: Scalar) -> tuple[Scalar, Scalar]:
    """Of an angle within an eighth of a turn of 0."""
    square = x * x
    cos, sin = (
        _polynomial(square, [(-1) ** k / math.factorial(2 * k + odd) for k in _terms(x, 5, 9)])
        for odd in (0, 1)
    )
    return cos, x * sin


def log_poisson(b: Builder, k: Scalar, mean: Scalar, excess: Scalar) -> Scalar:
    """log(mean**k exp(-mean) / k!) of a whole number, where `excess` is k - mean with all its digits.

    Stirling's series is divided out first, since log k! and k log mean cancel to nothing when they are large.
    """
    x, divisor, unit = k + 1, b.constant(1, k.dtype), 1 / mean
    is_small = x < 8  # then it is moved up to where the series is accurate
    for step in range(8):
        divisor = divisor * ((x + step) * unit)
    shift = b.select(is_small, b.constant(9, k.dtype), 1)
    x, excess = k + shift, excess + shift
    series = _polynomial(1 / (x * x), [1 / 12, -1 / 360, 1 / 1260, -1 / 1680]) / x
    rest = log(b, b.select(is_small, divisor, 1) * unit * b.sqrt(x * (1 / math.tau)))
    return excess - x * log1p(b, excess * unit) + rest - series
