"""The one FIFO of a device's work that could not be handed to the driver at once.

An operation waits here if something slow must come first (its `Gate`) or its queue is nearly full, and so
does everything after it, which keeps the order of submission. A helper thread does the waiting. Entries hold
addresses rather than memory, so blocks are reused in a backlog just as they are in a driver's queue.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from fusile._runtime.faults import Check
from fusile._runtime.protocol import Action
from fusile._runtime.waiting import submitting
from fusile._runtime.workers import Workers

if TYPE_CHECKING:
    from fusile._runtime.engine import Engine
    from fusile._runtime.lanes import Lane

MAX_ENTRIES = 16384
MAX_HOST_BYTES = 2 << 30
#: The helper pauses this often. Locks are not fair, so it would otherwise keep an event loop from the lock.
TURN_SECONDS = 0.001


class Gate:
    """Slow preparation. The operation that opens a gate also runs on the helper thread, outside any lock."""

    def __init__(self, prepare: Callable[[], object] = lambda: None) -> None:
        self._prepare = prepare
        self.is_open = False

    def open(self) -> None:
        self._prepare()
        self.is_open = True


class _Deferred(NamedTuple):
    lane: Lane
    ticket: int  #: 0 for fences and waits, which must get through to a full queue
    action: Action
    gate: Gate | None
    check: Check | None


class Backlog:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._helper = Workers("backlog", 1)
        self._helper_called = False
        self._head_taken = False
        self._next_pause = 0.0
        self.entries: deque[_Deferred] = deque()
        self.host_bytes = 0  #: the size of the host arrays that wait here to be uploaded

    def admits(self, lane: Lane, gate: Gate | None) -> bool:
        """Whether the operation with the lane's latest ticket can go straight to the driver."""
        if not self.entries:
            return self._is_ready(lane, lane.issued, gate)
        # A busy caller keeps the GIL from the helper thread, so the caller runs a few entries itself.
        for _ in range(3):
            if not (self.entries and self._run_head_if_ready()):
                break
        return not self.entries and self._is_ready(lane, lane.issued, gate)

    def defer(self, lane: Lane, ticket: int, action: Action, gate: Gate | None, check: Check | None) -> None:
        self._engine.diverted = True
        if not self._helper_called:
            self._helper.submit(self._drain)
            self._helper_called = True
        self.entries.append(_Deferred(lane, ticket, action, gate, check))

    def send(self, lane: Lane, action: Action) -> None:
        """Runs one of the runtime's own small actions, in its turn."""
        if self.entries:
            self.defer(lane, 0, action, None, None)
        else:
            action(lane.queue)

    def forget_helper(self) -> None:
        """For a forked child, which has none."""
        self._helper_called = False

    def hold_back_caller(self) -> None:
        """Blocks while the backlog is past its bounds. The engine's lock is not held."""
        if len(self.entries) > MAX_ENTRIES or self.host_bytes > MAX_HOST_BYTES:
            submitting.outside(self._wait_for_room)

    def _wait_for_room(self) -> None:
        while len(self.entries) > MAX_ENTRIES // 2 or self.host_bytes > MAX_HOST_BYTES:
            time.sleep(0.001)

    def wait_for_idle_device(self) -> None:
        """For a gate: waits for all that the driver has been given, which cannot grow meanwhile."""
        for lane in list(self._engine.lanes):
            if lane.finished < lane.issued:
                event = lane.queue.record()
                while not lane.queue.poll(event, 0):
                    self._engine.raise_if_lost()
                    time.sleep(0.0002)

    def _is_ready(self, lane: Lane, ticket: int, gate: Gate | None) -> bool:
        if gate is not None and not gate.is_open:
            return False
        depth = self._engine.backend.queue_depth
        if ticket - lane.finished > depth:
            lane.catch_up()
        return ticket - lane.finished <= depth or self._engine.failure is not None

    def _run_head_if_ready(self) -> bool:
        entry = self.entries[0]
        if self._head_taken or not self._is_ready(entry.lane, entry.ticket, entry.gate):
            return False
        self._head_taken = True
        try:
            self._run(entry)
        except BaseException:
            # There is no telling whether the action ran. The runtime's own actions can run twice.
            self._head_taken = False
            if entry.check is not None:
                self._pop()
                if entry.check.open:
                    entry.check.fail(RuntimeError("an operation was interrupted on its way to the device"))
            raise
        self._pop()
        return True

    def _run(self, entry: _Deferred) -> None:
        try:
            if entry.ticket:
                self._engine.raise_if_lost()
            if entry.gate is not None and not entry.gate.is_open:
                entry.gate.open()
            entry.action(entry.lane.queue)
        except Exception as error:
            if entry.check is None or self._engine.failure is not None:
                self._engine.lose(error)
            else:
                entry.check.fail(error)
                return
        if entry.check is not None:
            entry.check.settle()

    def _pop(self) -> None:
        self.entries.popleft()
        self._head_taken = False
        self._engine.diverted = bool(self.entries) or self._engine.failure is not None

    def _drain(self) -> None:
        self._next_pause = time.monotonic() + TURN_SECONDS
        while not Workers.stopped and self._step():
            if time.monotonic() > self._next_pause:
                time.sleep(TURN_SECONDS / 10)
                self._next_pause = time.monotonic() + TURN_SECONDS

    def _step(self) -> bool:
        lock = self._engine.lock
        with lock:
            if not self.entries:
                self._helper_called = False
                return False
            if self._run_head_if_ready():
                return True
            entry = self.entries[0]
            full = not self._is_ready(entry.lane, entry.ticket, None)
            oldest = entry.lane.fences[0] if full else None
            self._head_taken = not full

        if oldest is not None:
            # Hundreds of operations are queued, so there is no hurry, and no need to spin.
            time.sleep(0.0002)
            oldest.poll(0)
        else:
            self._run(entry)
            self._next_pause = time.monotonic() + TURN_SECONDS  # the lock was free meanwhile
            with lock:
                self._pop()
        return True
