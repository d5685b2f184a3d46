"""Sums over rows of unequal length: `out[row] = sum(values[entry] * x[indices[entry]])`.

The host cuts long rows into short *runs*, and deals the runs into *tiles* of about equal work. A run is
summed in order by one work-item. The sums of a long row's runs are *spilled*, and are the terms of a further,
much smaller *level*. Nothing is atomic, so results repeat bit for bit.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusile._algorithms.groups import GROUP, cooperates, index_type, launch, position_type
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._integers import ceil_div
from fusile._runtime import Engine, Memory

Integers = np.ndarray[tuple[int, ...], np.dtype[np.signedinteger]]

#: It is odd, so that neighbouring runs start in different banks of shared memory.
LONGEST_RUN = 127

#: The most entries of a tile, and the most runs; and the items that share one. Larger ones are no faster.
TILE, TILE_GROUP = 512, 128

#: Terms in a CPU's task: enough to outweigh waking a thread.
_TASK = 1 << 16

#: The numbers of columns that a CPU takes together.
_BLOCKS = 16, 4, 1


class Level(NamedTuple):
    """The last three fields say where its lists begin in the table."""

    runs: int
    tiles: int
    spilled: int
    starts: int  #: each run's first entry, and then the end of the last
    bounds: int  #: each tile's first run and first entry, and then the ends of the last
    targets: int | None  #: each run's row, or `~place` among the spilled. None if the runs are the rows


def plan(starts: Integers) -> tuple[Integers, tuple[Level, ...]]:
    """The table and the levels for rows that begin at those entries. The last of `starts` is their end."""
    lists: list[Integers] = []

    def listed(numbers: Integers) -> int:
        lists.append(numbers)
        return sum(map(len, lists[:-1]))

    dtype, levels, rows = position_type(int(starts[-1]) + len(starts)), [], None
    while len(starts) > 1:
        counts = np.maximum(-(-np.diff(starts) // LONGEST_RUN), 1)
        is_long, runs, targets = counts > 1, starts, rows
        if is_long.any():
            owners = np.repeat(np.arange(len(counts)), counts)
            earlier = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
            runs = np.append(starts[owners] + earlier * LONGEST_RUN, starts[-1])
            rows = np.arange(len(counts)) if rows is None else rows
            targets = np.where(is_long[owners], -np.cumsum(is_long[owners]), rows[owners])
            rows = rows[is_long]
        starts, bounds = np.append(0, np.cumsum(counts[is_long])), _tiles(runs)
        places = listed(runs), listed(bounds.ravel()), None if targets is None else listed(targets)
        levels.append(Level(len(runs) - 1, len(bounds) - 1, int(starts[-1]), *places))
    return np.concatenate(lists, dtype=dtype), tuple(levels)


def _tiles(runs: Integers) -> Integers:
    """A tile takes the runs that begin in its stretch of the work, which leaves room for the last to end."""
    work = np.maximum(np.diff(runs), 1)
    before, stretch = np.cumsum(work) - work, TILE + 1 - work.max()
    firsts = np.append(np.searchsorted(before, np.arange(0, before[-1] + 1, stretch)), len(work))
    return np.stack([firsts, runs[firsts]], axis=1)


class Operands(NamedTuple):
    """Their dtypes. With no values the terms are elements of `x`, and with no indices they come in order."""

    out: DType
    table: DType
    x: DType
    indices: DType | None = None
    values: DType | None = None


class Extents(NamedTuple):
    """The values are (batch, entries), `x` is (batch, height, width), and the result (batch, rows, width)."""

    batch: int
    rows: int
    entries: int
    height: int
    width: int


class _Variant(NamedTuple):
    dtypes: Operands
    index_type: DType
    has_targets: bool
    spills: bool
    is_wide: bool


def sum_rows(
    engine: Engine, memories: list[Memory], dtypes: Operands, extents: Extents, levels: tuple[Level, ...]
) -> Memory:
    """The memories are those of the table, `x`, and the indices and the values if there are any."""
    limits, (batch, rows, entries, height, width) = engine.limits, extents
    index = index_type(limits, 4 * batch * (max(rows, height, levels[0].runs) * width + entries))
    out = engine.allocate(batch * rows * width * dtypes.out.itemsize)
    for level in levels:
        if not cooperates(limits):
            share = max(_TASK // (TILE * width), 1)
            build, groups = _build_loops, ceil_div(level.tiles, share)
        elif width == 1:
            build, groups, share = _build_staged, level.tiles, 1
        else:
            build, groups, share = _build_columns, ceil_div(level.runs * width, GROUP), 1
        spill = (
            [engine.allocate(batch * level.spilled * width * dtypes.out.itemsize)] if level.spilled else []
        )
        variant = _Variant(dtypes, index, level.targets is not None, bool(spill), width > 1)
        sizes = groups, share, rows, entries, height, width, *level[:-1], level.targets or 0
        launch(
            engine, build, variant, batch * groups, [out, *spill, *memories], *sizes, whole=level is levels[0]
        )
        memories, height = [memories[0], *spill], level.spilled
        dtypes = Operands(dtypes.out, dtypes.table, dtypes.out)
    return out


class _Kernel:
    """The arguments, as one member of the batch has them."""

    def __init__(self, variant: _Variant, group: int) -> None:
        dtypes, self.dtype = variant.dtypes, variant.dtypes.out
        b = self.b = Builder("sparse_product", index=variant.index_type, group=(group, 1, 1))
        groups, self.share, rows, entries, height, width = (b.parameter(b.index) for _ in range(6))
        self.runs, self.tiles, spilled, starts, bounds, targets = (b.parameter(b.index) for _ in range(6))
        self.width = width if variant.is_wide else b.constant(1, b.index)
        member = b.position("group_id") // groups
        self.group = b.position("group_id") - member * groups

        self._out = b.buffer(self.dtype, "out").after(member * rows * width)
        self._spill = (
            b.buffer(self.dtype, "spill").after(member * spilled * width) if variant.spills else None
        )
        table = b.buffer(dtypes.table, "table")
        self._starts, self._bounds = table.after(starts), table.after(bounds)
        self._targets = table.after(targets) if variant.has_targets else None
        self._x = b.buffer(dtypes.x, "x").after(member * height * width)
        self._indices = None if dtypes.indices is None else b.buffer(dtypes.indices, "indices")
        self._values = (
            None if dtypes.values is None else b.buffer(dtypes.values, "values").after(member * entries)
        )

    def tile(self, number: Scalar) -> list[Scalar]:
        """Its first run and its first entry."""
        return [self._bounds[2 * number + k].astype(self.b.index) for k in (0, 1)]

    def entries(self, run: Scalar) -> list[Scalar]:
        return [self._starts[run + k].astype(self.b.index) for k in (0, 1)]

    def factors(self, entry: Scalar) -> tuple[Pointer, Scalar | None]:
        """The row of `x` and the value."""
        row = entry if self._indices is None else self._indices[entry].astype(self.b.index)
        return self._x.after(row * self.width), None if self._values is None else self._values[entry]

    def term(self, row: Pointer, value: Scalar | None, column: Scalar | int = 0) -> Scalar:
        element = row[column].astype(self.dtype)
        return element if value is None else value.astype(self.dtype) * element

    def total(self, run: Scalar, column: Scalar | int = 0, unroll: int = 0) -> Scalar:
        total = self.b.variable(0, self.dtype)
        with self.b.range(*self.entries(run), unroll=unroll) as entry:
            total.set(total + self.term(*self.factors(entry), column))
        return total

    def store(self, run: Scalar, column: Scalar | int, total: Scalar) -> None:
        target = run if self._targets is None else self._targets[run].astype(self.b.index)
        with self.b.provided(target >= 0 if self._spill else None) as branch:
            self._out[target * self.width + column] = total
        if self._spill:
            with self.b.otherwise(branch):
                self._spill[~target * self.width + column] = total


def _build_staged(variant: _Variant) -> ir.Kernel:
    """A group loads the terms of its tile side by side, whatever the lengths of its runs."""
    k = _Kernel(variant, TILE_GROUP)
    b, terms, item = k.b, k.b.shared(k.dtype, TILE, "terms"), k.b.position("local_id")
    (first, start), (last, stop) = k.tile(k.group), k.tile(k.group + 1)
    places = [item + step for step in range(0, TILE, TILE_GROUP)]
    factors = [k.factors(b.minimum(start + place, b.maximum(stop - 1, 0))) for place in places]
    for place, term in zip(places, [k.term(*each) for each in factors], strict=True):
        terms[place] = term
    b.barrier()
    with b.range(first + item, last, TILE_GROUP) as run:
        total = b.variable(0, k.dtype)
        with b.range(*[entry - start for entry in k.entries(run)], unroll=4) as place:
            total.set(total + terms[place])
        k.store(run, 0, total)
    return b.finish()


def _build_columns(variant: _Variant) -> ir.Kernel:
    """Neighbouring items take neighbouring columns of one run."""
    k = _Kernel(variant, GROUP)
    number = k.group * GROUP + k.b.position("local_id")
    run = number // k.width
    with k.b.when(run < k.runs):
        column = number - run * k.width
        k.store(run, column, k.total(run, column, unroll=4))
    return k.b.finish()


def _build_loops(variant: _Variant) -> ir.Kernel:
    """A task takes a few tiles, and the columns of a wide `x` in blocks, whose totals stay in registers."""
    k = _Kernel(variant, 1)
    b, start = k.b, k.group * k.share
    with b.range(k.tile(start)[0], k.tile(b.minimum(start + k.share, k.tiles))[0]) as run:
        if not variant.is_wide:
            k.store(run, 0, k.total(run, unroll=1))
            return b.finish()
        left = b.variable(0, b.index)
        for count in _BLOCKS:
            with b.range(left.get(), k.width - (count - 1), count, unroll=1) as first:
                totals = [b.variable(0, k.dtype) for _ in range(count)]
                with b.range(*k.entries(run), unroll=1) as entry:
                    row, value = k.factors(entry)
                    for column, total in enumerate(totals):
                        total.set(total + k.term(row.after(first), value, column))
                for column, total in enumerate(totals):
                    k.store(run, first + column, total)
                left.set(first + count)
    return b.finish()
