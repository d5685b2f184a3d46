"""When pending nodes run: on demand, or when their graph has grown too large.

`pending(engine, op, args, dtype, shape)` adds a node, whose operands broadcast to its shape unless the op is
a reduction. It keeps graphs bounded in items and in the memory that they keep alive: see
`_native/graph/cuts.c` and `_native/graph/orphans.c`.

`evaluate(nodes)` launches the pending ones on the current stream. Afterwards each has its memory.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from fusile import _dtypes as dt
from fusile._dtypes import DType
from fusile._errors import CompileError, DeviceError, OutOfMemoryError
from fusile._fusion.graph import Node, Operand, Value, View, lock
from fusile._fusion.layout import Layout, Shape
from fusile._fusion.operations import cast
from fusile._native import evaluate, flatten, is_copy, oldest_part, pending, run_for_room, through_copies
from fusile._runtime import Engine, sharing
from fusile._runtime.interrupts import scoped
from fusile._runtime.streams import on_behalf_of_others, task_number

__all__ = [
    "check_dtype",
    "deferring_exposed",
    "evaluate",
    "evaluate_unasked",
    "locate",
    "origin",
    "pending",
    "pending_check",
    "pending_copy",
    "through_copies",
]

#: More go in batches, which bounds the time to make a plan and lets like batches share one.
#: It is large enough for all the parameters of a model, with an optimizer's state.
MOST_ROOTS = 2048


class _Local(threading.local):
    defers_exposed = False


_local = _Local()
_author = attrgetter("author")


def check_dtype(engine: Engine, dtype: DType) -> None:
    if dt.real_part(dtype) is dt.float64 and not engine.limits.float64:
        narrow = "complex64" if dtype is dt.complex128 else "float32"
        raise TypeError(
            f"{engine.device} has no {dtype} arithmetic. Pass dtype=fs.{narrow}, or use another device."
        )


def run_oldest(node: Node) -> None:
    """Called for a new node whose graph has too many items."""
    with lock:
        evaluate(oldest_part(node))


def cut(node: Node, too_large: int, exposed: int) -> None:
    """Called for a new node whose graph keeps too much alive, or reads memory that foreign code can write."""
    if _local.defers_exposed and not too_large:
        return
    with lock:
        if flat := flatten([node]):
            # What the user holds at such a point is most likely the state of a loop.
            nodes = [item for item in flat.items if type(item) is Node]
            state = [n for n in nodes if n.held and n.shape == node.shape and not is_copy(n)]
            (evaluate if exposed else run_for_room)([node, *state])
        elif exposed and node.memory and (write := node.memory.pending_write):
            # Another thread has launched it, ahead of a write of its own.
            sharing.wait_for_turn(write[0], deferred=True)


def pending_check(engine: Engine, op: Any, args: tuple[Operand, ...], dtype: DType, shape: Shape) -> Node:
    """`pending`, for an op that may fault. The node remembers whose fault that would be."""
    with lock:
        node = pending(engine, op, args, dtype, shape)
        if node.memory is None:
            node.author = task_number()
    return node


def pending_copy(value: Value, shape: Shape | None = None) -> Node:
    """A new node with its elements in C order, broadcast to `shape`."""
    return pending(
        value.engine, cast(value.dtype), (value,), value.dtype, value.shape if shape is None else shape
    )


def evaluate_unasked(nodes: list[Node]) -> None:
    """`evaluate`, for nodes that may be other tasks'. Their faults are raised only where they are read."""
    if any(map(_author, nodes)):
        mine = (0, task_number())
        if theirs := [node for node in nodes if node.author not in mine]:
            evaluate([node for node in nodes if node.author in mine])
            with on_behalf_of_others():
                evaluate(theirs)
    evaluate(nodes)


def run_early(nodes: list[Node]) -> None:
    """Called with nodes that keep much memory alive. One at a time, a loop's results all use one plan."""
    for node in nodes:
        with suppress(OutOfMemoryError, CompileError, DeviceError):  # whoever reads it will meet these
            evaluate_unasked([node])


@scoped
def deferring_exposed() -> Iterator[None]:
    """Within it, memory that foreign code can write is read as lazily as any other."""
    before, _local.defers_exposed = _local.defers_exposed, True
    try:
        yield
    finally:
        _local.defers_exposed = before


def locate(values: Sequence[Value]) -> list[View]:
    """Where each value can be read from memory, looking through pending copies.

    A result may therefore show another array's memory: it is for reading, and for now.
    """
    with lock:
        views = [through_copies(value) for value in values]
        evaluate([view.base for view in views])
    return views


def origin(value: Value) -> tuple[Node, Layout]:
    """The parts of what `through_copies` gives."""
    view = through_copies(value)
    return view.base, (view.shape, view.strides, view.offset)
