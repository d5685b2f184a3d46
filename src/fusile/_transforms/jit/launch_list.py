"""Recorded steps, ready to run on other memory.

Memory is named by slots: first those that each run is given, then those that the list holds, then those
that a run allocates. A run takes its temporaries from the pool and gives them back after their last use,
so the list keeps none between runs, and runs on different streams cannot meet.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusile._native import Memory, pick
from fusile._runtime.engine import Engine
from fusile._runtime.protocol import Routine
from fusile._runtime.recorder import KernelCall
from fusile._transforms.jit.actions import run_loop
from fusile._transforms.jit.steps import Body, Loop, Placeholder, RecordedStep, Work, fits_graph


class ListedStep(NamedTuple):
    engine: Engine
    work: Work
    operands: list[int]
    reads: list[int]
    writes: list[int]
    first_uses: list[int]  #: of slots that a run allocates
    last_uses: list[int]  #: of temporaries


class LaunchList:
    def __init__(
        self, noted: Sequence[RecordedStep], given: Sequence[Memory], results: Sequence[Memory]
    ) -> None:
        """`given` only names slots, and is not kept. `results` are placeholders that outlive a run."""
        used = dict.fromkeys(memory for step in noted for memory in (*step.reads, *step.writes))
        others = {memory: _contents(memory) for memory in (*used, *results)}
        for memory in given:
            others.pop(memory, None)
        held = {memory: contents for memory, contents in others.items() if contents is not None}
        ordered = [*given, *held, *[memory for memory in others if memory not in held]]

        slots = {memory: slot for slot, memory in enumerate(ordered)}
        self.sizes = [memory.nbytes for memory in ordered]
        self.given = range(len(given))
        self.held = list(held.values())
        self.made = range(len(given) + len(held), len(ordered))
        self.results = [slots[memory] for memory in results]
        self.written = {slots[memory] for step in noted for memory in step.writes}

        def slots_of(memories: Sequence[Memory]) -> list[int]:
            return [slots[memory] for memory in memories]

        self.steps = [
            ListedStep(engine, work, slots_of(operands), slots_of(reads), slots_of(writes), [], [])
            for engine, work, operands, reads, writes in noted
        ]
        self._rest = [*self.held, *[None] * len(self.made)]
        self._untouched = [(slots[m], m.engine) for m in results if m not in used and slots[m] in self.made]
        self._note_lifetimes()

    def with_steps(self, steps: Sequence[ListedStep]) -> LaunchList:
        """A list that does the same with the same slots, by other steps."""
        other = copy.copy(self)
        other.steps = [step._replace(first_uses=[], last_uses=[]) for step in steps]
        other._note_lifetimes()
        return other

    def _note_lifetimes(self) -> None:
        users: dict[int, list[ListedStep]] = {}
        for step in self.steps:
            for slot in (*step.reads, *step.writes):
                if slot in self.made:
                    users.setdefault(slot, []).append(step)
        lasting = set(self.results)
        for slot, steps in users.items():
            steps[0].first_uses.append(slot)
            if slot not in lasting:
                steps[-1].last_uses.append(slot)

    def table(self, given: list[Memory]) -> list[Any]:
        """The memory of each slot at the start of a run: None where there is none yet."""
        memories: list[Any] = given + self._rest
        for slot, engine in self._untouched:
            memories[slot] = engine.allocate(self.sizes[slot])
        return memories

    def run(self, memories: list[Any]) -> None:
        """Launches one step after another, filling in the table."""
        sizes = self.sizes
        for engine, work, operands, reads, writes, first_uses, last_uses in self.steps:
            if work is None:
                memories[writes[0]] = engine.fetch(memories[reads[0]])
            for slot in first_uses:
                if memories[slot] is None:
                    memories[slot] = engine.allocate(sizes[slot])
            if type(work) is KernelCall:
                program, grid, group, scalars, overwritten = work
                engine.launch(program, grid, group, pick(memories, operands), scalars, overwritten)
            elif type(work) is Routine:
                engine.call(work, pick(memories, operands), pick(memories, reads), pick(memories, writes))
            elif type(work) is Loop:
                run_loop(
                    engine, work, pick(memories, operands), pick(memories, reads), pick(memories, writes)
                )
            for slot in last_uses:
                memories[slot] = None


def as_loop(body: Body, flag: Memory) -> tuple[Loop, list[Memory], list[Memory], list[Memory]]:
    """The work of a step that repeats the body, with its operands, reads and writes.

    Nothing is allocated while a loop runs, so its temporaries are operands too. Those of one size take turns.
    """
    uses = {memory: step for step in body.steps for memory in (*step.reads, *step.writes)}
    operands = [*{flag: None} | {m: None for m in uses if m not in body.made or _contents(m) is not None}]
    places, lasting = {memory: place for place, memory in enumerate(operands)}, len(operands)
    spare: defaultdict[int, list[int]] = defaultdict(list)
    steps = []
    for step in body.steps:
        used = dict.fromkeys((*step.reads, *step.writes))
        for memory in [memory for memory in used if memory not in places]:
            if spare[memory.nbytes]:
                places[memory] = spare[memory.nbytes].pop()
            else:
                places[memory] = len(operands)
                operands.append(memory)
        steps.append((step.work, [places[memory] for memory in step.operands]))
        for memory in used:
            if uses[memory] is step and places[memory] >= lasting:
                spare[memory.nbytes].append(places[memory])
    written = sorted(
        {places[m] for step in body.steps for m in step.writes}.union(range(lasting, len(operands)))
    )
    loop = Loop(steps, all(fits_graph(work) for work, _ in steps))
    return loop, operands, operands[:lasting], pick(operands, written)


def _contents(memory: object) -> Any:
    return memory.contents if isinstance(memory, Placeholder) else memory
