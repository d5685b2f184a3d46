"""Where a function that is being recorded for replay ends, in a graph that is lazy on both sides.

A node is inside if it was made during the recording. Work outside must run once and for real, so a pending
node from outside is evaluated as soon as the inside touches it, and is never inlined or looked through.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._fusion import boundary
from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import Node, View, stored
from fusile._runtime import Engine, Memory, recorder
from fusile._runtime.interrupts import uninterrupted
from fusile._transforms.jit.steps import is_placeholder


class Supply(NamedTuple):
    """A table of 64-bit words that the host fills before each replay."""

    memory: Memory
    takers: list[Callable[[], Sequence[int]]]


class GraphBoundary:
    def __init__(self, notes: recorder.Recorder, uploads: Iterable[Node]) -> None:
        self.uploads: Container[Node] = weakref.WeakSet(uploads)
        self._notes = weakref.proxy(notes)  # a generator that is seeded inside keeps the boundary alive
        self._thread = threading.get_ident()
        self.inside: weakref.WeakSet[Node] = weakref.WeakSet()
        self.written: dict[Node, None] = {}  #: nodes from outside
        self.supplies: dict[Engine, Supply] = {}

    @uninterrupted
    def __enter__(self) -> GraphBoundary:
        boundary.active[self._thread] = self
        return self

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        del boundary.active[self._thread]

    def admit(self, nodes: Iterable[Node]) -> None:
        outside = [node for node in nodes if node.memory is None and node not in self.inside]
        if outside:
            with recorder.recording(None):
                evaluate(outside)

    def note_write(self, node: Node) -> None:
        self.admit([node])
        if node.memory is not None and not is_placeholder(node.memory):
            self.written[node] = None

    def supply(self, engine: Engine, take: Callable[[], Sequence[int]], count: int) -> list[View]:
        table = self.supplies.setdefault(engine, Supply(self._notes.allocate(engine, 0), []))
        first = table.memory.nbytes // dt.uint64.itemsize
        table.memory.nbytes += count * dt.uint64.itemsize  # type: ignore[misc]
        table.takers.append(take)
        words = stored(table.memory, dt.uint64, (first + count,))
        return [View(words, (), (), first + index) for index in range(count)]
