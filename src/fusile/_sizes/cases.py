"""What has been worked out, by structure and class of sizes. `_native/graph/cases.c` searches it."""

from __future__ import annotations

from typing import Any, NamedTuple

from fusile._sizes.symbols import Arithmetic

MOST_FAMILIES = 4096
MOST_CASES = 256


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
    named: list[Any]  #: kept, so that no other object can get one of their addresses


class Cases(dict[int, Family]):
    def begin(self, key: Key) -> Arithmetic:
        """Plain integers are quicker to work with, so sizes are used only once the numbers have changed."""
        return Arithmetic(memoryview(key.numbers).cast("q"), self._family(key) is not None)

    def add(self, key: Key, arithmetic: Arithmetic, result: Any) -> Case:
        family = self._family(key)
        if family is None:
            if len(self) >= MOST_FAMILIES:
                del self[next(iter(self))]
            family = self[key.digest] = Family(key.structure, [], key.named)
        case = Case(*arithmetic.close(), result)
        family.cases[:] = [case, *family.cases[: MOST_CASES - 1]]
        return case

    def is_crowded(self, key: Key) -> bool:
        """Whether one more case of this structure would push another out."""
        family = self._family(key)
        return family is not None and len(family.cases) >= MOST_CASES

    def _family(self, key: Key) -> Family | None:
        family = self.get(key.digest)
        return family if family is not None and family.structure == key.structure else None
