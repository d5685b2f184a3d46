"""A graph, flattened into a hashable key and the arguments that the key leaves out.

The key holds ops, dtypes and exact shapes: two graphs with one key run the same launches on other
memory, other scalars and other offsets. `Flat` writes it on the warm path; `parse` reads it back when
there is no plan for it yet.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fusile import _dtypes as dt
from fusile._dtypes import DType
from fusile._fusion.graph import Constant, Node, Operand, View
from fusile._fusion.layout import Shape, c_strides
from fusile._fusion.operations import Cast, Reduction, Special

#: The low bits of a view's offset decide alignment and stay in the key. The rest is an argument.
ALIGNMENT_BITS = 15

_CONSTANT, _VIEW, _TABLE = Special.CONSTANT, Special.VIEW, Special.TABLE


class Flat:
    """Everything that the roots reach, numbered breadth first, the roots leading."""

    __slots__ = ("items", "key", "memories", "numbers", "pending", "repeated", "values")

    def __init__(self, roots: Sequence[Node]) -> None:
        items: list[Any] = list(roots)
        numbers: dict[Operand, int] = {root: number for number, root in enumerate(roots)}
        key: list[Any] = []
        values: list[Any] = []
        memories: list[Any] = []
        pending: list[Node] = []
        repeated: list[Node] = []
        args: Sequence[Operand]
        for item in items:  # it grows meanwhile
            kind = type(item)
            memory = None
            if kind is Node:
                op, args, memory = item.op, item.args, item.memory
                key.append((op, item.dtype, item.shape))
                if memory is None:
                    pending.append(item)
                    if item.seen or type(op) is Reduction:
                        repeated.append(item)
            elif kind is Constant:
                key.append((_CONSTANT, item.dtype, ()))
                values += item.parts
                args = ()
            elif kind is View:
                offset, args = item.offset, (item.base,)
                if item.base.memory is not None:
                    values.append(offset & ~ALIGNMENT_BITS)
                    offset &= ALIGNMENT_BITS
                key.append((_VIEW, item.dtype, item.shape, item.strides, offset))
            else:
                key.append((_TABLE, item.base.dtype, ()))
                args = (item.base,)
            memories.append(memory)
            for arg in args:
                number = numbers.get(arg)
                if number is None:
                    number = numbers[arg] = len(items)
                    items.append(arg)
                key.append(number)
        self.items = items
        self.numbers = numbers
        self.key = key
        self.values = values
        self.memories = memories
        self.pending = pending
        self.repeated = repeated  #: pending nodes that should not be computed yet another time

    def worth_storing(self, node: Node) -> bool:
        """Whether anything outside this graph may still want `node`."""
        if is_copy(node):
            return False
        return node.owner() is not None or any(r not in self.numbers for r in node.pending_readers())


def is_copy(node: Node) -> bool:
    """A pending copy costs nothing to read through."""
    if type(node.op) is not Cast:
        return False
    (source,) = node.args
    return isinstance(source, Node | View) and source.dtype is node.dtype


@dataclass(eq=False)
class Entry:
    """One item of a key. A view's `strides` and `offset` are its own; a node's are those of C order."""

    number: int
    op: Any
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    args: list[Entry] = field(default_factory=list)
    value: int | None = None  #: where in `Flat.values` a constant, or the rest of an offset, is found
    rank: int = -1  #: above that of every operand

    @property
    def source(self) -> Entry:
        """The node that holds this operand's elements."""
        return self.args[0] if self.op in (_VIEW, _TABLE) else self


def parse(key: Sequence[Any]) -> list[Entry]:
    entries: list[Entry] = []
    operands: list[list[int]] = []
    for part in key:
        if isinstance(part, int):
            operands[-1].append(part)
            continue
        op, dtype, shape, *window = part
        strides, offset = window or (c_strides(shape), 0)
        entries.append(Entry(len(entries), op, dtype, shape, strides, offset))
        operands.append([])

    values = 0
    for entry, numbers in zip(entries, operands, strict=True):
        entry.args = [entries[number] for number in numbers]
        if entry.op is _CONSTANT or (entry.op is _VIEW and entry.source.op is Special.STORED):
            entry.value = values
            values += 2 if entry.op is _CONSTANT and entry.dtype in dt.COMPLEX else 1
    _rank(entries)
    return entries


def _rank(entries: list[Entry]) -> None:
    count = 0
    stack = entries[::-1]
    while stack:
        entry = stack[-1]
        waiting = [arg for arg in entry.args if arg.rank < 0]
        if waiting:
            stack += waiting[::-1]
        elif stack.pop().rank < 0:
            entry.rank = count
            count += 1
