"""What a call must have in common with a recording, as one flat key. It is built at every call."""

from __future__ import annotations

import reprlib
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from fusile import _runtime, _trees
from fusile._array import creation
from fusile._array.array import Array, Mode
from fusile._fusion.graph import Node, View
from fusile._fusion.layout import is_contiguous
from fusile._jit.placement import offset_of
from fusile._runtime.engine import _tf32

_PLAIN = frozenset({type(None), bool, int, str, bytes, type(...)})
_WRITABLE = Mode.WRITABLE
_kind_of = _trees.kind_of


class Signature:
    """`arrays` are the distinct arrays among the arguments, with those of the host uploaded.

    Their `nodes` and `offsets` are no part of the key.
    """

    __slots__ = ("_numbers", "_parts", "arrays", "key", "nodes", "offsets", "uploaded")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arrays: list[Array] = []
        self.nodes: list[Node] = []
        self.offsets: list[int] = []
        self._numbers: dict[int, int] = {}
        #: By their places in `arrays`. Keeping them also keeps their ids theirs.
        self.uploaded: dict[int, Any] = {}
        self._parts: list[Any] = [id(_runtime.device(None)), _tf32.get()]
        self._walk(args)
        if kwargs:
            self._parts.append(None)
            self._walk([kwargs])
        self.key = tuple(self._parts)

    def _walk(self, trees: Iterable[Any]) -> None:
        parts, numbers, arrays = self._parts, self._numbers, self.arrays
        for tree in trees:
            cls = type(tree)
            if cls is not Array:
                if cls in _PLAIN:
                    parts.append((cls, tree))
                    continue
                if kind := _kind_of(cls):
                    children, data = kind.split(tree)
                    parts.append((cls, data))
                    self._walk(children)
                    parts.append(None)
                    continue
                if not is_array(tree):
                    parts.append((cls, _frozen(tree)))
                    continue

            identity = id(tree)
            if identity in numbers:
                parts.append(numbers[identity])
                continue
            numbers[identity] = len(arrays)
            if cls is not Array:
                self.uploaded[len(arrays)] = tree
                tree = creation.implicit("fs.jit", tree, None)
            value, mode = tree._value, tree._mode
            node, offset, strides = value, 0, None
            if type(value) is View:
                node, offset = value.base, offset_of(tree)
                strides = None if is_contiguous(value.shape, value.strides) else value.strides
            arrays.append(tree)
            self.nodes.append(node)
            self.offsets.append(offset)
            parts.append(
                (value.shape, value.dtype, value.engine, strides, None if mode is _WRITABLE else mode)
            )


def is_array(leaf: Any) -> bool:
    """Fusile's, NumPy's or another library's."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUMm"
    return type(leaf) is Array or (hasattr(type(leaf), "__dlpack__") and not isinstance(leaf, np.generic))


def is_known_by_identity(leaf: Any) -> bool:
    """A key refers to such a leaf weakly, so that a jitted method does not keep its instances alive."""
    cls: Any = type(leaf)
    return cls.__hash__ is object.__hash__ and cls.__weakrefoffset__ != 0


def _frozen(leaf: Any) -> Hashable:
    if isinstance(leaf, float | complex | np.generic):
        return np.asarray(leaf).tobytes()  # NaN is itself, and -0.0 is not 0.0
    if is_known_by_identity(leaf):
        return weakref.ref(leaf)
    if isinstance(leaf, set):
        return frozenset(leaf)
    if isinstance(leaf, slice):
        return leaf.start, leaf.stop, leaf.step
    return leaf


def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    """Each leaf of the arguments by its name, for messages."""
    return {name: _description(leaf) for name, leaf in named_leaves(args, kwargs)}


def named_leaves(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    named = []
    for name, argument in (*enumerate(args, start=1), *kwargs.items()):
        leaves, structure = _trees.flatten(argument)
        for path, leaf in zip(structure.paths(), leaves, strict=True):
            where = f" at {'.'.join(map(str, path))}" if path else ""
            named.append((f"argument {name}{where}", leaf))
    return named


def _description(leaf: Any) -> str:
    return f"{leaf.dtype} of shape {tuple(leaf.shape)}" if is_array(leaf) else reprlib.repr(leaf)


def unhashable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> TypeError:
    culprit = "the data of a registered tree node"
    for name, leaf in named_leaves(args, kwargs):
        try:
            hash(is_array(leaf) or _frozen(leaf))
        except TypeError:
            culprit = f"{name}, a {type(leaf).__name__},"
            break
    return TypeError(
        f"fs.jit: {culprit} is not hashable, so a call cannot be matched with a recording. "
        "Pass something hashable, register its type with fs.tree.register, or close over it."
    )
