"""Attention. A boolean mask is True where a query may look, and a floating one is added to the scores."""

from __future__ import annotations

import math
from itertools import combinations, zip_longest
from typing import Any, NoReturn

import numpy as np

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile._core.recipes import repeatable
from fusile._fusion.layout import Shape
from fusile.nn._composed_attention import composed
from fusile.nn._fused_attention import by_library
from fusile.nn._layers import Dense, Dropout, checked_rate
from fusile.nn._module import Module
from fusile.nn._operands import (
    as_array,
    check_sizes,
    generator,
    is_floating,
    layer_input,
)
from fusile.nn._tiled_attention import suits_tiles, tiled


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    rng: Any = None,
) -> Array:
    """softmax(scale * q @ k.mT) @ v, for q (..., heads, queries, d), k (..., keys, d) and v (..., keys, e).

    `scale` is by default 1 / sqrt(d). `k` and `v` may have fewer heads than `q`: each then serves as many
    neighbouring ones. `mask` broadcasts to (..., heads, queries, keys). It is True where a query may look, or
    floating and added to the scores. One with fewer axes is refused if its first could be the batch. With
    `causal` no query sees a later key, and the last query stands at the last key. A query that may see
    nothing gives zeros. `dropout` is the chance that a weight is zeroed, by a draw from `rng`.
    """
    scale = None if scale is None else float(scale)
    if not dropout:
        return _attention(q, k, v, mask, causal, scale)
    rate = checked_rate("attention: dropout", dropout)
    q, k, v, mask = _checked_operands(q, k, v, mask)
    return _attention(q, k, v, mask, causal, scale, _seeds(rng, q, _shape_of_scores(q, k)), rate)


def _seeds(rng: Any, beside: Array, scores: Shape) -> Array:
    """Random words for each head's queries and keys. Two floats have the bits for one."""
    *leading, queries, keys = scores
    with fs.default_device(beside.device):
        chances = generator(rng).random((2, *leading, 1, queries + keys), dtype=dt.float32)
    high, low = (chances * 2**24).astype(dt.uint32)
    fs.eval(seeds := high << 8 ^ low)  # each is read many times
    return seeds


@repeatable
def _attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    causal: bool,
    scale: float | None,
    seeds: Array | None = None,
    rate: float = 0.0,
) -> Array:
    q, k, v, mask = _checked_operands(q, k, v, mask)
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale
    if seeds is None and (y := by_library(q, k, v, mask, causal, scale)) is not None:
        return y
    attend = tiled if suits_tiles(q, k, v, mask, _shape_of_scores(q, k)) else composed
    return attend(q, k, v, mask, seeds, causal=bool(causal), scale=scale, rate=rate)


def _checked_operands(q: Any, k: Any, v: Any, mask: Any) -> tuple[Array, Array, Array, Array | None]:
    q = as_array(q)
    k, v = as_array(k, q), as_array(v, q)
    _check_shapes(q.shape, k.shape, v.shape)
    return q, k, v, None if mask is None else _checked(as_array(mask, q), _shape_of_scores(q, k))


def _shape_of_scores(q: Array, k: Array) -> Shape:
    pairs = zip_longest(q.shape[-3::-1], k.shape[-3::-1], fillvalue=1)
    return (*[b if a == 1 else a for a, b in pairs][::-1], q.shape[-2], k.shape[-2])


def _check_shapes(q: Shape, k: Shape, v: Shape) -> None:
    def refuse(problem: str) -> NoReturn:
        raise ValueError(f"attention: {problem}, got {q}, {k} and {v}")

    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        refuse("needs q (..., queries, d), k (..., keys, d) and v (..., keys, e)")
    heads, *shared = (shape[-3] if len(shape) > 2 else 1 for shape in (q, k, v))
    whose, heads = ("keys", shared[0]) if heads == 1 else ("queries", heads)
    for count in shared:
        divides = count in (1, heads) or (0 < count < heads and heads % count == 0)
        if not divides and heads != 1:
            sharers = "values" if whose == "keys" else "keys or values"
            refuse(f"the {count} heads of the {sharers} must divide the {heads} of the {whose}")
    for extents in zip_longest(*[shape[-4::-1] for shape in (q, k, v)], fillvalue=1):
        if any(a != b and 1 not in (a, b) for a, b in combinations(extents, 2)):
            refuse("the axes before the heads must broadcast")


