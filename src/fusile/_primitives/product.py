"""Matrix products: a fused reduction where the matrices are small or skinny, else batched BLAS."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

from fusile import _dtypes as dt
from fusile._algorithms import tiled_matmul
from fusile._algorithms.fused_matmul import few_rows, readers, sources
from fusile._compiler import ops
from fusile._core import arguments, filling, taping, views
from fusile._core.array import Array, own
from fusile._core.primitive import Primitive, Result, Saved, bind, lined_up
from fusile._dtypes import DType
from fusile._fusion.absorption import Pair
from fusile._fusion.evaluation import evaluate, origin, pending, pending_copy, through_copies
from fusile._fusion.graph import Node, Value, View, as_view
from fusile._fusion.layout import Layout, Shape, broadcast_strides, c_strides
from fusile._fusion.operations import DOT, FOLD_LIMIT, OperandWindow, Reduction, cast
from fusile._fusion.procedures import procedure
from fusile._fusion.schedules import Schedule, simt_blocks, simt_map
from fusile._integers import round_up
from fusile._primitives.resize import resized
from fusile._runtime import Engine, Gemm, Matrix, Memory
from fusile._runtime.engine import tf32_is_allowed
from fusile._runtime.protocol import NativeCall, Routine

#: Below this many multiplications, saving a launch by fusing beats anything that BLAS does better.
TINY = 1 << 22

#: Above this many multiplications a call, looping over a batch axis beats copying an operand.
LARGE = 1 << 28

#: From this many elements, a matrix that a product reads just once is computed on the way.
STREAMED = 1 << 16

#: From this many rows, a product with a few columns is a reduction on a GPU.
TALL = 1 << 10

#: Padding the operands pays from this many multiplications, if each element takes part in so many.
WORTH_PADDING, FEWEST_USES = 1 << 32, 512


def product(a: Array, b: Array, launched: bool = False) -> Array:
    """(..., m, k) times (..., k, n), where the leading axes broadcast. A large one may be `launched` now."""
    return _with_params(a, b, tf32_is_allowed.get(), launched)


def _with_params(a: Array, b: Array, tf32: bool, launched: bool) -> Array:
    params = {"tf32": tf32, "launched": launched}
    if a.ndim > 2 and b.ndim == 2:
        # One tall product is faster than a batch, and its gradient needs no batch of weights.
        tall = (math.prod(a.shape[:-1]), a.shape[-1])
        rows = a.reshape(tall) if taping.is_tracked(b) else views.reshaped_view(a, tall)
        if rows is not None:
            return bind(_product, rows, b, **params).reshape(*a.shape[:-1], b.shape[-1])
    return bind(_product, a, b, **params)


def _infer(a: Array, b: Array, **params: bool) -> Result:
    dtype = a.dtype if a.dtype is b.dtype else ops.result_type(a.dtype, b.dtype)
    return Result(_shape_of(a.shape, b.shape), dtype)


def _shape_of(left: Shape, right: Shape) -> Shape:
    batch = left[:-2]
    if batch != right[:-2]:
        batch = arguments.broadcast("matmul, in the batch axes", batch, right[:-2])
    return (*batch, left[-2], right[-1])


def _lower(result: Result, left: Array, right: Array, tf32: bool, launched: bool) -> Array:
    (shape, dtype, _), a, b = result, left._value, right._value
    (m, k), n = a.shape[-2:], shape[-1]
    if k == 0:
        return filling.full(a.engine, shape, dtype, 0)
    small = k <= FOLD_LIMIT and (min(m, n) <= FOLD_LIMIT or math.prod(shape) * k <= TINY)
    if small or min(m, n) == 1 or m * n <= FOLD_LIMIT:
        return own(_as_reduction(a, b, shape, dtype))
    if _is_skinny(a, n, dtype):
        return own(_as_reduction(a, _by_columns(b), shape, dtype))
    a, b = _converted(a, dtype), _converted(b, dtype)
    if dtype in dt.HALVES and min(m, n, k) >= FEWEST_USES and math.prod(shape) * k >= WORTH_PADDING:
        a, b = _with_even_rows(a, b)
    node = _as_gemm(a, b, _shape_of(a.shape, b.shape), tf32)
    if launched:
        evaluate([node])
    return resized(resized(own(node), len(shape) - 2, m), len(shape) - 1, n)


def _is_skinny(a: Value, n: int, dtype: DType) -> bool:
    """Whether it is many rows times a few columns, for which a library's tiles are mostly empty."""
    limits, (m, k) = a.engine.limits, a.shape[-2:]
    if not limits.simt or m < TALL or n * max(dtype.itemsize, 4) > simt_blocks.ROW_BYTES:
        return False
    if dtype in dt.HALVES and (unit := limits.half_row_multiple) > 1 and k % unit == n % unit == 0:
        return False  # tensor cores keep up with the memory
    return math.prod(a.shape) >= simt_map.LARGE and origin(a)[1][1][-1] == 1


