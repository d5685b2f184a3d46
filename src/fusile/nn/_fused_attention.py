"""Attention by a device's library, which stores no scores.

A library makes a plan for each shape, so lengths are padded to one of a few. The masks and the padding become
one *bias*, which is added to the scores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile._algorithms import steep_attention
from fusile._algorithms.tiled_attention import as_a_library
from fusile._core import taping
from fusile._core.primitive import Primitive, Result, Saved, all_mapped, bind
from fusile._fusion.graph import View, as_view
from fusile._fusion.layout import Shape
from fusile._integers import power_below, round_up
from fusile._primitives import routines, strided
from fusile._primitives.resize import resized
from fusile._runtime.protocol import Attention
from fusile.nn._activations import lead
from fusile.nn._composed_attention import earlier_keys, mixed, weights
from fusile.nn._operands import converted

#: With fewer queries, as in decoding, or fewer keys, the scores are hardly larger than the operands.
SHORTEST = 64

#: Fewer take no longer to store than a library takes to call, and are not worth a plan.
FEWEST_SCORES = 1 << 20

#: Padding takes several more launches.
FEWEST_PADDED_SCORES = 1 << 25

#: A bias this far below the best of its row hides a key. Left finite, its rounding errors could overflow.
HIDDEN = -(2.0**26)


def by_library(q: Array, k: Array, v: Array, mask: Array | None, causal: bool, scale: float) -> Array | None:
    """None where the device has no library, or that would not pay."""
    if k.ndim != q.ndim or k.shape != v.shape or k.shape[:-3] != q.shape[:-3] or not _suits(q, k, v, scale):
        return None
    if q.ndim <= 4:
        return _fused(q, k, v, mask, causal, scale)
    # Keys that broadcast along the last leading axis serve groups of heads, which the axis before it counts.
    split = q.ndim - (4 if k.shape[-3] == 1 else 3)

    def merged(x: Array) -> Array:
        parts = x.shape[:split], x.shape[split:-2]
        return x.reshape(*map(math.prod, parts), *x.shape[-2:])

    if mask is not None:
        mask = mask[(None,) * (q.ndim - mask.ndim)]
        parts = slice(split), slice(split, -2)
        leading = [(q if math.prod(mask.shape[part]) > 1 else mask).shape[part] for part in parts]
        mask = merged(fs.broadcast_to(mask, (*leading[0], *leading[1], *mask.shape[-2:])))
    return _fused(merged(q), merged(k), merged(v), mask, causal, scale).reshape(q.shape).copy()


def _suits(q: Array, k: Array, v: Array, scale: float) -> bool:
    (queries, width), keys = q.shape[-2:], k.shape[-2]
    if not (
        q.dtype is k.dtype is v.dtype and q.dtype.itemsize == 2 and queries >= SHORTEST and keys >= SHORTEST
    ):
        return False
    if not (0 < scale < math.inf and width > 0 and routines.is_offered(Attention(q.dtype, int(width)), q)):
        return False
    is_padded = (_padded_length(queries), _padded_length(keys)) != (queries, keys)
    return (
        q.device == k.device == v.device
        and math.prod(q.shape[:-1]) * keys >= (FEWEST_PADDED_SCORES if is_padded else FEWEST_SCORES)
        and (q.ndim == 2 or 0 < k.shape[-3] <= q.shape[-3])
    )


def _fused(q: Array, k: Array, v: Array, mask: Array | None, causal: bool, scale: float) -> Array:
    shape, (queries, keys) = q.shape, (q.shape[-2], k.shape[-2])
    rows, columns, may_hide = _padded_length(queries), _padded_length(keys), mask is not None
    if causal and (queries != keys or (mask is not None and mask.dtype != dt.bool_)):
        earlier, causal = earlier_keys(q, queries, keys), False
        mask = (
            earlier
            if mask is None
            else fs.where(earlier, mask, False if mask.dtype == dt.bool_ else -math.inf)
        )
    if mask is None and columns != keys and not causal:
        mask = fs.ones(keys, dt.bool_, device=q.device)
    is_batch = (
        q.ndim == 3 and q.shape[0] == k.shape[0]
    )  # one plan serves many batches, but one count of heads
    q, k, v = (_with_four_axes(x, is_batch) for x in (q, k, v))
    mask = None if mask is None else _with_four_axes(mask, is_batch)
    if mask is not None and may_hide:
        k = _without_hidden(k, mask)
    operands = [resized(x, 2, n) for x, n in ((q, rows), (k, columns), (v, columns))]
    if mask is not None:
        bias = _bias(mask, q.dtype)
        bias = resized(fs.broadcast_to(bias, (*bias.shape[:-1], keys)), 3, columns, -math.inf)
        operands.append(bias if bias.shape[-2] == 1 else resized(bias, 2, rows))
    y, _ = bind(_forward, *operands, causal=bool(causal), scale=scale)
    y = resized(y, 2, queries)
    return y if y.ndim == len(shape) else y.reshape(shape).copy()


def _padded_length(n: int) -> int:
    """At most eight from one power of two to the next."""
    return round_up(n, max(steep_attention.BLOCK, power_below(n) // 8))


def _with_four_axes(x: Array, is_batch: bool) -> Array:
    if is_batch and x.ndim == 3:
        return x[:, None]
    return x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]


def _without_hidden(k: Array, mask: Array) -> Array:
    """Zeros for the keys that no query sees. Unused room may hold NaNs, which no bias could hide."""
    is_seen = mask if mask.dtype == dt.bool_ else mask != -math.inf
    is_seen = is_seen[:, :, 0] if mask.shape[2] == 1 else is_seen.any(2)
    if is_seen.shape[1] not in (1, k.shape[1]):
        is_seen = is_seen.reshape(is_seen.shape[0], k.shape[1], -1, is_seen.shape[2]).any(2)
    order = _order(as_view(k._value))  # so that it shares a kernel with whatever makes the others
    return fs.where(is_seen[..., None].transpose(order), k.transpose(order), 0).transpose(order)


def _bias(mask: Array, dtype: Any) -> Array:
    """The best of each row is 0. The logarithm of a row's sum would lose its digits beside a large bias."""
    if mask.dtype == dt.bool_:
        return fs.where(mask, 0, fs.full((), -math.inf, dtype, device=mask.device))
    bias = converted(mask, dt.float32)
    behind = lead(bias, fs.stop_gradient(bias).max(-1, keepdims=True))
    return fs.where((bias == -math.inf) | (behind < HIDDEN), -math.inf, behind)


