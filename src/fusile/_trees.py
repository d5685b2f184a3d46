"""Taking trees apart and putting them together again. `tree` is the public face of this."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple


class Kind(NamedTuple):
    """How one type of node is handled."""

    split: Callable[[Any], tuple[Iterable[Any], Any]]  #: node -> children, data
    join: Callable[[type, Any, list[Any]], Any]  #: type, data, children -> node
    keys: Callable[[type, Any, int], Sequence[Any]]  #: type, data, count -> the children's names or indices


class Structure(NamedTuple):
    """A tree without its leaves. It is hashable if the nodes' data is."""

    cls: type | None = None  #: None for a leaf
    data: Any = None
    children: tuple[Structure, ...] = ()

    def build(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.cls is None:
            return next(leaves)
        return _kinds[self.cls].join(self.cls, self.data, [child._build(leaves) for child in self.children])  # type: ignore[union-attr]

    def keys(self) -> Sequence[Any]:
        kind = self.cls and _kinds[self.cls]
        return kind.keys(self.cls, self.data, len(self.children)) if kind and self.cls else ()

    def paths(self) -> list[tuple[Any, ...]]:
        """For each leaf, the attribute names, keys and indices that lead to it."""
        if self.cls is None:
            return [()]
        return [
            (key, *path)
            for key, child in zip(self.keys(), self.children, strict=True)
            for path in child.paths()
        ]

    def pick(self, tree: Any, path: tuple[Any, ...] = ()) -> list[Any]:
        """What stands in `tree` at the place of each leaf. Raises ValueError if the nodes above differ."""
        if self.cls is None:
            return [tree]
        keys = self.keys()
        found = children(tree) if type(tree) is self.cls else None
        if found is None or found.keys() != set(keys):
            where = "at " + ".".join(map(str, path)) if path else "at the root"
            other = type(tree).__name__ if found is None else f"one with {list(found)}"
            raise ValueError(f"the trees differ {where}: {self.cls.__name__} with {list(keys)}, and {other}")
        pairs = zip(keys, self.children, strict=True)
        return [leaf for key, child in pairs for leaf in child.pick(found[key], (*path, key))]


LEAF = Structure()


def by_position(cls: type, data: Any, count: int) -> Sequence[Any]:
    return range(count)


def _split_attributes(node: Any) -> tuple[Iterable[Any], Any]:
    return vars(node).values(), tuple(vars(node))


def _split_fields(node: Any) -> tuple[Iterable[Any], Any]:
    names = tuple(field.name for field in dataclasses.fields(node))
    return [getattr(node, name) for name in names], names


def _join_attributes(cls: type, names: Sequence[str], values: list[Any]) -> Any:
    node: Any = object.__new__(cls)  # a constructor may check or convert what a gradient tree holds
    for name, value in zip(names, values, strict=True):
        object.__setattr__(node, name, value)
    return node


def _split_dict(node: dict[Any, Any]) -> tuple[Iterable[Any], Any]:
    return node.values(), (tuple(node), getattr(node, "default_factory", None))


def _join_dict(cls: type, data: Any, values: list[Any]) -> Any:
    node = cls(data[1]) if issubclass(cls, defaultdict) else cls()
    for key, value in zip(data[0], values, strict=True):
        node[key] = value
    return node


#: For objects whose attributes are their children.
ATTRIBUTES = Kind(_split_attributes, _join_attributes, lambda cls, names, count: names)

_DATACLASS = ATTRIBUTES._replace(split=_split_fields)
_SEQUENCE = Kind(lambda node: (node, None), lambda cls, data, values: cls(values), by_position)
_NAMED_TUPLE = Kind(_SEQUENCE.split, lambda cls, _, values: cls(*values), lambda cls, _, count: cls._fields)  # type: ignore[attr-defined]

_registered: dict[type, Kind] = {
    tuple: _SEQUENCE,
    list: _SEQUENCE,
    dict: Kind(_split_dict, _join_dict, lambda cls, data, count: data[0]),
}


class _Kinds(dict[type, Kind | None]):
    def __missing__(self, cls: type) -> Kind | None:
        base = next((base for base in cls.__mro__ if base in _registered), None)
        kind = base and _registered[base]
        if base is tuple and hasattr(cls, "_fields"):
            kind = _NAMED_TUPLE
        elif base is None and dataclasses.is_dataclass(cls):
            kind = _DATACLASS
        self[cls] = kind
        return kind


_kinds = _Kinds()


def register(cls: type, kind: Kind) -> None:
    _registered[cls] = kind
    _kinds.clear()


def children(node: Any) -> dict[Any, Any] | None:
    """A node's children by their keys, or None for a leaf."""
    kind = _kinds[type(node)]
    if kind is None:
        return None
    found, data = kind.split(node)
    values = list(found)
    return dict(zip(kind.keys(type(node), data, len(values)), values, strict=True))


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(node: Any, leaves: list[Any]) -> Structure:
    kind = _kinds[type(node)]
    if kind is None:
        leaves.append(node)
        return LEAF
    found, data = kind.split(node)
    return Structure(type(node), data, tuple([_flatten(child, leaves) for child in found]))
