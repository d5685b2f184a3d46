"""An open device, as the layers above use it.

Every operation passes through `submit`, which orders it, marks its outputs, and hands it to the driver or the
backlog. The one exception is the C extension's warm launch, for when none of that needs a decision.
The lock is never held while waiting.
"""

from __future__ import annotations

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from numpy.typing import NDArray

from fusile import _native
from fusile._errors import DeviceError
from fusile._native import Mark, Memory
from fusile._runtime import profiling, recorder, sharing, transfers
from fusile._runtime.backlog import Backlog, Gate
from fusile._runtime.faults import Check, FaultBuffer, narrower_marks, pass_marks
from fusile._runtime.interrupts import Lock, scoped
from fusile._runtime.lanes import Lane
from fusile._runtime.memory import Allocator
from fusile._runtime.profiling import Label
from fusile._runtime.programs import DroppedCode, LaunchAction, Program, Recalled, SharedBuild, Translation
from fusile._runtime.protocol import Action, Backend, Extents, Queue, Routine
from fusile._runtime.staging import Staging
from fusile._runtime.streams import Stream, current_stream
from fusile._runtime.waiting import submitting

if TYPE_CHECKING:
    from fusile._backends.device_table import Device
    from fusile._compiler.ir import Kernel

#: So many variants of routines are remembered to have loaded their code.
MOST_ROUTINES = 4096

_is_shared = attrgetter("shared")
tf32_is_allowed = ContextVar("fusile.allow_tf32", default=False)


@scoped
def allow_tf32() -> Iterator[None]:
    """Lets float32 matrix products on NVIDIA GPUs round their inputs to 10 bits, to use the tensor cores."""
    token = tf32_is_allowed.set(True)
    try:
        yield
    finally:
        tf32_is_allowed.reset(token)


