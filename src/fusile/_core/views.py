"""Views: windows on an array's node, made by changing strides. The arguments have been checked."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from fusile._algorithms.addressing import out_of_bounds
from fusile._core import mirrors, taping
from fusile._core.array import SCALARS, Array, Mode, owner_of, window
from fusile._core.elementwise import converted
from fusile._fusion import writes
from fusile._fusion.graph import View, as_view
from fusile._fusion.layout import Misfit, Shape, broadcast_strides, c_strides, compose, is_contiguous
from fusile._runtime import recorder


def reshaped_view(x: Array, shape: Shape) -> Array | None:
    view, dense = as_view(x._value), c_strides(shape)
    if 0 in shape or is_contiguous(view.shape, view.strides):
        return window(x, shape, dense, view.offset)
    try:
        return window(x, shape, compose(shape, dense, 0, view.shape, view.strides)[0], view.offset)
    except Misfit:
        return None


def prepare_shape(x: Array, shape: Any) -> View:
    """Called for `x.shape = shape`. A node's shape means nothing to its views, so they stay as they are."""
    if x._mode in SCALARS or id(x) in mirrors.live:
        raise AttributeError("shape: this array is a copy that keeps its shape. Use x = x.reshape(shape).")
    if taping.is_tracked(x) or recorder.is_inside_jit():
        raise AttributeError("shape: fs.grad and fs.jit cannot follow this change. Use x = x.reshape(shape).")
    reshaped = x.reshape(shape)
    if owner_of(reshaped) is not owner_of(x):
        raise AttributeError(f"shape: strides {x.strides} allow no shape {shape}. Use x = x.reshape(shape).")
    view = as_view(reshaped._value)
    if x._base is None:
        writes.writable(view.base)
    return view


def as_mutable(x: Array) -> Array:
    """`x` itself, unless it stands for a scalar: then a 0-d array that `+=` writes to."""
    if x._mode not in SCALARS:
        return x
    result = converted(x, x.dtype)
    result._mode = Mode.WRITABLE
    return result


def as_scalar(x: Array) -> Array:
    """`x` itself, unless it is 0-d: then a copy that stands for a scalar, as NumPy would give."""
    if not x.shape:
        x = converted(x, x.dtype)
        x._mode = Mode.SCALAR
    return x


def in_c_order(x: Array) -> Array:
    """`x` if its elements lie in C order without gaps, else a copy."""
    return x if is_contiguous(x.shape, as_view(x._value).strides) else converted(x, x.dtype)


def permuted(x: Array, axes: Sequence[int]) -> Array:
    if x._mode in SCALARS:
        return converted(x, x.dtype)
    view = as_view(x._value)
    return window(
        x, tuple([view.shape[a] for a in axes]), tuple([view.strides[a] for a in axes]), view.offset
    )


def moved(x: Array, sources: Sequence[int], places: Sequence[int]) -> Array:
    """The `sources` axes at those places, and the others in their order. No axis is negative."""
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return permuted(x, order)


def flipped(x: Array, axes: Sequence[int]) -> Array:
    x = as_mutable(x)
    view = as_view(x._value)
    strides, offset = list(view.strides), view.offset
    for axis in axes:
        if view.shape[axis] > 1:
            offset += (view.shape[axis] - 1) * strides[axis]
            strides[axis] = -strides[axis]
    return window(x, view.shape, tuple(strides), offset)


def expanded(x: Array, places: Sequence[int]) -> Array:
    """With new axes of length 1 at those places of the result."""
    view = as_view(x._value)
    shape, strides = list(view.shape), list(view.strides)
    for place in sorted(places):
        shape.insert(place, 1)
        strides.insert(place, 0)
    return window(x, tuple(shape), tuple(strides), view.offset)


def repeated(x: Array, shape: Shape) -> Array:
    """Broadcast to the shape, and so read-only."""
    view = as_view(x._value)
    return window(x, shape, broadcast_strides(view.shape, view.strides, shape), view.offset, Mode.OVERLAPPING)


def checked_position(index: Any, axis: int, extent: int) -> int:
    try:
        position = operator.index(index)
    except TypeError:
        raise IndexError(
            f"{index!r} is not an index: use integers, slices, `...`, None, or arrays of integers or booleans"
        ) from None
    if not -extent <= position < extent:
        raise IndexError(out_of_bounds(position, axis, extent))
    return position % extent
