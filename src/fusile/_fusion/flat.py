"""Reads a flattened graph's key back, when there is no plan for it yet.

`flatten`, in `_native/graph/flat.c`, numbers what the roots reach breadth first. A key is the engine, a
string of machine words, and each item's op. An item's words are the id of its dtype, its rank and shape, a
view's strides and offset, and the count and numbers of its operands. The numbers of the items to store come
last. Memory, constants and the high bits of offsets into memory are left out: they are the arguments of a
plan.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from fusile import _dtypes as dt
from fusile._dtypes import DType
from fusile._fusion.layout import Shape, c_strides
from fusile._fusion.operations import Special

_CONSTANT, _VIEW, _TABLE = Special.CONSTANT, Special.VIEW, Special.TABLE
_DTYPES = {id(dtype): dtype for dtype in dt.ALL}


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
    #: Where among the launch's values a constant, or the rest of an offset, is found.
    value: int | None = None
    rank: int = -1  #: above that of every operand

    @property
    def source(self) -> Entry:
        """The node that holds this operand's elements."""
        return self.args[0] if self.op in (_VIEW, _TABLE) else self


def parse(numbers: bytes, ops: Sequence[Any]) -> tuple[list[Entry], set[Entry]]:
    """The items of a key, and those of them to store."""
    words = (word for (word,) in struct.iter_unpack("n", numbers))
    entries: list[Entry] = []
    operands: list[list[int]] = []
    for op in ops:
        dtype, shape = _DTYPES[next(words)], tuple(islice(words, next(words)))
        strides, offset = (
            (tuple(islice(words, len(shape))), next(words)) if op is _VIEW else (c_strides(shape), 0)
        )
        entries.append(Entry(len(entries), op, dtype, shape, strides, offset))
        operands.append(list(islice(words, next(words))))

    values = 0
    for entry, args in zip(entries, operands, strict=True):
        entry.args = [entries[number] for number in args]
        if entry.op is _CONSTANT or (entry.op is _VIEW and entry.source.op is Special.STORED):
            entry.value = values
            values += 2 if entry.op is _CONSTANT and entry.dtype in dt.COMPLEX else 1
    _rank(entries)
    return entries, {entries[number] for number in words}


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
