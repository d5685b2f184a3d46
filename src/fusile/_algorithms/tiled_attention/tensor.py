"""The schedule for half precision on tensor cores. Tiles, totals and the group's own rows stay in registers.

A warp owns 16 lanes. Four neighbouring items share two of them, 8 apart, and each has two of every 8 cells
of those. The other side's rows are copied to shared memory a step ahead of their use.
Weights are rounded to half precision for their products, as they are in the composed form.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from fusile import _dtypes as dt
from fusile._algorithms.tiled_attention.schedule import Cell, Combine, Lane, Rows, Schedule, Span
from fusile._algorithms.tiled_matmul.operands import take
from fusile._compiler import ir, tensor_cores
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._compiler.tensor_cores import BLOCK, WARP
from fusile._dtypes import DType
from fusile._integers import round_up
from fusile._runtime import Limits

RUN = BLOCK  #: the neighbours that an item copies together
SIDE = 2 * BLOCK  #: of the squares that a warp multiplies
WARPS = 4
WIDEST = 256


def suits(limits: Limits, dtype: DType, widths: Sequence[int]) -> bool:
    return limits.tensor_cores and dtype in dt.HALVES and all(n <= WIDEST and not n % RUN for n in widths)


class Tensor(Schedule):
    """Of a matrix of `n` columns an item has `n / 2` numbers, as `add_product` has them."""

    dtype, lanes, items = dt.float32, WARPS * SIDE, WARPS * WARP

    def __init__(self, name: str, stored: DType, widest: int) -> None:
        self.stored = stored
        self.step = 64 if widest <= 80 else 32 if widest <= 176 else 16  # the stages must fit in 48 kB
        self.b = b = Builder(name, group=(self.items, 1, 1), warp=WARP)
        self.pitch = round_up(widest, SIDE) + RUN  # the padding spreads a column over the banks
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
        self.b.add_statement(ir.Call(power := ir.Register(self.dtype), "exp", (behind.operand,), rough=True))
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
        b, runs = self.b, round_up(rows.width, SIDE) // RUN
        with self.unrolled(self.step * runs, self.items) as done:
            row, run = take(done + self.item, b.constant(runs, b.index))
            exists = (row < stop - first) & (run < rows.width // RUN)
            place = self.stage + self.slots[rows.memory] + row * self.pitch + run * RUN
            with b.when(row < self.step):
                source = rows.at(first + row, run * RUN)
                tensor_cores.start_copy(self.stages, place, rows.memory, source, exists)

    def blocks(self, rows: Rows, row: Scalar, column: Scalar, transposed: bool) -> list[Scalar]:
        """A square of the step's rows, as the right operands of two products."""
        halves = [self.item & BLOCK, self.item >> 1 & BLOCK]
        down, across = halves if transposed else reversed(halves)
        own = (down + (self.item & BLOCK - 1)) * self.pitch + across + self.full + self.slots[rows.memory]
        words = tensor_cores.load_blocks(self.stages, own + (row * self.pitch + column), transposed)
        return [tensor_cores.made_finite(x, self.stored) for x in words] if rows.tamed else words

    def multiply(self, into: Pointer, at: Scalar | int, left: list[Scalar], right: list[Scalar]) -> None:
        """Adds the product of two squares to eight numbers."""
        for half in (0, 1):
            places = [at + 4 * half + i for i in range(4)]
            sums = [self.b.variable(into[place]) for place in places]
            tensor_cores.add_product(sums, left, right[2 * half : 2 * half + 2], self.stored)
            for place, total in zip(places, sums, strict=True):
                into[place] = total

    def own_words(self, rows: Rows) -> Callable[[Scalar], list[Scalar]]:
        """A function from a column to that square of the group's own rows."""
        b, columns = self.b, round_up(rows.width, SIDE)
        words = self.zeros(columns // 4, dt.uint32)
        with self.numbers(columns) as (place, lane, column):
            is_first = (place & 1 == 0) & (column - self.pair < rows.width)
            with b.when(is_first):
                pair = rows.memory.load(rows.at(lane.own, column), 2)
                words[place >> 1] = tensor_cores.word_of(pair, self.stored)
        return lambda column: [words[(column >> 2) + i] for i in range(4)]

    def dots_with(self, own: Rows) -> Callable[[Pointer, Rows], None]:
        square = self.own_words(own)

        def dots(tile: Pointer, rows: Rows) -> None:
            with self.numbers(self.step) as (place, _, _):
                tile[place] = 0
            with self.unrolled(own.width, SIDE) as column, self.unrolled(self.step, SIDE) as row:
                self.multiply(tile, row >> 1, square(column), self.blocks(rows, row, column, False))

        return dots

    def own_dots(self, into: Pointer, x: Rows, y: Rows) -> None:
        """They are the diagonal of a product."""
        b, left, right, lane = self.b, self.own_words(x), self.own_words(y), self.item >> 2 & BLOCK - 1
        product = self.zeros(BLOCK)
        with self.unrolled(x.width, SIDE) as column:
            words = right(column)
            self.multiply(product, 0, left(column), words[::2] + words[1::2])
        for half in (0, 1):
            mine = b.select(lane & 1 == 0, product[6 * half], product[6 * half + 1])
            into[half] = b.shuffle(mine, 4 * lane + (lane >> 1))


class _Totals:
    def __init__(self, schedule: Tensor, width: int) -> None:
        self.schedule, self.width, self.columns = schedule, width, round_up(width, SIDE)
        self.sums = schedule.zeros(self.columns // 2)

    def add(self, weights: Pointer, rows: Rows, decay: Pointer | None = None) -> None:
        s, sums = self.schedule, self.sums
        s.pad(weights, 0)
        if decay is not None:
            with s.numbers(self.columns) as (place, lane, _):
                sums[place] = sums[place] * decay[lane.place]
        with s.unrolled(s.step, SIDE) as row:
            cells = [weights[(row >> 1) + i] for i in range(BLOCK)]
            left = [tensor_cores.word_of(cells[i : i + 2], s.stored) for i in range(0, BLOCK, 2)]
            with s.unrolled(self.columns, SIDE) as column:
                s.multiply(sums, column >> 1, left, s.blocks(rows, row, column, True))

    def drain(self, write: Callable[[Lane, Scalar, Scalar], None]) -> None:
        s = self.schedule
        with s.numbers(self.columns) as (place, lane, column):
            exists = (s.top_lane + BLOCK * lane.place < s.filled) & (column - s.pair < self.width)
            with s.b.when(exists):
                write(lane, column, self.sums[place])
