"""The backward pass of a library's attention, with its *steep* rows done here.

A library makes a row's weights anew as `exp(score - logarithm of the row's sum)`. For scores in the
thousands, float32 keeps too few digits of that difference, and from about 1e8 it overflows. Such rows are
hidden from the library by a logarithm of inf, and a kernel adds their part to the gradients. They are rare,
so the kernels are plain, and end at once where there are none.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeAlias

from fusile import _dtypes as dt
from fusile._algorithms.groups import launch
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._fusion.layout import broadcast_strides
from fusile._integers import ceil_div
from fusile._runtime import Engine, Memory
from fusile._runtime.protocol import Attention, Routine

#: Beyond this, rounding a logarithm to float32 changes a weight by more than rounding that to float16 does.
STEEP = 4096.0

#: This many rows share a flag that says whether one is steep. It divides the number of queries.
BLOCK = 32

WIDEST = 128
GROUP = 128

#: The operands' dtype, and that of the bias if there is one.
Variant: TypeAlias = tuple[DType, ...]

#: The member of the batch, the head, and the position.
Row: TypeAlias = tuple[Scalar, Scalar, Scalar]


def backward(
    engine: Engine, routine: Routine, spec: Attention, reads: list[Memory], writes: list[Memory]
) -> None:
    variant, rows, items, given, made = _arguments(spec)
    *operands, y, logarithms, dy = reads
    screened, notes = engine.allocate(4 * rows), engine.allocate(16 * rows)
    buffers = [*operands, dy, logarithms, notes]
    launch(engine, _screen, variant, ceil_div(rows, GROUP), [*buffers, screened], *given)
    reads = [*operands, y, screened, dy]
    engine.call(routine, reads + writes, reads, writes)
    launch(engine, _complete, variant, ceil_div(items, GROUP), buffers + writes, *given, *made, whole=False)


@lru_cache(maxsize=512)
def _arguments(spec: Attention) -> tuple[Variant, int, int, list[float], list[int]]:
    *operands, _, _, dy = spec.operands[:-3]
    (batch, heads, queries, width), (_, groups, keys, _) = operands[0].shape, operands[1].shape
    assert width <= WIDEST and not queries % BLOCK
    layouts = [
        number
        for x in (*operands, dy, *spec.operands[-3:])
        for number in (x.offset, *broadcast_strides(x.shape, x.strides, x.shape)[:3])
    ]
    given = [spec.scale, int(spec.causal), batch, heads, groups, queries, keys, width, *layouts[:-12]]
    rows = batch * heads * queries
    return tuple(x.dtype for x in operands[2:]), rows, rows + 2 * batch * groups * keys, given, layouts[-12:]


class _Rows:
    """The next array argument, of four axes. Its elements are read as float32."""

    def __init__(self, b: Builder, dtype: DType) -> None:
        self.memory, self.layout = b.buffer(dtype), [b.parameter(b.index) for _ in range(4)]

    def start(self, row: Row) -> Scalar:
        offset, *strides = self.layout
        return sum((i * step for i, step in zip(row, strides, strict=True)), offset)

    def __call__(self, row: Row, column: Scalar) -> Scalar:
        return self.memory[self.start(row) + column].astype(dt.float32)


class _Problem:
    """The arguments that both kernels begin with, and the arithmetic that both must do alike.

    A query has four `notes`: its top score, its sum of exponentials, the weighted mean of its weights'
    cotangents, and for the first of a block the flag.
    """

    def __init__(self, b: Builder, variant: Variant) -> None:
        self.b, self.scale = b, b.parameter(dt.float32)
        sizes = [b.parameter(b.index) for _ in range(7)]
        self.causal, self.batch, self.heads, self.groups, self.queries, self.keys, self.width = sizes
        self.q, self.k, self.v = (_Rows(b, variant[0]) for _ in range(3))
        self.bias = [_Rows(b, dtype) for dtype in variant[1:]]
        self.dy, self.logarithms, self.notes = (
            _Rows(b, variant[0]),
            b.buffer(dt.float32),
            b.buffer(dt.float32),
        )
        self.rows, self.shared = self.batch * self.heads * self.queries, self.heads // self.groups

    def query(self, number: Scalar) -> Row:
        head = number // self.queries
        return head // self.heads, head % self.heads, number % self.queries

    def is_steep(self, number: Scalar) -> Scalar:
        logarithm = self.logarithms[number]
        return (abs(logarithm) > STEEP) & (logarithm != -math.inf)

    @contextmanager
    def keys_of(self, query: Row) -> Iterator[Row]:
        with self.b.range(0, self.b.select(self.causal != 0, query[2] + 1, self.keys)) as position:
            yield query[0], query[1] // self.shared, position

    def dot(self, x: _Rows, query: Row, y: _Rows, key: Row) -> Scalar:
        total = self.b.variable(0, dt.float32)
        with self.b.range(0, self.width) as column:
            total.set(total + x(query, column) * y(key, column))
        return total

    def score(self, query: Row, key: Row) -> Scalar:
        return sum(
            (bias(query, key[2]) for bias in self.bias), self.dot(self.q, query, self.k, key) * self.scale
        )

    def weight(self, number: Scalar, key: Row) -> Scalar:
        return (
            self.b.exp(self.score(self.query(number), key) - self.notes[4 * number])
            / self.notes[4 * number + 1]
        )

    def slope(self, number: Scalar, key: Row) -> Scalar:
        """The cotangent of the product of a query and a key."""
        lead = self.dot(self.dy, self.query(number), self.v, key) - self.notes[4 * number + 2]
        return self.weight(number, key) * lead * self.scale


def _screen(variant: Variant) -> ir.Kernel:
    """An item for each query. One that sees nothing is hidden too, since -inf less -inf is NaN."""
    b = Builder("screen_rows", index=dt.int64, group=(GROUP, 1, 1))
    p, screened, number = _Problem(b, variant), b.buffer(dt.float32), b.global_id()
    with b.when(number < p.rows):
        logarithm, query = p.logarithms[number], p.query(number)
        screened[number] = b.select(abs(logarithm) > STEEP, math.inf, logarithm)
        with b.when(number % BLOCK == 0):
            count = b.variable(0, dt.float32)
            for step in range(BLOCK):
                count.set(count + p.is_steep(number + step).astype(dt.float32))
            p.notes[4 * number + 3] = count
        with b.when(p.is_steep(number)):
            top, total, mean = (b.variable(first, dt.float32) for first in (-math.inf, 0, 0))
            with p.keys_of(query) as key:
                top.set(b.maximum(top, p.score(query, key)))
            with p.keys_of(query) as key:
                weight = b.exp(p.score(query, key) - top)
                total.set(total + weight)
                mean.set(mean + weight * p.dot(p.dy, query, p.v, key))
            for place, note in enumerate([top, total, mean / total]):
                p.notes[4 * number + place] = note
    return b.finish()


def _complete(variant: Variant) -> ir.Kernel:
    """An item for each row of each of the three gradients."""
    b = Builder("steep_rows", index=dt.int64, group=(GROUP, 1, 1))
    p, item = _Problem(b, variant), b.global_id()
    (dq, dk, dv), totals = [_Rows(b, variant[0]) for _ in range(3)], b.local(dt.float32, WIDEST)

    @contextmanager
    def adding_to(out: _Rows, row: Row) -> Iterator[None]:
        with b.range(0, p.width) as column:
            totals[column] = out(row, column)
        yield
        with b.range(0, p.width) as column:
            out.memory[out.start(row) + column] = totals[column].astype(variant[0])

    def add(factor: Scalar, x: _Rows, row: Row) -> None:
        with b.when(factor != 0), b.range(0, p.width) as column:
            totals[column] = totals[column] + factor * x(row, column)

    query = p.query(item)
    with b.when(item < p.rows), b.when(p.is_steep(item)), adding_to(dq, query), p.keys_of(query) as key:
        add(p.slope(item, key), p.k, key)

    key_rows, served = p.batch * p.groups * p.keys, p.shared * p.queries
    for place, (out, factor, x) in enumerate([(dk, p.slope, p.q), (dv, p.weight, p.dy)]):
        own = item - p.rows - place * key_rows
        with b.when((own >= 0) & (own < key_rows)):
            head = own // p.keys
            key, first = (head // p.groups, head % p.groups, own % p.keys), head * served
            count = b.variable(0, dt.float32)
            with b.range(first, first + served, BLOCK) as block:
                count.set(count + p.notes[4 * block + 3])
            with b.when(count > 0), adding_to(out, key), b.range(first, first + served) as number:
                query = p.query(number)
                with b.when(p.is_steep(number) & ((p.causal == 0) | (key[2] <= query[2]))):
                    add(factor(number, key), x, query)
    return b.finish()
