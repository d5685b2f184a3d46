"""Schedules: which work-item computes which point of a nest.

Each comes in two halves. The first looks at the nest's sizes and picks a few options; the second builds
the kernel from the spec and those options alone, and runs only when that pair is new.
"""

from __future__ import annotations

from fusile._fusion.nest import Nest
from fusile._fusion.schedules import (
    cpu_map,
    cpu_reduce,
    simt_blocks,
    simt_crossing,
    simt_map,
    simt_reduce,
    simt_tiles,
)
from fusile._fusion.schedules.decision import SMALL, FirstStage, Schedule
from fusile._runtime import Limits

__all__ = ["Schedule", "may_cross", "repeats_components", "schedule", "suits"]

#: From this many, scattered reads cost more than the further launch of a tiled reduction.
TILED = 1 << 18


def _parts(nest: Nest, limits: Limits) -> int:
    if not nest.reduced or nest.size([*nest.kept, *nest.reduced]) <= SMALL:
        return 1
    return (simt_reduce if limits.simt else cpu_reduce).parts(nest, limits)


def suits(nest: Nest, limits: Limits) -> bool:
    """Whether a merged reduction has a good schedule.

    A row that is walked again must belong to one group, so there must be rows enough to go round.
    """
    if nest.crossings:
        return simt_crossing.suits(nest, limits)
    if nest.revisits:
        return _parts(nest, limits) <= 2
    return not (_may_tile(nest, limits) and simt_tiles.stores_across_loads(nest))


def repeats_components(nest: Nest) -> bool:
    """Whether a GPU would compute each of a row's few results on its own, at a size where that matters."""
    if nest.size([*nest.kept, *nest.reduced]) < simt_map.LARGE:
        return False
    return not ((axes := simt_blocks.block_axes(nest.simplified())) and axes.columns)


def _may_tile(nest: Nest, limits: Limits) -> bool:
    return limits.simt and nest.size([*nest.kept, *nest.reduced]) >= TILED


def may_cross(rows: Nest, columns: Nest, limits: Limits) -> bool:
    """A quick look at whether one kernel could do the reductions of both."""
    if not (limits.simt and rows.reduced and columns.reduced) or columns.revisits:
        return False
    height, width = rows.size(rows.kept), rows.size(rows.reduced)
    agree = (columns.size(columns.reduced), columns.size(columns.kept)) == (height, width)
    return agree and simt_crossing.suits(rows.simplified(), limits)


def schedule(nest: Nest, limits: Limits, first_slot: int) -> tuple[list[Schedule], dict[int, int]]:
    """The launches, and the bytes of each slot that they need besides the nest's own."""
    if not nest.reduced:
        return [(simt_map if limits.simt else cpu_map).schedule(nest, limits)], {}
    reduce = (simt_reduce if limits.simt else cpu_reduce).schedule
    if nest.crossings:
        return _staged(simt_crossing.first_stage(nest, limits, first_slot), limits, first_slot)
    if limits.simt and (blocks := simt_blocks.schedule(nest, limits)):
        return [blocks], {}
    if _may_tile(nest, limits) and (
        stage := simt_tiles.first_stage(nest, limits, simt_map.group_size(limits), first_slot)
        or simt_blocks.first_stage(nest, limits, first_slot)
    ):
        return _staged(stage, limits, first_slot)
    parts = 1 if nest.revisits else _parts(nest, limits)
    if parts == 1:
        return [reduce(nest, limits, [])], {}
    first, second, sizes = nest.split(
        parts, first_slot, nest.reduces_innermost or parts > nest.size(nest.kept)
    )
    return [reduce(first, limits, second.reduced), reduce(second, limits, [])], sizes


def _staged(stage: FirstStage, limits: Limits, first_slot: int) -> tuple[list[Schedule], dict[int, int]]:
    launches, sizes = schedule(stage.rest, limits, first_slot + len(stage.sizes))
    return [stage.launch, *launches], stage.sizes | sizes
