"""Filters that pick one of each element's neighbours by its rank.

The neighbours are a box of `size`, or the places where `footprint` is true.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import fusile as fs
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._numpy.windows import sliding_window_view
from fusile.scipy._stencils import LARGE, MOST_TERMS, folded
from fusile.scipy.ndimage._images import (
    delivered,
    extended,
    image,
    in_turn,
    narrowed,
    output_dtype,
    per_axis,
    spread,
)

__all__ = ["maximum_filter", "maximum_filter1d", "median_filter", "minimum_filter", "minimum_filter1d"]
__all__ += ["percentile_filter", "rank_filter"]

#: Up to here, comparisons in registers pick the element, and nothing is stored or sorted.
_MOST_COMPARED = 25


def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The least of each element's neighbours."""
    return _extreme("minimum_filter", 0, input, size, footprint, output, mode, cval, origin, axes)


def maximum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The greatest of each element's neighbours."""
    return _extreme("maximum_filter", -1, input, size, footprint, output, mode, cval, origin, axes)


def minimum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """`minimum_filter` along one axis."""
    return _ranked("minimum_filter1d", lambda count: 0, input, size, None, output, mode, cval, origin, axis)


def maximum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """`maximum_filter` along one axis."""
    return _ranked("maximum_filter1d", lambda count: -1, input, size, None, output, mode, cval, origin, axis)


def rank_filter(
    input: Any,
    rank: int,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The neighbour of that rank, which counts from the least, or from the greatest if it is negative."""
    rank = operator.index(rank)
    return _ranked(
        "rank_filter", lambda count: rank, input, size, footprint, output, mode, cval, origin, axes
    )


def median_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The middle one of each element's neighbours, or the greater of the middle two."""
    return _ranked(
        "median_filter", lambda count: count // 2, input, size, footprint, output, mode, cval, origin, axes
    )


def percentile_filter(
    input: Any,
    percentile: float,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The neighbour at that percentile, which counts from 100 if it is negative."""
    if not -100 <= percentile <= 100:
        raise RuntimeError(f"percentile_filter: {percentile} is not between -100 and 100")

    def rank(count: int) -> int:
        return min(int(count * (percentile + 100 if percentile < 0 else percentile) / 100), count - 1)

    return _ranked("percentile_filter", rank, input, size, footprint, output, mode, cval, origin, axes)


def _extreme(
    name: str,
    rank: int,
    input: Any,
    size: Any,
    footprint: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Axes,
) -> Array:
    if footprint is not None or size is None:
        return _ranked(name, lambda count: rank, input, size, footprint, output, mode, cval, origin, axes)

    def step(x: Array, dtype: DType, axis: int, size: int, mode: str, origin: int) -> Array:
        return _ranked(name, lambda count: rank, x, int(size), None, dtype, mode, cval, origin, axis)

    x, along = image(name, input, axes)
    passes = per_axis(name, along, size, mode, origin)
    return in_turn(name, x, output, step, [each for each in passes if each[1] > 1])


def _ranked(
    name: str,
    rank_among: Callable[[int], int],
    input: Any,
    size: Any,
    footprint: Any,
    output: Any,
    mode: str,
    cval: Any,
    origin: Any,
    axes: Axes,
) -> Array:
    x, along = image(name, input, axes)
    if x.dtype.kind == "c":
        raise TypeError(f"{name}: complex numbers have no rank")
    if (size is None) == (footprint is None):
        raise RuntimeError(f"{name}: pass either size or footprint")
    if footprint is None:
        extents = dict(per_axis(name, along, size))
        chosen = spread(name, np.ones([extents[axis] for axis in sorted(along)], bool), sorted(along), x.ndim)
    else:
        chosen = spread(name, np.asarray(footprint, bool), along, x.ndim)
    places = np.argwhere(chosen).tolist()
    if not places:
        raise ValueError(f"{name}: the footprint has no true element")
    if not -len(places) <= (rank := rank_among(len(places))) < len(places):
        raise RuntimeError(f"{name}: rank {rank} is not within {len(places)} neighbours")
    dtype = output_dtype(name, output, x)
    padded = extended(name, x, chosen.shape, dict(per_axis(name, along, origin)), mode, cval)
    if not x.size:
        return delivered(name, x.astype(dtype), output)
    picked = _picked(sliding_window_view(padded, chosen.shape), places, rank % len(places))
    return delivered(name, narrowed(picked, dtype), output)


def _picked(windows: Array, places: list[list[int]], rank: int) -> Array:
    if rank in (0, len(places) - 1) and (len(places) <= MOST_TERMS or windows.size >= LARGE * len(places)):
        return folded(fs.maximum if rank else fs.minimum, (windows[..., *at] for at in places)).copy()
    if len(places) <= _MOST_COMPARED:
        values = [windows[..., *at] for at in places]
        for i, j in _sorting_network(len(places)):  # what does not lead to that rank is never computed
            values[i], values[j] = fs.minimum(values[i], values[j]), fs.maximum(values[i], values[j])
        return values[rank]
    neighbours = windows[..., *np.transpose(places)]
    if rank in (0, len(places) - 1):
        return neighbours.max(-1) if rank else neighbours.min(-1)
    ordered = fs.sort(neighbours)
    return fs.where(fs.isnan(ordered[..., -1]), ordered[..., -1], ordered[..., rank])


def _sorting_network(n: int) -> list[tuple[int, int]]:
    """The pairs that Batcher's odd-even merge sort compares, as it merges runs of 1, 2, 4..."""
    return [
        (i, i + gap)
        for level in range((n - 1).bit_length())
        for gap in (1 << k for k in range(level, -1, -1))
        for start in range(gap % (1 << level), n - gap, 2 * gap)
        for i in range(start, min(start + gap, n - gap))
        if i >> level + 1 == (i + gap) >> level + 1
    ]
