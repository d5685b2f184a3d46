"""`ufunc.reduce` and `ufunc.at` for any op. An op with no reduction of its own takes the end of its scan."""

from __future__ import annotations

import math
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms.scan import ASSOCIATIVE
from fusile._compiler import ops
from fusile._compiler.op import Op
from fusile._core import arguments
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype
from fusile._numpy import advanced, creation, elementwise, joining, reductions, scans, views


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
    if type(target) is not Array:
        raise TypeError(f"{op.name}.at: the destination must be a Fusile array, not {type(target).__name__}")
    if op.arity == 2:
        advanced.scatter(op.name, target, index, values)
        return
    counts = creation.zeros_like(target, dt.int64)
    advanced.scatter("add", counts, index, 1)
    for done in range(int(counts.max(initial=0))):
        target[...] = elementwise.apply(ops.where, counts > done, elementwise.apply(op, target), target)
