"""Functions that rearrange an array by changing its strides. They launch nothing, and writes go through."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from fusile._array import arguments, creation
from fusile._array.arguments import Axes, ShapeLike
from fusile._array.array import SCALARS, Array, Mode, window
from fusile._fusion.graph import as_view
from fusile._fusion.layout import Misfit, Shape, broadcast_strides, c_strides, compose, is_contiguous
from fusile._integers import ceil_div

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


def reshaped_view(x: Array, shape: Shape) -> Array | None:
    view, dense = as_view(x._value), c_strides(shape)
    if 0 in shape or is_contiguous(view.shape, view.strides):
        return window(x, shape, dense, view.offset)
    try:
        return window(x, shape, compose(shape, dense, 0, view.shape, view.strides)[0], view.offset)
    except Misfit:
        return None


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


def as_mutable(x: Array) -> Array:
    """`x` itself, unless it stands for a scalar: then a 0-d array that `+=` writes to."""
    if x._mode not in SCALARS:
        return x
    result = x.copy()
    result._mode = Mode.WRITABLE
    return result


def as_scalar(x: Array) -> Array:
    """`x` itself, unless it is 0-d: then a copy that stands for a scalar, as NumPy would give."""
    if not x.shape:
        x = x.copy()
        x._mode = Mode.SCALAR
    return x


def ravel(a: Any, order: str = "C") -> Array:
    """The elements along one axis: a view if they are contiguous."""
    x = creation.operand("ravel", a)
    return reshape(in_c_order(x.T if arguments.is_fortran("ravel", order) else x), x.size)


def in_c_order(x: Array) -> Array:
    """`x` if its elements lie in C order without gaps, else a copy."""
    return x if is_contiguous(x.shape, as_view(x._value).strides) else x.copy()


def _picked(x: Array, axes: Sequence[int]) -> Array:
    if x._mode in SCALARS:
        return x.copy()
    view = as_view(x._value)
    return window(
        x, tuple([view.shape[a] for a in axes]), tuple([view.strides[a] for a in axes]), view.offset
    )


def transpose(a: Any, axes: Axes = None) -> Array:
    """A view with the axes permuted, by default reversed."""
    x = creation.operand("transpose", a)
    order = range(x.ndim)[::-1] if axes is None else arguments.as_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose: {axes} is not a permutation of the {x.ndim} axes of shape {x.shape}")
    return _picked(x, order)


def permute_dims(x: Any, /, axes: Axes = None) -> Array:
    """A view with the axes permuted."""
    return transpose(x, axes)


def swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    """A view with two axes swapped."""
    x = creation.operand("swapaxes", a)
    order = list(range(x.ndim))
    i, j = arguments.as_axis("swapaxes", axis1, x.ndim), arguments.as_axis("swapaxes", axis2, x.ndim)
    order[i], order[j] = j, i
    return _picked(x, order)


def matrix_transpose(x: Any, /) -> Array:
    """A view with the last two axes swapped."""
    x = creation.operand("matrix_transpose", x)
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose: needs two axes or more, got shape {x.shape}")
    view = as_view(x._value)
    (*batch, m, n), (*steps, down, across) = view.shape, view.strides
    return window(x, (*batch, n, m), (*steps, across, down), view.offset)


def moveaxis(x: Any, /, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """A view with the `source` axes at the `destination` places, and the others in their order."""
    x = creation.operand("moveaxis", x)
    sources, places = (arguments.as_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(sources) != len(places):
        raise ValueError(f"moveaxis: source {source} and destination {destination} differ in length")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return _picked(x, order)


def squeeze(x: Any, /, axis: Axes = None) -> Array:
    """A view without the given axes of length 1, by default all of them."""
    x = creation.operand("squeeze", x)
    ones = [a for a, extent in enumerate(x.shape) if extent == 1]
    gone = ones if axis is None else arguments.as_axes("squeeze", axis, x.ndim)
    if not set(gone) <= set(ones):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have length 1")
    return _picked(x, [a for a in range(x.ndim) if a not in gone])


def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> Array:
    """A view with new axes of length 1 at the given places."""
    x = as_mutable(creation.operand("expand_dims", x))
    view = as_view(x._value)
    shape, strides = list(view.shape), list(view.strides)
    ndim = x.ndim + len(arguments.integers("expand_dims", axis))
    for place in sorted(arguments.as_axes("expand_dims", axis, ndim)):
        shape.insert(place, 1)
        strides.insert(place, 0)
    return window(x, tuple(shape), tuple(strides), view.offset)


def flip(x: Any, /, axis: Axes = None) -> Array:
    """A view with the given axes reversed, by default all."""
    x = creation.operand("flip", x)
    axes = arguments.as_axes("flip", axis, x.ndim)
    return x[(*[slice(None, None, -1 if a in axes else 1) for a in range(x.ndim)], ...)]


def broadcast_to(x: Any, /, shape: ShapeLike) -> Array:
    """A read-only view that repeats `x` to fill `shape`."""
    x, extents = creation.operand("broadcast_to", x), arguments.as_shape("broadcast_to", shape)
    if not arguments.broadcasts_to(x.shape, extents):
        raise ValueError(f"broadcast_to: cannot broadcast shape {x.shape} to {extents}")
    view = as_view(x._value)
    return window(
        x, extents, broadcast_strides(view.shape, view.strides, extents), view.offset, Mode.OVERLAPPING
    )


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape that arrays of these shapes broadcast to."""
    return arguments.broadcast(
        "broadcast_shapes", *[arguments.as_shape("broadcast_shapes", s) for s in shapes]
    )


def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    """The arrays, broadcast to one shape."""
    found = creation.operands("broadcast_arrays", *arrays)
    shape = arguments.broadcast("broadcast_arrays", *[x.shape for x in found])
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in found)


def cycled(x: Array, shape: Shape) -> Array:
    """The elements of `x`, of which there are some, over and over in C order until they fill `shape`."""
    size = math.prod(shape)
    return broadcast_to(ravel(x), (ceil_div(size, x.size), x.size)).flatten()[:size].reshape(shape)


def along(x: Array, axis: int, index: int | slice) -> Array:
    """`x` indexed along one axis, which is not negative."""
    return x[(*[slice(None)] * axis, index)]
