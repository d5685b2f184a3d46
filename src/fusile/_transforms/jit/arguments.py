"""Calling a function with some arrays among its arguments replaced, and the rest as they are."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusile import _trees
from fusile._core.array import Array
from fusile._core.taping import detached
from fusile._fusion.graph import base_of
from fusile._native import ABSENT, attributes_of, is_same
from fusile._numpy import creation
from fusile._transforms.jit import anatomy, copying

#: By id: an object, and what takes its place.
_Seen: TypeAlias = dict[int, tuple[Any, Any]]

_PASSED = frozenset([Array, bool, int, float, str, type(None)])


class Replaced:
    """The arguments with other arrays in them. Only the containers above a new one are copies."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        pairs: Iterable[tuple[Array, Array]] = (),
        replace: Callable[[Any], Any] = lambda leaf: leaf,
    ) -> None:
        """`pairs` are Fusile's arrays with their replacements, and `replace` is for other leaves."""
        seen: _Seen = {id(old): (old, new) for old, new in pairs}
        self.args: tuple[Any, ...] = tuple([_map(replace, value, seen) for value in args])
        self.kwargs = {name: _map(replace, value, seen) for name, value in kwargs.items()}
        self.pairs = [(old, new) for old, new in seen.values() if new is not old]


class Uploaded(Replaced):
    """Other libraries' arrays become Fusile's, so that their contents are no part of a recording."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(args, kwargs, replace=_on_the_device)
        #: A pending copy is computed when its source is written, and not otherwise.
        self._witnesses = {
            id(x): detached(x) for _, x in self.pairs if type(x) is Array and not base_of(x._value).exposed
        }
        self._contents = {
            id(x): _contents(x) for pair in self.pairs if type(pair[1]) is not Array for x in pair
        }
        #: What the function can get at, where that is known. An original among it has a second name.
        self.reached: Sequence[Any] = ()
        self.is_replayed = False  #: so the function has written to no NumPy array

    def restore(self, result: Any) -> Any:
        """The result, with the caller's own containers in place of their copies."""
        copies: _Seen = {id(new): (new, old) for old, new in self.pairs if type(new) is not Array}
        return _map(lambda leaf: leaf, result, copies) if copies else result

    def write_back(self) -> None:
        """The caller's objects get what the function did to their copies."""
        originals = {id(new): old for old, new in self.pairs}
        changed = []
        for old, new in self.pairs:
            if type(new) is not Array:
                if is_updated := self._has_changed(new):
                    _update(old, new, lambda value: originals.get(id(value), value))
                if is_updated or self._has_changed(old):
                    changed.append(old)
            elif id(new) in self._witnesses and new.size and base_of(self._witnesses[id(new)]._value).memory:
                np.asarray(old)[...] = np.asarray(new)
                changed.append(old)
        if (changed or not self.is_replayed) and self._disagree(changed):
            raise RuntimeError(
                "fs.jit: the function changed an argument that it also has by another name. It got a copy, "
                "since that is or holds a NumPy array, so the two disagreed. Move it with fs.to_device first."
            )

    def _has_changed(self, container: Any) -> bool:
        return not is_same(_contents(container), self._contents[id(container)])

    def _disagree(self, changed: list[Any]) -> bool:
        """Whether one of two ways to the same data has missed a change that went through the other."""
        hosts = [x for x in self.reached if isinstance(x, np.ndarray)] if self.pairs else []
        uploads = [(old, new) for old, new in self.pairs if isinstance(old, np.ndarray)]
        for old in changed:
            others = [*hosts, *[x for x, _ in uploads if x is not old]] if isinstance(old, np.ndarray) else []
            if any(x is old for x in self.reached) or any(np.shares_memory(old, x) for x in others):
                return True
        shared = [(old, new) for old, new in uploads if any(np.shares_memory(old, x) for x in hosts)]
        return any(np.asarray(old, new.dtype).tobytes() != new.tobytes() for old, new in shared)


def _map(replace: Callable[[Any], Any], value: Any, seen: _Seen) -> Any:
    if id(value) not in seen:
        new = value
        seen[id(value)] = value, new  # for a tree that holds itself
        if not _trees.kind_of(type(value)):
            new = replace(value)
        elif parts := copying.split(value):
            children = [
                child if type(child) in _PASSED and id(child) not in seen else _map(replace, child, seen)
                for child in parts.children
            ]
            if any(map(operator.is_not, children, parts.children)):
                new = parts.join(children)
        seen[id(value)] = value, new
    return seen[id(value)][1]


def _on_the_device(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        is_array = leaf.dtype.kind not in "OSUMm"
    else:
        is_array = (
            type(leaf) is not Array and hasattr(type(leaf), "__dlpack__") and not isinstance(leaf, np.generic)
        )
    return creation.implicit("fs.jit", leaf, None) if is_array else leaf


def _contents(container: Any) -> tuple[Any, ...]:
    parts = copying.split(container)
    table = container if isinstance(container, dict) else getattr(container, "__dict__", ())
    return *table, *(parts.children if parts else ())


def _update(old: Any, new: Any, original: Callable[[Any], Any]) -> None:
    if isinstance(new, list):
        old[:] = map(original, new)
    elif isinstance(new, dict):
        items = {key: original(value) for key, value in new.items()}
        if list(items) != list(old):
            old.clear()
        old.update(items)
    elif not isinstance(new, tuple):
        if type(new).__dictoffset__:
            _update(attributes_of(old), attributes_of(new), original)
        for slot in anatomy.slots_of(type(new)).values():
            if slot(new) is not ABSENT:
                slot.descriptor.__set__(old, original(slot(new)))
