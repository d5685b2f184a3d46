"""A plan: the launches that evaluate one flattened graph, ready to be replayed on other memory.

There are two caches. A plan is found by its graph and a class of sizes, for which `_sizes` repeats the
arithmetic that made it. A kernel is found by its spec, which many plans share. Both are bounded, and
a plan keeps its own kernels.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple

from fusile._fusion.emitter import Formula, Patch, Template
from fusile._fusion.flat import Entry, Purpose, parse, take_apart
from fusile._fusion.keeping import kept
from fusile._fusion.layout import Layout, Shape
from fusile._fusion.nest import Nest, TermKind
from fusile._fusion.operations import OperandWindow, Procedure, Sibling, Special, check_of
from fusile._fusion.partition import Results, partition
from fusile._fusion.recall import program_of
from fusile._fusion.schedules import Schedule, schedule
from fusile._fusion.spec import Spec
from fusile._fusion.tracer import GraphFacts
from fusile._native import Code
from fusile._runtime import Engine, Limits, Memory, Program
from fusile._runtime.protocol import Extents
from fusile._sizes import Case, Cases, Key, Register, pinned, with_registers

#: The instructions and bytes of a launch that takes no longer than handing it to another thread, or to a GPU.
BRIEF_COST, BRIEF_BYTES = {False: 1 << 22, True: 1 << 27}, 16 << 20


class KernelStep(NamedTuple):
    """`_native/graph/replay.c` reads these four classes by position. A size may be a register."""

    code: Code
    extents: tuple[Extents, Extents]  #: the grid and the group
    slots: tuple[int, ...]
    scalars: bytes
    #: Each is a place in `scalars`, the code of a `struct` letter, and a register or one of the launch's
    #: values.
    sizes: list[tuple[int, int, Register]]
    constants: list[tuple[int, int, int]]
    overwritten: int
    allocate: tuple[tuple[int, int], ...]  #: slot and bytes
    is_brief: bool


class ProcedureStep(NamedTuple):
    call: Callable[[list[Memory], tuple[Layout, ...]], list[Memory]]
    operands: tuple[int, ...]  #: slots
    layouts: tuple[Layout, ...]
    outputs: tuple[int, ...]  #: slots


class Step(NamedTuple):
    """If it has both a kernel and a procedure, the procedure runs only where the warm launch declines."""

    kernel: KernelStep | None
    procedure: ProcedureStep | None
    #: Items that keep their memory, and let go of their operands, once it is launched. One that is not in C
    #: order comes with the shape of that memory, and its own strides there.
    results: list[tuple[int, tuple[Shape, Shape] | None]]
    release: list[int]  #: slots that no later step uses


class Plan(NamedTuple):
    steps: list[Step]
    slots: int  #: one for each item of the graph, then those between the stages of reductions
    passing: list[int]  #: items that are no results. They are let go of first, so that steps can free memory


plans = Cases()


def make_plan(key: Key) -> Case:
    """Called with the graph lock held, for a key that fits no plan."""
    arithmetic = plans.begin(key)
    return plans.add(key, arithmetic, _plan(key.named[0], *parse(key, arithmetic)))


def _plan(
    engine: Engine, entries: list[Entry], roots: set[Entry], spare: set[Entry], purpose: Purpose
) -> Plan:
    root, items, is_effect = entries[0], len(entries), purpose is Purpose.EFFECT
    take_apart(entries)
    wanted = kept(entries, roots, spare, purpose)
    effect = root if is_effect and root.op is not Special.WRITE else None
    facts = GraphFacts(set(), {}, effect)
    units, results = partition(entries, wanted.keys(), facts, engine)
    if is_effect:
        results.discard(root)

    unallocated = {
        entry.number: _nbytes(entry)
        for entry in entries
        if not (entry.op is Special.STORED or isinstance(entry.op, Procedure | Sibling))
    }
    slots = len(entries)
    steps = []
    for work, members in units:
        if isinstance(work, Results) and not work.launch:
            steps.append(_procedure_step(engine, members, slots))
            slots = max(slots, *[slot + 1 for slot in _slots_of(steps[-1])])
        else:
            if isinstance(work, Results):
                assert work.launch
                launches, work = [work.launch], work.launch.geometry.nest
                unallocated[members[0].number] = _nbytes(members[0])
            else:
                launches, scratch = schedule(work, engine.limits, slots)
                unallocated |= scratch
                slots += len(scratch)
            target = _replaced_by(root) if root in members else None
            for launch in launches:
                replaces = target is not None and launch is launches[-1] and not work.reads(target)
                kernel = _kernel_step(engine, launch, unallocated, target if replaces else None)
                steps.append(Step(kernel, None, [], []))
        for each in members:
            if each in results:
                layout = (each.shape, strides) if (strides := wanted.get(each)) else None
                steps[-1].results.append((each.number, with_registers(layout)))

    last_uses = {slot: step for step in steps for slot in (*_slots_of(step), *dict(step.results))}
    for slot, step in last_uses.items():
        step.release.append(slot)
    passing = [e.number for e in entries if e not in results and e.number < items]
    return Plan(steps, slots, passing if len(steps) > 1 else [])


def _nbytes(entry: Entry) -> int:
    return math.prod(entry.shape) * entry.dtype.itemsize


def _replaced_by(root: Entry) -> int | None:
    """The slot that a write covers whole."""
    target = root.args[0].source if root.op is Special.WRITE else None
    return target.number if target and math.prod(root.shape) == math.prod(target.shape) else None


def _slots_of(step: Step) -> tuple[int, ...]:
    return step.kernel.slots if step.kernel else step.procedure.operands if step.procedure else ()


def _procedure_step(engine: Engine, results: Sequence[Entry], free_slot: int) -> Step:
    first, procedure = results[0], results[0].op
    operands = tuple([arg.source.number for arg in first.args])
    layouts = tuple([(arg.shape, arg.strides, arg.offset) for arg in first.args])
    kernel = None
    if native := procedure.natively and procedure.natively(engine, *layouts, *procedure.params):
        wanted = {entry.op.number: entry.number for entry in results[1:]}
        made = {first.number: _nbytes(first)}
        for place, nbytes in enumerate(native.further_bytes):
            made[wanted.get(place + 1, free_slot + place)] = nbytes
        kernel = KernelStep(
            native.code,
            with_registers((native.grid, (1, 1, 1))),
            (*made, *operands),
            *_packed("q" * len(native.numbers), native.numbers),
            overwritten=(1 << len(made)) - 1,
            allocate=with_registers(tuple(made.items())),
            is_brief=native.is_brief,
        )
    call = partial(_call, engine, procedure, [0 if entry is first else entry.op.number for entry in results])
    outputs = tuple([entry.number for entry in results])
    return Step(kernel, ProcedureStep(call, operands, with_registers(layouts), outputs), [], [])


def _call(
    engine: Engine, procedure: Procedure, places: list[int], memories: list[Memory], layouts: Sequence[Layout]
) -> list[Memory]:
    made = procedure.launch(engine, *map(OperandWindow, memories, layouts), *procedure.params)
    return [made[place] for place in places]


def _kernel_step(
    engine: Engine, launch: Schedule, unallocated: dict[int, int], replaced: int | None
) -> KernelStep:
    """It allocates the slots that it is the first to use. It overwrites those whole, and `replaced` too."""
    spec, options = launch.spec, pinned(launch.options)
    spec = spec._replace(patterns=pinned(spec.patterns), folds=pinned(spec.folds))
    program, buffers, formulas = _kernel(engine, launch.build, options, spec)
    outline = program.outline
    assert outline.group is not None
    nest, slots = launch.geometry.nest, tuple([launch.geometry.slots[buffer] for buffer in buffers])
    return KernelStep(
        program,
        with_registers((launch.grid, outline.group)),
        slots,
        *_packed(outline.letters, [formula(launch.geometry) for formula in formulas]),
        overwritten=sum(1 << i for i, slot in enumerate(slots) if slot in unallocated or slot == replaced),
        allocate=with_registers(
            tuple([(slot, unallocated.pop(slot)) for slot in slots if slot in unallocated])
        ),
        is_brief=_is_brief(nest, engine.limits),
    )


@lru_cache(maxsize=1024)
def _kernel(
    engine: Engine, build: Callable[[Spec, Any], Template], options: Hashable, spec: Spec
) -> tuple[Program, list[int], list[Formula]]:
    program, buffers, formulas = program_of(engine, build, spec, options)
    if len(spec.outputs) > 1:
        _separate_faults(program, spec, buffers)
    return program, buffers, formulas


def _is_brief(nest: Nest, limits: Limits) -> bool:
    if nest.size([*nest.kept, *nest.reduced]) * nest.cost > BRIEF_COST[limits.simt]:
        return False
    return not limits.simt or sum(nest.footprint(x) * x.dtype.itemsize for x in nest.traffic) <= BRIEF_BYTES


def _packed(letters: str, arguments: Sequence[Any]) -> tuple[bytes, list[Any], list[Any]]:
    """The `scalars`, `sizes` and `constants` of a step."""
    known, sizes, constants, end = [], [], [], 0
    for letter, argument in zip(letters, with_registers(tuple(arguments)), strict=True):
        width = struct.calcsize(letter)
        end += -end % width + width
        if type(argument) is Patch:
            constants.append((end - width, ord(letter), argument.value))
        elif type(argument) is Register:
            sizes.append((end - width, ord(letter), argument))
        known.append(0 if type(argument) in (Patch, Register) else argument)
    return struct.pack(letters, *known), sizes, constants


def _separate_faults(program: Program, spec: Spec, buffers: list[int]) -> None:
    """Sharing a kernel with a faulty result must not spoil a sound one."""
    own_fault = 1 << len(buffers) if program.faults else 0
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
