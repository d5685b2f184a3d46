"""Composed attention for a few queries at a time, which bounds the scores that are in memory.

The backward pass computes each piece's scores again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import fusile as fs
from fusile import Array
from fusile._core import taping
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._fusion.layout import Shape
from fusile.nn._composed_attention import mixed, weights
from fusile.nn._operands import is_floating, widened


def most_scores(beside: Array) -> int:
    """More go in pieces of an eighth as many. A gradient takes about 12 bytes for each."""
    return beside._value.engine.limits.memory_bytes // 32


def suits_pieces(q: Array, k: Array, v: Array, scores: Shape) -> bool:
    """`scores` is their shape."""
    is_plain = q.dtype is k.dtype is v.dtype and is_floating(q) and k.shape[:-2] == v.shape[:-2]
    return is_plain and math.prod(scores) > most_scores(q) and scores[-2] > 1


def piecewise(
    q: Array, k: Array, v: Array, mask: Array | None, causal: bool, scale: float, scores: Shape
) -> Array:
    rows = max(1, most_scores(q) // 8 * scores[-2] // math.prod(scores))
    operands = (q, k, v) if mask is None else (q, k, v, mask)
    return bind(_piecewise, *operands, leading=scores[:-2], rows=rows, causal=causal, scale=scale)


def _attend(q: Array, k: Array, v: Array, mask: Array | None = None, *, causal: bool, scale: float) -> Array:
    return mixed(weights(q, k, mask, causal, scale), v)


def _pieces(operands: Sequence[Array], rows: int, causal: bool) -> Iterator[list[Any]]:
    """The place of each piece in each operand. A causal piece ends at the key of its last query."""
    q, k, _, *masks = operands
    queries, keys = q.shape[-2], k.shape[-2]
    for start in range(0, queries, rows):
        stop, whole = min(start + rows, queries), slice(None)
        asking, seen = slice(start, stop), slice(max(0, stop + keys - queries) if causal else keys)
        places: list[Any] = [(..., asking, whole), (..., seen, whole), (..., seen, whole)]
        for mask in masks:
            parts = zip(mask.shape[::-1], (seen, asking), strict=False)
            places.append((..., *[whole if n == 1 else part for n, part in parts][::-1]))
        yield places


def _infer(q: Array, k: Array, v: Array, *mask: Array, leading: Shape, **params: Any) -> Result:
    return Result((*leading, q.shape[-2], v.shape[-1]), q.dtype)


def _lower(result: Result, *given: Array, leading: Shape, rows: int, causal: bool, scale: float) -> Array:
    operands, attend = [taping.untracked(x) for x in given], partial(_attend, causal=causal, scale=scale)
    y = fs.empty(result.shape, result.dtype, device=given[0].device)
    for places in _pieces(operands, rows, causal):
        y[places[0]] = attend(*[x[place] for x, place in zip(operands, places, strict=True)])
    return y


def _pullback(
    g: Array, wanted: Sequence[bool], saved: Saved, leading: Shape, rows: int, causal: bool, scale: float
) -> list[Array | None]:
    operands, attend = saved.operands, partial(_attend, causal=causal, scale=scale)
    totals = [fs.zeros_like(widened(x)) if want else None for x, want in zip(operands, wanted, strict=True)]
    for places in _pieces(operands, rows, causal):
        _, pullback = fs.vjp(attend, *[x[place] for x, place in zip(operands, places, strict=True)])
        for total, place, part in zip(totals, places, pullback(g[places[0]]), strict=True):
            if total is not None:
                total[place] += part
    return totals


_piecewise = Primitive("piecewise attention", _infer, _lower, _pullback, saves=("operands",))
