"""Writing down a thread's launches instead of making them.

While a thread records, its engines hand out placeholders for memory, and its launches and library calls
become steps. Nothing reaches a device, so there is nothing to read back. Other threads are not affected.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, TypeAlias, cast

from fusile._runtime import Engine, Memory
from fusile._runtime.programs import Program
from fusile._runtime.protocol import Extents, Graph, Routine
from fusile._runtime.recorder import KernelCall, host_read_error


class Placeholder:
    """Stands where a `Memory` would. If it has `contents`, it starts out equal to them."""

    mark = pending_write = None

    def __init__(self, engine: Engine, nbytes: int, contents: Memory | None, recorder: StepRecorder) -> None:
        self.engine = engine
        self.nbytes = nbytes
        self.contents = contents
        self.recorder = weakref.ref(recorder)

    @property
    def address(self) -> NoReturn:
        raise host_read_error("handing an array's memory to other code")

    handle = address

    def __repr__(self) -> str:
        return "<an array that exists only within a recording of fs.jit>"


@dataclass(eq=False)
class Loop:
    """Repeats its steps while the first byte of its first operand is not zero."""

    steps: list[tuple[Work, list[int]]]  #: each with the places of its operands among the loop's
    fits_graph: bool
    is_loaded: bool = False  #: it has run, so its kernels and libraries are ready
    failed_captures: int = 0  #: in a row
    #: Those of the loop alone, by their queue and the addresses that they have built in.
    graphs: dict[Hashable, Graph] = field(default_factory=dict)


class Link(NamedTuple):
    """One launch that does the work of several, whose operands it takes in turn. Only a graph can run it."""

    program: Program
    grid: Extents
    group: Extents
    calls: list[KernelCall]


#: None is a copy from another device.
Work: TypeAlias = KernelCall | Link | Routine | Loop | None


def within(works: Iterable[Work]) -> Iterator[Work]:
    """Those, and after each loop or link all that it holds."""
    for work in works:
        yield work
        if type(work) is Loop:
            yield from within(inner for inner, _ in work.steps)
        elif type(work) is Link:
            yield from work.calls


def fits_graph(work: Work) -> bool:
    if type(work) is Loop:
        return work.fits_graph
    return work is not None and not (type(work) is Routine and work.blocks)


class RecordedStep(NamedTuple):
    engine: Engine
    work: Work
    operands: Sequence[Memory]
    reads: Sequence[Memory]
    writes: Sequence[Memory]


class Body(NamedTuple):
    """That of a loop which is being recorded."""

    birth: int  #: nodes with a higher one were made within it
    steps: list[RecordedStep]
    made: set[Memory]


class StepRecorder:
    def __init__(self) -> None:
        self.steps: list[RecordedStep] = []
        self.bodies: list[Body] = []  #: the innermost is last, and gets the steps
        self.refused_read: RuntimeError | None = None
        self.assumes_success = False

    def allocate(self, engine: Engine, nbytes: int, contents: Memory | None = None) -> Memory:
        memory = cast(Memory, Placeholder(engine, nbytes, contents, self))
        if self.bodies:
            self.bodies[-1].made.add(memory)
        return memory

    def fetch(self, engine: Engine, memory: Memory) -> Memory:
        copy = self.allocate(engine, memory.nbytes)
        self.note(engine, None, [memory, copy], [memory], [copy])
        return copy

    def note(
        self,
        engine: Engine,
        work: Work,
        operands: Sequence[Memory],
        reads: Sequence[Memory],
        writes: Sequence[Memory],
    ) -> None:
        for memory in (*reads, *writes):
            if isinstance(memory, Placeholder) and memory.recorder() is not self:
                raise RuntimeError(
                    f"fs.jit: {memory} was used by another one. Return it, or make it outside."
                )
        steps = self.bodies[-1].steps if self.bodies else self.steps
        steps.append(RecordedStep(engine, work, tuple(operands), tuple(reads), tuple(writes)))


def is_placeholder(memory: object) -> bool:
    return type(memory) is Placeholder
