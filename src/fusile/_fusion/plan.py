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

from fusile._fusion.emitter import Patch, Template
from fusile._fusion.flat import Entry, parse
from fusile._fusion.nest import TermKind
from fusile._fusion.operations import OperandWindow, Procedure, Sibling, Special, check_of
from fusile._fusion.partition import Results, partition
from fusile._fusion.schedules import Schedule, schedule
from fusile._fusion.spec import Spec
from fusile._fusion.tracer import GraphFacts
from fusile._native import Flat
from fusile._runtime import Engine, Program

MOST_PLANS = 4096


class Writing(NamedTuple):
    """The plan's first root changes memory. The tuples name items of the graph, as `GraphFacts` describes."""

    whole: bool = False
    aligned: tuple[int, ...] = ()
    apart: tuple[int, ...] = ()


class KernelStep(NamedTuple):
    """`_native/graph/replay.c` reads the fields by position, as it does those of `Step` and `Plan`."""

    program: Program
    grid: tuple[int, int, int]
    group: tuple[int, int, int]
    slots: list[int]
    pack: Callable[..., bytes]
    scalars: list[int | float]
    patches: list[tuple[int, int]]  #: a scalar, and the value of the launch that is added to it
    overwritten: int
    allocate: list[tuple[int, int]]  #: slot and bytes


class ProcedureStep:
    def __init__(self, engine: Engine, results: Sequence[Entry]) -> None:
        first = results[0]
        self._engine, self._procedure = engine, first.op
        self._operands = [
            (arg.source.number, (arg.shape, arg.strides, arg.offset), arg.value) for arg in first.args
        ]
        self._results = [(entry.number, 0 if entry is first else entry.op.number) for entry in results]
        self.slots = [arg.source.number for arg in first.args] + [entry.number for entry in results]

    def __call__(self, memories: list[Any], values: list[Any]) -> None:
        places = []
        for slot, layout, value in self._operands:
            if value is not None and values[value]:
                layout = layout[0], layout[1], layout[2] + values[value]
            places.append(OperandWindow(memories[slot], layout))
        launch, params = self._procedure
        found = launch(self._engine, *places, *params)
        for slot, number in self._results:
            memories[slot] = found[number]


class Step(NamedTuple):
    work: KernelStep | ProcedureStep
    results: list[int]  #: items that keep their memory, and let go of their operands, once it is launched
    release: list[int]  #: slots that no later step uses


class Plan(NamedTuple):
    steps: list[Step]
    slots: int  #: one for each item of the graph, then those between the stages of reductions
    passing: list[int]  #: items that are no results. They are let go of first, so that steps can free memory


plans: dict[Hashable, Plan] = {}
_kernels: dict[Hashable, tuple[Program, Template]] = {}


def run(flat: Flat, writing: Writing | None = None) -> None:
    """Launches what gives the graph's roots their values. The graph lock is held."""
    key = flat.key if writing is None else (flat.key, writing)
    plan = plans.get(key)
    if plan is None:
        if len(plans) >= MOST_PLANS:
            del plans[next(iter(plans))]
        plan = plans[key] = _make_plan(flat.key, writing)
    flat.replay(plan)


def _make_plan(key: Sequence[Any], writing: Writing | None) -> Plan:
    engine, numbers, *ops = key
    entries, wanted = parse(numbers, ops)
    root = entries[0]
    effect = root if writing and root.op is not Special.WRITE else None
    _, aligned, apart = writing or Writing()
    facts = GraphFacts(set(), {}, effect, set(aligned), set(apart))
    units, results = partition(entries, wanted, facts, engine.limits)
    if writing:
        results.discard(root)

    unallocated = {
        entry.number: math.prod(entry.shape) * entry.dtype.itemsize
        for entry in entries
        if not (entry.op is Special.STORED or isinstance(entry.op, Procedure | Sibling))
    }
    slots = len(entries)
    steps = []
    for work, members in units:
        if isinstance(work, Results):
            steps.append(Step(ProcedureStep(engine, members), [], []))
        else:
            launches, scratch = schedule(work, engine.limits, slots)
            unallocated |= scratch
            slots += len(scratch)
            target = root.args[0].source.number if writing and writing.whole and root in members else None
            for launch in launches:
                replaces = target is not None and launch is launches[-1] and not work.reads(target)
                steps.append(
                    Step(_kernel_step(engine, launch, unallocated, target if replaces else None), [], [])
                )
        steps[-1].results.extend(member.number for member in members if member in results)

    last_uses = {slot: step for step in steps for slot in (*step.work.slots, *step.results)}
    for slot, step in last_uses.items():
        step.release.append(slot)
    return Plan(steps, slots, [e.number for e in entries if e not in results and len(steps) > 1])


def _kernel_step(
    engine: Engine, launch: Schedule, unallocated: dict[int, int], replaced: int | None
) -> KernelStep:
    """It allocates the slots that it is the first to use. It overwrites those whole, and `replaced` too."""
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
    slots = [launch.geometry.slots[buffer] for buffer in buffers]
    overwritten = sum(1 << i for i, slot in enumerate(slots) if slot in unallocated or slot == replaced)
    return KernelStep(
        program,
        launch.grid,
        kernel.group,
        slots,
        pack=kernel.packer().pack,
        scalars=[argument.base if isinstance(argument, Patch) else argument for argument in arguments],
        patches=[(i, argument.value) for i, argument in enumerate(arguments) if isinstance(argument, Patch)],
        overwritten=overwritten,
        allocate=[(slot, unallocated.pop(slot)) for slot in slots if slot in unallocated],
    )


def _separate_faults(program: Program, spec: Spec, buffers: list[int]) -> None:
    """Sharing a kernel with a faulty result must not spoil a sound one."""
    own_fault = 1 << len(buffers) if program.kernel.faults else 0
    bits: dict[int | None, int] = {buffer: 1 << index for index, buffer in enumerate(buffers)}
    sources: list[int] = []
    for kind, _, detail, args in spec.terms:
        found = reduce(or_, [sources[arg] for arg in args], 0)
        if kind in (TermKind.LOAD, TermKind.TABLE):
            found |= bits.get(spec.patterns[detail].buffer, 0)
        elif kind is TermKind.MAP and check_of(detail):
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
