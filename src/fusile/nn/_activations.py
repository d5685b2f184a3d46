"""Activation functions. Each computes half precision in float32 and rounds once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import fusile as fs
from fusile import Array
from fusile.nn._operands import as_floating, widened

_P = ParamSpec("_P")


def _in_float32(f: Callable[Concatenate[Array, _P], Array]) -> Callable[Concatenate[Any, _P], Array]:
    @functools.wraps(f)
    def rounded_once(x: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> Array:
        x = as_floating(x)
        return f(widened(x), *args, **kwargs).astype(x.dtype, copy=False)

    vars(rounded_once)["_scalar_function"] = f  # what a kernel inlines in its place
    return rounded_once


def relu(x: Any, /) -> Array:
    """max(x, 0), with slope 0 at 0."""
    return fs.where(x <= 0, 0, x)


@_in_float32
def leaky_relu(x: Array, /, slope: float = 0.01) -> Array:
    """x above zero, and slope * x below."""
    return fs.where(x > 0, x, slope * x)


@_in_float32
def elu(x: Array, /, alpha: float = 1.0) -> Array:
    """x above zero, and alpha * (exp(x) - 1) below."""
    return fs.where(x > 0, x, alpha * fs.expm1(x))


@_in_float32
def sigmoid(x: Array, /) -> Array:
    """1 / (1 + exp(-x))."""
    small = fs.exp(fs.where(x < 0, x, -x))  # an overflow would give a right value, but NaN in derivatives
    return fs.where(x < 0, small, 1) / (1 + small)


@_in_float32
def softplus(x: Array, /) -> Array:
    """log(1 + exp(x)), without overflow."""
    return fs.logaddexp(x, 0)


@_in_float32
def silu(x: Array, /) -> Array:
    """x * sigmoid(x)."""
    return x * sigmoid(x)


@_in_float32
def gelu(x: Array, /, approximate: bool = False) -> Array:
    """x times the normal distribution function at x, or with `approximate` the tanh form that GPT-2 uses."""
    if approximate:
        return 0.5 * x * (1 + fs.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + fs.erf(x * math.sqrt(0.5)))


@_in_float32
def log_softmax(x: Array, /, axis: int = -1) -> Array:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    shifted = x - fs.stop_gradient(x).max(axis, keepdims=True)
    return shifted - fs.log(fs.exp(shifted).sum(axis, keepdims=True))


def softmax(x: Any, /, axis: int = -1, where: Any = None) -> Array:
    """exp(x), scaled to sum to 1 along `axis`. Places that the boolean `where` rules out get exactly 0."""
    return _softmax(as_floating(x), where, axis)


@_in_float32
def _weights(x: Array, /, where: Any, axis: int) -> Array:
    if where is not None:
        x = fs.where(where, x, -fs.inf)
    weights = fs.exp(x - fs.stop_gradient(x).max(axis, keepdims=True))
    weights = weights / weights.sum(axis, keepdims=True)
    return weights if where is None else fs.where(where, weights, 0)  # a row with no place is 0 / 0


# The rule needs only the result, which attention keeps anyway, so the scores can be freed.
def _softmax_forward(x: Array, where: Any, axis: int) -> tuple[Array, Array]:
    y = _weights(x, where, axis)
    return y, y


def _softmax_backward(axis: int, y: Array, g: Array) -> tuple[Array, None]:
    y, g = widened(y), widened(g)
    return y * (g - (g * y).sum(axis, keepdims=True)), None


_softmax = fs.custom_vjp(_weights, nondiff_argnums=(2,))
_softmax.defvjp(_softmax_forward, _softmax_backward)
