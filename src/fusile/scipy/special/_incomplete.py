"""The regularized incomplete gamma and beta functions.

Their derivatives in the parameters have no closed form. So they are written in the kernel language, whose
dual numbers pass through the series and the continued fractions. Each finds the lesser tail, and the greater
by subtraction.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import fusile as fs
from fusile._core.array import Array
from fusile._core.elementwise import type_of
from fusile._numpy import elementwise
from fusile.scipy.special._declaring import float_type
from fusile.scipy.special._gamma import betaln, gammaln, psi, rgamma, stirling_rest
from fusile.scipy.special._logarithms import xlogy

__all__ = ["betainc", "betaincc", "gammainc", "gammaincc"]


def _epsilon(x: Any) -> float:
    """Below the rounding error, since the derivatives converge a little later than the values."""
    return 1e-8 if x.dtype.itemsize == 4 else 1e-17


def _curvature(u: Any) -> Any:
    """(u - log1p(u)) / u^2 for |u| <= 1/2, from log1p(u) = 2 atanh(u / (2 + u))."""
    r = 1 / (2 + u)
    s, total = u * r, 0 * u
    for k in range(35, 1, -2):
        total = total * (s * s) + 1 / u.dtype.type(k)
    return r - 2 * s * r * r * total


def _deviance(a: Any, x: Any, excess: Any) -> Any:
    """x - a - a log(x / a), where `excess` is x - a with all its digits."""
    u = excess / a
    return excess * u * _curvature(u) if abs(u) < 0.5 else excess - a * math.log(x / a)


def _poisson(a: Any, x: Any) -> Any:
    """x^a exp(-x) / gamma(a + 1)."""
    if a < 10:
        return (x**a * math.exp(-x) if x < 50 else math.exp(a * math.log(x) - x)) * rgamma(a + 1)
    return math.exp(-_deviance(a, x, x - a) - stirling_rest(a)) / math.sqrt(math.tau * a)


def _gamma_tails_for_huge(a: Any, x: Any) -> tuple[Any, Any]:
    """Two terms of Temme's uniform expansion, each as a Taylor series. Beyond the clip a tail underflows."""
    u = min(max((x - a) / a, -0.25), 0.25)
    eta = u * math.sqrt(2 * _curvature(u))
    c0 = -1 / 3 + eta * (1 / 12 + eta * (-2 / 135 + eta * (1 / 864 + eta * (1 / 2835 - eta * 139 / 777600))))
    c1 = -1 / 540 + eta * (-1 / 288 + eta / 378)
    z = eta * math.sqrt(a / 2)
    rest = math.exp(-z * z) / math.sqrt(math.tau * a) * (c0 + c1 / a)
    return math.erfc(-z) / 2 - rest, math.erfc(z) / 2 + rest


def _gamma_tails_for_small(a: Any, x: Any) -> tuple[Any, Any]:
    """By the alternating series, whose first term is taken from 1 on paper."""
    term, total = -x, -x / (a + 1)
    for n in range(2, 26):
        term *= -x / n
        total += term / (a + n)
    rounded = 1 + a
    log_first = a * math.log(x) - gammaln(rounded) - (a - (rounded - 1)) * psi(rounded)
    first = math.exp(log_first)
    return first + first * a * total, -math.expm1(log_first) - first * a * total


def _gamma_tails(a: Any, x: Any) -> tuple[Any, Any]:
    dtype = xlogy(a, x).dtype
    a, x = dtype.type(a), dtype.type(x)
    if not (a >= 0 and x >= 0) or (a == x and (a == 0 or a == math.inf)):
        return math.nan, math.nan
    if a == 0 or x == math.inf:
        return 1.0, 0.0
    if a == math.inf:
        return 0.0, 1.0
    if x == 0:
        return x**a, 1 - x**a  # with the right slope
    if a > 1e5:
        return _gamma_tails_for_huge(a, x)
    if a < 1 and x < 1.5:
        return _gamma_tails_for_small(a, x)
    if x < a + 1 and a >= 1:
        term = total = dtype.type(1)
        for n in range(1, 10000):
            term *= x / (a + n)
            total += term
            if term < _epsilon(x) * total:
                break
        lower = _poisson(a, x) * total
        return lower, 1 - lower
    # Legendre's continued fraction, by Steed's method. For a whole `a` it ends early and its derivative does
    # not, so `size` follows the terms as they would be without that zero.
    ratio = term = total = size = 1 / (x - a + 1)
    for n in range(1, 10000):
        previous, ratio = ratio, 1 / (x - a + (2 * n + 1) + n * (a - n) * ratio)
        term *= n * (n - a) * previous * ratio
        size *= n * max(abs(n - a), 1) * previous * ratio
        total += term
        if size <= _epsilon(x) * total:
            break
    upper = a * _poisson(a, x) * total
    return 1 - upper, upper


