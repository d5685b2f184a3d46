"""A transform runs its function on a copy of a model. What that does to attributes goes to the original."""

from __future__ import annotations

import operator
from typing import Any

from fusile._trees.kinds import kinds
from fusile._trees.walks import Walk

_ABSENT = object()


class LentModules:
    """The tree with other leaves, as `copy`. Call `give_back` when the function has run.

    A new attribute stays behind unless it is a buffer, or the model would not line up with its gradient.
    """

    def __init__(self, original: Walk, leaves: list[Any]) -> None:
        modules: list[Any] = []
        self.copy = original.structure.build(leaves, modules)
        self._lent = {
            id(theirs): (ours, vars(ours).copy(), theirs, vars(theirs).copy(), _contents(vars(theirs)))
            for ours, theirs in zip(original.modules, modules, strict=True)
        }

    def give_back(self) -> None:
        for ours, own, theirs, lent, contents in self._lent.values():
            now = vars(theirs)
            for name in lent | dict.fromkeys(ours.buffers) if ours.buffers else lent:
                value = now.get(name, _ABSENT)
                if value is lent.get(name, _ABSENT) and (
                    name not in contents or _holds(value, contents[name])
                ):
                    continue
                if vars(ours).get(name, _ABSENT) is not own.get(name, _ABSENT):
                    raise RuntimeError(
                        f"the attribute {name!r} of a {type(ours).__name__} was rebound both in the model "
                        f"and in the copy that is differentiated. Write to it: self.{name}[...] = value."
                    )
                if value is _ABSENT:
                    del vars(ours)[name]
                else:
                    vars(ours)[name] = value


def _contents(attributes: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: _below(x) for name, x in attributes.items() if (kind := kinds[type(x)]) and not kind.role}


def _below(container: Any) -> list[Any]:
    """All that it holds, down to other modules, so that a change to a list or a dict shows as well."""
    found = [container]
    for node in found:
        if (kind := kinds[type(node)]) and not kind.role:
            found += [*kind.split(node)[0], *(node if isinstance(node, dict) else ())]
    return found


def _holds(container: Any, before: list[Any]) -> bool:
    now = _below(container)
    return len(now) == len(before) and all(map(operator.is_, now, before))
