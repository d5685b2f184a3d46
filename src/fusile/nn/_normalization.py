"""Normalization layers. Statistics are taken in at least float32, whatever the weights' dtype."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile import Array
from fusile.nn._module import Module
from fusile.nn._operands import check_sizes, filled, layer_input, wide_dtype, widened


class LayerNorm(Module):
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""

    def __init__(self, size: int, *, eps: float = 1e-5, bias: bool = True, dtype: Any = np.float32) -> None:
        check_sizes(self, size=size)
        self.weight = filled(size, 1, dtype)
        self.bias = filled(size, 0, dtype) if bias else None
        self.eps = float(eps)

    def __call__(self, x: Any) -> Array:
        x = widened(layer_input(self, x, self.weight, (..., len(self.weight))))
        y = _to_unit_size(x - x.mean(-1, keepdims=True), self.eps) * self.weight
        return (y if self.bias is None else y + self.bias).astype(self.weight.dtype, copy=False)


class RMSNorm(Module):
    """x / sqrt(mean(x**2) + eps) * weight, along the last axis."""

    def __init__(self, size: int, *, eps: float = 1e-6, dtype: Any = np.float32) -> None:
        check_sizes(self, size=size)
        self.weight = filled(size, 1, dtype)
        self.eps = float(eps)

    def __call__(self, x: Any) -> Array:
        x = widened(layer_input(self, x, self.weight, (..., len(self.weight))))
        return (_to_unit_size(x, self.eps) * self.weight).astype(self.weight.dtype, copy=False)


def _to_unit_size(x: Array, eps: float) -> Array:
    return x * (1 / fs.sqrt((x * x).mean(-1, keepdims=True) + eps))  # one division for a row


class BatchNorm(Module):
    """Normalizes each channel of (batch, channels, ...) over all the other axes.

    In training it uses the batch's statistics, and moves the running ones towards them by `momentum`, in
    place. In inference mode, or frozen, it uses the running ones.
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
        x = widened(layer_input(self, x, self.weight, ("batch", len(self.weight), *positions)))
        learns = self.training and not self._frozen
        mean, variance = self._statistics(x) if learns else (self.running_mean, self.running_var)
        scale = self.weight / fs.sqrt(variance + self.eps)
        along_channels = (-1, *[1] * len(positions))
        mean, scale, bias = (v.reshape(along_channels) for v in (mean, scale, self.bias))
        return ((x - mean) * scale + bias).astype(self.weight.dtype, copy=False)

    def _statistics(self, x: Array) -> tuple[Array, Array]:
        axes = (0, *range(2, x.ndim))
        count = math.prod(x.shape[axis] for axis in axes)
        if count < 2:
            raise ValueError(
                f"BatchNorm: an input of shape {x.shape} has too few values in a channel for a variance. "
                "Use a larger batch, or nn.inference_mode(model)."
            )
        mean = x.mean(axes, keepdims=True)
        mean, variance = mean.ravel(), ((x - mean) ** 2).mean(axes)
        unbiased = variance * (count / (count - 1))
        self.running_mean += self.momentum * (fs.stop_gradient(mean) - self.running_mean)
        self.running_var += self.momentum * (fs.stop_gradient(unbiased) - self.running_var)
        return mean, variance
