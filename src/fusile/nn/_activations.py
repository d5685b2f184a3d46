"""Activation functions. Each computes half precision in float32 and rounds once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import fusile as fs
from fusile import Array
from fusile._compiler import ops
from fusile._core.recipes import repeatable
from fusile._numpy.ufunc import Ufunc
from fusile.nn._operands import as_floating, converted, widened

_P = ParamSpec("_P")

weighted = Ufunc(ops.chain, "`x1 * x2`, but 0 where `x1` is, even if `x2` is infinite.")
_product = Ufunc(ops.chain_both, "`x1 * x2`, but 0 where either is.")
lead = Ufunc(ops.lead, "`x1 - x2`, but 0 for equal infinities.")
_gated = Ufunc(ops.gated, "`x1` times its gate `x2`.")
_sigmoid = Ufunc(ops.sigmoid, "`1 / (1 + exp(-x))`.")
normal_cdf = Ufunc(ops.normal_cdf, "The chance that a standard normal number is below `x`.")


def _in_float32(f: Callable[Concatenate[Array, _P], Array]) -> Callable[Concatenate[Any, _P], Array]:
    @functools.wraps(f)
    def rounded_once(x: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> Array:
        x = as_floating(x)
        return converted(f(widened(x), *args, **kwargs), x.dtype)

    vars(rounded_once)["_scalar_function"] = f  # what a kernel inlines in its place
    return repeatable(rounded_once)


@repeatable
def relu(x: Any, /) -> Array:
    """max(x, 0), with slope 0 at 0."""
    return fs.where(x <= 0, 0, x)


@_in_float32
def leaky_relu(x: Array, /, slope: float = 0.01) -> Array:
    """x above zero, and slope * x below."""
    return fs.where(x > 0, x, weighted(slope, x))


@_in_float32
def elu(x: Array, /, alpha: float = 1.0) -> Array:
    """x above zero, and alpha * (exp(x) - 1) below."""
    return fs.where(x > 0, x, alpha * fs.expm1(x))


@_in_float32
def sigmoid(x: Array, /) -> Array:
    """1 / (1 + exp(-x))."""
    return _sigmoid(x)


@_in_float32
def softplus(x: Array, /) -> Array:
    """log(1 + exp(x)), without overflow."""
    return fs.logaddexp(x, 0)


@_in_float32
def silu(x: Array, /) -> Array:
    """x * sigmoid(x)."""
    return _gated(x, _sigmoid(x))


@_in_float32
def gelu(x: Array, /, approximate: bool = False) -> Array:
    """x times the normal distribution function at x, or with `approximate` the tanh form that GPT-2 uses."""
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2 u), which has no cancellation
        return _gated(x, _sigmoid(x * (math.sqrt(8 / math.pi) + 0.044715 * math.sqrt(8 / math.pi) * x * x)))
    return _gated(x, normal_cdf(x))


# Softmax. A logit of -inf gets no weight, and one of +inf gets all of it.


def unless_undefined(top: Array, total: Array, result: Array) -> Array:
    """NaN for a row whose greatest logits tie at an infinity, which says nothing about their shares."""
    return fs.where((abs(top) == math.inf) & (total > 1), math.nan, result)


@_in_float32
def log_softmax(x: Array, /, axis: int = -1) -> Array:
    """The logarithm of `softmax`, which keeps its digits where that rounds to 0 or to 1."""
    top = x.max(axis, keepdims=True)
    shifted = lead(x, top)
    others = _other_weights(shifted, axis)
    return shifted - unless_undefined(top, 1 + others, fs.log1p(others))


@repeatable
def logsumexp(x: Any, /, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Array:
    """log(sum(exp(x))) along `axis`, by default of all elements, without overflow."""
    x = as_floating(x)
    top = fs.stop_gradient(widened(x)).max(axis, keepdims=True, initial=None if x.size else -math.inf)
    y = converted(top + fs.log1p(_other_weights(lead(widened(x), top), axis)), x.dtype)
    return y if keepdims else y.squeeze(axis)[()]


def _other_weights(shifted: Array, axis: int | tuple[int, ...] | None) -> Array:
    """sum(exp(shifted)) - 1. The greatest logit's weight of 1 would swallow small ones, so it is left out."""
    is_top = shifted == 0
    ties = is_top.sum(axis, shifted.dtype, keepdims=True) - 1
    return (fs.exp(shifted) - is_top).sum(axis, keepdims=True) + ties


@repeatable
def softmax(x: Any, /, axis: int = -1, where: Any = None) -> Array:
    """exp(x), scaled to sum to 1 along `axis`. Places that the boolean `where` rules out get exactly 0."""
    x = as_floating(x)
    return softmax_as(x.dtype, x, axis, where)


def _weights(dtype: Any, x: Array, axis: int, where: Any) -> Array:
    x = widened(x) if where is None else fs.where(where, widened(x), -math.inf)
    top = fs.stop_gradient(x).max(axis, keepdims=True)
    weights = fs.exp(lead(x, top))
    total = weights.sum(axis, keepdims=True)
    weights = weights * unless_undefined(top, total, 1 / total)  # one division for a row
    if where is not None:
        weights = fs.where(where, weights, 0)  # a row with no place is NaN
    return converted(weights, dtype)


# The rule needs only the result, which attention keeps anyway, so the scores can be freed.
def _softmax_forward(dtype: Any, x: Array, axis: int, where: Any) -> tuple[Array, Array]:
    y = _weights(dtype, x, axis, where)
    return y, y


def _softmax_backward(dtype: Any, axis: int, y: Array, g: Array) -> tuple[Array, None]:
    y, g = widened(y), widened(g)
    # Shifting `g` changes nothing. With 0 at a weight near 1, nothing cancels there.
    g = g - fs.where(y > 0.75, g, 0).sum(axis, keepdims=True)
    return _product(y, g - _product(y, g).sum(axis, keepdims=True)), None


#: `softmax`, rounded to a dtype of the caller's choice.
softmax_as = fs.custom_vjp(_weights, nondiff_argnums=(0, 2))
softmax_as.defvjp(_softmax_forward, _softmax_backward)
