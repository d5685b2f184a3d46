"""The CPU's kernel. The lanes of its vectors are rows of the result, and a few columns stay in registers.

A group copies a panel of `a`, so that its rows are neighbours, and reads `b` where it lies. The lanes are
spelled out as scalars, which LLVM joins because they end in neighbouring stores.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.tiled_matmul.operands import Strided, Tabled, take, tiles
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import SQUARE
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType

#: With a cache line of lanes for each, the totals take 12 of AVX2's 16 registers.
HELD = 6

WIDEST = 64 * HELD  #: the most columns of a group
DEPTH = 288  #: of a panel, which takes about half of the nearest cache


class Variant(NamedTuple):
    dtype: DType  #: of `a` and the result. That of `b` is widened
    entry: DType  #: of the tables
    lanes: int
    in_parts: bool
    a_varies: bool  #: from row to row
    b_step: int  #: each row reads `b` this much further on than the row before
    out_step: int  #: the same for `out`, or 0 if its rows are far apart


def count(dtype: DType) -> int:
    return 64 // dt.widened(dtype).itemsize


def build(variant: Variant) -> ir.Kernel:
    """Takes what the tiled product takes, then the batch, a group's columns, and the runs of `a` and `out`.

    A run is how many columns in turn are neighbours in memory. The grid has a group for each block of each
    part. Those of the same columns follow each other, since they read the same lines of `b`.
    """
    dtype, wide, lanes = variant.dtype, dt.widened(variant.dtype), variant.lanes
    b = Builder("contraction", index=dt.int64, group=(1, 1, 1))
    tables = b.buffer(variant.entry, "tables")
    out = Strided.declared(b, wide, "out") if variant.in_parts else Tabled(b, dtype, "out", tables)
    left, right = Tabled(b, dtype, "a", tables), Tabled(b, wide, "b", tables)
    names = "m", "n", "k", "parts", "span", "batches", "width", "a_run", "out_run"
    m, n, k, parts, span, batches, width, a_run, out_run = (b.parameter(b.index, name) for name in names)
    block, panel = Panel(b, wide, lanes, WIDEST), Panel(b, wide, lanes if variant.a_varies else 1, DEPTH)
    offsets = b.local(b.index, DEPTH, "offsets")

    rest, block_row = take(b.position("group_id"), tiles(m, lanes))
    block_column, matrix = take(rest, batches * parts)
    batch, part = take(matrix, parts)
    top, first = block_row * lanes, block_column * width
    rows, columns = b.minimum(m - top, lanes), b.minimum(n - first, width)
    begin, stop = part * span, b.minimum(k, part * span + span)
    origin = right.batch(batch) + top * variant.b_step

    with b.range(begin, b.maximum(stop, 1), DEPTH) as start:  # an empty sum gives zeros
        depth = b.minimum(stop - start, DEPTH)
        with b.range(0, depth, independent=True, unroll=1) as step:
            offsets[step] = right.row(start + step)
        panel.fill(Window(left, batch, top, rows, start, depth, a_run))
        with b.range(0, columns, HELD) as j:
            corners = [origin + right.column(b.minimum(first + j + c, n - 1)) for c in range(HELD)]
            totals = {each: b.variable(0, wide, "total") for each in product(range(lanes), range(HELD))}
            with b.range(0, depth, unroll=1) as step:
                xs, offset = [panel.data[panel.at(i, step)] for i in range(panel.rows)], offsets[step]
                for c, corner in enumerate(corners):
                    place, reads = corner + offset, lanes if variant.b_step else 1
                    ys = [right.data[place + i * variant.b_step] for i in range(reads)]
                    for i in range(lanes):
                        totals[i, c].set(b.multiply_add(xs[i % panel.rows], ys[i % reads], totals[i, c]))
            with b.when(start > begin):
                for (i, c), total in totals.items():
                    total.set(total + block.data[block.at(i, j + c)])
            for (i, c), total in totals.items():
                block.data[block.at(i, j + c)] = total

    if not variant.out_step:
        block.drain(Window(out, matrix, top, rows, first, columns, out_run))
        return b.finish()
    for length in [lanes >> i for i in range(lanes.bit_length())]:  # a store for each bit of the count
        with b.when((rows & length) != 0):
            done = rows & -2 * length
            along = out.line(matrix, top + done, first, False)
            with b.range(0, columns, unroll=1) as j:
                target, source = along(j), block.at(done, j)
                for i in range(length):
                    out.data[target + i * variant.out_step] = block.data[source + block.at(i, 0)]
    return b.finish()


class Window(NamedTuple):
    """A part of one matrix."""

    matrix: Strided | Tabled
    batch: Scalar
    top: Scalar
    rows: Scalar
    first: Scalar
    columns: Scalar
    run: Scalar


class Panel:
    """A local matrix in which the elements of a column are neighbours."""

    def __init__(self, b: Builder, dtype: DType, rows: int, columns: int) -> None:
        self.builder, self.data, self.rows = b, b.local(dtype, rows * columns, "panel"), rows
        self.band = min(rows, SQUARE)  #: the rows that are copied together

    def at(self, i: Scalar | int, j: Scalar | int) -> Scalar | int:
        return j * self.rows + i

    def fill(self, source: Window) -> None:
        def move(places: list[Scalar], cell: Scalar) -> None:
            self.data.store(cell, [source.matrix.data[place] for place in places])

        def turn(places: list[Scalar], cells: list[Scalar]) -> None:
            self.data.turn(cells, source.matrix.data, places)

        self._for_columns(source, self.rows, move, turn)

    def drain(self, target: Window) -> None:
        """The last row overwrites its repeats, which hold anything."""

        def move(places: list[Scalar], cell: Scalar) -> None:
            for place, value in zip(places[::-1], self.data.load(cell, self.band)[::-1], strict=True):
                target.matrix.data[place] = value

        def turn(places: list[Scalar], cells: list[Scalar]) -> None:
            target.matrix.data.turn(places, self.data, cells)

        self._for_columns(target, target.rows, move, turn)

    def _for_columns(
        self,
        window: Window,
        rows: Scalar | int,
        move: Callable[[list[Scalar], Scalar], None],
        turn: Callable[[list[Scalar], list[Scalar]], None],
    ) -> None:
        """Of each band. Rows beyond the window's repeat its last. A long run is moved in squares."""
        b, (matrix, batch, top, height, first, columns, run) = self.builder, window
        with b.range(0, rows, self.band, unroll=1) as i:
            lines = [
                matrix.line(batch, top + b.minimum(i + e, height - 1), first, False) for e in range(self.band)
            ]
            with b.when(run < SQUARE) as scattered, b.range(0, columns, unroll=1) as j:
                move([line(j) for line in lines], j * self.rows + i)
            with b.otherwise(scattered), b.range(-take(first, run)[1], columns, run) as begin:
                j = b.maximum(begin, 0)
                places, cell = [line(j) for line in lines], j * self.rows + i
                length = b.minimum(begin + run, columns) - j
                if turns := self.band == SQUARE and self.data.can_turn(matrix.data):
                    with b.when(length >= SQUARE), b.range(0, length, SQUARE, unroll=1) as step:
                        step = b.minimum(step, length - SQUARE)  # the last square overlaps the one before
                        cells = [cell + (step + e) * self.rows for e in range(SQUARE)]
                        turn([place + step for place in places], cells)
                    length = b.select(length < SQUARE, length, 0)
                with b.range(0, length, independent=not turns, unroll=1) as step:
                    move([place + step for place in places], cell + step * self.rows)
