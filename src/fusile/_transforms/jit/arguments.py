"""Calling a function with some arrays among its arguments replaced, and the rest as they are.

Another library's array is uploaded, so that its contents are no part of a recording. Only a recording is made
with the upload, and is then undone. Whenever the function's Python runs for good, it gets the caller's own.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusile import _trees
from fusile._core.array import Array
from fusile._fusion.graph import base_of
from fusile._native import attributes_of
from fusile._numpy import creation
from fusile._transforms.jit import anatomy, copying
from fusile._transforms.jit.recording import FAILED, MISFIT, Recording
from fusile._transforms.jit.tracing import Roots, Trace

_PASSED = frozenset([Array, bool, int, float, str, type(None)])

_ABOUT_THE_CLASS = frozenset(["__class__", "__module__", "__doc__", "__dir__", "__instancecheck__"])


class Replaced:
    """The call with other arrays in its arguments. Only the containers above a new one are copies."""

    def __init__(
        self, roots: Roots, pairs: Iterable[tuple[Array, Array]], replace: Callable[[Any], Any] | None = None
    ) -> None:
        """`pairs` are Fusile's arrays with their replacements, and `replace` is for other leaves."""
        self._seen: dict[int, tuple[Any, Any]] = {id(old): (old, new) for old, new in pairs}
        self._replace = replace
        self._places: list[Any] = []  #: of the leaves that `replace` has changed, with what a copy leaves out
        args, kwargs = self._mapped(roots[1:3], ())
        self.roots = roots[0], args, kwargs, *roots[3:-1], roots[-1] + tuple(self._places)
        self.pairs = [(old, new) for old, new in self._seen.values() if new is not old]

    def _mapped(self, value: Any, place: tuple[int, ...]) -> Any:
        seen, new = self._seen, value
        if id(value) in seen:
            return seen[id(value)][1]
        seen[id(value)] = value, value  # for a tree that holds itself
        if not _trees.kind_of(type(value)):
            if self._replace and (new := self._replace(value)) is not value:
                self._places.append((place, isinstance(value, np.ndarray) and anatomy.host_layout(value)))
        elif parts := copying.split(value):
            children = [
                x if type(x) in _PASSED and id(x) not in seen else self._mapped(x, (*place, position))
                for position, x in enumerate(parts.children)
            ]
            if any(map(operator.is_not, children, parts.children)):
                new = parts.join(children)
        seen[id(value)] = value, new
        return new


class Uploaded(Replaced):
    def __init__(self, roots: Roots) -> None:
        super().__init__(roots, (), _on_the_device)
        #: Each host array with its upload. An array on a GPU is imported, which copies nothing.
        self.hosts = [(old, new) for old, new in self.pairs if type(new) is Array and not _is_exposed(new)]
        self.containers = [(old, new) for old, new in self.pairs if type(new) is not Array]

    def replay(self, recording: Recording, values: list[Any]) -> Any:
        """What the function stores, returns and writes is or goes to the caller's own."""
        if not self.pairs:
            return recording.replay(values, values)
        writes = {id(x) for x in recording.written(values)}
        written = [(host, upload) for host, upload in self.hosts if id(upload) in writes]
        tables = [tuple(map(attributes_of, pair)) for pair in self.containers if type(pair[0]).__dictoffset__]
        if writes and self._share_memory(values, [host for host, _ in written]):
            return FAILED
        if recording.outputs.stores and set(map(id, values)) & {id(x) for x, _ in self.containers + tables}:
            return FAILED  # the function has a container by two names, of which one led to a copy
        originals = {id(new): old for old, new in self.hosts + self.containers + tables}
        result = recording.replay(values, list(map(originals.get, map(id, values), values)))
        for host, upload in () if result is MISFIT or result is FAILED else written:
            np.asarray(host)[...] = np.asarray(upload)
        return result

    def _share_memory(self, values: list[Any], written: list[Any]) -> bool:
        """Whether an upload, or an array that overlaps its original, could miss a write to the other."""
        if self.hosts and any(type(x) is Array and _is_exposed(x) for x in values):
            return True
        others = [x for x in values if type(x) is np.ndarray] + [host for host, _ in self.hosts]
        return any(sum(np.shares_memory(host, x) for x in others) > 1 for host in written)

    def traces_of_use(self) -> tuple[Any, ...]:
        """Changes if a function that cannot be followed has kept a copy, or has changed an argument."""
        contents = [(*x, *map(id, x.values())) for _, new in self.containers if (x := _trees.children(new))]
        counts = [sys.getrefcount(new) for _, new in self.hosts + self.containers]
        return *contents, *counts, *[np.asarray(host).tobytes() for host, _ in self.hosts]

    def difference(self, own: Trace | None, copied: Trace) -> str | None:
        """Why the trace with the uploads cannot stand for the one with the caller's own arguments."""
        if copied.error:
            return "it needs a NumPy argument on the host"
        if any(base_of(upload._value) in copied.viewed for _, upload in self.hosts):
            return "it keeps or returns a view of a NumPy argument"
        has_branched = own is not None and not own.error and own.lines != copied.lines
        if has_branched or any(
            _may_tell_apart(copied, *pair) for pair in self.pairs if type(pair[1]) is Array
        ):
            return "it may tell a NumPy argument from Fusile's arrays"
        if own is None or own.error:
            return None
        for host, upload in self.hosts:
            done = id(host) in own.given_out, id(host) in own.written
            if done != (id(upload) in copied.given_out, id(upload) in copied.written):
                return "it keeps, returns or writes to what it makes of a NumPy argument"
        return None


def _may_tell_apart(trace: Trace, theirs: Any, ours: Array) -> bool:
    """Whether the function had the means to ask a question that the two arrays answer differently.

    Nothing shows what it asked about, or what it did with the answer within a line.
    """
    values, names = trace.snapshot.values, trace.attributes
    reached = set(map(id, values))
    if id(type) in reached or id(dir) in reached or not _ABOUT_THE_CLASS.isdisjoint(names):
        return True
    if "device" in names and getattr(theirs, "device", None) != ours.device:
        return True
    if id(hasattr) in reached or id(getattr) in reached:
        asked = {*dir(theirs), *dir(ours)} if trace.computes_names else names
        if any(hasattr(type(theirs), name) != hasattr(Array, name) for name in asked):
            return True
    if id(isinstance) not in reached:
        return False
    samples = [theirs, np.zeros((), ours.dtype)[()]]  # its elements and its sum are NumPy's scalars
    classes = [value for value in values if issubclass(type(value), type)]
    return any(_is_instance(x, cls) != _is_instance(ours, cls) for cls in classes for x in samples)


def _is_instance(x: Any, cls: type) -> bool | None:
    try:
        return isinstance(x, cls)
    except TypeError:  # a protocol, say, which the function cannot have asked about either
        return None


def _is_exposed(x: Array) -> bool:
    return base_of(x._value).exposed


def _on_the_device(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        is_array = leaf.dtype.kind not in "OSUMm"
    else:
        is_array = hasattr(type(leaf), "__dlpack__") and not isinstance(leaf, np.generic)
    return creation.implicit("fs.jit", leaf, None) if is_array else leaf
