"""The decorator: choosing between running inline, replaying, recording and running plain."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from fusile import _trees
from fusile._backends import device_table
from fusile._core import batching
from fusile._core import taping as autodiff
from fusile._core.array import Array
from fusile._frames import warn_at_users_line
from fusile._fusion import boundary, members
from fusile._native import check, is_same
from fusile._runtime import recorder
from fusile._runtime.engine import tf32_is_allowed
from fusile._runtime.interrupts import interruptibly, uninterrupted
from fusile._stored_names import importable_name
from fusile._transforms.jit import placement
from fusile._transforms.jit.arguments import Replaced, Uploaded
from fusile._transforms.jit.guards import Guards
from fusile._transforms.jit.recording import FAILED, MISFIT, Recording
from fusile._transforms.jit.snapshot import Unreplayable
from fusile._transforms.jit.tracing import Roots, Trace

_P = ParamSpec("_P")
_R = TypeVar("_R")

MOST_VARIANTS = 256

#: Beyond these, a function earns its recordings: see `Variants.may_record`.
FREE_RECORDINGS = 9

#: How long a call waits for another thread's recording, which might itself be waiting for this call.
PATIENCE_SECONDS = 5


def jit(f: Callable[_P, _R], /) -> Callable[_P, _R]:
    """`f`, replayed without running its Python whenever that is known to give the same.

    A call replays a recording if the arguments, and the variables, attributes and items that `f` read, are as
    they were. Arrays may be others of the same shape, strides, dtype and device, so keep a number that
    changes in a 0-d array. Writes to arrays and assignments of arrays are replayed, and `fs.random` advances.
    A function with other state or effects runs plain, and warns once. Reading an array on the host raises.
    Under `grad` or `jit`, `f` runs inline.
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
        self._variants = Variants(function)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jitted {self._variants.function!r}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Recordings stay behind."""
        return importable_name(self) or (jit, (self._variants.function,))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        variants = self._variants
        is_transformed = boundary.active or autodiff.tapes or members.opened or members.within.batches
        if is_transformed and _must_run_inline(args, kwargs):
            return variants.function(*args, **kwargs)
        roots = variants.function, args, kwargs, device_table.device(None), tf32_is_allowed.get(), ()
        for guards, recording, _ in variants.known:
            if recording and type(values := check(guards.list, roots)) is list:
                result = recording.replay(values, values)
                if result is not MISFIT:
                    variants.replays += 1
                    return _run_plain(*roots[:3]) if result is FAILED else result
        result = variants.call(roots, Uploaded(roots))
        return _run_plain(*roots[:3]) if result is FAILED else result


class Variant(NamedTuple):
    """What to do with the calls that pass the guards. With no recording, they run plain."""

    guards: Guards
    recording: Recording | None
    #: Why one call could not be replayed, where the next may fare better and so is recorded too.
    doubt: Unreplayable | None = None


class Variants:
    """All that is known of a function, and the way through it when no recording fits at first sight."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.known: tuple[Variant, ...] = ()  #: the latest first
        self.replays = self._misses = self._recordings = 0
        self._name = getattr(function, "__name__", type(function).__name__)
        self._has_warned = False
        #: What a recording stores has no memory until it has run, so other calls must not start meanwhile.
        self._turn = threading.Lock()

    def may_record(self) -> bool:
        """Replays pay for recordings. A function that gets none is still tried again, ever more seldom."""
        return self._recordings < FREE_RECORDINGS + self.replays // 4 + math.isqrt(self._misses) // 4

    def call(self, roots: Roots, uploaded: Uploaded, may_stand_in: bool = True) -> Any:
        """The function's result, or FAILED if it is still to run plain."""
        if self._turn.locked() and not self._await_turn():
            return FAILED

        known, doubtful, slices = self.known, None, []
        for variant in known:
            values = check(variant.guards.list, uploaded.roots)
            if isinstance(values, int) and uploaded.pairs and not variant.recording:
                values = check(variant.guards.list, roots)
            if isinstance(values, int):
                continue
            if variant.doubt:
                doubtful = variant
            elif variant.recording is None:
                return FAILED
            elif (result := uploaded.replay(variant.recording, values)) is not MISFIT:
                self.replays += 1
                return result
            elif may_stand_in:
                slices = variant.recording.slices(values)

        self._misses += 1
        if not self.may_record():
            if not self._has_warned:
                self._warn_of_recordings(uploaded.roots)
            return FAILED
        with self._turn:
            if self.known is known and not (slices and self._record_for_copies(uploaded, slices)):
                if not uploaded.pairs:
                    return self._record(roots, doubtful)
                if (result := self._record_for_uploads(roots, uploaded, doubtful)) is not MISFIT:
                    return result
        return self.call(roots, uploaded, may_stand_in and not slices)

    @uninterrupted
    def _await_turn(self) -> bool:
        if is_free := self._turn.acquire(timeout=PATIENCE_SECONDS):
            self._turn.release()
        return is_free

    @uninterrupted
    def _record(self, roots: Roots, doubtful: Variant | None) -> Any:
        return self._run(Trace(roots, interruptibly), doubtful)

    def _run(self, trace: Trace, doubtful: Variant | None) -> Any:
        result = trace.run()
        self._learn(trace, trace.refusal, doubtful)
        return FAILED if trace.has_failed() else result

    def _learn(self, trace: Trace, refusal: Unreplayable | None, doubtful: Variant | None) -> None:
        guards = trace.snapshot.freeze()
        if refusal is None or trace.makes_state():
            self._keep(Variant(guards, None if refusal else trace.recording, refusal), doubtful)
        elif doubtful is None and (trace.changes or refusal.may_pass):
            self._keep(Variant(guards.without(trace.changes), None, refusal), None)
        else:
            self._keep(Variant(guards.without(trace.changes), None), doubtful)
            self._warn_of_refusal(refusal)

    @uninterrupted
    def _record_for_uploads(self, roots: Roots, uploaded: Uploaded, doubtful: Variant | None) -> Any:
        """The function's result, FAILED, or MISFIT if it has left a recording for the call to replay.

        A trace with the caller's NumPy arrays comes first. It stands unless all that it did can be undone.
        Another library's array gets no such trace, since its methods cannot be followed.
        """
        own, hosts = None, [host for host, _ in uploaded.hosts]
        if all(isinstance(old, np.ndarray) for old, new in uploaded.pairs if type(new) is Array):
            own = Trace(roots, interruptibly, hosts)
            if own.refusal or not own.can_undo or _is_interrupt(own.error):
                return self._run(own, doubtful)
            own.undo()

        before = uploaded.traces_of_use()
        copied = Trace(uploaded.roots, interruptibly, [upload for _, upload in uploaded.hosts])
        did_the_same = own is not None and not own.error and own.lines == copied.lines
        if copied.has_launched or not (copied.can_undo or did_the_same) or _is_interrupt(copied.error):
            result, is_written = self._run(copied, doubtful), bool(copied.written)
            del copied
            if is_written or not is_same(uploaded.traces_of_use(), before):
                raise RuntimeError(
                    f"fs.jit: {self._name} cannot be replayed, and has kept or changed the copy that it got "
                    "of another library's array. Move the arguments with fs.to_device first."
                )
            return result
        copied.undo()
        if own:
            own.undo()  # the function may have written to a NumPy argument by another name
        if copied.error and (own is None or own.error):
            return FAILED
        refusal = copied.refusal
        if not refusal and (reason := uploaded.difference(own, copied)):
            # A write shows only if it changes a value, so the next call may compare better.
            refusal = Unreplayable(f"{reason}. Use fs.asarray on that", copied.snapshot.line, may_pass=True)
        self._learn(copied, refusal, doubtful)
        return FAILED if refusal else MISFIT

    @uninterrupted
    def _record_for_copies(self, uploaded: Uploaded, slices: list[Any]) -> bool:
        """Records with stand-ins for slices among the arguments, and undoes it. Says whether there were any.

        The guards of another recording hold, so the function is known to do nothing that cannot be undone.
        """
        roots = Replaced(uploaded.roots, [(x, placement.stand_in(x)) for x in slices]).roots
        if roots[1] is uploaded.roots[1] and roots[2] is uploaded.roots[2]:
            return False
        trace = Trace(roots, operator.call, [upload for _, upload in uploaded.hosts], may_launch=False)
        trace.undo()
        if trace.recording:
            self._keep(Variant(trace.snapshot.freeze(), trace.recording), None)
        return True

    def _keep(self, variant: Variant, outdated: Variant | None) -> None:
        self._recordings += 1
        self.known = (variant, *[each for each in self.known if each is not outdated])[:MOST_VARIANTS]

    def _warn_of_refusal(self, refusal: Unreplayable) -> None:
        self._warn(f"fs.jit runs {self._name} plain, because {refusal.reason}.\n{refusal.line}")

    def _warn_of_recordings(self, roots: Roots) -> None:
        guards, _, doubt = self.known[0]
        if doubt:
            return self._warn_of_refusal(doubt)
        change, line = guards.difference(roots) or ("a slice moved, or arrays shared memory in a new way", "")
        self._warn(
            f"fs.jit has recorded {self._name} {self._recordings} times for {self.replays} replays, "
            f"so calls that fit no recording run plain. This time {change}. "
            f"Pass a 0-d array for a number that changes, and pad arrays to a few shapes.\n{line}".rstrip()
        )

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_at_users_line(message)


def _run_plain(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Whether a host read raises must not depend on whether the call happens to be recorded."""
    with recorder.running_plain():
        return function(*args, **kwargs)


def _is_interrupt(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, Exception)


def _must_run_inline(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if threading.get_ident() in boundary.active or autodiff.is_under_grad() or members.within.batches:
        return True
    arrays = [leaf for leaf in _trees.leaves_of((args, kwargs)) if type(leaf) is Array]
    return autodiff.is_tracked(*arrays) or any(map(batching.is_member, arrays))
