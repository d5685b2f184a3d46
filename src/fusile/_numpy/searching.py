"""Finding and counting elements. Where a result's shape depends on the data, one number is read back."""

from __future__ import annotations

import operator
from typing import Any

from fusile import _dtypes as dt
from fusile._core import transfer
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype
from fusile._fusion import members
from fusile._fusion.evaluation import locate
from fusile._fusion.graph import base_of
from fusile._fusion.operations import MAX
from fusile._numpy import creation, joining, reductions, taking
from fusile._numpy.indexing import unravelled
from fusile._primitives import checks
from fusile._primitives.compact import true_positions
from fusile._primitives.histogram import tally
from fusile._primitives.reduce import reduce
from fusile._primitives.search import search

__all__ = ["argwhere", "bincount", "count_nonzero", "flatnonzero", "nonzero", "searchsorted"]


def nonzero(x: Any, /) -> tuple[Array, ...]:
    """The indices of the elements that are not zero, in C order: one array for each axis."""
    x = creation.operand("nonzero", x)
    if not x.shape:
        raise ValueError("nonzero: a 0-d array has no indices. Use x.reshape(1).")
    return as_indices(true_positions(x, "nonzero"), x.shape)


def as_indices(positions: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Positions in C order, as NumPy gives them: an int64 array for each axis."""
    return tuple([as_dtype(along, dt.int64) for along in unravelled(positions, shape)])


def flatnonzero(a: Any) -> Array:
    """The positions in the flattened array of the elements that are not zero."""
    return as_dtype(true_positions(creation.operand("flatnonzero", a), "flatnonzero"), dt.int64)


def argwhere(a: Any) -> Array:
    """A row of indices for each element that is not zero."""
    x = creation.operand("argwhere", a)
    return joining.stack(nonzero(x), 1) if x.shape else argwhere(x.reshape(1))[:, :0]


def count_nonzero(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements over `axis` are not zero."""
    return reductions.sum(as_dtype(creation.operand("count_nonzero", x), dt.bool_), axis, keepdims=keepdims)


def searchsorted(x1: Any, x2: Any, /, side: str = "left", sorter: Any = None) -> Array:
    """Where each of `x2` would go in the sorted line `x1`: before its equals, or with "right" after them.

    `sorter` gives the indices that sort `x1`, if it is not in order.
    """
    if side not in ("left", "right"):
        raise ValueError(f'searchsorted: side must be "left" or "right", not {side!r}')
    line, values = creation.operands("searchsorted", x1, x2)
    if line.ndim != 1:
        raise ValueError(f"searchsorted: the sorted array needs one axis, not shape {line.shape}")
    if sorter is not None:
        unsorted, line = line, taking.take(line, sorter)
        if line.shape != unsorted.shape:
            raise ValueError(f"searchsorted: a sorter of shape {line.shape} does not match {unsorted.shape}")
    return search(line, values, side == "right")


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Array:
    """How often each of 0, 1, ... `x.max()` occurs in `x`, or the sum of its `weights`.

    Weights are summed in float64, or in float32 on a device that has none. Under `vmap` and `fs.jit` the
    length is `minlength`, and a label beyond that is an error.
    """
    labels = creation.operand("bincount", x, creation.engine_among((x, weights)))
    if labels.ndim != 1:
        raise ValueError(f"bincount: expected one axis, got shape {labels.shape}")
    if labels.dtype.kind not in "biu" and (labels.size or type(x) is Array):
        raise TypeError(f"bincount: expected integers, got {labels.dtype}. Use astype.")
    if (bins := operator.index(minlength)) < 0:
        raise ValueError(f"bincount: minlength, {bins}, is negative")
    if weights is not None:
        weights = creation.operand("bincount", weights, labels._value.engine)
        if weights.shape != labels.shape:
            raise ValueError(f"bincount: weights of shape {weights.shape} do not match shape {labels.shape}")
        if weights.dtype in dt.COMPLEX:
            raise TypeError(f"bincount: weights must be real, not {weights.dtype}")
        weights = as_dtype(weights, dt.float64 if labels._value.engine.limits.float64 else dt.float32)
    if labels.size and not checks.can_read(labels) and bins:
        message = (
            f"bincount: under fs.vmap or fs.jit, the labels must lie from 0 to minlength - 1, {bins - 1}"
        )
        wrong = (labels < 0) | (labels >= bins)
        labels = checks.unless(wrong, ValueError, message, as_dtype(labels, dt.int64) * ~wrong)
    elif labels.size:
        members.refuse(base_of(labels._value), "bincount", "Pass minlength, as the length of the result.")
        locate([labels._value])  # it is read twice
        # As unsigned numbers the negative ones are the greatest, so one pass finds either.
        top = transfer.peek(reduce(MAX, labels, (0,), False, dt.uint64), "bincount").view(dt.int64).item()
        if top < 0:
            raise ValueError(f"bincount: labels must not be negative, and one is {top}")
        bins = max(bins, top + 1)
    if bins > labels.size:
        creation.checked_request("bincount", bins, dt.int64, labels.device)
    return tally(labels, bins, weights)
