"""Normalization layers. Statistics are taken in at least float32, whatever the weights' dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import fusile as fs
from fusile import Array
from fusile._core.recipes import repeatable
from fusile.nn._activations import weighted
from fusile.nn._magnitudes import Scale, mean, scale_for_squares, times
from fusile.nn._module import Module
from fusile.nn._operands import check_sizes, converted, filled, layer_input, wide_dtype, widened

_SMALLEST = {kind: float(np.finfo(kind).smallest_normal) for kind in "fd"}


class LayerNorm(Module):
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis.

    Input (..., size), output of the same shape. Parameters: `weight` (size,) and `bias` (size,).
    """

    def __init__(self, size: int, *, eps: float = 1e-5, bias: bool = True, dtype: Any = np.float32) -> None:
        check_sizes(self, size=size)
        self.weight = filled(size, 1, dtype)
        self.bias = filled(size, 0, dtype) if bias else None
        self.eps = float(eps)

    def __call__(self, x: Any) -> Array:
        return _layer_norm(type(self).__name__, x, self.weight, self.bias, self.eps)


@repeatable
def _layer_norm(layer: str, x: Any, weight: Array, bias: Array | None, eps: float) -> Array:
    x = layer_input(layer, x, weight, (..., weight.shape[0]))
    scale, wide = scale_for_squares(x, (-1,), eps), widened(x)
    deviation = times(wide, scale) - times(mean(wide, (-1,), keepdims=True), scale)
    y = _to_unit_size(deviation, scale, eps) * weight
    return converted(y if bias is None else y + bias, weight.dtype)


class RMSNorm(Module):
    """x / sqrt(mean(x**2) + eps) * weight, along the last axis.

    Input (..., size), output of the same shape. Parameters: `weight` (size,).
    """

    def __init__(self, size: int, *, eps: float = 1e-6, dtype: Any = np.float32) -> None:
        check_sizes(self, size=size)
        self.weight = filled(size, 1, dtype)
        self.eps = float(eps)

    def __call__(self, x: Any) -> Array:
        return _rms_norm(type(self).__name__, x, self.weight, self.eps)


@repeatable
def _rms_norm(layer: str, x: Any, weight: Array, eps: float) -> Array:
    x = layer_input(layer, x, weight, (..., weight.shape[0]))
    scale = scale_for_squares(x, (-1,), eps)
    return converted(_to_unit_size(times(widened(x), scale), scale, eps) * weight, weight.dtype)


class GroupNorm(Module):
    """Normalizes each of `groups` sets of neighbouring channels, over all axes but the batch's.

    Input (batch, channels, ...), output of the same shape. Parameters: `weight` and `bias`, each (channels,).
    """

    def __init__(self, groups: int, channels: int, *, eps: float = 1e-5, dtype: Any = np.float32) -> None:
        check_sizes(self, groups=groups, channels=channels)
        if channels % groups:
            raise ValueError(f"GroupNorm: {channels} channels do not divide into {groups} groups")
        self.weight = filled(channels, 1, dtype)
        self.bias = filled(channels, 0, dtype)
        self.groups, self.eps = int(groups), float(eps)

    def __call__(self, x: Any) -> Array:
        return _group_norm(type(self).__name__, x, self.weight, self.bias, self.groups, self.eps)


