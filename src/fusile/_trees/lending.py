"""A transform runs its function on a copy of a model. What that does to attributes goes to the original."""

from __future__ import annotations

from typing import Any

from fusile._native import ABSENT, is_same, take_apart
from fusile._trees.kinds import kinds
from fusile._trees.walks import LEAF, Structure, Walk


class LentModules:
    """The tree with other leaves, as `copy`. Call `give_back` when the function has run."""

    def __init__(self, original: Walk, leaves: list[Any]) -> None:
        modules: list[Any] = []
        self.copy = original.structure.build(leaves, modules)
        self._theirs, self._ours = list(map(vars, modules)), original.modules
        self._own = [vars(module).copy() for module in self._ours]
        self._lent = _contents(self._theirs)

    def give_back(self) -> None:
        if _holds(self._theirs, *self._lent):
            return
        leaves, structure = self._lent
        modules = zip(self._theirs, structure.build(leaves), self._ours, self._own, strict=True)
        for theirs, lent, ours, own in {id(each[0]): each for each in modules}.values():
            for name in lent | theirs:
                value = theirs.get(name, ABSENT)
                if _holds(value, *_contents(lent.get(name, ABSENT))):
                    continue
                if vars(ours).get(name, ABSENT) is not own.get(name, ABSENT):
                    raise RuntimeError(
                        f"the attribute {name!r} of a {type(ours).__name__} was rebound both in the model "
                        f"and in the copy that is differentiated. Write to it: self.{name}[...] = value."
                    )
                if value is ABSENT:
                    del vars(ours)[name]
                else:
                    vars(ours)[name] = value


def _contents(value: Any) -> tuple[tuple[Any, ...], Structure]:
    """All that it holds, down to other modules, so that a change to a list or a dict shows as well."""
    leaves: list[Any] = []
    structure = take_apart(value, kinds, leaves, None, LEAF, False)
    return tuple(leaves), structure


def _holds(value: Any, leaves: tuple[Any, ...], structure: Structure) -> bool:
    now = _contents(value)
    return is_same(now[0], leaves) and now[1] == structure
