"""The types that are nodes of trees, and how each is split into its children and joined again."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple


class Role(enum.IntEnum):
    """What a leaf is to a model. Where the nodes above it disagree, the greatest holds."""

    PARAMETER = 0
    FROZEN = 1  #: is not differentiated
    BUFFER = 2  #: state that a call changes: not differentiated, and never narrowed to half precision


class Kind(NamedTuple):
    """How one type of node is handled."""

    split: Callable[[Any], tuple[Iterable[Any], Any]]  #: node -> children, data
    join: Callable[[type, Any, list[Any]], Any]  #: type, data, children -> node
    keys: Callable[[type, Any, int], Sequence[Any]]  #: type, data, count -> the children's names or indices
    #: node -> the parts of it that are no parameters, each with its role. Only modules have this.
    role: Callable[[Any], Iterable[tuple[Any, Role]]] | None = None


def by_position(cls: type, data: Any, count: int) -> Sequence[Any]:
    return range(count)


# Objects whose attributes are their children


def _attributes(node: Any) -> dict[str, Any]:
    """Those in slots too, but not what a cached property has computed from the others."""
    state: Any = object.__getstate__(node)
    if not state:
        return {}
    found = (state[0] or {}) | state[1] if type(state) is tuple else state
    cached = _cached_properties(type(node))  # type: ignore[arg-type]
    return {name: value for name, value in found.items() if name not in cached} if cached else found


@functools.lru_cache(maxsize=1024)
def _cached_properties(cls: type) -> set[str]:
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    return {name for name, member in members if isinstance(member, functools.cached_property)}


def _split_attributes(node: Any) -> tuple[Iterable[Any], Any]:
    found = _attributes(node)
    return found.values(), tuple(found)


def _split_dataclass(node: Any) -> tuple[Iterable[Any], Any]:
    found = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)} | _attributes(node)
    return found.values(), tuple(found)


def _join_attributes(cls: Any, names: Sequence[str], values: list[Any]) -> Any:
    """A constructor may check or convert what a gradient tree holds, so none is called."""
    base: Any = SimpleNamespace if issubclass(cls, SimpleNamespace) else object
    return _with_attributes(base.__new__(cls), names, values)


def _with_attributes(node: Any, names: Sequence[str], values: list[Any]) -> Any:
    for name, value in zip(names, values, strict=True):
        object.__setattr__(node, name, value)
    return node


_ATTRIBUTES = Kind(_split_attributes, _join_attributes, lambda cls, names, count: names)


# Containers. A subclass's constructor may take anything, so the base type's is used.


def _join_sequence(cls: Any, data: None, values: list[Any]) -> Any:
    if cls is list or cls is tuple:
        return cls(values)
    if issubclass(cls, tuple):
        # One that is written in C, such as a `struct_time`, has no other way in.
        return tuple.__new__(cls, values) if cls.__dictoffset__ or hasattr(cls, "_fields") else cls(values)
    node = list.__new__(cls)
    list.extend(node, values)
    return node


def _join_deque(cls: Any, maxlen: int | None, values: list[Any]) -> Any:
    node = deque.__new__(cls)
    deque.__init__(node, values, maxlen)
    return node


def _split_dict(node: dict[Any, Any]) -> tuple[Iterable[Any], Any]:
    return node.values(), (tuple(node), node.default_factory if isinstance(node, defaultdict) else None)


def _join_dict(cls: Any, data: Any, values: list[Any]) -> Any:
    keys, factory = data
    if cls is dict:
        return dict(zip(keys, values, strict=True))
    try:
        node = cls()  # first, since it may make the items attributes as well
        node.clear()
    except TypeError:
        node = cls.__new__(cls)
    if factory is not None:
        node.default_factory = factory
    for key, value in zip(keys, values, strict=True):
        node[key] = value
    return node


class _NoFunction(NamedTuple):
    """What stands for the function of a partial in a gradient, which may be None. A partial refuses that."""

    value: Any

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise TypeError(f"this partial holds {self.value!r:.60} in place of a function")


def _split_partial(node: Any) -> tuple[Iterable[Any], Any]:
    return (node.func.value if type(node.func) is _NoFunction else node.func, node.args, node.keywords), None


def _join_partial(cls: Any, data: None, values: list[Any]) -> Any:
    function, args, keywords = values
    function = function if callable(function) else _NoFunction(function)
    node: Any = functools.partial.__new__(cls, print)
    node.__setstate__((function, args, keywords, None))  # the constructor would merge nested partials
    return node


def _and_attributes(container: Kind) -> Kind:
    """For a container that can have attributes besides its items. They come last among its children."""

    def split(node: Any) -> tuple[Iterable[Any], Any]:
        items, data = container.split(node)
        found = _attributes(node)
        mirrored: tuple[str, ...] = ()
        if isinstance(node, dict):  # some have their items as attributes too
            mirrored = tuple(name for name, x in found.items() if name in node and node[name] is x)
            found = {name: x for name, x in found.items() if name not in mirrored}
        return [*items, *found.values()], (data, tuple(found), mirrored)

    def join(cls: type, data: Any, values: list[Any]) -> Any:
        own, names, mirrored = data
        count = len(values) - len(names)
        node = container.join(cls, own, values[:count])
        return _with_attributes(node, names + mirrored, values[count:] + [node[name] for name in mirrored])

    def keys(cls: type, data: Any, count: int) -> Sequence[Any]:
        taken = container.keys(cls, data[0], count - len(data[1]))
        return [*taken, *[f".{name}" if name in taken else name for name in data[1]]]

    return Kind(split, join, keys)


_SEQUENCE = Kind(lambda node: (node, None), _join_sequence, by_position)
_NAMED_TUPLE = _SEQUENCE._replace(keys=lambda cls, data, count: cls._fields)  # type: ignore[attr-defined]
_CONTAINERS: dict[type, Kind] = {
    tuple: _SEQUENCE,
    list: _SEQUENCE,
    dict: Kind(_split_dict, _join_dict, lambda cls, data, count: data[0]),
    deque: Kind(lambda node: (node, node.maxlen), _join_deque, by_position),
    functools.partial: Kind(_split_partial, _join_partial, lambda *_: ("func", "args", "keywords")),
}
_registered = {**_CONTAINERS, SimpleNamespace: _ATTRIBUTES}


class _Kinds(dict[type, Kind | None]):
    def __missing__(self, cls: type) -> Kind | None:
        base = next((base for base in cls.__mro__ if base in _registered), None)
        kind = _registered[base] if base else None
        if base is None and dataclasses.is_dataclass(cls):
            kind = _ATTRIBUTES._replace(split=_split_dataclass)
        elif base and kind and kind is _CONTAINERS.get(base):
            if base is tuple and hasattr(cls, "_fields"):
                kind = _NAMED_TUPLE
            if cls.__dictoffset__ or any(vars(each).get("__slots__") for each in cls.__mro__):
                kind = _and_attributes(kind)
        self[cls] = kind
        return kind


kinds = _Kinds()
kind_of = kinds.__getitem__  #: None for the type of a leaf


def register(cls: type, kind: Kind) -> None:
    _registered[cls] = kind
    kinds.clear()


def is_module(value: Any) -> bool:
    kind = kinds[type(value)]
    return kind is not None and kind.role is not None


def children(node: Any) -> dict[Any, Any] | None:
    """A node's children by their keys, or None for a leaf."""
    kind = kinds[type(node)]
    if kind is None:
        return None
    found, data = kind.split(node)
    values = list(found)
    return dict(zip(kind.keys(type(node), data, len(values)), values, strict=True))
