"""Attention. A mask is boolean, and True where a query may look at a key."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile import Array
from fusile.nn._activations import softmax
from fusile.nn._layers import Dense
from fusile.nn._module import Module
from fusile.nn._operands import as_array, check_sizes, generator, layer_input


def attention(q: Any, k: Any, v: Any, mask: Any = None, *, causal: bool = False) -> Array:
    """softmax(q @ k.mT / sqrt(d)) @ v, for q (..., queries, d), k (..., keys, d) and v (..., keys, e).

    `mask` broadcasts to (..., queries, keys). With `causal` no query sees a later key, and the last query
    stands at the last key. A query that may see nothing gives zeros.
    """
    q = as_array(q)
    k, v = as_array(k, q), as_array(v, q)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            "attention: needs q (..., queries, d), k (..., keys, d) and v (..., keys, e), "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    scores = (q * (1 / math.sqrt(q.shape[-1]))) @ k.mT  # scaled first, or float16 might overflow
    allowed = None if mask is None else _checked(as_array(mask, q), scores.shape)
    if causal:
        queries, keys = (fs.arange(-n, 0, dtype=fs.int32, device=q.device) for n in scores.shape[-2:])
        earlier = keys <= queries[:, None]
        allowed = earlier if allowed is None else allowed & earlier
    return softmax(scores, where=allowed) @ v


def _checked(mask: Array, shape: tuple[int, ...]) -> Array:
    if mask.dtype != fs.bool:
        raise TypeError(f"attention: the mask must be boolean, True where a query may look, not {mask.dtype}")
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or any(given not in (1, needed) for given, needed in pairs):
        raise ValueError(f"attention: a mask of shape {mask.shape} does not broadcast to the scores, {shape}")
    return mask


class MultiHeadAttention(Module):
    """Attention in `heads` equal parts of the features, between dense projections."""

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
        x = layer_input(self, x, weight, (..., "queries", len(weight)))
        context = x if context is None else layer_input(self, context, weight, (..., "keys", len(weight)))
        q, k, v = map(self._split, (self.query(x), self.key(context), self.value(context)))
        if 2 < np.ndim(mask) < max(q.ndim, k.ndim) and math.prod(np.shape(mask)[:-2]) > 1:
            raise ValueError(
                f"MultiHeadAttention: a mask of shape {np.shape(mask)} could be for each head or for each "
                "member of the batch. Give it all of (..., heads, queries, keys), as in mask[:, None]."
            )
        y = attention(q, k, v, mask, causal=causal).swapaxes(-2, -3)
        return self.output(y.reshape(*y.shape[:-2], len(weight)))

    def _split(self, x: Array) -> Array:
        """(..., length, size) as (..., heads, length, size / heads)."""
        return x.reshape(*x.shape[:-1], self.heads, x.shape[-1] // self.heads).swapaxes(-2, -3)
