"""The GPU's schedule. Tiles are in shared memory, and operands pass through it in slabs.

An item computes a square of each tile, and keeps a few squares of the totals in registers. Every operation
that touches shared memory ends with a barrier, and none lies under a condition.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import product

from fusile import _dtypes as dt
from fusile._algorithms.tiled_attention.schedule import Cell, Combine, Lane, Rows, Schedule
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._integers import ceil_div, power_below, round_up
from fusile._runtime import Limits

ITEMS = 128
RUN = 4  #: the side of a square
SQUARE = RUN * RUN
CELLS = ITEMS * SQUARE


def shared_bytes(dtype: DType, widest: int) -> int:
    """The most that a pass takes: the slab, two tiles, and five numbers for each lane."""
    lanes, _, _, room = _sizes(dtype, widest)
    return (room + 2 * CELLS + 5 * lanes) * dtype.itemsize


def _sizes(dtype: DType, widest: int) -> tuple[int, int, int, int]:
    """The lanes, the step, the columns in a slab of both sides, and the room for a slab."""
    lanes = 64 if widest <= 128 else 32 if widest <= 256 else 16  # the totals must fit in registers
    step, depth = CELLS // lanes, 64 // dtype.itemsize
    return lanes, step, depth, max(depth * (lanes + step + 2 * RUN), round_up(widest, step))


class Simt(Schedule):
    def __init__(self, name: str, dtype: DType, widest: int, limits: Limits) -> None:
        self.b, self.dtype, self.is_gpu = Builder(name, group=(ITEMS, 1, 1)), dtype, limits.gpu
        self.lanes, self.step, self.depth, self.room = _sizes(dtype, widest)
        self.slab = self.b.shared(dtype, self.room, "slab")
        # The mask tells the compiler that shared indices are small, so that it folds their constant parts.
        self.item = self.b.position("local_id") & (ITEMS - 1)
        self.row, self.lane = (RUN * x for x in _split(self.item, self.lanes // RUN))  # of the item's squares

    def tile(self) -> Pointer:
        return self.b.shared(self.dtype, CELLS, "tile")

    def per_lane(self, dtype: DType | None = None) -> Pointer:
        return self.b.shared(self.dtype if dtype is None else dtype, self.lanes)

    def totals(self, width: int) -> _Totals:
        return _Totals(self, width)

    @contextmanager
    def each_lane(self) -> Iterator[Lane]:
        with self.b.when(self.item < self.filled):
            yield Lane(self.item, self.first + self.item)
        self.b.barrier()

    @contextmanager
    def each_cell(self) -> Iterator[Cell]:
        row, lane = _split(self.item, self.lanes)
        with self.b.when(lane < self.filled), self.b.range(row, self.count, ITEMS // self.lanes) as row:
            yield Cell(row * self.lanes + lane, lane, self.first + lane, self.start + row)
        self.b.barrier()

    def fold(self, combine: Combine, identity: float, into: Pointer, tile: Pointer) -> None:
        with self.each_lane() as (lane, _):
            total = self.b.variable(into[lane])
            with self.b.range(0, self.count) as row:
                total.set(combine(total, tile[row * self.lanes + lane]))
            into[lane] = total

    def dots_with(self, own: Rows) -> Callable[[Pointer, Rows], None]:
        # The padding spreads the writes of a transposition over the banks.
        b, own_pitch, pitch = self.b, self.lanes + RUN, self.step + RUN
        beyond = self.depth * own_pitch

        def dots(tile: Pointer, rows: Rows) -> None:
            square = [b.variable(0, self.dtype, "total") for _ in range(SQUARE)]
            with b.range(0, own.width, self.depth, unroll=1) as done:
                corner, size = (self.first, done), (self.lanes, self.depth)
                self.fetch(own, corner, self.filled, size, lambda i, j: j * own_pitch + i)
                corner, size = (self.start, done), (self.step, self.depth)
                self.fetch(rows, corner, self.count, size, lambda i, j: j * pitch + i + beyond)
                b.barrier()
                with b.range(0, self.depth) as p:
                    xs = self.slab.load(p * pitch + self.row + beyond, RUN)
                    ys = self.slab.load(p * own_pitch + self.lane, RUN)
                    for total, (x, y) in zip(square, product(xs, ys), strict=True):
                        total.set(b.multiply_add(x, y, total))
                b.barrier()
            for i in range(RUN):
                tile.store((self.row + i) * self.lanes + self.lane, square[i * RUN : (i + 1) * RUN])
            b.barrier()

        return dots

    def unrolled(self, count: int) -> AbstractContextManager[Scalar]:
        """A loop that keeps what it indexes in a GPU's registers. PoCL would take minutes over so many."""
        return self.b.range(0, count, unroll=count if self.is_gpu else 1)

    def fetch(
        self,
        rows: Rows,
        corner: tuple[Scalar, Scalar | int],
        count: Scalar,
        size: tuple[int, int],
        place: Callable[[Scalar, Scalar], Scalar],
    ) -> None:
        """Copies a block to the slab, with zeros beyond `count` rows and beyond the width.

        What lies outside reads the last element instead, since loads under no condition travel together.
        """
        b = self.b
        assert size[0] * size[1] % ITEMS == 0
        with b.range(0, size[0] * size[1], ITEMS) as done:
            i, j = _split(done + self.item, size[1])
            column = corner[1] + j
            value = rows.read(corner[0] + b.minimum(i, count - 1), b.minimum(column, rows.width - 1))
            self.slab[place(i, j)] = b.select((i < count) & (column < rows.width), value, 0)


