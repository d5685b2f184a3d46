"""Upsampling by whole factors. With no index arrays, its gradient is a sum that repeats bit for bit."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile._core import filling
from fusile._core.recipes import repeatable
from fusile._fusion import layout
from fusile._primitives import strided
from fusile.nn._activations import weighted
from fusile.nn._module import Module
from fusile.nn._operands import as_array, as_floating, check_sizes, converted, widened


class Upsample(Module):
    """Makes each extent `scale` times as long, by repeating elements or by interpolating linearly.

    `scale` is one whole number for all extents, or one for each. An element stands at the centre of its
    cell, as with PyTorch's `align_corners=False`.

    Input (batch, channels, *extents), output (batch, channels, *scale * extents). Parameters: none.
    """

    def __init__(self, scale: int | Sequence[int], mode: Literal["nearest", "linear"] = "nearest") -> None:
        if mode not in ("nearest", "linear"):
            raise ValueError(f'Upsample: mode is "nearest" or "linear", in any number of axes, not {mode!r}')
        for each in scale if isinstance(scale, Sequence) else [scale]:
            check_sizes(self, scale=each)
        self.scale = (
            tuple(map(operator.index, scale)) if isinstance(scale, Sequence) else operator.index(scale)
        )
        self.mode = mode

    def __call__(self, x: Any) -> Array:
        x = as_array(x)
        scales = self.scale if isinstance(self.scale, tuple) else (self.scale,) * max(x.ndim - 2, 1)
        if x.ndim != len(scales) + 2:
            raise ValueError(
                f"Upsample: expected an input of shape (batch, channels{', extent' * len(scales)}), "
                f"got {x.shape}"
            )
        if self.mode == "nearest":
            return _nearest(x, scales)
        return _linear(x, scales, strided.is_channels_last(x))


@repeatable
def _nearest(x: Array, scales: tuple[int, ...]) -> Array:
    extents = list(zip(x.shape[2:], scales, strict=True))
    cells = x.reshape(*x.shape[:2], *[each for n, _ in extents for each in (n, 1)])
    cells = fs.broadcast_to(cells, (*x.shape[:2], *[each for pair in extents for each in pair]))
    return cells.copy().reshape(*x.shape[:2], *[n * scale for n, scale in extents])


@repeatable
def _linear(x: Array, scales: tuple[int, ...], channels_last: bool) -> Array:
    """What is stored between the axes lies as `x` does."""
    x, order = as_floating(x), layout.channels_last(x.ndim)
    y = widened(x.transpose(order) if channels_last else x)
    for axis, scale in reversed(list(enumerate(scales, 1 if channels_last else 2))):
        y = _stretched(y, axis, scale)
    y = converted(y, x.dtype)
    return y.transpose(layout.inverse(order)).copy() if channels_last else y


def _stretched(x: Array, axis: int, scale: int) -> Array:
    """Each new element mixes the old one of its cell with the nearer neighbour. An edge is its own."""
    extent, trailing, engine = x.shape[axis], [1] * (x.ndim - axis - 1), x._value.engine
    cell = filling.iota(engine, (extent, 1, *trailing), dt.int32)
    place = filling.iota(engine, (scale, *trailing), dt.int32)
    offset = (2 * place + 1 - scale).astype(fs.finfo(x.dtype).dtype) * (0.5 / scale)
    own = fs.expand_dims(x, axis + 1)
    before = fs.where(cell == 0, own, fs.roll(own, 1, axis))
    after = fs.where(cell - extent == -1, own, fs.roll(own, -1, axis))  # comparing `extent` would pin it
    y = (1 - abs(offset)) * own + weighted(abs(offset), fs.where(offset < 0, before, after))
    return y.reshape(*x.shape[:axis], extent * scale, *x.shape[axis + 1 :])
