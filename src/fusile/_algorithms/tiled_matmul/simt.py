"""The GPU's matmul kernels. A group computes a square tile, and each item a smaller square in registers.

The operands pass through shared memory in slabs, a few steps of the inner axis deep. There are two places
for each, so the next slab arrives while this one is used, and one barrier a slab is enough.
Every element is summed in one fixed order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.tiled_matmul.operands import Strided, Tabled, matrices, take, tiles
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar, Variable
from fusile._dtypes import DType
from fusile._integers import ceil_div, log2

#: The bits of an item's number that go to its column. A warp covers 4 x 8 items, and so reads few addresses.
LANE_BITS = (1, 2, 4, 32)

RUN = 4  #: the neighbours that an item moves together


class Tiling(NamedTuple):
    side: int  #: a group has side x side items
    share: int  #: an item has share x share results
    depth: int  #: of a slab

    @property
    def tile(self) -> int:
        return self.side * self.share

    @property
    def items(self) -> int:
        return self.side**2

    @property
    def shape(self) -> tuple[int, int]:
        return self.tile, self.tile

    @property
    def pitch(self) -> int:
        """Of a slab's lines. The padding spreads the writes of a transposition over the banks."""
        return self.tile + RUN

    @property
    def resident(self) -> int:
        """As in `ir.Kernel`. Two of the largest tiles just fit, and one alone takes a quarter longer."""
        return 2 if self.tile >= 128 else 0

    @property
    def lane_bits(self) -> list[int]:
        """The bits of an item's number that choose its columns. The others choose its rows."""
        return list(LANE_BITS[: log2(self.side)])

    def groups(self, batch: int, m: int, n: int) -> int:
        return batch * ceil_div(m, self.tile) * ceil_div(n, self.tile)

    def shared_bytes(self, dtype: DType) -> int:
        return 4 * self.depth * self.pitch * accumulator(dtype).itemsize


class Variant(NamedTuple):
    dtype: DType
    result: DType  #: the accumulator's dtype, when the inner axis is cut into parts
    index_type: DType
    tiling: Tiling
    a_transposed: bool
    b_transposed: bool
    aligned: bool  #: whether, in all three matrices, every run is aligned and whole
    tabled: tuple[bool, bool] = (False, False)  #: whether `out` is `Tabled`, and whether `a` and `b` are


def accumulator(dtype: DType) -> DType:
    if dt.kind(dtype) in "fc":
        return dt.widened(dtype)
    return dt.uint64 if dtype.itemsize == 8 else dt.uint32


def build(variant: Variant) -> ir.Kernel:
    """Takes the matrices `out`, `a` and `b`, then m, n, k, and the number and length of k's parts.

    The grid has a group for each tile of each part. `out` has a matrix for each part. Tables come first.
    """
    tiling, dtype, aligned = variant.tiling, variant.dtype, variant.aligned
    name = "contraction" if any(variant.tabled) else "matmul"
    b = Builder(name, index=variant.index_type, group=(tiling.items, 1, 1))
    b.kernel.resident = tiling.resident
    tables = b.buffer(b.index, "tables") if any(variant.tabled) else None
    out = matrices(b, variant.result, "out", tables if variant.tabled[0] else None)
    left = matrices(b, dtype, "a", tables, variant.a_transposed)
    right = matrices(b, dtype, "b", tables, variant.b_transposed)
    m, n, k, parts, span = (b.parameter(b.index, name) for name in ("m", "n", "k", "parts", "span"))

    rest, tile_column = take(b.position("group_id"), tiles(n, tiling.tile))
    matrix, tile_row = take(rest, tiles(m, tiling.tile))
    batch, part = take(matrix, parts)
    top, first_column = tile_row * tiling.tile, tile_column * tiling.tile
    start = part * span
    length = b.minimum(k - start, span)

    tile = Tile(b, tiling, aligned)
    tile.multiply(
        (left, right),
        (variant.a_transposed, variant.b_transposed),
        (batch, top, first_column, start),
        (m, n, length),
    )
    for (i, row), (j, column) in product(enumerate(tile.rows), enumerate(tile.columns)):
        y, x = top + row, first_column + column
        with b.when((y < m) & (x < n)):
            out.data.store(out.at(matrix, y, x), tile.results(i, j))
    return b.finish()


