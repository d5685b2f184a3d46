"""Memory that another library can use at any time.

Foreign code knows nothing of lanes or of the backlog, so an operation on `shared` memory takes its place in
that code's own order before its line returns. On the CPU that means that it has run. On CUDA it is queued
between two waits for the default stream, which is where other libraries work unless they are told otherwise.
"""

from __future__ import annotations

import time
import weakref
from collections import deque
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from fusile._errors import DeviceError
from fusile._native import Memory
from fusile._runtime.backlog import Gate
from fusile._runtime.interrupts import uninterrupted
from fusile._runtime.lanes import Lane
from fusile._runtime.protocol import Action, Queue
from fusile._runtime.streams import current_stream, wait
from fusile._runtime.waiting import submitting
from fusile._runtime.workers import Workers

if TYPE_CHECKING:
    from fusile._runtime.engine import Engine

#: CUDA's two default streams, as the driver and the exchange protocols name them.
DEFAULT_STREAM, PER_THREAD_STREAM = 1, 2

#: Waiting for every stream leaves the device idle, so one wait serves the loans that end within these bounds.
GATHERING_SECONDS, GATHERED_BYTES = 0.1, 256 << 20


def in_foreign_order(engine: Engine, action: Action) -> Action:
    if (foreign := engine.backend.foreign_streams) is None:
        return action

    def ordered(queue: Queue) -> None:
        foreign.follow_stream(queue, DEFAULT_STREAM)
        action(queue)
        foreign.precede_stream(queue, DEFAULT_STREAM)

    return ordered


def with_aliases(
    engine: Engine, reads: list[Memory], writes: list[Memory]
) -> tuple[list[Memory], list[Memory]]:
    """The accesses that order an operation. Any two pieces of shared memory may be the same bytes."""
    if not engine.backend.host_memory:  # the default stream orders them
        return reads, writes
    if any(memory.shared for memory in writes):
        return reads, [*writes, engine.all_shared]
    return [*reads, engine.all_shared], writes


def wait_for_turn(lane: Lane, deferred: bool) -> None:
    """Keeps the caller's line from returning while foreign code could get ahead of the latest operation."""
    if lane.engine.backend.host_memory:
        submitting.outside(lane.fence().block)
    elif deferred and (sent := lane.fence().sent) is not None:
        submitting.outside(sent.block)


def take_over(memory: Memory, stream: int | None) -> None:
    """Shares foreign memory, whose producer may still be at work on a CUDA stream."""
    memory.shared = True
    if stream is not None and (foreign := memory.engine.backend.foreign_streams):
        _submit_as_write(memory, lambda queue: foreign.follow_stream(queue, _any_thread(stream)))


def hand_over(memory: Memory, holder: object, stream: int | None) -> None:
    """Shares our memory with a consumer that works on a CUDA stream, and keeps `holder` while it does."""
    memory.shared = True
    foreign = memory.engine.backend.foreign_streams
    if stream is None or foreign is None:
        _submit_as_write(memory, lambda queue: None)
    else:
        _submit_as_write(memory, lambda queue: foreign.precede_stream(queue, _any_thread(stream)))
    # A fault must be raised here, since the consumer cannot be told of it later. Host memory must be ready
    # too, and `submit` has not waited for it if this runs in a finalizer, under the submitting lock.
    is_marked = memory.mark is not None and (memory.mark.open or memory.mark.fault)
    if is_marked or (memory.engine.backend.host_memory and memory.pending_write):
        wait([memory])
    if foreign:
        loan = _loans.get(holder)
        if loan is None:
            loan = _loans[holder] = _Loan(memory)
        loan.on_any_stream |= stream != DEFAULT_STREAM


def _any_thread(stream: int) -> int:
    """On the backlog's thread the per-thread stream is another one. The default stream orders them all."""
    return DEFAULT_STREAM if stream == PER_THREAD_STREAM else stream


def _submit_as_write(memory: Memory, action: Action) -> None:
    """So that it comes after all earlier uses on any lane, and before all later ones."""
    memory.engine.submit(current_stream(), None, action, [memory], [memory])


class _Loan:
    """A consumer lets go of memory while its kernels are still queued, so the pool has to wait for those."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.on_any_stream = False

    @uninterrupted
    def __del__(self) -> None:
        _ended.append((self._memory, self.on_any_stream))
        with suppress(RuntimeError):  # the interpreter is exiting
            _collector.submit(_collect)


def _collect() -> None:
    deadline = time.monotonic() + GATHERING_SECONDS
    while time.monotonic() < deadline and 0 < _bytes_on_any_stream() < GATHERED_BYTES:
        time.sleep(0.001)
    groups: dict[tuple[Engine, bool], list[Memory]] = {}
    for memory, on_any_stream in [_ended.popleft() for _ in range(len(_ended))]:
        groups.setdefault((memory.engine, on_any_stream), []).append(memory)
    for (engine, on_any_stream), memories in groups.items():
        release = partial(_release, engine, on_any_stream, memories)
        if on_any_stream:  # launches would block during this wait, so they join the backlog behind it
            engine.submit(current_stream(), None, lambda queue: None, [], [], gate=Gate(release))
        else:
            release()


def _bytes_on_any_stream() -> int:
    return sum(memory.nbytes for memory, on_any_stream in _ended.copy() if on_any_stream)


def _release(engine: Engine, on_any_stream: bool, memories: list[Memory]) -> None:
    foreign = engine.backend.foreign_streams
    assert foreign  # other devices make no loans
    try:
        foreign.wait_for_foreign_work(None if on_any_stream else DEFAULT_STREAM)
    except (DeviceError, MemoryError):  # the consumers may still be at work, so try again with the next loan
        _ended.extend([(memory, on_any_stream) for memory in memories])
    memories.clear()


_loans: weakref.WeakKeyDictionary[object, _Loan] = weakref.WeakKeyDictionary()
_ended: deque[tuple[Memory, bool]] = deque()
_collector = Workers("sharing", 1)
