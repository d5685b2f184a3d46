"""A launch list of small kernels, made anew for a graph that keeps being launched.

Independent kernels share a launch, and each launch begins while those before it still run. It can then
read whatever no step writes, such as weights. That is right only within a graph, which starts when all
earlier work has ended.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import compress
from typing import cast

from fusile._compiler import chaining, ir
from fusile._integers import ceil_div
from fusile._runtime import Limits
from fusile._runtime.programs import Program
from fusile._runtime.protocol import OCCUPANCY
from fusile._runtime.recorder import KernelCall
from fusile._transforms.jit.graph_plan import dependencies
from fusile._transforms.jit.launch_list import LaunchList, ListedStep
from fusile._transforms.jit.steps import Link, Loop

#: With fewer small kernels, a replay takes the host longer than the device.
FEWEST_LINKS = 16

#: The most kernels in one launch, and how many launches ahead of its place one may go.
MOST_SHARING, REACH = 4, 8

#: Kernels that the program is waiting for should not queue behind more than these.
MOST_COMPILING = 4


def is_worth_chaining(launches: LaunchList) -> bool:
    """A loop looks at the fault records of all the steps before it, so those must keep their order."""
    steps = launches.steps
    if not steps[0].engine.limits.early_starts or any(type(step.work) is Loop for step in steps):
        return False
    return sum(_is_small([step]) for step in steps) >= max(FEWEST_LINKS, len(steps) // 2)


def chained(launches: LaunchList) -> tuple[LaunchList, list[Program]]:
    """The new list, which has the same slots, and its new programs. It waits for those to be compiled."""
    programs: dict[object, Program] = {}

    def joined(stage: list[ListedStep]) -> ListedStep:
        if not _is_small(stage):
            return stage[0]
        engine, calls = stage[0].engine, _calls(stage)
        constants = [tuple(slot not in launches.written for slot in step.operands) for step in stage]
        key = tuple((call.program, call.grid, own) for call, own in zip(calls, constants, strict=True))
        if key not in programs:
            if len(programs) >= MOST_COMPILING:
                [*programs.values()][-MOST_COMPILING].job.block()
            programs[key] = Program(engine, _kernel(calls, constants, engine.limits))
        return stage[0]._replace(
            work=Link(programs[key], _grid(calls), calls[0].group, calls),
            operands=[slot for step in stage for slot in step.operands],
            reads=[slot for step in stage for slot in step.reads],
            writes=[slot for step in stage for slot in step.writes],
        )

    steps = [joined(stage) for stage in _stages(launches.steps)]
    for program in programs.values():
        program.job.result()
    return launches.with_steps(steps), [*programs.values()]


def _stages(steps: list[ListedStep]) -> list[list[ListedStep]]:
    """Each step joins the first stage after those that it depends on, of the few that have room for it."""
    stages: list[list[ListedStep]] = []
    places: list[int] = []
    for step, earlier in zip(steps, dependencies(steps, {}), strict=True):
        first = max(len(stages) - REACH, 0, *[places[number] + 1 for number in earlier])
        place = next((n for n in range(first, len(stages)) if _can_share([*stages[n], step])), len(stages))
        if place == len(stages):
            stages.append([])
        stages[place].append(step)
        places.append(place)
    return stages


def _calls(stage: list[ListedStep]) -> list[KernelCall]:
    return [cast(KernelCall, step.work) for step in stage]


def _grid(calls: list[KernelCall]) -> tuple[int, int, int]:
    return sum(call.grid[0] for call in calls), *calls[0].grid[1:]


def _is_small(stage: list[ListedStep]) -> bool:
    """Whether the device holds all of its work-items at once."""
    if not all(type(step.work) is KernelCall and step.work.program.outline.early for step in stage):
        return False
    items = sum(math.prod(call.grid + call.group) for call in _calls(stage))
    return items <= stage[0].engine.limits.cores * OCCUPANCY


def _can_share(stage: list[ListedStep]) -> bool:
    if len(stage) > MOST_SHARING or not _is_small(stage):
        return False
    calls, limits = _calls(stage), stage[0].engine.limits
    kernels = [call.program.kernel for call in calls]
    shared = [x for kernel in kernels for x in kernel.scratch if x.space == "shared"]
    return (
        len({(call.grid[1:], call.group) for call in calls}) == 1
        and all(kernel.cluster == 1 and not kernel.resident for kernel in kernels)
        and sum(x.length * x.dtype.itemsize + x.alignment for x in shared) <= limits.shared_bytes
        and sum(8 * len(kernel.buffers + kernel.scalars) for kernel in kernels) <= limits.argument_bytes
    )


def _kernel(calls: list[KernelCall], constants: list[tuple[bool, ...]], limits: Limits) -> ir.Kernel:
    kernels = [
        chaining.looking_ahead(call.program.kernel, set(compress(call.program.kernel.buffers, own)))
        for call, own in zip(calls, constants, strict=True)
    ]
    kernel = chaining.side_by_side(kernels, [call.grid[0] for call in calls]) if kernels[1:] else kernels[0]
    # To spare registers for groups that will never come, the compiler would make loads wait for each other.
    resident = ceil_div(math.prod(_grid(calls)), limits.cores)
    is_sparse = resident * math.prod(calls[0].group) <= OCCUPANCY // 2
    return replace(kernel, resident=resident) if is_sparse and not kernel.resident else kernel
