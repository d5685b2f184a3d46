"""Copies between the host and a device, and between devices.

A copy through pinned memory never blocks its caller. When none can be had, the copy may block in the driver,
so a gate sends it to the backlog's thread. `_native/graph/transfers.c` has the warm path for one small array.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fusile._native import INLINE_BYTES, Mark, Memory, PinnedLoan, copy_in_parallel
from fusile._runtime import profiling, recorder
from fusile._runtime.backlog import Gate
from fusile._runtime.interrupts import scoped, uninterrupted
from fusile._runtime.protocol import Bytes, Queue
from fusile._runtime.streams import Event, Stream, current_stream, hand_over
from fusile._runtime.waiting import submitting
from fusile._runtime.workers import Job, Workers

if TYPE_CHECKING:
    from fusile._runtime.engine import Engine

#: From this size, a snapshot for a GPU is taken by several threads.
PARALLEL_BYTES, SNAPSHOT_THREADS = 2 << 20, min(8, os.cpu_count() or 1)

_copiers = Workers("copy", 6)
forbidden = ContextVar("fusile.forbid_transfers", default=False)


@scoped
def forbid_transfers() -> Iterator[None]:
    """Makes implicit copies between the host and a device errors, such as `float(x)` or a NumPy operand."""
    token = forbidden.set(True)
    try:
        yield
    finally:
        forbidden.reset(token)


def may_read_back() -> bool:
    """Whether an implicit copy to the host would be allowed here."""
    return not forbidden.get() and not recorder.is_inside_jit()


def implicit_transfer(what: str) -> None:
    if forbidden.get():
        raise RuntimeError(
            f"{what} copies between the host and a device, inside fs.forbid_transfers().\n"
            "If the copy is meant, spell it fs.to_numpy(x) or fs.asarray(host)."
        )


def _snapshot(target: Bytes, host: NDArray[Any]) -> None:
    np.ndarray(host.shape, host.dtype, target)[...] = host


def upload(engine: Engine, host: NDArray[Any], stream: Stream) -> Memory:
    return _fill(_allocate_target(engine, stream, host.nbytes), host, stream)


def _allocate_target(engine: Engine, stream: Stream, nbytes: int) -> Memory:
    is_copied_by_queue = nbytes and not engine.backend.host_memory
    return engine.allocator.allocate(nbytes, stream._lanes[engine] if is_copied_by_queue else None)


def _fill(memory: Memory, host: NDArray[Any], stream: Stream) -> Memory:
    engine, nbytes = memory.engine, host.nbytes
    label = profiling.Label("upload", nbytes, transfer=True)
    if engine.backend.host_memory or not nbytes:
        if nbytes:
            _snapshot(memory.handle, host)
        if profiling.active:
            engine.submit(stream, label, lambda queue: None, [], [memory])
        return memory

    staged = engine.staging.take(nbytes, grow=True)
    source = np.empty(nbytes, np.uint8) if staged is None else staged.array
    if nbytes >= PARALLEL_BYTES and host.flags.c_contiguous:
        copy_in_parallel(source, host.reshape(-1).view(np.uint8), SNAPSHOT_THREADS)
    else:
        _snapshot(source, host)
    gate = None
    if staged is None:
        engine.backlog.hold_back_caller()
        gate = _CountedGate(engine, nbytes)
    handle = memory.handle
    engine.submit(
        stream,
        label,
        lambda queue: queue.upload(handle, source),
        [],
        [memory],
        gate=gate,
        keep=staged or source,
    )
    return memory


class _CountedGate(Gate):
    """While it lives, its snapshot counts against the backlog's bound."""

    @uninterrupted
    def __init__(self, engine: Engine, nbytes: int) -> None:
        super().__init__()
        self._backlog, self._nbytes = engine.backlog, min(nbytes, 1 << 30)
        self._backlog.host_bytes += self._nbytes

    @uninterrupted
    def __del__(self) -> None:
        self._backlog.host_bytes -= self._nbytes


def start_upload(engine: Engine, host: NDArray[Any]) -> Callable[[], Awaitable[Memory]]:
    """Takes the snapshot now, and gives a coroutine function that waits for the rest."""
    stream, nbytes = current_stream(), host.nbytes
    memory = submitting.attempt(partial(_allocate_target, engine, stream), nbytes)
    outcome: Memory | Job[Memory]
    if memory is None:
        outcome = hand_over(partial(upload, engine, host.copy(), stream))
    elif nbytes <= INLINE_BYTES or engine.backend.host_memory or engine.staging.has_spare(nbytes):
        outcome = _fill(memory, host, stream)
    else:  # pinning takes much longer than a second copy
        outcome = _copiers.submit(partial(_fill, memory, host.copy(), stream))
    behind = stream._throttle.take_in(stream._lanes[engine], nbytes)

    async def finish() -> Memory:
        if behind is not None:
            await behind.suspend()
        return outcome if isinstance(outcome, Memory) else await outcome.result_later()

    return finish


