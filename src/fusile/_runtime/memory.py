"""The policy around a device's pool: when to grow, when to shrink, and what to do when nothing is left.

The pool itself, with the warm path through it, is in the C extension.

An allocation is mostly made with the submitting lock held, and maybe on an event loop's thread. So when it
fails and queued work still uses the cached blocks, the caller's lane waits for that work, and not the host.
Where the driver cannot do that, a thread waits if that holds up nobody else: one with no event loop, which
can let go of the lock and start again. `fs.aio` only makes an attempt, and hands the work over to such a
thread. Any other caller gets reserved addresses, and launches wait in the backlog until those have memory.
"""

from __future__ import annotations

import gc
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from fusile._errors import OutOfMemoryError
from fusile._integers import round_up
from fusile._native import Memory, running_loop, size_class
from fusile._runtime.backlog import Gate
from fusile._runtime.interrupts import uninterrupted
from fusile._runtime.protocol import Action, Queue, Reservations
from fusile._runtime.streams import current_stream
from fusile._runtime.waiting import submitting

if TYPE_CHECKING:
    from fusile._runtime.engine import Engine
    from fusile._runtime.lanes import Lane

#: From this size it pays to ask what is left. CUDA takes up to 200 ms to refuse an allocation.
LARGE_BYTES = 64 << 20


def format_bytes(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} PiB"


def _waits_alone() -> bool:
    """Whether a wait by the holder of the submitting lock would hold up no other thread or task."""
    return submitting.can_give_up or (submitting.can_start_again and running_loop() is None)


@dataclass
class _Promise:
    """What a reserved block counts on, in bytes."""

    reachable: int
    freed_first: int
    spare: int  #: what other blocks may take meanwhile


