"""The three kernels, for any schedule (Dao 2023, "FlashAttention-2").

The forward pass keeps two *notes* for each query: its top score, and the reciprocal of its sum of
exponentials. One logarithm would lose its digits beside a large score. The backward passes compute the very
same scores again, and the weights from them. Each row of a result has one owner, so nothing is atomic.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms.tiled_attention import tensor
from fusile._algorithms.tiled_attention.halves import Halves
from fusile._algorithms.tiled_attention.loops import Loops
from fusile._algorithms.tiled_attention.schedule import Cell, Rows, Schedule, Span, Totals
from fusile._algorithms.tiled_attention.simt import Simt
from fusile._algorithms.tiled_attention.singles import Singles
from fusile._algorithms.tiled_matmul.operands import take, tiles
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._runtime import Limits


class Mask(NamedTuple):
    dtype: DType
    by_query: bool  #: it differs from one to the next
    by_key: bool


class Variant(NamedTuple):
    dtype: DType
    width: int
    value_width: int
    batch_axes: int  #: before the heads
    mask: Mask | None
    drops: bool
    limits: Limits
    one_note: bool = False  #: the logarithm of a query's sum of exponentials, as a library keeps it

    def schedule(self, name: str = "") -> Schedule:
        wide, widest = dt.widened(self.dtype), max(self.width, self.value_width)
        if tensor.suits(self.limits, self.dtype, (self.width, self.value_width)):
            return (Singles if self.dtype is wide else Halves)(name, self.dtype, widest)
        return (Simt if self.limits.simt else Loops)(name, wide, widest, self.limits)


def chance(query_seed: Any, key_seed: Any) -> Any:
    """A weight's random uint32, from one for its query and one for its key. For scalars and arrays alike.

    Any three are independent. MurmurHash3's finalizer hides the relation among the corners of a rectangle.
    """
    x = query_seed ^ key_seed
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


def forward(variant: Variant) -> ir.Kernel:
    """Also takes `y` and the notes, which it writes."""
    p = _Pass(variant, "tiled_attention", owns_queries=True)
    s, b, head = p.s, p.b, p.head
    y, notes = p.array(variant.dtype, variant.value_width), p.array(s.dtype, 2)
    tile, mixture = s.tile(), s.totals(variant.value_width)
    top, total, decay, part = (s.per_lane() for _ in range(4))
    dots, seed = s.dots_with(p.q[head]), p.own_seeds(head)
    keys, values = p.k[p.key_head], p.v[p.key_head]
    with s.each_lane() as (lane, _):
        top[lane], total[lane] = float(np.finfo(s.dtype).min), 0  # finite, so that hidden keys lie below it

    for _ in p.steps(keys, values):
        dots(tile, keys)
        score = p.scoring(head)
        with s.each_lane() as (lane, _):
            decay[lane], part[lane] = top[lane], 0
        with s.each_cell() as cell:
            tile[cell.place] = score(cell, tile[cell.place])
        # A NaN does not win, but spoils the total.
        s.fold(lambda x, y: b.select(y > x, y, x), -math.inf, top, tile)
        with s.each_cell() as cell:
            tile[cell.place] = s.weight(b.lead(tile[cell.place], top[cell.lane]))
        s.fold(b.add, 0, part, tile)
        with s.each_lane() as (lane, _):
            decay[lane] = s.weight(b.lead(decay[lane], top[lane]))
            total[lane] = b.multiply_add(total[lane], decay[lane], part[lane])
        if variant.drops:
            with s.each_cell() as cell:
                tile[cell.place] = p.dropped(tile[cell.place], head, cell, seed)
        mixture.add(tile, values, decay)

    with s.each_lane() as (lane, query):
        is_undefined = (top[lane] == math.inf) & (total[lane] > 1)  # infinities say nothing of their shares
        logarithm = top[lane] + b.log(total[lane]) if variant.one_note else None
        total[lane] = b.select(is_undefined, math.nan, b.select(total[lane] == 0, 0, 1 / total[lane]))
        for column, note in enumerate([top[lane], total[lane]] if logarithm is None else [logarithm]):
            notes[head].write(query, column, note)
    p.store(mixture, y, head, lambda lane: total[lane])
    return b.finish()


def query_gradient(variant: Variant) -> ir.Kernel:
    """Also takes the notes, `dy` and `y`, and writes the `means` of the weights' cotangents and `dq`."""
    p = _Pass(variant, "tiled_attention_dq", owns_queries=True)
    s, b, head = p.s, p.b, p.head
    notes = p.array(s.dtype, 2)
    dy, y = (p.array(variant.dtype, variant.value_width) for _ in range(2))
    means, dq = p.array(s.dtype, 1), p.array(variant.dtype, variant.width)
    scores, slopes, totals = s.tile(), s.tile(), s.totals(variant.width)
    top, share, mean = (s.per_lane() for _ in range(3))
    dots, cotangents, seed = s.dots_with(p.q[head]), s.dots_with(dy[head]), p.own_seeds(head)
    keys, values = p.k[p.key_head], p.v[p.key_head]
    s.own_dots(mean, dy[head], y[head])  # it cancels exactly where one key has all the weight
    with s.each_lane() as (lane, query):
        top[lane], share[lane] = p.noted(notes, head, query)
        means[head].write(query, 0, mean[lane])

    for _ in p.steps(keys, values):
        dots(scores, keys)
        cotangents(slopes, values)
        score = p.scoring(head)
        with s.each_cell() as cell:
            weight = s.weight(b.lead(score(cell, scores[cell.place]), top[cell.lane]), share[cell.lane])
            slopes[cell.place] = _slope(
                weight, p.dropped(slopes[cell.place], head, cell, seed), mean[cell.lane]
            )
        totals.add(slopes, p.tamed(keys))
    p.store(totals, dq, head, lambda lane: p.scale)
    return b.finish()