class Tile:
    """An item's part in a group's tile. It has `width` results from each of its `rows` and `columns` on."""

    def __init__(self, b: Builder, tiling: Tiling, aligned: bool) -> None:
        self.builder, self.tiling, self.width = b, tiling, RUN if aligned else 1
        # The mask tells the compiler that shared indices are small, so that it folds their constant parts.
        self.item = b.position("local_id").astype(dt.int32) & (tiling.items - 1)
        row, column = _corner(self.item, tiling)
        self.rows = [row + _spread(i, tiling.side) for i in range(tiling.share)]
        self.columns = [column + _spread(j, tiling.side) for j in range(0, tiling.share, self.width)]

    def multiply(
        self,
        operands: Sequence[Strided | Tabled],
        transposed: Sequence[bool],
        corner: tuple[Scalar, Scalar, Scalar, Scalar | int],
        extents: tuple[Scalar, Scalar, Scalar],
    ) -> None:
        """The `corner` is a batch, a row, a column and a step of the inner axis, where `length` begins."""
        b, tiling, dtype = self.builder, self.tiling, operands[0].data.dtype
        (batch, top, first_column, start), (m, n, length) = corner, extents
        slabs = (
            _Slab(self, operands[0], False, not transposed[0], (batch, top, start), m),
            _Slab(self, operands[1], True, transposed[1], (batch, first_column, start), n),
        )
        square = _winding(tiling.share)
        totals = self._totals = {place: b.variable(0, accumulator(dtype), "total") for place in square}

        for slab in slabs:
            slab.fetch(0, length)
        with b.range(0, b.maximum(length, 1), tiling.depth, unroll=1) as done:
            stage = (done & tiling.depth).astype(dt.int32)  # the first row of the place to use
            for slab in slabs:
                slab.publish(stage)
            b.barrier()
            for slab in slabs:
                slab.fetch(done + tiling.depth, length)
            with b.range(0, tiling.depth, unroll=tiling.depth) as step:
                xs, ys = slabs[0].read(stage, step, self.rows[0]), slabs[1].read(stage, step, self.columns[0])
                for i, j in square:
                    total, x, y = totals[i, j], xs[i], ys[j]
                    total.set(total | x & y if dtype is dt.bool_ else b.multiply_add(x, y, total))

    def results(self, i: int, j: int) -> Sequence[Scalar]:
        return [self._totals[i, j * self.width + lane] for lane in range(self.width)]


def _winding(share: int) -> list[tuple[int, int]]:
    """An item's results, in an order in which each has an operand of the one before it.

    A GPU then has that operand at hand. Reading all three from registers takes it a further cycle.
    """
    runs = [range(first, first + RUN) for first in range(0, share, RUN)]
    return [(i, j) for run in runs for i in range(share) for j in (reversed(run) if i % 2 else run)]


def _corner(item: Scalar, tiling: Tiling) -> tuple[Scalar, Scalar]:
    """An item's first row and column in the tile."""

    def gathered(bits: Sequence[int]) -> Scalar:
        return RUN * sum(((item >> log2(bit) & 1) << i for i, bit in enumerate(bits)), item & 0)

    others = [1 << i for i in range(log2(tiling.items)) if 1 << i not in tiling.lane_bits]
    return gathered(others), gathered(tiling.lane_bits)


def _spread(i: int, side: int) -> int:
    """Where an item's i-th row or column lies. Its runs are far apart, so that those of neighbours touch."""
    return i // RUN * RUN * side + i % RUN


