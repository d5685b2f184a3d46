"""The conditions under which a recording stands for its function, as a flat list that C checks.

A guard fetches one value, from the value of an earlier guard, and checks it. So the list describes a graph
of objects by its shape, and holds none of them: another model of the same build passes, and its arrays are
then among the values. Guard 0 is the roots of the call.
"""

from __future__ import annotations

import enum
import reprlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from fusile._frames import Line
from fusile._native import ABSENT, check, signature_of


class Fetch(enum.IntEnum):
    CONSTANT = 0  #: the operand
    ITEM = 1  #: `parent[operand]` of a dict, a list or a tuple, or ABSENT
    CALL = 2  #: `operand(parent)`
    SLOT = 3  #: what the descriptor `operand` finds in the parent, or ABSENT


class Comparison(enum.IntEnum):
    ANY = 0
    EQUAL = 1  #: see `is_same`
    TYPE = 2
    OBJECT = 3  #: the type, and that no other such guard has the same object
    SAME = 4  #: the very object that the guard with that number has


class Guard(NamedTuple):
    fetch: Fetch
    parent: int
    operand: Any
    check: Comparison = Comparison.ANY
    expected: Any = None


class Origin(NamedTuple):
    """For messages: a value's name as the user would write it, and the line that reached it."""

    path: str
    line: Line


NO_GUARD = Guard(Fetch.CONSTANT, 0, None)


class Guards:
    def __init__(self, guards: Sequence[Guard], origins: Sequence[Origin]) -> None:
        self.list = tuple(guards)
        self._origins = origins

    def without(self, numbers: Collection[int]) -> Guards:
        """Leaves out those guards, and all that depend on them."""
        dropped = set(numbers)
        for number, guard in enumerate(self.list):
            if guard.parent in dropped or (guard.check is Comparison.SAME and guard.expected in dropped):
                dropped.add(number)
        return Guards(
            [NO_GUARD if n in dropped else guard for n, guard in enumerate(self.list)], self._origins
        )

    def difference(self, roots: object) -> tuple[str, Line] | None:
        """In words, the first thing that is not as it was."""
        number = check(self.list, roots)
        if not isinstance(number, int):
            return None
        guard, (path, line) = self.list[number], self._origins[number]
        values = check((*self.list[:number], guard._replace(check=Comparison.ANY)), roots)
        if guard.check is Comparison.EQUAL and isinstance(values, list):
            before, now = (_described(guard, value) for value in (guard.expected, values[-1]))
            if before != now:
                return f"{path} went from {before} to {now}", line
        return f"{path} changed", line


def _described(guard: Guard, value: Any) -> str:
    if guard.operand is signature_of:
        return f"{value[1]} of shape {value[0]}"
    if guard.fetch is Fetch.CALL and isinstance(value, bytes):
        return "its contents"
    return "nothing" if value is ABSENT else reprlib.repr(value)
