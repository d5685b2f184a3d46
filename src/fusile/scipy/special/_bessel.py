"""Bessel functions of orders 0 and 1. Each has a form near zero, and an asymptotic one beyond."""

from __future__ import annotations

import math
from typing import Any

from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile.scipy.special import _fits
from fusile.scipy.special._declaring import Fit, cases, fitted, function, series

__all__ = ["i0", "i0e", "i1", "i1e", "j0", "j1", "k0", "k0e", "k1", "k1e", "y0", "y1"]

#: I1(x) / x in powers of x^2, and J1(x) / x in powers of -x^2.
_OVER_X = [0.5 / (4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(8)]


def _near(order: int, fit: Fit, x: Scalar) -> Scalar:
    """J or I."""
    even = 1 + x * x * fitted(fit, x * x)
    return 0.5 * x * even if order else even


def _waves(b: Builder, order: int, x: Scalar) -> tuple[Scalar, Scalar]:
    """J and Y for large x. The phase is shifted after the sine is taken, so that x is not rounded."""
    r, cos, sin = 1 / x, b.cos(x), b.sin(x)
    p = fitted(_fits.P1 if order else _fits.P0, r * r)
    q = fitted(_fits.Q1 if order else _fits.Q0, r * r) * r
    cos, sin = (sin - cos, -sin - cos) if order else (cos + sin, sin - cos)
    size = (1 / math.sqrt(math.pi)) / b.sqrt(x)
    return size * (p * cos - q * sin), size * (p * sin + q * cos)


def _over_x(xp: Any, x: Any, value: Any, sign: int, scale: Any = 1) -> Any:
    """J1 or I1 over x, smooth at 0."""
    return xp.where(abs(x) < 0.5, scale * series(sign * x * x, _OVER_X), value / x)


@function(lambda xp, x: -xp.special_j1(x), cost=120)
def j0(b: Builder, x: Scalar) -> Scalar:
    """The Bessel function of the first kind, of order 0."""
    return b.select(abs(x) <= 8, _near(0, _fits.J0, x), _waves(b, 0, abs(x))[0])


@function(lambda xp, x, out: xp.special_j0(x) - _over_x(xp, x, out, -1), cost=120)
def j1(b: Builder, x: Scalar) -> Scalar:
    """The Bessel function of the first kind, of order 1."""
    return b.select(abs(x) <= 8, _near(1, _fits.J1, x), b.sign(x) * _waves(b, 1, abs(x))[0])


@function(lambda xp, x: -xp.special_y1(x), cost=150)
def y0(b: Builder, x: Scalar) -> Scalar:
    """The Bessel function of the second kind, of order 0."""
    near = 2 / math.pi * b.log(x) * _near(0, _fits.J0, x) + fitted(_fits.Y0, x * x)
    return b.select(x <= 8, near, _waves(b, 0, x)[1])


@function(lambda xp, x, out: xp.where(x == 0, math.inf, xp.special_y0(x) - out / x), cost=150)
def y1(b: Builder, x: Scalar) -> Scalar:
    """The Bessel function of the second kind, of order 1."""
    near = 2 / math.pi * (b.log(x) * _near(1, _fits.J1, x) - 1 / x) + x * fitted(_fits.Y1, x * x)
    return cases(b, (x == 0, -math.inf), (x <= 8, near), otherwise=_waves(b, 1, x)[1])


def _growing(b: Builder, order: int, x: Scalar, scaled: bool) -> Scalar:
    """I, or I exp(-|x|)."""
    size = abs(x)
    near = _near(order, _fits.I1 if order else _fits.I0, x)
    far = fitted(_fits.I1_FAR if order else _fits.I0_FAR, 1 / size) / b.sqrt(size)
    far = b.copysign(far, x) if order else far
    if scaled:
        return b.select(size <= 8, near * b.exp(-size), far)
    half = b.exp(0.5 * size)  # the whole of it overflows before the result does
    return b.select(size <= 8, near, far * half * half)


@function(lambda xp, x: xp.special_i1(x), cost=80)
def i0(b: Builder, x: Scalar) -> Scalar:
    """The modified Bessel function of the first kind, of order 0."""
    return _growing(b, 0, x, scaled=False)


@function(lambda xp, x, out: xp.special_i0(x) - _over_x(xp, x, out, 1), cost=80)
def i1(b: Builder, x: Scalar) -> Scalar:
    """The modified Bessel function of the first kind, of order 1."""
    return _growing(b, 1, x, scaled=False)


@function(lambda xp, x, out: xp.special_i1e(x) - xp.sign(x) * out, cost=80)
def i0e(b: Builder, x: Scalar) -> Scalar:
    """`exp(-abs(x)) * i0(x)`, with no overflow on the way."""
    return _growing(b, 0, x, scaled=True)


def _i1e_slope(xp: Any, x: Any, out: Any) -> Any:
    return xp.special_i0e(x) - xp.sign(x) * out - _over_x(xp, x, out, 1, xp.exp(-abs(x)))


@function(_i1e_slope, cost=80)
def i1e(b: Builder, x: Scalar) -> Scalar:
    """`exp(-abs(x)) * i1(x)`, with no overflow on the way."""
    return _growing(b, 1, x, scaled=True)


def _decaying(b: Builder, order: int, x: Scalar, scaled: bool) -> Scalar:
    """K, or K exp(x)."""
    if order:
        near = 1 / x + (b.log(x) * _near(1, _fits.I1, x) + x * fitted(_fits.K1, x * x))
    else:
        near = fitted(_fits.K0, x * x) - b.log(x) * _near(0, _fits.I0, x)
    far = fitted(_fits.K1_FAR if order else _fits.K0_FAR, 1 / (x + 3)) / b.sqrt(x)
    near, far = (near * b.exp(x), far) if scaled else (near, far * b.exp(-x))
    return cases(b, (x == 0, math.inf), (x <= 1, near), otherwise=far)


@function(lambda xp, x: -xp.special_k1(x), cost=100)
def k0(b: Builder, x: Scalar) -> Scalar:
    """The modified Bessel function of the second kind, of order 0."""
    return _decaying(b, 0, x, scaled=False)


@function(lambda xp, x, out: -xp.special_k0(x) - out / x, cost=100)
def k1(b: Builder, x: Scalar) -> Scalar:
    """The modified Bessel function of the second kind, of order 1."""
    return _decaying(b, 1, x, scaled=False)


@function(lambda xp, x, out: out - xp.special_k1e(x), cost=100)
def k0e(b: Builder, x: Scalar) -> Scalar:
    """`exp(x) * k0(x)`, with no underflow on the way."""
    return _decaying(b, 0, x, scaled=True)


@function(lambda xp, x, out: out - xp.special_k0e(x) - out / x, cost=100)
def k1e(b: Builder, x: Scalar) -> Scalar:
    """`exp(x) * k1(x)`, with no underflow on the way."""
    return _decaying(b, 1, x, scaled=True)
