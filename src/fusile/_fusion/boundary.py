"""The hooks by which `fs.jit` learns which nodes a function makes, reads and writes while it is recorded.

The graph calls in here only while `active` is not empty, or about a node that is marked `recorded`.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Protocol

from fusile import _dtypes as dt
from fusile._fusion.graph import Constant, Node, Operand, Value, View, base_of
from fusile._runtime import Engine, recorder


class Generator(Protocol):
    """A key, and a count of draws."""

    #: What `current()` was when it was seeded. Within that recording it starts over at every call.
    born: Boundary | None

    def take(self) -> tuple[int, int]:
        """The key and the number of a new draw."""

    def lend(self) -> tuple[int, int]:
        """The key and the first number for a loop, which counts its draws on the device."""

    def owe(self, count: Callable[[], int]) -> None:
        """The loops have been launched. `count` waits for them, and says how many numbers they took."""

    def catch_up(self) -> None:
        """Waits for what it is owed."""


class Boundary(Protocol):
    inside: weakref.WeakSet[Node]  #: the nodes that the function has made
    uploads: Container[Node]  #: those that stand for its NumPy arguments

    def admit(self, nodes: Iterable[Node]) -> None:
        """The function is about to read these."""

    def note_write(self, node: Node) -> None: ...

    def draw_words(self, engine: Engine, generator: Generator) -> Sequence[Operand]: ...

    def note_seeding(self, generator: Generator) -> None: ...

    def has_drawn_in_loop(self, generator: Generator) -> bool: ...

    def supply(self, engine: Engine, take: Callable[[], Sequence[int]], count: int) -> list[View]:
        """The `count` words that `take` gives. Each run, even a replay, calls it once."""


#: By thread.
active: dict[int, Boundary] = {}


def current() -> Boundary | None:
    return active.get(threading.get_ident()) if active and recorder.local.recorder else None


def note_birth(node: Node, operands: Iterable[Any]) -> None:
    if boundary := current():
        boundary.inside.add(node)
        node.recorded = True
        touch(operands)


def touch(operands: Iterable[Any]) -> None:
    """The nodes behind the operands are about to be read."""
    if boundary := current():
        nodes = [getattr(operand, "base", operand) for operand in operands]
        boundary.admit([node for node in nodes if node is not None])


def note_write(node: Node) -> None:
    if boundary := current():
        boundary.note_write(node)


def is_mine(node: Node) -> bool:
    """Whether the node is inside the current recording. Those of any other read nothing until it has run."""
    boundary = current()
    return boundary is not None and node in boundary.inside


def is_upload(value: Value) -> bool:
    boundary = current()
    return boundary is not None and base_of(value) in boundary.uploads


def draw_words(engine: Engine, generator: Generator) -> Sequence[Operand]:
    """The key and the number of a new draw, as 0-d uint64 operands. Each replay takes its own."""
    if boundary := current():
        return boundary.draw_words(engine, generator)
    return [Constant(word, dt.uint64) for word in generator.take()]
