"""Trees: any nesting of tuples, lists, dicts, deques, namespaces, dataclasses, partials and registered types.

Everything else is a leaf, `None` included. Models, gradients and optimizer states are all trees, and
the one walk here serves moving, saving and updating them.

A leaf's path is the attribute names, keys and indices that lead to it, joined by dots, such as
"layers.0.weight". It is also the leaf's name in a checkpoint.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from fusile import _trees

__all__ = ["join", "leaves", "map", "map_with_path", "named", "ravel", "register", "split"]

_T = TypeVar("_T")


def leaves(tree: Any) -> list[Any]:
    """The leaves, depth first. One that appears twice is listed twice."""
    return _trees.leaves_of(tree)


def map(f: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same structure, with `f` of each leaf and of what stands at its place in the others.

    Arrays that are shared stay shared: where the same ones appear together again, `f` is not called again.
    A leaf of a module that holds arrays, out of the walk's reach, is a TypeError.
    """
    return _trees.mapped(f, _walk("tree.map", tree), *others)


def named(tree: Any) -> dict[str, Any]:
    """The leaves by their paths, depth first. One that appears twice is listed under both."""
    return _trees.named(tree)


def map_with_path(f: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Like `map`, but `f` gets the path first. For a shared array that is the first of its paths."""
    return _trees.mapped(f, _walk("tree.map_with_path", tree), *others, with_path=True)


def split(tree: _T, where: _trees.Where) -> tuple[_T, _T]:
    """Two trees of the same structure: one with the chosen arrays, and one with the other arrays.

    Each has None in place of the arrays that it lacks, and both have the leaves that are no arrays.

    `where` is a pattern such as "*.bias" or "layers.[01]", a list of patterns, or a function of a path and
    its array. A `*` matches dots too, and a pattern that matches a node chooses all below it. One that
    matches nothing is a ValueError. A shared array is chosen if any of its paths is.
    """
    walked = _walk("tree.split", tree)
    chosen, build = _trees.chosen("tree.split", walked.named(), where), walked.structure.build
    return (
        build([x if id(x) in chosen or not _trees.is_array(x) else None for x in walked.leaves]),
        build([None if id(x) in chosen else x for x in walked.leaves]),
    )


def join(tree: _T, other: Any) -> _T:
    """`tree` with each leaf of `other` put at the same path, unless that leaf is None. It undoes `split`.

    `other` may be a dict by path, as `named` and `nn.load` give. A shared array is replaced in all its
    places. A path that `tree` lacks, or an array in place of one of another shape, is a ValueError.
    """
    given = {path: leaf for path, leaf in _walk("tree.join", other).named().items() if leaf is not None}
    return _trees.replaced("tree.join", _walk("tree.join", tree), given)


def ravel(tree: _T) -> tuple[Any, Callable[[Any], _T]]:
    """The parameters as one vector, and a function that makes such a tree of any vector of that length.

    The parameters are the arrays that `fs.grad` differentiates, with a shared one counted once. So the
    vector of a gradient lines up with that of its model.
    """
    return _trees.raveled(_walk("tree.ravel", tree, _trees.Use.GRADIENT))


def _walk(caller: str, tree: Any, use: _trees.Use = _trees.Use.MAP) -> _trees.Walk:
    walked = _trees.walk(tree)
    _trees.refuse_hidden(caller, walked, use)
    return walked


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
