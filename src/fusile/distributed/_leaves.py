"""Which leaves of a tree travel, and how they are described to the other ranks.

A tree may have hundreds of small leaves, so what can be worked out once for trees of its kind is cached.
"""

from __future__ import annotations

from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fusile import _trees
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._fusion.layout import Shape
from fusile._native import pick
from fusile._numpy import creation
from fusile._primitives.collectives.agreement import Call
from fusile._runtime import Engine
from fusile.distributed._split import SplitState

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_PLAIN = (*_NUMBERS, str, bytes, type(None))

_dtype, _shape, _engine = map(attrgetter, ("dtype", "shape", "_value.engine"))


class _Layout(NamedTuple):
    """The positions and names of the leaves that travel, and of the others."""

    places: list[int]
    names: tuple[str, ...]
    other_places: list[int]
    other_names: tuple[str, ...]


class Leaves:
    """A tree, taken apart. Numbers count as arrays, except in a module or a dataclass, as its settings."""

    def __init__(self, title: str, tree: Any, engine: Engine) -> None:
        self._walked = walked = _trees.walk(tree)
        _trees.refuse_hidden(title, walked, _trees.Use.KEEP)
        types = tuple(map(type, walked.leaves))
        try:
            layout = _layout(walked.structure, types)
        except TypeError:  # a registered node has data that cannot be hashed
            layout = _layout.__wrapped__(walked.structure, types)
        self._places, names, given = layout.places, layout.names, pick(walked.leaves, layout.places)
        others = zip(layout.other_names, pick(walked.leaves, layout.other_places), strict=True)
        notes = [(name, _setting(title, name, leaf)) for name, leaf in others]

        if set(map(type, given)) - {Array}:
            hosts = {id(x): creation.operand(title, x, engine) for x in given if isinstance(x, np.ndarray)}
            given = [x if type(x) is Array else hosts.get(id(x), x) for x in given]
            given = [x if type(x) is Array else creation.operand(title, x, engine) for x in given]
        check_device(title, names, given, engine)

        self._ids = list(map(id, given))
        if len(set(self._ids)) < len(given):
            firsts: dict[int, str] = {}
            for name, key in zip(names, self._ids, strict=True):
                if firsts.setdefault(key, name) != name:
                    notes.append((name, f"tied to {firsts[key]!r}"))
            names, given = tuple(firsts.values()), [*dict(zip(self._ids, given, strict=True)).values()]
        #: A tied one is listed once.
        self.names, self.arrays = names, given
        self.call = call_of(title, names, tuple(map(_dtype, given)), tuple(map(_shape, given)), tuple(notes))

    def rebuilt(self, results: list[Array]) -> Any:
        """The tree with these in place of its arrays."""
        if len(results) < len(self._ids):
            by_id = dict(zip(map(id, self.arrays), results, strict=True))
            results = [by_id[key] for key in self._ids]
        leaves = self._walked.leaves.copy()
        for place, x in zip(self._places, results, strict=True):
            leaves[place] = x
        return self._walked.structure.build(leaves)


def check_device(title: str, names: tuple[str, ...], arrays: list[Array], engine: Engine) -> None:
    if set(map(_engine, arrays)) - {engine}:
        name, x = next(pair for pair in zip(names, arrays, strict=True) if _engine(pair[1]) is not engine)
        raise ValueError(
            f"{title}: {described(name)} is on {x.device}, but this rank's device is {engine.device}. "
            "Make arrays after fs.distributed.init, or use fs.to_device(tree, world.device)."
        )


def described(name: str) -> str:
    return f"the leaf {name!r}" if name else "the argument"


@lru_cache(maxsize=1024)
def call_of(
    title: str,
    names: tuple[str, ...],
    dtypes: tuple[DType, ...],
    shapes: tuple[Shape, ...],
    notes: tuple[tuple[str, str], ...] = (),
) -> Call:
    texts = [f"{dtype} of shape {shape}" for dtype, shape in zip(dtypes, shapes, strict=True)]
    return Call(title, (*zip(names, texts, strict=True), *notes))


def _setting(title: str, name: str, leaf: Any) -> str:
    """It stays where it is, so it has to be the same everywhere."""
    if isinstance(leaf, _PLAIN):
        return repr(leaf)
    if _trees.is_array(leaf):
        raise TypeError(f"{title}: {described(name)} is another library's array. Use fs.asarray on it.")
    return f"a {type(leaf).__name__}"


@lru_cache(maxsize=256)
def _layout(structure: _trees.Structure, types: tuple[type, ...]) -> _Layout:
    names = list(_trees.Walk(None, list(types), structure, []).named())
    places: list[int] = []
    others: list[int] = []
    for place, (cls, is_inside) in enumerate(zip(types, _within_objects(structure), strict=True)):
        travels = issubclass(cls, Array | np.ndarray) or (issubclass(cls, _NUMBERS) and not is_inside)
        (places if travels else others).append(place)
    return _Layout(places, tuple(pick(names, places)), others, tuple(pick(names, others)))


def _within_objects(node: _trees.Structure) -> list[bool]:
    """For each leaf, whether a node above it is more than a container."""
    if node.cls is None:
        return [False]
    if node.cls is SplitState:
        raise ValueError("a SplitState cannot go through a collective: each rank has another part of it")
    below = [found for child in node.children for found in _within_objects(child)]
    return below if issubclass(node.cls, dict | list | tuple) else [True] * len(below)
