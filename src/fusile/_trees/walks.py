"""The walks over a tree: to its leaves and its structure, and from those to a new tree."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusile._native import name_leaves, objects_among, put_together, take_apart
from fusile._trees.functions import BINDERS, rebound, references
from fusile._trees.kinds import Role, children, kinds

#: A place in a tree, as the position of each node among its parent's children.
_Place: TypeAlias = tuple[int, ...]


class _Link(NamedTuple):
    """A module that appears a second time, as a node or as one of the `references` of a leaf."""

    place: _Place
    reference: int | None
    first: _Place


class Structure(NamedTuple):
    """A tree without its leaves. It is hashable if the nodes' data is."""

    cls: type | None = None  #: None for a leaf
    data: Any = None
    children: tuple[Structure, ...] = ()
    links: tuple[_Link, ...] = ()  #: only the root has them

    def build(self, leaves: Iterable[Any], modules: list[Any] | None = None) -> Any:
        """It takes no more leaves from an iterator than it needs. `modules` gets them, as a walk would."""
        if not self.links:
            return put_together(kinds, self, leaves, modules)
        tree = _Linked(self, iter(leaves)).build(self, ())
        if modules is not None:
            modules += walk(tree).modules
        return tree

    def keys(self) -> Sequence[Any]:
        if self.cls is None or (kind := kinds[self.cls]) is None:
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

    def within_modules(self) -> list[bool]:
        """For each leaf, whether a node above it is a module."""
        if self.cls is None:
            return [False]
        below = [found for child in self.children for found in child.within_modules()]
        kind = kinds[self.cls]
        return [True] * len(below) if kind and kind.role else below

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


class Walk(NamedTuple):
    """All that one walk finds. A module that appears twice is listed twice, as its leaves are."""

    tree: Any
    leaves: list[Any]
    structure: Structure
    modules: list[Any]

    def named(self) -> dict[str, Any]:
        """The leaves by their dotted paths, such as "layers.0.weight"."""
        names = name_leaves(kinds, self.structure)
        found = dict(zip(names, self.leaves, strict=True))
        if len(found) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"two leaves of the tree are both named {twice!r}. Rename one of the keys.")
        return found

    def roles(self) -> dict[int, Role]:
        """The role of each leaf that is no parameter, by its id, so that tied leaves have one role."""
        found: dict[int, Role] = {}
        for module in [each for each in self.modules if type(each).buffers or each._frozen]:
            for part, role in kinds[type(module)].role(module):  # type: ignore[misc, union-attr]
                for key in map(id, leaves_of(part)):
                    found[key] = max(role, found.get(key, role))
        return found


# Taking apart

_new = tuple.__new__  # a named tuple's own constructor is Python, and takes as long as the rest of a node


def walk(tree: Any) -> Walk:
    leaves: list[Any] = []
    modules: list[Any] = []
    try:
        structure = take_apart(tree, kinds, leaves, modules, LEAF, True)
    except RecursionError:
        _refuse_cycle(tree)
        raise
    if modules and _has_links(leaves, modules):
        structure = structure._replace(links=_links(tree))
    return _new(Walk, (tree, leaves, structure, modules))


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    return walk(tree)[1:3]


def named(tree: Any) -> dict[str, Any]:
    return walk(tree).named()


def leaves_of(tree: Any) -> list[Any]:
    """Quicker than `flatten`, where no structure is needed."""
    leaves: list[Any] = []
    try:
        take_apart(tree, kinds, leaves, None, None, True)
    except RecursionError:
        _refuse_cycle(tree)
        raise
    return leaves


def _refuse_cycle(node: Any, path: tuple[Any, ...] = (), above: tuple[int, ...] = ()) -> None:
    if id(node) in above:
        raise TypeError(
            f"a tree cannot hold itself, but {'.'.join(map(str, path))!r} is a {type(node).__name__} that "
            "it is part of. Pass that as an argument of the call, or keep a method of it."
        ) from None
    for key, child in (children(node) or {}).items():
        _refuse_cycle(child, (*path, key), (*above, id(node)))