class _Run(NamedTuple):
    """Neighbours in global memory that an item carries into each slab."""

    outer: Scalar
    inner: Scalar
    source: Callable[[Scalar | int], Scalar]  #: their index for the slab that starts there
    inside: Scalar  #: of the outer axis
    held: list[Variable]


class _Slab:
    """The way of one operand from global memory, through registers, to shared memory.

    Its outer axis is the one that it shares with the result. In shared memory that axis varies fastest.
    """

    def __init__(
        self,
        tile: Tile,
        matrix: Strided | Tabled,
        is_right: bool,
        along_inner: bool,
        corner: tuple[Scalar, Scalar, Scalar | int],
        extent: Scalar,
    ) -> None:
        """The `corner` is a batch and places on the outer and inner axes. The `extent` is the outer's."""
        b, tiling, item, width, data = tile.builder, tile.tiling, tile.item, tile.width, matrix.data
        batch, first, start = corner
        self.builder, self.tiling, self.data, self.along_inner = b, tiling, data, along_inner
        self.shared = b.shared(accumulator(data.dtype), 2 * tiling.depth * tiling.pitch, "slab")
        self.runs = []
        line = tiling.depth if along_inner else tiling.tile
        for base in range(0, tiling.tile * tiling.depth, tiling.items * width):
            place = item * width + base
            slow, fast = place // line, place % line
            outer, inner = (slow, fast) if along_inner else (fast, slow)
            held = [b.variable(0, data.dtype, data.buffer.name) for _ in range(width)]
            i, j = first + outer, start + inner
            if isinstance(matrix, Tabled):  # a table ends at the edge
                i = b.minimum(i, extent - 1)
            source = matrix.line(batch, j, i, True) if is_right else matrix.line(batch, i, j, False)
            self.runs.append(_Run(outer, inner, source, outer < extent - first, held))

    def fetch(self, start: Scalar | int, stop: Scalar) -> None:
        """Into registers, with zeros beyond the edges."""
        for run in self.runs:
            for variable in run.held:
                variable.set(0)
            with self.builder.when(run.inside & (run.inner < stop - start)):
                values = self.data.load(run.source(start), len(run.held))
                for variable, value in zip(run.held, values, strict=True):
                    variable.set(value)

    def publish(self, stage: Scalar) -> None:
        for run in self.runs:
            place = self._place(stage, run.inner, run.outer)
            if self.along_inner:
                for step, value in enumerate(run.held):
                    self.shared[place + step * self.tiling.pitch] = value
            else:
                self.shared.store(place, run.held)

    def read(self, stage: Scalar, step: Scalar, corner: Scalar) -> list[Scalar]:
        """What an item needs of one step."""
        place = self._place(stage, step.astype(dt.int32), corner)
        runs = [_spread(i, self.tiling.side) for i in range(0, self.tiling.share, RUN)]
        return [value for run in runs for value in self.shared.load(place + run, RUN)]

    def _place(self, stage: Scalar, inner: Scalar, outer: Scalar) -> Scalar:
        return stage * self.tiling.pitch + outer + inner * self.tiling.pitch


def build_sum(variant: tuple[DType, DType, int, bool]) -> ir.Kernel:
    """Adds up the parts in order. Takes any tables, `out`, the parts, batch, m, n and their number."""
    dtype, index, items, tabled = variant
    b = Builder("matmul_sum", index=index, group=(items, 1, 1))
    out = matrices(b, dtype, "out", b.buffer(index, "tables") if tabled else None)
    partial = b.buffer(accumulator(dtype), "partial")
    batches, m, n, parts = (b.parameter(index, name) for name in ("batches", "m", "n", "parts"))
    batch, place = take(b.global_id(), m * n)
    with b.when(batch < batches):
        total = b.variable(0, partial.dtype, "total")
        with b.range(0, parts, unroll=16) as part:  # few items have many parts, and wait for each load
            total.set(total + partial[(batch * parts + part) * (m * n) + place])
        out.data[out.at(batch, *take(place, n))] = total
    return b.finish()
