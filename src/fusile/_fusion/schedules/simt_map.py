"""Elementwise nests on a GPU: every warp's accesses are contiguous, and several are in flight.

Aligned operands move 16 bytes an item. Otherwise an item takes a few elements, a group apart.
In a stencil or a product of small matrices they are a strip of one column, which shares loads and divisions.
Small matrices that cannot be moved that wide where they lie are staged.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from fusile._compiler.pointer import ACCESS_BYTES
from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import ORIGIN, Coordinate, Emitter, Template, pack
from fusile._fusion.nest import Nest
from fusile._fusion.operations import FOLD_LIMIT
from fusile._fusion.schedules import simt_tiles, staging
from fusile._fusion.schedules.decision import Schedule
from fusile._fusion.spec import Axes, Spec, is_aligned, separate, strides_along
from fusile._integers import ceil_div, log2, power_below
from fusile._runtime import Limits

GROUP = 256

#: About how many instructions a kernel may grow to by unrolling.
UNROLL_BUDGET = 2048

#: Rows of a column that an item takes.
STRIP = 8

#: Neighbouring planes of a stencil that a group takes, so that it finds most of what they share in its cache.
PLANES = 4

#: Rows of a small product that an item takes together, to load the other operand once for them.
PRODUCT_ROWS = 4

#: Such an item has many registers, which a large group would keep until its slowest warp had ended.
PRODUCT_GROUP = 64

#: With fewer loads that are a row's own, it is better that warps stay aligned and cross the rows' ends.
FEWEST_OWN = 3

#: A row this long has left the nearest cache by the time that the next one begins.
LONG_ROW = 1 << 15

#: From this many elements, a nest waits for bandwidth or arithmetic, and not for latency.
LARGE = 1 << 22

#: The most results that an item computes from what its group has staged.
STAGED_ITEMS = 16

#: Small groups take turns at copying and computing more evenly.
STAGED_GROUP = 128


class FlatOptions(NamedTuple):
    group: int
    width: int  #: neighbours that an item takes together
    items: int  #: packs that an item takes


class StripOptions(NamedTuple):
    group: int
    items: int  #: rows that an item takes
    adjacent: bool  #: else they are spread evenly over all rows
    width: int  #: columns that an item takes
    planes: int  #: that a group takes


class StagedOptions(NamedTuple):
    group: int
    positions: int  #: along the first axis that a group takes
    inner: tuple[int, ...]  #: the extents of the other axes
    loads: tuple[staging.Panel, ...]


def group_size(limits: Limits, wanted: int = GROUP) -> int:
    return min(wanted, power_below(limits.group_size))


def pack_width(nest: Nest, axes: Axes, axis: int, ragged: bool = False) -> int:
    """How many neighbours along `axis` every large access can move at once. A `ragged` end is allowed for."""
    dims = axes[axis]
    streams = [access for access in nest.streams if dims and access.strides[dims[-1]]]
    if not streams:
        return 1
    even = all(len(strides_along(nest, access, dims)) == 1 for access in nest.accesses)
    widest = max(access.dtype.itemsize for access in streams)
    width = min(ACCESS_BYTES // widest, power_below(UNROLL_BUDGET // nest.cost))
    while width > 1:
        whole = (ragged and even) or nest.extents[dims[-1]] % width == 0
        if whole and all(is_aligned(nest, access, axes, axis, width) for access in streams):
            break
        width //= 2
    return width


def schedule(nest: Nest, limits: Limits) -> Schedule:
    group = group_size(limits)
    tiled = simt_tiles.schedule_map(nest, limits, group)
    if tiled:
        return tiled
    axes = [nest.kept]
    width = pack_width(nest, axes, 0, ragged=True)
    if len(nest.kept) > 1 and not nest.has_effects:
        special = _long_rows(nest, group, width) or _sharing_rows(nest, group, width)
        if width > 1:
            special = special or _product_strips(nest, min(group, PRODUCT_GROUP), width)
        else:
            special = special or _staged(nest, limits, min(group, STAGED_GROUP)) or _strips(nest, group)
            special = special or _along_odd_rows(nest, group)
        if special:
            return special
    in_flight = width * nest.itemsize
    if width > 4 and nest.cost >= 16:  # an item is long at work on so many elements
        in_flight //= 2
    items = min(max(ACCESS_BYTES // in_flight, 1), 4, power_below(UNROLL_BUDGET // (nest.cost * width)))
    options = FlatOptions(group, width, items if nest.kept else 1)
    grid = ceil_div(nest.size(nest.kept), group * width * options.items)
    return Schedule(_build_flat, options, *separate(nest, axes, {}, 0, width), (grid, 1, 1))


def _build_flat(spec: Spec, options: FlatOptions) -> Template:
    group, width, items = options
    emitter = Emitter(spec, group)
    b, count = emitter.builder, emitter.extent(0)
    b.kernel.early = True
    step = group * width
    start = b.position("group_id") * (step * items) + b.position("local_id") * width
    with b.when(start + (step * (items - 1) + width) <= count) as whole:
        packs = [pack(start + step * item if item else start, width) for item in range(items)]
        emitter.compute_and_store(spec.outputs, [[(position,) for position in each] for each in packs])
    # `pack_width` allows a ragged pack only in an even walk. Code for one would be a fifth of the compile.
    # Folds keep it all the same: without it, CUDA 13.0 gives an 8 by 8 product 34 registers instead of 32.
    is_even = all(len(pattern.strides[0]) == 1 for pattern in spec.patterns)
    if items > 1 or (width > 1 and (is_even or spec.folds)):
        with b.otherwise(whole), b.range(0, width * items, unroll=1) as k:
            flat = start + (k >> log2(width)) * step + (k & (width - 1))
            with b.when(flat < count):
                emitter.compute_and_store(spec.outputs, [[(Coordinate(flat),)]])
    return emitter.finish()


def _strips(nest: Nest, group: int) -> Schedule | None:
    kept = nest.kept
    if STRIP * nest.cost > UNROLL_BUDGET:
        return None
    # Neighbouring rows of a stencil read much the same, which one item then finds in the nearest cache.
    walks = Counter((access.slot, access.strides) for access in nest.streams)
    is_stencil = max(walks.values(), default=0) > 2 and nest.extents[kept[-1]] >= 32
    # Other rows are spread, so that a group's accesses stay contiguous.
    down = len(kept) - 2
    while not is_stencil and down and nest.size(kept[down:]) < STRIP * group:
        down -= 1
    if not (is_stencil or nest.folds) or nest.extents[kept[down]] < 4 * STRIP:
        return None
    deep = is_stencil and down and nest.extents[kept[down - 1]] >= 4 * PLANES and group >= 32 * PLANES
    items = STRIP // 2 if deep and nest.itemsize >= 4 else STRIP
    return _strip_launch(nest, down, StripOptions(group, items, is_stencil, 1, PLANES if deep else 1))


def _along_odd_rows(nest: Nest, group: int) -> Schedule | None:
    """Rows that are aligned for no vector. An item stays in one, and so reads what is the row's own once."""
    *outer, columns = nest.kept
    own = sum(not a.strides[columns] and any(a.strides[dim] for dim in outer) for a in nest.loads)
    is_long = nest.extents[columns] >= STRIP * group and nest.size(nest.kept) >= LARGE
    if own < FEWEST_OWN or not is_long or STRIP * nest.cost > UNROLL_BUDGET:
        return None
    return _strip_launch(nest, len(outer), StripOptions(group, STRIP, False, 1, 1))


