"""Medians and quantiles: a formula in two elements, which are selected by rank with NaN last."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusile import _dtypes as dt
from fusile._core import arguments, transfer
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._core.recipes import repeatable
from fusile._fusion.layout import Shape
from fusile._numpy import assignment, creation, views
from fusile._numpy.dtypes import inexact_type
from fusile._numpy.pointwise import choose_by, clip
from fusile._numpy.sorting import at_ranks
from fusile._numpy.ufuncs import ceil, floor, isnan, minimum, rint
from fusile._numpy.views import with_rank
from fusile._primitives import checks
from fusile._runtime import recorder

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]

_Position = Callable[[Any, Array], Array]


def _plotting(alpha: float, beta: float) -> _Position:
    """The family of Hyndman and Fan, "Sample Quantiles in Statistical Packages" (1996)."""
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


#: Where the quantile `q` of `n` sorted samples lies, counting from 0. These methods land on a sample,
_PICKING: dict[str, _Position] = {
    "lower": lambda n, q: floor((n - 1) * q),
    "higher": lambda n, q: ceil((n - 1) * q),
    "nearest": lambda n, q: rint((n - 1) * q),
    "inverted_cdf": lambda n, q: ceil(n * q) - 1,
    "closest_observation": lambda n, q: rint(n * q) - 1,
}
#: and these may land between two.
_BLENDING: dict[str, _Position] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (floor((n - 1) * q) + ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (floor(n * q) + ceil(n * q) - 1) / 2,
    "interpolated_inverted_cdf": _plotting(0, 1),
    "hazen": _plotting(1 / 2, 1 / 2),
    "weibull": _plotting(0, 0),
    "median_unbiased": _plotting(1 / 3, 1 / 3),
    "normal_unbiased": _plotting(3 / 8, 3 / 8),
}
_METHODS = _BLENDING | _PICKING


class _Samples(NamedTuple):
    """A row for each result."""

    rows: Array  #: (results, n)
    length: Array  #: how many of each row count, (results, 1) or 0-d
    shape: Shape  #: of the results

    def at(self, positions: Array) -> Array:
        """(results, k) elements of the sorted rows. One in which a NaN counts, or nothing does, gives NaN."""
        # Where there is no float64, the last position of a long row may have been rounded up.
        index = clip(positions.astype(dt.int64), 0, self.rows.shape[1] - 1)
        found = at_ranks(self.rows, with_rank(index, 2))
        if dt.kind(found.dtype) not in "fc" or self.length.ndim:
            return found
        return choose_by(isnan(self.rows).any(1, keepdims=True), math.nan, found)

    def around(self, below: Array, above: Array) -> tuple[Array, Array]:
        """`at` both, in one search."""
        (rows, count), is_first = with_rank(below, 2).shape, creation.iota(2, dt.int32, below.device) == 0
        found = self.at(choose_by(is_first, below[..., None], above[..., None]).reshape(rows, 2 * count))
        return found[:, ::2], found[:, 1::2]


def _samples(name: str, x: Array, axis: Axes, keepdims: bool) -> _Samples:
    axes = arguments.as_axes(name, axis, x.ndim)
    shape = tuple(1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes)
    length = math.prod(x.shape[a] for a in axes)
    rows = views.moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(shape), length)
    if not length:
        rows = creation.full_like(x, math.nan, inexact_type(x), shape=(len(rows), 1))
    if name.startswith("nan") and dt.kind(x.dtype) in "fc":
        count = (~isnan(rows)).sum(1, keepdims=True)
    else:
        count = creation.full_like(x, rows.shape[1], dt.int64, shape=())
    return _Samples(rows, count, shape)


def _median(name: str, a: Any, axis: Axes, out: Array | None, keepdims: bool) -> Array:
    x = creation.operand(name, a)
    samples, dtype = _samples(name, x, axis, keepdims), inexact_type(x)
    n = samples.length
    if not n.ndim and samples.rows.shape[1] % 2:
        result = samples.at(n // 2)
    else:
        low, high = (middle.astype(dt.widened(dtype)) for middle in samples.around((n - 1) // 2, n // 2))
        result = choose_by(n % 2 == 1, low, (low + high) / 2)
    return assignment.store_result(name, out, result.astype(dtype).reshape(samples.shape)[()])


def _quantile(name: str, a: Any, q: Any, axis: Axes, out: Array | None, method: str, keepdims: bool) -> Array:
    x = creation.operand(name, a)
    if dt.kind(x.dtype) == "c" or (x.dtype is dt.bool_ and method not in _PICKING):
        raise TypeError(f"{name}: needs real numbers, not {x.dtype}")
    if method not in _METHODS:
        raise ValueError(f"{name}: there is no method {method!r}. The methods are {', '.join(_METHODS)}.")
    result = _at_levels(name, x, _levels(name, q, x), axis, method, keepdims, type(q) in (int, float))
    return assignment.store_result(name, out, result)


def _whole(name: str) -> int:
    return 100 if name.endswith("percentile") else 1


def _levels(name: str, q: Any, x: Array) -> Array:
    whole = _whole(name)
    checked, message = q if isinstance(q, Array) else np.asarray(q), f"{name}: q must lie from 0 to {whole}"
    is_wrong = ~((checked >= 0) & (checked <= whole)).all()
    if not isinstance(is_wrong, Array):
        if is_wrong:
            raise ValueError(f"{message}, got {q}")
        return creation.operand(name, q, x._value.engine)
    levels = checks.unless(is_wrong, ValueError, message, creation.operand(name, q, x._value.engine))
    if not recorder.local.recorder:  # a replay raises when its result is read
        transfer.synchronize([levels])
    return levels


@repeatable
def _at_levels(
    name: str, x: Array, levels: Array, axis: Axes, method: str, keepdims: bool, is_weak: bool
) -> Array:
    samples, whole = _samples(name, x, axis, keepdims), _whole(name)
    widest = dt.float64 if x._value.engine.limits.float64 else dt.float32
    count, fractions = samples.length.astype(widest), levels.ravel().astype(widest) / whole
    position = clip(_METHODS[method](count, fractions), 0, count - 1)
    if method in _PICKING or (method == "linear" and whole == 1 and dt.kind(levels.dtype) != "f"):
        result = samples.at(position)
    else:
        weights = levels if dt.kind(levels.dtype) == "f" else fractions
        dtype = inexact_type(x) if is_weak else inexact_type(x, weights)
        below = floor(position)
        low, high = (y.astype(inexact_type(x)) for y in samples.around(below, minimum(below + 1, count - 1)))
        t = (position - below).astype(dtype)
        result = choose_by(t < 0.5, low + (high - low) * t, high - (high - low) * (1 - t))
    return result.T.copy().reshape(levels.shape + samples.shape)[()]


# `overwrite_input` is a permission, which these functions have no use for.


@repeatable
def median(
    a: Any, axis: Axes = None, out: Array | None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """The middle element over `axis`, or the mean of the middle two."""
    return _median("median", a, axis, out, keepdims)


@repeatable
def nanmedian(
    a: Any, axis: Axes = None, out: Array | None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """The median of the elements that are not NaN."""
    return _median("nanmedian", a, axis, out, keepdims)


def quantile(
    a: Any,
    q: Any,
    axis: Axes = None,
    out: Array | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """The values below which the fractions `q` of the elements lie. The axes of `q` come first.

    `method` is any of NumPy's. If `q` is on a device, checking it waits, except under `fs.jit`.
    """
    return _quantile("quantile", a, q, axis, out, method, keepdims)


def nanquantile(
    a: Any,
    q: Any,
    axis: Axes = None,
    out: Array | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """`quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", a, q, axis, out, method, keepdims)


def percentile(
    a: Any,
    q: Any,
    axis: Axes = None,
    out: Array | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """`quantile`, with `q` from 0 to 100."""
    return _quantile("percentile", a, q, axis, out, method, keepdims)


def nanpercentile(
    a: Any,
    q: Any,
    axis: Axes = None,
    out: Array | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """`percentile` of the elements that are not NaN."""
    return _quantile("nanpercentile", a, q, axis, out, method, keepdims)