def _beta_fraction(a: Any, b: Any, x: Any, lead: Any) -> Any:
    """The lower tail over x^a (1 - x)^b / beta(a, b), by DiDonato and Morris's continued fraction."""
    ratio = term = total = size = (a + 1) / (lead + 1) / a
    for m in range(1, 100000):
        share = x / (a + (2 * m - 1))
        numerator = (a + (m - 1)) * share * ((a + b + (m - 1)) * share) * m
        denominator = m + m * (b - m) * share + (a + m) / (a + (2 * m + 1)) * (lead + 1 + m * (2 - x))
        previous, ratio = ratio, 1 / (denominator + numerator * (b - m) * ratio)
        term *= numerator * (m - b) * previous * ratio
        size *= abs(numerator * max(abs(m - b), 1) * previous * ratio)
        total += term
        if not size > _epsilon(x) * total:
            return total
    return math.nan


def _beta_tails(a: Any, b: Any, x: Any) -> tuple[Any, Any]:
    dtype = xlogy(a + b, x).dtype
    a, b, x = dtype.type(a), dtype.type(b), dtype.type(x)
    if not (a >= 0 and b >= 0 and 0 <= x <= 1) or (a == b and (a == 0 or a == math.inf)):
        return math.nan, math.nan
    if a == 0 or b == math.inf:
        return dtype.type(x > 0), dtype.type(x == 0)
    if b == 0 or a == math.inf:
        return dtype.type(x == 1), dtype.type(x < 1)
    y = 1 - x
    if x == 0:
        return b * x**a, 1 - b * x**a  # with the right slope
    if y == 0:
        return 1 - a * y**b, a * y**b
    lead = a * y - b * x
    if min(a, b) < 10:
        weight = math.exp(a * math.log(x) + b * math.log1p(-x) - betaln(a, b))
    else:
        rests = stirling_rest(a + b) - stirling_rest(a) - stirling_rest(b)
        deviance = _deviance(a, (a + b) * x, -lead) + _deviance(b, (a + b) * y, lead)
        weight = math.exp(rests - deviance) * math.sqrt(a / (a + b) * b / math.tau)
    # The fraction is quick below the mean, and for a small shape some way past it.
    is_lower = lead + (y / 2 if a < 1 else 0) >= (x / 2 if b < 1 else 0)
    if not is_lower:
        a, b, x, lead = b, a, y, -lead
    tail = min(weight * _beta_fraction(a, b, x, lead), 1)
    return (tail, 1 - tail) if is_lower else (1 - tail, tail)


def _in_kernels(scalar: Callable[..., Any]) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Gives a function of arrays the function of numbers that kernels inline in its place."""

    def attach(function: Any) -> Callable[..., Array]:
        function._scalar_function = scalar
        return function

    return attach


def _mapped(function: Any, *operands: Any) -> Array:
    name = function.__name__
    operands = elementwise.prepare(name, operands)[2]
    float_type(name, [*map(type_of, operands)])
    return fs.elementwise(function._scalar_function)(*operands)


@_in_kernels(lambda a, x: _gamma_tails(a, x)[0])
def gammainc(a: Any, x: Any, /) -> Array:
    """The chance that a gamma variate of shape `a` is below `x`."""
    return _mapped(gammainc, a, x)


@_in_kernels(lambda a, x: _gamma_tails(a, x)[1])
def gammaincc(a: Any, x: Any, /) -> Array:
    """`1 - gammainc(a, x)`, accurate for large `x`."""
    return _mapped(gammaincc, a, x)


@_in_kernels(lambda a, b, x: _beta_tails(a, b, x)[0])
def betainc(a: Any, b: Any, x: Any, /) -> Array:
    """The chance that a beta variate of shapes `a` and `b` is below `x`."""
    return _mapped(betainc, a, b, x)


@_in_kernels(lambda a, b, x: _beta_tails(a, b, x)[1])
def betaincc(a: Any, b: Any, x: Any, /) -> Array:
    """`1 - betainc(a, b, x)`, accurate where that is small."""
    return _mapped(betaincc, a, b, x)