@repeatable
def _group_norm(layer: str, x: Any, weight: Array, bias: Array, groups: int, eps: float) -> Array:
    x = _channels_input(layer, x, weight)
    return _standardized(x, tuple(range(2, x.ndim)), x.shape[1] // groups, weight, bias, eps)[0]


def _to_unit_size(x: Array, scale: Scale, eps: float) -> Array:
    """Of an `x` that has been multiplied by `scale`."""
    variance = (x * x).sum(-1, keepdims=True) / x.shape[-1]
    return x * (1 / _padded_root(variance, scale, eps))  # one division for a row


def _padded_root(variance: Array, scale: Scale, eps: float) -> Array:
    """sqrt(variance + eps), in scaled units. It is never 0, although `eps` may underflow there."""
    return fs.sqrt(variance + (eps * scale * scale + _SMALLEST[variance.dtype.char.lower()]))


class BatchNorm(Module):
    """Normalizes each channel over all the other axes.

    In training it uses the batch's statistics, and moves the running ones towards them by `momentum`, in
    place. In inference mode, or frozen, it uses the running ones.

    Input (batch, channels, ...), output of the same shape. Parameters: `weight` and `bias`, each (channels,),
    as are the buffers `running_mean` and `running_var`.
    """

    buffers = ("running_mean", "running_var")

    def __init__(
        self, channels: int, *, eps: float = 1e-5, momentum: float = 0.1, dtype: Any = np.float32
    ) -> None:
        check_sizes(self, channels=channels)
        if not 0 <= momentum <= 1:
            raise ValueError(f"BatchNorm: momentum must be between 0 and 1, not {momentum}")
        self.weight = filled(channels, 1, dtype)
        self.bias = filled(channels, 0, dtype)
        self.running_mean = filled(channels, 0, wide_dtype(self.weight.dtype))
        self.running_var = filled(channels, 1, wide_dtype(self.weight.dtype))
        self.eps, self.momentum = float(eps), float(momentum)

    def __call__(self, x: Any) -> Array:
        layer, running = type(self).__name__, (self.running_mean, self.running_var)
        if not self.training or self._frozen is True:
            return _by_running(layer, x, self.weight, self.bias, running, self.eps)
        y, centre, variance = _by_batch(layer, x, self.weight, self.bias, running, self.eps, self.momentum)
        self.running_mean[...], self.running_var[...] = centre, variance
        return y


@repeatable
def _by_running(
    layer: str, x: Any, weight: Array, bias: Array, running: tuple[Array, Array], eps: float
) -> Array:
    x, (centre, variance) = widened(_channels_input(layer, x, weight)), running
    gain = _along_channels(weight / fs.sqrt(variance + eps), x)
    return converted((x - _along_channels(centre, x)) * gain + _along_channels(bias, x), weight.dtype)


@repeatable
def _by_batch(
    layer: str, x: Any, weight: Array, bias: Array, running: tuple[Array, Array], eps: float, momentum: float
) -> tuple[Array, Array, Array]:
    """The result, and the running statistics, moved towards the batch's mean and its unbiased variance."""
    x = _channels_input(layer, x, weight)
    axes = (0, *range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if count < 2:
        raise ValueError(
            f"{layer}: an input of shape {x.shape} has too few values in a channel for a variance. "
            "Use a larger batch, or nn.inference_mode(model)."
        )
    y, centre, variance, scale = _standardized(x, axes, 1, weight, bias, eps)
    unbiased = fs.stop_gradient(variance) * count / (count - 1)
    kept_mean, kept_variance = (weighted(1 - momentum, each) for each in running)
    return (
        y,
        kept_mean + (momentum * centre).ravel(),
        kept_variance + (momentum * unbiased / scale / scale).ravel(),
    )


def _standardized(
    x: Array, axes: tuple[int, ...], neighbours: int, weight: Array, bias: Array, eps: float
) -> tuple[Array, Array, Array, Scale]:
    """Over `axes` and groups of neighbouring channels. Also the mean, and the variance at a scale.

    Each channel is summed by itself first, which suits any order in memory, and stores nothing large.
    """

    def shared(values: Array, reduce: Callable[..., Array] = mean) -> Array:
        if neighbours == 1:
            return values
        groups = values.reshape(values.shape[0], values.shape[1] // neighbours, neighbours)
        return fs.broadcast_to(reduce(groups, (2,), keepdims=True), groups.shape).copy().reshape(values.shape)

    count, scale = math.prod(x.shape[axis] for axis in axes), scale_for_squares(x, axes, eps)
    scale = shared(scale, fs.min) if isinstance(scale, Array) else scale
    # Measured from a constant, the gradient needs one pass for its sums and not two.
    centre = shared(mean(fs.stop_gradient(x), axes, keepdims=True))
    fs.eval(scale, origin := times(centre, scale))
    deviation = times(widened(x), scale) - origin
    drift, squares = (shared(each.sum(axes, keepdims=True) / count) for each in (deviation, deviation**2))
    variance, noise = squares - drift**2, (fs.stop_gradient(drift) / 1024) ** 2
    variance = fs.where(variance < noise, noise, variance)  # rounding may have made it negative
    gain = _along_channels(weight, x) / _padded_root(variance, scale, eps)
    offset = _along_channels(bias, x) - drift * gain
    # Or each element would repeat the divisions, and the backward pass the sums over a group.
    fs.eval(gain, offset, drift, squares)
    return converted(deviation * gain + offset, weight.dtype), centre, variance, scale


def _channels_input(layer: str, x: Any, weight: Array) -> Array:
    rank = x.ndim if isinstance(x, Array) else np.ndim(x)
    return layer_input(layer, x, weight, ("batch", weight.shape[0], *["extent"] * (rank - 2)))


def _along_channels(values: Array, x: Array) -> Array:
    return values.reshape(values.size, *[1] * (x.ndim - 2))
