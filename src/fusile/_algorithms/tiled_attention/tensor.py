"""What the schedules for tensor cores share. Tiles, totals and the group's own rows stay in registers.

A warp owns 16 lanes. Four neighbouring items share two of them, 8 apart, and each has two of every 8 cells
of those. The other side's rows are copied to shared memory a step ahead of their use.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from fusile import _dtypes as dt
from fusile._algorithms.tiled_attention.schedule import Cell, Combine, Lane, Rows, Schedule, Span
from fusile._algorithms.tiled_matmul.operands import take
from fusile._compiler import ir, tensor_cores
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import ACCESS_BYTES, Pointer
from fusile._compiler.scalar import Scalar
from fusile._compiler.tensor_cores import BLOCK, WARP
from fusile._dtypes import DType
from fusile._integers import power_below, round_up
from fusile._runtime import Limits

SIDE = 2 * BLOCK  #: of the squares that a warp multiplies
WARPS = 4
LONGEST_ROW = 512  #: in bytes
ROOM = 48 << 10  #: for two stages of two operands: the shared memory that every CUDA device gives a group

#: From a column to that operand of a product.
Words: TypeAlias = Callable[[Scalar], list[Scalar]]


def run_of(dtype: DType) -> int:
    """The neighbours that an item copies together. They are a row of a block."""
    return ACCESS_BYTES // dtype.itemsize


def suits(limits: Limits, dtype: DType, widths: Sequence[int]) -> bool:
    is_known = limits.tensor_cores and dt.widened(dtype) is dt.float32
    return is_known and all(n * dtype.itemsize <= LONGEST_ROW and not n % run_of(dtype) for n in widths)


class Tensor(Schedule):
    """Of a matrix of `n` columns an item has `n / 2` numbers, as `add_product` has them."""

    dtype, lanes, items = dt.float32, WARPS * SIDE, WARPS * WARP

    def __init__(self, name: str, stored: DType, widest: int) -> None:
        self.stored, self.run = stored, run_of(stored)
        self.b = b = Builder(name, group=(self.items, 1, 1), warp=WARP)
        self.pitch = round_up(widest, SIDE) + self.run  # the padding spreads a column over the banks
        self.step = min(power_below(ROOM // (4 * self.pitch * stored.itemsize)), 64)
        self.stage_length = 2 * self.step * self.pitch
        self.stages = b.shared(stored, 2 * self.stage_length, "stages")
        self.item = b.position("local_id") & (self.items - 1)
        self.top_lane = (self.item >> 5) * SIDE + (self.item >> 2 & BLOCK - 1)
        self.pair = 2 * (self.item & 3)  #: the first of its two columns in a block

    def unrolled(self, count: int, step: int = 1) -> AbstractContextManager[Scalar]:
        return self.b.range(0, count, step, unroll=count)

    def zeros(self, length: int, dtype: DType = dt.float32) -> Pointer:
        numbers = self.b.local(dtype, length)
        with self.unrolled(length) as place:
            numbers[place] = 0
        return numbers

    def tile(self) -> Pointer:
        return self.zeros(self.step // 2)

    def per_lane(self, dtype: DType | None = None) -> Pointer:
        return self.zeros(2, self.dtype if dtype is None else dtype)

    def totals(self, width: int) -> _Totals:
        return _Totals(self, width)

    def lane(self, place: Scalar) -> Lane:
        """Those beyond the last row repeat it."""
        return Lane(place, self.first + self.b.minimum(self.top_lane + BLOCK * place, self.filled - 1))

    @contextmanager
    def numbers(self, columns: int) -> Iterator[tuple[Scalar, Lane, Scalar]]:
        """The place, lane and column of each of the item's numbers in a matrix."""
        with self.unrolled(columns // 2) as place:
            yield place, self.lane(place >> 1 & 1), (place >> 2) * BLOCK + (place & 1) + self.pair

    @contextmanager
    def each_lane(self) -> Iterator[Lane]:
        with self.unrolled(2) as place:
            yield self.lane(place)

    @contextmanager
    def each_cell(self) -> Iterator[Cell]:
        with self.numbers(self.step) as (place, lane, row):
            yield Cell(
                place, *lane, self.start + (row if self.is_whole else self.b.minimum(row, self.count - 1))
            )

    def pad(self, tile: Pointer, value: float) -> None:
        """Fills the cells beyond the last row."""
        if not self.is_whole:
            with self.numbers(self.step) as (place, _, row):
                tile[place] = self.b.select(row < self.count, tile[place], value)

    def fold(self, combine: Combine, identity: float, into: Pointer, tile: Pointer) -> None:
        self.pad(tile, identity)
        parts = self.per_lane()
        with self.each_lane() as (lane, _):
            parts[lane] = identity
        with self.each_cell() as cell:
            parts[cell.lane] = combine(parts[cell.lane], tile[cell.place])
        with self.each_lane() as (lane, _):
            part = parts[lane]
            for distance in (1, 2):
                part = combine(part, self.b.shuffle(part, distance))
            into[lane] = combine(into[lane], part)

    def weight(self, behind: Scalar, share: Scalar | None = None) -> Scalar:
        power = ir.Register(self.dtype)
        self.b.add_statement(ir.Call(power, "exp", (behind.operand,), rough=self.stored in dt.HALVES))
        weight = Scalar(self.b, self.dtype, power)
        return weight if share is None else weight * share

    def steps(self, span: Span, operands: Sequence[Rows], is_clear: Callable[[], Scalar]) -> Iterator[bool]:
        b, (start, stop) = self.b, span
        self.slots = {rows.memory: i * self.step * self.pitch for i, rows in enumerate(operands)}
        self.stage = stage = b.variable(0, b.index)

        def fetch(first: Scalar) -> None:
            with b.when(first < stop):
                for rows in operands:
                    self.fetch(rows, first, stop)
            tensor_cores.close_batch(b)

        fetch(b.astype(start, b.index))
        for _ in super().steps(span, operands, is_clear):
            tensor_cores.await_batches(b, but=0)
            b.barrier()
            self.full = stage.get()
            stage.set(self.stage_length - stage)
            fetch(self.start + self.step)
            with b.when((self.count == self.step) & is_clear()) as branch:
                self.is_whole = True
                yield True
            with b.otherwise(branch):
                self.is_whole = False
                yield False
        b.barrier()

    def fetch(self, rows: Rows, first: Scalar, stop: Scalar) -> None:
        """With zeros beyond the last row and the last column."""
        b, runs = self.b, round_up(rows.width, SIDE) // self.run
        with self.unrolled(self.step * runs, self.items) as done:
            row, run = take(done + self.item, b.constant(runs, b.index))
            exists = (row < stop - first) & (run < rows.width // self.run)
            place = self.stage + self.slots[rows.memory] + row * self.pitch + run * self.run
            with b.when(row < self.step):
                source = rows.at(first + row, run * self.run)
                tensor_cores.start_copy(self.stages, place, rows.memory, source, exists)

    def blocks(self, rows: Rows, row: Scalar, column: Scalar, transposed: bool = False) -> list[Scalar]:
        """Two by two blocks of the step's rows, as the right operands of two products."""
        halves = [self.item & BLOCK, self.item >> 1 & BLOCK]
        down, across = halves if transposed else reversed(halves)
        across = across if self.run == BLOCK else across >> 1
        own = (down + (self.item & BLOCK - 1)) * self.pitch + across + self.full + self.slots[rows.memory]
        return tensor_cores.load_blocks(self.stages, own + (row * self.pitch + column), transposed)

    def multiply(self, into: Pointer, at: Scalar | int, left: list[Scalar], right: list[Scalar]) -> None:
        """Adds the product of two by two blocks to the eight numbers of a square."""
        for half in (0, 1):
            places = [at + 4 * half + i for i in range(4)]
            sums = [self.b.variable(into[place]) for place in places]
            tensor_cores.add_product(sums, left, right[2 * half : 2 * half + 2], self.stored)
            for place, total in zip(places, sums, strict=True):
                into[place] = total

    def own_words(self, rows: Rows) -> Words:
        """Two by two blocks of the group's own rows, as the left operand of a product."""
        b, count = self.b, round_up(rows.width, SIDE) * 2 // self.run
        words, width = self.zeros(count, dt.uint32), self.run // 4
        with self.unrolled(count) as place, b.when((place >> 1) * self.run < rows.width):
            at = rows.at(self.lane(place & 1).own, (place >> 1) * self.run + (self.item & 3) * width)
            words[place] = tensor_cores.word_of(rows.memory.load(at, width), self.stored)
        return lambda column: [words[(column >> width) + i] for i in range(4)]

    def own_dots(self, into: Pointer, x: Rows, y: Rows) -> None:
        """They are the diagonal of a product."""
        b, left, right, lane = self.b, self.own_words(x), self.own_words(y), self.item >> 2 & BLOCK - 1
        square = self.product(x.width, left, lambda column: [right(column)[i] for i in (0, 2, 1, 3)])
        for half in (0, 1):
            mine = b.select(lane & 1 == 0, square[6 * half], square[6 * half + 1])
            into[half] = b.shuffle(mine, 4 * lane + (lane >> 1))

    @abstractmethod
    def product(self, depth: int, left: Words, right: Words) -> Pointer:
        """A square of sums over so many columns, rounded as those of a tile are."""

    @abstractmethod
    def mix(self, sums: Pointer, columns: int, weights: Pointer, rows: Rows, decay: Pointer | None) -> None:
        """`Totals.add`, for a matrix of so many columns."""


class _Totals:
    def __init__(self, schedule: Tensor, width: int) -> None:
        self.schedule, self.width, self.columns = schedule, width, round_up(width, SIDE)
        self.sums = schedule.zeros(self.columns // 2)

    def add(self, weights: Pointer, rows: Rows, decay: Pointer | None = None) -> None:
        self.schedule.pad(weights, 0)
        self.schedule.mix(self.sums, self.columns, weights, rows, decay)

    def drain(self, write: Callable[[Lane, Scalar, Scalar], None]) -> None:
        s = self.schedule
        with s.numbers(self.columns) as (place, lane, column):
            exists = (s.top_lane + BLOCK * lane.place < s.filled) & (column & -s.run < self.width)
            with s.b.when(exists):
                write(lane, column, self.sums[place])
