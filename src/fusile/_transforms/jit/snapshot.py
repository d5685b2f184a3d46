"""Values as they were when a function first could reach them.

Each value has a guard that fetches it again. Checked at a later call, the guards say whether the function
would do the same. Fetched again after this call, they say what it has changed.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from fusile._frames import Line
from fusile._native import fetch, is_same
from fusile._transforms.jit.guards import NO_GUARD, Comparison, Fetch, Guard, Guards, Origin

#: Checking this many takes about a millisecond.
MOST_GUARDS = 50_000


class Unreplayable(Exception):
    """Why a replay would not be the same as the function, as a clause that follows "because"."""

    def __init__(self, reason: str, line: Line, *, may_pass: bool = False) -> None:
        self.reason = reason
        self.line = line
        self.may_pass = may_pass  #: the next call may fare better, even with nothing changed


class Snapshot:
    """Values are known by the numbers of their guards."""

    def __init__(self, roots: tuple[Any, ...], line: Line) -> None:
        self.line = line  #: the user's line that is running
        self.values: list[Any] = [roots]
        self.guards = [NO_GUARD]
        self.origins = [Origin("the call", line)]
        self.numbers: dict[int, int] = {}  #: of objects, by their ids
        self.arrays: list[int] = []
        self.class_dicts: set[int] = set()  #: Python caches their items, so `put` must leave them alone
        self._fetched: dict[Hashable, int] = {}

    def item(self, parent: int, key: Any, path: str) -> int:
        return self._add((parent, Fetch.ITEM, key), Guard(Fetch.ITEM, parent, key), path)

    def part(self, parent: int, getter: Any, path: str | None = None) -> int:
        how = Fetch.CALL if callable(getter) else Fetch.SLOT
        return self._add((parent, how, getter), Guard(how, parent, getter), path or self.path(parent))

    def constant(self, value: Any, path: str) -> int:
        return self._add(id(value), Guard(Fetch.CONSTANT, 0, value), path)

    def _add(self, key: Hashable, guard: Guard, path: str) -> int:
        number = self._fetched.get(key)
        if number is None:
            if len(self.guards) >= MOST_GUARDS:
                raise Unreplayable(
                    f"it reaches over {MOST_GUARDS:,} Python values, such as {path}", self.line
                )
            self.values.append(fetch(guard.fetch, self.values[guard.parent], guard.operand))
            self.guards.append(guard)
            self.origins.append(Origin(path, self.line))
            number = self._fetched[key] = len(self.guards) - 1
        elif self.origins[number].line is self.origins[0].line:  # it came with an argument
            self.origins[number] = self.origins[number]._replace(line=self.line)
        return number

    def path(self, number: int) -> str:
        return self.origins[number].path

    def expect(self, number: int, check: Comparison, expected: Any) -> None:
        self.guards[number] = Guard(*self.guards[number][:3], check, expected)

    def pin(self, number: int) -> int:
        """Guards that the value stays what it is."""
        self.expect(number, Comparison.EQUAL, self.values[number])
        return number

    def identify(self, number: int) -> int:
        """Guards an object's type, and which other values are the same object. Gives the first of those."""
        value = self.values[number]
        first = self.numbers.setdefault(id(value), number)
        self.expect(
            number, *((Comparison.OBJECT, type(value)) if first == number else (Comparison.SAME, first))
        )
        return first

    def namespace(self, table: dict[str, Any]) -> int:
        """A module's variables."""
        return self.identify(self.constant(table, "a module"))

    def freeze(self) -> Guards:
        return Guards(self.guards, self.origins)

    # After the call

    def changes(self) -> dict[int, Any]:
        """The values that are not what they were."""
        values = self.values
        now = [fetch(guard.fetch, values[guard.parent], guard.operand) for guard in self.guards]
        return {n: now[n] for n in range(1, len(values)) if not is_same(now[n], values[n])}

    def can_put(self, number: int) -> bool:
        guard = self.guards[number]
        return guard.fetch in (Fetch.ITEM, Fetch.SLOT) and guard.parent not in self.class_dicts


def put(guard: Guard, holder: Any, value: Any) -> None:
    """Stores a value where the guard fetches it from, which is an item or a slot."""
    if guard.fetch is Fetch.SLOT:
        guard.operand.__set__(holder, value)
    elif issubclass(type(holder), list):
        list.__setitem__(holder, guard.operand, value)
    else:
        dict.__setitem__(holder, guard.operand, value)