def _by_columns(b: Value) -> Value:
    """A row's lanes then read neighbours, not one bank of many lines. A plain copy would be seen through."""
    base, (shape, strides, offset) = origin(b)
    if strides[-2] == 1 or b.dtype is dt.bool_:
        return b
    turned = View(base, (*shape[:-2], *shape[:-3:-1]), (*strides[:-2], *strides[:-3:-1]), offset)
    return own(
        pending(b.engine, ops.positive.resolve((b.dtype,)), (turned,), b.dtype, turned.shape)
    ).mT._value


def _pullback(g: Array, wanted: Sequence[bool], saved: Saved, **params: bool) -> list[Array | None]:
    """Left pending, a weight's gradient would keep its layer's input and cotangent to the end of the pass."""
    a, b = saved.operands
    return [product(g, b.mT, True) if wanted[0] else None, product(a.mT, g, True) if wanted[1] else None]


def _batch(
    primitive: Primitive, mapped: Sequence[bool], a: Array, b: Array, tf32: bool, launched: bool
) -> Array:
    if not mapped[0] and a.ndim == 2 and b.shape[-1] == 1:  # vectors become the rows of one matrix
        return _with_params(b.mT, a.mT, tf32, launched).mT
    a, b = lined_up(mapped, (a, b))
    return _with_params(a, b, tf32, launched)


_product = Primitive(
    "matmul", _infer, _lower, _pullback, ("other",), taping.Need.MEMORY, depends_on="layouts", batch=_batch
)


def _as_reduction(a: Value, b: Value, shape: Shape, dtype: DType) -> Node:
    k, wide = a.shape[-1], dt.widened(dtype)
    left, right = through_copies(a), through_copies(b)
    # An element that is read many times is not recomputed. A vector reads those of a matrix once.
    streamed = math.prod(shape) * k if math.prod(shape) > FOLD_LIMIT else 0
    evaluate([x.base for x in (left, right) if not STREAMED <= math.prod(x.shape) == streamed])
    rows = View(left.base, (*a.shape[:-1], 1, k), (*left.strides[:-1], 0, left.strides[-1]), left.offset)
    *leading, down, across = right.strides
    columns = View(right.base, (*b.shape[:-2], 1, shape[-1], k), (*leading, 0, across, down), right.offset)
    # Not through `pending`, which would store all the products of memory that foreign code can write.
    products = Node(a.engine, ops.multiply.resolve((wide, wide)), (rows, columns), wide, (*shape, k))
    return pending(a.engine, Reduction(DOT, (len(shape),), wide), (products,), dtype, shape)


def _as_gemm(a: Value, b: Value, shape: Shape, tf32: bool) -> Node:
    (first, left), (second, right) = origin(a), origin(b)
    operands = View(first, *left), View(second, *right)
    if _calls(a.dtype, left, right) is None:
        operands = _rearranged(a, b, shape)
    is_large = math.prod(shape) >= readers.SMALLEST
    is_streamed = math.prod(shape[:-1]) == shape[-2] <= few_rows.MOST and math.prod(b.shape) >= STREAMED
    # With its operands launched, a graph ends at each product. Then a model's layers all use the same plans.
    evaluate([view.base for view in operands[: 1 if is_streamed else 2]])
    (node,) = procedure(
        _multiply,
        operands,
        [(shape, a.dtype)],
        *(a.dtype, tf32),
        dense=False,
        natively=_natively,
        absorbs_reader=_with_reader if is_large else None,
        absorbs_source=_with_source if is_streamed else None,
    )
    return node