class _Totals:
    """An item's squares are a step apart. Their rows are columns of the totals."""

    def __init__(self, schedule: Simt, width: int) -> None:
        self.schedule, self.width, self.squares = schedule, width, ceil_div(width, schedule.step)
        self.sums = schedule.b.local(schedule.dtype, self.squares * SQUARE, "totals")
        with schedule.unrolled(self.squares * SQUARE) as place:
            self.sums[place] = 0

    def add(self, weights: Pointer, rows: Rows, decay: Pointer | None = None) -> None:
        s, b, sums = self.schedule, self.schedule.b, self.sums
        if decay is not None:
            with s.unrolled(self.squares * SQUARE) as place:
                sums[place] = sums[place] * decay[s.lane + _split(place, RUN)[1]]
        pitch = self.squares * s.step
        depth = power_below(s.room // pitch)
        with b.range(0, s.count, depth, unroll=1) as done:
            count = b.minimum(s.count - done, depth)
            s.fetch(rows, (s.start + done, 0), count, (depth, pitch), lambda i, j: i * pitch + j)
            b.barrier()
            with b.range(0, count) as p:
                ys = weights.load((done + p) * s.lanes + s.lane, RUN)
                with s.unrolled(self.squares) as square:
                    xs = s.slab.load(p * pitch + square * s.step + s.row, RUN)
                    for n, (x, y) in enumerate(product(xs, ys)):
                        sums[square * SQUARE + n] = b.multiply_add(x, y, sums[square * SQUARE + n])
            b.barrier()

    def drain(self, write: Callable[[Lane, Scalar, Scalar], None]) -> None:
        s = self.schedule
        with s.unrolled(self.squares * SQUARE) as place:
            square, within = _split(place, SQUARE)
            i, j = _split(within, RUN)
            lane, column = s.lane + j, square * s.step + s.row + i
            with s.b.when((lane < s.filled) & (column < self.width)):
                write(Lane(lane, s.first + lane), column, self.sums[place])


def _split(number: Scalar, count: int) -> tuple[Scalar, Scalar]:
    """`divmod` of a number that is not negative."""
    b, unsigned = number.builder, number.astype(dt.uint32)
    return b.primitive("div", unsigned, count).astype(b.index), b.primitive("rem", unsigned, count).astype(
        b.index
    )
