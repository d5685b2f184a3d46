"""The gamma and beta functions, their logarithms and their derivatives."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.builder import Builder
from fusile._compiler.ops import slopes
from fusile._compiler.ops.floats import horner
from fusile._compiler.scalar import Scalar
from fusile._core.array import Array
from fusile._numpy import creation, elementwise
from fusile.scipy.special import _fits
from fusile.scipy.special._declaring import cases, fitted, float_type, function, op, series

__all__ = ["beta", "betaln", "digamma", "factorial", "gamma", "gammaln", "gammasgn", "loggamma"]
__all__ += ["multigammaln", "polygamma", "psi", "rgamma"]


def _even_bernoulli_numbers(count: int) -> dict[int, float]:
    numbers = [Fraction(1)]
    for m in range(1, 2 * count + 1):
        numbers.append(-sum(math.comb(m + 1, k) * numbers[k] for k in range(m)) / Fraction(m + 1))
    return {m: float(numbers[m]) for m in range(2, 2 * count + 1, 2)}


_BERNOULLI = _even_bernoulli_numbers(12)

#: From here on, asymptotic series reach the precision of float64.
LARGE = 10

#: log(gamma(x)) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / x^2) / x.
_STIRLING = tuple(number / (m * (m - 1)) for m, number in _BERNOULLI.items())[:8]


def _is_pole(b: Builder, x: Scalar) -> Scalar:
    return (x <= 0) & (x == b.floor(x))


def _parity(xp: Any, n: Any) -> Any:
    """(-1)**n, for a whole number."""
    return 1 - 2 * (n - 2 * xp.floor(0.5 * n))


@function(lambda xp, x, out: out * xp.special_psi(x), cost=100)
def gamma(b: Builder, x: Scalar) -> Scalar:
    """The gamma function, which is `(x - 1)!` at positive integers."""
    signed = b.copysign(b.gamma(x), b.special_gammasgn(x))  # some devices lose the sign in an underflow
    return cases(b, (x == 0, 1 / x), (_is_pole(b, x), math.nan), otherwise=signed)


@function(lambda xp, x: xp.special_psi(x), cost=100)
def gammaln(b: Builder, x: Scalar) -> Scalar:
    """`log(abs(gamma(x)))`."""
    return cases(b, (b.isinf(x), x), (_is_pole(b, x), math.inf), otherwise=b.lgamma(x))


@function(lambda xp, x: xp.special_psi(x), cost=100)
def loggamma(b: Builder, x: Scalar) -> Scalar:
    """`log(gamma(x))`, which is NaN for negative numbers."""
    return b.select(x < 0, math.nan, b.special_gammaln(x))


@function(None, cost=10)
def gammasgn(b: Builder, x: Scalar) -> Scalar:
    """The sign of `gamma(x)`."""
    return cases(b, (x >= 0, b.copysign(1, x)), (_is_pole(b, x), math.nan), otherwise=_parity(b, b.floor(x)))


def _rgamma_slope(xp: Any, x: Any, out: Any) -> Any:
    """On the left it is that of gamma(1 - x) sin(pi x) / pi, which has no poles to cancel."""
    whole = xp.rint(x)
    cosine = _parity(xp, whole) * xp.cos(math.pi * (x - whole))
    left = xp.special_gamma(1 - x) * cosine - out * xp.special_psi(1 - x)
    return xp.where(x < 0.5, left, -xp.chain(out, xp.special_psi(x)))


@function(_rgamma_slope, cost=100)
def rgamma(b: Builder, x: Scalar) -> Scalar:
    """`1 / gamma(x)`, which is 0 at the poles."""
    return cases(b, (abs(x) < 1e-20, x), (_is_pole(b, x), 0), otherwise=1 / b.special_gamma(x))


@function(lambda xp, x: xp.special_trigamma(x), cost=150)
def psi(b: Builder, x: Scalar) -> Scalar:
    """The digamma function, which is the derivative of `gammaln`."""
    head, rest = _fits.DIGAMMA_ROOT[x.dtype]
    near_root = (x - head - rest) * fitted(_fits.DIGAMMA, x)
    return cases(
        b,
        (x == 0, -1 / x),
        (_is_pole(b, x), math.nan),
        ((x >= 1) & (x <= 2), near_root),
        otherwise=slopes.digamma(b, x),
    )


digamma = psi


@op(lambda xp, x: xp.special_polygamma(2, x), cost=150)
def _trigamma(b: Builder, x: Scalar) -> Scalar:
    """By reflection and recurrence, as the digamma function."""
    z = b.select(x < 0, 1 - x, x)
    r = 1 / (z + LARGE)
    right = r + r * r * (0.5 + r * horner(r * r, [*_BERNOULLI.values()][:8]))
    for k in reversed(range(LARGE)):
        right += 1 / ((z + k) * (z + k))
    return b.select(x < 0, (math.pi / b.sin(math.pi * (x - b.rint(x)))) ** 2 - right, right)


def _hurwitz(b: Builder, s: Scalar, q: Scalar) -> Scalar:
    """The sum of (q + k)**-s over all k >= 0, for q > 0: a few terms, then Euler and Maclaurin's formula."""
    total = b.variable(0, q.dtype)
    with b.range(0, LARGE) as k:
        total.set(total + (q + k.astype(q.dtype)) ** -s)
    w = q + LARGE
    term = w ** (1 - s)
    tail = term * (1 / (s - 1) + 0.5 / w)
    for m, number in _BERNOULLI.items():
        term = term * ((s + (m - 2)) / (w * m)) * ((s + (m - 3) if m > 2 else 1) / (w * (m - 1)))
        tail += number * term
    return total + tail