def _order(x: View) -> Shape:
    """Heads that were split from the features are joined to them again with no copy."""
    return (0, 2, 1, 3) if x.strides[1] < x.strides[2] else (0, 1, 2, 3)


def _lower_forward(results: list[Result], *operands: Array, causal: bool, scale: float) -> list[Array]:
    views, (y, logarithms) = [strided.in_rows(x) for x in operands], results
    spec = Attention(y.dtype, int(y.shape[-1]), causal, scale, len(operands) > 3)
    return strided.call(spec, views, [(y, _order(views[0])), (logarithms, (0, 1, 2, 3))], False, as_a_library)


def _lower_backward(results: list[Result], *operands: Array, causal: bool, scale: float) -> list[Array]:
    views, q = [strided.in_rows(x) for x in operands], operands[0]
    spec = Attention(q.dtype, int(q.shape[-1]), causal, scale, len(operands) > 6, backward=True)
    placed = [(result, _order(x)) for result, x in zip(results, views, strict=False)]
    return strided.call(spec, views, placed, True, as_a_library, steep_attention.backward)


def _infer_forward(q: Array, *others: Array, **params: Any) -> list[Result]:
    return [Result(q.shape, q.dtype), Result((*q.shape[:-1], 1), dt.float32)]


def _infer_backward(*operands: Array, **params: Any) -> list[Result]:
    return [Result(x.shape, x.dtype) for x in operands[:3]]


def _pullback(g: list[Array], wanted: Sequence[bool], saved: Saved, causal: bool, scale: float) -> Any:
    """The library has no derivative of its gradients, and none in the bias. The composed form has."""
    operands, (y, logarithms) = saved.operands, saved.results
    if any(wanted[3:]) or taping.is_tracked(g[0], *operands):

        def composed(q: Array, k: Array, v: Array, bias: Array | None = None) -> Array:
            return mixed(weights(q, k, bias, causal, scale), v)

        return fs.vjp(composed, *operands)[1](g[0])
    q, k, v, *bias = operands
    bias = [fs.broadcast_to(x, (*x.shape[:2], q.shape[2], k.shape[2])) for x in bias]
    grads = bind(_backward, q, k, v, *bias, y, logarithms, g[0], causal=causal, scale=scale)
    return [*grads, *[None for _ in bias]]


def _batch(primitive: Primitive, mapped: Sequence[bool], *operands: Array, **params: Any) -> list[Array]:
    """The members join the batch axis. A bias that all of them share stays as it is."""
    wholes = all_mapped(mapped, operands)
    leading = wholes[0].shape[:2]
    merged = [fs.broadcast_to(x, (*leading, *x.shape[2:])).reshape(-1, *x.shape[2:]) for x in wholes]
    if len(operands) in (4, 7) and not mapped[3] and len(operands[3]) == 1:
        merged[3] = operands[3]
    return [x.reshape(*leading, *x.shape[1:]) for x in bind(primitive, *merged, **params)]


_forward = Primitive(
    "attention",
    _infer_forward,
    _lower_forward,
    _pullback,
    saves=("operands", "results"),
    depends_on="layouts",
    batch=_batch,
)
_backward = Primitive(
    "attention gradients", _infer_backward, _lower_backward, depends_on="layouts", batch=_batch
)
