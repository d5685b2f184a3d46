"""Attention by generated kernels, which store no scores. The operands have been checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile._algorithms import tiled_attention as kernels
from fusile._algorithms.tiled_attention import Problem, stored_shape
from fusile._core import arguments, taping
from fusile._core.array import own
from fusile._core.primitive import Primitive, Result, Saved, bind, with_leading_axis
from fusile._fusion.evaluation import evaluate, origin, pending_copy
from fusile._fusion.graph import View
from fusile._fusion.layout import Shape, broadcast_strides, c_strides
from fusile._fusion.procedures import procedure
from fusile.nn._composed_attention import composed
from fusile.nn._operands import converted

#: With fewer queries, as in decoding, or fewer keys, the composed form fuses and most lanes would idle.
SHORTEST = 32

#: A CPU has only a vector's lanes to fill.
FEWEST_QUERIES_ON_A_CPU = 8

#: Fewer take less time to store than these kernels take to launch.
FEWEST_SCORES = 1 << 14


def suits_tiles(q: Array, k: Array, v: Array, mask: Array | None, scores: Shape) -> bool:
    """`scores` is their shape."""
    limits, (queries, keys), count = q._value.engine.limits, scores[-2:], math.prod(scores)
    if queries < (SHORTEST if limits.simt else FEWEST_QUERIES_ON_A_CPU) or keys < SHORTEST:
        return False
    if count < FEWEST_SCORES or queries > kernels.LONGEST or keys > kernels.LONGEST:
        return False
    if any(dt.kind(x.dtype) != "f" or not x.size for x in (q, k, v)):
        return False
    if any(x is not None and x.device != q.device for x in (k, v, mask)):
        return False
    return kernels.fits(limits, fs.result_type(q, k, v), int(q.shape[-1]), int(v.shape[-1]))


def tiled(q: Array, k: Array, v: Array, mask: Array | None, seeds: Array | None, **options: Any) -> Array:
    dtype, rank = fs.result_type(q, k, v), max(q.ndim, k.ndim, v.ndim)
    q, k, v = (converted(_with_axes(x, max(rank, 4)), dtype) for x in (q, k, v))
    batch = arguments.broadcast("attention", *[x.shape[:-3] for x in (q, k, v)])
    heads, shared = max(x.shape[-3] for x in (q, k, v)), max(k.shape[-3], v.shape[-3])
    shared = heads if shared % k.shape[-3] or shared % v.shape[-3] else shared
    operands = [_with_heads(x, batch, n) for x, n in ((q, heads), (k, shared), (v, shared))]
    operands += [_with_axes(x, q.ndim) for x in (mask, seeds) if x is not None]
    y, _ = bind(_forward, *operands, has_mask=mask is not None, **options)
    return y if y.ndim == rank else y.reshape(y.shape[-rank:]).copy()


def _with_axes(x: Array, rank: int) -> Array:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def _with_heads(x: Array, batch: Shape, heads: int) -> Array:
    shape, given = (*batch, heads, *x.shape[-2:]), x.shape[-3]
    if given not in (1, heads):
        x = fs.repeat(x, heads // given, -3)
    return x if x.shape == shape else fs.broadcast_to(x, shape)


def _in_rows(x: Array, leading: Shape, multiple: int) -> View:
    """Where `x` lies, with its leading axes broadcast.

    It is copied unless its rows are dense, and begin at that multiple of an element.
    """
    base, (shape, strides, offset) = origin(x._value)
    starts = [offset, *[step for n, step in zip(shape[:-1], strides, strict=False) if n > 1]]
    if (shape[-1] > 1 and strides[-1] != 1) or (multiple > 1 and any(step % multiple for step in starts)):
        shape = (*[n if step else 1 for n, step in zip(shape[:-1], strides, strict=False)], shape[-1])
        base = pending_copy(View(base, shape, strides, offset))
        strides, offset = c_strides(shape), 0
    return View(base, (*leading, *x.shape[-2:]), broadcast_strides(shape, strides, shape), offset)


def _lower(
    results: list[Result], *operands: Array, backward: bool, has_mask: bool, **options: Any
) -> list[Array]:
    q, _, v, *others = operands
    multiple = kernels.row_multiple(q._value.engine.limits, q.dtype, int(q.shape[-1]), int(v.shape[-1]))
    multiples = [1] * (len(others) - 2 * backward) + [multiple] * 2 * backward  # the last are `dy` and `y`
    views = [_in_rows(x, x.shape[:-2], multiple) for x in operands[:3]]
    views += [_in_rows(x, q.shape[:-2], n) for x, n in zip(others, multiples, strict=True)]
    # Heads that were split from the features are joined to them again with no copy.
    ways = [0 < x.strides[-3] < x.strides[-2] for x in views[:3]]
    ways = ways if backward else [ways[0], False]
    stored = [(stored_shape(x.shape, way), x.dtype) for x, way in zip(results, ways, strict=True)]
    variant = kernels.variant_for(views[0], views[2], views[3] if has_mask else None, options["rate"] > 0)
    evaluate([x.base for x in views])  # so that a model's layers all use the same plans
    launch = kernels.backward if backward else kernels.forward
    nodes = procedure(launch, views, stored, Problem(variant, tuple(ways), **options), dense=False)
    if backward:  # left pending, it would keep the operands to the end of the pass
        evaluate(nodes)
    return [own(x).swapaxes(-2, -3).copy() if way else own(x) for x, way in zip(nodes, ways, strict=True)]


def _infer_backward(*operands: Array, **params: Any) -> list[Result]:
    return [Result(x.shape, x.dtype) for x in operands[:3]]


def _infer_forward(q: Array, k: Array, v: Array, *others: Array, **params: Any) -> list[Result]:
    return [Result((*q.shape[:-1], v.shape[-1]), q.dtype), Result((*q.shape[:-1], 2), dt.widened(q.dtype))]


def _pullback(g: list[Array], wanted: Sequence[bool], saved: Saved, has_mask: bool, **options: Any) -> Any:
    """The kernels have no derivative of their gradients, and none in the mask. The composed form has."""
    operands, (y, notes) = saved.operands, saved.results
    if any(wanted[3:]) or taping.is_tracked(g[0], *operands):
        mask, seeds = operands[3] if has_mask else None, operands[-1] if options["rate"] else None

        def again(q: Array, k: Array, v: Array, mask: Array | None = mask) -> Array:
            return composed(q, k, v, mask, seeds, **options)

        grads = fs.vjp(again, *operands[: 3 + any(wanted[3:])])[1](g[0])
    else:
        grads = bind(_backward, *operands, notes, g[0], y, has_mask=has_mask, **options)
    return [*grads, *[None] * (len(operands) - len(grads))]


_forward = Primitive(
    "tiled attention",
    _infer_forward,
    partial(_lower, backward=False),
    _pullback,
    saves=("operands", "results"),
    depends_on="layouts",
    batch=with_leading_axis,
)
_backward = Primitive(
    "tiled attention gradients",
    _infer_backward,
    partial(_lower, backward=True),
    depends_on="layouts",
    batch=with_leading_axis,
)
