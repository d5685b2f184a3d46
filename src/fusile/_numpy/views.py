"""Functions that rearrange an array by changing its strides. They launch nothing, and writes go through."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fusile._core import arguments
from fusile._core.arguments import Axes, ShapeLike
from fusile._core.array import Array, window
from fusile._core.recipes import repeatable
from fusile._core.shortcuts import shortcut
from fusile._core.views import (
    as_mutable,
    expanded,
    flipped,
    in_c_order,
    moved,
    permuted,
    repeated,
    reshaped_view,
)
from fusile._fusion.graph import as_view
from fusile._fusion.layout import Shape, c_strides
from fusile._integers import ceil_div
from fusile._numpy import creation

__all__ = [
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "expand_dims",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "ravel",
    "reshape",
    "squeeze",
    "swapaxes",
    "transpose",
]


@shortcut("reshape", False)
def reshape(x: Any, /, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Array:
    """The same elements in another shape: a view where strides allow. One extent may be -1."""
    x = as_mutable(creation.operand("reshape", x))
    extents = _resolved(arguments.integers("reshape", shape), x.shape)
    if arguments.is_fortran("reshape", order):
        return reshape(x.T, extents[::-1], copy=copy).T
    found = None if copy else reshaped_view(x, extents)
    if found is not None:
        return found
    if copy is False:
        raise ValueError(
            f"reshape: shape {x.shape} with strides {x.strides} cannot become {extents} without a copy"
        )
    return window(x.copy(), extents, c_strides(extents), 0)


@lru_cache(maxsize=1024)
def _resolved(shape: Shape, old: Shape) -> Shape:
    size = math.prod(old)
    if shape.count(-1) > 1 or min(shape, default=0) < -1:
        raise ValueError(f"reshape: in {shape}, at most one extent may be -1, and no other negative")
    known = abs(math.prod(shape))
    if -1 in shape and known and size % known == 0:
        return tuple([size // known if extent == -1 else extent for extent in shape])
    if -1 in shape or known != size:
        raise ValueError(f"reshape: the {size} elements of shape {old} do not fit shape {shape}")
    arguments.check_size("reshape", shape)
    return shape


@repeatable
def ravel(a: Any, order: str = "C") -> Array:
    """The elements along one axis: a view if they are contiguous."""
    x = creation.operand("ravel", a)
    return reshape(in_c_order(x.T if arguments.is_fortran("ravel", order) else x), x.size)


@repeatable
def transpose(a: Any, axes: Axes = None) -> Array:
    """A view with the axes permuted, by default reversed."""
    x = creation.operand("transpose", a)
    order = range(x.ndim)[::-1] if axes is None else arguments.as_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose: {axes} is not a permutation of the {x.ndim} axes of shape {x.shape}")
    return permuted(x, order)


def permute_dims(x: Any, /, axes: Axes = None) -> Array:
    """A view with the axes permuted."""
    return transpose(x, axes)


@repeatable
def swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    """A view with two axes swapped."""
    x = creation.operand("swapaxes", a)
    order = list(range(x.ndim))
    i, j = arguments.as_axis("swapaxes", axis1, x.ndim), arguments.as_axis("swapaxes", axis2, x.ndim)
    order[i], order[j] = j, i
    return permuted(x, order)


@repeatable
def matrix_transpose(x: Any, /) -> Array:
    """A view with the last two axes swapped."""
    x = creation.operand("matrix_transpose", x)
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose: needs two axes or more, got shape {x.shape}")
    view = as_view(x._value)
    return window(x, *_transposed(view.shape, view.strides), view.offset)


@lru_cache(maxsize=1024)
def _transposed(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    (*batch, m, n), (*steps, down, across) = shape, strides
    return (*batch, n, m), (*steps, across, down)


@repeatable
def moveaxis(x: Any, /, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """A view with the `source` axes at the `destination` places, and the others in their order."""
    x = creation.operand("moveaxis", x)
    sources, places = (arguments.as_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(sources) != len(places):
        raise ValueError(f"moveaxis: source {source} and destination {destination} differ in length")
    return moved(x, sources, places)


@repeatable
def squeeze(x: Any, /, axis: Axes = None) -> Array:
    """A view without the given axes of length 1, by default all of them."""
    x = creation.operand("squeeze", x)
    ones = [a for a, extent in enumerate(x.shape) if extent == 1]
    gone = ones if axis is None else arguments.as_axes("squeeze", axis, x.ndim)
    if not set(gone) <= set(ones):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have length 1")
    return permuted(x, [a for a in range(x.ndim) if a not in gone])


@repeatable
def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> Array:
    """A view with new axes of length 1 at the given places."""
    x = as_mutable(creation.operand("expand_dims", x))
    ndim = x.ndim + len(arguments.integers("expand_dims", axis))
    return expanded(x, arguments.as_axes("expand_dims", axis, ndim))


@repeatable
def flip(x: Any, /, axis: Axes = None) -> Array:
    """A view with the given axes reversed, by default all."""
    x = creation.operand("flip", x)
    return flipped(x, arguments.as_axes("flip", axis, x.ndim))


def broadcast_to(x: Any, /, shape: ShapeLike) -> Array:
    """A read-only view that repeats `x` to fill `shape`."""
    x, extents = creation.operand("broadcast_to", x), arguments.as_shape("broadcast_to", shape)
    if not arguments.broadcasts_to(x.shape, extents):
        raise ValueError(f"broadcast_to: cannot broadcast shape {x.shape} to {extents}")
    return repeated(x, extents)


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape that arrays of these shapes broadcast to."""
    return arguments.broadcast(
        "broadcast_shapes", *[arguments.as_shape("broadcast_shapes", s) for s in shapes]
    )


def broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    """The arrays, broadcast to one shape. Text and other objects stay on the host, in NumPy arrays."""
    engine = creation.engine_among(arrays)
    found = [creation.operand_or_objects("broadcast_arrays", x, engine) for x in arrays]
    shape = arguments.broadcast("broadcast_arrays", *[x.shape for x in found])
    return tuple(
        x if x.shape == shape else broadcast_to(x, shape) if type(x) is Array else np.broadcast_to(x, shape)
        for x in found
    )


def cycled(x: Array, shape: Shape) -> Array:
    """The elements of `x`, of which there are some, over and over in C order until they fill `shape`."""
    size = math.prod(shape)
    return broadcast_to(ravel(x), (ceil_div(size, x.size), x.size)).flatten()[:size].reshape(shape)


def along(x: Array, axis: int, index: int | slice) -> Array:
    """`x` indexed along one axis, which is not negative."""
    return x[(*[slice(None)] * axis, index)]


def with_axis(name: str, a: Any, axis: int | None) -> tuple[Array, int]:
    """The operand and its checked axis. With no axis, it is flattened."""
    x = creation.operand(name, a)
    return (x.ravel(), 0) if axis is None else (x, arguments.as_axis(name, axis, x.ndim))


def with_rank(x: Array, ndim: int) -> Array:
    """`x` with leading axes of length 1, if it has fewer than `ndim`."""
    return x if x.ndim >= ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)
