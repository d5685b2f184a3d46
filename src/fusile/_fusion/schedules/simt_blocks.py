"""Reductions on a GPU whose results share their loads, so that an item computes a block of them together.

The columns of a block are a few results that come from one large row, as in a skinny product or the three
components of a force. Its rows meet the same small operand: the product's other matrix, or in a sum over all
pairs the other points.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import ORIGIN, Coordinate, Point, Template, pack
from fusile._fusion.nest import Nest
from fusile._fusion.operations import FOLD_LIMIT
from fusile._fusion.schedules.decision import FirstStage, Schedule
from fusile._fusion.schedules.running import Running
from fusile._fusion.schedules.simt_map import LARGE, UNROLL_BUDGET, group_size, pack_width
from fusile._fusion.schedules.simt_reduce import LINE_BYTES, words
from fusile._fusion.schedules.simt_rows import PARTS, REDUCED, ROWS, RowKernel, RowOptions, Totals
from fusile._fusion.spec import Spec, separate
from fusile._integers import ceil_div, log2, power_above, power_below
from fusile._runtime import Limits
from fusile._runtime.protocol import OCCUPANCY

#: The rows of a block. Points so small that each takes up to `SMALL_POINT` registers get twice as many.
HEIGHT = 4
SMALL_POINT = 4

#: The most registers that a block's running states may take.
STATE_REGISTERS = 64

#: The widest row of results for which a block has its full height.
ROW_BYTES = 4 * STATE_REGISTERS // HEIGHT

GROUP = 128

#: A large row's lanes take whole lines, if that leaves each this many turns to make up for their exchanges.
TURNS = 2

#: From this many turns, more loads in flight are worth the registers of an unrolled loop.
MANY_TURNS = 16


class Block(NamedTuple):
    rows: RowOptions  #: of which each is a block
    height: int
    unroll: int
    has_columns: bool = False


def first_stage(nest: Nest, limits: Limits, first_slot: int) -> FirstStage | None:
    """For a total over all pairs. It gives that of each point."""
    if nest.revisits or len(nest.reduced) < 2 or _writes_rows(nest):
        return None
    *outer, inner = sorted(nest.reduced, key=lambda dim: nest.extents[dim] > FOLD_LIMIT)
    rows = replace(nest, kept=[*nest.kept, *outer], reduced=[inner])
    if nest.has_effects or not any(_is_paired(rows, dim) for dim in outer):
        return None
    first, rest, sizes = rows.split(1, first_slot, False)
    launch = schedule(first, limits)
    return launch and FirstStage(launch, replace(rest, kept=nest.kept, reduced=outer).simplified(), sizes)


def _writes_rows(nest: Nest) -> bool:
    return any(nest.moves(output, nest.reduced) for output in nest.outputs)


def _is_paired(nest: Nest, dim: int) -> bool:
    """Whether all rows along `dim` meet the same elements."""
    moving = [load for load in nest.loads if any(load.strides[each] for each in nest.reduced)]
    if any(abs(load.strides[nest.reduced[-1]]) > FOLD_LIMIT for load in moving):
        return False  # the lanes would each read a line of their own
    return bool(moving) and nest.extents[dim] > FOLD_LIMIT and not any(load.strides[dim] for load in moving)


class BlockAxes(NamedTuple):
    columns: list[int]  #: one dimension at most
    down: int
    is_paired: bool


def block_axes(nest: Nest) -> BlockAxes | None:
    """The dimensions that a block would span, if the results share their loads."""
    if (
        nest.revisits
        or nest.has_effects
        or not nest.reductions
        or nest.dominant is None
        or _writes_rows(nest)
    ):
        return None
    short = [dim for dim in nest.kept if nest.extents[dim] <= FOLD_LIMIT]
    if paired := [dim for dim in nest.kept if _is_paired(nest, dim)]:
        return BlockAxes(short[-1:], paired[-1], True)
    columns = [dim for dim in nest.kept if not nest.dominant.strides[dim]]
    is_skinny = len(columns) == 1 < len(nest.kept) and columns[0] in short
    if not is_skinny or nest.footprint(nest.dominant) < LARGE:
        return None
    return BlockAxes(columns, next(dim for dim in reversed(nest.kept) if dim not in columns), False)


def schedule(nest: Nest, limits: Limits) -> Schedule | None:
    if nest.size([*nest.kept, *nest.reduced]) < LARGE or not (axes := block_axes(nest)):
        return None
    columns, down, paired = axes
    batch = [dim for dim in nest.kept if dim not in (*columns, down)]
    nest = replace(nest, kept=[*batch, down], folds=[*nest.folds, *columns])
    count = nest.size(columns)
    states = count * words(nest.terms[arg].dtype for term in nest.reductions for arg in term.args)
    if states > STATE_REGISTERS or count * nest.cost > 2 * UNROLL_BUDGET:
        return None
    room = power_below(2 * UNROLL_BUDGET // (count * nest.cost_of_reducing))
    if not (block := (_for_pairs if paired else _for_large_rows)(nest, limits, states, room)):
        return None
    strips = ceil_div(nest.extents[down], block.height)
    sizes = {"strips": strips, "blocks": nest.size(batch) * strips}
    spec, geometry = separate(nest, [[down], nest.reduced, batch], sizes, REDUCED, block.rows.width)
    grid = ceil_div(sizes["blocks"], block.rows.rows), 1, 1
    return Schedule(_build, block._replace(has_columns=bool(columns)), spec, geometry, grid)


# These two are told how many registers the states of a row take, and for how many points the code has room.
# They give None for rows so few that they are better cut into parts.


def _for_pairs(nest: Nest, limits: Limits, states: int, room: int) -> Block | None:
    rows, wave = nest.size(nest.kept), limits.cores * OCCUPANCY
    wanted = power_above(ceil_div(2 * HEIGHT * wave, rows))
    lanes = min(wanted, power_below(nest.size(nest.reduced) // 8), group_size(limits))
    if rows * lanes < wave:
        return None
    own = [load for load in nest.loads if load.strides[nest.kept[-1]]]
    point = sum(words([x.dtype]) * nest.size(dim for dim in nest.folds if x.strides[dim]) for x in own)
    most = 2 * HEIGHT if point + states <= SMALL_POINT else HEIGHT
    height = power_below(min(most, STATE_REGISTERS // states, room, 2 * rows * lanes // wave))
    return Block(_along(limits, lanes, 1), height, 2 if 2 * height <= min(room, 2 * HEIGHT) else 1)


def _for_large_rows(nest: Nest, limits: Limits, states: int, room: int) -> Block | None:
    rows, length, wave = nest.size(nest.kept), nest.size(nest.reduced), limits.cores * OCCUPANCY
    wanted, group = power_above(ceil_div(2 * wave, rows)), group_size(limits)
    if nest.reduces_innermost:
        height = power_below(min(HEIGHT, STATE_REGISTERS // states, room))
        width = min(pack_width(nest, [nest.kept, nest.reduced], REDUCED), room // height)
        line = min(LINE_BYTES // (width * nest.itemsize), 16, length // (TURNS * width))
        lanes = power_below(min(max(line, min(wanted, length // (8 * width))), group))
        block = Block(_along(limits, lanes, width), height, 2 if length >= MANY_TURNS * lanes * width else 1)
    else:
        lanes = min(wanted, power_below(length // 4), power_below(group // 32))
        block = Block(RowOptions(False, lanes, group // lanes, 1, 0, 0, limits.warp), 1, min(room, 8))
    fills = rows >= limits.cores * block.height and rows * lanes * block.rows.width >= wave // 4
    return block if fills else None


def _along(limits: Limits, lanes: int, width: int) -> RowOptions:
    return RowOptions(True, lanes, max(group_size(limits, GROUP) // lanes, 1), width, 0, 0, limits.warp)


def _build(spec: Spec, block: Block) -> Template:
    return _BlockKernel(spec, block).build()


class _BlockKernel(RowKernel):
    """The axis of parts is the batch's. The columns are the last fold, so that they may be one access."""

    def __init__(self, spec: Spec, block: Block) -> None:
        across = len(spec.ranks) + len(spec.folds) - 1
        super().__init__(spec, block.rows, results=[ROWS, PARTS, *[across] * block.has_columns])
        self.block = block
        self.columns: list[Point] = [()]
        if block.has_columns:
            before = (ORIGIN,) * (len(spec.folds) - 1)
            self.columns = [(*before, position) for position in self.emitter.fold_positions[-1]]

    def build(self) -> Template:
        b, emitter, height = self.b, self.emitter, self.block.height
        b.kernel.early = True
        number, blocks = self.group * self.options.rows + self.place, emitter.size("blocks")
        strip = b.minimum(number, blocks - 1)
        if self.spec.ranks[PARTS]:
            member, strip = emitter.divide(strip, "strips")
            self.part = Coordinate(member)
        top, count = strip * height, emitter.extent(ROWS)
        totals = self._totals([Coordinate(b.minimum(top + k, count - 1)) for k in range(height)])

        if height > 1 and self.options.lanes <= self.options.warp:
            takers = min(height, self.options.lanes)
            states, first = self._dealt(list(totals.values()), takers)
            top += first
        else:
            states, takers = list(self.combined(totals).values()), 1
        remaining = iter(states)
        for k in range(height // takers):
            with b.when((number < blocks) & (top + k < count) & (self.lane < takers)):
                self._store(Coordinate(top + k), remaining)
        return emitter.finish()

    def _totals(self, rows: Sequence[Coordinate]) -> Totals:
        """Those of this lane, by row, then column, then reduction."""
        b, emitter, (each,) = self.b, self.emitter, self.passes
        results = list(itertools.product(rows, self.columns))
        totals = {(result, r): Running(emitter, r) for result in results for r in each.reductions}
        first, step = self.lane * self.width, self.options.lanes * self.width
        with b.range(first, emitter.extent(REDUCED), step, unroll=self.block.unroll) as start:
            places = pack(start, self.width)
            points = {(row, rest): [(row, at, self.part, *rest) for at in places] for row, rest in results}
            if self.options.warp:  # which only CUDA has
                emitter.compute_together(each.terms(self.spec), list(itertools.chain(*points.values())))
            for (result, _), total in totals.items():
                total.visit(points[result])
        return totals

    def _dealt(self, totals: Sequence[Running], takers: int) -> tuple[list[Sequence[Scalar]], Scalar]:
        """Deals the rows out to the first lanes. Gives the whole states of a lane's rows, and its first row.

        At each step two lanes swap half of their rows, which halves the work of the next step.
        """
        b, first = self.b, self.b.constant(0, self.b.index)
        states: list[Sequence[Scalar]] = [total.state for total in totals]
        for step in range(log2(takers)):
            is_upper, half = self.lane & 1 << step != 0, len(states) // 2
            first += b.select(is_upper, b.constant(self.block.height >> step + 1, b.index), 0)
            for k, total in enumerate(totals[:half]):
                pairs = list(zip(states[k], states.pop(half), strict=True))
                kept = [b.select(is_upper, upper, lower) for lower, upper in pairs]
                given = [b.shuffle(b.select(is_upper, lower, upper), 1 << step) for lower, upper in pairs]
                states[k] = total.reducer.merge(b, kept, given)
        each = zip(totals, states, strict=False)
        return [self.shuffled(total.reducer, x, takers, self.options.lanes) for total, x in each], first

    def _store(self, row: Coordinate, states: Iterator[Sequence[Scalar]]) -> None:
        terms, (each,) = [output.term for output in self.row_outputs], self.passes
        points = [(row, ORIGIN, self.part, *column) for column in self.columns]
        known = [{r: next(states) for r in each.reductions} for _ in points]
        results = [self.emitter.values(terms, x, y.__getitem__) for x, y in zip(points, known, strict=True)]
        for output, values in zip(self.row_outputs, zip(*results, strict=True), strict=True):
            self.emitter.store(output, points, values)
