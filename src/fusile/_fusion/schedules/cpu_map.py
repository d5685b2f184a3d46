"""Elementwise nests on the CPU: a task is a box of three nested loops, and LLVM vectorizes the innermost."""

from __future__ import annotations

from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import Coordinate, Emitter, Template
from fusile._fusion.nest import Nest
from fusile._fusion.operations import FOLD_LIMIT
from fusile._fusion.schedules.decision import Schedule
from fusile._fusion.spec import Spec, separate
from fusile._integers import ceil_div
from fusile._runtime import Limits

OUTER, MIDDLE, INNER = range(3)

#: Instructions in a task: enough to outweigh waking a thread, few enough to balance the load.
TASK_COST = 1 << 19

#: The most rows and columns of a tile that is copied from a transposed operand.
TILE_ROWS, TILE_COLUMNS = 64, 256

#: Below this many elements, compiling a loop that is unrolled takes longer than it will ever save.
LARGE = 1 << 18

#: Up to this many elements, a body of more than so many instructions is compiled once, in half the time.
TINY, LONG_BODY = 1 << 12, 48


class LoopOptions(NamedTuple):
    independent: bool
    inner: int  #: the exact extent of a small matrix's rows, or 0
    turned: tuple[int, ...]  #: the loads that run along the middle loop, and go through a tile
    chains: int  #: vectors that are worked on at once, or 0 to leave it to LLVM


def task_elements(nest: Nest) -> int:
    return max(TASK_COST // (nest.cost + 4), 256) // 64 * 64


def share(emitter: Emitter, axis: int, grid_axis: int) -> tuple[Scalar | int, Scalar | int]:
    """The part of an axis that falls to this task."""
    if not emitter.spec.ranks[axis]:
        return 0, 1
    return part_of(emitter, axis, emitter.builder.position("group_id", grid_axis))


def part_of(emitter: Emitter, axis: int, number: Scalar) -> tuple[Scalar, Scalar]:
    """Where that part of an axis starts and stops. The last parts may be empty."""
    length = emitter.size(f"share{axis}")
    start = number * length
    return start, emitter.builder.minimum(start + length, emitter.extent(axis))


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
    # A math function is one long chain of dependent instructions, yet LLVM interleaves only short loops.
    chained = is_large and shares[INNER] >= 256 and 16 < nest.cost <= 256
    chains = 4 if chained else int(nest.cost > LONG_BODY and nest.size(nest.kept) <= TINY)
    options = LoopOptions(not nest.has_effects, nest.size(inner) if small else 0, turned, chains)
    sizes = {f"share{axis}": size for axis, size in enumerate(shares)}
    return Schedule(_build, options, *separate(nest, axes, sizes, reverses=is_large), (x, y, z))


def _build(spec: Spec, options: LoopOptions) -> Template:
    emitter = Emitter(spec, 1, dt.int64)
    b = emitter.builder
    rows = share(emitter, MIDDLE, 1)
    columns = (0, options.inner) if options.inner else share(emitter, INNER, 0)
    pitch = TILE_ROWS + 16  # so that a row of the output is spread over the cache's sets
    tiles = {term: b.local(spec.terms[term].dtype, TILE_COLUMNS * pitch, "tile") for term in options.turned}
    unrolled = 0 < options.inner < 8  # too short for a vector, so the loop around it gets to be one
    with b.range(*share(emitter, OUTER, 2)) as i:
        for term, tile in tiles.items():
            with b.range(*columns) as k, b.range(*rows, independent=True) as j:
                (value,) = emitter.values([term], (Coordinate(i), Coordinate(j), Coordinate(k)))
                tile[(k - columns[0]) * pitch + (j - rows[0])] = value
        with b.range(*rows, independent=options.independent and unrolled) as j:
            place = (Coordinate(i), Coordinate(j))
            if unrolled:
                emitter.compute_and_store(
                    spec.outputs, [[(*place, Coordinate(k))] for k in range(options.inner)]
                )
            else:
                # LLVM would sink them into a user's branch, and then find the loop not worth vectorizing.
                emitter.load_invariants([output.term for output in spec.outputs], place, INNER)
                with b.range(*columns, independent=options.independent, unroll=options.chains) as k:
                    point = (*place, Coordinate(k))
                    for term, tile in tiles.items():
                        emitter.provide(term, point, tile[(k - columns[0]) * pitch + (j - rows[0])])
                    emitter.compute_and_store(spec.outputs, [[point]])
    return emitter.finish()
