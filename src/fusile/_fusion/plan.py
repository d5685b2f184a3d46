"""A plan: the launches that evaluate one flattened graph, ready to be replayed on other memory.

There are two caches. Plans are keyed by exact shapes, so the warm path does no arithmetic on strides.
Kernels are keyed by their spec, so a new shape costs a new plan but seldom a new kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from fusile._fusion._warm import Flat, configure
from fusile._fusion.emitter import Patch, Template
from fusile._fusion.flat import parse
from fusile._fusion.nest import Kind
from fusile._fusion.operations import Special, check_of
from fusile._fusion.partition import partition
from fusile._fusion.schedules import Launch, schedule
from fusile._fusion.spec import Spec
from fusile._fusion.tracer import Context
from fusile._runtime import Engine, Program

MOST_PLANS = 4096


class Writing(NamedTuple):
    """The plan's first root changes memory. The tuples name items of the graph, as `Context` describes."""

    whole: bool = False
    aligned: tuple[int, ...] = ()
    apart: tuple[int, ...] = ()


class Step(NamedTuple):
    """One launch. `native/replay.c` reads the fields by position."""

    program: Program
    grid: tuple[int, int, int]
    group: tuple[int, int, int]
    slots: list[int]
    pack: Callable[..., bytes]
    scalars: list[int | float]
    patches: list[tuple[int, int]]  #: a scalar, and the value of the launch that is added to it
    overwritten: int
    allocate: list[tuple[int, int]]  #: slot and bytes
    release: list[int]


class Plan(NamedTuple):
    steps: list[Step]
    slots: int  #: one for each item of the graph, then those between the stages of reductions
    results: list[int]  #: items that have memory afterwards


_plans: dict[Hashable, Plan] = {}
_kernels: dict[Hashable, tuple[Program, Template]] = {}

configure(plans=_plans)


def run(flat: Flat, writing: Writing | None = None) -> None:
    """Launches what gives the graph's roots their values. The graph lock is held."""
    key = flat.key if writing is None else (flat.key, writing)
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= MOST_PLANS:
            del _plans[next(iter(_plans))]
        plan = _plans[key] = _make_plan(flat.key, writing)
    flat.replay(plan)


def _make_plan(key: Sequence[Any], writing: Writing | None) -> Plan:
    engine, numbers, *ops = key
    entries, wanted = parse(numbers, ops)
    root = entries[0]
    effect = root if writing and root.op is not Special.WRITE else None
    _, aligned, apart = writing or Writing()
    context = Context(set(), {}, effect, set(aligned), set(apart))
    nests, results = partition(entries, wanted, context, engine.limits)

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
    replaced = root.args[0].source.number if writing and writing.whole else None
    for number, step in enumerate(steps):
        step.allocate.extend((slot, unallocated.pop(slot)) for slot in step.slots if slot in unallocated)
        fresh = {slot for slot, _ in step.allocate}
        if replaced is not None and step is steps[-1] and not nests[-1].reads(replaced):
            fresh.add(replaced)
        steps[number] = step._replace(
            overwritten=sum(1 << i for i, slot in enumerate(step.slots) if slot in fresh)
        )
    return Plan(steps, slots, kept)


def _step(engine: Engine, launch: Launch) -> Step:
    key = (engine, launch.build, launch.options, launch.spec)
    if key not in _kernels:
        template = launch.build(launch.spec, launch.options)
        program = engine.program(template.kernel)
        if len(launch.spec.outputs) > 1:
            _separate_faults(program, launch.spec, template.buffers)
        _kernels[key] = program, template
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
        overwritten=0,
        allocate=[],
        release=[],
    )


def _separate_faults(program: Program, spec: Spec, buffers: list[int]) -> None:
    """Sharing a kernel with a faulty result must not spoil a sound one."""
    own_fault = 1 << len(buffers) if program.kernel.faults else 0
    bits: dict[int | None, int] = {buffer: 1 << index for index, buffer in enumerate(buffers)}
    sources: list[int] = []
    for kind, _, detail, args in spec.terms:
        found = reduce(or_, [sources[arg] for arg in args], 0)
        if kind in (Kind.LOAD, Kind.TABLE):
            found |= bits.get(spec.patterns[detail].buffer, 0)
        elif kind is Kind.MAP and check_of(detail):
            found |= own_fault
        sources.append(found)
    everything = reduce(or_, [sources[output.term] for output in spec.outputs])
    if own_fault & ~everything:  # an op faults without saying so, and any result may be its
        return
    for term, access in spec.outputs:
        if access is not None and sources[term] != everything:
            buffer = spec.patterns[access].buffer
            assert buffer is not None
            program.limit_sources(buffers.index(buffer), sources[term] | bits[buffer])