def _checked(mask: Array, shape: tuple[int, ...]) -> Array:
    if mask.dtype != dt.bool_ and (not is_floating(mask) or mask.dtype.kind == "c"):
        raise TypeError(
            "attention: the mask must be boolean, True where a query may look, or floating, to be added to "
            f"the scores, not {mask.dtype}"
        )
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

    With fewer `key_heads`, neighbouring heads share keys and values. In training, `dropout` is the chance
    that a weight of the attention is zeroed.

    Input (..., queries, size), output of the same shape. Parameters: those of the `Dense` layers `query`,
    `key`, `value` and `output`.
    """

    dropout: Dropout | None = None

    def __init__(
        self,
        size: int,
        heads: int,
        *,
        key_heads: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        dtype: Any = np.float32,
        rng: Any = None,
    ) -> None:
        layer, key_heads = type(self).__name__, heads if key_heads is None else key_heads
        check_sizes(self, size=size, heads=heads, key_heads=key_heads)
        if size % heads:
            raise ValueError(f"{layer}: heads={heads} must divide size={size}")
        if heads % key_heads:
            raise ValueError(f"{layer}: key_heads={key_heads} must divide heads={heads}")
        draws, shared = generator(rng), size // heads * key_heads
        self.query, self.key, self.value, self.output = (
            Dense(size, width, bias=bias, dtype=dtype, rng=draws) for width in (size, shared, shared, size)
        )
        self.heads = heads
        if checked_rate(f"{layer}: dropout", dropout):
            self.dropout = Dropout(dropout, rng=None if draws is fs.random else draws)

    def __call__(self, x: Any, context: Any = None, *, mask: Any = None, causal: bool = False) -> Array:
        """`x` (..., queries, size) attends to `context` (..., keys, size), by default to itself.

        `mask` broadcasts to (..., heads, queries, keys): to hide padding, pass `is_real[:, None, None, :]`.
        """
        layer, weight = type(self).__name__, self.query.weight
        x = _sequence(layer, x, weight, "queries")
        context = x if context is None else _sequence(layer, context, weight, "keys")
        q, k, v = self.query(x), self.key(context), self.value(context)
        if self.dropout is None or not self.dropout.training:
            return self.output(_attention_in_heads(layer, q, k, v, mask, causal, self.heads))
        operands = _in_heads(layer, q, k, v, mask, self.heads)
        y = attention(*operands, causal=causal, dropout=self.dropout.rate, rng=self.dropout.rng)
        return self.output(_side_by_side(y))


@repeatable
def _sequence(layer: str, x: Any, weight: Array, steps: str) -> Array:
    return layer_input(layer, x, weight, (..., steps, weight.shape[0]))


@repeatable
def _attention_in_heads(
    layer: str, q: Array, k: Array, v: Array, mask: Any, causal: bool, heads: int
) -> Array:
    return _side_by_side(_attention(*_in_heads(layer, q, k, v, mask, heads), causal, None))


def _in_heads(
    layer: str, q: Array, k: Array, v: Array, mask: Any, heads: int
) -> tuple[Array, Array, Array, Array | None]:
    if mask is not None:
        mask, rank = as_array(mask, q), max(q.ndim, k.ndim)
        if 2 < mask.ndim <= rank and math.prod(mask.shape[:-2]) > 1:
            raise ValueError(
                f"{layer}: a mask of shape {mask.shape} could be for each head or for each member of the "
                "batch. Give it all of (..., heads, queries, keys), as in mask[:, None]."
            )
        if mask.ndim == 2 == rank:  # `attention` would take the heads for a batch
            mask = mask[None]
    width = q.shape[-1] // heads
    return _split(q, width), _split(k, width), _split(v, width), mask


def _side_by_side(y: Array) -> Array:
    """(..., heads, length, width) as (..., length, size)."""
    y = y.swapaxes(-2, -3)
    return y.reshape(*y.shape[:-2], y.shape[-2] * y.shape[-1])


def _split(x: Array, width: int) -> Array:
    """(..., length, size) as (..., heads, length, width)."""
    return x.reshape(*x.shape[:-1], int(x.shape[-1] // width), width).swapaxes(-2, -3)
