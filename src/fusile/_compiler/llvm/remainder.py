"""The exact remainder of floats. Only huge quotients and special operands take a branch."""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile._compiler.llvm.floats import HALF_BITS, copysign, rounded, where
from fusile._compiler.scalar import Scalar

#: Up to here a whole quotient times a float32, or times half of a float64, is exact.
_LARGEST_QUOTIENT = 2.0**25

#: Beyond this, rounding the divisor or multiplying it may overflow.
_LARGEST_DIVISOR = 2.0**990


def fmod(x: Scalar, y: Scalar) -> Scalar:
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
