"""Noticing that a name through which a recording got an array has since been given another.

A recording holds storage and not names, so it would go on with the old array: with a model as it was before
training, say. What is found here serves a warning only, so the search may give up, and runs none of the
user's code.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from fusile import _trees
from fusile._array.array import Array
from fusile._fusion.graph import base_of
from fusile._jit.placement import offset_of
from fusile._runtime import Memory

MOST_VISITS = 4000

#: A name as the user would write it, and the functions through whose variables it was reached.
_Path: TypeAlias = tuple[str, tuple[CodeType, ...]]
_Place: TypeAlias = tuple[Memory | None, int]


class Captures:
    """The arrays that a function can reach other than as arguments, noted before it runs."""

    def __init__(self, function: object, arguments: Iterable[tuple[str, Any]]) -> None:
        self._arrays = _reach(function, arguments)
        self._paths: dict[_Place, list[_Path]] = {}
        self._rebound_inside: str | None = None

    def narrow(self, function: object, arguments: Iterable[tuple[str, Any]], used: Iterable[Memory]) -> bool:
        """After the run, keeps what it rebound or has in the `used` memory, and says whether there is any."""
        memories, arrays, self._arrays = set(used), self._arrays, {}
        now = _reach(function, arguments) if arrays else {}
        for path, array in arrays.items():
            if now.get(path, array) is not array:
                self._rebound_inside = self._rebound_inside or path[0]
            if (place := _place(array))[0] in memories:
                self._paths.setdefault(place, []).append(path)
        return bool(self._paths or self._rebound_inside)

    def rebound(self, function: object, arguments: Iterable[tuple[str, Any]]) -> str | None:
        """A name that the function rebound, or that of an array all of whose names now lead to others."""
        if self._rebound_inside:
            return self._rebound_inside
        now = _reach(function, arguments)
        for place, paths in self._paths.items():
            if all(path in now and _place(now[path]) != place for path in paths):
                return paths[0][0]
        return None


def _place(array: Array) -> _Place:
    return base_of(array._value).memory, offset_of(array)


def _reach(function: object, arguments: Iterable[tuple[str, Any]]) -> dict[_Path, Array]:
    roots = [("self", function), *[(name, leaf) for name, leaf in arguments if type(leaf) is not Array]]
    waiting: deque[tuple[_Path, Any]] = deque(((name, ()), root) for name, root in roots)
    found: dict[_Path, Array] = {}
    seen: dict[int, Any] = {}
    room = MOST_VISITS
    while waiting:
        path, value = waiting.popleft()
        if type(value) is Array:
            found[path] = value
        elif id(value) not in seen:
            seen[id(value)] = value
            parts = list(islice(_parts(path, value), room))
            room -= len(parts)
            waiting += parts
    return found


def _parts(path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
    (name, scopes), cls = path, type(value)
    if cls is FunctionType:
        yield from (((variable, (*scopes, value.__code__)), x) for variable, x in _variables(value))
    elif cls is MethodType:
        yield from ((path, value.__func__), (path, value.__self__))
    elif cls is partial:
        yield from ((path, value.func), ((f"{name}.args", scopes), value.args))
        yield (f"{name}.keywords", scopes), value.keywords
    elif issubclass(cls, dict):
        items = list(islice(dict.items(value), MOST_VISITS))
        yield from (((f"{name}[{key!r}]", scopes), x) for key, x in items if type(key) in (str, int))
    elif cls is list or issubclass(cls, tuple):
        yield from (((f"{name}[{i}]", scopes), x) for i, x in enumerate(value))
    elif cls.__dictoffset__ and not issubclass(cls, type | ModuleType):
        attributes = {}
        with suppress(AttributeError):  # a type written in C need not show it
            attributes = dict(object.__getattribute__(value, "__dict__"))
        if "__wrapped__" in attributes:
            yield path, attributes["__wrapped__"]
        elif _trees.kind_of(cls) or not _is_ours(cls.__module__):
            yield from (((f"{name}.{key}", scopes), x) for key, x in attributes.items())


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            yield name, cell.cell_contents
    if not _is_ours(function.__globals__.get("__name__")):
        for name in dict.fromkeys(_names(function.__code__)):
            if name in function.__globals__:
                yield name, function.__globals__[name]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] == "fusile"
