"""An image's values between its elements."""

from __future__ import annotations

import itertools
import math
from typing import Any

import fusile as fs
from fusile import _dtypes as dt
from fusile._core.array import Array
from fusile._numpy import creation
from fusile.scipy.ndimage._images import delivered, narrowed, output_dtype, padding_mode, working_dtype

__all__ = ["map_coordinates"]


def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:
    """The input at points, whose coordinates lie along the first axis of `coordinates`.

    `order` must be given: 0 for the nearest element, or 1 to interpolate linearly. Neither has a prefilter.
    """
    name = "map_coordinates"
    if order not in (0, 1):
        raise NotImplementedError(
            f"{name}: splines of order {order} are not supported. Pass order=1 or order=0."
        )
    x, points = creation.operands(name, input, coordinates)
    if not x.size or points.ndim < 2 or len(points) != x.ndim:
        raise RuntimeError(
            f"{name}: coordinates of shape {points.shape} do not suit an input of shape {x.shape}"
        )
    dtype, padding = output_dtype(name, output, x), padding_mode(name, mode)
    points = points.astype(dt.widened(dt.inexact(points.dtype)), copy=False)
    working = fs.result_type(working_dtype(x, dtype), points.dtype) if order else working_dtype(x, dtype)

    neighbours = []  # for each axis: indices, whether they lie inside, and their weights
    for at, n in zip(points, x.shape, strict=True):
        at = _brought_near(at, n, mode)
        first = fs.floor(at if order else at + 0.5)
        rest = (at - first).astype(dt.real_part(working), copy=False)
        pairs = [(first, 1 - rest), (first + 1, rest)] if order else [(first, 1)]
        tested = [(i, at if mode == "constant" else i, weight) for i, weight in pairs]
        neighbours.append(
            [(_index(i, n, padding), (t >= 0) & (t <= n - 1), weight) for i, t, weight in tested]
        )

    terms = []
    for corner in itertools.product(*neighbours):
        indices, inside, weights = zip(*corner, strict=True)
        value = x[indices].astype(working, copy=False)
        if mode == "grid-constant":
            value = fs.where(math.prod(inside[1:], start=inside[0]), value, cval)
        terms.append(math.prod(weights, start=value))
    total = sum(terms[1:], terms[0])
    if mode == "constant":
        total = fs.where(math.prod(inside[1:], start=inside[0]), total, cval)
    if dtype.kind in "iu":  # unlike the filters, it rounds and saturates
        held = dt.integer_range(dtype)
        total = fs.clip(fs.trunc(total + fs.copysign(0.5, total)), float(held[0]), float(held[-1]))
    return delivered(name, narrowed(total, dtype), output)


def _brought_near(at: Array, n: int, mode: str) -> Array:
    """An equivalent coordinate within an element or two of the image. Ties then break as in SciPy."""
    if mode.endswith("constant"):
        return fs.clip(at, -2, n + 1)
    if mode == "nearest" or n == 1:
        return fs.clip(at, 0, n - 1)
    if mode == "grid-wrap":
        return at % n
    if mode == "wrap":  # the first element and the last coincide
        return fs.where(at < 0, n - 1 - -at % (n - 1), fs.where(at > n - 1, at % (n - 1), at))
    edge = int(mode != "mirror")
    period = 2 * (n - 1 + edge)
    is_left = at < -edge
    at = fs.where(is_left, -at - edge, at)
    at = fs.where(at > 0, at % period, at)
    return fs.where((at >= n) | (is_left & (at > n - 1)), period - edge - at, at)


def _index(whole: Array, n: int, padding: str) -> Array:
    """The element for a place at most two beyond the edge. It is in range even for a NaN."""
    i = fs.where(fs.isnan(whole), 0, whole).astype(dt.int32 if n < 1 << 30 else dt.int64)
    if padding == "wrap":
        return i % n
    return fs.clip(fs.where(i >= n, 2 * (n - 1) - i, i) if padding == "reflect" else i, 0, n - 1)
