"""Coordinates: grids, which are pending like `arange`, and conversions to and from flat positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy import index_exp, ndindex, s_

from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.arguments import DeviceLike, ShapeLike
from fusile._core.array import Array
from fusile._fusion.layout import Shape, c_strides
from fusile._numpy import creation, views
from fusile._numpy.dtypes import result_type
from fusile._numpy.joining import concat, stack
from fusile._numpy.pointwise import clip
from fusile._numpy.ranges import arange, linspace
from fusile._numpy.ufuncs import log10, sign
from fusile._numpy.views import with_rank
from fusile._primitives import checks

__all__ = [
    "c_", "fromfunction", "geomspace", "index_exp", "indices", "ix_", "logspace", "meshgrid", "mgrid",
    "ndenumerate", "ndindex", "ogrid", "r_", "ravel_multi_index", "s_", "unravel_index",
]  # fmt: skip


def _crossed(vectors: Sequence[Array]) -> list[Array]:
    """Each vector along an axis of its own."""
    axes = range(len(vectors))
    return [x.reshape([x.size if j == i else 1 for j in axes]) for i, x in enumerate(vectors)]


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    """The coordinates of every point of a grid. With "xy", the first vector varies along the second axis."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f'meshgrid: indexing is "xy" or "ij", not {indexing!r}')
    grids: Sequence[Array] = _crossed(creation.operands("meshgrid", *xi))
    if indexing == "xy" and len(grids) > 1:
        grids = [x.swapaxes(0, 1) for x in grids]
    if not sparse:
        grids = views.broadcast_arrays(*grids)
    return tuple(x.copy() if copy else x for x in grids)


def indices(
    dimensions: ShapeLike, dtype: Any = int, sparse: bool = False, *, device: DeviceLike = None
) -> Any:
    """For each axis, every element's index along it: stacked, or with `sparse` a tuple that broadcasts."""
    grids = _crossed(
        [arange(n, dtype=dtype, device=device) for n in arguments.as_shape("indices", dimensions)]
    )
    if sparse:
        return tuple(grids)
    return stack(views.broadcast_arrays(*grids)) if grids else creation.empty(0, dtype, device=device)


def fromfunction(function: Callable[..., Any], shape: ShapeLike, *, dtype: Any = float, **kwargs: Any) -> Any:
    """`function`, called once with an array of indices for each axis."""
    counts = [arange(n, dtype=dtype) for n in arguments.as_shape("fromfunction", shape)]
    return function(*meshgrid(*counts, indexing="ij"), **kwargs)


def ix_(*args: Any) -> tuple[Array, ...]:
    """Index vectors, or masks, shaped so that together they select their cross product."""
    vectors = creation.operands("ix_", *args)
    if any(x.ndim != 1 for x in vectors):
        raise ValueError(f"ix_: every index must be a vector, got shapes {[x.shape for x in vectors]}")
    vectors = [x.nonzero()[0] if x.dtype is dt.bool_ else x if x.size else x.astype(int) for x in vectors]
    return tuple(_crossed(vectors))


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: DeviceLike = None,
) -> Array:
    """`base ** linspace(start, stop, num)`."""
    if not isinstance(base, int | float):
        start, stop, base = views.broadcast_arrays(start, stop, base)
    powers = base ** linspace(start, stop, num, endpoint, device=device)
    return views.moveaxis(powers, 0, axis).astype(powers.dtype if dtype is None else dtype)


def geomspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: DeviceLike = None,
) -> Array:
    """`num` values from `start` to `stop`, each a constant multiple of the one before."""
    ends = views.broadcast_arrays(
        *[x if device is None else creation.asarray(x, device=device) for x in (start, stop)]
    )
    wide = result_type(*ends, dt.float64, dt.float64 if dtype is None else dtype)
    first, last = (x.astype(wide) for x in ends)
    message = "geomspace: a geometric sequence cannot include zero"
    if not all(isinstance(x, int | float) for x in (start, stop)):
        first = checks.refusing((first == 0) | (last == 0), ValueError, message, first)
    elif 0 in (start, stop):
        raise ValueError(message)
    direction = sign(first)
    values = logspace(log10(first / direction), log10(last / direction), num, endpoint) * direction
    if num > 0:  # the ends are exact, which the logarithms were not
        values[0] = first
    if num > 1 and endpoint:
        values[-1] = last
    return views.moveaxis(values, 0, axis).astype(wide if dtype is None else dtype)


