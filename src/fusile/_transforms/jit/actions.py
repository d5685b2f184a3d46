"""Recorded steps as operations on a queue, for a graph to capture or for the host to repeat.

A loop counts as one operation of its stream. Within a graph the device tests its condition. Otherwise the
backlog's thread does, so that the caller goes on meanwhile. A fault ends it, as it would a plain loop: a
value that is wrong might never pass the test.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fusile._compiler.ir import FaultSite
from fusile._errors import DeviceError, KernelError
from fusile._native import Memory, pick
from fusile._runtime.backlog import TURN_SECONDS, Gate
from fusile._runtime.engine import Engine
from fusile._runtime.faults import RECORD_WORDS, GraphFaults
from fusile._runtime.profiling import Label
from fusile._runtime.protocol import Action, Bytes, Graph, Queue, Repeat, Routine, Turn
from fusile._runtime.recorder import KernelCall
from fusile._runtime.streams import current_stream
from fusile._runtime.waiting import SLICE_SECONDS
from fusile._transforms.jit.steps import Link, Loop, Work, within

RECORD_BYTES = 4 * RECORD_WORDS

MOST_GRAPHS = 16  #: of one loop
#: Another thread's wait for the whole device spoils a capture too, so one failure says little about the loop.
MOST_FAILED_CAPTURES = 3


class Place(NamedTuple):
    """A memory as a launch takes it, and as a routine does."""

    address: int
    handle: Any
    nbytes: int


def fault_sites(works: Sequence[Work]) -> list[Sequence[FaultSite]]:
    """Those of each kernel that can fault. Any fault may end a loop early, and so spoils its results."""
    found = [
        work.program.faults for work in within(works) if type(work) is KernelCall and work.program.faults
    ]
    if Loop in map(type, works):
        return [[partial(_spoiling, site) for site in sites] for sites in found]
    return [*found]


def _spoiling(site: FaultSite, details: Sequence[int]) -> Exception:
    error = site(details)
    if isinstance(error, KernelError):
        error.only_dropped_a_write = False
    return error


def fault_report(engine: Engine, sites: Sequence[Sequence[FaultSite]]) -> GraphFaults | None:
    return GraphFaults(*_host_bytes(engine, RECORD_BYTES * len(sites)), sites) if sites else None


def _host_bytes(engine: Engine, nbytes: int) -> tuple[Bytes, object]:
    """Zeros that a copy can use, and their owner."""
    pinned = engine.staging.take(nbytes, grow=True)
    host = np.empty(nbytes, np.uint8) if pinned is None else pinned.array
    host.fill(0)
    return host, pinned


class Actions:
    """Makes the action of each step in turn. Kernels that can fault take the records one after another."""

    def __init__(
        self, records: int, repeat: Repeat | None, guard: Callable[[Any], Any] | None = None
    ) -> None:
        """`guard` wraps each call of a library."""
        self._records, self._taken = records, 0
        self._repeat = repeat
        self._guard = guard

    def of(self, work: Work, places: list[Place]) -> Action:
        if type(work) is Loop:
            body = [self.of(inner, pick(places, operands)) for inner, operands in work.steps]
            assert self._repeat is not None
            return partial(self._repeat, body, places[0].handle, self._records, self._taken)
        if isinstance(work, KernelCall | Link):
            program, grid, group = work[:3]
            buffers, scalars = self._arguments(work.calls if isinstance(work, Link) else [work], places)
            brief = sum(place.nbytes for place in places) < program.brief_bytes
            return lambda queue: queue.launch(program.address, grid, group, buffers, scalars, brief)
        assert type(work) is Routine
        handles = [place.handle for place in places]
        if work.enqueues:
            return lambda queue: work.run(queue, *handles)
        run = self._guard(work.run) if self._guard else work.run
        return lambda queue: queue.call(lambda: run(queue, *handles), work.brief)

    def _arguments(self, calls: list[KernelCall], places: list[Place]) -> tuple[list[int], bytes]:
        addresses, scalars = (place.address for place in places), b""
        buffers: list[int] = []
        for call in calls:
            buffers += islice(addresses, len(call.program.outline.writes))
            scalars += bytes(-len(scalars) % 8) + call.scalars
            if call.program.faults:
                buffers.append(self._records)
                scalars += struct.pack("I", RECORD_WORDS * self._taken)
                self._taken += 1
        return buffers, scalars


def unless_spoiled(engine: Engine, reads: Iterable[Memory], action: Action) -> tuple[Action, Gate | None]:
    """For an action with a loop: it waits to learn whether its inputs are sound, and does nothing if not."""
    doubtful = [memory for memory in reads if memory.mark and (memory.mark.open or memory.mark.fault)]
    if not doubtful:
        return action, None
    marks = [memory.mark for memory in doubtful if memory.mark]
    fences = [write[0].fence(write[1]) for memory in doubtful if (write := memory.pending_write)]

    def learn() -> None:
        for fence in fences:
            fence.block()
        engine.catch_up()

    def run(queue: Queue) -> None:
        if not any(mark.fault for mark in marks):
            action(queue)

    return run, Gate(learn)


def run_loop(
    engine: Engine, loop: Loop, operands: list[Memory], reads: list[Memory], writes: list[Memory]
) -> None:
    """Puts a loop on the current stream, where the function around it has no graph."""
    sites = fault_sites([loop])
    report, records = fault_report(engine, sites), engine.allocate(RECORD_BYTES * max(len(sites), 1))
    places = [Place(memory.address, memory.handle, memory.nbytes) for memory in (records, *operands)]
    stream, driver = current_stream(), _Driver(engine, loop, places, report)
    driver.capture(stream._lanes[engine].queue)
    action, gate = unless_spoiled(engine, reads, driver.run)
    engine.submit(
        stream,
        Label("while_loop", sum(memory.nbytes for memory in operands)),
        action,
        reads,
        [*writes, records],
        gate=gate or (None if driver.is_ready else Gate()),
        keep=report,
        checker=report.attach if report else None,
    )


class _Driver:
    """One run of a loop: as a graph of its own, or else step by step."""

    def __init__(self, engine: Engine, loop: Loop, places: list[Place], report: GraphFaults | None) -> None:
        self._engine, self._loop, self._report = engine, loop, report
        self._records, *self._places = places
        self._flag, self._flags_owner = _host_bytes(engine, 1)
        self._graph: Graph | None = None
        self._key: Hashable = None
        self.is_ready = False  #: it has an earlier run's graph, and so nothing slow to do
        self._errors: list[Exception] = []

    def capture(self, queue: Queue) -> None:
        """Within the call, since any library's wait for the whole device would fail meanwhile."""
        engine, loop, maker = self._engine, self._loop, self._engine.backend.graph_maker
        if maker is None or not (loop.is_loaded and loop.fits_graph):
            return
        self._key = queue, self._records.address, *[place.address for place in self._places]
        self._graph = loop.graphs.get(self._key)
        self.is_ready = self._graph is not None
        with engine.lock:
            # Libraries take one call at a time, and any call of theirs may be such a wait.
            if self.is_ready or engine.allocator.unbacked or not engine.in_library.acquire(blocking=False):
                return
            try:
                action = Actions(self._records.address, maker.repeater()).of(loop, self._places)
                with self._trying_a_graph():
                    self._graph = maker.capture(queue, lambda queue: None, [Turn(0, None)], [action])
            finally:
                engine.in_library.release()

    def run(self, queue: Queue) -> None:
        """On the backlog's thread, unless it is ready."""
        if self._report:
            queue.upload(self._records.handle, self._report.copy)
        if self._graph and not self.is_ready:
            with self._trying_a_graph():
                self._graph.instantiate()
                self._keep(self._graph)
        if self._graph:
            self._graph.launch(queue)
            return self._fetch_faults(queue)
        self._load()
        self._next_pause = time.monotonic() + TURN_SECONDS
        with self._engine.in_library if Routine in map(type, within([self._loop])) else nullcontext():
            Actions(self._records.address, self._repeat, self._guarded).of(self._loop, self._places)(queue)
        self._loop.is_loaded = True
        if self._errors:
            raise self._errors.pop(0)

    @contextmanager
    def _trying_a_graph(self) -> Iterator[None]:
        try:
            yield
        except DeviceError:  # a library has done what the body of a graph's loop may not, such as allocate
            self._graph = None
            self._loop.failed_captures += 1
            self._loop.fits_graph = self._loop.failed_captures < MOST_FAILED_CAPTURES

    def _keep(self, graph: Graph) -> None:
        graphs, self._loop.failed_captures = self._loop.graphs, 0
        graphs[self._key] = graph
        if len(graphs) > MOST_GRAPHS:
            del graphs[next(iter(graphs))]

    def _load(self) -> None:
        for work in within([self._loop]):
            if type(work) is KernelCall and not work.program.is_open:
                work.program.open()
        if self._loop.fits_graph and (maker := self._engine.backend.graph_maker):
            maker.repeater()

    def _fetch_faults(self, queue: Queue) -> None:
        if self._report:
            queue.download(self._records.handle, 0, self._report.copy)

    def _repeat(self, body: Sequence[Action], flag: Any, records: int, count: int, queue: Queue) -> None:
        while self._goes_on(queue, flag):
            for action in body:
                action(queue)

    def _goes_on(self, queue: Queue, flag: Any) -> bool:
        queue.download(flag, 0, self._flag)
        self._fetch_faults(queue)
        event = queue.record()
        while not queue.poll(event, SLICE_SECONDS):
            self._engine.raise_if_lost()
        self._engine.raise_if_lost()
        if time.monotonic() > self._next_pause:  # brief kernels keep the GIL, which an event loop may want
            time.sleep(TURN_SECONDS / 100)
            self._next_pause = time.monotonic() + TURN_SECONDS
        return bool(self._flag[0]) and not self._errors and not (self._report and self._report.has_any())

    def _guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        """A queue may call it later, on another thread."""

        def guarded(*arguments: Any) -> None:
            try:
                function(*arguments)
            except Exception as error:
                self._errors.append(error)

        return guarded
