"""What has been worked out, by structure and class of sizes. `_native/graph/cases.c` searches it.

A table is bounded. Its families stand in line, and the first makes room, unless it has been used since it
joined the line: then it goes to the back. So a stream of new structures pushes out none that is in use.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple

from fusile._sizes.symbols import Arithmetic

MOST_FAMILIES = 4096
MOST_CASES = 256  #: in one family
MOST_CASES_IN_ALL = 16384


class Key(NamedTuple):
    """What the C extension has looked up in vain. The bytes are machine words."""

    digest: int  #: of the structure
    structure: bytes
    numbers: bytes  #: the extents, strides and offsets
    named: list[Any]  #: the objects whose addresses are in the structure


class Case(NamedTuple):
    inputs: bytes
    steps: bytes
    result: Any


class Family(NamedTuple):
    """The cases of one structure, with the latest to be used first."""

    structure: bytes
    cases: list[Case]
    used: bytearray  #: one byte, which a search sets
    named: list[Any]  #: kept, so that no other object can get one of their addresses


class Cases(OrderedDict[int, Family]):
    _count = 0  # of cases

    def begin(self, key: Key) -> Arithmetic:
        """Plain integers are quicker to work with, so sizes are used only once the numbers have changed."""
        return Arithmetic(memoryview(key.numbers).cast("q"), self._family(key) is not None)

    def add(self, key: Key, arithmetic: Arithmetic, result: Any) -> Case:
        case = Case(*arithmetic.close(), result)
        family = self._family(key) or Family(key.structure, [], bytearray(1), key.named)
        self._remove(key.digest)
        family.cases[:] = [case, *family.cases[: MOST_CASES - 1]]
        while self and (len(self) >= MOST_FAMILIES or self._count >= MOST_CASES_IN_ALL):
            digest, first = next(iter(self.items()))
            if first.used[0]:
                first.used[0] = False
                self.move_to_end(digest)
            else:
                self._remove(digest)
        self[key.digest] = family
        self._count += len(family.cases)
        return case

    def clear(self) -> None:
        super().clear()
        self._count = 0

    def is_crowded(self, key: Key) -> bool:
        """Whether one more case of this structure would push another out."""
        family = self._family(key)
        return family is not None and len(family.cases) >= MOST_CASES

    def _remove(self, digest: int) -> None:
        if family := self.pop(digest, None):
            self._count -= len(family.cases)

    def _family(self, key: Key) -> Family | None:
        family = self.get(key.digest)
        return family if family is not None and family.structure == key.structure else None
