"""Reductions over any axes. Each is one pending node, which absorbs the expression that feeds it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms import scaled_product
from fusile._compiler import ops
from fusile._core import filling, views
from fusile._core.array import Array, own
from fusile._core.elementwise import apply, as_dtype, converted
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._core.recipes import repeatable
from fusile._dtypes import DType
from fusile._fusion import operations
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import Constant
from fusile._fusion.layout import Shape
from fusile._fusion.operations import Reducer, Reduction, cast
from fusile._primitives.concat import concat

#: How many factors the derivative of a product takes at a time.
_BLOCK = 8


@repeatable
def reduce(reducer: Reducer, x: Array, axes: Shape, keepdims: bool, dtype: DType | None = None) -> Array:
    """The reduction of `x`, converted to `dtype` first. The axes rise."""
    dtype = x.dtype if dtype is None else dtype
    return bind(_PRIMITIVES[reducer], x, axes=axes, keepdims=keepdims, dtype=dtype)


@lru_cache(maxsize=1024)
def _geometry(shape: Shape, axes: Shape) -> tuple[Shape, Shape, int]:
    """The shape with the axes dropped and with them kept, and the elements in each result."""
    dropped = tuple(extent for axis, extent in enumerate(shape) if axis not in axes)
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
    return dropped, kept, math.prod(shape[axis] for axis in axes)


def _infer(reducer: Reducer, x: Array, axes: Shape, keepdims: bool, dtype: DType) -> Result:
    dropped, kept, length = _geometry(x.shape, axes)
    if not length and not isinstance(reducer.neutral, int):
        raise ValueError(f"{reducer.name}: there are no elements along axis {axes} of shape {x.shape}")
    return Result(kept if keepdims else dropped, dt.int64 if reducer.indexed else dtype)


def _lower(reducer: Reducer, result: Result, x: Array, axes: Shape, keepdims: bool, dtype: DType) -> Array:
    value, shape = x._value, result.shape
    length = _geometry(value.shape, axes)[2]
    if not length:
        node = pending(value.engine, cast(dtype), (Constant(int(reducer.neutral), dtype),), dtype, shape)
    elif reducer is operations.PROD and length > operations.FOLD_LIMIT and dt.kind(dtype) == "f":
        node = scaled_product.product(value, axes, length, dtype, shape)
    else:
        reduction = Reduction(reducer, axes, dt.widened(dtype))
        node = pending(value.engine, reduction, (value,), result.dtype, shape)
    return own(node, True)


def _with_axes(x: Array, saved: Saved, axes: Shape) -> Array:
    """A result or its cotangent, made to broadcast against the operand."""
    kept = _geometry(saved.shapes[0], axes)[1]
    return x if x.shape in ((), kept) else x.reshape(kept)


def _spread(g: Array, wanted: Sequence[bool], saved: Saved, axes: Shape, **params: object) -> list[Array]:
    return [converted(_with_axes(g, saved, axes), g.dtype, saved.shapes[0])]


def _share_among_extremes(
    g: Array, wanted: Sequence[bool], saved: Saved, axes: Shape, **params: object
) -> list[Array]:
    """Elements that tie share the gradient evenly."""
    (x,), (extreme,) = saved.operands, saved.results
    hits = x == _with_axes(extreme, saved, axes)
    count = hits.sum(axes, dt.widened(x.dtype), keepdims=True)
    return [apply(ops.where, hits, _with_axes(g, saved, axes) / count, 0)]


def _times_the_others(
    g: Array, wanted: Sequence[bool], saved: Saved, axes: Shape, **params: object
) -> list[Array]:
    (x,) = saved.operands
    last = range(x.ndim - len(axes), x.ndim)
    moved = views.moved(as_dtype(x, dt.widened(g.dtype)), axes, last)
    lines = moved.reshape(*moved.shape[: last.start], math.prod(moved.shape[last.start :]))
    others = views.moved(_product_of_others(lines).reshape(moved.shape), last, axes)
    return [apply(ops.chain, _with_axes(g, saved, axes), others)]


def _product_of_others(x: Array) -> Array:
    """Along the last axis. Nothing is divided out, so it is right to every order, with zeros too."""
    *lines, length = x.shape
    if length <= _BLOCK:
        place = filling.iota(x._value.engine, (length,), dt.int32)
        return apply(ops.where, place[:, None] == place, 1, x[..., None, :]).prod(-1)
    if spare := -length % _BLOCK:
        x = concat([x, filling.full(x._value.engine, (*lines, spare), x.dtype, 1)], len(lines))
    blocks = x.reshape(*lines, x.shape[-1] // _BLOCK, _BLOCK)
    others = _product_of_others(blocks) * _product_of_others(blocks.prod(-1))[..., None]
    return others.reshape(x.shape)[..., :length]


def _reduction(reducer: Reducer, **rules: Any) -> tuple[Reducer, Primitive]:
    infer, lower = partial(_infer, reducer), partial(_lower, reducer)
    return reducer, Primitive(reducer.name, infer, lower, depends_on="shapes", **rules)


_PRIMITIVES = dict(
    [
        _reduction(operations.SUM, pullback=_spread),
        _reduction(operations.PROD, pullback=_times_the_others, saves=("operands",)),
        _reduction(operations.MIN, pullback=_share_among_extremes, saves=("operands", "results")),
        _reduction(operations.MAX, pullback=_share_among_extremes, saves=("operands", "results")),
        *map(_reduction, (operations.ANY, operations.ALL, operations.ARGMIN, operations.ARGMAX)),
    ]
)
