"""Losses. They are computed and returned in at least float32, and never broadcast their two arguments."""

from __future__ import annotations

import operator
from typing import Any, Literal, TypeAlias

import numpy as np

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile._core import filling
from fusile._core.elementwise import abs_squared
from fusile._core.recipes import repeatable
from fusile.nn._activations import lead, log_softmax, softplus, unless_undefined, weighted
from fusile.nn._magnitudes import mean, mean_square
from fusile.nn._operands import as_array, as_floating, is_floating, wide_dtype, widened

Reduction: TypeAlias = Literal["mean", "sum", "none"]


@repeatable
def cross_entropy(
    logits: Any,
    labels: Any,
    reduction: Reduction = "mean",
    *,
    weight: Any = None,
    ignore_index: int | None = None,
) -> Array:
    """-log softmax(logits)[label], for logits of shape (..., classes) and integer labels of shape (...).

    Floating labels of the logits' own shape are probabilities. `weight` (classes,) multiplies each class's
    losses, and integer labels that equal `ignore_index` have none. With integer labels, the mean divides
    by the sum of their weights, so it is NaN if all are ignored.
    """
    logits = as_floating(logits)
    labels = as_array(labels, logits)
    weight = None if weight is None else _class_weights(weight, logits)
    if is_floating(labels) and labels.shape == logits.shape:
        if ignore_index is not None:
            raise ValueError("cross_entropy: ignore_index needs integer labels, not probabilities")
        logits = widened(logits)
        shares = labels.astype(logits.dtype, copy=False)
        losses = weighted(shares if weight is None else shares * weight, -log_softmax(logits)).sum(-1)
    elif labels.dtype.kind in "iu" and logits.ndim and labels.shape == logits.shape[:-1]:
        if weight is not None or ignore_index is not None:
            return _weighted_surprisal(logits, labels, reduction, weight, ignore_index)
        losses = _surprisal(logits, _checked(labels, int(logits.shape[-1])))
    else:
        raise ValueError(
            f"cross_entropy: logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]} "
            f"or probabilities of shape {logits.shape}, not {labels.dtype} of shape {labels.shape}"
        )
    return _reduced("cross_entropy", losses, reduction)


def _class_weights(weight: Any, logits: Array) -> Array:
    weight = fs.asarray(weight, wide_dtype(logits.dtype), device=logits.device)
    if weight.shape != logits.shape[-1:]:
        raise ValueError(
            f"cross_entropy: logits of shape {logits.shape} need a weight of shape {logits.shape[-1:]}, "
            f"not {weight.shape}"
        )
    return weight


def _weighted_surprisal(
    logits: Array, labels: Array, reduction: Reduction, weight: Array | None, ignore_index: int | None
) -> Array:
    is_kept = (
        fs.ones_like(labels, dt.bool_) if ignore_index is None else labels != operator.index(ignore_index)
    )
    labels = _checked(fs.where(is_kept, labels, 0), int(logits.shape[-1]))
    losses = _surprisal(logits, labels)
    shares = is_kept.astype(losses.dtype) if weight is None else fs.where(is_kept, weight[labels], 0)
    losses = fs.where(is_kept, weighted(shares, losses), 0)
    if reduction == "mean":
        return mean(losses) / mean(shares)
    return _reduced("cross_entropy", losses, reduction)


@repeatable
def one_hot(labels: Any, classes: int, dtype: Any = np.float32) -> Array:
    """For integer labels of shape (...), an array (..., classes) with 1 at each label and 0 elsewhere."""
    labels = as_array(labels)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"one_hot: expected integers, got {labels.dtype} of shape {labels.shape}")
    if operator.index(classes) < 1:
        raise ValueError(f"one_hot: classes must be at least 1, not {classes}")
    return _is_label(_checked_class(labels, int(classes)), int(classes)).astype(dtype)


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
    return label.astype(dt.int32)  # each logit is compared with it


@fs.elementwise
def _checked_class(label: Any, classes: Any) -> Any:
    if label < 0 or label >= classes:
        raise IndexError(f"one_hot: labels go from 0 to {classes - 1}, but one is {label}")
    return label.astype(dt.int32)


# Over a vocabulary the logits are the largest array of a step. With this rule the gradient is one
# elementwise pass over them, and neither the probabilities nor a one-hot array is ever in memory.


def _surprisal_forward(logits: Array, labels: Array) -> tuple[Array, tuple[Array, ...]]:
    x = widened(logits)
    top = fs.stop_gradient(x).max(-1, keepdims=True)
    # The label's own weight is kept apart: near 1, it would swallow the others, which are the whole loss.
    is_label = _is_label(labels, logits.shape[-1])
    others = fs.where(is_label, 0, fs.exp(lead(x, top))).sum(-1, keepdims=True)
    chosen = fs.where(is_label, x, 0).sum(-1, keepdims=True)
    own = lead(chosen, top)
    others = unless_undefined(top, others + fs.exp(own), others)
    losses = fs.log1p(others + fs.expm1(own)) - own
    return losses[..., 0], (logits, labels, top, others, others + fs.exp(own))


def _surprisal_backward(saved: tuple[Array, ...], g: Array) -> tuple[Array, None]:
    logits, labels, top, others, total = saved
    excess = fs.where(_is_label(labels, logits.shape[-1]), -others, fs.exp(lead(widened(logits), top)))
    return weighted(g[..., None], excess * (1 / total)), None


def _is_label(labels: Array, classes: int) -> Array:
    return labels[..., None] == filling.iota(labels._value.engine, (classes,), dt.int32)


@fs.custom_vjp
def _surprisal(logits: Array, labels: Array) -> Array:
    return _surprisal_forward(logits, labels)[0]


_surprisal.defvjp(_surprisal_forward, _surprisal_backward)
