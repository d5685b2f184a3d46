"""Converting between flat positions and coordinates. Checking that they are in range waits for the device."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from numpy import index_exp, ndindex, s_

from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.arguments import ShapeLike
from fusile._core.array import Array
from fusile._fusion.layout import Shape, c_strides
from fusile._numpy import creation
from fusile._numpy.pointwise import clip

__all__ = ["index_exp", "ndenumerate", "ndindex", "ravel_multi_index", "s_", "unravel_index"]


def ndenumerate(arr: Any) -> Iterator[tuple[Shape, Array]]:
    """Each index in C order, with its element."""
    x = creation.operand("ndenumerate", arr)
    return ((index, x[index]) for index in ndindex(x.shape))


def confined(name: str, index: Array, extent: int, mode: str) -> Array:
    """`index` as int64 from 0 to `extent - 1`, where `mode` says what becomes of any other."""
    if dt.kind(index.dtype) not in "biu":
        raise TypeError(f"{name}: indices must be integers, not {index.dtype}")
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f'{name}: mode is "raise", "wrap" or "clip", not {mode!r}')
    index = index.astype(dt.int64, copy=False)
    if mode != "raise" and extent:
        return index % extent if mode == "wrap" else clip(index, 0, extent - 1)
    if ((index < 0) | (index >= extent)).any():
        raise ValueError(f"{name}: indices from {index.min()} to {index.max()} do not fit a size of {extent}")
    return index


def _steps(name: str, shape: Shape, order: str) -> Shape:
    return c_strides(shape[::-1])[::-1] if arguments.is_fortran(name, order) else c_strides(shape)


def unravel_index(indices: Any, shape: ShapeLike, order: str = "C") -> tuple[Array, ...]:
    """For each axis of `shape`, the coordinates of the flat positions `indices`."""
    name = "unravel_index"
    extents = arguments.as_shape(name, shape)
    flat = confined(name, creation.operand(name, indices), math.prod(extents), "raise")
    return tuple(flat // step % n for step, n in zip(_steps(name, extents, order), extents, strict=True))


def ravel_multi_index(
    multi_index: Sequence[Any], dims: ShapeLike, mode: str | Sequence[str] = "raise", order: str = "C"
) -> Array:
    """The flat positions in shape `dims` of coordinates, given as one array for each axis."""
    name = "ravel_multi_index"
    extents, coordinates = arguments.as_shape(name, dims), creation.operands(name, *multi_index)
    modes = [mode] * len(extents) if isinstance(mode, str) else mode
    if not len(coordinates) == len(modes) == len(extents):
        raise ValueError(
            f"{name}: shape {extents} needs {len(extents)} coordinates, and as many modes or one"
        )
    axes = zip(coordinates, extents, modes, _steps(name, extents, order), strict=True)
    return creation.operand(name, sum(confined(name, x, n, each) * step for x, n, each, step in axes))
