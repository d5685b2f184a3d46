"""Matrix products: a fused reduction where the matrices are small or skinny, else batched BLAS."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache, partial

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._dtypes import DType
from fusile._fusion import tiled_matmul
from fusile._fusion.evaluation import evaluate, locate, origin, pending, through_copies
from fusile._fusion.graph import Constant, Node, Value, View, as_view, lock, stored
from fusile._fusion.layout import Layout, Shape, broadcast_strides, c_strides
from fusile._fusion.operations import DOT, FOLD_LIMIT, Reduction, cast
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
    with lock:  # no write may come between finding the operands' memory and reading it
        if small or min(m, n) == 1 or m * n <= FOLD_LIMIT:
            return _as_reduction(a, b, shape, dtype)
        if a.dtype is not b.dtype:
            a, b = _converted(a, dtype), _converted(b, dtype)
        return _as_gemm(a, b, shape)


def _as_reduction(a: Value, b: Value, shape: Shape, dtype: DType) -> Node:
    left, right = locate([a, b])  # each element is read many times, so it is not recomputed
    k, wide = a.shape[-1], dt.widened(dtype)
    rows = View(left.base, (*a.shape[:-1], 1, k), (*left.strides[:-1], 0, left.strides[-1]), left.offset)
    *leading, down, across = right.strides
    columns = View(right.base, (*b.shape[:-2], 1, shape[-1], k), (*leading, 0, across, down), right.offset)
    # Not through `pending`, which would store all the products of memory that foreign code can write.
    products = Node(a.engine, ops.multiply.resolve((wide, wide)), (rows, columns), wide, (*shape, k))
    return pending(a.engine, Reduction(DOT, (len(shape),), wide, k), (products,), dtype, shape)


def _as_gemm(a: Value, b: Value, shape: Shape) -> Node:
    engine, dtype = a.engine, a.dtype
    (first, left), (second, right) = origin(a), origin(b)
    calls = _calls(dtype, shape, left, right)
    if calls is None:
        first, second, calls = _rearranged(a, b, shape)
    if first.memory is None or second.memory is None:
        evaluate([first, second])
    assert first.memory is not None and second.memory is not None

    out = engine.allocate(math.prod(shape) * dtype.itemsize)
    multiply = engine.gemm if dtype in engine.limits.blas else partial(tiled_matmul.multiply, engine)
    for gemm in calls:
        multiply(gemm, out, first.memory, second.memory, gemm is calls[0])
    return stored(out, dtype, shape)


def _rearranged(a: Value, b: Value, shape: Shape) -> tuple[Node, Node, list[Gemm]]:
    """Copies what BLAS cannot read, and then, if it must, what is not one even batch."""
    left, right = _readable(a), _readable(b)
    if _calls(a.dtype, shape, _layout(left), _layout(right)) is None:
        left, right = _evenly_batched(left, shape[:-2]), _evenly_batched(right, shape[:-2])
    calls = _calls(a.dtype, shape, _layout(left), _layout(right))
    assert calls is not None
    return left.base, right.base, calls


@lru_cache(maxsize=1024)
def _calls(dtype: DType, shape: Shape, left: Layout, right: Layout) -> list[Gemm] | None:
    """The products that make up the result. None if an operand needs copying, or they are many and small."""
    if not (_suits_blas(left) and _suits_blas(right)):
        return None
    (m, n), k = shape[-2:], left[0][-1]
    layouts = [left, right, (shape, c_strides(shape), 0)]
    *looped, (count, steps) = _batch_axes(shape[:-2], layouts)
    if looped and count * m * n * k < LARGE:
        return None
    calls = []
    for index in itertools.product(*[range(extent) for extent, _ in looped]):
        matrices = []
        for x, (extents, strides, offset) in enumerate(layouts):
            start = offset + sum(i * along[x] for i, (_, along) in zip(index, looped, strict=True))
            leading, transposed = _orientation(extents[-2:], strides[-2:]) or (0, False)
            matrices.append(Matrix(start, leading, steps[x], transposed))
        calls.append(Gemm(dtype, count, m, n, k, *matrices))
    return calls


def _layout(view: View) -> Layout:
    return view.shape, view.strides, view.offset


def _converted(value: Value, dtype: DType) -> Value:
    return value if value.dtype is dtype else pending(value.engine, cast(dtype), (value,), dtype, value.shape)


def _suits_blas(layout: Layout) -> bool:
    shape, strides, _ = layout
    return min(strides) >= 0 and _orientation(shape[-2:], strides[-2:]) is not None


def _readable(value: Value) -> View:
    """An operand at its source or in its own node, if BLAS can read it there; else a copy."""
    source = through_copies(value)
    for view in (source, as_view(value)):
        if _suits_blas(_layout(view)):
            return view
    return _dense(source, value.shape[:-2])


def _evenly_batched(view: View, batch: Shape) -> View:
    return view if len(_batch_axes(batch, [_layout(view)])) == 1 else _dense(view, batch)


def _dense(view: View, batch: Shape) -> View:
    return as_view(pending(view.engine, cast(view.dtype), (view,), view.dtype, (*batch, *view.shape[-2:])))


def _orientation(shape: Shape, strides: Shape) -> tuple[int, bool] | None:
    """The leading dimension of a matrix that BLAS can read, and whether it is transposed."""
    (rows, columns), (down, across) = shape, strides
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return max(down, columns), False
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return max(across, rows), True
    return None


def _batch_axes(batch: Shape, layouts: list[Layout]) -> list[tuple[int, Shape]]:
    """The fewest batch axes, each with its stride in every layout. The longest is last."""
    strides = [broadcast_strides(shape[:-2], strides[:-2], batch) for shape, strides, _ in layouts]
    axes: list[tuple[int, Shape]] = []
    for extent, steps in zip(batch, zip(*strides, strict=True), strict=True):
        if extent == 1:
            continue
        if axes and axes[-1][1] == tuple(extent * step for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, steps))
    return sorted(axes) or [(1, (0,) * len(layouts))]