def key_gradients(variant: Variant) -> ir.Kernel:
    """Also takes the notes, `dy` and the `means`, and writes `dk` and `dv`."""
    p = _Pass(variant, "tiled_attention_dkv", owns_queries=False)
    s, b, key_head = p.s, p.b, p.key_head
    notes, dy, means = p.array(s.dtype, 2), p.array(variant.dtype, variant.value_width), p.array(s.dtype, 1)
    dk, dv = p.array(variant.dtype, variant.width), p.array(variant.dtype, variant.value_width)
    weights, slopes = s.tile(), s.tile()
    key_totals, value_totals = s.totals(variant.width), s.totals(variant.value_width)
    dots, cotangents = s.dots_with(p.k[key_head]), s.dots_with(p.v[key_head])

    with b.range(p.head, p.head + p.sharing, unroll=1) as head:
        seed, queries, given = p.own_seeds(head), p.q[head], dy[head]
        for _ in p.steps(queries, given):
            dots(weights, queries)
            cotangents(slopes, given)
            score = p.scoring(head)
            with s.each_cell() as cell:
                top, share = p.noted(notes, head, cell.other)
                weight = s.weight(b.lead(score(cell, weights[cell.place]), top), share)
                cotangent = p.dropped(slopes[cell.place], head, cell, seed)
                slopes[cell.place] = _slope(weight, cotangent, means[head].read(cell.other, 0))
                weights[cell.place] = p.dropped(weight, head, cell, seed)
            key_totals.add(slopes, p.tamed(queries))
            value_totals.add(weights, given)
    p.store(key_totals, dk, key_head, lambda lane: p.scale)
    p.store(value_totals, dv, key_head, lambda lane: 1)
    return b.finish()


def _slope(weight: Scalar, cotangent: Scalar, mean: Scalar) -> Scalar:
    """The cotangent of a score."""
    return weight.builder.select(weight == 0, 0, weight * (cotangent - mean))


class _Array:
    """The next argument, of shape (*batch, heads, rows, width). The elements of a row are neighbours."""

    def __init__(self, b: Builder, member: Sequence[Scalar], dtype: DType, width: int) -> None:
        self.memory, self.width = b.buffer(dtype), width
        offset, *strides, self.head_stride, self.stride = (
            b.parameter(dt.int64) for _ in range(len(member) + 3)
        )
        self.start = sum((i * stride for i, stride in zip(member, strides, strict=True)), offset)

    def __getitem__(self, head: Scalar) -> Rows:
        return Rows(self.memory, self.start + head * self.head_stride, self.stride, self.width)


