"""Logarithms and exponentials in the combinations of statistics, which keep their limits and their digits."""

from __future__ import annotations

import math
from typing import Any

import fusile as fs
from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._numpy import creation, elementwise
from fusile.scipy.special._declaring import cases, float_type, function, series

__all__ = ["entr", "expit", "expm1", "exprel", "kl_div", "log1p", "log_expit", "log_softmax", "logit"]
__all__ += ["logsumexp", "rel_entr", "softmax", "softplus", "xlog1py", "xlogy"]


@function(lambda x: 1 / (1 + x), cost=25)
def log1p(b: Builder, x: Scalar) -> Scalar:
    """`log(1 + x)`, accurate near 0."""
    return b.log1p(x)


@function(lambda xp, x: xp.exp(x), cost=25)
def expm1(b: Builder, x: Scalar) -> Scalar:
    """`exp(x) - 1`, accurate near 0."""
    return b.expm1(x)


@function(lambda xp, x: xp.sigmoid_slope(x), cost=20)
def expit(b: Builder, x: Scalar) -> Scalar:
    """`1 / (1 + exp(-x))`."""
    return b.sigmoid(x)


@function(lambda xp, x: xp.sigmoid(-x))
def log_expit(b: Builder, x: Scalar) -> Scalar:
    """`log(expit(x))`, accurate in both tails."""
    return -b.logaddexp(-x, 0)


@function(lambda xp, x: xp.sigmoid(x))
def softplus(b: Builder, x: Scalar) -> Scalar:
    """`log(1 + exp(x))`, with no overflow on the way."""
    return b.logaddexp(x, 0)


@function(lambda x: 1 / (x * (1 - x)))
def logit(b: Builder, x: Scalar) -> Scalar:
    """`log(x / (1 - x))`, the inverse of `expit`."""
    return b.select(x < 0.25, b.log(x / (1 - x)), b.log1p((2 * x - 1) / (1 - x)))


def _exprel_slope(xp: Any, x: Any, out: Any) -> Any:
    near = series(x, [(k + 1) / math.factorial(k + 2) for k in range(15)])
    return xp.where(abs(x) < 0.5, near, (xp.exp(x) - out) / x)


@function(_exprel_slope)
def exprel(b: Builder, x: Scalar) -> Scalar:
    """`(exp(x) - 1) / x`, and 1 at 0."""
    half = b.exp(0.5 * x)  # the whole of it overflows before the result does
    return cases(b, (x == 0, 1), (x == math.inf, x), (x > 80, half / x * half), otherwise=b.expm1(x) / x)


@function(lambda xp, y: xp.log(y), lambda xp, x, y: xp.chain(x, 1 / y), cost=25)
def xlogy(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """`x1 * log(x2)`, and 0 where `x1` is."""
    return b.select((x == 0) & (y == y), 0, x * b.log(y))


@function(lambda xp, y: xp.log1p(y), lambda xp, x, y: xp.chain(x, 1 / (1 + y)), cost=25)
def xlog1py(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """`x1 * log1p(x2)`, and 0 where `x1` is."""
    return b.select((x == 0) & (y == y), 0, x * b.log1p(y))


@function(lambda xp, x: -1 - xp.log(x), cost=25)
def entr(b: Builder, x: Scalar) -> Scalar:
    """`-x * log(x)`, which is 0 at 0 and -inf below."""
    return cases(b, (x == 0, 0), (x < 0, -math.inf), otherwise=-x * b.log(x))


def _log_ratio(xp: Any, x: Any, y: Any) -> Any:
    """log(x / y), where the quotient may be near 1 or out of range."""
    ratio = x / y
    far = xp.where((ratio > 1e-30) & (ratio < 1e30), xp.log(ratio), xp.log(x) - xp.log(y))
    return xp.where((ratio > 0.5) & (ratio < 2), xp.log1p((x - y) / y), far)


def _divergence(b: Builder, x: Scalar, y: Scalar, inside: Scalar, at_zero: Any) -> Scalar:
    edge = b.select((x == 0) & (y >= 0), at_zero, b.constant(math.inf, x.dtype))
    return cases(b, (b.isnan(x) | b.isnan(y), math.nan), ((x > 0) & (y > 0), inside), otherwise=edge)


@function(lambda xp, x, y: _log_ratio(xp, x, y) + 1, lambda xp, x, y: -xp.chain(x, 1 / y), cost=100)
def rel_entr(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """`x1 * log(x1 / x2)`, which is 0 where `x1` is, and inf for other numbers that are not positive."""
    return _divergence(b, x, y, x * _log_ratio(b, x, y), 0)


@function(_log_ratio, lambda xp, x, y: 1 - xp.chain(x, 1 / y), cost=100)
def kl_div(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """`rel_entr(x1, x2) - x1 + x2`."""
    return _divergence(b, x, y, x * _log_ratio(b, x, y) + (y - x), y)


def _real(name: str, x: Any) -> Array:
    x = creation.operand(name, x)
    float_type(name, [x.dtype])
    return x.astype(dt.inexact(x.dtype), copy=False)


def softmax(x: Any, axis: Axes = None) -> Array:
    """`exp(x)`, scaled to sum to 1 along `axis`, by default over all elements."""
    return fs.nn.softmax(_real("softmax", x), axis)  # type: ignore[arg-type]


def log_softmax(x: Any, axis: Axes = None) -> Array:
    """The logarithm of `softmax`, which keeps its digits where that rounds to 0 or to 1."""
    return fs.nn.log_softmax(_real("log_softmax", x), axis)  # type: ignore[arg-type]


def logsumexp(
    a: Any,
    axis: int | tuple[int, ...] | None = None,
    b: Any = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """`log(sum(b * exp(a)))`, without overflow. With `return_sign`, that of the sum's size, and its sign."""
    x = fs.atleast_1d(_real("logsumexp", a))
    if b is None:
        result = fs.nn.logsumexp(x, axis, keepdims)
        return (result, _sign_of_exp(result)) if return_sign else result
    x, weights = fs.broadcast_arrays(x, _real("logsumexp", fs.ones_like(x) * b))
    dtype = weights.dtype
    x, weights = (each.astype(dt.widened(dtype), copy=False) for each in (x, weights))
    top = fs.stop_gradient(fs.where(weights == 0, -math.inf, x)).max(axis, keepdims=True, initial=-math.inf)
    terms = elementwise.apply(ops.chain, weights, fs.exp(elementwise.apply(ops.lead, x, top)))
    total = terms.sum(axis, keepdims=keepdims)
    result = (top.reshape(total.shape) + fs.log(abs(total) if return_sign else total)).astype(dtype)
    return (result, (fs.sign(total) * _sign_of_exp(result)).astype(dtype)) if return_sign else result


def _sign_of_exp(x: Array) -> Array:
    return fs.sign(elementwise.apply(ops.lead, x, -math.inf))
