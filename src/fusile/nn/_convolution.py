"""Convolution and pooling, over sliding windows. Channels come first: (batch, channels, *positions).

A window's size is given like a shape, and says how many axes it slides along: 3 is one, (3, 3) is two.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from fusile import Array
from fusile._core.recipes import repeatable
from fusile._fusion import layout
from fusile._integers import round_up
from fusile._primitives import convolution, routines, strided
from fusile._primitives.convolution import depthwise
from fusile._primitives.convolution.form import Form
from fusile._primitives.resize import resized
from fusile._primitives.windows import Sliding, overlap_add, padded, windows
from fusile._sizes import pinned
from fusile.nn._layers import Activation
from fusile.nn._module import Module
from fusile.nn._operands import (
    as_floating,
    check_activation,
    check_sizes,
    filled,
    layer_input,
    uniform,
)
from fusile.nn._pooling import average, greatest

_Extents: TypeAlias = int | Sequence[int]
_Shape: TypeAlias = tuple[int, ...]

#: A smaller convolution takes less time than a call to a library, and is not worth a plan.
FEWEST_MULTIPLICATIONS = 1 << 25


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
        size, bound = _checked_filters(self, n_in, n_out, size, groups)
        self.weight = uniform(rng, (n_out, n_in // groups, *size), bound, dtype)
        self.bias = filled(n_out, 0, dtype) if bias else None
        self.activation = activation
        self.stride = _per_axis(self, "stride", stride, len(size))
        self.padding = (
            "same" if padding == "same" else _per_axis(self, "padding", padding, len(size), least=0)
        )
        self.dilation = _per_axis(self, "dilation", dilation, len(size))
        self.groups = groups

    def __call__(self, x: Any) -> Array:
        settings = self.stride, self.padding, self.dilation, self.groups, _stays_channels_last(x, self.groups)
        y = _convolved(type(self).__name__, x, self.weight, self.bias, *settings)
        return y if self.activation is None else self.activation(y)


@repeatable
def _convolved(
    layer: str,
    x: Any,
    weight: Array,
    bias: Array | None,
    stride: _Shape,
    padding: _Shape | str,
    dilation: _Shape,
    groups: int,
    channels_last: bool,
) -> Array:
    (n_out, per_group), size = weight.shape[:2], pinned(weight.shape[2:])
    rank, depth = len(size), per_group * math.prod(size)
    x = _images(layer, x, weight, per_group * groups)
    sliding = _sliding(layer, x, size, stride, padding, dilation)
    form = Form("output", sliding, groups, sliding.spare(x.shape))
    if (y := _in_place(form, x, weight, channels_last)) is not None:
        return y if bias is None else _biased(y, bias)
    batch, positions = x.shape[0], sliding.positions(x.shape)
    patches = windows(x, sliding)

    # One product for each group: filters (outputs, depth) by columns (depth, batch * positions).
    columns = patches.transpose(1, *range(-rank, 0), 0, *range(2, 2 + rank))
    columns = columns.reshape(groups, depth, batch * math.prod(positions))
    y = weight.reshape(groups, n_out // groups, depth) @ columns
    return _biased(y.reshape(n_out, batch, *positions).swapaxes(0, 1), bias)


class ConvTranspose(Module):
    """The transpose of `Conv`: each input element adds its multiple of the filters to the output.

    `padding` is cut from both sides of the output, and `output_padding` is added at its end. Along each axis
    the extent is (positions - 1) * stride + dilation * (size - 1) + 1 - 2 * padding + output_padding.

    Input (batch, n_in, *positions), output (batch, n_out, *extents). Parameters: `weight`
    (n_in, n_out / groups, *size) and `bias` (n_out,).
    """

    def __init__(
        self,
        n_in: int,
        n_out: int,
        size: _Extents,
        activation: Activation = None,
        *,
        stride: _Extents = 1,
        padding: _Extents = 0,
        output_padding: _Extents = 0,
        dilation: _Extents = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: Any = np.float32,
        rng: Any = None,
    ) -> None:
        check_activation(self, activation)
        size, bound = _checked_filters(self, n_in, n_out, size, groups)
        self.weight = uniform(rng, (n_in, n_out // groups, *size), bound, dtype)
        self.bias = filled(n_out, 0, dtype) if bias else None
        self.activation = activation
        self.stride = _per_axis(self, "stride", stride, len(size))
        self.padding = _per_axis(self, "padding", padding, len(size), least=0)
        self.output_padding = _per_axis(self, "output_padding", output_padding, len(size), least=0)
        self.dilation = _per_axis(self, "dilation", dilation, len(size))
        self.groups = groups
        if any(map(operator.ge, self.output_padding, self.stride)):
            raise ValueError(
                f"{type(self).__name__}: output_padding {self.output_padding} must be less than "
                f"stride {self.stride}"
            )

    def __call__(self, x: Any) -> Array:
        settings = self.stride, self.padding, self.output_padding, self.dilation, self.groups
        y = _spread(type(self).__name__, x, self.weight, self.bias, *settings)
        return y if self.activation is None else self.activation(y)


@repeatable
def _spread(
    layer: str,
    x: Any,
    weight: Array,
    bias: Array | None,
    stride: _Shape,
    padding: _Shape,
    spare: _Shape,
    dilation: _Shape,
    groups: int,
) -> Array:
    (n_in, per_group), size = weight.shape[:2], pinned(weight.shape[2:])
    x, sliding = _images(layer, x, weight, n_in), Sliding(size, stride, dilation, padding, padding)
    (batch, _, *positions), rank = x.shape, len(size)
    if any(n < 1 for n in (*positions, *sliding.extents(x.shape[2:], spare))):
        raise ValueError(
            f"{layer}: an input of shape {x.shape} leaves no output with a window that spans "
            f"{sliding.spans}, stride {stride} and padding {padding}"
        )
    if (y := _in_place(Form("images", sliding, groups, spare), weight, x, False)) is not None:
        return y if bias is None else _biased(y, bias)
    filters = weight.reshape(groups, n_in // groups, per_group * math.prod(size))
    columns = filters.mT @ x.swapaxes(0, 1).reshape(groups, n_in // groups, batch * math.prod(positions))
    columns = columns.reshape(groups * per_group, *size, batch, *positions)
    patches = columns.transpose(1 + rank, 0, *range(-rank, 0), *range(1, 1 + rank))
    return _biased(overlap_add(patches, sliding, spare), bias)


def _in_place(form: Form, a: Array, b: Array, channels_last: bool) -> Array | None:
    """The unknown, unless the windows are better copied. The depthwise kernel takes either order of axes."""
    first, last = tuple(range(a.ndim)), layout.channels_last(a.ndim)
    if not (a.size and b.size):
        return None
    shapes = form.shapes(a.shape, b.shape)
    if a.dtype is b.dtype and depthwise.suits_a_gpu(form, a, shapes):
        return convolution.convolution(form, a, b, last if channels_last else first)
    if a.dtype is not b.dtype or not _suits_a_library(form, a, shapes):
        return None if _copies_windows(form, a, shapes) else convolution.convolution(form, a, b)
    if (extra := form.sliding.unequal_margins).is_padded:  # a library pads both sides alike
        a, form = padded(a, extra, 0), form._replace(sliding=form.sliding._replace(after=form.sliding.before))
    if a.dtype.itemsize > 2 or _is_depthwise(form, shapes):
        return convolution.convolution(form, a, b, first)  # only tensor cores want the channels last
    if form.unknown == "output" and form.groups == 1 and a.shape[1] > 2 and 8 * a.size < 1 << 31:
        # With the three channels of a photograph, cuDNN's gradients take twice as long.
        a, b = (resized(each, 1, round_up(each.shape[1], 8)) for each in (a, b))
    return convolution.convolution(form, a, b, last)


def _suits_a_library(form: Form, a: Array, shapes: Sequence[_Shape]) -> bool:
    """Whether the device has one, and it beats the other ways."""
    (size, stride, _, before, _), groups = form.sliding, form.groups
    if a.ndim > 5 or not convolution.is_offered(form, a):
        return False
    _, filters, (batch, count, *positions) = shapes
    n_a, n_b = count // groups, filters[1]  # the channels that a group joins
    fills_tiles = a.dtype.itemsize == 2 and (not (n_a % 8 or n_b % 8) or n_a == n_b == 4)
    return (
        (groups == 1 or fills_tiles or _is_depthwise(form, shapes))
        # Where windows do not overlap the product copies no more, but it would leave channels-last.
        and (any(map(operator.gt, size, stride)) or (groups == 1 and fills_tiles))
        and batch * math.prod((*positions, *filters)) >= FEWEST_MULTIPLICATIONS
        and not _is_mostly_filters(form, shapes)
        and all(map(operator.lt, before, form.sliding.spans))
        and convolution.fits_a_library(shapes)
    )


def _is_depthwise(form: Form, shapes: Sequence[_Shape]) -> bool:
    """As a library's kernels for it need."""
    images, _, output = shapes
    return 1 < form.groups == images[1] == output[1] and max(form.sliding.dilation) == 1


