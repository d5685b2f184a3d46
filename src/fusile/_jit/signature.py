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
from fusile._fusion.graph import View
from fusile._fusion.layout import is_contiguous
from fusile._runtime.engine import _tf32

_PLAIN = frozenset({type(None), bool, int, str, bytes, type(...)})
_WRITABLE = Mode.WRITABLE
_kind_of = _trees.kind_of


class Signature:
    """`arrays` are the distinct arrays among the arguments, with those of the host uploaded."""

    __slots__ = ("_numbers", "_parts", "_uploaded", "arrays", "key")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arrays: list[Array] = []
        self._numbers: dict[int, int] = {}
        self._uploaded: list[Any] = []  # kept, so that their ids stay theirs
        self._parts: list[Any] = [id(_runtime.device(None)), _tf32.get()]
        self._walk(args)
        if kwargs:
            self._parts.append(None)
            self._walk([kwargs])
        self.key = tuple(self._parts)

    def _walk(self, nodes: Iterable[Any]) -> None:
        add, arrays = self._parts.append, self.arrays
        for node in nodes:
            cls = type(node)
            if cls is not Array:
                if cls in _PLAIN:
                    add((cls, node))
                    continue
                if kind := _kind_of(cls):
                    children, data = kind.split(node)
                    add((cls, data))
                    self._walk(children)
                    add(None)
                    continue
                if not is_array(node):
                    add((cls, _frozen(node)))
                    continue

            number = self._numbers.setdefault(id(node), len(arrays))
            if number < len(arrays):
                add(number)
                continue
            if cls is not Array:
                self._uploaded.append(node)
                node = creation.implicit("fs.jit", node, None)
            arrays.append(node)
            value, mode = node._value, node._mode
            strided = type(value) is View and not is_contiguous(value.shape, value.strides)
            add(
                (value.shape, value.dtype, value.engine, strided and value.strides, mode is _WRITABLE or mode)
            )


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUMm"
    return type(leaf) is Array or hasattr(type(leaf), "__dlpack__") and not isinstance(leaf, np.generic)


def is_known_by_identity(leaf: Any) -> bool:
    """A key refers to such a leaf weakly, so that a jitted method does not keep its instances alive."""
    return type(leaf).__hash__ is object.__hash__ and bool(type(leaf).__weakrefoffset__)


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
