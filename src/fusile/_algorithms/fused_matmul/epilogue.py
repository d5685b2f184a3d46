"""The kernel of a product and what follows it: the emitter's code runs on each tile, where that lies.

The spec has the product's rows, those of all its matrices together, and its columns for axes. Without a
reduction, a group has one tile. With one, it has all the tiles of its rows, one after another.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice, product
from typing import NamedTuple

from fusile._algorithms.fused_matmul import matrices, tensor
from fusile._algorithms.tiled_matmul import simt
from fusile._compiler import ir
from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import ORIGIN, Coordinate, Emitter, Pass, Point, Template, pack
from fusile._fusion.schedules.running import Running
from fusile._fusion.spec import Geometry, Spec
from fusile._integers import ceil_div

ROWS, COLUMNS = range(2)


class Options(NamedTuple):
    tiling: simt.Tiling | tensor.Tiling
    element: int  #: the term that is the product. Its first two operands are the tables of the matrices
    transposed: tuple[bool, bool]
    aligned: bool
    is_ragged: bool  #: the last tile of a row reaches beyond it
    warp: int
    resident: int  #: groups that a multiprocessor should have the registers for
    batch: int  #: rows of an item whose loads are in flight together


def build(spec: Spec, options: Options) -> Template:
    return _Kernel(spec, options).build()


class _Kernel:
    def __init__(self, spec: Spec, options: Options) -> None:
        self.spec, self.options, tiling = spec, options, options.tiling
        emitter = self.emitter = Emitter(spec, tiling.items, rows=[ROWS])
        b = self.b = emitter.builder
        b.kernel.early, b.kernel.resident = True, options.resident
        _, self.dtype, _, (*tables, _) = spec.terms[options.element]
        self.operands = [
            matrices.operand(emitter, table, name, transposed)
            for table, transposed, name in zip(tables, options.transposed, "ab", strict=True)
        ]
        self.m, self.n = emitter.size("m"), emitter.extent(COLUMNS)
        self.tile: simt.Tile | tensor.Tile
        if isinstance(tiling, simt.Tiling):
            self.tile = simt.Tile(b, tiling, options.aligned)
        else:
            self.tile = tensor.Tile(b, tiling, self.dtype)

    def build(self) -> Template:
        b, emitter, tile = self.b, self.emitter, self.tile
        height, width = self.options.tiling.shape
        (each,), row_outputs = emitter.passes([COLUMNS])
        group = column = b.position("group_id")
        if not each.reductions:
            group, column = emitter.divide(group, "across", partial(_tiles_across, width))
        self.matrix, row = emitter.divide(group, "down", partial(_tiles_down, height))
        self.top = row * height

        totals = [[Running(emitter, reduction) for reduction in each.reductions] for _ in tile.rows]
        for total in (total for row_totals in totals for total in row_totals if total.reducer.indexed):
            total.state[1].set(tile.columns[0])  # which is the answer if no element beats the neutral one
        with b.range(0, self.n, width, unroll=1) if each.reductions else nullcontext(column * width) as first:
            corner, extents = (self.matrix, self.top, first, 0), (self.m, self.n, emitter.size("k"))
            tile.multiply(self.operands, self.options.transposed, corner, extents)
            self._consume(each, first, totals)
            if each.reductions:
                b.barrier()  # the next tile overwrites the shared memory

        if each.reductions:
            rows, is_owner = self._across_lanes(totals)
            for place, *parts in rows:
                found = iter(parts)
                states = {r: list(islice(found, len(self.spec.terms[r].args))) for r in each.reductions}
                with b.when(is_owner & (self.top + place < self.m)):
                    point = self._row(self.top + place), ORIGIN
                    emitter.compute_and_store(row_outputs, [[point]], states.__getitem__)
        return emitter.finish()

    def _row(self, row: Scalar) -> Coordinate:
        return Coordinate(self.matrix * self.m + self.b.minimum(row, self.m - 1))

    def _consume(self, each: Pass, first: Scalar, totals: Sequence[Sequence[Running]]) -> None:
        """Beyond the edges only loads are made, of the last elements again. No op sees a tile's padding."""
        b, emitter, tile = self.b, self.emitter, self.tile
        starts = [first + column for column in tile.columns]
        is_ragged = self.options.is_ragged
        packs = [pack(b.minimum(x, self.n - tile.width) if is_ragged else x, tile.width) for x in starts]
        loads = emitter.loads(each.terms(self.spec))
        for done in range(0, len(tile.rows), self.options.batch):
            places = dict(islice(enumerate(tile.rows), done, done + self.options.batch))
            rows = {i: self._row(self.top + place) for i, place in places.items()}
            for point in product(rows.values(), chain(*packs)):
                emitter.values(loads, point)
            b.add_statement(ir.LoadHint())
            for i, row in rows.items():
                with b.when(self.top + places[i] < self.m):
                    for j, columns in enumerate(packs):
                        with b.provided(starts[j] < self.n if is_ragged else None):
                            self._visit(each, [(row, x) for x in columns], tile.results(i, j), totals[i])

    def _visit(
        self, each: Pass, points: Sequence[Point], values: Sequence[Scalar], totals: Sequence[Running]
    ) -> None:
        for point, value in zip(points, values, strict=True):
            self.emitter.provide(self.options.element, point, value.astype(self.dtype))
        for total in totals:
            total.extend(self.emitter.values(total.operands, point) for point in points)
        if each.outputs:
            self.emitter.compute_and_store(each.outputs, [points])

    def _across_lanes(self, totals: Sequence[Sequence[Running]]) -> tuple[list[list[Scalar]], Scalar]:
        """Whole rows, each a place and the parts of its states, and whether this item is to store them.

        At each step two items halve their rows between them, until they have one.
        """
        b, item = self.b, self.tile.item
        rows = [
            [row, *[x for total in mine for x in total.state]]
            for row, mine in zip(self.tile.rows, totals, strict=True)
        ]
        repeats = 0
        for bit in self.options.tiling.lane_bits:
            if len(rows) == 1:
                kept, given, repeats = rows, rows, repeats | bit
            else:
                is_upper, pairs = (item & bit) != 0, list(zip(rows[::2], rows[1::2], strict=True))
                kept = [list(map(partial(b.select, is_upper), upper, lower)) for lower, upper in pairs]
                given = [list(map(partial(b.select, is_upper), lower, upper)) for lower, upper in pairs]
            received, rows = iter(self._swapped([x for _, *parts in given for x in parts], bit)), []
            for place, *parts in kept:
                own, merged = iter(parts), [place]
                for total in totals[0]:
                    merged += total.reducer.merge(
                        b, *[list(islice(x, len(total.state))) for x in (own, received)]
                    )
                rows.append(merged)
        return rows, (item & repeats) == 0

    def _swapped(self, values: Sequence[Scalar], bit: int) -> list[Scalar]:
        """Those of the item whose number differs in that bit."""
        b, item = self.b, self.tile.item
        if bit < self.options.warp:
            return [b.shuffle(value, bit) for value in values]
        buffers = [b.shared(value.dtype, self.options.tiling.items, "exchange") for value in values]
        for buffer, value in zip(buffers, values, strict=True):
            buffer[item] = value
        b.barrier()
        return [buffer[item ^ bit] for buffer in buffers]


def exchanged(tiling: simt.Tiling | tensor.Tiling, warp: int) -> int:
    """How many states of each reduction pass through shared memory."""
    rows = tiling.shape[0] << len(tiling.lane_bits)
    return sum(max(rows >> step, tiling.items) for step, bit in enumerate(tiling.lane_bits, 1) if bit >= warp)


def _tiles_across(width: int, geometry: Geometry) -> int:
    return ceil_div(geometry.size(COLUMNS), width)


def _tiles_down(height: int, geometry: Geometry) -> int:
    return ceil_div(geometry.sizes["m"], height)
