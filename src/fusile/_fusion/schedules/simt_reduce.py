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

from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar, Variable
from fusile._fusion.emitter import ORIGIN, Emitter, Pass, Position, Template, pack
from fusile._fusion.nest import Nest, Output
from fusile._fusion.operations import Reducer
from fusile._fusion.schedules.launch import Launch, ceil_div, log2, power_above, power_below
from fusile._fusion.schedules.simt_map import UNROLL_BUDGET, group_size, pack_width
from fusile._fusion.spec import Spec, separate
from fusile._runtime import Limits

ROWS, REDUCED, PARTS = range(3)

#: Work-items that keep one multiprocessor busy.
OCCUPANCY = 2048

#: The most elements of a row that one item keeps in registers.
REGISTER_ELEMENTS = 32


class Options(NamedTuple):
    along: bool  #: lanes, not rows, vary fastest
    lanes: int
    rows: int
    width: int  #: neighbours that an item takes together, along the fastest of the two
    items: int  #: packs of a row that an item takes, or 0 for a loop
    warp: int


def _options(nest: Nest, limits: Limits, may_unroll: bool) -> Options:
    along = nest.reduces_innermost
    width = pack_width(nest, [nest.kept, nest.reduced], REDUCED if along else ROWS)
    length, group = power_above(nest.size(nest.reduced)), group_size(limits)
    if along:
        share = max(width, 4 if length <= 128 else 8 if length <= 512 else 16)
        most = group_size(limits, 512 if nest.revisits else group)
        lanes = min(max(length // share, 1), most)
        items = max(length // (lanes * width), 1)
    else:
        side_by_side = min(power_above(ceil_div(nest.extents[nest.kept[-1]], width)), 32, group)
        missing = ceil_div(limits.cores * OCCUPANCY * width, nest.size(nest.kept))
        lanes = min(
            group // side_by_side, max(length // 8, 1), group if side_by_side < 8 else power_above(missing)
        )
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
    wanted = ceil_div(2 * limits.cores * OCCUPANCY, options.lanes * options.rows * groups)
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
        fast, slow = self.item & (fastest - 1), self.item >> log2(fastest)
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

    def build(self) -> Template:
        b, emitter, options = self.b, self.emitter, self.options
        first, stop, step = self.lane * self.width, emitter.extent(REDUCED), options.lanes * self.width
        if self.part is not ORIGIN:
            start = emitter.size("part_length") * self.part.flat
            first, stop = start + first, b.minimum(start + emitter.size("part_length"), stop)
        starts = [first + step * item for item in range(options.items)]
        packs = [(pack(b.minimum(start, stop - self.width), self.width), start < stop) for start in starts]

        passes, row_outputs = emitter.passes([REDUCED])
        for each in passes:
            totals = {
                (row, reduction): [b.variable(value, name="total") for value in emitter.identity(reduction)]
                for row in self.rows
                for reduction in each.reductions
            }
            if packs:
                loads = emitter.loads(each.terms(self.spec))
                for row, (columns, _) in itertools.product(self.rows, packs):
                    for column in columns:
                        emitter.values(loads, (row, column))
                for columns, inside in packs:
                    self._visit(each, columns, inside, totals)
            else:
                unroll = min(
                    4 if options.width > 1 else 8, power_below(UNROLL_BUDGET // (16 * len(emitter.live)))
                )
                with b.range(first, stop, step, unroll=unroll) as start:
                    self._visit(each, pack(start, self.width), None, totals)
            for (row, reduction), total in totals.items():
                self.states[row][reduction] = self._across_lanes(self.spec.terms[reduction].detail, total)
        self._store(row_outputs, [ORIGIN], self.has_row & (self.lane == 0))
        return emitter.finish()

    def _values(self, terms: Sequence[int], row: Position, column: Position) -> list[Scalar]:
        return self.emitter.values(terms, (row, column, self.part), self.states[row].__getitem__)

    def _visit(
        self,
        each: Pass,
        columns: Sequence[Position],
        inside: Scalar | None,
        totals: dict[tuple[Position, int], list[Variable]],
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
        b, options = self.b, self.options
        distance = 1 if options.along else options.rows
        end = distance * options.lanes
        while distance < min(end, options.warp):
            state = reducer.merge(b, state, [b.shuffle(part, distance) for part in state])
            distance *= 2
        while distance < end:
            count = min(end // distance, 16 if end // distance <= 16 else 8)
            buffers = [self._exchange(number, part) for number, part in enumerate(state)]
            b.barrier()  # an earlier exchange may still be read
            for buffer, part in zip(buffers, state, strict=True):
                buffer[self.item] = part
            b.barrier()
            first = self.item & ~(distance * (count - 1))
            state = [buffer[first] for buffer in buffers]
            for k in range(1, count):
                state = reducer.merge(b, state, [buffer[first + k * distance] for buffer in buffers])
            distance *= count
        return state

    def _exchange(self, number: int, part: Scalar) -> Pointer:
        key = (number, part.dtype)
        if key not in self.exchanges:
            self.exchanges[key] = self.b.shared(
                part.dtype, self.options.lanes * self.options.rows, "exchange"
            )
        return self.exchanges[key]
