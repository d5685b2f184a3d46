"""A group's tile of a product in half precision, on tensor cores.

The operands are copied straight to shared memory, in slabs that are under way a few stages ahead of their
use. Each warp multiplies one rectangle. Its results are scattered among the lanes in pairs, so they are
rounded and pass through the same shared memory, which gives each item whole runs. Every element is summed
in the order of the inner axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.tiled_matmul.operands import Strided
from fusile._compiler import tensor_cores
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._compiler.tensor_cores import BLOCK, SQUARE, WARP
from fusile._dtypes import DType
from fusile._integers import log2

RUN = BLOCK  #: the neighbours that an item moves together
STEP = 2 * BLOCK  #: the side of what a warp loads at once

#: The runs that cover all banks of shared memory.
_BANKS = 8


class Tiling(NamedTuple):
    """All but the number of stages are powers of two. The items together copy eight lines or more."""

    shape: tuple[int, int]
    warps: tuple[int, int]  #: down and across
    depth: int  #: of a slab
    stages: int
    in_squares: bool = False  #: then the columns and the depth are a square's, and so are four warps' rows

    @property
    def items(self) -> int:
        return WARP * self.warps[0] * self.warps[1]

    @property
    def lanes(self) -> int:
        """The items that have results in one row."""
        return self.shape[1] // RUN

    @property
    def lane_bits(self) -> list[int]:
        return [1 << bit for bit in range(log2(self.lanes))]

    @property
    def stage_length(self) -> int:
        return sum(self.shape) * self.depth

    def shared_bytes(self, dtype: DType) -> int:
        return max(self.stages * self.stage_length, self.shape[0] * self.shape[1]) * dtype.itemsize


class Tile:
    """As `simt.Tile`."""

    width = RUN

    def __init__(self, b: Builder, tiling: Tiling, dtype: DType) -> None:
        self.builder, self.tiling, self.dtype = b, tiling, dtype
        self.shared = b.shared(dtype, tiling.shared_bytes(dtype) // dtype.itemsize, "stages")
        self.item = b.position("local_id").astype(dt.int32) & (tiling.items - 1)
        row, lane = _divided(self.item, tiling.lanes)
        self.rows = [row + i for i in range(0, tiling.shape[0], tiling.items // tiling.lanes)]
        self.columns = [lane * RUN]

    def multiply(
        self,
        operands: Sequence[Strided],
        transposed: Sequence[bool],
        corner: tuple[Scalar, Scalar, Scalar, Scalar | int],
        extents: tuple[Scalar, Scalar, Scalar],
    ) -> None:
        b, tiling, k = self.builder, self.tiling, extents[2]
        depth, stage_length, ahead = tiling.depth, tiling.stage_length, tiling.stages - 1
        warp, lane = _divided(self.item, WARP)
        width = tiling.shape[1] // tiling.warps[1]
        down, across = _divided(warp, tiling.warps[1])
        top, first = down * STEP, across * width
        bands = range(0, tiling.shape[0], tiling.warps[0] * STEP)  # each has some rows of every warp
        left, right = (
            _Slab(self, operands[side], side, transposed[side] == bool(side), corner, extents[side])
            for side in (0, 1)
        )
        totals = {
            place: [b.variable(0, dt.float32, "total") for _ in range(4)]
            for place in product(bands, range(0, width, BLOCK))
        }

        def fetch(stage: Scalar | int, start: Scalar | int) -> None:
            with b.when(start < k):
                left.fetch(stage, start, k)
                right.fetch(stage, start, k)
            tensor_cores.close_batch(b)

        def add_blocks(stage: Scalar) -> None:
            for step in range(0, depth, STEP):
                xs = {i: left.read(stage, top, i, step) for i in bands}
                for j in range(0, width, STEP):
                    ys = right.read(stage, first, j, step)
                    for i, x in xs.items():
                        tensor_cores.add_product(totals[i, j], x, ys[:2], self.dtype)
                        tensor_cores.add_product(totals[i, j + BLOCK], x, ys[2:], self.dtype)

        def add_squares(stage: Scalar) -> None:
            for i in bands:
                square = [total for j in range(0, SQUARE, BLOCK) for total in totals[i, j]]
                places = stage + ((top & -SQUARE) + i) * depth, stage + right.base
                tensor_cores.add_square_product(square, self.shared, *places, transposed[1])

        for stage in range(tiling.stages):
            fetch(stage * stage_length, stage * depth)
        full = b.variable(0, dt.int32, "full")
        with b.range(0, b.maximum(k, 1), depth, unroll=1) as done:
            tensor_cores.await_batches(b, but=ahead)
            if tiling.in_squares:
                tensor_cores.publish(b)
            b.barrier()
            (add_squares if tiling.in_squares else add_blocks)(full)
            b.barrier()
            fetch(full, done + tiling.stages * depth)
            full.set(b.select(full == ahead * stage_length, 0, full + stage_length))

        row, pair = _divided(lane, 4)
        own = _place(top + row, first, tiling.shape[1]) + 2 * pair
        for (i, j), values in totals.items():
            for half in (0, 1):
                place = (own ^ j) + (i + half * BLOCK) * tiling.shape[1]
                self.shared.store(place, values[2 * half : 2 * half + 2])
        b.barrier()

    def results(self, i: int, j: int) -> Sequence[Scalar]:
        return self.shared.load(_place(self.rows[i], self.columns[j], self.tiling.shape[1]), RUN)


class _Slab:
    """The way of one operand through shared memory, in lines that run as they do in global memory."""

    def __init__(
        self,
        tile: Tile,
        matrix: Strided,
        side: int,
        along_inner: bool,
        corner: tuple[Scalar, Scalar, Scalar, Scalar | int],
        extent: Scalar,
    ) -> None:
        """The `side` is 0 for the left operand and 1 for the right. The `extent` is its outer axis's."""
        tiling, batch, first, start = tile.tiling, corner[0], corner[1 + side], corner[3]
        self.tile, self.data, self.side, self.along_inner = tile, matrix.data, side, along_inner
        self.length = tiling.depth if along_inner else tiling.shape[side]  #: of a line
        self.base = side * tiling.shape[0] * tiling.depth
        self.runs = []
        line, run = _divided(tile.item, self.length // RUN)
        own = _place(line, run * RUN, self.length) + self.base
        for skipped in range(0, tiling.shape[side] * tiling.depth, tiling.items * RUN):
            slow, fast = line + skipped // self.length, run * RUN
            outer, inner = (slow, fast) if along_inner else (fast, slow)
            i, j = first + outer, start + inner
            source = matrix.line(batch, j, i, True) if side else matrix.line(batch, i, j, False)
            self.runs.append((own + skipped, source, i < extent, inner))

    def fetch(self, stage: Scalar | int, start: Scalar | int, stop: Scalar) -> None:
        """With zeros beyond the edges."""
        for place, source, inside, inner in self.runs:
            exists = inside & (inner + start < stop)
            tensor_cores.start_copy(self.tile.shared, place + stage, self.data, source(start), exists)

    def read(self, stage: Scalar, corner: Scalar, outer: int, inner: int) -> list[Scalar]:
        """The four blocks at `corner + outer` and `inner`, in the order of `add_product`."""
        lane = self.tile.item
        halves = [lane & BLOCK, lane >> 1 & BLOCK]
        along, within = reversed(halves) if self.side else halves
        slow, fast = (corner + along, within) if self.along_inner else (within, corner + along)
        lines, position = (outer, inner) if self.along_inner else (inner, outer)
        own = _place(slow + (lane & (BLOCK - 1)), fast, self.length)
        place = (own ^ position) + stage + (lines * self.length + self.base)
        return tensor_cores.load_blocks(self.tile.shared, place, not self.along_inner)


def _place(line: Scalar, position: Scalar, length: int) -> Scalar:
    """Lines exchange their runs among themselves, so that one position of eight lines covers all banks."""
    runs = length // RUN
    turn = line >> log2(max(_BANKS // runs, 1)) & (min(runs, _BANKS) - 1)
    return line * length + (position ^ turn * RUN)


def _divided(number: Scalar, power: int) -> tuple[Scalar, Scalar]:
    return number >> log2(power), number & (power - 1)