class _Pass:
    """The arguments that all three kernels begin with, the group's place, and what they must do alike.

    A key head serves `sharing` heads. Query i sees the keys up to i + `ahead`.
    """

    def __init__(self, variant: Variant, name: str, owns_queries: bool) -> None:
        self.variant, self.owns_queries = variant, owns_queries
        self.s = s = variant.schedule(name)
        self.b = b = s.b
        self.scale, self.gain, self.cut = b.parameter(s.dtype), b.parameter(s.dtype), b.parameter(dt.uint32)
        self.queries, self.keys, self.ahead, self.sharing = (b.parameter(b.index) for _ in range(4))
        *batch, heads = (b.parameter(b.index) for _ in range(variant.batch_axes + 1))

        length = self.queries if owns_queries else self.keys
        blocks = tiles(length, s.lanes)
        rest, block = take(b.position("group_id"), blocks)
        s.begin((blocks - 1 - block if owns_queries else block) * s.lanes, length)  # the longest work first
        rest, head = take(rest, heads)
        self.head = head if owns_queries else head * self.sharing
        self.key_head = take(head, self.sharing)[0] if owns_queries else head
        self.member: list[Scalar] = []
        for extent in reversed(batch):
            rest, index = take(rest, extent)
            self.member.insert(0, index)

        widths = variant.width, variant.width, variant.value_width
        self.q, self.k, self.v = (self.array(variant.dtype, width) for width in widths)
        self.mask = None if variant.mask is None else self.array(variant.mask.dtype, 0)
        self.seeds = self.array(dt.uint32, 0) if variant.drops else None

    def array(self, dtype: DType, width: int) -> _Array:
        return _Array(self.b, self.member, dtype, width)

    def noted(self, notes: _Array, head: Scalar, query: Scalar) -> tuple[Scalar, Scalar]:
        """What its scores are lessened by, and what their exponentials are then multiplied by."""
        share = self.b.constant(1, self.s.dtype) if self.variant.one_note else notes[head].read(query, 1)
        return notes[head].read(query, 0), share

    def steps(self, *operands: Rows) -> Iterator[None]:
        """Those in which a query sees a key. In a *clear* one, no key comes too late for any query."""
        s, b, end = self.s, self.b, self.s.first + self.s.filled

        def is_clear() -> Scalar:
            query, beyond = (s.first, s.start + s.count) if self.owns_queries else (s.start, end)
            return beyond - 1 <= query + self.ahead

        span: Span = (0, b.minimum(end + self.ahead, self.keys))
        if not self.owns_queries:
            span = b.maximum(s.first - self.ahead, 0), self.queries
        for self.is_clear in s.steps(span, operands, is_clear):
            yield

    def tamed(self, rows: Rows) -> Rows:
        return rows._replace(tamed=self.mask is not None or not self.is_clear)

    def scoring(self, head: Scalar) -> Callable[[Cell, Scalar], Scalar]:
        """For this step, a function from a cell's product to its score, which is -inf if it is hidden."""
        b, biases = self.b, None
        if (mask := self.mask) and (kind := self.variant.mask):

            def read(own: Scalar, other: Scalar) -> Scalar:
                query, key = self._query_and_key(own, other)
                place = query if kind.by_query else 0, key if kind.by_key else 0
                x = mask[head].read(*place).astype(self.s.dtype)
                return b.select(x != 0, 0, b.constant(-math.inf, x.dtype)) if kind.dtype == dt.bool_ else x

            biases = self.s.staged(read, self.owns_queries and kind.by_query)

        def score(cell: Cell, dot: Scalar) -> Scalar:
            query, key = self._query_and_key(cell.own, cell.other)
            score = dot * self.scale
            tests = [] if self.is_clear else [key.astype(dt.int32) <= (query + self.ahead).astype(dt.int32)]
            if biases is not None:
                bias = biases(cell)
                score, tests = score + bias, [*tests, bias != -math.inf]
            return b.select(reduce(operator.and_, tests), score, -math.inf) if tests else score

        return score

    def _query_and_key(self, own: Scalar, other: Scalar) -> tuple[Scalar, Scalar]:
        return (own, other) if self.owns_queries else (other, own)

    def own_seeds(self, head: Scalar) -> Pointer | None:
        if self.seeds is None:
            return None
        s, seeds = self.s, self.s.per_lane(dt.uint32)
        with s.each_lane() as (lane, own):
            seeds[lane] = self._seed(head, own, self.owns_queries)
        return seeds

    def dropped(self, x: Scalar, head: Scalar, cell: Cell, own_seeds: Pointer | None) -> Scalar:
        if own_seeds is None:
            return x
        word = chance(own_seeds[cell.lane], self._seed(head, cell.other, not self.owns_queries))
        return self.b.select(word >= self.cut, x * self.gain, 0)

    def _seed(self, head: Scalar, position: Scalar, is_query: bool) -> Scalar:
        assert self.seeds is not None
        return self.seeds[head].read(0, position if is_query else self.queries + position)

    def store(
        self, totals: Totals, out: _Array, head: Scalar, factor: Callable[[Scalar], Scalar | int]
    ) -> None:
        totals.drain(lambda lane, column, x: out[head].write(lane.own, column, x * factor(lane.place)))
