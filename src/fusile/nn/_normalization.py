"""Normalization layers. Statistics are taken in at least float32, whatever the weights' dtype."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile import Array
from fusile._core.recipes import repeatable
from fusile.nn._activations import weighted
from fusile.nn._magnitudes import mean, scale_for_squares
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
    x = widened(layer_input(layer, x, weight, (..., weight.shape[0])))
    scale = scale_for_squares(x, (-1,), eps)
    deviation = x * scale - mean(x, (-1,), keepdims=True) * scale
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
    x = widened(layer_input(layer, x, weight, (..., weight.shape[0])))
    scale = scale_for_squares(x, (-1,), eps)
    return converted(_to_unit_size(x * scale, scale, eps) * weight, weight.dtype)


def _to_unit_size(x: Array, scale: Array, eps: float) -> Array:
    """Of an `x` that has been multiplied by `scale`."""
    variance = (x * x).sum(-1, keepdims=True) / x.shape[-1]
    return x * (1 / _padded_root(variance, scale, eps))  # one division for a row


def _padded_root(variance: Array, scale: Array, eps: float) -> Array:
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
        positions = ["extent"] * (np.ndim(x) - 2)
        x = widened(layer_input(type(self).__name__, x, self.weight, ("batch", len(self.weight), *positions)))
        along_channels = (-1, *[1] * len(positions))
        if self.training and not self._frozen:
            deviation, spread = self._statistics(x)
        else:
            deviation = x - self.running_mean.reshape(along_channels)
            spread = fs.sqrt(self.running_var + self.eps)
        gain, bias = (self.weight / spread).reshape(along_channels), self.bias.reshape(along_channels)
        return converted(deviation * gain + bias, self.weight.dtype)

    def _statistics(self, x: Array) -> tuple[Array, Array]:
        """x - mean, and sqrt(variance + eps) for each channel, both times one factor."""
        axes = (0, *range(2, x.ndim))
        count = math.prod(x.shape[axis] for axis in axes)
        if count < 2:
            raise ValueError(
                f"BatchNorm: an input of shape {x.shape} has too few values in a channel for a variance. "
                "Use a larger batch, or nn.inference_mode(model)."
            )
        scale, centre = scale_for_squares(x, axes, self.eps), mean(x, axes, keepdims=True)
        deviation = x * scale - centre * scale
        scale, variance = scale.ravel(), (deviation**2).mean(axes)
        unbiased = fs.stop_gradient(variance) * (count / (count - 1))
        new, old = self.momentum, 1 - self.momentum
        self.running_mean[...] = new * fs.stop_gradient(centre).ravel() + weighted(old, self.running_mean)
        self.running_var[...] = new * unbiased / scale / scale + weighted(old, self.running_var)
        return deviation, _padded_root(variance, scale, self.eps)
