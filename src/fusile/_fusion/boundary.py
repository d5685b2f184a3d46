"""Where a function that is being recorded for replay ends, in a graph that is lazy on both sides.

A node is inside if it was made during the recording. Work outside must run once and for real, so a pending
node from outside is evaluated as soon as the inside touches it, and is never inlined or looked through.
The graph calls in here only while `active` is not empty, or about a node that is marked `recorded`.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fusile._runtime import Memory, recorder
from fusile._runtime.interrupts import uninterrupted

if TYPE_CHECKING:
    from fusile._fusion.graph import Node


class Supply(NamedTuple):
    """A table of 64-bit words that the host fills before each replay."""

    memory: Memory
    takers: list[Callable[[], Sequence[int]]]


class Boundary:
    def __init__(self, evaluate: Callable[[list[Node]], None]) -> None:
        self._evaluate = evaluate
        self._thread = threading.get_ident()
        self.inside: weakref.WeakSet[Node] = weakref.WeakSet()
        self.written: dict[Node, None] = {}  #: nodes from outside
        self.supplies: dict[Any, Supply] = {}  #: by engine

    @uninterrupted
    def __enter__(self) -> Boundary:
        active[self._thread] = self
        return self

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        del active[self._thread]

    def admit(self, nodes: Iterable[Node]) -> None:
        outside = [node for node in nodes if node.memory is None and node not in self.inside]
        if outside:
            with recorder.recording(None):
                self._evaluate(outside)


#: By thread.
active: dict[int, Boundary] = {}


def current() -> Boundary | None:
    return active.get(threading.get_ident()) if active and recorder.local.recorder else None


def note_birth(node: Node, operands: Iterable[Any]) -> None:
    if boundary := current():
        boundary.inside.add(node)
        node.recorded = True
        touch(*operands)


def touch(*operands: Any) -> None:
    """The nodes behind the operands are about to be read."""
    if boundary := current():
        nodes = [getattr(operand, "base", operand) for operand in operands]
        boundary.admit([node for node in nodes if node is not None])


def touch_all(nodes: list[Node]) -> None:
    touch(*nodes)


def note_write(node: Node) -> None:
    if boundary := current():
        boundary.admit([node])
        if node.memory is not None and not recorder.is_placeholder(node.memory):
            boundary.written[node] = None


def is_mine(node: Node) -> bool:
    """Whether the node is inside the current recording. Those of any other read nothing until it has run."""
    boundary = current()
    return boundary is not None and node in boundary.inside
