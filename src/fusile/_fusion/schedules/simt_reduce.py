"""Reductions on a GPU.

A group is a rectangle of work-items: several rows, and several *lanes* that share each row. Whichever
of the two runs along memory varies fastest. A short row stays in registers from one pass to the next;
a long one is looped over, and cut into parts when there are too few rows to fill the device.
A very short row that is written too belongs to one item, and is staged.
The order of combination depends on the sizes alone, so results repeat bit for bit.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar, Variable
from fusile._fusion.emitter import ORIGIN, Emitter, Pass, Position, Template, pack
from fusile._fusion.nest import Nest, Output
from fusile._fusion.operations import FOLD_LIMIT, Reducer
from fusile._fusion.schedules import staging
from fusile._fusion.schedules.launch import Launch
from fusile._fusion.schedules.simt_map import UNROLL_BUDGET, group_size, pack_width
from fusile._fusion.spec import Spec, separate
from fusile._integers import ceil_div, log2, power_above, power_below
from fusile._runtime import Limits

ROWS, REDUCED, PARTS = range(3)

#: The running state of each reduction in each of an item's rows.
Totals = dict[tuple[Position, int], list[Variable]]

#: Work-items that keep one multiprocessor busy.
OCCUPANCY = 2048

#: The most elements of a row that one item keeps in registers.
REGISTER_ELEMENTS = 32

#: The same for one stream of 32-bit words that has a multiprocessor to itself. An item then has 64 registers,
#: and needs a dozen for other things. Rows of narrower words are read again faster from the cache.
LONG_ROW_ELEMENTS = 52

#: What one item takes of a long row, where there are lanes enough. Half or twice as much is 5% slower.
SHARE_BYTES = 64

#: Lanes for a row that is read again from the cache. The more there are, the fewer rows compete for it.
LONG_ROW_LANES = 1024

#: Packs that an item has in flight in a loop, if they are single elements. Vectors get half.
LOOP_UNROLL = 8

#: A nest this small waits for latency, not bandwidth, so it gets narrow groups with many lanes.
CACHED_ELEMENTS = 1 << 22

#: Up to this many long rows side by side get a group of just that width, where no item idles.
EXACT_ROWS = 128


class Options(NamedTuple):
    along: bool  #: lanes, not rows, vary fastest
    lanes: int
    rows: int
    width: int  #: neighbours that an item takes together, along the fastest of the two
    items: int  #: packs of a row that an item takes, or 0 for a loop
    inside: int  #: those of them that lie within the shortest row that gets these options
    warp: int  #: items that can shuffle, or 0
    staged: tuple[tuple[staging.Block, ...], tuple[staging.Block, ...]] | None = None  #: loads and stores


def _options(nest: Nest, limits: Limits, may_unroll: bool) -> Options:
    along = nest.reduces_innermost
    width = pack_width(nest, [nest.kept, nest.reduced], REDUCED if along else ROWS)
    if along and may_unroll and (staged := _staged(nest, limits, width)):
        return staged
    options = (_along if along else _across)(nest, limits, width)
    loads = [access.dtype.itemsize for access in nest.streaming(nest.loads)]
    most = LONG_ROW_ELEMENTS if options.lanes == LONG_ROW_LANES and loads == [4] else REGISTER_ELEMENTS
    elements = options.items * width
    if may_unroll and elements <= most and elements * nest.cost <= 2 * UNROLL_BUDGET:
        return options
    return options._replace(items=0, inside=0)


def _staged(nest: Nest, limits: Limits, width: int) -> Options | None:
    """A row whose length is a power of two moves well enough as it is, and would crowd a few banks."""
    length = nest.size(nest.reduced)
    if length > FOLD_LIMIT or length == power_above(length) or not nest.kept or nest.has_effects:
        return None
    loads, stores = (staging.blocks_of(nest, nest.streaming(x), nest.kept) for x in (nest.loads, nest.stores))
    if loads is None or not stores or length * nest.cost > UNROLL_BUDGET:
        return None
    rows = staging.count_for(nest, loads + stores, group_size(limits), limits)
    if not 64 <= rows <= nest.size(nest.kept) // limits.cores:
        return None
    items = length // width
    return Options(True, 1, rows, width, items, items, limits.warp, (loads, stores))


def _along(nest: Nest, limits: Limits, width: int) -> Options:
    length, group = power_above(nest.size(nest.reduced)), group_size(limits)
    widest = max((access.dtype.itemsize for access in nest.streams), default=4)
    share = 8 if length <= 256 else min(max(SHARE_BYTES // widest, 8), REGISTER_ELEMENTS)
    lanes = max(length // max(share, width), 1)
    if not nest.revisits:
        lanes = min(lanes, group)
        items = max(length // (lanes * width), 1)
        return Options(True, lanes, group // lanes, width, items, items // 2, limits.warp)

    if length >= 8:  # with fewer lanes a warp's stores are scattered, and take up to three times as long
        lanes = max(lanes, min(8 if width == 1 and length > 16 else 4, length // width))
    if lanes > limits.warp > 0:  # rows that share a barrier would wait for each other
        group = group_size(limits, min(lanes, 512 if length <= 512 * REGISTER_ELEMENTS else LONG_ROW_LANES))
    lanes = min(lanes, group)  # with no warps, the compiler may not fit a large group's registers
    step = min(max(length // (lanes * width * 8), 1), 4)  # so that few items lie past the row's end
    items = ceil_div(nest.size(nest.reduced), lanes * width * step) * step
    return Options(True, lanes, group // lanes, width, items, items - step, limits.warp)


def _across(nest: Nest, limits: Limits, width: int) -> Options:
    length, group = power_above(nest.size(nest.reduced)), group_size(limits)
    packs = ceil_div(nest.extents[nest.kept[-1]], width)
    is_small = nest.size(nest.kept) * length <= CACHED_ELEMENTS
    side_by_side = min(power_above(packs), 32 // width if is_small else 32, group)
    many_idle = -packs % side_by_side * 8 > packs
    if many_idle and packs <= min(EXACT_ROWS, group) and length >= 1 << 16:
        most = group_size(limits, 512) if limits.warp else group
        return Options(False, power_below(most // packs), packs, width, items=0, inside=0, warp=0)
    missing = ceil_div(limits.cores * OCCUPANCY * width, nest.size(nest.kept))
    wanted = group if side_by_side < 8 else power_above(missing)
    lanes = min(group // side_by_side, max(length // 8, 1), wanted)
    items = length // lanes
    return Options(False, lanes, group // lanes, width, items, items // 2, limits.warp)


def _groups(nest: Nest, options: Options) -> int:
    return ceil_div(nest.size(nest.kept), options.rows * (1 if options.along else options.width))


def parts(nest: Nest, limits: Limits) -> int:
    """Into how many parts each row should be cut."""
    options = _options(nest, limits, may_unroll=True)
    groups = _groups(nest, options)
    if options.items or groups >= 4 * limits.cores:
        return 1
    resident = OCCUPANCY // (options.lanes * options.rows)
    wanted = ceil_div(2 * limits.cores * resident, groups)  # two whole waves
    return max(min(wanted, nest.size(nest.reduced) // (options.lanes * 16)), 1)


def schedule(nest: Nest, limits: Limits, part_dims: Sequence[int]) -> Launch:
    options = _options(nest, limits, may_unroll=not part_dims)
    count = nest.size(part_dims)
    step = options.lanes * options.width
    sizes = {"part_length": ceil_div(nest.size(nest.reduced), count * step) * step}
    axes = [nest.kept, nest.reduced, part_dims]
    spec, geometry = separate(nest, axes, sizes, REDUCED if options.along else ROWS, options.width)
    return Launch(_build, options, spec, geometry, (_groups(nest, options), count, 1))


def _build(spec: Spec, options: Options) -> Template:
    return _Kernel(spec, options).build()


class _Kernel:
    def __init__(self, spec: Spec, options: Options) -> None:
        self.spec = spec
        self.options = options
        self.emitter = Emitter(spec, options.lanes * options.rows, rows=[ROWS])
        b = self.b = self.emitter.builder
        self.item = b.position("local_id")
        fastest = options.lanes if options.along else options.rows
        slow, fast = self.emitter.divide_by(self.item, fastest)
        self.lane, place = (fast, slow) if options.along else (slow, fast)
        row_width, self.width = (1, options.width) if options.along else (options.width, 1)

        # Items past the last row, or the end of theirs, repeat the last one. They must reach the barriers,
        # and with no branch around it every value stays usable in the next pass. Only stores are guarded.
        row, rows = (b.position("group_id") * options.rows + place) * row_width, self.emitter.extent(ROWS)
        self.has_row = row < rows
        self.rows = pack(b.minimum(row, rows - row_width), row_width)
        self.part = Position(b.position("group_id", 1)) if spec.ranks[PARTS] else ORIGIN
        self.states: dict[Position, dict[int, Sequence[Scalar]]] = {position: {} for position in self.rows}
        self.exchanges: dict[object, Pointer] = {}
        self.turn = 0

    def build(self) -> Template:
        b, emitter, options = self.b, self.emitter, self.options
        first, stop, step = self.lane * self.width, emitter.extent(REDUCED), options.lanes * self.width
        if self.part is not ORIGIN:
            start = emitter.size("part_length") * self.part.flat
            first, stop = start + first, b.minimum(start + emitter.size("part_length"), stop)
        starts = [first + step * item for item in range(options.items)]
        packs: list[tuple[list[Position], Scalar | None]] = [
            (pack(start, self.width), None)
            if item < options.inside
            else (pack(b.minimum(start, stop - self.width), self.width), start < stop)
            for item, start in enumerate(starts)
        ]

        stage = options.staged and staging.Stage(emitter, options.rows, *options.staged)
        if stage:
            stage.fill()
        passes, row_outputs = emitter.passes([REDUCED])
        for number, each in enumerate(passes):
            totals = {
                (row, reduction): [b.variable(value, name="total") for value in emitter.identity(reduction)]
                for row in self.rows
                for reduction in each.reductions
            }
            if packs:
                # What all rows share is in the cache, and loading it early would only take up registers.
                loads = emitter.loads(each.terms(self.spec), along=[ROWS, REDUCED])
                for row, (columns, _) in itertools.product(self.rows, packs):
                    for column in columns:
                        emitter.values(loads, (row, column))
                for columns, inside in packs:
                    self._visit(each, columns, inside, totals)
            else:
                self._loop(each, first, stop, totals, backwards=number % 2 == 1)
            for (row, reduction), total in totals.items():
                self.states[row][reduction] = self._across_lanes(self.spec.terms[reduction].detail, total)
        self._store(row_outputs, [ORIGIN], self.has_row & (self.lane == 0))
        if stage:
            stage.flush()
        return emitter.finish()

    def _loop(self, each: Pass, first: Scalar, stop: Scalar, totals: Totals, backwards: bool) -> None:
        """A pass that runs backwards begins where the last one left the cache warm."""
        b, step = self.b, self.options.lanes * self.width
        affordable = power_below(UNROLL_BUDGET // (8 * len(self.emitter.live)))
        unroll = min(LOOP_UNROLL // min(self.options.width, 2), affordable)
        last = first + ((stop - first - 1) & -step)
        with b.range(first, stop, step, unroll=unroll) as start:
            self._visit(each, pack(last - (start - first) if backwards else start, self.width), None, totals)

    def _values(self, terms: Sequence[int], row: Position, column: Position) -> list[Scalar]:
        return self.emitter.values(terms, (row, column, self.part), self.states[row].__getitem__)

    def _visit(
        self,
        each: Pass,
        columns: Sequence[Position],
        inside: Scalar | None,
        totals: Totals,
    ) -> None:
        b = self.b
        for (row, reduction), total in totals.items():
            term = self.spec.terms[reduction]
            state: Sequence[Scalar] = total
            for column in columns:
                state = term.detail.merge(b, state, self._values(term.args, row, column))
            for variable, value in zip(total, state, strict=True):
                variable.set(value if inside is None else b.select(inside, value, variable))
        if each.outputs:
            self._store(each.outputs, columns, self.has_row if inside is None else self.has_row & inside)

    def _store(self, outputs: Sequence[Output], columns: Sequence[Position], allowed: Scalar) -> None:
        points = [(row, column, self.part) for row in self.rows for column in columns]
        results = [
            self._values([output.term for output in outputs], row, column) for row, column, _ in points
        ]
        with self.b.when(allowed):
            for output, values in zip(outputs, zip(*results, strict=True), strict=True):
                self.emitter.store(output, points, values)

    def _across_lanes(self, reducer: Reducer, state: Sequence[Scalar]) -> Sequence[Scalar]:
        """Gives every lane the state of its whole row."""
        options = self.options
        distance = spacing = 1 if options.along else options.rows
        end = distance * options.lanes
        state = self._shuffled(reducer, state, distance, min(end, options.warp))
        distance = max(distance, options.warp)
        if options.along and 0 < options.warp < end:
            warps, warp = end // options.warp, self.item >> log2(options.warp)
            with self.b.when((self.item & (options.warp - 1)) == 0):
                buffers = self._publish(state, warp, options.lanes * options.rows // options.warp)
            self.b.barrier()
            mine = (warp & -warps) + (self.item & (warps - 1))
            return self._shuffled(reducer, [buffer[mine] for buffer in buffers], 1, warps)
        while distance < end:
            count = end // distance if end // distance <= 16 else 8
            buffers = self._publish(state, self.item, options.lanes * options.rows)
            self.b.barrier()
            first = self.item - (self.lane & (distance // spacing * (count - 1))) * spacing
            state = [buffer[first] for buffer in buffers]
            for k in range(1, count):
                state = reducer.merge(self.b, state, [buffer[first + k * distance] for buffer in buffers])
            distance *= count
        return state

    def _shuffled(
        self, reducer: Reducer, state: Sequence[Scalar], distance: int, end: int
    ) -> Sequence[Scalar]:
        while distance < end:
            state = reducer.merge(self.b, state, [self.b.shuffle(part, distance) for part in state])
            distance *= 2
        return state

    def _publish(self, state: Sequence[Scalar], at: Scalar, length: int) -> list[Pointer]:
        """Two sets of buffers take turns, so that a barrier lies between reading one and writing it again."""
        self.turn ^= 1
        buffers = []
        for number, part in enumerate(state):
            key = (self.turn, number, part.dtype)
            if key not in self.exchanges:
                self.exchanges[key] = self.b.shared(part.dtype, length, "exchange")
            self.exchanges[key][at] = part
            buffers.append(self.exchanges[key])
        return buffers
