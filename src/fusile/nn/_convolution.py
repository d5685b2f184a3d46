"""Convolution and pooling, over sliding windows. Channels come first: (batch, channels, *positions).

A window's size is given like a shape, and says how many axes it slides along: 3 is one, (3, 3) is two.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

import fusile as fs
from fusile import Array
from fusile.lib.stride_tricks import sliding_window_view
from fusile.nn._layers import Activation
from fusile.nn._magnitudes import mean
from fusile.nn._module import Module
from fusile.nn._operands import as_floating, check_activation, check_sizes, filled, layer_input, uniform

_Extents: TypeAlias = int | Sequence[int]
_Shape: TypeAlias = tuple[int, ...]


class Conv(Module):
    """Cross-correlates its input with n_out filters, and adds a bias for each.

    `padding` adds zeros on both sides, and "same" as many as keep the extents at stride 1. Along each axis
    there are (extent + 2 * padding - dilation * (size - 1) - 1) // stride + 1 positions.

    Input (batch, n_in, *extents), output (batch, n_out, *positions). Parameters: `weight`
    (n_out, n_in / groups, *size) and `bias` (n_out,).
    """

    def __init__(
        self,
        n_in: int,
        n_out: int,
        size: _Extents,
        activation: Activation = None,
        *,
        stride: _Extents = 1,
        padding: _Extents | Literal["same"] = 0,
        dilation: _Extents = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: Any = np.float32,
        rng: Any = None,
    ) -> None:
        check_activation(self, activation)
        check_sizes(self, n_in=n_in, n_out=n_out, groups=groups)
        if n_in % groups or n_out % groups:
            raise ValueError(f"Conv: groups={groups} must divide both n_in={n_in} and n_out={n_out}")
        size = _per_axis(self, "size", size)
        fan = (n_in + n_out) // groups * math.prod(size)
        self.weight = uniform(rng, (n_out, n_in // groups, *size), math.sqrt(6 / fan), dtype)
        self.bias = filled(n_out, 0, dtype) if bias else None
        self.activation = activation
        self.stride = _per_axis(self, "stride", stride, len(size))
        self.padding = (
            "same" if padding == "same" else _per_axis(self, "padding", padding, len(size), least=0)
        )
        self.dilation = _per_axis(self, "dilation", dilation, len(size))
        self.groups = groups

    def __call__(self, x: Any) -> Array:
        n_out, per_group, *size = self.weight.shape
        rank, depth = len(size), per_group * math.prod(size)
        expected = ("batch", per_group * self.groups, *["extent"] * rank)
        x = layer_input(type(self).__name__, x, self.weight, expected, partial(_square_hint, tuple(size)))
        windows = _windows(self, x, size, self.stride, self.padding, self.dilation, 0)
        batch, _, *positions = windows.shape[:-rank]

        # One product for each group: filters (outputs, depth) by columns (depth, batch * positions).
        columns = windows.transpose(1, *range(-rank, 0), 0, *range(2, 2 + rank))
        columns = columns.reshape(self.groups, depth, batch * math.prod(positions))
        y = self.weight.reshape(self.groups, -1, depth) @ columns
        y = y.reshape(n_out, batch, *positions).swapaxes(0, 1)
        y = y.copy() if self.bias is None else y + self.bias.reshape(-1, *[1] * rank)
        return y if self.activation is None else self.activation(y)


class _Pool(Module):
    def __init__(self, size: _Extents, *, stride: _Extents | None = None, padding: _Extents = 0) -> None:
        self.size = _per_axis(self, "size", size)
        self.stride = self.size if stride is None else _per_axis(self, "stride", stride, len(self.size))
        self.padding = _per_axis(self, "padding", padding, len(self.size), least=0)
        if any(pad >= n for pad, n in zip(self.padding, self.size, strict=True)):
            raise ValueError(
                f"{type(self).__name__}: padding {self.padding} must be less than size {self.size}"
            )

    def _windows(self, x: Any, fill: float) -> tuple[Array, _Shape]:
        """The windows, and the axes within one."""
        x, rank = as_floating(x), len(self.size)
        if x.ndim != 2 + rank:
            raise ValueError(
                f"{type(self).__name__}: expected an input of shape (batch, channels{', extent' * rank}) "
                f"for a window of size {self.size}, got {x.shape}{_square_hint(self.size, x.shape)}"
            )
        windows = _windows(self, x, self.size, self.stride, self.padding, (1,) * rank, fill)
        return windows, tuple(range(-rank, 0))


class MaxPool(_Pool):
    """The greatest element of each window. By default windows do not overlap. Padding never wins.

    Input (batch, channels, *extents), output (batch, channels, *positions), as in `Conv`. Parameters: none.
    """

    def __call__(self, x: Any) -> Array:
        windows, within = self._windows(x, -math.inf)
        return windows.max(within)


class AvgPool(_Pool):
    """The mean of each window. By default windows do not overlap. Padding counts as zeros.

    Input (batch, channels, *extents), output (batch, channels, *positions), as in `Conv`. Parameters: none.
    """

    def __call__(self, x: Any) -> Array:
        windows, within = self._windows(x, 0)
        return mean(windows, within).astype(windows.dtype, copy=False)


def _windows(
    layer: Module,
    x: Array,
    size: Sequence[int],
    stride: _Shape,
    padding: _Shape | str,
    dilation: _Shape,
    fill: float,
) -> Array:
    """A view of shape (batch, channels, *positions, *size)."""
    spans = tuple((n - 1) * step + 1 for n, step in zip(size, dilation, strict=True))
    if isinstance(padding, str):
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(n, n) for n in padding]
    if any(n + sum(margin) < span for n, margin, span in zip(x.shape[2:], margins, spans, strict=True)):
        raise ValueError(
            f"{type(layer).__name__}: a window that spans {spans} does not fit an input of shape {x.shape} "
            f"with padding {padding}"
        )
    if any(map(any, margins)):
        x = fs.pad(x, [(0, 0), (0, 0), *margins], constant_values=fill)
    every = sliding_window_view(x, spans, axis=tuple(range(2, x.ndim)))
    return every[..., *(slice(None, None, step) for step in (*stride, *dilation))]


def _square_hint(size: _Shape, shape: _Shape) -> str:
    """Elsewhere, one number for a size means a square."""
    if len(size) > 1 or len(shape) <= 3:
        return ""
    return f". A window of size {size[0]} slides along one axis. Did you mean size={size * (len(shape) - 2)}?"


def _per_axis(layer: Module, name: str, value: Any, rank: int | None = None, least: int = 1) -> _Shape:
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * (rank or 1)
    whole = all(isinstance(n, int | np.integer) and n >= least for n in values)
    if not values or not whole or len(values) != (rank or len(values)):
        raise ValueError(
            f"{type(layer).__name__}: {name} must be an integer of at least {least}, "
            f"or one for each axis of the window, not {value!r}"
        )
    return tuple(map(operator.index, values))
