"""Errors that are found after their line has returned, and who gets to see them.

An operation that can fail late has a `Check`. Its outputs, and whatever is computed from them, carry a `Mark`
that settles when the checks behind it have. Marks point only forward, at what depends on them, and only
until they settle, so a loop of any length keeps no history. They are in `_native/runtime/marks.c`.
"""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from fusile._errors import KernelError
from fusile._native import Mark, joined_mark
from fusile._runtime.interrupts import Lock, uninterrupted

if TYPE_CHECKING:
    from fusile._compiler.ir import FaultSite
    from fusile._native import Memory
    from fusile._runtime.engine import Engine
    from fusile._runtime.protocol import Bytes, Queue

RECORD_WORDS = 32
MOST_KEPT_FAULTS = 64

_lock = Lock()
os.register_at_fork(after_in_child=_lock.reset)  # the thread that held it is gone
_faults: weakref.WeakSet[Fault] = weakref.WeakSet()

#: Called before a wait raises faults. Only the pending graph knows which arrays they have spoiled in place.
before_raising: list[Callable[[Collection[Fault]], None]] = []


def _spoils(error: Exception) -> bool:
    return not (isinstance(error, KernelError) and error.only_dropped_a_write)


class Fault:
    """An exception that has yet to be raised. If it is dropped unseen, it goes to `sys.unraisablehook`."""

    def __init__(self, error: Exception) -> None:
        self._error = error.with_traceback(None)
        self.spoils = _spoils(error)
        self.observed = False
        _faults.add(self)

    def observe(self) -> Exception:
        """A fresh copy of the exception, for one raise."""
        self.observed = True
        error = copy.copy(self._error)
        error.__cause__ = self._error.__cause__
        if hasattr(error, "__notes__"):
            error.__notes__ = list(error.__notes__)
        return error

    @uninterrupted
    def __del__(self) -> None:
        if not self.observed:
            raise self._error


def report_unobserved() -> None:
    """Reports the faults that are still unseen, as if they had been dropped."""
    for fault in list(_faults):
        if not fault.observed:
            Fault(fault.observe())


def pass_marks(reads: list[Memory], writes: list[Memory], own: list[Mark | None]) -> Mark | None:
    """Marks what an operation writes, given what it reads and what may go wrong in it."""
    marks: list[Mark | None] = []
    for memory in reads:
        if (mark := memory.mark) is not None:
            if mark.open or mark.fault:
                marks.append(mark)
            else:
                memory.mark = None
    mark = joined_mark(marks + own) if marks or any(own) else None
    for memory in writes:
        memory.mark = mark
    return mark


def narrower_marks(
    memories: Sequence[Memory], overwritten: int, sources: dict[int, int], sent: Mark | None, ran: Mark | None
) -> list[tuple[Memory, Mark | None]]:
    """The outputs that depend on only some marked inputs, each with its mark. See `Program.limit_sources`."""
    users_of: dict[Mark, int] = {}
    for index, mark in enumerate([*[memory.mark for memory in memories], ran]):
        if mark is not None and (mark.open or mark.fault) and not overwritten >> index & 1:
            users_of[mark] = users_of.get(mark, 0) | 1 << index
    narrower = []
    for index, own in sources.items() if users_of else ():
        marks = [mark for mark, bits in users_of.items() if bits & own]
        if len(marks) < len(users_of):
            narrower.append((memories[index], joined_mark([*marks, sent])))
    return narrower


class PendingChecks(dict["Check", None]):
    """A stream's checks that are open, or that failed and have not been raised yet, oldest first."""


class Check(Mark):
    """Whether one operation failed by itself."""

    __slots__ = ("_checks", "failure")

    def __init__(self, pending: PendingChecks) -> None:
        self.failure: Fault | None = None  #: what the stream raises, even if the outputs are sound
        self._checks = weakref.ref(pending)  # so that faults are reported as soon as their stream goes
        with _lock:
            pending[self] = None

    def fail(self, error: Exception) -> None:
        self.settle(Fault(error))

    def guard(self, function: Callable[..., None]) -> Callable[..., None]:
        """The function, made to settle this check rather than raise."""

        def guarded(*arguments: Any) -> None:
            try:
                function(*arguments)
            except Exception as error:
                self.fail(error)
            else:
                self.settle()

        return guarded

    def settle(self, fault: Fault | None = None) -> None:
        with _lock:
            self.failure = fault
            super().settle(fault if fault and fault.spoils else None)
            if fault is None:
                self.withdraw()
            elif self._is_surplus():
                fault.observed = True
                self.withdraw()

    def _is_surplus(self) -> bool:
        """A loop that fails at every step and never waits keeps only its first faults, to bound memory."""
        pending = self._checks() or ()
        first = islice(pending, MOST_KEPT_FAULTS)
        return len(pending) > MOST_KEPT_FAULTS and all(check.failure and check is not self for check in first)

    def withdraw(self) -> None:
        with _lock:
            if (pending := self._checks()) is not None:
                pending.pop(self, None)


class GraphFaults:
    """The fault records of a graph's kernels, on the host. Its lane keeps it, and settles it in the end."""

    def __init__(self, copy: Bytes, owner: object, sites: Sequence[Sequence[FaultSite]]) -> None:
        self.copy = copy
        self._sites = sites
        self._owner = owner  # of the copy's memory

    def attach(self, lane: object, check: Check) -> None:
        self._check = check

    def has_any(self) -> bool:
        return bool(self.copy.view(np.uint32)[::RECORD_WORDS].any())

    def settle(self) -> None:
        records = self.copy.view(np.uint32).reshape(-1, RECORD_WORDS)
        errors = [
            self._sites[index][claim - 1](records[index, 2:].view(np.int64).tolist())
            for index, claim in enumerate(records[:, 0].tolist())
            if claim
        ]
        self._check.settle(Fault(max(errors, key=_spoils)) if errors else None)


class FaultBuffer:
    """Zeroed records on the device, one for each launch that can fault, and their copy on the host.

    They are never freed, since freeing pinned memory waits for the device.
    """

    def __init__(self, engine: Engine, records: int) -> None:
        nbytes = 4 * RECORD_WORDS * records
        self.handle, self.address = engine.backend.allocate(nbytes)
        self._staged = engine.staging.take(nbytes, grow=True)
        self.copy = engine.backend.pin(nbytes) if self._staged is None else self._staged.array
        self.is_zero = False
        self.entries: list[tuple[Check, Sequence[FaultSite]]] = []

    def zero(self, queue: Queue) -> None:
        self.copy.fill(0)
        queue.upload(self.handle, self.copy)

    def settle(self) -> None:
        """Reads the copy, once it has arrived."""
        entries, self.entries = self.entries, []
        records = self.copy.view(np.uint32).reshape(-1, RECORD_WORDS)
        claims = records[: len(entries), 0].tolist()
        for index, ((check, sites), claim) in enumerate(zip(entries, claims, strict=True)):
            if claim:
                check.fail(sites[claim - 1](records[index, 2:].view(np.int64).tolist()))
            else:
                check.settle()
        self.is_zero = not any(claims)
