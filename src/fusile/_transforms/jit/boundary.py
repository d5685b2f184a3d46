"""Where a function that is being recorded for replay ends, in a graph that is lazy on both sides.

A node is inside if it was made during the recording. Work outside must run once and for real, so a pending
node from outside is evaluated as soon as the inside touches it, and is never inlined or looked through.
The body of a loop has such a boundary too: a node from before it is evaluated before the loop.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import filling
from fusile._core.array import Array
from fusile._core.elementwise import apply
from fusile._fusion import boundary, writes
from fusile._fusion.boundary import Generator
from fusile._fusion.evaluation import evaluate, pending
from fusile._fusion.graph import Constant, Node, Operand, View, as_view, lock, stored
from fusile._fusion.operations import Failure
from fusile._native import next_birth
from fusile._primitives.move import move
from fusile._runtime import Engine, Memory, recorder
from fusile._runtime.interrupts import scoped, uninterrupted
from fusile._transforms.jit.snapshot import Unreplayable
from fusile._transforms.jit.steps import Body, Placeholder, RecordedStep, StepRecorder, is_placeholder

_ESCAPED = Failure(RuntimeError("an array has escaped from fs.while_loop. Keep it in the loop's value."))


class Supply(NamedTuple):
    """A table of 64-bit words that the host fills before each replay."""

    memory: Memory
    takers: list[Callable[[], Sequence[int]]]


class GraphBoundary:
    def __init__(
        self, notes: StepRecorder, uploads: Iterable[Node], end_early: Callable[[Unreplayable], None]
    ) -> None:
        self.uploads: Container[Node] = weakref.WeakSet(uploads)
        # A generator that is seeded inside keeps the boundary alive.
        self.notes: StepRecorder = weakref.proxy(notes)
        self.end_early = end_early  #: makes the launches so far, and lets the rest run plain
        self._thread = threading.get_ident()
        self.inside: weakref.WeakSet[Node] = weakref.WeakSet()
        self.written: dict[Node, None] = {}  #: nodes from outside
        self.supplies: dict[Engine, Supply] = {}
        self.counts: dict[Generator, Array] = {}  #: of the draws that loops have made

    @uninterrupted
    def __enter__(self) -> GraphBoundary:
        boundary.active[self._thread] = self
        return self

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        del boundary.active[self._thread], self.end_early

    def admit(self, nodes: Iterable[Node]) -> None:
        waiting = [node for node in nodes if node.memory is None]
        if outside := [node for node in waiting if node not in self.inside]:
            with recorder.recording(None):
                evaluate(outside)
        bodies = self.notes.bodies
        birth = bodies[-1].birth if bodies else 0
        if older := [node for node in waiting if node.birth < birth and not node.batches]:
            body = bodies.pop()
            try:
                evaluate(older)
            finally:
                bodies.append(body)

    @scoped
    def loop_body(self) -> Iterator[Body]:
        """What is made within it has another value at each step, and so cannot be read afterwards."""
        self.notes.bodies.append(body := Body(next_birth(), [], set()))
        try:
            yield body
        finally:
            self.notes.bodies.pop()
            with lock:
                for node in [node for node in self.inside if node.birth > body.birth and not node.batches]:
                    node.unsettle(_ESCAPED, (Constant(0, node.dtype),))

    def note_write(self, node: Node) -> None:
        self.admit([node])
        if node.memory is not None and not is_placeholder(node.memory):
            self.written[node] = None

    def draw_words(self, engine: Engine, generator: Generator) -> Sequence[Operand]:
        take = generator.lend if self.notes.bodies else generator.take
        words: list[Operand] = []
        words += (
            [Constant(word, dt.uint64) for word in take()]
            if generator.born is self
            else self.supply(engine, take, 2)
        )
        if not self.notes.bodies and generator not in self.counts:
            return words
        count = self.counts[generator] if generator in self.counts else filling.full(engine, (), dt.uint64, 0)
        if self.notes.bodies:
            self.counts[generator] = apply(ops.add, count, 1)
        add = ops.add.resolve((dt.uint64, dt.uint64))
        return words[0], pending(engine, add, (words[1], move(count, engine)._value), dt.uint64, ())

    def note_seeding(self, generator: Generator) -> None:
        if self.notes.bodies:
            raise RuntimeError("it seeds a generator")
        self.counts.pop(generator, None)

    def has_drawn_in_loop(self, generator: Generator) -> bool:
        return generator in self.counts or bool(self.notes.bodies)

    def supply(self, engine: Engine, take: Callable[[], Sequence[int]], count: int) -> list[View]:
        table = self.supplies.setdefault(engine, Supply(self.notes.allocate(engine, 0), []))
        for body in self.notes.bodies:
            body.made.discard(table.memory)
        first = table.memory.nbytes // dt.uint64.itemsize
        table.memory.nbytes += count * dt.uint64.itemsize  # type: ignore[misc]
        table.takers.append(take)
        words = stored(table.memory, dt.uint64, (first + count,))
        return [View(words, (), (), first + index) for index in range(count)]


def copies_of_uploads(
    steps: list[RecordedStep], results: Sequence[Memory], among: Container[object] | None = None
) -> list[RecordedStep]:
    """An upload is made once and kept. Each run of the steps needs a copy of those that it writes or returns.

    They are the steps that are being noted.
    """
    start = len(steps)
    memory: Any
    for memory in [*results, *[memory for step in steps for memory in step.writes]]:
        if type(memory) is Placeholder and memory.contents is not None and (among is None or memory in among):
            target, source = (stored(each, dt.uint8, (memory.nbytes,)) for each in (memory, memory.contents))  # type: ignore[arg-type]
            writes.write(as_view(target), source)
            memory.contents = None
    copies = steps[start:]
    del steps[start:]
    return copies