class _DownloadTarget(Gate):
    """Where a download arrives. As a gate, it pins memory on the backlog's thread."""

    def __init__(self, engine: Engine, nbytes: int) -> None:
        self._engine = engine
        self._nbytes = nbytes
        self.staged: PinnedLoan | None = None
        self.is_open = False
        if engine.backend.host_memory or not nbytes:
            self.array, self.is_open = np.empty(nbytes, np.uint8), True
        elif staged := engine.staging.take(nbytes, grow=False):
            self.staged, self.array, self.is_open = staged, staged.array, True

    def open(self) -> None:
        self.staged = self._engine.staging.take(self._nbytes, grow=True)
        self.array = np.empty(self._nbytes, np.uint8) if self.staged is None else self.staged.array
        self.is_open = True

    def collect(self) -> Bytes:
        return self.array if self.staged is None else self.array.copy()


def _start_download(
    stream: Stream, memory: Memory, offset: int, nbytes: int
) -> tuple[_DownloadTarget, Mark | None]:
    if offset < 0 or nbytes < 0 or (nbytes and offset + nbytes > memory.nbytes):
        raise ValueError(f"download: {nbytes} bytes at {offset} are not within {memory.nbytes} bytes")
    engine, handle = memory.engine, memory.handle
    target = _DownloadTarget(engine, nbytes)

    def copy(queue: Queue) -> None:
        if nbytes:
            queue.download(handle, offset, target.array)

    label = profiling.Label("download", nbytes, transfer=True)
    return target, engine.submit(stream, label, copy, [memory], [], gate=target, keep=target)


class Download:
    """Copies to the host, under way on the current stream. Each is of a memory, an offset and a length.

    They share one event. An event lists all that its stream has in the backlog, so one for each copy would
    take time and memory in the square of their number.
    """

    def __init__(self, *spans: tuple[Memory, int, int]) -> None:
        if spans and recorder.is_inside_jit():
            raise recorder.host_read_error("reading an array on the host")
        stream = current_stream()
        self._targets, marks, lanes = [], [], set()
        for memory, offset, nbytes in spans:
            target, mark = _start_download(stream, memory, offset, nbytes)
            self._targets.append(target)
            lanes.add(stream._lanes[memory.engine])
            if mark is not None:
                marks.append(mark)
        checks = list(stream._checks) if spans else []
        self._event = Event([lane.fence() for lane in lanes], marks, checks)

    def results(self) -> list[Bytes]:
        self._event.wait()
        return self._collect()

    async def results_later(self) -> list[Bytes]:
        await self._event._wait_later()
        if sum(target.array.nbytes for target in self._targets if target.staged) > INLINE_BYTES:
            return await _copiers.submit(self._collect).result_later()
        return self._collect()

    def _collect(self) -> list[Bytes]:
        return [target.collect() for target in self._targets]


def count_later(memory: Memory) -> Callable[[], int]:
    """Starts to copy a 64-bit count. The function waits for it, and gives 0 if a fault has spoiled it."""
    stream = current_stream()
    target, mark = _start_download(stream, memory, 0, 8)
    fence = stream._lanes[memory.engine].fence()

    def count() -> int:
        fence.block()
        is_spoiled = fence.lane.engine.failure is not None or (mark is not None and mark.fault is not None)
        return 0 if is_spoiled else int(target.array.view(np.uint64)[0])

    return count


def fetch(engine: Engine, source: Memory) -> Memory:
    """A copy of another device's memory, made directly if that device can, and this one has room now."""
    copy = source.engine.backend.peer_copy(engine.backend) if source.nbytes else None
    if copy and (memory := engine.allocator.idle_at_once(source.nbytes)):
        return _fetch_directly(memory, source, copy)
    return _fetch_through_host(engine, source)


def _fetch_directly(memory: Memory, source: Memory, copy: Callable[[Queue, Any, Any, int], None]) -> Memory:
    """The source's queue writes to memory that is idle, and the target's queue waits for that."""
    stream, engine, origin, nbytes = current_stream(), memory.engine, source.engine, source.nbytes
    handles = memory.handle, source.handle
    label = profiling.Label("peer copy", nbytes, transfer=True)
    mark = origin.submit(
        stream, label, lambda queue: copy(queue, *handles, nbytes), [source], [], keep=memory
    )
    fence = stream._lanes[origin].fence()

    def follow(queue: Queue) -> None:
        origin.raise_if_lost()
        queue.follow(fence.lane.queue, fence.event)

    def wait_for_source() -> None:
        fence.block()
        origin.catch_up()

    # The host must wait if the fence has no event yet, or if only the source's device can tell of a fault.
    gate = Gate(wait_for_source) if fence.event is None or (mark is not None and mark.open) else None
    engine.submit(stream, None, follow, [], [memory], inherits=mark, gate=gate, keep=fence)
    return memory


def _fetch_through_host(engine: Engine, source: Memory) -> Memory:
    """The backlog's thread waits for the first half."""
    stream, nbytes = current_stream(), source.nbytes
    memory = engine.allocate(nbytes)
    target, mark = _start_download(stream, source, 0, nbytes)
    origin, handle = source.engine, memory.handle
    arrival = Event([stream._lanes[origin].fence()], [], [])

    def wait_for_source() -> None:
        arrival.wait()
        origin.catch_up()

    def copy(queue: Queue) -> None:
        if nbytes:
            queue.upload(handle, target.array)

    label = profiling.Label("upload", nbytes, transfer=True)
    engine.submit(stream, label, copy, [], [memory], inherits=mark, gate=Gate(wait_for_source), keep=target)
    return memory
