"""Lanes: the in-order queues of one device, which streams borrow.

Each operation on a lane takes the next ticket. A fence is a driver's event that covers the tickets up to its
own; fences are placed when somebody waits, and at intervals so that progress is always known. All that
changes a lane happens under its engine's lock.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from fusile import _native
from fusile._native import stream_stack
from fusile._runtime.faults import RECORD_WORDS, Check, FaultBuffer, GraphFaults
from fusile._runtime.interrupts import uninterrupted
from fusile._runtime.protocol import Queue
from fusile._runtime.waiting import Waitable
from fusile._runtime.workers import Signal

if TYPE_CHECKING:
    from fusile._runtime.engine import Engine
    from fusile._runtime.programs import Program

FENCE_INTERVAL = 64
#: A stream's uploads may run ahead of its device by at most twice this many bytes.
STRETCH_BYTES = 64 << 20


class Fence(Waitable):
    """A point in a lane. It also ends when the device is lost, so look at `engine.failure` after waiting."""

    __slots__ = ("event", "fault_buffer", "kept", "lane", "sent", "ticket")

    def __init__(self, lane: Lane, fault_buffer: FaultBuffer | None, kept: list[object]) -> None:
        self.lane = lane
        self.ticket = lane.issued
        self.fault_buffer = fault_buffer
        self.kept = kept
        self.event: Any = None
        self.sent: Signal | None = None  #: set when the driver gets it, if it went into the backlog

    def record(self, queue: Queue) -> None:
        try:
            if self.fault_buffer is not None:
                queue.download(self.fault_buffer.handle, 0, self.fault_buffer.copy)
            self.event = queue.record()
        except Exception as error:
            self.lane.engine.lose(error)
        if self.sent is not None:
            self.sent.set()

    @uninterrupted
    def poll(self, seconds: float) -> bool:
        lane = self.lane
        if lane.engine.failure is not None:
            return True
        if self.event is None and self.sent is not None and not self.sent.poll(seconds):
            return False
        try:
            if self.event is not None and not lane.queue.poll(self.event, seconds):
                return False
        except Exception as error:
            lane.engine.lose(error)
            return True
        if self.event is not None and lane.finished < self.ticket:
            lane.retire(self.ticket)
        return True

    @uninterrupted
    def notify(self, mailbox: _native.Mailbox, token: int) -> None:
        def hand_over() -> None:
            if self.event is None or self.lane.engine.failure is not None:
                mailbox.post(token)
            else:
                self.lane.queue.notify(self.event, mailbox, token)

        if self.sent is None:
            hand_over()
        else:
            self.sent.then(hand_over)

    def abort(self, status: int) -> None:
        self.lane.engine.lose(self.lane.queue.error("waiting for an event", status))


class Lane(_native.Lane):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, engine.backend.new_queue())
        self.borrowers = 0
        self.fences: deque[Fence] = deque()  #: those not known to have passed
        self.kept: list[object] = []  #: what must live until the operations since the last fence have run
        self.fault_buffer: FaultBuffer | None = None
        self.last_fence = Fence(self, None, [])

    def order(self, reads: list[_native.Memory], writes: list[_native.Memory]) -> None:
        """Issues a ticket, after making this lane wait for the other lanes' conflicting uses."""
        while conflict := self.claim(reads, writes):
            other, ticket = conflict
            fence = other.fence(ticket)
            self._follow(fence)
            self.note_following(other, fence.ticket)

    def _follow(self, fence: Fence) -> None:
        self.engine.backlog.send(self, lambda queue: queue.follow(fence.lane.queue, fence.event))

    def fence(self, ticket: int | None = None) -> Fence:
        """A fence that covers the ticket, and as little more as can be. By default it covers everything."""
        with self.engine.lock:
            if ticket is not None:
                for fence in self.fences:
                    if fence.ticket >= ticket:
                        return fence
            if self.last_fence.ticket < self.issued:
                self._place_fence()
            return self.last_fence

    def _place_fence(self) -> None:
        self.limit = 0  # making the event lets other threads run, and the warm path must stay out meanwhile
        if len(self.fences) > 1:  # a program that never waits must still have its finished work retired
            self.catch_up()
        fence = Fence(self, self.fault_buffer, self.kept)
        if self.engine.backlog.entries:
            fence.sent = Signal()
        self.engine.backlog.send(self, fence.record)
        self.fences.append(fence)
        self.last_fence, self.fault_buffer, self.kept = fence, None, []
        self.reopen()

    def pace(self) -> None:
        """The warm path calls it when a fence is due. If the queue is full, its launch is deferred."""
        with self.engine.lock:
            if 0 < self.limit <= self.issued and self.engine.backlog.admits(self, None):
                self._place_fence()

    def reopen(self) -> None:
        """Lets the warm path run up to where the next fence is due."""
        self.limit = self.last_fence.ticket + FENCE_INTERVAL - 1

    def catch_up(self) -> None:
        """Retires the fences that have passed, without waiting."""
        with self.engine.lock:
            while self.fences and self.engine.failure is None and self.fences[0].poll(0):
                pass

    def retire(self, ticket: int) -> None:
        with self.engine.lock:
            while self.fences and self.fences[0].ticket <= ticket:
                fence = self.fences[0]
                fault_buffer, fence.fault_buffer = fence.fault_buffer, None
                if fault_buffer is not None:
                    fault_buffer.settle()
                    self.engine.spare_fault_buffers.append(fault_buffer)
                for kept in fence.kept:
                    if type(kept) is GraphFaults:
                        kept.settle()
                self.finished = fence.ticket
                self.fences.popleft()
                fence.kept.clear()

    def take_record(self, program: Program, check: Check | None = None) -> tuple[Check, int, int]:
        """For the next launch, which can fault: its check, an address, and its first word there."""
        fault_buffer = self.fault_buffer or self._new_fault_buffer()
        check = check or Check(stream_stack()[-1]._checks)
        fault_buffer.entries.append((check, program.kernel.faults))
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
    """An idle lane if there is one or room for one. Past that, streams share lanes."""
    with engine.lock:
        engine.raise_if_lost()
        spare = [lane for lane in engine.lanes if not lane.borrowers]
        chosen = next((lane for lane in spare if lane.finished == lane.issued), None)
        # A lane whose last stream never waited may be idle without knowing it, so ask the driver.
        chosen = chosen or next((lane for lane in spare if lane.fence().poll(0)), None)
        if chosen is None and len(engine.lanes) < _native.MAX_LANES:
            chosen = Lane(engine)
            engine.lanes.append(chosen)
        chosen = chosen or min(engine.lanes, key=lambda lane: (lane.borrowers, lane.issued - lane.finished))
        chosen.borrowers += 1
        return chosen
