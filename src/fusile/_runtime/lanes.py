"""Lanes: the in-order queues of one device, which streams borrow.

Each operation on a lane takes the next ticket. A fence is a driver's event that covers the tickets up to its
own; fences are placed when somebody waits, and at intervals so that progress is always known. All that
changes a lane happens under its engine's lock. `_native/runtime/fences.c` places, polls and retires fences.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fusile import _native
from fusile._native import FENCE_INTERVAL, stream_stack
from fusile._runtime.faults import RECORD_WORDS, Check, FaultBuffer, GraphFaults
from fusile._runtime.interrupts import uninterrupted
from fusile._runtime.protocol import Queue
from fusile._runtime.waiting import Waitable
from fusile._runtime.workers import Signal

if TYPE_CHECKING:
    from fusile._runtime.engine import Engine
    from fusile._runtime.programs import Program

#: A stream's uploads may run ahead of its device by at most twice this many bytes.
STRETCH_BYTES = 64 << 20


class Fence(_native.Fence, Waitable):
    """A point in a lane. It also ends when the device is lost, so look at `engine.failure` after waiting."""

    __slots__ = ()

    def wait(self) -> None:
        """The whole of a wait that can meet no fault."""
        self.block()
        if self.lane.engine.has_chores:
            self._conclude()

    async def _wait_later(self) -> None:
        await self.suspend()
        if self.lane.engine.has_chores:
            self._conclude()

    def _conclude(self) -> None:
        self.lane.engine.raise_if_lost()
        self.lane.engine.allocator.trim()

    def send(self) -> None:
        """The C calls it for a fence that has fault records to fetch, or may have to join the backlog."""
        backlog = self.lane.engine.backlog
        if backlog.entries:
            self.sent = Signal()
        backlog.send(self.lane, self._record)

    def _record(self, queue: Queue) -> None:
        try:
            if self.fault_buffer is not None:
                queue.download(self.fault_buffer.handle, 0, self.fault_buffer.copy)
            self.event = queue.record()
        except Exception as error:
            self.lane.engine.lose(error)
        if self.sent is not None:
            self.sent.set()

    def settle(self) -> None:
        """The C calls it before it retires a fence that has fault records."""
        fault_buffer, self.fault_buffer = self.fault_buffer, None
        if fault_buffer is not None:
            fault_buffer.settle()
            self.lane.engine.spare_fault_buffers.append(fault_buffer)
        for kept in self.kept or ():
            if type(kept) is GraphFaults:
                kept.settle()

    @uninterrupted
    def notify(self, mailbox: _native.Mailbox, token: int) -> None:
        def hand_over() -> None:
            if self.event is None or self.lane.engine.failure is not None:
                mailbox.post(token)
            else:
                self.lane.queue.notify(self.event, self.ticket, mailbox, token)

        if self.sent is None:
            hand_over()
        else:
            self.sent.then(hand_over)

    def abort(self, status: int) -> None:
        self.lane.engine.lose(self.lane.queue.error("waiting for an event", status))


class Lane(_native.Lane):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, engine.backend.new_queue(), Fence)
        self.borrowers = 0

    def order(self, reads: list[_native.Memory], writes: list[_native.Memory]) -> None:
        """Issues a ticket, after making this lane wait for the other lanes' conflicting uses."""
        while conflict := self.claim(reads, writes):
            other, ticket = conflict
            fence = other.fence(ticket)
            self._follow(fence)
            self.note_following(other, fence.ticket)

    def _follow(self, fence: Fence) -> None:
        self.engine.backlog.send(self, lambda queue: queue.follow(fence.lane.queue, fence.event))

    def pace(self) -> None:
        """The warm path calls it when a fence is due. If the queue is full, its launch is deferred."""
        with self.engine.lock:
            if 0 < self.limit <= self.issued and self.engine.backlog.admits(self, None):
                self.fence()

    def catch_up(self) -> None:
        """Retires the fences that have passed, without waiting."""
        with self.engine.lock:
            if len(self.fences) > 1 and self.fences[-1].event is not None:
                self.fences[-1].poll(0)  # often all have
            while self.fences and self.engine.failure is None and self.fences[0].poll(0):
                pass

    def take_record(self, program: Program, check: Check | None = None) -> tuple[Check, int, int]:
        """For the next launch, which can fault: its check, an address, and its first word there."""
        fault_buffer = self.fault_buffer or self._new_fault_buffer()
        check = check or Check(stream_stack()[-1]._checks)
        fault_buffer.entries.append((check, program.faults))
        return check, fault_buffer.address, RECORD_WORDS * (len(fault_buffer.entries) - 1)

    def return_record(self) -> None:
        """The launch was not made after all."""
        assert self.fault_buffer is not None
        self.fault_buffer.entries.pop()[0].settle()

    def _new_fault_buffer(self) -> FaultBuffer:
        """A fence comes within FENCE_INTERVAL launches and one run, so none can overflow."""
        spares = self.engine.spare_fault_buffers
        fault_buffer = (
            spares.pop() if spares else FaultBuffer(self.engine, FENCE_INTERVAL + _native.LONGEST_RUN)
        )
        if not fault_buffer.is_zero:
            self.engine.backlog.send(self, fault_buffer.zero)
        self.fault_buffer = fault_buffer
        return fault_buffer


class InputThrottle:
    """Keeps a stream that is fed faster than its device works from piling up inputs."""

    __slots__ = ("_fence", "_nbytes")

    def __init__(self) -> None:
        self._nbytes = 0
        self._fence: Fence | None = None  # where the present stretch began

    def take_in(self, lane: Lane, nbytes: int) -> Fence | None:
        """Counts an input. At the end of a stretch, gives the fence to wait for."""
        self._nbytes += nbytes
        if self._nbytes < STRETCH_BYTES:
            return None
        earlier, self._fence, self._nbytes = self._fence, lane.fence(), 0
        return earlier


def borrow_lane(engine: Engine) -> Lane:
    """An idle lane if there is one or room for one. Past that, streams share lanes. The lock is held."""
    engine.raise_if_lost()
    lane = _idle_lane(engine) or min(engine.lanes, key=_load)
    lane.borrowers += 1
    return lane


def _idle_lane(engine: Engine) -> Lane | None:
    for lane in engine.lanes:
        if not lane.borrowers and lane.finished == lane.issued:
            return lane
    # A lane whose last stream never waited may be idle without knowing it, so ask the driver.
    for lane in engine.lanes:
        if not lane.borrowers and lane.fence().poll(0):
            return lane
    if len(engine.lanes) == _native.MAX_LANES:
        return None
    engine.lanes.append(Lane(engine))
    return engine.lanes[-1]


def _load(lane: Lane) -> tuple[int, int]:
    return lane.borrowers, lane.issued - lane.finished
