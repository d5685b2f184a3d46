"""From a kernel to something that can be launched, without keeping the caller waiting.

Translating, reading binaries from disk and compiling happen on a pool of threads. The first launch of a
program passes through the backlog, which waits for them.

Whatever may launch a program holds it: a plan, a recording, a graph, an entry of the backlog. Only the
queues have bare addresses. So code that has lost its last program is unloaded once the lanes have run all
that they had been given by then. That is done ahead of the next load, which has the same need for a thread
that can wait and, on CUDA, for an idle device.
"""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fusile import _native
from fusile._runtime.backlog import Gate
from fusile._runtime.faults import Check
from fusile._runtime.interrupts import uninterrupted
from fusile._runtime.protocol import Extents, Loaded, Outline, Queue
from fusile._runtime.workers import Job, Workers

if TYPE_CHECKING:
    from fusile._compiler.ir import Kernel
    from fusile._runtime.engine import Engine
    from fusile._runtime.lanes import Lane

#: One group of a kernel with no open-ended loop gets through this much memory in some tens of microseconds.
BRIEF_BYTES = 128 << 10

compilers = Workers("compile", min(8, os.cpu_count() or 1))


class DroppedCode(NamedTuple):
    loaded: Loaded
    tickets: list[tuple[Lane, int]]  #: the last that may have launched it


class CodeLease:
    """Code stays loaded while this lives."""

    __slots__ = ("_engine", "loaded")

    def __init__(self, engine: Engine, loaded: Loaded) -> None:
        self._engine = engine
        self.loaded = loaded

    @uninterrupted
    def __del__(self) -> None:
        tickets = [(lane, lane.issued) for lane in self._engine.lanes]
        self._engine.dropped_code.append(DroppedCode(self.loaded, tickets))


def _unload_dropped_code(engine: Engine) -> None:
    dropped = engine.dropped_code
    while dropped:
        with engine.lock:
            if not dropped or not all(_has_run(*each) for each in dropped[0].tickets) or engine.failure:
                return
            loaded = dropped.popleft().loaded
        engine.backend.unload(loaded, [lane.queue for lane in engine.lanes])


def _has_run(lane: Lane, ticket: int) -> bool:
    return lane.finished >= ticket or lane.fence(ticket).poll(0)


class SharedBuild:
    """The compiled code of one source text on one device, for all the programs that have that source."""

    def __init__(self, engine: Engine, outline: Outline, source: str, key: str) -> None:
        self._engine = engine
        self._outline = outline
        self._key = key
        self.source = source
        self.job: Job[None] = Job()
        self.compile_seconds: float | None = None  #: None if it came from the disk
        self._lease: CodeLease | None = None

    def make(self) -> None:
        self._binary = self._engine.cache.read(self._key) or self._compile()
        if not self._engine.backend.loads_when_idle:
            self.load()

    def load(self) -> CodeLease:
        if self._lease is None:
            if self._engine.backend.loads_when_idle:
                # The load would wait for the running kernels anyway, but with the driver locked.
                self._engine.backlog.wait_for_idle_device()
            _unload_dropped_code(self._engine)
            toolchain = self._engine.backend.toolchain()
            try:
                loaded = toolchain.load(self._binary, self._outline)
            except Exception:
                if self.compile_seconds is not None:
                    raise
                loaded = toolchain.load(self._compile(), self._outline)  # the cached binary was bad
            self._lease, self._binary = CodeLease(self._engine, loaded), b""
        return self._lease

    def _compile(self) -> bytes:
        start = time.perf_counter()
        binary = self._engine.backend.toolchain().compile(self.source)
        self.compile_seconds = time.perf_counter() - start
        self._engine.cache.write(self._key, binary)
        return binary


class Translation(NamedTuple):
    outline: Outline
    toolchain: str  #: its identity
    source: str


class Recalled(NamedTuple):
    """Stands for a kernel that cannot fault, and that an earlier process has translated."""

    translation: Translation
    build: Callable[[], Kernel]


class Program(_native.Code, Gate):
    """A kernel on a device. Its launches wait in the backlog until it is loaded."""

    def __init__(
        self, engine: Engine, kernel: Kernel | Recalled, keep: Callable[[Translation], None] | None = None
    ) -> None:
        """`keep` is given the translation, on a helper thread, for a later process to recall."""
        self.engine = engine
        self._kernel = kernel
        self.outline = kernel.translation.outline if isinstance(kernel, Recalled) else Outline.of(kernel)
        self.faults = [] if isinstance(kernel, Recalled) else kernel.faults
        self.is_open = False
        self.can_fault = bool(self.faults)
        self.address = 0
        self.build: SharedBuild | None = None
        self.is_first = False  #: no earlier program had the same source
        self.brief_bytes = 0 if self.outline.open_ended else BRIEF_BYTES
        self.written = sum(1 << index for index, written in enumerate(self.outline.writes[:64]) if written)
        self.sources: dict[int, int] = {}
        self.job = compilers.submit(lambda: self._make(keep))

    @property
    def kernel(self) -> Kernel:
        """One that was recalled is built when it is first asked for. Threads that race get the same one."""
        while isinstance(kernel := self._kernel, Recalled):
            built = kernel.build()
            if self._kernel is kernel:
                self._kernel = built
        return kernel

    def limit_sources(self, index: int, sources: int) -> None:
        """Says that one output is computed from only some buffers, so that it takes no other's fault.

        `sources` has a bit for each, and after those one that says whether computing it can fault.
        """
        self.sources[index] = sources
        self.ignore(index, ~sources)

    @property
    def source(self) -> str:
        self.job.block()
        return (self.build or self.job.result()).source

    def assembly(self) -> str:
        return self.engine.backend.toolchain().assembly(self.source)

    def open(self) -> None:
        self.lease = lease = self.job.result().load()
        self.entry = self.address = lease.loaded.address
        self.is_open = True

    def _make(self, keep: Callable[[Translation], None] | None) -> SharedBuild:
        engine, kernel = self.engine, self._kernel
        toolchain = engine.backend.toolchain()
        identity = toolchain.identity()
        if isinstance(kernel, Recalled) and kernel.translation.toolchain == identity:
            source = kernel.translation.source
        else:
            source = toolchain.translate(self.kernel)
        if keep:
            keep(Translation(self.outline, identity, source))
        key = engine.cache.key(identity, source)
        fresh = SharedBuild(engine, self.outline, source, key)
        with engine.adding_build:  # a weak dictionary takes several steps
            build = self.build = engine.builds.setdefault(key, fresh)
        self.is_first = build is fresh
        if self.is_first:
            build.job.run(build.make)
        build.job.result()
        return build


@dataclass(slots=True)
class LaunchAction:
    """Queues one launch. A closure would be several objects, and a backlog of them slows the collector."""

    program: Program
    grid: Extents
    group: Extents
    addresses: list[int]
    scalars: bytes
    nbytes: int

    def __call__(self, queue: Queue) -> None:
        brief = self.nbytes < self.program.brief_bytes
        queue.launch(self.program.address, self.grid, self.group, self.addresses, self.scalars, brief)

    def add_fault_record(self, lane: Lane, check: Check) -> None:
        _, address, record = lane.take_record(self.program, check)
        self.addresses.append(address)
        self.scalars += struct.pack("I", record)
