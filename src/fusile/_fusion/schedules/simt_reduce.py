"""Reductions on a GPU.

A group is a rectangle of work-items: several rows, and several *lanes* that share each row. Whichever
of the two runs along memory varies fastest. A short row stays in registers from one pass to the next;
a long one is looped over, and cut into parts when there are too few rows to fill the device.
The order of combination depends on the sizes alone, so results repeat bit for bit.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar, Variable
from fusile._fusion.emitter import ORIGIN, Emitter, Pass, Position, Template, pack
from fusile._fusion.nest import Nest, Output
from fusile._fusion.operations import Reducer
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

#: What one item takes of a long row, where there are lanes enough. Half or twice as much is 5% slower.
SHARE_BYTES = 64

#: Lanes for a row that is read again from the cache. The more there are, the fewer rows compete for it.
LONG_ROW_LANES = 1024

#: Packs that an item has in flight in a loop, if they are single elements. Vectors get half.
LOOP_UNROLL = 8

#: Up to this many long rows side by side get a group of just that width, where no item idles.
EXACT_ROWS = 128


class Options(NamedTuple):
    along: bool  #: lanes, not rows, vary fastest
    lanes: int
    rows: int
    width: int  #: neighbours that an item takes together, along the fastest of the two
    items: int  #: packs of a row that an item takes, or 0 for a loop
    warp: int  #: items that can shuffle, or 0


def _options(nest: Nest, limits: Limits, may_unroll: bool) -> Options:
    along = nest.reduces_innermost
    width = pack_width(nest, [nest.kept, nest.reduced], REDUCED if along else ROWS)
    length, group = power_above(nest.size(nest.reduced)), group_size(limits)
    if along:
        widest = max((access.dtype.itemsize for access in nest.streams), default=4)
        most_elements = min(max(SHARE_BYTES // widest, 8), REGISTER_ELEMENTS)
        short = length <= 128 and not nest.revisits  # a row that is revisited has more shuffles to pay for
        share = max(width, 4 if short else 8 if length <= 512 else most_elements)
        most = group
        if nest.revisits and limits.warp:  # other compilers may not fit a large group's registers
            most = group_size(limits, 512 if length <= 512 * REGISTER_ELEMENTS else LONG_ROW_LANES)
        # With fewer lanes a warp's stores to short rows are scattered, and take up to three times as long.
        fewest = min(4, length // width) if nest.revisits and length >= 8 else 1
        lanes = min(max(length // share, fewest, 1), most)
        items = max(length // (lanes * width), 1)
        if nest.revisits:  # items that lie past the row's end would be worked on for nothing
            step = max(items // 8, 1)
            items = ceil_div(nest.size(nest.reduced), lanes * width * step) * step
    else:
        packs = ceil_div(nest.extents[nest.kept[-1]], width)
        side_by_side = min(power_above(packs), 32, group)
        many_idle = -packs % side_by_side * 8 > packs
        if many_idle and packs <= min(EXACT_ROWS, group) and length >= 1 << 16:
            most = group_size(limits, 512) if limits.warp else group
            return Options(along, power_below(most // packs), packs, width, items=0, warp=0)
        missing = ceil_div(limits.cores * OCCUPANCY * width, nest.size(nest.kept))
        wanted = group if side_by_side < 8 else power_above(missing)
        lanes = min(group // side_by_side, max(length // 8, 1), wanted)
        items = length // lanes
    elements = items * width
    unroll = may_unroll and elements <= REGISTER_ELEMENTS and elements * nest.cost <= 2 * UNROLL_BUDGET
    return Options(along, lanes, max(group // lanes, 1), width, items if unroll else 0, limits.warp)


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
        unsigned = self.item.astype(dt.uint32)
        fast, slow = (b.primitive(part, unsigned, fastest).astype(b.index) for part in ("rem", "div"))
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
        packs = [(pack(b.minimum(start, stop - self.width), self.width), start < stop) for start in starts]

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
