"""The derivatives that take more than a line. Each is made of ops, so it can be differentiated again."""

from __future__ import annotations

import math
from typing import Any

from fusile._compiler.op import chained

#: B(2k) / 2k, the coefficients of the digamma function's asymptotic series in 1 / x**2.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10


def share(xp: Any, g: Any, wins: Any, ties: Any) -> Any:
    """What one operand of a maximum or a minimum gets."""
    return xp.where(wins, g, xp.where(ties, 0.5 * g, 0))


def power_in_base(xp: Any, g: Any, x: Any, y: Any) -> Any:
    x = xp.astype(x, g.dtype)
    if isinstance(y, int | float):  # stays a number, which selects the cheap powers
        return xp.where(False, g, 0) if y == 0 else chained(xp, g, y * x ** (y - 1))
    y = xp.astype(y, g.dtype)
    return xp.chain(g, xp.chain(y, x ** (y - 1)))


def power_in_exponent(xp: Any, x: Any, out: Any) -> Any:
    return xp.chain(xp.log(xp.where(x == 0, 1, x)), out)


def sign(xp: Any, g: Any, x: Any, out: Any) -> Any:
    """A real sign is a step. A complex one turns with its argument."""
    if x.dtype.kind != "c":
        return xp.where(False, g, 0)
    return xp.chain(g - xp.conj(g * out * out), xp.where(x == 0, 0, 0.5 / abs(x)))


def leg(xp: Any, side: Any, hypotenuse: Any) -> Any:
    """The slope of `hypot`, which is 0 at the origin like that of `abs`."""
    return side / xp.where(hypotenuse == 0, 1, hypotenuse)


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