def _counted(part: slice) -> Array:
    """A slice as a range. An imaginary step is a number of points, and the stop is then included."""
    start = 0 if part.start is None else part.start
    if isinstance(part.step, complex):
        return linspace(start, part.stop, int(abs(part.step)))
    return arange(start, part.stop, part.step)


class Grid:
    """Coordinates from slices: `mgrid[0:3, 0:1:5j]` stacks them, and `ogrid` gives arrays that broadcast."""

    __module__ = "fusile"
    __iter__ = None  # or Python would try every index

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __reduce__(self) -> str:
        return "ogrid" if self._sparse else "mgrid"

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if isinstance(key, slice):
            return _counted(key)
        vectors = [_counted(part) for part in key]
        grids = _crossed([x.astype(result_type(*vectors)) for x in vectors])
        return tuple(grids) if self._sparse else stack(views.broadcast_arrays(*grids))


class Joiner:
    """Joins arrays, numbers and slices: `r_[...]` along the first axis, and `c_[...]` as columns."""

    __module__ = "fusile"
    __iter__ = None  # or Python would try every index

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> str:
        return self._name

    def __getitem__(self, key: Any) -> Array:
        items = key if isinstance(key, tuple) else (key,)
        if any(isinstance(item, str) for item in items):
            raise ValueError(f"{self._name}: string directives are not supported. Use concat with an axis.")
        items = tuple(_counted(item) if isinstance(item, slice) else item for item in items)
        parts = creation.operands(self._name, *items)
        dtype = result_type(
            *[i if isinstance(i, int | float) else x for i, x in zip(items, parts, strict=True)]
        )
        parts = [with_rank(x, 1).astype(dtype, copy=False) for x in parts]
        if self._name == "r_":
            return concat(parts)
        return concat([x[:, None] if x.ndim == 1 else x for x in parts], -1)


mgrid, ogrid = Grid(sparse=False), Grid(sparse=True)
r_, c_ = Joiner("r_"), Joiner("c_")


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
    wrong = (index < 0) | (index >= extent)
    if not checks.can_read(wrong):
        return checks.unless(wrong, ValueError, f"{name}: an index does not fit a size of {extent}", index)
    if wrong.any():
        raise ValueError(f"{name}: indices from {index.min()} to {index.max()} do not fit a size of {extent}")
    return index


def _steps(name: str, shape: Shape, order: str) -> Shape:
    return c_strides(shape[::-1])[::-1] if arguments.is_fortran(name, order) else c_strides(shape)


def unravel_index(indices: Any, shape: ShapeLike, order: str = "C") -> tuple[Array, ...]:
    """For each axis of `shape`, the coordinates of the flat positions `indices`. Checking them waits."""
    name = "unravel_index"
    extents = arguments.as_shape(name, shape)
    flat = confined(name, creation.operand(name, indices), math.prod(extents), "raise")
    return tuple(flat // step % n for step, n in zip(_steps(name, extents, order), extents, strict=True))


def ravel_multi_index(
    multi_index: Sequence[Any], dims: ShapeLike, mode: str | Sequence[str] = "raise", order: str = "C"
) -> Array:
    """The flat positions in shape `dims` of coordinates, given as one array for each axis. It may wait."""
    name = "ravel_multi_index"
    extents, coordinates = arguments.as_shape(name, dims), creation.operands(name, *multi_index)
    modes = [mode] * len(extents) if isinstance(mode, str) else mode
    if not len(coordinates) == len(modes) == len(extents):
        raise ValueError(
            f"{name}: shape {extents} needs {len(extents)} coordinates, and as many modes or one"
        )
    axes = zip(coordinates, extents, modes, _steps(name, extents, order), strict=True)
    return creation.operand(name, sum(confined(name, x, n, each) * step for x, n, each, step in axes))