# Putting together


def mapped(f: Callable[..., Any], walked: Walk, *others: Any, with_path: bool = False) -> Any:
    """`tree.map` or `tree.map_with_path`, without the search for hidden arrays."""
    structure = walked.structure
    columns = [walked.leaves, *(structure.pick(other) for other in others)]
    done: dict[tuple[int, ...], Any] = {}
    results = []
    calls = zip(walked.named(), *columns, strict=True) if with_path else None
    for row in zip(*columns, strict=True):
        args = row if calls is None else next(calls)
        if not hasattr(row[0], "shape"):
            results.append(f(*args))
            continue
        key = tuple([id(leaf) for leaf in row])
        if key not in done:
            done[key] = f(*args)
        results.append(done[key])
    return structure.build(results)


# Modules that appear more than once


def _has_links(leaves: list[Any], modules: list[Any]) -> bool:
    known = set(map(id, modules))
    functions = {leaf for leaf in objects_among(leaves) if type(leaf) in BINDERS}
    return len(known) < len(modules) or any(id(x) in known for f in functions for x in references(f))


def _links(tree: Any) -> tuple[_Link, ...]:
    firsts: dict[int, _Place] = {}
    uses: list[tuple[_Place, int | None, Any]] = []

    def visit(node: Any, place: _Place) -> None:
        if kind := kinds[type(node)]:
            if kind.role:
                firsts.setdefault(id(node), place)
                uses.append((place, None, node))
            for position, child in enumerate(kind.split(node)[0]):
                visit(child, (*place, position))
        elif type(node) in BINDERS:
            uses.extend((place, position, x) for position, x in enumerate(references(node)))

    visit(tree, ())
    return tuple(_Link(place, n, firsts[id(x)]) for place, n, x in uses if firsts.get(id(x), place) != place)


def _noted(leaves: Iterator[Any], taken: list[Any]) -> Iterator[Any]:
    for leaf in leaves:
        taken.append(leaf)
        yield leaf


class _Linked:
    """Builds a tree in which what was one module is one module again."""

    def __init__(self, root: Structure, leaves: Iterator[Any]) -> None:
        self._taken: list[Any] = []
        self._leaves = _noted(leaves, self._taken)
        places = [place for link in root.links for place in (link.place, link.first)]
        self._above_links = {place[:depth] for place in places for depth in range(len(place) + 1)}
        self._links: dict[_Place, dict[Any, _Place]] = {}
        #: They are made empty and filled later, since a module may hold a method of itself.
        self._modules: dict[_Place, Any] = {}
        self._contents: dict[_Place, list[Any]] = {}
        for place, reference, first in root.links:
            self._links.setdefault(place, {})[reference] = first
            node: Any = root
            for position in first:
                node = node.children[position]
            self._modules[first] = object.__new__(node.cls)

    def build(self, node: Structure, place: _Place) -> Any:
        if place not in self._above_links:
            return put_together(kinds, node, self._leaves, None)
        links = self._links.get(place, {})
        if node.cls is None:
            leaf = next(self._leaves)
            old = dict(enumerate(references(leaf))) if type(leaf) in BINDERS else {}
            new = {n: self._modules[first] for n, first in links.items()}
            new = {n: module for n, module in new.items() if type(old.get(n)) is type(module)}
            return rebound(leaf, new) if new else leaf
        start = len(self._taken)
        parts = [self.build(child, (*place, position)) for position, child in enumerate(node.children)]
        if links and all(map(operator.is_, self._taken[start:], self._contents[links[None]])):
            return self._modules[links[None]]
        made = kinds[node.cls].join(node.cls, node.data, parts)  # type: ignore[union-attr]
        if place not in self._modules:
            return made
        self._contents[place] = self._taken[start:]
        vars(self._modules[place]).update(vars(made))
        return self._modules[place]
