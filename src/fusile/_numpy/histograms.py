"""Counting samples in bins. The samples stay on the device, but these functions may wait for their range."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import taping, transfer
from fusile._core.array import Array
from fusile._numpy import creation, ranges, reductions
from fusile._numpy.calculus import diff
from fusile._numpy.dtypes import inexact_type
from fusile._numpy.grids import ix_
from fusile._numpy.pointwise import choose_by
from fusile._numpy.quantiles import quantile
from fusile._numpy.searching import searchsorted
from fusile._numpy.statistics import ptp
from fusile._primitives import checks
from fusile._primitives.histogram import tally

__all__ = ["digitize", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]

#: Each rule's width of a bin, for samples `x` of which there are `n`.
_RULES: dict[str, Callable[[Array, int], float]] = {
    "sqrt": lambda x, n: float(ptp(x)) / math.sqrt(n),
    "sturges": lambda x, n: float(ptp(x)) / (math.log2(n) + 1),
    "rice": lambda x, n: float(ptp(x)) / (2 * n ** (1 / 3)),
    "scott": lambda x, n: float(reductions.std(x)) * (24 * math.sqrt(math.pi) / n) ** (1 / 3),
    "fd": lambda x, n: 2 * float(ptp(quantile(x, [0.25, 0.75]))) * n ** (-1 / 3),
    "auto": lambda x, n: min(max(_RULES["fd"](x, n), _RULES["sqrt"](x, n) / 2), _RULES["sturges"](x, n)),
}


def _is_sequence(bins: Any) -> bool:
    return isinstance(bins, list | tuple | range) or getattr(bins, "ndim", 0) > 0


def _edges(name: str, x: Array, bins: Any, limits: Any) -> Array:
    if _is_sequence(bins):
        edges = creation.operand(name, bins, x._value.engine)
        message = f"{name}: the edges of the bins must be a vector that never decreases"
        if edges.ndim != 1:
            raise ValueError(message)
        return checks.refusing(edges[1:] < edges[:-1], ValueError, message, edges)
    deciding = [x][: x.size] if limits is None else [end for end in limits if type(end) is Array]
    if deciding and not isinstance(bins, str) and not checks.can_read(*deciding):
        return _edges_on_device(name, x, operator.index(bins), limits)

    # NumPy places the edges, from a stand-in that has the dtype and the range of the samples.
    samples, x = x, taping.detached(x)
    extremes = np.empty(0, x.dtype)
    if limits is not None:
        limits = tuple(end.item() if isinstance(end, Array) else end for end in limits)
    elif x.size:
        extremes = transfer.peek(creation.asarray([x.min(), x.max()]), name)
    extremes = extremes.astype({dt.bool_: dt.uint8, dt.bfloat16: dt.float32}.get(x.dtype, x.dtype))
    if isinstance(bins, str):
        first, last = np.histogram_bin_edges(extremes, 1, limits).tolist()
        width = _width(name, x if limits is None else x[(x >= first) & (x <= last)], bins)
        bins = math.ceil((last - first) / width) if width else 1
    count = bins.item() if isinstance(bins, Array) else bins
    edges = creation.asarray(np.histogram_bin_edges(extremes, count, limits), device=x.device)
    if extremes.size and taping.is_tracked(samples):  # they move with the extremes, so add zeros that do
        low, high = (end - taping.detached(end) for end in (samples.min(), samples.max()))
        edges += low + (high - low) * ranges.arange(len(edges), dtype=edges.dtype, device=x.device) / count
    return edges


def _edges_on_device(name: str, x: Array, count: int, limits: Any) -> Array:
    """As NumPy places them."""
    if count < 1:
        raise ValueError(f"{name}: bins must be positive, not {count}")
    dtype = dt.float32 if x.dtype is dt.bfloat16 else x.dtype if x.dtype.kind == "f" else dt.float64
    ends, wide = ((x.min(), x.max()), dtype) if limits is None else (limits, dt.float64)
    first, last = (creation.asarray(end, wide, device=x.device) for end in ends)
    margin = (first == last).astype(wide) / 2
    edges = ranges.linspace(first - margin, last + margin, count + 1, dtype=dtype)
    message = f"{name}: the range must be finite, and wide enough for {count} bins"
    return checks.refusing(~(edges[:-1] < edges[1:]), ValueError, message, edges)


def _width(name: str, x: Array, rule: str) -> float:
    if rule not in _RULES:
        raise ValueError(f"{name}: the rule {rule!r} is not supported. The rules are {', '.join(_RULES)}.")
    width = _RULES[rule](x.astype(inexact_type(x)), x.size) if x.size else 0
    return max(width, 1) if width and dt.kind(x.dtype) != "f" else width


def _tally(name: str, columns: Sequence[Array], edges: Sequence[Array], weights: Array | None) -> Array:
    """The count or weight in each bin. Outliers and NaN land in a margin of bins, which is cut off."""
    shape = [len(each) + 1 for each in edges]
    place: Any = 0
    for x, each, extent in zip(columns, edges, shape, strict=True):
        place = place * extent + searchsorted(each, x, side="right") - (x == each[-1])
    if weights is None:
        totals = tally(place, math.prod(shape))
    elif weights.shape != place.shape:
        raise ValueError(f"{name}: weights of shape {weights.shape} do not fit {len(place)} samples")
    elif weights.dtype in dt.COMPLEX:
        return _tally(name, columns, edges, weights.real) + 1j * _tally(name, columns, edges, weights.imag)
    else:
        totals = tally(place, math.prod(shape), weights.astype(dt.float64))
    return totals.reshape(shape)[(slice(1, -1),) * len(shape)].copy()


def _density(totals: Array, edges: Sequence[Array]) -> Array:
    volumes = math.prod(ix_(*[diff(each).astype(dt.float64) for each in edges]))
    return totals / volumes / totals.sum()


def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Array:
    """The edges that `histogram` would use."""
    if weights is not None:
        return histogram(a, bins, range, weights=weights)[1]
    return _edges("histogram_bin_edges", creation.operand("histogram_bin_edges", a).ravel(), bins, range)


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, Array]:
    """How many elements, or how much weight, falls in each bin; and the bins' edges.

    `bins` is a count of equal bins over `range`, their edges, or a rule such as "auto". A bin holds its
    left edge, and the last one its right edge too. With `density` the result integrates to 1.
    """
    x = creation.operand("histogram", a)
    if weights is not None:
        weights = creation.operand("histogram", weights, x._value.engine)
        if isinstance(bins, str):
            raise TypeError(f"histogram: the rule {bins!r} cannot choose bins for weighted samples")
        if weights.shape != x.shape:
            raise ValueError(f"histogram: weights of shape {weights.shape} do not fit shape {x.shape}")
        weights = weights.ravel()
    edges = _edges("histogram", x.ravel(), bins, range)
    totals = _tally("histogram", [x.ravel()], [edges], weights)
    if density:
        return _density(totals, [edges]), edges
    return totals if weights is None else totals.astype(weights.dtype, copy=False), edges


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, list[Array]]:
    """`histogram` of points: the rows of a matrix, or a list with a vector for each coordinate."""
    name = "histogramdd"
    points = creation.operand(name, sample)
    columns = [points] if points.ndim == 1 else list(points if isinstance(sample, list | tuple) else points.T)
    if points.ndim > 2:
        raise ValueError(f"{name}: needs a matrix of points, got shape {points.shape}")
    bins = bins if _is_sequence(bins) else [bins] * len(columns)
    limits = [None] * len(columns) if range is None else range
    if not len(bins) == len(limits) == len(columns):
        raise ValueError(f"{name}: bins and range need an entry for each of {len(columns)} coordinates")
    edges = [  # unlike in `histogram`, a range that is given is divided in double precision
        _edges(name, x if ends is None else x.astype(dt.float64), count, ends)
        for x, count, ends in zip(columns, bins, limits, strict=True)
    ]
    weights = None if weights is None else creation.operand(name, weights, points._value.engine)
    totals = _tally(name, columns, edges, weights).astype(dt.float64, copy=False)
    return _density(totals, edges) if density else totals, edges


def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, Array, Array]:
    """`histogram` of points in the plane, with `x` along the first axis; and the edges of both axes."""
    if _is_sequence(bins) and len(bins) > 2:
        bins = [bins, bins]
    totals, (of_x, of_y) = histogramdd([x, y], bins, range, density, weights)
    return totals, of_x, of_y


def digitize(x: Any, bins: Any, right: bool = False) -> Array:
    """The number of the bin that each element falls in. It waits, to see which way the edges run."""
    x, edges = creation.operands("digitize", x, bins)
    if x.dtype in dt.COMPLEX:
        raise TypeError(f"digitize: needs real numbers, not {x.dtype}")
    if edges.ndim != 1:
        raise ValueError(f"digitize: the edges must be a vector, not of shape {edges.shape}")
    side = "left" if right else "right"
    fall = (edges[1:] < edges[:-1]).any()
    if checks.can_read(fall) and not fall:
        return searchsorted(edges, x, side=side)
    message = "digitize: the edges must only increase or only decrease"
    edges = checks.refusing(fall & (edges[1:] > edges[:-1]), ValueError, message, edges)
    places = searchsorted(choose_by(fall, edges[::-1], edges), x, side=side)
    return choose_by(fall, len(edges) - places, places)[()]
