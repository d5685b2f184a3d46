"""The graph of pending expressions. Its types are in C, in `_native/graph/graph.c`.

`Node(engine, op, args, dtype, shape)` is a storage: a C-ordered value that is either pending or in memory,
and that goes from the one to the other in place. It holds its operands, and knows its readers without
holding them, so that a write can first run whoever still expects the old contents. An operand is a node or:

- `View(base, shape, strides, offset)`, a strided window on the C-order positions of a node;
- `Table(base)`, a stored node that an operation receives whole, as a pointer, to index as it likes;
- `Constant(value, dtype)`, a number. It travels as an argument, so another value reuses the kernel.
"""

from __future__ import annotations

from typing import TypeAlias

from fusile._dtypes import DType
from fusile._fusion.layout import Shape
from fusile._fusion.operations import Special
from fusile._native import Constant, Node, Table, View, as_view
from fusile._runtime import Memory, submitting

__all__ = ["Constant", "Node", "Operand", "Table", "Value", "View", "as_view", "base_of", "lock", "stored"]

Value: TypeAlias = Node | View
Operand: TypeAlias = Node | View | Table | Constant

#: Held while nodes change state. Whoever holds it launches, but does not wait.
lock = submitting


def stored(memory: Memory, dtype: DType, shape: Shape) -> Node:
    node = Node(memory.engine, Special.STORED, (), dtype, shape)
    node.settle(memory)
    return node


def base_of(value: Value | Table) -> Node:
    return value if type(value) is Node else value.base