def _with_even_rows(a: Value, b: Value) -> tuple[Value, Value]:
    """Padded with zeros, so that the rows in memory of both and of the result suit tensor cores.

    At the odd size of a vocabulary, cuBLAS takes several times as long as these copies and the even product.
    """
    unit, (m, k), n = a.engine.limits.half_row_multiple, a.shape[-2:], b.shape[-1]
    a_is_turned, b_is_turned = (origin(x)[1][1][-1] != 1 for x in (a, b))
    m = round_up(m, unit) if a_is_turned else m
    k = round_up(k, unit) if b_is_turned or not a_is_turned else k
    return _padded(a, m, k, a_is_turned), _padded(b, k, round_up(n, unit), b_is_turned)


def _padded(value: Value, rows: int, columns: int, is_turned: bool) -> Value:
    if value.shape[-2:] == (rows, columns):
        return value
    x = own(pending_copy(value))
    x, rows, columns = (x.mT, columns, rows) if is_turned else (x, rows, columns)
    x = resized(resized(x, x.ndim - 2, rows), x.ndim - 1, columns)
    return (x.mT if is_turned else x)._value


def _natively(engine: Engine, left: Layout, right: Layout, dtype: DType, tf32: bool) -> NativeCall | None:
    (_, routine), *others = _routines(engine, dtype, left, right, tf32)
    return None if routine is None or others else routine.native


def _with_reader(pair: Pair, dtype: DType, tf32: bool) -> Schedule | None:
    (gemm, routine), *others = _routines(pair.engine, dtype, *pair.layouts, tf32)
    return None if others else readers.schedule(pair, gemm, has_library=routine is not None)


def _with_source(pair: Pair, dtype: DType, tf32: bool) -> Schedule | None:
    (gemm, _), *others = _routines(pair.engine, dtype, *pair.layouts, tf32)
    return None if others else sources.schedule(pair, gemm)


def _multiply(engine: Engine, a: OperandWindow, b: OperandWindow, dtype: DType, tf32: bool) -> list[Memory]:
    out, whole = engine.allocate(math.prod(_shape_of(a.layout[0], b.layout[0])) * dtype.itemsize), True
    for gemm, routine in _routines(engine, dtype, a.layout, b.layout, tf32):
        if routine is None:
            tiled_matmul.multiply(engine, gemm, out, a.memory, b.memory, whole)
        else:
            operands = [out, a.memory, b.memory]
            engine.call(routine, operands, operands[whole:], [out])
        whole = False
    return [out]


@lru_cache(maxsize=1024)
def _routines(
    engine: Engine, dtype: DType, left: Layout, right: Layout, tf32: bool
) -> list[tuple[Gemm, Routine | None]]:
    calls = [gemm._replace(tf32=tf32) for gemm in _calls(dtype, left, right) or ()]
    return [(gemm, engine.backend.routine(gemm)) for gemm in calls]


def _rearranged(a: Value, b: Value, shape: Shape) -> tuple[View, View]:
    """Copies what BLAS cannot read, and then, if it must, what is not one even batch."""
    left, right = _readable(a), _readable(b)
    if _calls(a.dtype, _layout(left), _layout(right)) is None:
        return _evenly_batched(left, shape[:-2]), _evenly_batched(right, shape[:-2])
    return left, right


@lru_cache(maxsize=1024)
def _calls(dtype: DType, left: Layout, right: Layout) -> list[Gemm] | None:
    """The products that make up the result. None if an operand needs copying, or they are many and small."""
    if not (_suits_blas(left) and _suits_blas(right)):
        return None
    shape = _shape_of(left[0], right[0])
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
        a, b, out = matrices
        calls.append(Gemm(dtype, count, m, n, k, a, b, out))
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
    return as_view(pending_copy(view, (*batch, *view.shape[-2:])))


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
