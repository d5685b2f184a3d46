"""Reads a flattened graph's key back, when there is no plan for it yet.

`flatten`, in `_native/graph/flat.c`, numbers what the roots reach breadth first. A key's structure is a
string of machine words: the address of the engine, the purpose, and then for
each item the addresses of its op and dtype, its rank, and the count and numbers of its operands. Then come
the count of roots, and the numbers of the other items that may be wanted again. The key's numbers are each
item's shape, and a view's strides and offset. Memory and constants are left out: they are the arguments of a
plan.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any

from fusile import _dtypes as dt
from fusile._dtypes import DType
from fusile._fusion.layout import Shape, c_strides
from fusile._fusion.operations import Merged, Special
from fusile._sizes import Arithmetic, Key

_CONSTANT, _VIEW, _TABLE = Special.CONSTANT, Special.VIEW, Special.TABLE
_DTYPES = {id(dtype): dtype for dtype in dt.ALL}


class Purpose(enum.IntEnum):
    """Why the roots are run."""

    VALUES = 0
    EFFECT = 1  #: the only root changes memory, and has no value
    ROOM = 2  #: to let their operands go, so they may be stored in any order of axes


@dataclass(eq=False, slots=True)
class Entry:
    """One item of a key. A view's `strides` and `offset` are its own; a node's are those of C order."""

    number: int
    op: Any
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    args: list[Entry] = field(default_factory=list)
    value: int | None = None  #: where among the launch's values a constant is found
    rank: int = -1  #: above that of every operand
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)

    @property
    def source(self) -> Entry:
        """The node that holds this operand's elements."""
        return self.args[0] if self.op is _VIEW or self.op is _TABLE else self

    @property
    def length(self) -> int:
        """How many elements go into each result of a reduction."""
        return math.prod([self.args[0].shape[axis] for axis in self.op.axes])


def parse(key: Key, arithmetic: Arithmetic) -> tuple[list[Entry], set[Entry], set[Entry], Purpose]:
    """The items, the roots, others that may be wanted again, and the purpose."""
    words = iter(memoryview(key.structure).cast("q"))
    (_, purpose), ops = islice(words, 2), key.named[1:]
    entries: list[Entry] = []
    operands: list[list[int]] = []
    values = 0
    for op in ops:
        _, dtype, rank, count = islice(words, 4)
        operands.append(list(islice(words, count)))
        shape = tuple([arithmetic.input() for _ in range(rank)])
        strides, offset = c_strides(shape), 0
        if op is _VIEW:
            strides = tuple([arithmetic.input() for _ in range(rank)])
            offset = arithmetic.input(varies=ops[operands[-1][0]] is Special.STORED)
        entries.append(entry := Entry(len(entries), op, _DTYPES[dtype], shape, strides, offset))
        if op is _CONSTANT:
            entry.value, values = values, values + 1 + (entry.dtype in dt.COMPLEX)
    for entry, args in zip(entries, operands, strict=True):
        entry.args = [entries[number] for number in args]
    return entries, set(entries[: next(words)]), {entries[number] for number in words}, Purpose(purpose)


def take_apart(entries: list[Entry]) -> None:
    """Adds an entry for each inner step of a merged node."""
    for entry in [each for each in entries if type(each.op) is Merged]:
        (*inner, last), values = entry.op, entry.args.copy()
        for op, dtype, places in inner:
            args = [values[place] for place in places]
            columns = zip_longest(*[arg.shape[::-1] for arg in args], fillvalue=1)
            shape = tuple([next((n for n in extents if n != 1), 1) for extents in columns][::-1])
            values.append(Entry(len(entries), op, dtype, shape, c_strides(shape), 0, args))
            entries.append(values[-1])
        entry.op, entry.args = last.op, [values[place] for place in last.args]
    rank_all(entries)


def rank_all(entries: list[Entry]) -> None:
    for entry in entries:
        entry.rank = -1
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