def _long_rows(nest: Nest, group: int, width: int) -> Schedule | None:
    """Long rows that come in part from the same memory. Taken in turn, each would read it all again."""
    *_, rows, columns = nest.kept
    count, length = nest.extents[rows], nest.extents[columns]
    if length < LONG_ROW or length % width:
        return None
    loads = [a for a in nest.loads if a.strides[columns]]
    if not any(abs(a.strides[rows]) < abs(a.strides[columns]) for a in loads):
        return None
    items = count if count <= FOLD_LIMIT else STRIP // 2
    if items * width * nest.cost > UNROLL_BUDGET:
        return None
    return _strip_launch(nest, len(nest.kept) - 2, StripOptions(group, items, True, width, 1))


def _sharing_rows(nest: Nest, group: int, width: int) -> Schedule | None:
    """A batch whose members share several large operands, and whatever is computed from those alone."""
    rows, *inner = nest.kept
    shared = [a for a in nest.loads if not a.strides[rows] and nest.footprint(a) >= LONG_ROW]
    if len(shared) < 2 or nest.size(nest.kept) < LARGE or nest.extents[rows] < 4 * STRIP:
        return None
    if STRIP * nest.cost > 2 * UNROLL_BUDGET:  # much of that is shared
        return None
    width = min(width, power_below(UNROLL_BUDGET // (STRIP // 2 * nest.cost)))
    while nest.extents[inner[-1]] % width:
        width //= 2
    return _strip_launch(nest, 0, StripOptions(group, STRIP if width == 1 else STRIP // 2, True, width, 1))


def _product_strips(nest: Nest, group: int, width: int) -> Schedule | None:
    """For matrices so large that loading them for each row would keep the cache busier than the memory."""
    *_, rows, columns = nest.kept
    shares = any(not a.strides[rows] and any(a.strides[dim] for dim in nest.folds) for a in nest.loads)
    fits = nest.extents[rows] % PRODUCT_ROWS == nest.extents[columns] % width == 0
    is_large = nest.size(nest.folds) >= 8 and nest.size([rows, *nest.folds]) > 64
    if not (shares and fits and is_large) or PRODUCT_ROWS * width * nest.cost > UNROLL_BUDGET:
        return None
    return _strip_launch(nest, len(nest.kept) - 2, StripOptions(group, PRODUCT_ROWS, True, width, 1))


def _strip_launch(nest: Nest, down: int, options: StripOptions) -> Schedule:
    group, items, _, width, planes = options
    axes = [nest.kept[:down], [nest.kept[down]], nest.kept[down + 1 :]]
    outer, rows, columns = map(nest.size, axes)
    sizes = {"strips": ceil_div(rows, items), "packs": columns // width}
    sizes["count"] = ceil_div(outer, planes) * sizes["strips"] * sizes["packs"]
    grid = (ceil_div(sizes["count"], group // planes), 1, 1)
    return Schedule(_build_strips, options, *separate(nest, axes, sizes, 2, width), grid)


def _build_strips(spec: Spec, options: StripOptions) -> Template:
    group, items, adjacent, width, planes = options
    emitter = Emitter(spec, group)
    b, rows, run = emitter.builder, emitter.extent(1), group // planes
    local = b.position("local_id")
    item = b.position("group_id") * run + (local & (run - 1))
    strip, column = emitter.divide(item, "packs")
    before, after, exists = ORIGIN, pack(column * width, width), item < emitter.size("count")
    if spec.ranks[0]:
        outer, strip = emitter.divide(strip, "strips")
        if planes > 1:
            outer = outer * planes + (local >> log2(run))
            exists &= outer < emitter.extent(0)
        before = Coordinate(outer)

    def visit(*rows: Scalar) -> None:
        packs = [[(before, row, position) for position in after] for row in map(Coordinate, rows)]
        emitter.compute_and_store(spec.outputs, packs)

    with b.when(exists):
        first, step = (strip * items, 1) if adjacent else (strip, emitter.size("strips"))
        with b.when(first + step * (items - 1) < rows) as whole:
            visit(*[first + step * k for k in range(items)])
        with b.otherwise(whole), b.range(first, rows, step, unroll=1) as row:
            visit(row)
    return emitter.finish()


def _staged(nest: Nest, limits: Limits, group: int) -> Schedule | None:
    for split in range(1, len(nest.kept) if nest.folds else 0):
        outer, inner = nest.kept[:split], nest.kept[split:]
        loads = staging.blocks_of(nest, nest.streaming(nest.loads), outer)
        if not loads or any(nest.extents[dim] > FOLD_LIMIT for dim in inner):
            continue
        count = staging.count_for(nest, loads, group * STAGED_ITEMS // nest.size(inner), limits)
        if 0 < count <= nest.size(outer) // limits.cores:
            options = StagedOptions(group, count, tuple(nest.extents[dim] for dim in inner), loads)
            spec, geometry = separate(nest, [outer, *([dim] for dim in inner)], {})
            return Schedule(_build_staged, options, spec, geometry, (ceil_div(nest.size(outer), count), 1, 1))
    return None


def _build_staged(spec: Spec, options: StagedOptions) -> Template:
    group, count, inner, loads = options
    emitter = Emitter(spec, group)
    b, stage = emitter.builder, staging.Stage(emitter, count, loads, ())
    b.kernel.early = True
    stage.fill()
    results = b.minimum(emitter.extent(0) - stage.first, count) * math.prod(inner)
    with b.range(b.position("local_id"), results, group, unroll=4) as rest:
        point: list[Coordinate] = []
        for extent in reversed(inner):
            rest, coordinate = emitter.divide_by(rest, extent)
            point.insert(0, Coordinate(coordinate))
        emitter.compute_and_store(spec.outputs, [[(Coordinate(stage.first + rest), *point)]])
    return emitter.finish()
