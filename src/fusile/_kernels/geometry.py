"""From `size` and `group` to a grid of groups that a device accepts."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fusile._errors import LaunchError
from fusile._integers import ceil_div, power_above, power_below
from fusile._kernels.binding import NARROW
from fusile._runtime import Engine, Limits
from fusile._runtime.protocol import Extents

#: CUDA's limits, kept on every device so that a launch which works on one works on all.
MOST_GROUPS, MOST_GROUPS_ACROSS, DEEPEST_GROUP = 2**31 - 1, 65535, 64

#: The largest groups that are chosen for a kernel. On the CPU a group is one vectorized loop.
GPU_GROUP, CPU_GROUP = 256, 1024


class Form(NamedTuple):
    """What a kernel is compiled for."""

    rank: int
    group: Extents | None
    narrow: bool


@dataclass(frozen=True, eq=False, slots=True)
class WorkItems:
    """The checked `size` and `group` of a call. They are cached, so that they can hash by identity."""

    size: Extents
    form: Form


class GridChoice(NamedTuple):
    grid: Extents
    group: Extents
    folded: bool  #: the groups are numbered along axis 0 alone, because another axis has too many


def work_items(size: Any, group: Any) -> WorkItems:
    try:
        return _cached_items(size, group)
    except TypeError:  # perhaps only unhashable
        return _checked_items(size, group)


def _checked_items(size: Any, group: Any) -> WorkItems:
    sizes = _extents("size", size, 0)
    groups = None if group is None else _extents("group", group, 1)
    if groups and len(groups) > len(sizes):
        raise LaunchError(f"group {group} has more axes than size {size}. Give them the same number.")
    return _shared_items(
        _padded(sizes), Form(len(sizes), _padded(groups) if groups else None, max(sizes) < NARROW)
    )


_shared_items = lru_cache(maxsize=1024)(WorkItems)
_cached_items = lru_cache(maxsize=1024, typed=True)(_checked_items)


def _extents(name: str, given: Any, least: int) -> list[int]:
    try:
        extents = [operator.index(x) for x in (given if isinstance(given, tuple | list) else [given])]
    except TypeError:
        raise TypeError(f"{name} must be an integer or a tuple of integers, not {given!r}.") from None
    if not 1 <= len(extents) <= 3 or min(extents) < least:
        raise LaunchError(f"{name} must have one to three extents of at least {least}, not {given}.")
    return extents


def _padded(extents: list[int]) -> Extents:
    x, y, z = [*extents, 1, 1][:3]
    return x, y, z


@lru_cache(maxsize=1024)
def geometry_of(items: WorkItems, engine: Engine, cooperative: bool) -> GridChoice:
    size, (rank, group, _), limits = items.size, items.form, engine.limits
    if group is None:
        group = _chosen_group(size, limits)
    elif math.prod(group) > limits.group_size or group[2] > DEEPEST_GROUP:
        raise LaunchError(
            f"group {group[:rank]} is too large: a group here has at most {limits.group_size} work-items, "
            f"and {DEEPEST_GROUP} along axis 2. Use a smaller group."
        )
    counts = [ceil_div(extent, width) for extent, width in zip(size, group, strict=True)]
    rounded = tuple(map(operator.mul, counts, group))
    if cooperative and rounded != size:
        raise LaunchError(
            f"with barriers, subgroups or shared memory, size {size[:rank]} must be a multiple of group "
            f"{group[:rank]}. Launch {rounded[:rank]}, and test the index in the kernel."
        )
    if math.prod(counts) > MOST_GROUPS:
        raise LaunchError(f"size {size[:rank]} needs over {MOST_GROUPS} groups. Give each work-item a loop.")
    folded = max(counts[1:]) > MOST_GROUPS_ACROSS
    return GridChoice(_padded([math.prod(counts)] if folded else counts), group, folded)


def _chosen_group(size: Extents, limits: Limits) -> Extents:
    """Small enough to give each core several, and squarish on a GPU, where neighbours share a cache."""
    least, most = (64, GPU_GROUP) if limits.simt else (16, CPU_GROUP)
    room = min(max(math.prod(size) // (4 * limits.cores), least), most, limits.group_size)
    room = power_below(room)
    wanted = [power_above(extent) for extent in size]
    x = min(wanted[0], room, 32 if limits.simt else room)
    y = min(wanted[1], room // x)
    z = min(wanted[2], room // (x * y), DEEPEST_GROUP)
    return min(wanted[0], room // (y * z)), y, z
