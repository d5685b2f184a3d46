"""Trees: any nesting of tuples, lists, dicts, named tuples, dataclasses and registered types.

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
    return _trees.collect((tree,), [])


def map(f: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same structure, with `f` of each leaf and of what stands at its place in the others.

    Arrays that are shared stay shared: where the same ones appear together again, `f` is not called again.
    """
    found, structure = _trees.flatten(tree)
    columns = [found, *(structure.pick(other) for other in others)]
    done: dict[tuple[int, ...], Any] = {}
    results = []
    for row in zip(*columns, strict=True):
        if not hasattr(row[0], "shape"):
            results.append(f(*row))
            continue
        key = tuple([id(leaf) for leaf in row])
        if key not in done:
            done[key] = f(*row)
        results.append(done[key])
    return structure.build(results)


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
