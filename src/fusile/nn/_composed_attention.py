"""Attention as two products and a softmax, for any device and dtype. The operands have been checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile._algorithms.tiled_attention import cut
from fusile._algorithms.tiled_attention.passes import chance
from fusile._core import arguments, filling, taping
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._dtypes import DType
from fusile.nn._activations import softmax_as
from fusile.nn._operands import converted, wide_dtype, widened


def composed(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    seeds: Array | None,
    causal: bool,
    scale: float,
    rate: float,
) -> Array:
    """For dropout, `seeds` has a row for each head, with a word for each query and then for each key."""
    kept, queries = weights(q, k, mask, causal, scale), q.shape[-2]
    if seeds is not None:
        chances = chance(seeds[..., :queries].mT, seeds[..., queries:])
        kept = fs.where(chances >= cut(rate), kept * (1 / (1 - rate)), 0)
    return mixed(kept, v)


def weights(q: Array, k: Array, mask: Array | None, causal: bool, scale: float) -> Array:
    """Of shape (..., heads, queries, keys)."""
    shrinks = abs(scale) <= 1  # otherwise the scaled queries might overflow
    q = q * (scale if shrinks else 1.0)
    dtype = q.dtype if q.dtype == k.dtype else fs.result_type(q, k)
    if q.shape[-2] == 1:
        scores = _by_head(_single_scores, q, k)
    else:
        screens = mask is not None and taping.is_tracked(q)
        guarded = partial(bind, _scores, dtype=dtype, screens=screens)
        scores = _by_head(guarded if screens or dtype == dt.float16 else _plain_scores, q, k)
    scores = scores if shrinks else widened(scores) * scale

    allowed = mask
    if allowed is not None and allowed.dtype != dt.bool_:
        bias = converted(allowed, wide_dtype(dtype))
        scores, allowed = scores + bias, bias != -math.inf
    queries, keys = scores.shape[-2:]
    if causal:
        earlier = earlier_keys(q, queries, keys)
        allowed = earlier if allowed is None else allowed & earlier
    return softmax_as(dtype, scores, -1, allowed) if keys else converted(scores, dtype)


def earlier_keys(beside: Array, queries: int, keys: int) -> Array:
    """What each query sees, if the last one stands at the last key."""
    rows, columns = (filling.iota(beside._value.engine, (count,), dt.int32) for count in (queries, keys))
    return columns <= (rows if keys == queries else rows + (keys - queries))[:, None]


def mixed(weights: Array, v: Array) -> Array:
    return _by_head(fs.matmul, weights, v)


def _by_head(product: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """`product(x, y)`, in which a head of `y` may serve a group of those of `x` without being repeated."""
    if min(x.ndim, y.ndim) < 3 or not 0 < y.shape[-3] < x.shape[-3]:
        return product(x, y)
    (*batch, heads, rows, width), groups = x.shape, y.shape[-3]
    if rows == 1:  # products with one row are reductions, which fuse and broadcast
        z = product(x.reshape(*batch, groups, heads // groups, 1, width), y[..., None, :, :])
        return z.reshape(*z.shape[:-4], heads, 1, z.shape[-1])
    z = product(x.reshape(*batch, groups, heads // groups * rows, width), y)
    return z.reshape(*z.shape[:-3], heads, rows, z.shape[-1])


def _plain_scores(q: Array, k: Array) -> Array:
    return q @ k.mT


def _single_scores(q: Array, k: Array) -> Array:
    """Of one query, in at least float32. Unlike a product, this need not launch the query first."""
    return (widened(q)[..., None, :] * widened(k)[..., None, :, :]).sum(-1)


def _infer_scores(q: Array, k: Array, dtype: DType, screens: bool) -> Result:
    batch = arguments.broadcast("matmul, in the batch axes", q.shape[:-2], k.shape[:-2])
    return Result((*batch, q.shape[-2], k.shape[-2]), dt.float32 if dtype == dt.float16 else dtype)


def _lower_scores(result: Result, q: Array, k: Array, dtype: DType, screens: bool) -> Array:
    """q @ k.mT. A float16 product gives float32 and cannot overflow, as each query is shrunk first."""
    q, k = fs.stop_gradient(q), fs.stop_gradient(k)
    if dtype != dt.float16:
        return _plain_scores(q, k).copy()  # the product may be a view
    wide = widened(q)
    size = 1 + 2 * abs(wide).sum(-1, keepdims=True)
    return _plain_scores((wide * (1 / size)).astype(q.dtype), k) * size


def _pull_scores(
    g: Array, wanted: Sequence[bool], saved: Saved, dtype: DType, screens: bool
) -> list[Array | None]:
    """That of the plain product. Through the steps above, cotangents would grow by `size` and overflow.

    A hidden key may hold anything, which a cotangent of 0 would not cancel. So it `screens` them.
    """
    q, k = saved.operands
    g = converted(g, dtype)
    k = fs.where(fs.isfinite(k), k, 0) if screens else k
    return [g @ k if wanted[0] else None, g.mT @ q if wanted[1] else None]


_scores = Primitive(
    "attention scores", _infer_scores, _lower_scores, _pull_scores, saves=("other",), depends_on="shapes"
)