@op(None, lambda xp, x, y: xp.special_polygamma(x + 1, y), cost=1000)
def _polygamma(b: Builder, n: Scalar, x: Scalar) -> Scalar:
    s, sign, fraction = n + 1, -_parity(b, n), x - b.floor(x)
    total = b.variable(_hurwitz(b, s, b.select(x < 0, fraction, x)))
    with b.when(x < 0):  # the terms left of zero are the difference of two such sums
        total.set(total + sign * (_hurwitz(b, s, b.ceil(x) - x) - _hurwitz(b, s, 1 - x)))
    higher = sign * b.gamma(s) * b.select(_is_pole(b, x), math.inf, total.get())
    return cases(b, (n == 0, b.special_psi(x)), (n < 0, math.nan), otherwise=higher)


def polygamma(n: Any, x: Any) -> Array:
    """The derivative of `digamma` of order `n`, which is an integer or an array of them."""
    orders, x = creation.operands("polygamma", n, x)
    if dt.kind(orders.dtype) not in "biu":
        raise TypeError(f"polygamma: the order must be an integer, not {orders.dtype}")
    return elementwise.apply(_polygamma, orders.astype(float_type("polygamma", [x.dtype])), x)


#: What a kernel's call of the function applies.
polygamma._op = _polygamma  # type: ignore[attr-defined]


@function(lambda x: -series(1 / (x * x), [(2 * k + 1) * c for k, c in enumerate(_STIRLING)]) / (x * x))
def stirling_rest(b: Builder, x: Scalar) -> Scalar:
    """What Stirling's formula leaves of `gammaln(x)`, for large `x`."""
    return horner(1 / (x * x), _STIRLING) / x


