"""Trees: any nesting of tuples, lists, dicts, deques, namespaces, dataclasses, partials and registered types.

Everything else is a leaf, `None` included. Models, gradients and optimizer states are all trees, and
the one walk here serves moving, saving and updating them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from fusile import _trees

__all__ = ["leaves", "map", "register"]

_T = TypeVar("_T")


def leaves(tree: Any) -> list[Any]:
    """The leaves, depth first. One that appears twice is listed twice."""
    return _trees.leaves_of(tree)


def map(f: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same structure, with `f` of each leaf and of what stands at its place in the others.

    Arrays that are shared stay shared: where the same ones appear together again, `f` is not called again.
    A leaf of a module that holds arrays, out of the walk's reach, is a TypeError.
    """
    walked = _trees.walk(tree)
    _trees.refuse_hidden("tree.map", walked, _trees.Use.MAP)
    return _trees.mapped(f, walked, *others)


def register(
    cls: type[_T],
    flatten: Callable[[_T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, list[Any]], _T],
) -> None:
    """Makes instances of `cls` and its subclasses nodes of trees.

    `flatten(node)` gives its children and any other data that it needs, which should be hashable.
    `unflatten(data, children)` makes a node of them again.
    """
    kind = _trees.Kind(flatten, lambda _, data, children: unflatten(data, children), _trees.by_position)
    _trees.register(cls, kind)


def __dir__() -> list[str]:
    return __all__
