"""A plan: the launches that evaluate one flattened graph, ready to be replayed on other memory.

There are two caches. Plans are keyed by exact shapes, so the warm path does no arithmetic on strides.
Kernels are keyed by their spec, so a new shape costs a new plan but seldom a new kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusile._fusion.emitter import Patch, Template
from fusile._fusion.flat import Flat, parse
from fusile._fusion.operations import Special
from fusile._fusion.partition import partition
from fusile._fusion.schedules import Launch, schedule
from fusile._fusion.tracer import Context
from fusile._runtime import Engine, Program

MOST_PLANS = 4096


class Writing(NamedTuple):
    """The plan's first root changes memory. The tuples name items of the graph, as `Context` describes."""

    whole: bool = False
    aligned: tuple[int, ...] = ()
    apart: tuple[int, ...] = ()


@dataclass(slots=True)
class Step:
    program: Program
    grid: tuple[int, int, int]
    group: tuple[int, int, int]
    slots: list[int]
    pack: Callable[..., bytes]
    scalars: list[int | float]
    patches: list[tuple[int, int]]  #: a scalar, and the value of the launch that is added to it
    overwritten: int = 0
    allocate: list[tuple[int, int]] = field(default_factory=list)  #: slot and bytes
    release: list[int] = field(default_factory=list)


class Plan(NamedTuple):
    steps: list[Step]
    spare: list[None]  #: slots beyond the graph's items
    results: list[int]  #: items that have memory afterwards


_plans: dict[Hashable, Plan] = {}
_kernels: dict[Hashable, tuple[Program, Template]] = {}


def run(engine: Engine, flat: Flat, wanted: tuple[int, ...], writing: Writing | None = None) -> None:
    """Launches what gives the wanted items of the graph their values. The graph lock is held."""
    key = (engine, wanted, writing, *flat.key)
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= MOST_PLANS:
            del _plans[next(iter(_plans))]
        plan = _plans[key] = _make_plan(engine, flat.key, wanted, writing)

    memories, values = flat.memories, flat.values
    memories += plan.spare
    for step in plan.steps:
        for slot, nbytes in step.allocate:
            memories[slot] = engine.allocate(nbytes)
        scalars = step.scalars.copy()
        for position, value in step.patches:
            scalars[position] += values[value]
        used = [memories[slot] for slot in step.slots]
        engine.launch(step.program, step.grid, step.group, used, step.pack(*scalars), step.overwritten)
        for slot in step.release:
            memories[slot] = None
    items = flat.items
    for number in plan.results:
        items[number].settle(memories[number])
    for item in flat.pending:
        item.seen = True


def _make_plan(engine: Engine, key: Sequence[Any], wanted: Sequence[int], writing: Writing | None) -> Plan:
    entries = parse(key)
    root = entries[0]
    effect = root if writing and root.op is not Special.WRITE else None
    _, aligned, apart = writing or Writing()
    context = Context(set(), {}, effect, set(aligned), set(apart))
    nests, results = partition(entries, {entries[number] for number in wanted}, context, engine.limits)

    unallocated = {
        entry.number: math.prod(entry.shape) * entry.dtype.itemsize
        for entry in entries
        if entry.op is not Special.STORED
    }
    slots = len(entries)
    steps = []
    for nest in nests:
        launches, scratch = schedule(nest, engine.limits, slots)
        unallocated |= scratch
        slots += len(scratch)
        steps += [_step(engine, launch) for launch in launches]

    kept = [entry.number for entry in results if not (writing and entry is root)]
    last_use = {slot: step for step in steps for slot in step.slots if slot in unallocated}
    for slot, step in last_use.items():
        if slot not in kept:
            step.release.append(slot)
    for step in steps:
        for position, slot in enumerate(step.slots):
            if slot in unallocated:
                step.allocate.append((slot, unallocated.pop(slot)))
                step.overwritten |= 1 << position
    if writing and writing.whole:
        target = root.args[0].source.number
        if not nests[-1].reads(target):
            steps[-1].overwritten |= 1 << steps[-1].slots.index(target)
    return Plan(steps, [None] * (slots - len(entries)), kept)


def _step(engine: Engine, launch: Launch) -> Step:
    key = (engine, launch.build, launch.options, launch.spec)
    if key not in _kernels:
        template = launch.build(launch.spec, launch.options)
        _kernels[key] = engine.program(template.kernel), template
    program, (kernel, buffers, recipes) = _kernels[key]
    arguments = [recipe(launch.geometry) for recipe in recipes]
    assert kernel.group is not None
    return Step(
        program,
        launch.grid,
        kernel.group,
        slots=[launch.geometry.slots[buffer] for buffer in buffers],
        pack=kernel.packer().pack,
        scalars=[argument.base if isinstance(argument, Patch) else argument for argument in arguments],
        patches=[(i, argument.value) for i, argument in enumerate(arguments) if isinstance(argument, Patch)],
    )
