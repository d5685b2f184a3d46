"""The methods `reduce`, `at` and `reduceat` of a ufunc, for any op.

An op with no reduction of its own takes the end of its scan.
"""

from __future__ import annotations

import math
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms.scan import ASSOCIATIVE
from fusile._compiler import ops
from fusile._compiler.op import Op
from fusile._core import arguments, transfer
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype
from fusile._numpy import (
    assignment,
    creation,
    elementwise,
    indexing,
    joining,
    reductions,
    scans,
    searching,
    views,
)


def reduce(op: Op, a: Any, axis: Axes, dtype: Any, keepdims: bool, initial: Any, where: Any) -> Array:
    name = f"{op.name}.reduce"
    x = creation.operand(name, a)
    x = x if dtype is None else as_dtype(x, dt.canonical(dtype))
    if op is ops.add or op is ops.multiply:
        return (x.sum if op is ops.add else x.prod)(axis, dtype, None, keepdims, initial, where)
    if op is ops.minimum or op is ops.maximum:
        return (x.min if op is ops.minimum else x.max)(axis, None, keepdims, initial, where)
    if (op is ops.logical_or or op is ops.logical_and) and initial is None:
        return (x.any if op is ops.logical_or else x.all)(axis, None, keepdims, where=where)

    axes = () if not x.ndim and axis == 0 else arguments.as_axes(name, axis, x.ndim)
    if op.name not in ASSOCIATIVE and (len(axes) > 1 or where is not True):
        raise ValueError(f"{name}: the order of the operands matters, so it takes one axis and no where=")
    x = as_dtype(x, scans.natural_type(op.name, x.dtype))
    identity = getattr(op.reference, "identity", None)
    if identity is not None:
        identity = creation.asarray(identity, device=x.device).astype(x.dtype)  # -1 sets every bit
    initial = identity if initial is None else creation.full_like(x, initial, shape=())
    length = math.prod(x.shape[each] for each in axes)
    if initial is None and (where is not True or not length):
        raise ValueError(f"{name}: there may be no elements, and the op has no identity. Pass initial=.")

    shape = [1 if each in axes else n for each, n in enumerate(x.shape) if keepdims or each not in axes]
    x = reductions.masked(name, x, where, initial if identity is None else identity)
    lines = views.moveaxis(x, axes, range(len(axes))).reshape(length, *shape)
    if initial is not None:
        lines = joining.concat([views.broadcast_to(initial, (1, *shape)), lines])
    return scans.scan(op.name, lines, 0, x.dtype)[-1].copy()


def at(op: Op, target: Array, index: Any, values: Any) -> None:
    assignment.check_destination(f"{op.name}.at", target)
    if op.arity == 2:
        indexing.scatter(op.name, target, index, values)
        return
    counts = creation.zeros_like(target, dt.int64)
    indexing.scatter("add", counts, index, 1)
    for done in range(int(counts.max(initial=0))):
        target[...] = elementwise.apply(ops.where, counts > done, elementwise.apply(op, target), target)


def reduceat(op: Op, array: Any, indices: Any, axis: int, dtype: Any) -> Array:
    """Each result starts as the first element of its segment, and `at` folds in the others."""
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
    at(op, totals, owners, lines[others])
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
