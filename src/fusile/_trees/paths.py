"""Choosing and replacing leaves by their dotted paths, which are their names in a checkpoint.

A tied array has several paths. What is done at one of them is done at all.
"""

from __future__ import annotations

import difflib
import fnmatch
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from fusile._trees.hidden import is_array
from fusile._trees.walks import Walk

#: A pattern, several of them, or a function of a path and its array.
Where: TypeAlias = str | Sequence[str] | Callable[[str, Any], Any]


def chosen(caller: str, leaves: dict[str, Any], where: Where) -> set[int]:
    """The ids of the arrays that `where` picks. A pattern that picks none is taken for a slip, and raises."""
    arrays = {path: leaf for path, leaf in leaves.items() if is_array(leaf)}
    if callable(where):
        return {id(leaf) for path, leaf in arrays.items() if where(path, leaf)}
    patterns: Any = where if isinstance(where, list | tuple) else [where]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            f"{caller}: arrays are chosen by a pattern such as '*.bias', a list of patterns, "
            f"or a function of a path and an array, not by {where!r:.60}"
        )
    found: set[int] = set()
    for pattern in patterns:
        if not (paths := _matching(pattern, tuple(arrays))):
            raise ValueError(f"{caller}: the path of no array matches {pattern!r}.{_hint(pattern, arrays)}")
        found.update(id(arrays[path]) for path in paths)
    return found


@functools.lru_cache(maxsize=256)
def _matching(pattern: str, paths: tuple[str, ...]) -> list[str]:
    """A pattern that matches a node matches all below it."""
    return [path for path in paths if fnmatch.fnmatchcase(f"{path}.", f"{pattern}.*")]


def replaced(caller: str, walked: Walk, given: dict[str, Any]) -> Any:
    """The tree with the given leaves at their paths."""
    leaves = walked.named()
    firsts: dict[int, str] = {}  # for each array that is replaced, the first path that says so
    for path, new in given.items():
        if path not in leaves:
            raise ValueError(f"{caller}: the tree has no leaf at {path!r}.{_hint(path, leaves)}")
        if not is_array(old := leaves[path]):
            continue
        if is_array(new) and new.shape != old.shape:
            raise ValueError(f"{caller}: {path!r} has shape {old.shape}, but its replacement has {new.shape}")
        if given[first := firsts.setdefault(id(old), path)] is not new:
            raise ValueError(f"{caller}: {first!r} and {path!r} are one array, but are given two")
    return walked.structure.build([given.get(firsts.get(id(old), path), old) for path, old in leaves.items()])


def _hint(text: str, paths: Collection[str]) -> str:
    nearest = difflib.get_close_matches(text, list(paths), 3, cutoff=0)
    return f" The nearest are {', '.join(map(repr, nearest))}." if nearest else ""
