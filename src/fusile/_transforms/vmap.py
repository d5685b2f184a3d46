"""`vmap`: runs a function once, on arrays that stand for every member of a batch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusile import _trees
from fusile._core import batching, views
from fusile._core.array import Array, Mode
from fusile._fusion import members
from fusile._numpy import creation

__all__ = ["vmap"]

_ARRAYS = (Array, np.ndarray)
_NUMERIC = (*_ARRAYS, np.generic, int, float, complex)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `f` to each slice of its arguments along `in_axes`, and stacks the results.

    An axis is an integer, or None for what all members share. One axis serves a whole tree, and a tuple
    or dict of them serves its parts. Keyword arguments are mapped along their first axis.
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
            raise ValueError(f"vmap: in_axes is {in_axes}, but there are {len(args)} positional arguments")
        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        given = [_Argument(f"args[{n}]", x, axis) for n, (x, axis) in enumerate(zip(args, axes, strict=True))]
        given += [_Argument(name, x, 0) for name, x in kwargs.items()]
        with members.new_batch(_common_length(given)) as batch:
            trees = [each.split(batch) for each in given]
            result = f(*trees[: len(args)], **dict(zip(kwargs, trees[len(args) :], strict=True)))
            for each, tree in zip(given, trees, strict=True):
                each.refuse_changes(tree)
            return _joined(result, out_axes, batch)

    return mapped


class _Argument:
    def __init__(self, name: str, tree: Any, axes: Any) -> None:
        self._name, self._tree = name, tree
        self.mapped: dict[int, Array] = {}  #: by their places among the leaves, with the mapped axis first
        if axes is None:
            return
        walked = _trees.walk(tree)
        _trees.refuse_hidden("vmap", walked, _trees.Use.GRADIENT)
        self._leaves, self._structure = walked.leaves.copy(), walked.structure
        tied: dict[tuple[int, int], Array] = {}
        for place, (leaf, axis) in enumerate(zip(self._leaves, _axes("in_axes", axes, tree), strict=True)):
            # Within a tree a number is a setting, such as a layer's epsilon.
            if axis is None or not isinstance(leaf, _NUMERIC if leaf is tree else _ARRAYS):
                continue
            x = creation.operand("vmap", leaf)
            if not -x.ndim <= axis < x.ndim:
                raise ValueError(
                    f"vmap: {self.path(place)} has shape {x.shape}, and so no axis {axis} to map. "
                    "Give it None in in_axes."
                )
            first = views.moved(x, [axis % x.ndim], [0]) if axis else x
            self.mapped[place] = tied.setdefault((id(leaf), axis), first)
        is_passed_over = isinstance(tree, list | tuple) and isinstance(axes, int) and not self.mapped
        if is_passed_over and any(isinstance(leaf, _NUMERIC) for leaf in self._leaves):
            raise ValueError(
                f"vmap: {name} is a {type(tree).__name__} of numbers, with no axis to map. "
                "Make it an array, or give it None in in_axes."
            )

    def path(self, place: int) -> str:
        return ".".join([self._name, *map(str, self._structure.paths()[place])])

    def split(self, batch: members.Batch) -> Any:
        if not self.mapped:
            return self._tree
        made: dict[int, Array] = {}
        for place, x in self.mapped.items():
            if id(x) not in made:
                made[id(x)] = batching.split(x, batch)
                made[id(x)]._mode = Mode.MAPPED if x.ndim > 1 else Mode.SCALAR
            self._leaves[place] = made[id(x)]
        return self._structure.build(self._leaves)

    def refuse_changes(self, tree: Any) -> None:
        """The function has had a copy of the tree, in which a change would be lost."""
        if self.mapped and self._structure is not _trees.LEAF:
            leaves = _trees.leaves_of(tree)
            if len(leaves) != len(self._leaves) or not all(map(_is_same, leaves, self._leaves)):
                raise ValueError(
                    f"vmap: the function has changed {self._name}, which is mapped. Return the new values."
                )


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and not isinstance(a, _ARRAYS) and bool(a == b))


def _axes(what: str, axes: Any, tree: Any) -> Iterator[int | None]:
    """The axis of each leaf of the tree, from a tree of axes that may end above the leaves."""
    if axes is None or isinstance(axes, int | np.integer):
        yield from [None if axes is None else operator.index(axes)] * len(_trees.leaves_of(tree))
        return
    parts, branches = _trees.children(axes), _trees.children(tree)
    if parts is None or branches is None or parts.keys() != branches.keys():
        found = type(tree).__name__ + ("" if branches is None else f" with {list(branches)}")
        raise ValueError(f"vmap: {what} has {axes!r} where there is a {found}")
    for key, branch in branches.items():
        yield from _axes(what, parts[key], branch)


def _common_length(arguments: list[_Argument]) -> int:
    firsts: dict[int, tuple[_Argument, int]] = {}
    for argument in arguments:
        for place, x in argument.mapped.items():
            firsts.setdefault(x.shape[0], (argument, place))
    if len(firsts) == 1:
        return next(iter(firsts))
    if not firsts:
        raise ValueError("vmap: no array is mapped, so there is no batch")
    found = [f"{argument.path(place)} has {length}" for length, (argument, place) in firsts.items()]
    raise ValueError(f"vmap: the mapped axes must have one length, but {' and '.join(found)}")


def _joined(result: Any, out_axes: Any, batch: members.Batch) -> Any:
    walked = _trees.walk(result)
    _trees.refuse_hidden("the result of vmap", walked, _trees.Use.GRADIENT)
    leaves, settings = walked.leaves.copy(), walked.structure.within_modules()
    tied: dict[tuple[int, int], Array] = {}
    for place, (leaf, axis) in enumerate(
        zip(walked.leaves, _axes("out_axes", out_axes, result), strict=True)
    ):
        if axis is None:
            if type(leaf) is Array and batch in batching.batches_of([leaf]):
                raise ValueError("vmap: out_axes has None for a result that may differ among the members")
        elif isinstance(leaf, _ARRAYS if settings[place] else _NUMERIC):
            if (id(leaf), axis) not in tied or not isinstance(leaf, _ARRAYS):  # equal numbers are not tied
                x = batching.joined(creation.operand("vmap", leaf), batch)
                if not -x.ndim <= axis < x.ndim:
                    raise ValueError(f"vmap: a result of shape {x.shape[1:]} cannot be stacked along {axis}")
                tied[id(leaf), axis] = views.moved(x, [0], [axis % x.ndim]).copy() if axis else x
            leaves[place] = tied[id(leaf), axis]
    return walked.structure.build(leaves)
