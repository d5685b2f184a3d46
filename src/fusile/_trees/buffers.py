"""A transform runs its function on a copy of a model. What that does to the buffers goes to the original."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from fusile._trees.kinds import children, kinds
from fusile._trees.walks import Walk, walk

_ABSENT = object()


class LentBuffers:
    """Make it before the function runs, and call `give_back` afterwards.

    `counters` are the ids of the integer and boolean arrays, which are state whether or not they are listed.
    """

    def __init__(self, original: Walk, copy: Any, counters: Collection[int] = ()) -> None:
        self._lent = []
        if counters or any(type(module).buffers for module in original.modules):
            pairs = zip(original.modules, walk(copy).modules, strict=True)
            for ours, theirs in {id(theirs): (ours, theirs) for ours, theirs in pairs}.values():
                unlisted = [name for name, x in vars(ours).items() if id(x) in counters] if counters else ()
                for name in dict.fromkeys([*type(ours).buffers, *unlisted]):
                    value = vars(ours).get(name, _ABSENT)
                    self._lent.append((ours, theirs, name, value, _state(theirs, name)))

    def give_back(self) -> None:
        for ours, theirs, name, value, before in self._lent:
            after = _state(theirs, name)
            if len(before) == len(after) and all(map(_is_same, before, after)):
                continue
            if vars(ours).get(name, _ABSENT) is not value:
                raise RuntimeError(
                    f"the buffer {name!r} of a {type(ours).__name__} was rebound both in the copy that is "
                    f"differentiated and in the model itself. Write into it with self.{name}[...] = value."
                )
            if name in vars(theirs):
                setattr(ours, name, vars(theirs)[name])
            else:
                delattr(ours, name)


def _state(module: Any, name: str) -> list[Any]:
    """The buffer and all below it, so that a change to a list or a dict shows as well."""
    found = [vars(module).get(name, _ABSENT)]
    for node in found:
        if kinds[type(node)]:
            found += [x for item in (children(node) or {}).items() for x in item]
    return found


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is int and a == b)  # the keys of a list are made anew
