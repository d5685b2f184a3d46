"""The CPU's schedule. A group is one thread, and its lanes are those of vectors.

Both products multiply vectors of lanes by single elements of a step's rows. So nothing is summed across a
vector, and only the group's own rows are ever transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from fusile import _dtypes as dt
from fusile._algorithms.tiled_attention.schedule import Cell, Combine, Lane, Rows, Schedule
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._integers import round_up
from fusile._runtime import Limits

#: A product keeps this many rows of this many vectors in registers.
ROWS, VECTORS = 6, 2


class Loops(Schedule):
    lanes, step = 64, 48

    #: Of a tile's rows. With a power of two, a column would fall into few sets of the cache.
    pitch = lanes + 16

    def __init__(self, name: str, dtype: DType, widest: int, limits: Limits) -> None:
        self.b, self.dtype = Builder(name, index=dt.int64, group=(1, 1, 1)), dtype
        self.strip = VECTORS * limits.vector_bytes // dtype.itemsize
        self.panel_pitch = round_up(widest, ROWS)
        self.panel = self.zeros(self.step * self.panel_pitch)

    def zeros(self, length: int, dtype: DType | None = None) -> Pointer:
        """Idle lanes and rows compute too, and stray subnormal numbers would slow them."""
        room = self.b.local(self.dtype if dtype is None else dtype, length)
        with self.b.range(0, length, independent=True) as i:
            room[i] = 0
        return room

    def tile(self) -> Pointer:
        return self.zeros(self.step * self.pitch)

    def per_lane(self, dtype: DType | None = None) -> Pointer:
        return self.zeros(self.lanes, dtype)

    def totals(self, width: int) -> _Totals:
        return _Totals(self, width)

    @contextmanager
    def each_lane(self) -> Iterator[Lane]:
        with self.b.range(0, self.filled, independent=True, unroll=1) as lane:
            yield Lane(lane, self.first + lane)

    @contextmanager
    def each_cell(self) -> Iterator[Cell]:
        b, lanes = self.b, (self.filled + (self.strip - 1)) & -self.strip
        with b.range(0, self.count) as row, b.range(0, lanes, independent=True, unroll=VECTORS) as lane:
            yield Cell(row * self.pitch + lane, lane, self.first + lane, self.start + row)

    def fold(self, combine: Combine, identity: float, into: Pointer, tile: Pointer) -> None:
        b = self.b
        with b.range(0, self.filled, self.strip) as lane:
            totals = [b.variable(x) for x in into.load(lane, self.strip)]
            with b.range(0, self.count) as row:
                for total, x in zip(totals, tile.load(row * self.pitch + lane, self.strip), strict=True):
                    total.set(combine(total, x))
            into.store(lane, totals)

    def dots_with(self, own: Rows) -> Callable[[Pointer, Rows], None]:
        b, turned = self.b, self.zeros(own.width * self.pitch)
        with b.range(0, self.filled) as lane, b.range(0, own.width, unroll=4) as column:
            turned[column * self.pitch + lane] = own.read(self.first + lane, column)

        def dots(tile: Pointer, rows: Rows) -> None:
            self.pack(rows)
            for place, _, total in self.product(self.count, own.width, (self.panel_pitch, 1), turned):
                tile[place] = total

        return dots

    def staged(self, read: Callable[[Scalar, Scalar], Scalar], by_lane: bool) -> Callable[[Cell], Scalar]:
        b, tile = self.b, self.b.local(self.dtype, self.step * self.pitch)
        lanes, rows = partial(b.range, 0, self.filled), partial(b.range, 0, self.count)
        if by_lane:  # copying whole vectors first keeps many more of the memory's lines in flight
            lines = b.local(self.dtype, self.lanes * self.step)
            with lanes() as lane, rows(independent=True, unroll=1) as row:
                lines[lane * self.step + row] = read(self.first + lane, self.start + row)
        with rows() as row, lanes(independent=True, unroll=1) as lane:
            value = lines[lane * self.step + row] if by_lane else read(self.first + lane, self.start + row)
            tile[row * self.pitch + lane] = value
        return lambda cell: tile[cell.place]

    def pack(self, rows: Rows) -> None:
        """Copies the step's rows to the panel, where they are dense and widened."""
        b = self.b
        with b.range(0, self.count) as row, b.range(0, rows.width, independent=True, unroll=1) as column:
            self.panel[row * self.panel_pitch + column] = rows.read(self.start + row, column)

    def product(
        self, rows: Scalar | int, depth: Scalar | int, strides: tuple[int, int], right: Pointer
    ) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
        """The place, lane and value of each element of `panel @ right`, for the panel with these strides."""
        b = self.b
        with b.range(0, self.filled, self.strip) as lane, b.range(0, rows, ROWS) as row:
            totals = [[b.variable(0, self.dtype) for _ in range(self.strip)] for _ in range(ROWS)]
            with b.range(0, depth, unroll=2) as p:
                vectors, corner = right.load(p * self.pitch + lane, self.strip), row * strides[0]
                for i, line in enumerate(totals):
                    factor = self.panel[corner + p * strides[1] + i * strides[0]]
                    for total, x in zip(line, vectors, strict=True):
                        total.set(b.multiply_add(factor, x, total))
            corner = row * self.pitch + lane
            for i, line in enumerate(totals):
                for j, total in enumerate(line):
                    yield corner + (i * self.pitch + j), lane + j, total


class _Totals:
    def __init__(self, schedule: Loops, width: int) -> None:
        self.schedule, self.width = schedule, width
        self.sums = schedule.zeros(round_up(width, ROWS) * schedule.pitch)

    def add(self, weights: Pointer, rows: Rows, decay: Pointer | None = None) -> None:
        s, sums = self.schedule, self.sums
        s.pack(rows)
        for place, lane, part in s.product(self.width, s.count, (1, s.panel_pitch), weights):
            sums[place] = (
                sums[place] + part if decay is None else s.b.multiply_add(sums[place], decay[lane], part)
            )

    def drain(self, write: Callable[[Lane, Scalar, Scalar], None]) -> None:
        s = self.schedule
        with s.b.range(0, s.filled) as lane, s.b.range(0, self.width, independent=True, unroll=1) as column:
            write(Lane(lane, s.first + lane), column, self.sums[column * s.pitch + lane])
