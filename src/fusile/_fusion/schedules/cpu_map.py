"""Elementwise nests on the CPU: a task is a box of three nested loops, and LLVM vectorizes the innermost."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from fusile import _dtypes as dt
from fusile._compiler.pointer import SQUARE, Pointer
from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import Coordinate, Emitter, Point, Template
from fusile._fusion.nest import Nest
from fusile._fusion.operations import FOLD_LIMIT
from fusile._fusion.schedules.decision import Schedule
from fusile._fusion.spec import Spec, separate
from fusile._integers import ceil_div
from fusile._runtime import Limits

OUTER, MIDDLE, INNER = range(3)

Range: TypeAlias = tuple[Scalar | int, Scalar | int]

#: Instructions in a task: enough to outweigh waking a thread, few enough to balance the load.
TASK_COST = 1 << 19

#: The most rows and columns of a tile that is copied from a transposed operand.
TILE_ROWS, TILE_COLUMNS = 64, 256
PITCH = TILE_COLUMNS + 16  #: so that a column is spread over the cache's sets

#: A processor's own fetching stops at each page, and never starts on a tile's short lines. So it is asked for
#: so many elements at a time, so far ahead.
STRETCH, AHEAD = 64, 512

#: More arrays than this keep memory busy anyway, and asking for them only takes time.
MOST_FETCHED = 5

#: Below this many elements, compiling a loop that is unrolled takes longer than it will ever save.
LARGE = 1 << 18

#: Up to this many elements, a body of more than so many instructions is compiled once, in half the time.
TINY, LONG_BODY = 1 << 12, 48

#: From this many elements, arrays are taken to come from memory.
UNCACHED = 1 << 20


class LoopOptions(NamedTuple):
    independent: bool
    inner: int  #: the exact extent of a small matrix's rows, or 0
    turned: tuple[int, ...]  #: the loads that run along the middle loop, and go through a tile
    chains: int  #: vectors that are worked on at once, or 0 to leave it to LLVM
    ahead: tuple[int, ...]  #: the accesses that are fetched ahead


def task_elements(nest: Nest) -> int:
    return max(TASK_COST // (nest.cost + 4), 256) // 64 * 64


def share(emitter: Emitter, axis: int, grid_axis: int) -> Range:
    """The part of an axis that falls to this task."""
    if not emitter.spec.ranks[axis]:
        return 0, 1
    return part_of(emitter, axis, emitter.builder.position("group_id", grid_axis))


def part_of(emitter: Emitter, axis: int, number: Scalar) -> tuple[Scalar, Scalar]:
    """Where that part of an axis starts and stops. The last parts may be empty."""
    length = emitter.size(f"share{axis}")
    start = number * length
    return start, emitter.builder.minimum(start + length, emitter.extent(axis))


def fetched(nest: Nest, dim: int, dense: bool = True) -> tuple[int, ...]:
    """The accesses that are worth fetching ahead along a dimension. Of those to one array, the foremost."""
    if nest.size([*nest.kept, *nest.reduced]) < UNCACHED:
        return ()
    moving = [x for x in nest.streams if (x.strides[dim] == 1 if dense else x.strides[dim] > 0)]
    foremost = {x.slot: x for x in sorted(moving, key=lambda x: x.offset)}
    return tuple(sorted(map(nest.accesses.index, foremost.values())))


def prefetch(emitter: Emitter, accesses: Iterable[int], point: Point, length: int) -> None:
    for access in accesses:
        emitter.pointer(access).prefetch(emitter.address(access, point), length)


def chains(nest: Nest, length: int) -> int:
    """For a loop of that length. A math function is one long chain, yet LLVM interleaves only short loops."""
    size = nest.size([*nest.kept, *nest.reduced])
    if size >= LARGE and length >= 256 and 16 < nest.cost <= 256:
        return 4
    return int(nest.cost > LONG_BODY and size <= TINY)


def schedule(nest: Nest, limits: Limits) -> Schedule:
    outer, inner = list(nest.kept[:-1]), nest.kept[-1:]
    across, turned = nest.transposition()
    middle = outer[-1:] if across is None else [across]
    axes = [[dim for dim in outer if dim not in middle], middle, inner]

    budget = task_elements(nest)
    shares = [1, 1, 1]
    tile = {MIDDLE: TILE_ROWS, INNER: TILE_COLUMNS} if turned else {}
    for axis in (INNER, MIDDLE, OUTER):
        most = tile.get(axis, budget)
        shares[axis] = max(min(nest.size(axes[axis]), most), 1)
        budget //= shares[axis]
    x, y, z = (ceil_div(nest.size(axes[axis]), shares[axis]) for axis in (INNER, MIDDLE, OUTER))
    is_large = nest.size(nest.kept) >= LARGE
    small = bool(nest.folds and middle) and nest.size(inner) <= FOLD_LIMIT
    exact = nest.size(inner) if small else 0
    if exact >= 8 and axes[OUTER] and nest.size(middle) <= FOLD_LIMIT:
        ahead = fetched(nest, axes[OUTER][-1], dense=False)
    else:
        ahead = fetched(nest, inner[0]) if shares[INNER] >= 4 * STRETCH else ()
        ahead = ahead if len(ahead) <= MOST_FETCHED else ()
    options = LoopOptions(not nest.has_effects, exact, turned, chains(nest, shares[INNER]), ahead)
    sizes = {f"share{axis}": size for axis, size in enumerate(shares)}
    return Schedule(_build, options, *separate(nest, axes, sizes, reverses=is_large), (x, y, z))


def _build(spec: Spec, options: LoopOptions) -> Template:
    emitter = Emitter(spec, 1, dt.int64)
    b = emitter.builder
    rows = share(emitter, MIDDLE, 1)
    columns = (0, options.inner) if options.inner else share(emitter, INNER, 0)
    tiles = {term: b.local(spec.terms[term].dtype, TILE_ROWS * PITCH, "tile") for term in options.turned}
    unrolled = 0 < options.inner < 8  # too short for a vector, so the loop around it gets to be one

    def along_row(j: Scalar, place: Point, start: Scalar | int, stop: Scalar | int) -> None:
        with b.range(start, stop, independent=options.independent, unroll=options.chains) as k:
            point = (*place, Coordinate(k))
            for term, tile in tiles.items():
                emitter.provide(term, point, tile[(j - rows[0]) * PITCH + (k - columns[0])])
            emitter.compute_and_store(spec.outputs, [[point]])

    with b.range(*share(emitter, OUTER, 2)) as i:
        for term, tile in tiles.items():
            _turn(emitter, term, Coordinate(i), rows, columns, tile)
        with b.range(*rows, independent=options.independent and unrolled) as j:
            place = (Coordinate(i), Coordinate(j))
            for access in options.ahead if options.inner else ():  # that row of a later matrix
                start = emitter.address(access, (Coordinate(i + 2),)) + j * options.inner
                emitter.pointer(access).prefetch(start, options.inner)
            if unrolled:
                emitter.compute_and_store(
                    spec.outputs, [[(*place, Coordinate(k))] for k in range(options.inner)]
                )
            else:
                # LLVM would sink them into a user's branch, and then find the loop not worth vectorizing.
                emitter.load_invariants([output.term for output in spec.outputs], place, INNER)
                if options.ahead and not options.inner:
                    with b.range(*columns, STRETCH) as k:
                        later = (j + 2, k) if tiles else (j, k + AHEAD)
                        prefetch(emitter, options.ahead, (place[0], *map(Coordinate, later)), STRETCH)
                        along_row(j, place, k, b.minimum(k + STRETCH, columns[1]))
                else:
                    along_row(j, place, *columns)
    return emitter.finish()


def _turn(emitter: Emitter, term: int, outer: Coordinate, rows: Range, columns: Range, tile: Pointer) -> None:
    """Fills a tile with a load that runs down its columns."""
    b, access = emitter.builder, emitter.spec.terms[term].detail
    source, (top, bottom), (first, last) = emitter.pointer(access), rows, columns
    turns = tile.can_turn(source) and emitter.spec.patterns[access].strides[MIDDLE] == (1,)
    with b.range(first, last, SQUARE) as k:
        width, rest = b.minimum(last - k, SQUARE), b.constant(0, b.index)
        with b.range(k + 2 * SQUARE, k + 3 * SQUARE, unroll=1) as ahead:
            prefetch(emitter, [access], (outer, Coordinate(top), Coordinate(ahead)), TILE_ROWS)
        if turns:
            starts = [
                emitter.address(access, (outer, Coordinate(top), Coordinate(k + e))) for e in range(SQUARE)
            ]
            rest = b.select(width == SQUARE, b.astype(bottom - top, b.index) & -SQUARE, 0)
            with b.range(0, rest, SQUARE, unroll=1) as j:
                lines = [(j + e) * PITCH + (k - first) for e in range(SQUARE)]
                tile.turn(lines, source, [start + j for start in starts])
        with b.range(rest, bottom - top) as j, b.range(k, k + width, independent=True, unroll=1) as column:
            point = outer, Coordinate(top + j), Coordinate(column)
            (tile[j * PITCH + (column - first)],) = emitter.values([term], point)
