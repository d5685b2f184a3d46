"""The decorator: choosing between running inline, replaying and recording."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fusile import _trees
from fusile._array import recording as autodiff
from fusile._array.array import Array
from fusile._fusion import boundary
from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import base_of
from fusile._jit import placement, signature
from fusile._jit.captures import Captures
from fusile._jit.placement import Pins
from fusile._jit.recording import Recording
from fusile._jit.signature import Signature
from fusile._jit.tracing import Arguments, Trace
from fusile._runtime import Memory
from fusile._wrappers import importable_name

_P = ParamSpec("_P")
_R = TypeVar("_R")

MOST_RECORDINGS = 256

#: The warning comes once a function has been recorded this often, and at more than a quarter of its calls.
MANY_RECORDINGS = 10


def jit(f: Callable[_P, _R], /) -> Callable[_P, _R]:
    """`f`, recorded once for each signature and replayed from then on, without running its Python.

    A signature is the arguments' tree structure, the arrays' shapes, strides, dtypes, devices and aliasing,
    and the values of all other leaves: pass a 0-d array for a number that changes. Arrays that `f` captures
    are held by storage, so writes to them are seen and rebinding is not. In-place writes are replayed and
    random generators advance. Reading an array on the host raises. Under `grad` or `jit`, `f` runs inline.
    """
    if not callable(f):
        raise TypeError(f"fs.jit: expected a function, got {f!r}")
    if inspect.iscoroutinefunction(f) or inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f):
        raise TypeError(
            f"fs.jit: {f.__name__} can be suspended, so it cannot be recorded. Jit the part between waits."
        )
    return Jitted(f)


class Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", "a function")
        self._recordings: dict[Hashable, Recording] = {}
        self._watchers: dict[Hashable, list[object]] = {}
        self._captures: dict[Hashable, Captures] = {}
        self._calls = self._traces = 0
        self._latest: dict[str, str] | None = {}  #: the arguments of the last trace, until it has warned

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jitted {self._function!r}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Recordings stay behind."""
        return importable_name(self) or (jit, (self._function,))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (boundary.active or autodiff.tapes) and _must_run_inline(args, kwargs):
            return self._function(*args, **kwargs)
        self._calls += 1
        call = Signature(args, kwargs)
        try:
            recording = self._recordings.get(call.key)
        except TypeError:
            raise signature.unhashable(args, kwargs) from None
        if not self._calls & (self._calls - 1):  # the search is slow, so it is made ever more seldom
            self._check_captures(call.key, (args, kwargs))
        memories: list[Any] = [node.memory for node in call.nodes]
        if None in memories:
            evaluate(call.nodes)
            memories = [node.memory for node in call.nodes]

        arrays, offsets = call.arrays, call.offsets
        if recording is not None and offsets == recording.offsets and recording.is_apart(memories):
            chosen: Recording | Trace = recording
        else:
            chosen = self._choose(call, memories, (args, kwargs))
        result = chosen.replay(arrays, memories, offsets)
        if call.uploaded:
            _write_back(call, chosen.recording if isinstance(chosen, Trace) else chosen)
        return result

    def _choose(self, call: Signature, memories: list[Memory], arguments: Arguments) -> Recording | Trace:
        """A recording that suits the places of the arguments, made now if need be."""
        arrays, trace = call.arrays, None
        recording = self._recordings.get(call.key)
        offsets = call.offsets if recording is None else placement.compact_offsets(arrays, recording.offsets)
        if recording is None or offsets != recording.offsets:
            trace = self._trace(call.key, arguments, arrays, offsets, (None,) * len(arrays))
            recording = trace.recording
        pins = recording.pins(arrays, memories)
        if not any(pins):
            return trace or recording
        key = call.key, pins
        offsets = [pin.offset if pin else offset for pin, offset in zip(pins, offsets, strict=True)]
        return self._recordings.get(key) or self._trace(key, arguments, arrays, offsets, pins)

    def _trace(
        self, key: Hashable, arguments: Arguments, arrays: list[Array], offsets: list[int], pins: Pins
    ) -> Trace:
        self._count_trace(*arguments)
        named = signature.named_leaves(*arguments)
        captures = Captures(self._function, named)
        trace = Trace(self._function, arguments, arrays, offsets, pins)
        if trace.error is None:
            for old in list(self._recordings)[: -MOST_RECORDINGS + 1]:
                self._forget(old)
            self._recordings[key] = trace.recording
            if captures.narrow(self._function, named, trace.recording.launches.held):
                self._captures[key] = captures
            forget = functools.partial(_forget_weakly, weakref.ref(self), key)
            self._watchers[key] = [
                weakref.ref(x, forget) for _, x in named if signature.is_known_by_identity(x)
            ]
        return trace

    def _forget(self, key: Hashable) -> None:
        self._recordings.pop(key, None)
        self._watchers.pop(key, None)
        self._captures.pop(key, None)

    def _check_captures(self, key: Hashable, arguments: Arguments) -> None:
        captures = self._captures.get(key)
        if captures and (name := captures.rebound(self._function, signature.named_leaves(*arguments))):
            self._captures.pop(key, None)
            warnings.warn(
                f"fs.jit: {name} has been rebound, which a replay of {self._name} neither sees nor repeats. "
                "Pass what changes as an argument and return its new value, "
                "or write into the old array with x[...] = value.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _count_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._traces += 1
        before = self._latest
        if before is None:
            return
        self._latest = now = signature.describe(args, kwargs)
        if self._traces < MANY_RECORDINGS or 4 * self._traces <= self._calls:
            return
        self._latest = None
        changes = (
            f"{name} went from {before[name]} to {new}"
            for name, new in now.items()
            if before.get(name, new) != new
        )
        change = next(changes, "the arguments' structure, strides, aliasing or identity changed")
        warnings.warn(
            f"fs.jit has recorded {self._name} {self._traces} times "
            f"in {self._calls} calls. This time {change}. "
            "Pass a 0-d array for a number that changes, and pad arrays to a few shapes.",
            RuntimeWarning,
            stacklevel=5,
        )


def _write_back(call: Signature, recording: Recording) -> None:
    """An argument on the host gets what the function wrote to its copy."""
    for number in recording.written:
        if number in call.uploaded and not base_of(call.arrays[number]._value).exposed:
            np.asarray(call.uploaded[number])[...] = np.asarray(call.arrays[number])


def _forget_weakly(function: weakref.ref[Jitted], key: Hashable, _: object) -> None:
    if jitted := function():
        jitted._forget(key)


def _must_run_inline(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if threading.get_ident() in boundary.active or autodiff.is_under_grad():
        return True
    return autodiff.is_tracked(*_trees.flatten((args, kwargs))[0])