def _beta_arguments(b: Builder, x: Scalar, y: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The lesser, the greater and a sign. Where two poles cancel, it is those of an equal finite value."""
    p, q = b.minimum(x, y), b.maximum(x, y)
    cancel = _is_pole(b, p) & (q == b.floor(q)) & (q > 0) & (p + q <= 0)
    p, sign = b.select(cancel, 1 - p - q, p), b.select(cancel, _parity(b, q), 1)
    return b.minimum(p, q), b.maximum(p, q), sign


def _log_beta(b: Builder, p: Scalar, q: Scalar) -> Scalar:
    """For p <= q. The large terms of Stirling's series cancel on paper, so that they do not in rounding."""
    total, first, rest = p + q, b.lgamma(p), b.special_stirling_rest
    shared = (q - 0.5) * b.log1p(-p / total) + (rest(q) - rest(total))
    both_large = (p - 0.5) * b.log(p / total) + 0.5 * b.log(math.tau / total) + rest(p)
    return cases(
        b,
        (b.isnan(total), math.nan),
        (_is_pole(b, p) | _is_pole(b, q), math.inf),
        (q == math.inf, -p * math.inf),
        (p >= LARGE, shared + both_large),
        ((q >= LARGE) & (total >= LARGE), shared + first + p * (1 - b.log(total))),
        otherwise=first + (b.lgamma(q) - b.lgamma(total)),
    )


def _log_beta_slope(xp: Any, x: Any, y: Any) -> Any:
    """digamma(x) - digamma(x + y), by the asymptotic series where the two are too close to subtract."""
    total = x + y
    far = -xp.log1p(y / x) - (y / x / total) * (0.5 + (1 / x + 1 / total) / 12)
    rest = (x**-4 - total**-4) / 120 - (x**-6 - total**-6) / 252
    return xp.where((x > 100) & (total > 100), far + rest, xp.special_psi(x) - xp.special_psi(total))


@function(_log_beta_slope, lambda xp, x, y: _log_beta_slope(xp, y, x), cost=400)
def betaln(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """`log(abs(beta(x1, x2)))`."""
    return _log_beta(b, *_beta_arguments(b, x, y)[:2])


@function(
    lambda xp, x, y, out: out * _log_beta_slope(xp, x, y),
    lambda xp, x, y, out: out * _log_beta_slope(xp, y, x),
    cost=700,
)
def beta(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """`gamma(x1) * gamma(x2) / gamma(x1 + x2)`, with no overflow on the way."""
    p, q, sign = _beta_arguments(b, x, y)
    signs = b.special_gammasgn(p) * b.special_gammasgn(q) * b.special_gammasgn(p + q)
    return sign * cases(
        b,
        (b.isnan(p), math.nan),
        (_is_pole(b, p) | _is_pole(b, q), math.inf),
        (_is_pole(b, p + q), 0),
        (abs(p) + abs(q) < 30, b.gamma(q) / b.gamma(p + q) * b.gamma(p)),
        otherwise=signs * b.exp(_log_beta(b, p, q)),
    )


def multigammaln(a: Any, d: int) -> Array:
    """The logarithm of the gamma function of dimension `d`. It is NaN unless `a > (d - 1) / 2`."""
    if d != int(d) or d < 1:
        raise ValueError(f"multigammaln: the dimension must be a positive integer, not {d}")
    x, d = creation.operand("multigammaln", a), int(d)
    x = x.astype(float_type("multigammaln", [x.dtype]), copy=False)
    terms = [loggamma(x - j / 2) for j in range(d)]
    total = sum(terms[1:], terms[0]) + d * (d - 1) / 4 * math.log(math.pi)
    return elementwise.apply(ops.where, x > (d - 1) / 2, total, math.nan)[()]


def factorial(n: Any, exact: bool = False, extend: str = "zero") -> Array:
    """`gamma(n + 1)` in float64, and 0 for negative numbers."""
    if exact or extend != "zero":
        raise NotImplementedError('factorial: only exact=False and extend="zero" are supported')
    x = creation.operand("factorial", n)
    x = x.astype(float_type("factorial", [x.dtype, dt.float64]), copy=False)
    value = gamma(x + 1)
    return elementwise.apply(ops.where, x < 0, 0, value)[()]