class Engine(_native.Core):
    """`launch` and `allocate` are inherited. They call the `_slowly` methods when they need to."""

    def __init__(self, device: Device, backend: Backend) -> None:
        self.device = device
        self.backend = backend
        self.limits = backend.limits
        self.lock = Lock()
        #: Held in a call of a library, which the backlog's thread may make without the lock above.
        self.in_library = threading.RLock()
        self.failure: DeviceError | None = None
        self.lanes: list[Lane] = []
        self.backlog = Backlog(self)
        self.allocator = Allocator(self)
        self.staging = Staging(backend)

        from fusile._runtime.cache import KernelCache  # hashlib and pathlib are a tenth of the import time

        self.cache = KernelCache.from_environment()
        self.builds: WeakValueDictionary[str, SharedBuild] = WeakValueDictionary()
        self.adding_build = threading.Lock()  #: not the lock above, whose holder may wait for a build
        self.dropped_code: deque[DroppedCode] = deque()
        self.spare_fault_buffers: list[FaultBuffer] = []
        #: Foreign arrays may overlap, so every use of one is also ordered as a use of this.
        self.all_shared = self.wrap(None, 0, 0, 0)
        self._first_use = lru_cache(MOST_ROUTINES)(lambda *_: Gate(self.backlog.wait_for_idle_device))

    def __repr__(self) -> str:
        return f"<Engine {self.device}>"

    def perform(self, function: Callable[..., None], first: tuple[Any, ...], *operands: Any) -> None:
        """Calls a function that changes memory or warns. A stand-in notes the call instead, for a recipe."""
        function(*first, *operands)

    # Memory

    def allocate_slowly(self, nbytes: int, lane: Lane | None) -> Memory:
        if notes := recorder.local.recorder:
            return notes.allocate(self, nbytes)
        return self.allocator.allocate(nbytes, lane)

    def adopt(self, pointer: int, nbytes: int, owner: object) -> Memory:
        """Foreign memory. Its owner is let go at the first wait or import after its last use."""
        self._throttle_input(current_stream(), nbytes)
        self.catch_up()
        self.allocator.trim()
        return self.wrap(self.backend.adopt(pointer, nbytes), pointer, nbytes, 0, owner)

    def upload(self, host: NDArray[Any]) -> Memory:
        """A snapshot in C order, taken before this returns."""
        stream = current_stream()
        memory = transfers.upload(self, host, stream)
        self._throttle_input(stream, memory.nbytes)
        notes = recorder.local.recorder
        return notes.allocate(self, memory.nbytes, memory) if notes else memory

    def fetch(self, memory: Memory) -> Memory:
        """A copy of another engine's memory."""
        if notes := recorder.local.recorder:
            return notes.fetch(self, memory)
        copy = transfers.fetch(self, memory)
        self._throttle_input(current_stream(), copy.nbytes)
        return copy

    def _throttle_input(self, stream: Stream, nbytes: int) -> None:
        if behind := stream._throttle.take_in(stream._lanes[self], nbytes):
            submitting.outside(behind.block)

    # Kernels and libraries

    def program(
        self, kernel: Kernel | Recalled, keep: Callable[[Translation], None] | None = None
    ) -> Program:
        self.raise_if_lost()
        program = Program(self, kernel, keep)
        for report in profiling.active:
            report._programs.append(program)
        return program

    def launch_slowly(
        self,
        program: Program,
        grid: Extents,
        group: Extents,
        memories: Sequence[Memory],
        scalars: bytes,
        overwritten: int,
    ) -> None:
        reads, writes, nbytes = [], [], 0
        for index, (memory, written) in enumerate(zip(memories, program.outline.writes, strict=True)):
            if written:
                writes.append(memory)
            if not overwritten >> index & 1:
                reads.append(memory)
            nbytes += memory.nbytes
        if notes := recorder.local.recorder:
            step = recorder.KernelCall(program, grid, group, scalars, overwritten)
            return notes.note(self, step, memories, reads, writes)
        launch = LaunchAction(program, grid, group, [memory.address for memory in memories], scalars, nbytes)
        label = Label(program.outline.name, nbytes, program) if profiling.active else None
        checker = launch.add_fault_record if program.faults else None
        narrower = (
            partial(narrower_marks, memories, overwritten, program.sources) if program.sources else None
        )
        self.submit(
            current_stream(), label, launch, reads, writes, gate=program, checker=checker, narrower=narrower
        )

    def call(
        self, routine: Routine, operands: Sequence[Memory], reads: Sequence[Memory], writes: Sequence[Memory]
    ) -> None:
        """Runs a library's work in the current stream's order. A replay runs it again on other memory.

        Memory that is written but not replaced whole belongs in `reads` as well.
        """
        if notes := recorder.local.recorder:
            return notes.note(self, routine, operands, reads, writes)
        name, function, variant, brief, blocks, enqueues, _, announce, stream = routine
        handles = [memory.handle for memory in operands]
        gate = None
        if announce is not None:
            gate = announce()
        elif blocks and not brief:
            gate = Gate()
        elif self.backend.loads_when_idle:
            gate = self._first_use(name, variant)

        def run(queue: Queue) -> None:
            with self.in_library:
                if enqueues:
                    function(queue, *handles)
                else:
                    queue.call(lambda: function(queue, *handles), brief)

        def catch_errors(lane: Lane, check: Check) -> None:
            nonlocal function
            function = check.guard(function)

        label = Label(name, sum(each.nbytes for each in {*reads, *writes})) if profiling.active else None
        checker = catch_errors if self.backend.calls_later and not enqueues else None
        self.submit(stream or current_stream(), label, run, [*reads], [*writes], gate=gate, checker=checker)

    # Submitting

    def submit(
        self,
        stream: Stream,
        label: Label | None,
        action: Action,
        reads: list[Memory],
        writes: list[Memory],
        *,
        inherits: Mark | None = None,
        gate: Gate | None = None,
        keep: object = None,
        checker: Callable[[Lane, Check], None] | None = None,
        narrower: Callable[[Mark | None, Mark | None], list[tuple[Memory, Mark | None]]] | None = None,
    ) -> Mark | None:
        """Puts one operation on a stream, and returns the mark of its results.

        `keep` lives until the operation has run. An operation that can fail as it runs has a `checker`,
        which is given a check and sees to it that it is settled. `narrower` gives some results other marks.
        """
        if self.diverted:
            self.backlog.hold_back_caller()
            self.raise_if_lost()
        shared = any(map(_is_shared, reads + writes))
        if shared:
            action = sharing.in_foreign_order(self, action)
        with self.lock:
            lane = stream._lanes[self]
            lane.limit = 0  # keeps other threads' warm launches off this lane until the operation is in
            if shared:
                lane.order(*sharing.with_aliases(self, reads, writes))
            else:
                lane.order(reads, writes)
            if label is not None and profiling.active:
                action = profiling.note_operation(label, action, stream, lane)
            if keep is not None:
                lane.kept.append(keep)

            ran = sent = None
            if checker is not None:
                ran = Check(stream._checks)
                checker(lane, ran)
            try:
                if self.backlog.admits(lane, gate):
                    action(lane.queue)
                else:
                    sent = Check(stream._checks)
                    self.backlog.defer(lane, lane.issued, action, gate, sent)
                exceptions = narrower(sent, ran) if narrower else ()
                mark = pass_marks(reads, writes, [inherits, sent, ran])
                for memory, own in exceptions:
                    memory.mark = own
            finally:
                lane.reopen()
                if keep is not None or lane.issued > lane.limit:
                    lane.fence()
        if shared:
            sharing.wait_for_turn(lane, deferred=sent is not None)
        return mark

    # Progress and failure

    def catch_up(self) -> None:
        """Notices what has finished, without waiting."""
        for lane in self.lanes:
            if lane.fences:
                lane.catch_up()

    def drain(self) -> None:
        """Waits for every stream. It raises no fault."""
        for fence in [lane.fence() for lane in self.lanes]:
            fence.block()

    def lose(self, error: Exception) -> None:
        """The driver has failed. That lasts: every wait and every operation raises from now on."""
        if self.failure is None:
            self.failure = DeviceError(f"{self.device} can no longer be used in this process: {error}")
            self.diverted = True

    def raise_if_lost(self) -> None:
        if self.failure is not None:
            raise copy.copy(self.failure)
