"""Matrix products: a fused reduction where the matrices are small or skinny, else batched BLAS."""

from __future__ import annotations

import itertools
import math

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._dtypes import DType
from fusile._fusion import tiled_matmul
from fusile._fusion.evaluation import evaluate, locate, pending, through_copies
from fusile._fusion.graph import Constant, Node, Value, View, as_view, lock, stored
from fusile._fusion.layout import Shape, broadcast_strides, c_strides
from fusile._fusion.operations import FOLD_LIMIT, SUM, Reduction, cast
from fusile._runtime import Gemm, Matrix

#: Below this many multiplications, saving a launch by fusing beats anything that BLAS does better.
TINY = 1 << 22

#: Above this many multiplications a call, looping over a batch axis beats copying an operand.
LARGE = 1 << 28


def matmul(a: Value, b: Value, batch: Shape, dtype: DType) -> Node:
    """(..., m, k) times (..., k, n), where the leading axes broadcast to `batch`."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    shape = (*batch, m, n)
    if k == 0 or 0 in shape:
        return pending(a.engine, cast(dtype), (Constant(0, dtype),), dtype, shape)
    small = k <= FOLD_LIMIT and (min(m, n) <= FOLD_LIMIT or math.prod(shape) * k <= TINY)
    if small or min(m, n) == 1 or m * n <= FOLD_LIMIT:
        return _as_reduction(a, b, shape, dtype)
    with lock:
        return _as_gemm(_converted(a, dtype), _converted(b, dtype), shape)


def _as_reduction(a: Value, b: Value, shape: Shape, dtype: DType) -> Node:
    left, right = locate([a, b])  # each element is read many times, so it is not recomputed
    k, wide = a.shape[-1], dt.widened(dtype)
    rows = View(left.base, (*a.shape[:-1], 1, k), (*left.strides[:-1], 0, left.strides[-1]), left.offset)
    *leading, down, across = right.strides
    columns = View(right.base, (*b.shape[:-2], 1, shape[-1], k), (*leading, 0, across, down), right.offset)
    products = pending(a.engine, ops.multiply.resolve((wide, wide)), (rows, columns), wide, (*shape, k))
    return pending(a.engine, Reduction(SUM, (len(shape),), wide, k), (products,), dtype, shape)


def _as_gemm(a: Value, b: Value, shape: Shape) -> Node:
    engine, dtype, batch = a.engine, a.dtype, shape[:-2]
    (m, k), n = a.shape[-2:], b.shape[-1]
    left, right = (_readable(x) for x in (a, b))
    axes = _batch_axes(batch, left, right, m * n)
    if len(axes) > 1 and axes[-1][0] * m * n * k < LARGE:
        left, right = (
            x if len(_batch_axes(batch, x, x, 0)) == 1 else _dense(x, batch) for x in (left, right)
        )
        axes = _batch_axes(batch, left, right, m * n)
    evaluate([left.base, right.base])
    assert left.base.memory is not None and right.base.memory is not None

    out = engine.allocate(math.prod(shape) * dtype.itemsize)
    *looped, (count, steps) = axes
    for index in itertools.product(*[range(extent) for extent, _ in looped]):
        starts = [
            sum(i * strides[x] for i, (_, strides) in zip(index, looped, strict=True)) for x in range(3)
        ]
        first, second = _matrix(left, starts[0], steps[0]), _matrix(right, starts[1], steps[1])
        assert first and second
        gemm = Gemm(dtype, count, m, n, k, first, second, Matrix(starts[2], n, steps[2], False))
        if dtype in engine.limits.blas:
            engine.gemm(gemm, out, left.base.memory, right.base.memory, not any(index))
        else:
            tiled_matmul.multiply(engine, gemm, out, left.base.memory, right.base.memory, not any(index))
    return stored(out, dtype, shape)


def _converted(value: Value, dtype: DType) -> Value:
    return value if value.dtype is dtype else pending(value.engine, cast(dtype), (value,), dtype, value.shape)


def _readable(value: Value) -> View:
    """The operand where it lies if BLAS can read it there, else a copy."""
    own = as_view(value)
    for view in (through_copies(own), own):
        if _matrix(view, 0, 0) and min(view.strides) >= 0:
            return view
    return _dense(own, value.shape[:-2])


def _dense(view: View, batch: Shape) -> View:
    return as_view(pending(view.engine, cast(view.dtype), (view,), view.dtype, (*batch, *view.shape[-2:])))


def _matrix(view: View, start: int, batch_stride: int) -> Matrix | None:
    (rows, columns), (down, across) = view.shape[-2:], view.strides[-2:]
    if (across == 1 or columns == 1) and down >= columns:
        return Matrix(view.offset + start, down, batch_stride, False)
    if (down == 1 or rows == 1) and across >= rows:
        return Matrix(view.offset + start, across, batch_stride, True)
    if rows == 1 and across == 1:
        return Matrix(view.offset + start, columns, batch_stride, False)
    if columns == 1 and down == 1:
        return Matrix(view.offset + start, rows, batch_stride, True)
    return None


def _batch_axes(batch: Shape, left: View, right: View, out_step: int) -> list[tuple[int, Shape]]:
    """The fewest batch axes, each with its stride in both operands and the result. The longest is last."""
    if not batch:
        return [(1, (0, 0, out_step))]
    strides = [broadcast_strides(x.shape[:-2], x.strides[:-2], batch) for x in (left, right)]
    strides.append(tuple(unit * out_step for unit in c_strides(batch)))
    axes: list[tuple[int, Shape]] = []
    for extent, steps in zip(batch, zip(*strides, strict=True), strict=True):
        if extent == 1:
            continue
        if axes and axes[-1][1] == tuple(extent * step for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, steps))
    return sorted(axes) or [(1, (0, 0, out_step))]