def _stays_channels_last(x: Any, groups: int) -> bool:
    return groups > 1 and type(x) is Array and strided.is_channels_last(x)


def _copies_windows(form: Form, a: Array, shapes: Sequence[_Shape]) -> bool:
    """They are copied for one product only where they are hardly larger than an operand."""
    if _in_windows(form, shapes) <= math.prod(form.sliding.padded(shapes[0])):
        return True
    return _is_mostly_filters(form, shapes) and routines.is_gpu_with_blas(a.dtype, a)


def _is_mostly_filters(form: Form, shapes: Sequence[_Shape]) -> bool:
    """As with a few small images of many channels. A BLAS reads such filters fastest."""
    return _in_windows(form, shapes) <= 2 * math.prod(shapes[1])


def _in_windows(form: Form, shapes: Sequence[_Shape]) -> int:
    images, _, output = shapes
    return math.prod((*images[:2], *output[2:], *form.sliding.size))


def _checked_filters(
    layer: Module, n_in: int, n_out: int, size: _Extents, groups: int
) -> tuple[_Shape, float]:
    """Their size along each axis, and the bound of their first weights."""
    check_sizes(layer, n_in=n_in, n_out=n_out, groups=groups)
    if n_in % groups or n_out % groups:
        raise ValueError(
            f"{type(layer).__name__}: groups={groups} must divide both n_in={n_in} and n_out={n_out}"
        )
    size = _per_axis(layer, "size", size)
    return size, math.sqrt(6 / ((n_in + n_out) // groups * math.prod(size)))


def _images(layer: str, x: Any, weight: Array, channels: int) -> Array:
    size = weight.shape[2:]
    return layer_input(
        layer, x, weight, ("batch", channels, *["extent"] * len(size)), partial(_square_hint, size)
    )


def _biased(y: Array, bias: Array | None) -> Array:
    """A new array in C order."""
    return y.copy() if bias is None else y + bias.reshape(*bias.shape, *[1] * (y.ndim - 2))


class _Pool(Module):
    def __init__(self, size: _Extents, *, stride: _Extents | None = None, padding: _Extents = 0) -> None:
        self.size = _per_axis(self, "size", size)
        self.stride = self.size if stride is None else _per_axis(self, "stride", stride, len(self.size))
        self.padding = _per_axis(self, "padding", padding, len(self.size), least=0)
        if any(pad >= n for pad, n in zip(self.padding, self.size, strict=True)):
            raise ValueError(
                f"{type(self).__name__}: padding {self.padding} must be less than size {self.size}"
            )

    def _pool(self, reduce: Callable[[Array, Sliding], Array], x: Any) -> Array:
        settings = self.size, self.stride, self.padding, type(x) is Array and strided.is_channels_last(x)
        return _pooled(type(self).__name__, reduce, x, *settings)


class MaxPool(_Pool):
    """The greatest element of each window. By default windows do not overlap. Padding never wins.

    Input (batch, channels, *extents), output (batch, channels, *positions), as in `Conv`. Parameters: none.
    """

    def __call__(self, x: Any) -> Array:
        return self._pool(greatest, x)


class AvgPool(_Pool):
    """The mean of each window. By default windows do not overlap. Padding counts as zeros.

    Input (batch, channels, *extents), output (batch, channels, *positions), as in `Conv`. Parameters: none.
    """

    def __call__(self, x: Any) -> Array:
        return self._pool(average, x)


@repeatable
def _pooled(
    layer: str,
    reduce: Callable[[Array, Sliding], Array],
    x: Any,
    size: _Shape,
    stride: _Shape,
    padding: _Shape,
    channels_last: bool,
) -> Array:
    x, rank = as_floating(x), len(size)
    if x.ndim != 2 + rank:
        raise ValueError(
            f"{layer}: expected an input of shape (batch, channels{', extent' * rank}) "
            f"for a window of size {size}, got {x.shape}{_square_hint(size, x.shape)}"
        )
    sliding = _sliding(layer, x, size, stride, padding, (1,) * rank)
    if not channels_last:
        return reduce(x, sliding)
    # The channels become one more axis, along which a window has length 1.
    sliding = Sliding(*[(*each, more) for each, more in zip(sliding, (1, 1, 1, 0, 0), strict=True)])
    order = layout.channels_last(x.ndim)
    return reduce(x.transpose(order)[:, None], sliding)[:, 0].transpose(layout.inverse(order)).copy()


def _sliding(
    layer: str, x: Array, size: _Shape, stride: _Shape, padding: _Shape | str, dilation: _Shape
) -> Sliding:
    if isinstance(padding, str):
        margins = [(n - 1) * gap for n, gap in zip(size, dilation, strict=True)]
        before, after = tuple([n // 2 for n in margins]), tuple([n - n // 2 for n in margins])
    else:
        before = after = padding
    sliding = Sliding(size, tuple(stride), tuple(dilation), tuple(before), tuple(after))
    if any(n < 0 for n in sliding.travel(x.shape)):
        raise ValueError(
            f"{layer}: a window that spans {sliding.spans} does not fit an input of shape {x.shape} "
            f"with padding {padding}"
        )
    return sliding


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
