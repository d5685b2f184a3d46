"""Nests on a GPU whose operands run through memory along two different dimensions.

A warp lies along the rows of a square tile. The operands that run down its columns are loaded that way,
and turned in shared memory. In a map, narrow elements move several at a time in both directions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from fusile._compiler.pointer import ACCESS_BYTES
from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import ORIGIN, Coordinate, Emitter, Point, Template, pack
from fusile._fusion.nest import Nest, TermKind
from fusile._fusion.schedules.decision import FirstStage, Schedule
from fusile._fusion.schedules.running import Running
from fusile._fusion.spec import Axes, Spec, is_aligned, separate
from fusile._integers import ceil_div, log2
from fusile._runtime import Limits

#: The axes. A reduction runs down the columns, and is cut into parts.
DOWN, ALONG, PARTS = range(3)

#: A reduction's groups for each multiprocessor: enough that the last wave is a small share of the time.
GROUPS = 16


class Tiled(NamedTuple):
    group: int
    side: int
    turned: tuple[int, ...]  #: the loads that go through shared memory
    width: int = 1  #: neighbours that an item takes together


def _options(nest: Nest, limits: Limits, group: int, along: int, turned: tuple[int, ...]) -> Tiled | None:
    itemsizes = sum(nest.terms[term].dtype.itemsize for term in turned)
    is_light = itemsizes <= 4 and len(nest.loads) <= 3 and nest.cost <= 64
    side = 64 if is_light and nest.extents[along] >= 256 else 32
    fits = group >= 64 and (itemsizes * (side + 1) + 4 * len(turned)) * side <= limits.shared_bytes
    return Tiled(group, side, turned) if fits else None


def schedule_map(nest: Nest, limits: Limits, group: int) -> Schedule | None:
    down, turned = nest.transposition()
    if down is None or not (options := _options(nest, limits, group, nest.kept[-1], turned)):
        return None
    *outer, along = nest.kept
    rows = [*(dim for dim in outer if dim != down), down]
    tiles = ceil_div(nest.extents[along], options.side)
    options = options._replace(width=_width(nest, [rows, [along]], options))
    spec, geometry = separate(nest, [rows, [along]], {"tiles": tiles}, (DOWN, ALONG), options.width)
    grid = (tiles * ceil_div(nest.size(rows), options.side), 1, 1)
    return Schedule(_build_map, options, spec, geometry, grid)


def _width(nest: Nest, axes: Axes, options: Tiled) -> int:
    """Whole words move as fast one at a time."""
    turned = [nest.accesses[nest.terms[term].detail] for term in options.turned]
    narrowest = min(access.dtype.itemsize for access in nest.streams)
    width = min(ACCESS_BYTES // narrowest, options.side**2 // options.group) if narrowest < 4 else 1
    while width > 1:
        whole = all(nest.extents[dims[-1]] % width == 0 for dims in axes)
        if whole and all(
            is_aligned(nest, x, axes, DOWN if x in turned else ALONG, width) for x in nest.streams
        ):
            break
        width //= 2
    return width


def stores_across_loads(nest: Nest) -> bool:
    """Whether a reduction stores elements along another dimension than it loads some. No tile does that."""
    loops = [*nest.kept, *nest.reduced]
    stores = [store for store in nest.stores if any(store.strides[dim] for dim in nest.reduced)]
    inner = {dim for store in stores for dim in loops if abs(store.strides[dim]) == 1}
    return any(nest.loads_across(along, [dim for dim in loops if dim != along])[1] for along in inner)


def first_stage(nest: Nest, limits: Limits, group: int, first_slot: int) -> FirstStage | None:
    """If the dimension along a tile is reduced too, that is left to the second stage."""
    if nest.revisits or any(nest.moves(output, nest.reduced) for output in nest.outputs):
        return None
    loops = [*nest.kept, *nest.reduced]
    for along in loops:
        if any(abs(load.strides[along]) == 1 for load in nest.streaming(nest.loads)):
            down, turned = nest.loads_across(along, [dim for dim in nest.reduced if dim != along])
            if down is not None and (options := _options(nest, limits, group, along, turned)):
                break
    else:
        return None

    columns = [*(dim for dim in nest.kept if dim != along), along]
    rows = [*(dim for dim in nest.reduced if dim not in (along, down)), down]
    tiles, height = (ceil_div(nest.size(dims), options.side) for dims in (columns, rows))
    turns = max(tiles * height // (GROUPS * limits.cores), min(height, 2))
    runs = ceil_div(height, turns)
    parts = runs * (group // options.side)
    first, rest, sizes = replace(nest, kept=columns, reduced=rows).split(parts, first_slot, False)
    shares = {"tiles": tiles, "run": turns * options.side}
    spec, geometry = separate(first, [rows, columns, rest.reduced], shares)
    launch = Schedule(_build_reduction, options, spec, geometry, (tiles * runs, 1, 1))
    if along in nest.reduced:
        rest = replace(rest, kept=nest.kept, reduced=[*rest.reduced, along])
    return FirstStage(launch, rest.simplified(), sizes)


def _build_map(spec: Spec, options: Tiled) -> Template:
    emitter = Emitter(spec, options.group)
    tile = _Tile(emitter, options)
    for points in tile.packs([output.term for output in spec.outputs], tile.row * options.side):
        emitter.compute_and_store(spec.outputs, [points])
    return emitter.finish()


def _build_reduction(spec: Spec, options: Tiled) -> Template:
    """Each item's states are a part of their own."""
    emitter = Emitter(spec, options.group, rows=[ALONG])
    b, tile = emitter.builder, _Tile(emitter, options)
    totals = {r: Running(emitter, r) for r in emitter.live if spec.terms[r].kind is TermKind.REDUCE}
    operands = [operand for total in totals.values() for operand in total.operands]
    start = tile.row * emitter.size("run")
    stop = b.minimum(start + emitter.size("run"), emitter.extent(DOWN))
    with b.range(start, stop, options.side, unroll=1) as top:
        for (point,) in tile.packs(operands, top):
            for total in totals.values():
                total.add([emitter.values(total.operands, point)])
        b.barrier()
    column, part = tile.left + tile.fast, tile.row * (options.group // options.side) + tile.slow[0]
    with b.when(column < emitter.extent(ALONG)):
        point = (ORIGIN, Coordinate(column), Coordinate(part))
        emitter.compute_and_store(spec.outputs, [[point]], lambda reduction: totals[reduction].state)
    return emitter.finish()


class _Tile:
    def __init__(self, emitter: Emitter, options: Tiled) -> None:
        group, side, self.turned, self.width = options
        self.emitter, b = emitter, emitter.builder
        b.kernel.early = True
        b.kernel.resident = 4 if side > 32 else 0  # or half of the loads wait for registers until the barrier
        self.row, column = emitter.divide(b.position("group_id"), "tiles")
        self.left = column * side
        item = b.position("local_id")
        across = side // self.width
        self.fast = (item & (across - 1)) * self.width
        self.slow = [(item >> log2(across)) + k for k in range(0, side, group // across)]
        # So that a column of the tile is spread over all banks.
        dtypes = [emitter.spec.terms[term].dtype for term in self.turned]
        pitches = [side + (1 if self.width == 1 else max(4 // dtype.itemsize, 1)) for dtype in dtypes]
        self.copies = [
            (b.shared(x, side * pitch, "tile"), pitch) for x, pitch in zip(dtypes, pitches, strict=True)
        ]

    def packs(self, terms: Sequence[int], top: Scalar) -> Iterator[list[Point]]:
        """Loads what the terms need. Gives each of the item's packs, within a test that it exists."""
        emitter, b, left, fast, slow = self.emitter, self.emitter.builder, self.left, self.fast, self.slow
        rows, columns, width = emitter.extent(DOWN), emitter.extent(ALONG), self.width

        # Points past the edge are moved onto it, so that the loads need no guard.
        down = pack(b.minimum(top + fast, rows - width), width)
        loaded = [
            [emitter.values(self.turned, (row, column)) for row in down]
            for column in [Coordinate(b.minimum(left + k, columns - 1)) for k in slow]
        ]
        along = pack(b.minimum(left + fast, columns - width), width)
        packs: list[list[Point]] = [
            [(row, column) for column in along]
            for row in [Coordinate(b.minimum(top + k, rows - 1)) for k in slow]
        ]
        straight = [term for term in emitter.loads(terms) if term not in self.turned]
        for point in chain(*packs):
            emitter.values(straight, point)

        for k, lanes in zip(slow, loaded, strict=True):
            for (copy, pitch), values in zip(self.copies, zip(*lanes, strict=True), strict=True):
                word = min(max(4 // copy.dtype.itemsize, 1), width)
                for lane in range(0, width, word):
                    copy.store(k * pitch + fast + lane, values[lane : lane + word])
        b.barrier()
        for k, points in zip(slow, packs, strict=True):
            with b.when((top + k < rows) & (left + fast < columns)):
                for term, (copy, pitch) in zip(self.turned, self.copies, strict=True):
                    for lane, point in enumerate(points):
                        emitter.provide(term, point, copy[(fast + lane) * pitch + k])
                yield points
