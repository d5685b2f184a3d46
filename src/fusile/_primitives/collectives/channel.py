"""One rank's connection to the others: it makes routines of collectives, and sees to it that none hangs.

The ranks first meet, and then move the data. A meeting that times out is the fault of its call. Data that
stops moving leaves a queue stuck in a library, so a watchdog then declares the device lost, which ends every
wait. After either, the ranks are out of step for good, and every later collective fails.
"""

from __future__ import annotations

import copy
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from fusile import _dtypes as dt
from fusile._backends.mpi import Ranks
from fusile._core import arguments, filling
from fusile._errors import DeviceError
from fusile._native import running_loop
from fusile._primitives.collectives.agreement import Call, Meeting, ticket
from fusile._runtime import Engine, Stream
from fusile._runtime.backlog import Gate
from fusile._runtime.protocol import Carrier, Collective, Queue, Routine

#: A caller waits this long for the other ranks, which mostly spares the launches after it the backlog.
PATIENCE_SECONDS, PATIENCE_OF_A_LOOP = 5e-3, 50e-6
WATCH_SECONDS = 0.1


@dataclass(slots=True)
class _Flight:
    """Data that is under way."""

    title: str
    has_landed: Callable[[], bool] = lambda: False


class Channel:
    def __init__(self, ranks: Ranks, engine: Engine, timeout: float) -> None:
        self.ranks, self.rank, self.size, self.timeout = ranks, ranks.rank, ranks.size, timeout
        self.failure: DeviceError | None = None
        self._begun: tuple[Collective | None, Call, Meeting] | None = None  #: until its collective runs
        self._meet(Call(f"init for a device of kind {engine.device._kind}"))
        carrier = engine.backend.carrier(ranks.rank, ranks.size, ranks.share)
        self._carrier: Carrier = carrier or ranks
        #: Whose memory travels. A device with no library of its own borrows the CPU.
        self.engine = engine if carrier else arguments.engine_of("cpu")
        #: Every collective counts as a write to this, which keeps their order across streams, and shows
        #: `fs.jit` that it has an effect.
        self.turn = filling.empty(self.engine, (1,), dt.uint8)
        self._aside = Stream()
        self._connected: set[object] = set()
        self._flights: deque[_Flight] = deque()
        self._is_closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="fusile-collectives", daemon=True)
        self._watchdog.start()
        self.routine = lru_cache(maxsize=1024)(self._routine)

    def _routine(self, spec: Collective, call: Call, aside: bool) -> Routine:
        """With `aside` it has a stream of its own, so that the current one can go on computing."""
        own = ticket(call, *((spec.to, spec.source) if spec.kind == "exchange" else ()))
        # A library connects to a peer, and loads its code, when a kind and a size first come up.
        variant = spec._replace(buffers=()), frozenset((d, count.bit_length()) for d, count in spec.buffers)
        run = partial(self._run, spec, call, own, variant)
        announce = partial(self._announce, spec, call, own, variant)
        return Routine(spec.kind, run, blocks=True, announce=announce, stream=self._aside if aside else None)

    def _announce(self, spec: Collective, call: Call, own: bytes, variant: object) -> Gate | None:
        """Meets the other ranks now if that is quick, and otherwise leaves it to a thread that can wait."""
        if self.engine.backend.calls_later:
            return None
        if variant not in self._connected or self.engine.backlog.entries:  # which may hold earlier meetings
            return Gate()
        meeting = self._meeting(spec, call, own)
        patience = PATIENCE_SECONDS if running_loop() is None else PATIENCE_OF_A_LOOP
        return None if meeting.has_agreed(patience) else Gate()

    def _run(
        self, spec: Collective, call: Call, own: bytes, variant: object, queue: Queue, *handles: Any
    ) -> None:
        self._conclude(call, self._meeting(spec, call, own), self.timeout)
        self._flights.append(flight := _Flight(call.title))
        try:
            flight.has_landed = self._carrier.run(queue, spec, handles[:-1])
        except Exception as error:
            flight.has_landed = lambda: True
            raise self._fail(call.title, error) from None
        self._connected.add(variant)

    def _meet(self, call: Call, timeout: float | None = None) -> None:
        self._conclude(call, self._meeting(None, call, ticket(call)), timeout or self.timeout)

    def _meeting(self, spec: Collective | None, call: Call, own: bytes) -> Meeting:
        """An exception may end a call that has begun one. The other ranks go on to move that call's data."""
        self._raise_if_failed()
        if self._begun is None:
            self._begun = spec, call, Meeting(self.ranks, call, own)
        elif self._begun[:2] != (spec, call):
            raise self._fail(call.title, f"it left out {self._begun[1].title}, which an exception had ended")
        return self._begun[2]

    def _conclude(self, call: Call, meeting: Meeting, timeout: float) -> None:
        self._begun = None
        try:
            meeting.conclude(timeout)
        except (TimeoutError, RuntimeError) as error:  # MPI's errors are RuntimeErrors
            raise self._fail(call.title, error) from None

    # Failure, and the end

    def _fail(self, title: str, cause: object) -> DeviceError:
        self.failure = self.failure or DeviceError(
            f"{title} failed on rank {self.rank}: {cause}.\n"
            "Another rank may have died or be stuck. If it is only slow, raise world.timeout."
        )
        return copy.copy(self.failure)

    def _raise_if_failed(self) -> None:
        if self.failure is not None:
            raise copy.copy(self.failure)

    def _watch(self) -> None:
        flights, since = self._flights, time.monotonic()
        while not self._is_closed.wait(WATCH_SECONDS):
            try:
                while flights and flights[0].has_landed():
                    flights.popleft()
                    since = time.monotonic()
                if not flights:
                    since = time.monotonic()
                elif time.monotonic() - since > self.timeout + WATCH_SECONDS:
                    raise TimeoutError(f"its data did not arrive within {self.timeout:g} s")
                else:  # MPI sends only while it is called, and a rank may still lack this one's ticket
                    self.ranks.tickets.Iprobe()
            except Exception as error:
                # First, since the library lets the queue go on as if the data had come.
                self.engine.lose(self._fail(flights[0].title, error))
                self._carrier.close(abruptly=True)
                return

    def close(self) -> None:
        """Waits for all ranks to end. Any collective that they call meanwhile fails, and names this rank."""
        self.engine.drain()
        while self.failure is None and self.engine.failure is None:
            with suppress(ValueError, DeviceError):
                self._meet(Call("the end of the program"), math.inf)
                self._is_closed.set()
                self._watchdog.join()
                return self._carrier.close(abruptly=False)
        self.ranks.abort()
