"""The kernel of a reduction on a GPU.

A group is a rectangle of work-items: several rows, and several *lanes* that share each row. Whichever
of the two runs along memory varies fastest. The order of combination depends on the sizes alone, so results
repeat bit for bit.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import ORIGIN, Coordinate, Emitter, Pass, Template, pack
from fusile._fusion.nest import Nest, Output, TermKind
from fusile._fusion.operations import Reducer
from fusile._fusion.schedules import staging
from fusile._fusion.schedules.running import Running
from fusile._fusion.schedules.simt_map import UNROLL_BUDGET
from fusile._fusion.spec import Spec
from fusile._integers import log2, power_below

ROWS, REDUCED, PARTS = range(3)

#: Neighbours along a row, and whether they lie within it, where that is not known.
Pack = tuple[list[Coordinate], Scalar | None]

#: The running state of each reduction in each of an item's rows.
Totals = dict[tuple[Any, int], Running]

#: Packs that an item has in flight in a loop, if they are single elements. Vectors get half.
LOOP_UNROLL = 8

#: Elements whose loads from the cache are in flight together.
BATCH = 8

#: The shared memory through which the states of several reductions pass at once.
EXCHANGE_BYTES = 4096


class RowOptions(NamedTuple):
    along: bool  #: lanes, not rows, vary fastest
    lanes: int
    rows: int
    width: int  #: neighbours that an item takes together, along the fastest of the two
    items: int  #: packs of a row that an item takes, or 0 for a loop
    inside: int  #: those of them that lie within the shortest row that gets these options
    warp: int  #: items that can shuffle, or 0
    staged: tuple[tuple[staging.Panel, ...], tuple[staging.Panel, ...]] | None = None  #: loads and stores
    cluster: int = 1  #: groups that share a row, each with `lanes` of its own

    @property
    def row_width(self) -> int:
        """The rows that an item takes."""
        return 1 if self.along else self.width


class _Joint(NamedTuple):
    """Several reductions as one, whose state is theirs end to end."""

    reducers: list[tuple[Reducer, int]]  #: each with the length of its state

    def split(self, state: Sequence[Scalar]) -> list[Sequence[Scalar]]:
        parts = iter(state)
        return [list(itertools.islice(parts, length)) for _, length in self.reducers]

    def merge(self, b: Builder, ours: Sequence[Scalar], theirs: Sequence[Scalar]) -> list[Scalar]:
        each = zip(self.reducers, self.split(ours), self.split(theirs), strict=True)
        return [part for (reducer, _), x, y in each for part in reducer.merge(b, x, y)]


def exchange_bytes(nest: Nest) -> int:
    """The most shared memory that an item takes to combine its states with those of other lanes."""
    reductions = [term for term in nest.terms if term.kind is TermKind.REDUCE]
    parts = {(number, nest.terms[arg].dtype) for term in reductions for number, arg in enumerate(term.args)}
    return 2 * sum(dtype.itemsize for _, dtype in parts)


def build(spec: Spec, options: RowOptions) -> Template:
    return RowKernel(spec, options).build()


class RowKernel:
    def __init__(self, spec: Spec, options: RowOptions, results: Sequence[int] = (ROWS,)) -> None:
        """`results` are the axes along which they differ."""
        self.spec = spec
        self.options = options
        self.emitter = Emitter(spec, options.lanes * options.rows, rows=results)
        b = self.b = self.emitter.builder
        self.item = b.position("local_id")
        fastest = options.lanes if options.along else options.rows
        slow, fast = self.emitter.divide_by(self.item, fastest)
        self.lane, self.place = (fast, slow) if options.along else (slow, fast)
        self.row_width, self.width = options.row_width, options.width if options.along else 1
        self.group = b.position("group_id")
        if options.cluster > 1:
            b.kernel.cluster = options.cluster
            self.group, member = self.emitter.divide_by(self.group, options.cluster)
            self.lane += member * options.lanes
        self.part = ORIGIN
        self.exchanges: dict[object, Pointer] = {}
        self.turns: dict[str, int] = {}
        self.passes, self.row_outputs = self.emitter.passes([REDUCED])
        terms = [term for each in self.passes for term in each.terms(spec)]
        #: The loads that differ from element to element, and so come from memory.
        self.streams = self.emitter.loads(terms, [ROWS, REDUCED])

    def build(self) -> Template:
        b, emitter, options = self.b, self.emitter, self.options
        first, stop = self.lane * self.width, emitter.extent(REDUCED)
        if self.spec.ranks[PARTS]:
            self.part = Coordinate(b.position("group_id", 1))
            start = emitter.size("part_length") * self.part.flat
            first, stop = start + first, b.minimum(start + emitter.size("part_length"), stop)
        b.kernel.early = options.items > 0 or not any(each.outputs for each in self.passes)
        self.take_columns(first, stop)
        stage = options.staged and staging.Stage(emitter, options.rows, *options.staged)
        if stage:
            stage.fill()
        self.take_rows(self.group * options.rows)
        self.walk()
        if stage:
            stage.flush()
        if options.cluster > 1:
            b.barrier(cluster=True)  # no group may end while another still reads its memory
        return emitter.finish()

    # Items past the last row, or the end of theirs, repeat the last one. They must reach the barriers,
    # and with no branch around it every value stays usable in the next pass. Only stores are guarded.

    def take_columns(self, first: Scalar, stop: Scalar) -> None:
        options, width = self.options, self.width
        self.first, self.stop = first, stop
        starts = [first + options.cluster * options.lanes * width * item for item in range(options.items)]
        self.packs: list[Pack] = [
            (pack(start, width), None)
            if item < options.inside
            else (pack(self.b.minimum(start, stop - width), width), start < stop)
            for item, start in enumerate(starts)
        ]

    def take_rows(self, top: Scalar) -> None:
        """`top` is the first of the group's rows."""
        start, count = (top + self.place) * self.row_width, self.emitter.extent(ROWS)
        self.has_row = start < count
        self.rows = pack(self.b.minimum(start, count - self.row_width), self.row_width)
        self.states: dict[Coordinate, dict[int, Sequence[Scalar]]] = {row: {} for row in self.rows}

    def walk(self) -> None:
        """Makes all the passes."""
        # A division ends in a branch, behind which each later load would wait for memory on its own.
        self._compute(self.streams, self.packs)
        for number, each in enumerate(self.passes):
            totals = {(row, r): Running(self.emitter, r) for row in self.rows for r in each.reductions}
            if self.packs:
                self._unrolled(each, totals)
            else:
                self._loop(each, totals, backwards=number % 2 == 1)
            for (row, reduction), state in self.combined(totals).items():
                self.states[row][reduction] = state
        self._results(self.row_outputs, [ORIGIN], self.lane == 0)()

    def _unrolled(self, each: Pass, totals: Totals) -> None:
        """What all rows share is in the cache. It is loaded in batches, and late, to spare registers."""
        terms = each.terms(self.spec)
        shared = [load for load in self.emitter.loads(terms, [REDUCED]) if load not in self.streams]
        independent = self.emitter.independent(terms, shared)
        count = max(BATCH // self.options.width, 1) if shared else 1
        for start in range(0, len(self.packs), count):
            batch = self.packs[start : start + count]
            if shared:
                self._compute(independent, batch)
                self._compute(shared, batch)
                self.emitter.pin_loads(len(shared) * BATCH)
            for columns, inside in batch:
                self.accumulate(each, columns, inside, totals)
            for store in [self._results(each.outputs, columns, inside) for columns, inside in batch]:
                store()

    def _compute(self, terms: Sequence[int], packs: Sequence[Pack]) -> None:
        for row, (columns, _) in itertools.product(self.rows, packs):
            for column in columns:
                self.values(terms, row, column)

    def _loop(self, each: Pass, totals: Totals, backwards: bool) -> None:
        """A pass that runs backwards begins where the last one left the cache warm."""
        b, first, stop, step = self.b, self.first, self.stop, self.options.lanes * self.width
        affordable = power_below(UNROLL_BUDGET // (8 * len(self.emitter.live)))
        unroll = min(LOOP_UNROLL // min(self.options.width, 2), affordable)
        last = first + ((stop - first - 1) & -step)
        with b.range(first, stop, step, unroll=unroll) as start:
            columns = pack(last - (start - first) if backwards else start, self.width)
            self.accumulate(each, columns, None, totals)
            self._results(each.outputs, columns, None)()

    def values(self, terms: Sequence[int], row: Coordinate, column: Coordinate) -> list[Scalar]:
        return self.emitter.values(terms, (row, column, self.part), self.states[row].__getitem__)

    def accumulate(
        self, each: Pass, columns: Sequence[Coordinate], inside: Scalar | None, totals: Totals
    ) -> None:
        for (row, _), total in totals.items():
            total.add((self.values(total.operands, row, column) for column in columns), inside)

    def _results(
        self, outputs: Sequence[Output], columns: Sequence[Coordinate], guard: Scalar | None
    ) -> Callable[[], None]:
        """Computes the outputs, and gives what stores them."""
        if not outputs:
            return lambda: None
        points = [(row, column, self.part) for row in self.rows for column in columns]
        results = [self.values([output.term for output in outputs], row, column) for row, column, _ in points]

        def store() -> None:
            with self.b.when(self.has_row if guard is None else self.has_row & guard):
                for output, values in zip(outputs, zip(*results, strict=True), strict=True):
                    self.emitter.store(output, points, values)

        return store

    def combined(self, totals: Totals) -> dict[tuple[Any, int], Sequence[Scalar]]:
        """Gives every lane the states of its whole rows."""
        states: dict[tuple[Any, int], Sequence[Scalar]] = {}
        for batch in self._batches(totals):
            joint = _Joint([(totals[key].reducer, len(totals[key].state)) for key in batch])
            state = self._across_lanes(joint, [part for key in batch for part in totals[key].state])
            if self.options.cluster > 1 and not self.options.along:
                state = self._down_cluster(joint, state)
            states.update(zip(batch, joint.split(state), strict=True))
        return states

    def _batches(self, totals: Totals) -> Iterator[list[tuple[Any, int]]]:
        """Those that are exchanged together, behind one barrier."""
        options, keys = self.options, list(totals)
        widest = max((sum(part.dtype.itemsize for part in x.state) for x in totals.values()), default=1)
        count = max(EXCHANGE_BYTES // (widest * self._published), 1) if options.warp else 1
        return (keys[start : start + count] for start in range(0, len(keys), count))

    @property
    def _spacing(self) -> int:
        """How far apart the items of one row are."""
        return 1 if self.options.along else self.options.rows

    @property
    def _published(self) -> int:
        """How many states a group has once each warp has combined its own."""
        options = self.options
        return options.lanes * options.rows // max(options.warp // self._spacing, 1)

    def _across_lanes(self, reducer: _Joint, state: Sequence[Scalar]) -> Sequence[Scalar]:
        options = self.options
        distance = spacing = self._spacing
        end = distance * options.lanes
        state = self.shuffled(reducer, state, distance, min(end, options.warp))
        distance = max(distance, options.warp)
        if options.along and 0 < options.warp < end:
            warps, warp = end // options.warp, self.item >> log2(options.warp)
            with self.b.when((self.item & (options.warp - 1)) == 0):
                buffers = self._publish(state, warp, self._published)
            if options.cluster > 1:
                return self._across_cluster(reducer, buffers, warps)
            self.b.barrier()
            mine = (warp & -warps) + (self.item & (warps - 1))
            return self.shuffled(reducer, [buffer[mine] for buffer in buffers], 1, warps)
        if spacing < options.warp < end:
            return self._across_warps(reducer, state)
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

    def _across_warps(self, reducer: _Joint, state: Sequence[Scalar]) -> Sequence[Scalar]:
        """Where each warp has a few lanes of every row. Every warp reads all that they have published."""
        warp, rows, count = self.options.warp, self.options.rows, self._published
        with self.b.when((self.item & (warp - 1)) < rows):
            buffers = self._publish(state, (self.item >> log2(warp)) * rows + self.place, count)
        self.b.barrier()
        first = self.item & (min(count, warp) - 1)
        state = [buffer[first] for buffer in buffers]
        for start in range(warp, count, warp):
            state = reducer.merge(self.b, state, [buffer[first + start] for buffer in buffers])
        return self.shuffled(reducer, state, rows, min(count, warp))

    def _across_cluster(self, reducer: _Joint, buffers: Sequence[Pointer], warps: int) -> Sequence[Scalar]:
        """Every warp reads the states that all warps of the cluster have published."""
        self.b.barrier(cluster=True)
        count = warps * self.options.cluster
        lanes = min(count, self.options.warp)
        group, warp = self.emitter.divide_by(self.item & (lanes - 1), warps)
        state, *others = (
            [buffer.peek(group + first // warps, warp) for buffer in buffers]
            for first in range(0, count, lanes)
        )
        for other in others:
            state = reducer.merge(self.b, state, other)
        return self.shuffled(reducer, state, 1, lanes)

    def _down_cluster(self, reducer: _Joint, state: Sequence[Scalar]) -> Sequence[Scalar]:
        """Every item reads its column's state from each group of the cluster."""
        b, options = self.b, self.options
        with b.when(self.item < options.rows):
            buffers = self._publish(state, self.place, options.rows, "cluster")
        b.barrier(cluster=True)
        count = min(options.cluster, options.warp // options.rows)
        first = (self.item & (options.warp - 1)) >> log2(options.rows) & (count - 1)
        state, *others = (
            [x.peek(first + k, self.place) for x in buffers] for k in range(0, options.cluster, count)
        )
        for other in others:
            state = reducer.merge(b, state, other)
        return self.shuffled(reducer, state, options.rows, count * options.rows)

    def shuffled(
        self, reducer: _Joint | Reducer, state: Sequence[Scalar], distance: int, end: int
    ) -> Sequence[Scalar]:
        while distance < end:
            state = reducer.merge(self.b, state, [self.b.shuffle(part, distance) for part in state])
            distance *= 2
        return state

    def _publish(self, state: Sequence[Scalar], at: Scalar, length: int, scope: str = "") -> list[Pointer]:
        """Two sets of buffers take turns, so that a barrier lies between reading one and writing it again.

        That barrier orders the reads of the whole group or cluster before the next writes.
        """
        turn = self.turns[scope] = self.turns.get(scope, 0) ^ 1
        buffers = []
        for number, part in enumerate(state):
            key = (scope, turn, number, part.dtype)
            if key not in self.exchanges:
                self.exchanges[key] = self.b.shared(part.dtype, length, "exchange")
            self.exchanges[key][at] = part
            buffers.append(self.exchanges[key])
        return buffers
