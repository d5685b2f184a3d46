"""Reductions on a GPU: how many work-items share a row, and how much of it each keeps.

A short row stays in registers from one pass to the next, and a longer one in those of a cluster of groups.
The longest are looped over, and cut into parts when there are too few rows to fill the device.
A very short row that is written too is staged.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusile._compiler.pointer import ACCESS_BYTES
from fusile._dtypes import DType
from fusile._fusion.nest import Nest
from fusile._fusion.operations import FEW_ROWS, FOLD_LIMIT, in_order_up_to
from fusile._fusion.schedules import staging
from fusile._fusion.schedules.decision import SMALL, Schedule
from fusile._fusion.schedules.simt_map import STAGED_GROUP, UNROLL_BUDGET, group_size, pack_width
from fusile._fusion.schedules.simt_rows import REDUCED, ROWS, RowOptions, build, exchange_bytes
from fusile._fusion.spec import separate
from fusile._integers import ceil_div, power_above, power_below
from fusile._runtime import Limits
from fusile._runtime.protocol import OCCUPANCY

#: The most elements of a row that one item keeps in registers.
REGISTER_ELEMENTS = 32

#: The 32-bit registers of a multiprocessor, and those that an item needs besides its elements.
REGISTERS = 1 << 16
SPARE_REGISTERS = 12

#: What one item takes of a long row, where there are lanes enough. Half or twice as much is 5% slower.
SHARE_BYTES = 64

#: The longest row that one group keeps in registers, and leaves room for another on its multiprocessor.
GROUP_ELEMENTS = 512 * REGISTER_ELEMENTS

#: Lanes for a row that is read again from the cache. The more there are, the fewer rows compete for it.
LONG_ROW_LANES = 1024

#: While each multiprocessor walks two rows of this size, most of them stay in the cache.
CACHED_ROW_BYTES = 256 << 10

#: A nest this small waits for latency, not bandwidth, so it gets narrow groups with many lanes.
CACHED_ELEMENTS = 1 << 22

#: Up to this many long rows side by side get a group of just that width, where no item idles.
EXACT_ROWS = 128

#: Longer rows move as fast without staging.
STAGED_ROW_BYTES = 256

#: What memory is best moved in, and the least that it can be.
LINE_BYTES = 128
SECTOR_BYTES = 32

#: The lanes of a row and the elements of each, in the kernels that serve a few rows of any length up to that.
GENERAL = ((256, 4), (512, 8), (1024, 16))


def _options(nest: Nest, limits: Limits, may_unroll: bool) -> RowOptions:
    if may_unroll and (general := _general(nest, limits)):
        return general
    along = nest.reduces_innermost
    width = pack_width(nest, [nest.kept, nest.reduced], REDUCED if along else ROWS)
    if may_unroll and not along and (at_once := _at_once(nest, limits, width)):
        return at_once
    usual = (_along if along else _across)(nest, limits, width)
    if may_unroll:
        special = (_staged, _clustered) if along else (_strip_of_columns, _strip_in_cluster)
        for options in (*(propose(nest, limits, width) for propose in special), usual):
            if options and fits_registers(nest, options):
                return options
    return usual._replace(items=0, inside=0)


def words(dtypes: Iterable[DType]) -> int:
    """The registers that one value of each takes."""
    return sum(ceil_div(dtype.itemsize, 4) for dtype in dtypes)


def fits_registers(nest: Nest, options: RowOptions) -> bool:
    held, elements = [load.dtype for load in nest.streaming(nest.loads)], options.items * options.width
    room = REGISTERS // max(options.lanes * options.rows, 256) - SPARE_REGISTERS
    # One stream of the longest rows may take all it can. Narrower words are read again faster from the cache.
    is_long = options.lanes * options.cluster >= LONG_ROW_LANES and [dtype.itemsize for dtype in held] == [4]
    most = REGISTERS // LONG_ROW_LANES - SPARE_REGISTERS if is_long else REGISTER_ELEMENTS
    return elements <= most and elements * words(held) <= room and elements * nest.cost <= 2 * UNROLL_BUDGET


def in_registers(
    nest: Nest, limits: Limits, width: int, lanes: int, rows: int, cluster: int = 1
) -> RowOptions:
    """The options for as many packs as a row needs, rounded up to an eighth of its power of two or less."""
    length, stride = nest.size(nest.reduced), cluster * lanes * width
    step = min(max(power_above(length) // (stride * 8), 1), 4)
    items = ceil_div(length, stride * step) * step
    return RowOptions(True, lanes, rows, width, items, items - step, limits.warp, cluster=cluster)


def _share(nest: Nest) -> int:
    return min(max(SHARE_BYTES // nest.itemsize, 8), REGISTER_ELEMENTS)


def _general(nest: Nest, limits: Limits) -> RowOptions | None:
    """A small nest takes as long as its launch, so one kernel will do for many lengths, however aligned."""
    rows, length = nest.size(nest.kept), nest.size(nest.reduced)
    if rows > FEW_ROWS or rows * length > SMALL or length <= in_order_up_to(*nest.reducers):
        return None
    for wanted, share in GENERAL[: 2 if nest.revisits else None]:
        lanes = group_size(limits, wanted) if limits.warp else group_size(limits)
        options = RowOptions(True, lanes, 1, 1, wanted * share // lanes, 0, limits.warp)
        if length <= wanted * share and fits_registers(nest, options):
            return options
    return None if nest.revisits else options._replace(items=0)


def _staged(nest: Nest, limits: Limits, width: int) -> RowOptions | None:
    """With narrow accesses to memory, a short row needs so many lanes that they do little but exchange."""
    length = nest.size(nest.reduced)
    if not nest.kept or nest.has_effects or length * nest.itemsize > STAGED_ROW_BYTES:
        return None
    # These move well enough as they are, and would crowd a few banks.
    if length == power_above(length) or (length > FOLD_LIMIT and width * nest.itemsize == ACCESS_BYTES):
        return None
    loads, stores = (staging.blocks_of(nest, nest.streaming(x), nest.kept) for x in (nest.loads, nest.stores))
    if loads is None or not stores:
        return None
    if length <= FOLD_LIMIT:
        options = RowOptions(
            True, 1, group_size(limits), width, length // width, length // width, limits.warp
        )
    elif all(block.size == length for block in loads + stores):
        lanes = max(power_above(length) // _share(nest), 1)
        options = in_registers(nest, limits, width, lanes, group_size(limits, STAGED_GROUP) // lanes)
        most, least = (items * lanes * width for items in (options.items, options.inside))
        loads, stores = (
            tuple(staging.Panel(b.access, most, most - least) for b in x) for x in (loads, stores)
        )
    else:
        return None
    rows = staging.count_for(nest, loads + stores, options.rows, limits)
    if rows * options.lanes < 64 or rows > nest.size(nest.kept) // limits.cores:
        return None
    return options._replace(rows=rows, staged=(loads, stores))


def _clustered(nest: Nest, limits: Limits, width: int) -> RowOptions | None:
    """Parts of several rows then share a multiprocessor, so that one's loads overlap another's arithmetic."""
    length = power_above(nest.size(nest.reduced))
    if limits.cluster == 1 or length <= GROUP_ELEMENTS or not nest.revisits:
        return None
    is_cached = length * nest.itemsize <= CACHED_ROW_BYTES and nest.size(nest.kept) >= 2 * limits.cores
    if is_cached and width * nest.itemsize >= 4 and not nest.streaming(nest.stores):
        return None  # with nothing to write, reading a row again takes less time than a cluster's barriers
    lanes = length // REGISTER_ELEMENTS
    cluster = min(lanes // group_size(limits), limits.cluster)
    return in_registers(nest, limits, width, min(lanes // cluster, LONG_ROW_LANES), 1, cluster)


def _strip_of_columns(nest: Nest, limits: Limits, width: int) -> RowOptions | None:
    """Columns that are walked again stay in registers, in as narrow a strip as that takes."""
    if not nest.revisits:
        return None
    width = min(width, max(8 // nest.itemsize, 1))  # each of an item's columns has its own exchanges
    pack_bytes = width * nest.itemsize
    lanes = max(power_above(nest.size(nest.reduced)) * width // REGISTER_ELEMENTS, 1)
    # Two groups on a multiprocessor overlap their work, which is worth a strip of half a line.
    group = 512 if 512 * pack_bytes >= lanes * 2 * SECTOR_BYTES else LONG_ROW_LANES
    most = group_size(limits, group) if limits.warp else group_size(limits)
    rows = min(max(LINE_BYTES // pack_bytes, 128 // lanes), most // lanes)
    if rows * pack_bytes < SECTOR_BYTES or lanes * rows * exchange_bytes(nest) > limits.shared_bytes:
        return None
    return in_registers(nest, limits, 1, lanes, rows)._replace(along=False, width=width)


def _strip_in_cluster(nest: Nest, limits: Limits, width: int) -> RowOptions | None:
    """Columns too tall for one group. With narrow elements or split sectors, reading them again is faster."""
    if limits.cluster == 1 or not nest.revisits or nest.itemsize < 4:
        return None
    steps = [(x, step) for x in nest.streams for step in (x.offset, *[x.strides[d] for d in nest.reduced])]
    if any(step * access.dtype.itemsize % SECTOR_BYTES for access, step in steps):
        return None
    group, width = 512, min(width, max(8 // nest.itemsize, 1))
    lanes = power_above(nest.size(nest.reduced)) * width // REGISTER_ELEMENTS
    rows = SECTOR_BYTES // (width * nest.itemsize)
    rows *= 2 if 2 * rows * lanes <= group * limits.cluster else 1
    cluster = rows * lanes // group
    if not 1 < cluster <= limits.cluster or group * exchange_bytes(nest) > limits.shared_bytes // 2:
        return None
    return in_registers(nest, limits, 1, group // rows, rows, cluster)._replace(along=False, width=width)


def _at_once(nest: Nest, limits: Limits, width: int) -> RowOptions | None:
    """Where the device can have every element in flight together, as for a vector times a small matrix.

    A loop would wait for memory at each turn. Strips of one sector spread the columns over most
    multiprocessors.
    """
    length, width = nest.size(nest.reduced), min(width, max(4 // nest.itemsize, 1))
    if nest.revisits or length < 64 or nest.itemsize > 8:
        return None
    rows = SECTOR_BYTES // (width * nest.itemsize)
    most = group_size(limits, LONG_ROW_LANES) if limits.warp else group_size(limits)
    lanes = max(min(max(power_above(length) // 16, 32), most // rows), 1)
    step = max(power_above(length) // lanes // 4, 1)
    items = ceil_div(length, lanes * step) * step
    options = RowOptions(False, lanes, rows, width, items, items - step, limits.warp)
    is_resident = _groups(nest, options) * lanes * rows <= limits.cores * OCCUPANCY
    is_short = items <= REGISTER_ELEMENTS and items * width * nest.cost_of_reducing <= 2 * UNROLL_BUDGET
    return options if is_resident and is_short else None


def _along(nest: Nest, limits: Limits, width: int) -> RowOptions:
    length, group = power_above(nest.size(nest.reduced)), group_size(limits)
    lanes = max(length // max(8 if length <= 256 else _share(nest), width), 1)
    if not nest.revisits:
        lanes = min(lanes, group)
        items = max(length // (lanes * width), 1)
        return RowOptions(True, lanes, group // lanes, width, items, items // 2, limits.warp)

    # With fewer lanes a warp's stores are scattered, and take up to three times as long.
    if length >= 8 and nest.streaming(nest.stores):
        lanes = max(lanes, min(8 if width == 1 and length > 16 else 4, length // width))
    if lanes > limits.warp > 0:  # rows that share a barrier would wait for each other
        group = group_size(limits, min(lanes, 512 if length <= GROUP_ELEMENTS else LONG_ROW_LANES))
    lanes = min(lanes, group)  # with no warps, the compiler may not fit a large group's registers
    return in_registers(nest, limits, width, lanes, group // lanes)


def _across(nest: Nest, limits: Limits, width: int) -> RowOptions:
    length, group = power_above(nest.size(nest.reduced)), group_size(limits)
    packs = ceil_div(nest.extents[nest.kept[-1]], width)
    is_small = nest.size(nest.kept) * length <= CACHED_ELEMENTS
    most = 32 // width if is_small else 64 if width == 1 and nest.itemsize == 4 else 32
    side_by_side = min(power_above(packs), most, group)
    many_idle = -packs % side_by_side * 8 > packs
    if many_idle and packs <= min(EXACT_ROWS, group) and length >= 1 << 16:
        largest = group_size(limits, 512) if limits.warp else group
        return RowOptions(False, power_below(largest // packs), packs, width, items=0, inside=0, warp=0)
    missing = ceil_div(limits.cores * OCCUPANCY * width, nest.size(nest.kept))
    wanted = group if side_by_side < 8 else power_above(missing)
    lanes = min(group // side_by_side, max(length // 8, 1), wanted)
    items = length // lanes
    return RowOptions(False, lanes, group // lanes, width, items, items // 2, limits.warp)


def _groups(nest: Nest, options: RowOptions) -> int:
    return ceil_div(nest.size(nest.kept), options.rows * options.row_width)


def parts(nest: Nest, limits: Limits) -> int:
    """Into how many parts each row should be cut."""
    options = _options(nest, limits, may_unroll=True)
    groups = _groups(nest, options)
    if options.items or groups >= 4 * limits.cores:
        return 1
    resident = OCCUPANCY // (options.lanes * options.rows)
    wanted = ceil_div(2 * limits.cores * resident, groups)  # two whole waves
    return max(min(wanted, nest.size(nest.reduced) // (options.lanes * 16)), 1)


def schedule(nest: Nest, limits: Limits, part_dims: Sequence[int]) -> Schedule:
    options = _options(nest, limits, may_unroll=not part_dims)
    count = nest.size(part_dims)
    step = options.lanes * options.width
    sizes = {"part_length": ceil_div(nest.size(nest.reduced), count * step) * step}
    axes = [nest.kept, nest.reduced, part_dims]
    spec, geometry = separate(nest, axes, sizes, REDUCED if options.along else ROWS, options.width)
    return Schedule(build, options, spec, geometry, (_groups(nest, options) * options.cluster, count, 1))
