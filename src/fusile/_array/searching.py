"""Finding and counting elements. Where a result's shape depends on the data, one number is read back."""

from __future__ import annotations

import math
import operator
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms import compaction, histogram
from fusile._algorithms.groups import position_type
from fusile._algorithms.ordering import Search
from fusile._array import (
    access,
    assignment,
    creation,
    elementwise,
    joining,
    recording,
    reductions,
    scattering,
    selection,
    taking,
    transfer,
)
from fusile._array.arguments import Axes
from fusile._array.array import Array, own
from fusile._compiler import ops
from fusile._fusion.evaluation import locate, pending
from fusile._fusion.graph import Constant, Table, lock, stored
from fusile._fusion.layout import Shape
from fusile._fusion.schedules.cpu_map import LARGE
from fusile._integers import round_up
from fusile._runtime import implicit_transfer

__all__ = ["argwhere", "bincount", "count_nonzero", "flatnonzero", "nonzero", "searchsorted"]


def nonzero(x: Any, /) -> tuple[Array, ...]:
    """The indices of the elements that are not zero, in C order: one array for each axis."""
    x = creation.operand("nonzero", x)
    if not x.shape:
        raise ValueError("nonzero: a 0-d array has no indices. Use x.reshape(1).")
    return tuple([along.astype(dt.int64) for along in unravelled(true_positions(x, "nonzero"), x.shape)])


def flatnonzero(a: Any) -> Array:
    """The positions in the flattened array of the elements that are not zero."""
    return elementwise.as_dtype(true_positions(creation.operand("flatnonzero", a), "flatnonzero"), dt.int64)


def argwhere(a: Any) -> Array:
    """A row of indices for each element that is not zero."""
    x = creation.operand("argwhere", a)
    return joining.stack(nonzero(x), 1) if x.shape else argwhere(x.reshape(1))[:, :0]


def count_nonzero(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements over `axis` are not zero."""
    return reductions.sum(
        elementwise.as_dtype(creation.operand("count_nonzero", x), dt.bool_), axis, keepdims=keepdims
    )


def true_positions(x: Array, what: str) -> Array:
    """`flatnonzero`, in as narrow a dtype as will do."""
    dtype = position_type(x.size)
    if not x.size:
        return creation.empty(0, dtype, device=x.device)
    implicit_transfer(what)
    # The lock is let go while the count is awaited. A copy keeps what was counted from other threads' writes.
    mask = elementwise.converted(x, dt.bool_)
    with lock:
        ends = compaction.count_tiles(access.dense(mask), x.size)
    count = compaction.total(ends, x.size)
    with lock:
        return own(
            stored(compaction.true_positions(access.dense(mask), x.size, ends, count), dtype, (count,))
        )


def unravelled(flat: Array, shape: Shape) -> list[Array]:
    """Positions in C order as an index for each axis."""
    indices = []
    for extent in shape[:0:-1]:
        indices.append(flat % extent)
        flat = flat // extent
    return [flat, *indices[::-1]]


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
    common = ops.result_type(line.dtype, values.dtype)
    if not line.size:
        return own(creation.zeros(values.shape, dt.int64, device=line.device)._value, True)  # type: ignore[arg-type]
    with lock:
        (view,) = locate([line._value])
        dtype = position_type(math.prod(view.base.shape) + line.size)
        steps = line.size.bit_length()
        numbers = [Constant(n, dtype) for n in (view.offset, *view.strides, line.size, steps)]
        args = Table(view.base), *numbers, elementwise.as_dtype(values, common)._value
        # A CPU waits for each step's load in turn, unless it can vectorize the searches.
        unrolls = not view.engine.limits.simt and values.size >= LARGE and steps <= 28
        search = Search(side == "right", round_up(steps, 4) if unrolls else 0)
        return own(pending(view.engine, search, args, dt.int64, values.shape), True)


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Array:
    """How often each of 0, 1, ... `x.max()` occurs in `x`, or the sum of its `weights`.

    Weights are summed in float64, or in float32 on a device that has none.
    """
    engine = next((each._value.engine for each in (x, weights) if type(each) is Array), None)
    labels = creation.operand("bincount", x, engine)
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
        weights = elementwise.as_dtype(
            weights, dt.float64 if labels._value.engine.limits.float64 else dt.float32
        )
    if labels.size:
        access.for_reading(labels)
        # As unsigned numbers the negative ones are the greatest, so one pass finds either.
        top = int(transfer.peek(labels.astype(dt.uint64).max().astype(dt.int64), "bincount"))
        if top < 0:
            raise ValueError(f"bincount: labels must not be negative, and one is {top}")
        bins = max(bins, top + 1)
    return tally(labels, bins, weights)


def tally(labels: Array, bins: int, weights: Array | None = None) -> Array:
    """`bincount` with no host read, for labels known to be in range, and float32 or float64 weights."""
    given = None if weights is None else weights.dtype
    dtype = dt.int64 if given is None else given
    limits = labels._value.engine.limits
    if not labels.size or recording.is_tracked(weights) or not histogram.suits(limits, bins, given):
        total = creation.zeros(bins, dtype, device=labels.device)
        picks = selection.select(total.shape, [selection.Index(0, labels)], 0)
        scattering.update("add", total, picks, 1 if weights is None else weights)
        return assignment.finished(total)
    with lock:
        memories = access.dense(labels), None if weights is None else access.dense(weights)
        memory, rows = histogram.tallies(memories[0], labels.dtype, labels.size, bins, memories[1], given)
    return reductions.sum(own(stored(memory, histogram.tally_type(given), (rows, bins))), 0, dtype)
