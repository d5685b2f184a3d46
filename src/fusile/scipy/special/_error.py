"""The error function and the normal distribution, with their tails and their inverses."""

from __future__ import annotations

import math
from typing import Any

from fusile._compiler.builder import Builder
from fusile._compiler.ops.slopes import normal_density
from fusile._compiler.scalar import Scalar
from fusile.scipy.special import _fits
from fusile.scipy.special._declaring import cases, fitted, function, op

__all__ = ["erf", "erfc", "erfcinv", "erfcx", "erfinv", "log_ndtr", "ndtr", "ndtri"]

_SLOPE_AT_0 = 2 / math.sqrt(math.pi)
_ROOT_HALF = math.sqrt(0.5)


@function(lambda xp, x: _SLOPE_AT_0 * xp.exp(-x * x), cost=25)
def erf(b: Builder, x: Scalar) -> Scalar:
    """The error function."""
    return b.erf(x)


@function(lambda xp, x: -_SLOPE_AT_0 * xp.exp(-x * x))
def erfc(b: Builder, x: Scalar) -> Scalar:
    """`1 - erf(x)`, accurate for large `x`."""
    return b.erfc(x)


def _exp_of_square(b: Builder, x: Scalar) -> Scalar:
    """The exponential would magnify the rounding of the square, so that is put back."""
    x = b.minimum(abs(x), 30)
    square = x * x
    return b.exp(square) * (1 + b.multiply_add(x, x, -square))


@function(lambda xp, x: xp.special_erfcx_slope(x))
def erfcx(b: Builder, x: Scalar) -> Scalar:
    """`exp(x**2) * erfc(x)`, with no underflow on the way."""
    r = 1 / (abs(x) + 4)
    right = r * fitted(_fits.ERFCX, r)
    return cases(b, (x == 0, 1), (x < 0, 2 * _exp_of_square(b, x) - right), otherwise=right)


@op(lambda xp, x, out: 2 * (xp.special_erfcx(x) + x * out))
def _erfcx_slope(b: Builder, x: Scalar) -> Scalar:
    """2 x erfcx(x) - 2 / sqrt(pi), which would cancel for large x."""
    r = 1 / (abs(x) + 4)
    right = r * (r * fitted(_fits.ERFCX_SLOPE, r))
    return b.select(x < 0, 4 * x * _exp_of_square(b, x) + right, right)


def _inverse(b: Builder, x: Scalar, gap: Scalar) -> Scalar:
    """erfinv(x), where `gap` is 1 - |x| with all its digits."""
    w = -b.log(gap * (2 - gap))
    far = b.sqrt(w) * fitted(_fits.ERFINV_FAR, 1 / (b.log(w) + 2))
    return x * cases(b, (gap == 0, math.inf), (w <= 6, fitted(_fits.ERFINV, w)), otherwise=far)


@function(lambda xp, out: xp.exp(out * out) / _SLOPE_AT_0, cost=100)
def erfinv(b: Builder, x: Scalar) -> Scalar:
    """The inverse of `erf`."""
    return _inverse(b, x, 1 - abs(x))


@function(lambda xp, out: xp.exp(out * out) / -_SLOPE_AT_0, cost=100)
def erfcinv(b: Builder, x: Scalar) -> Scalar:
    """The inverse of `erfc`."""
    return _inverse(b, 1 - x, b.minimum(x, 2 - x))


@function(normal_density, cost=25)
def ndtr(b: Builder, x: Scalar) -> Scalar:
    """The chance that a standard normal number is below `x`."""
    return b.select(x == 0, 0.5, b.normal_cdf(x))


def _log_ndtr_slope(xp: Any, x: Any) -> Any:
    left = (_SLOPE_AT_0 * _ROOT_HALF) / xp.special_erfcx(-_ROOT_HALF * x)
    return xp.where(x < 0, left, normal_density(xp, x) / xp.normal_cdf(x))


@function(_log_ndtr_slope, cost=120)
def log_ndtr(b: Builder, x: Scalar) -> Scalar:
    """`log(ndtr(x))`, accurate in both tails."""
    left = b.log(0.5 * b.special_erfcx(-_ROOT_HALF * x)) - 0.5 * x * x
    return b.select(x < 0, left, b.log1p(-b.normal_cdf(-x)))


@function(lambda xp, out: math.sqrt(math.tau) * xp.exp(0.5 * out * out), cost=100)
def ndtri(b: Builder, x: Scalar) -> Scalar:
    """The inverse of `ndtr`."""
    return math.sqrt(2) * _inverse(b, 2 * x - 1, 2 * b.minimum(x, 1 - x))
