"""Reductions of sliding windows, whose gradients store no windows either.

Where windows overlap, each element of the gradient gathers from those that cover it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms.groups import position_type
from fusile._compiler import ops
from fusile._compiler.builder import Builder
from fusile._compiler.op import own_op
from fusile._compiler.scalar import Scalar
from fusile._core import taping
from fusile._core.array import Array, own
from fusile._core.elementwise import apply, as_dtype
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._dtypes import DType
from fusile._fusion.evaluation import evaluate, pending
from fusile._fusion.graph import Constant, Operand, Table, lock
from fusile._fusion.layout import Shape
from fusile._fusion.operations import FOLD_LIMIT, Special
from fusile._fusion.procedures import dense_node
from fusile._integers import ceil_div
from fusile._primitives.windows import Sliding, padded, windows
from fusile.nn._magnitudes import mean
from fusile.nn._operands import widened


def greatest(x: Array, sliding: Sliding) -> Array:
    if not sliding.overlaps:
        return _greatest_of(x, sliding, -math.inf)
    return bind(_greatest, padded(x, sliding, -math.inf), sliding=sliding.unpadded)


def average(x: Array, sliding: Sliding) -> Array:
    if not sliding.overlaps:
        return _average_of(x, sliding)
    return bind(_average, padded(x, sliding, 0), sliding=sliding.unpadded)


def _greatest_of(x: Array, sliding: Sliding, fill: float = 0) -> Array:
    return windows(x, sliding, fill).max(_within(sliding))


def _average_of(x: Array, sliding: Sliding) -> Array:
    return as_dtype(mean(windows(x, sliding), _within(sliding)), x.dtype)


def _within(sliding: Sliding) -> Shape:
    return tuple(range(-len(sliding.size), 0))


def _hits(x: Array, extremes: Array, sliding: Sliding) -> Array:
    """Where each window holds its extreme."""
    return windows(x, sliding) == extremes.reshape(*extremes.shape, *[1] * len(sliding.size))


def _share_among_extremes(g: Array, wanted: Sequence[bool], saved: Saved, sliding: Sliding) -> list[Array]:
    """Elements that tie share the gradient evenly."""
    x, extremes = map(taping.untracked, (*saved.operands, *saved.results))
    shares = g / _hits(x, extremes, sliding).sum(_within(sliding), dt.widened(x.dtype))
    spare = sliding.spare(x.shape)
    return [bind(_covering_sum, shares, x, extremes, sliding=sliding, spare=spare, dtype=g.dtype)]


def _share_evenly(g: Array, wanted: Sequence[bool], saved: Saved, sliding: Sliding) -> list[Array]:
    shares = widened(g) / math.prod(sliding.size)
    return [bind(_covering_sum, shares, sliding=sliding, spare=sliding.spare(saved.shapes[0]), dtype=g.dtype)]


def _pool(name: str, reduce: Callable[[Array, Sliding], Array], **rules: Any) -> Primitive:
    def infer(x: Array, sliding: Sliding) -> Result:
        return Result((*x.shape[:2], *sliding.positions(x.shape)), x.dtype)

    def lower(result: Result, x: Array, sliding: Sliding) -> Array:
        return reduce(taping.untracked(x), sliding)

    return Primitive(name, infer, lower, depends_on="shapes", **rules)


_greatest = _pool("max pool", _greatest_of, pullback=_share_among_extremes, saves=("operands", "results"))
_average = _pool("average pool", _average_of, pullback=_share_evenly)


# For each element, the sum of the shares of the windows that cover it. Given the elements and the windows'
# extremes, only the windows count whose extreme it is.


def _infer_sum(shares: Array, *compared: Array, sliding: Sliding, spare: Shape, dtype: DType) -> Result:
    return Result((*shares.shape[:2], *sliding.extents(shares.shape[2:], spare)), dtype)


def _lower_sum(result: Result, shares: Array, *compared: Array, sliding: Sliding, **params: Any) -> Array:
    """It is launched now. Fused into a norm's reductions, it would be computed twice and take far longer."""
    engine, shape, index = shares._value.engine, result.shape, position_type(math.prod(result.shape))

    def places(start: int, stop: int) -> Operand:
        return pending(engine, Special.IOTA, (), index, (*shape[start:stop], *[1] * (len(shape) - stop)))

    with lock:  # no write may come between finding the memory and becoming its reader
        tables = [dense_node(x._value) for x in (shares, *compared[1:])]
        evaluate(tables)
        args = [Table(tables[0]), places(0, 2)]
        for axis in range(2, len(shape)):
            args += [places(axis, axis + 1), Constant(shares.shape[axis], index)]
        if compared:
            args += [compared[0]._value, Table(tables[1])]
        op = _gathered(size=sliding.size, stride=sliding.stride, dtype=result.dtype)
        node = pending(engine, op, tuple(args), result.dtype, shape)
    evaluate([node])
    return own(node)


@own_op("unpool", cost=48)
def _gathered(
    b: Builder, shares: Any, plane: Scalar, *rest: Any, size: Shape, stride: Shape, dtype: DType
) -> Scalar:
    """Each axis has the element's place and its count of windows. The element and extremes may follow."""
    total, reach = b.variable(0, shares.dtype, "total"), tuple(map(ceil_div, size, stride))

    def add(*steps_back: Scalar | int) -> None:
        window, covers = plane, b.constant(True, dt.bool_)
        for place, count, n, step, back in zip(rest[::2], rest[1::2], size, stride, steps_back, strict=False):
            if n == step == 1:
                window = window * count + place
                continue
            position = b.primitive("div", place, step) - back
            covers = covers & (position >= 0) & (position < count) & (place - position * step < n)
            window = window * count + b.minimum(b.maximum(position, 0), count - 1)
        if len(rest) > 2 * len(size):
            covers = covers & (rest[-2] == rest[-1][window.astype(b.index)])
        total.set(total + b.select(covers, shares[window.astype(b.index)], 0))

    if math.prod(reach) <= FOLD_LIMIT:
        for steps_back in itertools.product(*map(range, reach)):
            add(*steps_back)
    else:
        with ExitStack() as loops:
            add(*[loops.enter_context(b.range(0, n)).astype(plane.dtype) for n in reach])
    return total.get().astype(dtype)


def _pull_sum(g: Array, wanted: Sequence[bool], saved: Saved, sliding: Sliding, **params: Any) -> list[Array]:
    parts, (_, *compared) = windows(g, sliding), saved.operands
    if compared:
        parts = apply(ops.where, _hits(compared[0], compared[1], sliding), parts, 0)
    return [parts.sum(_within(sliding), dt.widened(g.dtype))]


_covering_sum = Primitive("unpool", _infer_sum, _lower_sum, _pull_sum, ("operands",), depends_on="layouts")