class Allocator:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        limits = engine.limits
        #: Hosts and OpenCL drivers promise memory that they do not have, so the pool keeps count itself.
        self.capacity = limits.memory_bytes
        # A wait leaves at most this much cached: less on a host, where other programs need memory too.
        engine.threshold = limits.memory_bytes // (2 if limits.gpu else 8)
        #: Stands for all the blocks that have been given up while they were in use.
        self._heir = engine.wrap(None, 0, 0, 0)
        self._remnant_bytes = 0  # of the largest of those
        self.unbacked: dict[int, _Promise] = {}  #: the reserved blocks that have no memory yet, by address

    def allocate(self, nbytes: int, lane: Lane | None) -> Memory:
        """Memory that `lane` can write without waiting for another. With no lane, memory that is idle."""
        engine = self._engine
        if memory := self._reuse_or_trim(nbytes, lane):
            return memory
        largest = min(engine.limits.allocation_bytes, self.capacity)
        if nbytes > largest:
            raise self._refusal(nbytes, f"its largest possible array is {format_bytes(largest)}")

        # Cached memory that `trim` could not free is used by queued work, so wait for the device. That is
        # put off until the submitting lock is free, and a long replay holds the lock throughout.
        if engine.cached > 2 * engine.threshold:
            submitting.end_attempt()
            submitting.outside(self._let_device_catch_up)
        if engine.cached > 3 * engine.threshold and not self._free_in_order(lane):
            submitting.wait_first(self._let_device_catch_up)
        size = min(size_class(nbytes), largest)
        recover = partial(self._recover, nbytes, size)
        if memory := self._grow(nbytes, size) or submitting.restartably(recover, lane):
            return memory
        raise self._refusal(
            nbytes, f"arrays hold {format_bytes(engine.used)} of its {format_bytes(self.capacity)}"
        )

    def idle_at_once(self, nbytes: int) -> Memory | None:
        """Memory that is idle, if there is room for it now."""
        return self._reuse_or_trim(nbytes, None) or self._grow(nbytes, size_class(nbytes))

    def _reuse_or_trim(self, nbytes: int, lane: Lane | None) -> Memory | None:
        """A cached block. If none fits, the cache is trimmed, since the pool is about to grow."""
        engine = self._engine
        engine.raise_if_lost()
        if memory := engine.reuse(nbytes, lane):
            return memory
        engine.catch_up()
        if memory := engine.reuse(nbytes, lane):
            return memory
        self.trim()
        return None

    def _recover(self, nbytes: int, size: int, lane: Lane | None) -> Memory | None:
        """Tries each remedy that could make enough room, those that hold up other tasks last."""
        engine = self._engine
        if nbytes > engine.backend.reachable_bytes():
            return None
        for remedy in (engine.catch_up, self._wait_for_queued_work, gc.collect, self._wait_for_queued_work):
            if remedy is not gc.collect and nbytes > self._room_beside_arrays():
                continue
            remedy()
            self.release(0)
            if memory := self._grow_at_least(nbytes, size) or self._take_over(nbytes, size, lane):
                return memory
        return None

    def _wait_for_queued_work(self) -> None:
        if self._has_queued_work():
            submitting.wait_first(self._engine.drain)

    def _has_queued_work(self) -> bool:
        return not all(lane.fence().poll(0) for lane in self._engine.lanes)

    def _take_over(self, nbytes: int, size: int, lane: Lane | None) -> Memory | None:
        """Memory that queued work has yet to let go of. The lane waits for that work."""
        engine = self._engine
        with engine.lock:
            if lane is None:
                return self._exchange(nbytes, size, None)
            memory = engine.reuse_busy(nbytes) or self._exchange(nbytes, size, lane)
            if not memory and (reservations := engine.backend.reservations) and not _waits_alone():
                memory = self._reserve(reservations, nbytes, size, lane)
            if memory:
                lane.order([], [memory])
            return memory

    def _exchange(self, nbytes: int, size: int, lane: Lane | None) -> Memory | None:
        engine = self._engine
        # A driver that maps memory at once can split a busy block, but not join two. And it is slow to fail.
        piece = max(engine.largest_cached, self._remnant_bytes)
        may_fit = engine.backend.allocates_lazily or nbytes <= piece
        if not (may_fit and engine.used + nbytes <= self.capacity and self._free_in_order(lane)):
            return None
        memory = self._grow_at_least(nbytes, size, lane.queue if lane else None)
        self._remnant_bytes = piece - size if memory else 0
        return memory

    def _reserve(self, reservations: Reservations, nbytes: int, size: int, lane: Lane) -> Memory | None:
        """Addresses that the backlog's thread backs with memory, once it has freed all cached blocks."""
        engine, page = self._engine, reservations.page_bytes
        if not (page <= nbytes <= self._room_beside_arrays() and self._has_queued_work()):
            return None
        # The driver may count twice what is being freed for an earlier reservation.
        earlier = [promise.reachable for promise in list(self.unbacked.values())]
        reachable, cached = min([*earlier, engine.backend.reachable_bytes()]), engine.cached
        handles = self._bequeath(lane)
        room = reachable - reservations.give_up(handles)
        self._hold_launches_for(lane, lambda queue: engine.backend.free(handles))
        size = round_up(size if size <= min(room, self.capacity - engine.used) else nbytes, page)
        if size > room:  # the freed memory lies between blocks in use, so only the driver can tell
            return None
        handle, address = reservations.reserve(size)

        def back(queue: Queue) -> None:
            reservations.back(handle)
            del self.unbacked[address]

        self.unbacked[address] = _Promise(reachable, cached, room - size)
        engine.backlog.defer(lane, 0, back, Gate(), None)
        return engine.wrap(handle, address, nbytes, size)

    def _free_in_order(self, lane: Lane | None) -> bool:
        """Has the lane free all cached blocks after their uses, if that makes room for allocations now."""
        engine, backend = self._engine, self._engine.backend
        if lane is None:
            if not backend.host_memory:
                return False
            # An upload gets new memory beside the old meanwhile, as its snapshot does for any other device.
            lane = current_stream()._lanes[engine]
        with engine.lock:
            if engine.backlog.entries and not backend.allocates_lazily:
                return False
            if backend.reservations and backend.reservations.blocks:  # no queue can free those
                return False
            free = partial(backend.free, self._bequeath(lane))
            if backend.allocates_lazily and engine.limits.gpu:
                self._hold_launches_for(lane, free)  # its driver wants the memory as soon as it gets a launch
            else:
                engine.backlog.send(lane, free)
            return True

    def _bequeath(self, lane: Lane) -> list[Any]:
        """The handles of all cached blocks. What the lane does from now on comes after their uses."""
        handles = self._engine.evict(0, self._heir)
        lane.kept.append(handles)
        lane.order([], [self._heir])
        return handles

    def _hold_launches_for(self, lane: Lane, action: Action) -> None:
        """Later launches wait in the backlog for an action, which runs once the lane has caught up."""
        self._engine.backlog.defer(lane, 0, action, Gate(lane.fence().block), None)
        lane.order([], [self._heir])  # a new ticket, so that a wait for the lane covers the action

    def _room_beside_arrays(self) -> int:
        engine = self._engine
        rounding = 0 if engine.backend.allocates_lazily else engine.rounding
        return min(self.capacity, engine.backend.reachable_bytes() - rounding) - engine.used

    def _let_device_catch_up(self) -> None:
        self._engine.drain()
        self.trim()

    def _grow_at_least(self, nbytes: int, size: int, queue: Queue | None = None) -> Memory | None:
        return self._grow(nbytes, size, queue) or self._grow(nbytes, max(nbytes, 1), queue)

    @uninterrupted
    def _grow(self, nbytes: int, size: int, queue: Queue | None = None) -> Memory | None:
        engine, promises = self._engine, list(self.unbacked.values())
        room = self.capacity - engine.used
        if size >= LARGE_BYTES:
            room = self._room_beside_arrays() - sum(promise.freed_first for promise in promises)
        if engine.cached + size > room or any(size > promise.spare for promise in promises):
            return None
        try:
            handle, address = engine.backend.allocate(size, queue)
        except MemoryError:
            return None
        for promise in promises:
            promise.spare -= size
        return engine.wrap(handle, address, nbytes, size)

    def _refusal(self, nbytes: int, reason: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"cannot allocate {format_bytes(nbytes)} ({nbytes:,} bytes) on {self._engine.device}: {reason}.\n"
            "Drop arrays that are no longer needed, work in smaller pieces, or use a narrower dtype."
        )

    @uninterrupted
    def trim(self) -> None:
        engine = self._engine
        if handles := engine.evict(engine.threshold):
            engine.backend.free(handles)

    @uninterrupted
    def release(self, keep_bytes: int) -> None:
        self._engine.backend.free(self._engine.evict(keep_bytes))
