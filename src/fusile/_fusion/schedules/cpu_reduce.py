"""Reductions on the CPU.

The innermost loop always adds a run of elements to as many separate totals, which LLVM vectorizes
without reordering any sum. Where memory runs along a row, the totals belong to one row and are
combined at its end. Where it runs across the rows, each total is a row's own.
How a row is cut into parts depends on the sizes alone, not on the number of threads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import ORIGIN, Coordinate, Emitter, Pass, Point, Template
from fusile._fusion.nest import Nest, TermKind
from fusile._fusion.operations import FEW_ROWS, FOLD_LIMIT, Reducer, in_order_up_to
from fusile._fusion.schedules.cpu_map import LARGE, chains, fetched, part_of, prefetch, share, task_elements
from fusile._fusion.schedules.decision import Schedule
from fusile._fusion.spec import Spec, separate
from fusile._integers import ceil_div, log2, power_above, round_up
from fusile._runtime import Limits

#: The axes. SLOW is reduced. FAST is the dimension along which memory runs, reduced or kept.
ROWS, SLOW, FAST, PARTS = range(4)

#: Rows that are reduced side by side, and those if the rows' own operands are copied, up to so many.
TILE, TILE_OF_PAIRS, MOST_COPIED = 1024, 256, 32

#: The totals of a row. The fewest are enough to fill a vector.
FEWEST_TOTALS, MOST_TOTALS = 16, 256

#: Tasks that are enough for any number of cores.
ENOUGH_TASKS = 64

#: A longer row is cut in any case, since rounding errors grow with the length of a running sum.
LONGEST_PART = 1 << 18

#: Walks through memory that go on side by side, in a large nest of few instructions.
DEPTH = 4

#: From this length, rows that are reduced side by side wait for their totals unless the walks are deep.
TALL = 64

#: The longest row that is fetched ahead. It must wait in the cache.
LONGEST_FETCHED = 1 << 16

#: An op of this many instructions is worth keeping in memory from one pass over a row to the next.
COSTLY = 8


class Along(NamedTuple):
    totals: int
    exact: int  #: the length of a row that is short enough to unroll, or 0
    vectors: bool  #: such rows go a vector at a time, which takes longer to compile
    depth: int
    room: int  #: for a row of costly values, or 0
    rows: int  #: that are walked side by side
    ahead: tuple[int, ...]  #: the accesses whose next row is fetched
    chains: int  #: as in `LoopOptions`


class Across(NamedTuple):
    depth: int
    exact: int  #: the number of rows, if they are so few that their totals stay in registers, or 0
    tile: int
    copied: tuple[int, ...]  #: loads that stay the same along a row, and are first made neighbours


def _is_of_pairs(nest: Nest) -> bool:
    """Whether it pairs each of many rows with the same elements, as in finding the nearest centres.

    No large array then decides the order of the loops. Rows side by side have no totals to combine.
    A sum keeps its many totals, for their accuracy.
    """
    if not nest.kept or nest.extents[row := nest.kept[-1]] < TILE_OF_PAIRS:
        return False
    own = [access for access in nest.traffic if access.strides[row]]
    if nest.revisits or nest.depends_on_order or any(x.strides[dim] for x in own for dim in nest.reduced):
        return False
    return sum(nest.size(dim for dim in nest.folds if x.strides[dim]) for x in own) <= MOST_COPIED


def _far_apart(nest: Nest) -> tuple[int, ...]:
    """The loads whose rows are not neighbours."""
    loads = nest.live_of(TermKind.LOAD).items()
    return tuple(n for n, term in loads if not 0 <= nest.accesses[term.detail].strides[nest.kept[-1]] <= 1)


def _tile(nest: Nest) -> int:
    """How many rows go side by side, or 0 if the lanes run along a row."""
    return TILE_OF_PAIRS if _is_of_pairs(nest) else 0 if nest.reduces_innermost else TILE


def _tasks(nest: Nest) -> int:
    """How many tasks there can be with whole rows."""
    if not (tile := _tile(nest)):
        return nest.size(nest.kept)
    return nest.size(nest.kept[:-1]) * ceil_div(nest.size(nest.kept[-1:]), tile)


def parts(nest: Nest, limits: Limits) -> int:
    """Into how many parts each row should be cut."""
    length, tasks = nest.size(nest.reduced), _tasks(nest)
    work = length * nest.size(nest.kept) // tasks
    for_cores = min(ENOUGH_TASKS // tasks, work // (4 * task_elements(nest)), length // 64)
    return max(for_cores, ceil_div(length, LONGEST_PART))


def schedule(nest: Nest, limits: Limits, part_dims: Sequence[int]) -> Schedule:
    tile, count = _tile(nest), nest.size(part_dims)
    along = not tile
    if along:
        axes = [nest.kept, nest.reduced[:-1], nest.reduced[-1:], part_dims]
    else:
        axes = [nest.kept[:-1], nest.reduced, nest.kept[-1:], part_dims]
    rows, slow, fast = (nest.size(dims) for dims in axes[:PARTS])

    # Parts are taken from the slow axis first, and from a reduced fast axis as far as more are needed.
    slow_parts = min(count, slow) if along else count
    slow_share = ceil_div(slow, slow_parts)
    fast_share = ceil_div(fast, count // slow_parts) if along else min(fast, tile)
    is_large = rows * slow * fast >= LARGE
    depth = DEPTH if nest.cost <= 16 and is_large else 1
    # Separate rows make longer walks than the stretches of one row do.
    abreast = depth if along and not nest.revisits and fast > FOLD_LIMIT and rows >= ENOUGH_TASKS else 1
    if along and abreast == 1 and any(reducer.indexed for reducer in nest.reducers):
        depth = 1  # elements that come in order take half the comparisons
    row_share = round_up(max(task_elements(nest) // (slow_share * fast_share), 1), abreast)
    shares = {ROWS: row_share, SLOW: slow_share, FAST: fast_share}
    sizes = {f"share{axis}": size for axis, size in shares.items()} | {"slow_parts": slow_parts}
    longest = FOLD_LIMIT if rows > FEW_ROWS else in_order_up_to(*nest.reducers) if nest.revisits else 0
    exact = fast if along and slow == 1 and fast <= longest and count == 1 else 0
    spec, geometry = separate(nest, axes, sizes, unrolled=exact > 0, reverses=is_large)
    if not along:
        is_tall = slow >= TALL
        copied = _far_apart(nest) if tile == TILE_OF_PAIRS else ()
        depth = DEPTH if nest.cost <= 16 and is_tall else depth
        across = Across(depth, fast if is_tall and fast <= FOLD_LIMIT else 0, tile, copied)
        return Schedule(
            _build_across, across, spec, geometry, (ceil_div(fast, tile), ceil_div(rows, row_share), count)
        )
    room = max(power_above(fast), 1 << 14) if nest.revisits and slow == 1 and fast <= LONGEST_PART else 0
    totals = totals_for(fast_share, 64 if abreast > 1 and slow_share * fast_share <= 1 << 16 else MOST_TOTALS)
    # One pass over a row reads memory and one writes it. It would idle during the others.
    ahead = fetched(nest, nest.reduced[-1]) if nest.revisits and slow == 1 and fast <= LONGEST_FETCHED else ()
    at_once = min(chains(nest, MOST_TOTALS), totals * min(nest.itemsize, 4) // limits.vector_bytes)
    vectors = exact > 0 and is_large
    options = Along(totals, exact, vectors, depth // abreast, room, abreast, ahead, at_once)
    return Schedule(_build_along, options, spec, geometry, (ceil_div(rows, row_share), count, 1))


def totals_for(length: int, most: int = 64) -> int:
    return min(max(power_above(length) // 16, FEWEST_TOTALS), most)


class Totals:
    """A run of states for each reduction of a kernel. Each may meet its elements `in_order` along an axis."""

    def __init__(
        self, emitter: Emitter, passes: Sequence[Pass], length: int, in_order: int | None = None
    ) -> None:
        self.emitter = emitter
        self.rising = {
            r for each in passes for r in each.reductions if _has_index_along(emitter.spec, r, in_order)
        }
        self.arrays: dict[int, list[Pointer]] = {
            reduction: [
                emitter.builder.local(part.dtype, length, "totals") for part in emitter.identity(reduction)
            ]
            for each in passes
            for reduction in each.reductions
        }

    def get(self, reduction: int, at: Scalar | int) -> list[Scalar]:
        return [array[at] for array in self.arrays[reduction]]

    def put(self, reduction: int, at: Scalar, state: Sequence[Scalar]) -> None:
        for array, part in zip(self.arrays[reduction], state, strict=True):
            array[at] = part

    def merged(self, reduction: int, state: Sequence[Scalar], other: Sequence[Scalar]) -> list[Scalar]:
        reducer: Reducer = self.emitter.spec.terms[reduction].detail
        return reducer.merge(self.emitter.builder, state, other)

    def clear(self, each: Pass, count: Scalar | int, first: Point = ()) -> None:
        emitter = self.emitter
        with emitter.builder.range(0, count, independent=True) as at:
            for reduction in each.reductions:
                state = emitter.identity(reduction)
                if reduction in self.rising:  # the answer, if no element beats the neutral value
                    state[1:] = emitter.values(emitter.spec.terms[reduction].args[1:], first)
                self.put(reduction, at, state)

    def combined(self, reduction: int, count: int) -> list[Scalar]:
        """Halves the run until one state is left, at last in registers."""
        b = self.emitter.builder
        with b.range(1, log2(count // FEWEST_TOTALS) + 1, unroll=1) as round_:
            half = b.primitive("shr", count, round_)
            with b.range(0, half, independent=True) as k:
                state = self.merged(reduction, self.get(reduction, k), self.get(reduction, k + half))
                self.put(reduction, k, state)
        states = [self.get(reduction, k) for k in range(FEWEST_TOTALS)]
        while middle := len(states) // 2:
            states = [self.merged(reduction, states[k], states[k + middle]) for k in range(middle)]
        return states[0]

    def visit(
        self,
        each: Pass,
        at: Scalar,
        points: Sequence[Point],
        states: Callable[[int], Sequence[Scalar]] | None = None,
    ) -> None:
        for reduction in each.reductions:
            total, (_, _, reducer, args) = self.get(reduction, at), self.emitter.spec.terms[reduction]
            merge = reducer.extend if reduction in self.rising else reducer.merge
            for point in points:
                total = merge(self.emitter.builder, total, self.emitter.values(args, point, states))
            self.put(reduction, at, total)
        self.emitter.compute_and_store(each.outputs, [[point] for point in points], states)


def _has_index_along(spec: Spec, reduction: int, axis: int | None) -> bool:
    """Whether the reduction has an index, which counts along that axis alone."""
    index = spec.terms[spec.terms[reduction].args[-1]]
    if axis is None or not spec.terms[reduction].detail.indexed or index.kind is not TermKind.INDEX:
        return False
    return all(row == (int(each == axis),) for each, row in enumerate(spec.patterns[index.detail].strides))


class _Kept:
    """A row of each costly term that several passes need, so that only the first of them computes it."""

    def __init__(self, emitter: Emitter, passes: Sequence[Pass], room: int) -> None:
        self.emitter = emitter
        terms = emitter.spec.terms
        self.users: dict[int, list[Pass]] = {}
        for each in passes if room else ():
            for term in emitter.needed(each.terms(emitter.spec)):
                is_costly = terms[term].kind is TermKind.MAP and terms[term].detail.cost >= COSTLY
                if is_costly and emitter.loads([term], along=[FAST]):
                    self.users.setdefault(term, []).append(each)
        self.rows = {
            term: emitter.builder.local(terms[term].dtype, room, "kept")
            for term, users in sorted(self.users.items())
            if len(users) > 1
        }

    def visit(self, each: Pass, point: Point, states: Callable[[int], Sequence[Scalar]]) -> None:
        at = point[FAST].flat
        for term, row in self.rows.items():
            first, *later = self.users[term]
            if each is first:
                (row[at],) = self.emitter.values([term], point, states)
            elif each in later:
                self.emitter.provide(term, point, row[at])


def _blocks(
    b: Builder, start: Scalar, stop: Scalar, step: int, depth: int, independent: bool = False
) -> Iterator[list[Scalar]]:
    """Loops over `depth` stretches of a range side by side, then over the rest. Gives each turn's places.

    The stretches lie far apart, because two walks through one page confuse the prefetcher.
    """
    if depth > 1:
        length = b.maximum(stop - start, 0) >> log2(depth) & -step
        with b.range(start, start + length, step) as first:
            yield [first + length * k for k in range(depth)]
        start = start + length * depth
    with b.range(start, stop, step, independent=independent) as first:
        yield [first]


def _build_along(spec: Spec, options: Along) -> Template:
    emitter = Emitter(spec, 1, dt.int64, rows=[ROWS])
    b = emitter.builder
    passes, row_outputs = emitter.passes([SLOW, FAST])
    states: dict[Coordinate, dict[int, Sequence[Scalar]]] = defaultdict(dict)
    number = b.position("group_id", 1)
    part = Coordinate(number)

    def unrolled(rows: Sequence[Coordinate]) -> None:
        (row,) = rows
        points = [(row, ORIGIN, Coordinate(k), part) for k in range(options.exact)]
        known = states[row].__getitem__
        for each in passes:
            for reduction in each.reductions:
                term = spec.terms[reduction]
                state, *others = (emitter.values(term.args, point, known) for point in points)
                for other in others:
                    state = term.detail.merge(b, state, other)
                states[row][reduction] = state
            emitter.compute_and_store(each.outputs, [[point] for point in points], known)

    def looped(rows: Sequence[Coordinate]) -> None:
        totals = {
            row: Totals(emitter, passes, options.totals, FAST if options.depth == 1 else None) for row in rows
        }
        fast_part, slow_part = emitter.divide(number, "slow_parts")
        slow, (start, stop) = part_of(emitter, SLOW, slow_part), part_of(emitter, FAST, fast_part)
        kept = _Kept(emitter, passes, options.room)
        ahead = b.variable(0, b.index)
        for each in passes:
            for row in rows:
                totals[row].clear(each, options.totals, (row, ORIGIN, Coordinate(start)))
            run, depth = (options.totals, options.depth) if each.reductions else (LONGEST_PART, 1)
            run = min(run, MOST_TOTALS) if options.ahead else run
            with b.range(*slow) as i:
                for firsts in _blocks(b, start, stop, run, depth):
                    count = run if len(firsts) > 1 else b.minimum(stop - firsts[0], run)
                    if options.ahead:  # each pass fetches its share of the next row
                        length = ceil_div(run * len(firsts), len(passes))
                        later = Coordinate(rows[0].flat + 1), ORIGIN, Coordinate(ahead)
                        prefetch(emitter, options.ahead, later, length)
                        ahead.set(ahead + length)
                    with b.range(0, count, independent=True, unroll=options.chains) as k:
                        places = [(Coordinate(i), Coordinate(first + k), part) for first in firsts]
                        for row in rows:
                            points, known = [(row, *place) for place in places], states[row].__getitem__
                            for point in points:
                                kept.visit(each, point, known)
                            totals[row].visit(each, k, points, known)
            for row in rows:
                states[row].update({r: totals[row].combined(r, options.totals) for r in each.reductions})

    first, last = (b.astype(end, b.index) for end in share(emitter, ROWS, 0))
    for flats in _blocks(b, first, last, 1, options.rows, independent=options.vectors):
        rows = [Coordinate(flat) for flat in flats]
        (unrolled if options.exact else looped)(rows)
        for row in rows:
            emitter.compute_and_store(row_outputs, [[(row, ORIGIN, ORIGIN, part)]], states[row].__getitem__)
    return emitter.finish()


def _build_across(spec: Spec, options: Across) -> Template:
    depth, exact, tile, copied = options
    emitter = Emitter(spec, 1, dt.int64, rows=[ROWS, FAST])
    b = emitter.builder
    passes, row_outputs = emitter.passes([SLOW])
    totals = Totals(emitter, passes, exact or tile, SLOW if depth == 1 else None)
    number = b.position("group_id", 2)
    part = Coordinate(number)
    start, stop = (0, exact) if exact else share(emitter, FAST, 0)
    count = stop - start
    with b.range(*share(emitter, ROWS, 1)) as flat:
        row, copies = Coordinate(flat), []
        with b.range(0, count, independent=True) as k:
            for term, point in emitter.unfolded(copied, (row, ORIGIN, Coordinate(k + start), part)):
                copies.append(b.local(spec.terms[term].dtype, tile, "copy"))
                (copies[-1][k],) = emitter.values([term], point)
        for each in passes:
            begin, end = part_of(emitter, SLOW, number)
            totals.clear(each, count, (row, Coordinate(begin)))
            for places in _blocks(b, begin, end, 1, depth if each.reductions else 1):
                with b.range(0, count, independent=True) as k:
                    column = Coordinate(k + start)
                    points = [(row, Coordinate(i), column, part) for i in places]
                    for (term, point), copy in zip(emitter.unfolded(copied, points[0]), copies, strict=True):
                        emitter.provide(term, point, copy[k])
                    totals.visit(each, k, points, lambda reduction: totals.get(reduction, k))
        with b.range(0, count, independent=True) as k:
            point = (row, ORIGIN, Coordinate(k + start), part)
            emitter.compute_and_store(row_outputs, [[point]], lambda reduction: totals.get(reduction, k))
    return emitter.finish()
