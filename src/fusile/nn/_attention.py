"""Attention. A mask is boolean, and True where a query may look at a key."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile import Array
from fusile._core import arguments, filling
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._core.recipes import repeatable
from fusile.nn._activations import softmax_as
from fusile.nn._layers import Dense
from fusile.nn._module import Module
from fusile.nn._operands import as_array, check_sizes, generator, layer_input, widened


@repeatable
def attention(q: Any, k: Any, v: Any, mask: Any = None, *, causal: bool = False) -> Array:
    """softmax(q @ k.mT / sqrt(d)) @ v, for q (..., queries, d), k (..., keys, d) and v (..., keys, e).

    `mask` broadcasts to (..., queries, keys). One with fewer axes is refused if its first could be the batch.
    With `causal` no query sees a later key, and the last query stands at the last key. A query that may see
    nothing gives zeros.
    """
    q = as_array(q)
    k, v = as_array(k, q), as_array(v, q)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            "attention: needs q (..., queries, d), k (..., keys, d) and v (..., keys, e), "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    q = q * (1 / math.sqrt(q.shape[-1]))
    dtype = q.dtype if q.dtype == k.dtype else fs.result_type(q, k)
    scores = bind(_wide_scores, q, k) if dtype == fs.float16 else q @ k.mT
    allowed = None if mask is None else _checked(as_array(mask, q), scores.shape)
    if causal:
        queries, keys = scores.shape[-2:]
        rows, columns = (filling.iota(q._value.engine, (count,), fs.int32) for count in (queries, keys))
        earlier = columns <= (rows if keys == queries else rows + (keys - queries))[:, None]
        allowed = earlier if allowed is None else allowed & earlier
    return softmax_as(dtype, scores, -1, allowed) @ v


def _infer_scores(q: Array, k: Array) -> Result:
    batch = arguments.broadcast("matmul, in the batch axes", q.shape[:-2], k.shape[:-2])
    return Result((*batch, q.shape[-2], k.shape[-2]), fs.float32)


def _lower_scores(result: Result, q: Array, k: Array) -> Array:
    """q @ k.mT in float32, from a float16 product that cannot overflow, as each query is shrunk first."""
    wide = widened(fs.stop_gradient(q))
    size = 1 + 2 * abs(wide).sum(-1, keepdims=True)
    shrunk = (wide * (1 / size)).astype(q.dtype)
    return (shrunk @ fs.stop_gradient(k).mT) * size


def _pull_scores(g: Array, wanted: Sequence[bool], saved: Saved) -> list[Array | None]:
    """That of the plain product. Through the steps above, cotangents would grow by `size` and overflow."""
    (q, k), g = saved.operands, g.astype(fs.float16)
    return [g @ k if wanted[0] else None, g.mT @ q if wanted[1] else None]


_wide_scores = Primitive(
    "attention scores", _infer_scores, _lower_scores, _pull_scores, saves=("other",), depends_on="shapes"
)


def _checked(mask: Array, shape: tuple[int, ...]) -> Array:
    if mask.dtype != fs.bool:
        raise TypeError(f"attention: the mask must be boolean, True where a query may look, not {mask.dtype}")
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or any(given not in (1, needed) for given, needed in pairs):
        raise ValueError(
            f"attention: a mask of shape {mask.shape} does not broadcast to the scores, {shape}."
            + (f" {_spelled_out(len(shape))}" if mask.ndim == 2 < len(shape) else "")
        )
    batch = shape[: max(1, len(shape) - 3)]  # of several leading axes, the last is the heads
    _refuse_ambiguous(mask.shape, batch, len(shape))
    return mask


def _refuse_ambiguous(mask: tuple[int, ...], batch: tuple[int, ...], rank: int) -> None:
    """Broadcasting lines a mask up with the last axes, even if its first was meant for the batch."""
    if 2 <= len(mask) < rank and mask[0] > 1 and mask[0] in batch[: rank - len(mask)]:
        per_head = "Write mask[:, None] if it is for each member, or mask[None] if it is for each head."
        raise ValueError(
            f"attention: the first axis of a mask of shape {mask} could be the batch, which is as long. "
            + (_spelled_out(rank) if len(mask) == 2 else per_head)
        )


def _spelled_out(rank: int) -> str:
    nones = "None, " * (rank - 2)
    return f"Write mask[:, {nones}:] for (batch, keys) padding, or mask[{nones}:, :] for (queries, keys)."


class MultiHeadAttention(Module):
    """Attention in `heads` equal parts of the features, between dense projections.

    Input (..., queries, size), output of the same shape. Parameters: those of the `Dense(size, size)` layers
    `query`, `key`, `value` and `output`.
    """

    def __init__(
        self, size: int, heads: int, *, bias: bool = True, dtype: Any = np.float32, rng: Any = None
    ) -> None:
        check_sizes(self, size=size, heads=heads)
        if size % heads:
            raise ValueError(f"MultiHeadAttention: heads={heads} must divide size={size}")
        rng = generator(rng)
        self.query, self.key, self.value, self.output = (
            Dense(size, size, bias=bias, dtype=dtype, rng=rng) for _ in range(4)
        )
        self.heads = heads

    def __call__(self, x: Any, context: Any = None, *, mask: Any = None, causal: bool = False) -> Array:
        """`x` (..., queries, size) attends to `context` (..., keys, size), by default to itself.

        `mask` broadcasts to (..., heads, queries, keys): to hide padding, pass `is_real[:, None, None, :]`.
        """
        weight = self.query.weight
        x = layer_input(type(self).__name__, x, weight, (..., "queries", len(weight)))
        context = (
            x
            if context is None
            else layer_input(type(self).__name__, context, weight, (..., "keys", len(weight)))
        )
        q, k, v = map(self._split, (self.query(x), self.key(context), self.value(context)))
        if 2 < np.ndim(mask) < max(q.ndim, k.ndim) and math.prod(np.shape(mask)[:-2]) > 1:
            raise ValueError(
                f"MultiHeadAttention: a mask of shape {np.shape(mask)} could be for each head or for each "
                "member of the batch. Give it all of (..., heads, queries, keys), as in mask[:, None]."
            )
        if np.ndim(mask) == 2 == max(x.ndim, context.ndim):  # `attention` would take the heads for a batch
            mask = as_array(mask, x)[None]
        y = attention(q, k, v, mask, causal=causal).swapaxes(-2, -3)
        return self.output(y.reshape(*y.shape[:-2], len(weight)))

    def _split(self, x: Array) -> Array:
        """(..., length, size) as (..., heads, length, size / heads)."""
        return x.reshape(*x.shape[:-1], self.heads, x.shape[-1] // self.heads).swapaxes(-2, -3)
