"""`ufunc.reduceat`. Each result starts as the first element of its segment, and `at` folds in the others."""

from __future__ import annotations

from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.op import Op
from fusile._core import arguments, transfer
from fusile._core.array import Array
from fusile._numpy import creation, elementwise, folding, scans, searching, views


def reduceat(op: Op, array: Any, indices: Any, axis: int, dtype: Any) -> Array:
    name = f"{op.name}.reduceat"
    x, starts = creation.operands(name, array, indices)
    if not x.ndim or (starts.size and dt.kind(starts.dtype) not in "biu"):
        raise TypeError(f"{name}: needs an axis and integer indices, got shape {x.shape} and {starts.dtype}")
    if starts.ndim != 1:
        raise ValueError(f"{name}: the indices must be a vector, not of shape {starts.shape}")
    dtype = scans.running_type(name, op.name, x, dtype)

    axis = arguments.as_axis(name, axis, x.ndim)
    lines = views.moveaxis(x, axis, 0).astype(dtype).astype(dt.widened(dtype))
    starts = starts.astype(dt.int64)
    owners, others = _later_elements(name, starts, len(lines))
    totals = lines[starts]
    folding.at(op, totals, owners, lines[others])
    return views.moveaxis(totals, 0, axis).astype(dtype)


def _later_elements(name: str, starts: Array, extent: int) -> tuple[Array, Array]:
    """For each element but the first of each segment, the number of the segment and its own position."""
    if not starts.size:
        return starts, starts
    stops = creation.full_like(starts, extent)
    stops[:-1] = starts[1:]
    counts = elementwise.apply(ops.maximum, stops - starts - 1, 0)
    ends = scans.scan("add", counts, 0)
    least, greatest, total = transfer.peek(creation.asarray([starts.min(), starts.max(), ends[-1]]), name)
    if least < 0 or greatest >= extent:
        raise IndexError(f"{name}: indices from {least} to {greatest} do not fit an axis of size {extent}")
    number = creation.iota(total, dt.int64, starts.device)
    owners = searching.searchsorted(ends, number, side="right")
    return owners, number + (stops - ends)[owners]
