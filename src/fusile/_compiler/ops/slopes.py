"""The derivatives that take more than a line. Each is made of ops, so it can be differentiated again."""

from __future__ import annotations

import math
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler.op import chained

#: B(2k) / 2k, the coefficients of the digamma function's asymptotic series in 1 / x**2.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10

#: Beyond this a gate is exactly 0 or 1. Its slope of 0 is left out, since times an infinity it would be NaN.
_SATURATED = 1000


def share(xp: Any, g: Any, wins: Any, ties: Any) -> Any:
    """What one operand of a maximum or a minimum gets."""
    return xp.where(wins, g, xp.where(ties, 0.5 * g, 0))


def power_in_base(xp: Any, g: Any, x: Any, y: Any) -> Any:
    g = xp.astype(g, dt.widened(g.dtype))
    x = xp.astype(x, g.dtype)
    if isinstance(y, int | float):  # stays a number, which selects the cheap powers
        return xp.where(False, g, 0) if y == 0 else chained(xp, g, y * x ** (y - 1))
    y = xp.astype(y, g.dtype)
    return xp.chain(g, xp.chain(y, x ** (y - 1)))


def power_in_exponent(xp: Any, x: Any, out: Any) -> Any:
    return xp.chain_both(xp.log(xp.where(x == 0, 1, x)), out)


def sign(xp: Any, g: Any, x: Any, out: Any) -> Any:
    """A real sign is a step. A complex one turns with its argument."""
    if x.dtype.kind != "c":
        return xp.where(False, g, 0)
    return xp.chain(g - xp.conj(g * out * out), xp.where(x == 0, 0, 0.5 / abs(x)))


def turn(xp: Any, x: Any, y: Any) -> Any:
    """y / (x**2 + y**2) with no square, which is the slope of `atan2(x, y)` in x. It is 0 at the origin."""
    length = xp.hypot(x, y)
    return xp.leg_ratio(y, x) / xp.where(length == 0, math.inf, length)


def asinh(xp: Any, x: Any) -> Any:
    """1 / sqrt(1 + x**2), with no square."""
    return 1 / (xp.sqrt(1 + 1j * x) * xp.sqrt(1 - 1j * x) if x.dtype.kind == "c" else xp.hypot(x, 1))


def gated_in_x(xp: Any, g: Any, x: Any, y: Any) -> Any:
    return xp.where(abs(x) > _SATURATED, xp.where(x > 0, g, 0), xp.chain(g, y))


def gated_in_gate(xp: Any, g: Any, x: Any) -> Any:
    return xp.where(abs(x) > _SATURATED, 0, xp.chain(g, x))


def normal_density(xp: Any, x: Any) -> Any:
    return xp.exp(-0.5 * x * x) * (1 / math.sqrt(math.tau))


def digamma(xp: Any, x: Any) -> Any:
    """By reflection to the right half-line, then by recurrence to where the asymptotic series holds."""
    reflected = x < 0.5
    z = xp.where(reflected, 1 - x, x)
    steps = sum(1 / (z + k) for k in range(_DIGAMMA_SHIFT))
    z = z + _DIGAMMA_SHIFT
    series = 0.0
    for coefficient in reversed(_DIGAMMA_SERIES):
        series = (series + coefficient) / z / z
    right = xp.log(z) - 0.5 / z - series - steps
    return xp.where(reflected, right - math.pi / xp.tan(math.pi * (x - xp.rint(x))), right)
