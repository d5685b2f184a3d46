"""The graph of pending expressions.

A `Node` is a storage: a C-ordered value that is either pending or in memory, and that goes from the
one to the other in place. It holds its operands strongly and knows its readers weakly, so that a write
can first run whoever still expects the old contents.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from fusile import _dtypes as dt
from fusile._dtypes import DType, Number
from fusile._fusion import boundary
from fusile._fusion.layout import Shape, c_strides
from fusile._fusion.operations import Special
from fusile._runtime import Engine, Memory

#: A node's weight counts the nodes below it, plus one for this many bytes that they keep alive.
WEIGHT_BYTES = 1 << 19

#: Held while nodes change state. Whoever holds it launches, but does not wait.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def nobody() -> None:
    return None


class Node:
    __slots__ = (
        "__weakref__",
        "args",
        "dtype",
        "engine",
        "exposed",
        "memory",
        "op",
        "owner",
        "readers",
        "seen",
        "shape",
        "sweep_at",
        "weight",
    )

    def __init__(
        self, engine: Engine, op: Any, args: tuple[Operand, ...], dtype: DType, shape: Shape
    ) -> None:
        self.engine = engine
        self.dtype = dtype
        self.shape = shape
        self.memory: Memory | None = None
        self.readers: list[weakref.ref[Node]] = []
        self.sweep_at = 16
        self.owner: Callable[[], object] = nobody  #: gives the user's array, while there is one
        self.seen = False  #: a kernel has computed it without storing it
        self.exposed = False  #: foreign code can write its memory
        if boundary.active:
            boundary.note_birth(self, args)
        self.define(op, args)

    def define(self, op: Any, args: tuple[Operand, ...]) -> None:
        self.op = op
        self.args = args
        weight = 1
        me = weakref.ref(self)
        for arg in args:
            source = arg if type(arg) is Node else arg.base  # type: ignore[union-attr]
            if source is None:
                weight += 1
                continue
            weight += source.weight
            source.readers.append(me)
            if len(source.readers) > source.sweep_at:
                source.sweep()
        self.weight: int = weight

    def settle(self, memory: Memory) -> None:
        """The value is in `memory` from now on."""
        self.memory = memory
        self.op = Special.STORED
        self.args = ()
        self.weight = 1 + memory.nbytes // WEIGHT_BYTES

    def pending_readers(self) -> Iterator[Node]:
        for reference in self.readers:
            reader = reference()
            if reader is not None and reader.memory is None:
                yield reader

    def sweep(self) -> None:
        """Forgets readers that are gone or have run."""
        with lock:
            # Other threads append with no lock, so only the part that was looked at is replaced.
            known = self.readers[:]
            self.readers[: len(known)] = [r for r in known if (n := r()) is not None and n.memory is None]
            self.sweep_at = 16 + 2 * len(self.readers)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class View:
    """A strided window on the C-order positions of a node."""

    __slots__ = ("base", "dtype", "engine", "offset", "shape", "strides")

    def __init__(self, base: Node, shape: Shape, strides: Shape, offset: int) -> None:
        self.base = base
        self.shape = shape
        self.strides = strides
        self.offset = offset
        self.dtype = base.dtype
        self.engine = base.engine


class Table:
    """A stored node that an operation receives whole, as a pointer, to index as it likes."""

    __slots__ = ("base",)

    def __init__(self, base: Node) -> None:
        assert base.memory is not None
        self.base = base


class Constant:
    """A number. It travels as an argument, so another value reuses the kernel."""

    __slots__ = ("dtype", "parts")
    base = None

    def __init__(self, value: Number, dtype: DType) -> None:
        self.dtype = dtype
        # Packing the argument rounds it to float32 anyway.
        if not (
            type(value) is float and (dtype is dt.float64 or (dtype is dt.float32 and abs(value) < 1e38))
        ):
            value = dt.convert(value, dtype)
        self.parts = (value.real, value.imag) if type(value) is complex else (value,)


Value: TypeAlias = Node | View
Operand: TypeAlias = Node | View | Table | Constant


def stored(memory: Memory, dtype: DType, shape: Shape) -> Node:
    node = Node(memory.engine, Special.STORED, (), dtype, shape)
    node.settle(memory)
    return node


def as_view(value: Value) -> View:
    return value if isinstance(value, View) else View(value, value.shape, c_strides(value.shape), 0)


def base_of(value: Value) -> Node:
    return value if isinstance(value, Node) else value.base
