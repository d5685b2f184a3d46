"""Taking trees apart and putting them together again. `tree` is the public face of this."""

from __future__ import annotations

import dataclasses
import enum
import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

#: How many objects `held_by` looks at. An object may well lead to all of a program's.
MOST_HELD = 10_000
_OPAQUE = (type, ModuleType, BuiltinFunctionType, FrameType)


class Role(enum.IntEnum):
    """What a leaf is to a model. Where the nodes above it disagree, the greatest holds."""

    PARAMETER = 0
    FROZEN = 1  #: is not differentiated
    BUFFER = 2  #: state that is written in place: not differentiated, and never narrowed to half precision


class Kind(NamedTuple):
    """How one type of node is handled."""

    split: Callable[[Any], tuple[Iterable[Any], Any]]  #: node -> children, data
    join: Callable[[type, Any, list[Any]], Any]  #: type, data, children -> node
    keys: Callable[[type, Any, int], Sequence[Any]]  #: type, data, count -> the children's names or indices
    role: Callable[[Any, Any], Role] | None = None  #: node, key -> the role of the leaves below that child


class Structure(NamedTuple):
    """A tree without its leaves. It is hashable if the nodes' data is."""

    cls: type | None = None  #: None for a leaf
    data: Any = None
    children: tuple[Structure, ...] = ()

    def build(self, leaves: Iterable[Any]) -> Any:
        return build_each((self,), iter(leaves))[0]

    def keys(self) -> Sequence[Any]:
        if self.cls is None or (kind := _kinds[self.cls]) is None:
            return ()
        return kind.keys(self.cls, self.data, len(self.children))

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


def build_each(structures: Iterable[Structure], leaves: Iterator[Any]) -> list[Any]:
    trees = []
    for cls, data, parts in structures:
        if cls is None:
            trees.append(next(leaves))
        else:
            trees.append(_kinds[cls].join(cls, data, build_each(parts, leaves)))  # type: ignore[union-attr]
    return trees


def by_position(cls: type, data: Any, count: int) -> Sequence[Any]:
    return range(count)


def _by_field(cls: Any, data: Any, count: int) -> Sequence[Any]:
    return cls._fields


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
    node: Any = cls(data[1]) if issubclass(cls, defaultdict) else cls()
    for key, value in zip(data[0], values, strict=True):
        node[key] = value
    return node


#: For objects whose attributes are their children.
ATTRIBUTES = Kind(_split_attributes, _join_attributes, lambda cls, names, count: names)

_DATACLASS = ATTRIBUTES._replace(split=_split_fields)
_SEQUENCE = Kind(lambda node: (node, None), lambda cls, data, values: cls(values), by_position)
_NAMED_TUPLE = Kind(_SEQUENCE.split, lambda cls, data, values: cls(*values), _by_field)

_registered: dict[type, Kind] = {
    tuple: _SEQUENCE,
    list: _SEQUENCE,
    dict: Kind(_split_dict, _join_dict, lambda cls, data, count: data[0]),
}


class _Kinds(dict[type, Kind | None]):
    def __missing__(self, cls: type) -> Kind | None:
        base = next((base for base in cls.__mro__ if base in _registered), None)
        kind = _registered[base] if base else None
        if base is tuple and hasattr(cls, "_fields"):
            kind = _NAMED_TUPLE
        elif base is None and dataclasses.is_dataclass(cls):
            kind = _DATACLASS
        self[cls] = kind
        return kind


_kinds = _Kinds()
kind_of = _kinds.__getitem__  #: None for the type of a leaf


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


def roles(tree: Any) -> dict[int, Role]:
    """The role of each leaf that is no parameter, by its id, so that tied leaves have one role."""
    found: dict[int, Role] = {}
    _find_roles(tree, Role.PARAMETER, found)
    return found


def _find_roles(node: Any, role: Role, found: dict[int, Role]) -> None:
    kind = _kinds[type(node)]
    if kind is None:
        if role:
            found[id(node)] = max(role, found.get(id(node), role))
    elif kind.role is None:
        for child in kind.split(node)[0]:
            _find_roles(child, role, found)
    else:
        for key, child in (children(node) or {}).items():
            _find_roles(child, max(role, kind.role(node, key)), found)


def named(tree: Any) -> dict[str, Any]:
    """The leaves by their dotted paths, such as "layers.0.weight"."""
    leaves, structure = flatten(tree)
    names = [".".join(map(str, path)) for path in structure.paths()]
    found = dict(zip(names, leaves, strict=True))
    if len(found) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"two leaves of the tree are both named {twice!r}. Rename one of the keys.")
    return found


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten_each((tree,), leaves)[0]


def _flatten_each(nodes: Iterable[Any], leaves: list[Any]) -> list[Structure]:
    structures = []
    for node in nodes:
        if kind := _kinds[type(node)]:
            found, data = kind.split(node)
            structures.append(Structure(type(node), data, tuple(_flatten_each(found, leaves))))
        else:
            leaves.append(node)
            structures.append(LEAF)
    return structures


def collect(nodes: Iterable[Any], leaves: list[Any]) -> list[Any]:
    """Appends the leaves of several trees, which is quicker than `flatten` where no structure is needed."""
    for node in nodes:
        if kind := _kinds[type(node)]:
            collect(kind.split(node)[0], leaves)
        else:
            leaves.append(node)
    return leaves


def held_by(leaf: Any) -> list[Any]:
    """What a leaf hides from a walk of its tree: all it refers to, but not through classes or globals."""
    found, seen = [leaf], {id(leaf)}
    for holder in islice(found, MOST_HELD):
        if isinstance(holder, FunctionType):
            parts = [holder.__closure__, holder.__defaults__, holder.__kwdefaults__]
        elif isinstance(holder, _OPAQUE) or hasattr(type(holder), "__dlpack__"):
            continue
        else:
            parts = gc.get_referents(holder)
        for part in parts:
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found[1:]
