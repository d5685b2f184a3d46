"""Losses. They are computed and returned in at least float32, and never broadcast their two arguments."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import fusile as fs
from fusile import Array
from fusile._core import filling
from fusile._core.elementwise import abs_squared
from fusile._core.recipes import repeatable
from fusile.nn._activations import lead, log_softmax, softplus, unless_undefined, weighted
from fusile.nn._magnitudes import mean, mean_square
from fusile.nn._operands import as_array, as_floating, is_floating, widened

Reduction: TypeAlias = Literal["mean", "sum", "none"]


@repeatable
def cross_entropy(logits: Any, labels: Any, reduction: Reduction = "mean") -> Array:
    """-log softmax(logits)[label], for logits of shape (..., classes) and integer labels of shape (...).

    Floating labels of the logits' own shape are probabilities.
    """
    logits = as_floating(logits)
    labels = as_array(labels, logits)
    if is_floating(labels) and labels.shape == logits.shape:
        logits = widened(logits)
        losses = weighted(labels.astype(logits.dtype, copy=False), -log_softmax(logits)).sum(-1)
    elif labels.dtype.kind in "iu" and logits.ndim and labels.shape == logits.shape[:-1]:
        losses = _surprisal(logits, _checked(labels, int(logits.shape[-1])))
    else:
        raise ValueError(
            f"cross_entropy: logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]} "
            f"or probabilities of shape {logits.shape}, not {labels.dtype} of shape {labels.shape}"
        )
    return _reduced("cross_entropy", losses, reduction)


@repeatable
def binary_cross_entropy(logits: Any, targets: Any, reduction: Reduction = "mean") -> Array:
    """The cross-entropy of sigmoid(logits) against targets between 0 and 1."""
    x, y = _paired("binary_cross_entropy", logits, targets)
    # softplus(x) - x * y, as two terms that are never negative, so that nothing cancels.
    losses = softplus(fs.where(x < 0, x, -x)) + weighted(fs.where(x < 0, -y, 1 - y), x)
    return _reduced("binary_cross_entropy", losses, reduction)


@repeatable
def mse_loss(predictions: Any, targets: Any, reduction: Reduction = "mean") -> Array:
    """The squared error."""
    x, y = _paired("mse_loss", predictions, targets)
    if reduction == "mean":
        return mean_square(x - y)
    return _reduced("mse_loss", abs_squared(x - y), reduction)


@repeatable
def l1_loss(predictions: Any, targets: Any, reduction: Reduction = "mean") -> Array:
    """The absolute error."""
    x, y = _paired("l1_loss", predictions, targets)
    return _reduced("l1_loss", abs(x - y), reduction)


@repeatable
def huber_loss(predictions: Any, targets: Any, reduction: Reduction = "mean", *, delta: float = 1.0) -> Array:
    """Half the squared error up to `delta`, and linear beyond."""
    x, y = _paired("huber_loss", predictions, targets)
    error = abs(x - y)
    losses = fs.where(error < delta, 0.5 * abs_squared(x - y), delta * (error - 0.5 * delta))
    return _reduced("huber_loss", losses, reduction)


def _paired(name: str, predictions: Any, targets: Any) -> tuple[Array, Array]:
    x = widened(as_floating(predictions))
    y = as_array(targets, x)
    if x.shape != y.shape:
        raise ValueError(
            f"{name}: the predictions have shape {x.shape} but the targets {y.shape}. Reshape one."
        )
    return x, y.astype(x.dtype, copy=False)


def _reduced(name: str, losses: Array, reduction: Reduction) -> Array:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'{name}: reduction is "mean", "sum" or "none", not {reduction!r}')
    return mean(losses) if reduction == "mean" else losses.sum() if reduction == "sum" else losses


@fs.elementwise
def _checked(label: Any, classes: Any) -> Any:
    if label < 0 or label >= classes:
        raise IndexError(f"cross_entropy: labels go from 0 to {classes - 1}, but one is {label}")
    return label.astype(fs.int32)  # each logit is compared with it


# Over a vocabulary the logits are the largest array of a step. With this rule the gradient is one
# elementwise pass over them, and neither the probabilities nor a one-hot array is ever in memory.


def _surprisal_forward(logits: Array, labels: Array) -> tuple[Array, tuple[Array, ...]]:
    x = widened(logits)
    top = fs.stop_gradient(x).max(-1, keepdims=True)
    # The label's own weight is kept apart: near 1, it would swallow the others, which are the whole loss.
    is_label = _one_hot(logits, labels)
    others = fs.where(is_label, 0, fs.exp(lead(x, top))).sum(-1, keepdims=True)
    chosen = fs.where(is_label, x, 0).sum(-1, keepdims=True)
    own = lead(chosen, top)
    others = unless_undefined(top, others + fs.exp(own), others)
    losses = fs.log1p(others + fs.expm1(own)) - own
    return losses[..., 0], (logits, labels, top, others, others + fs.exp(own))


def _surprisal_backward(saved: tuple[Array, ...], g: Array) -> tuple[Array, None]:
    logits, labels, top, others, total = saved
    excess = fs.where(_one_hot(logits, labels), -others, fs.exp(lead(widened(logits), top)))
    return weighted(g[..., None], excess * (1 / total)), None


def _one_hot(logits: Array, labels: Array) -> Array:
    return labels[..., None] == filling.iota(logits._value.engine, logits.shape[-1:], fs.int32)


@fs.custom_vjp
def _surprisal(logits: Array, labels: Array) -> Array:
    return _surprisal_forward(logits, labels)[0]


_surprisal.defvjp(_surprisal_forward, _surprisal_backward)
