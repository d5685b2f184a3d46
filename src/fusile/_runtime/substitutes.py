"""Generated kernels in place of a routine that its library turns down.

A library may find out only while it makes its plan, on the backlog's thread. Later work is queued by then, so
the kernels go straight to the driver's queue, in the routine's turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

from fusile._integers import round_up
from fusile._native import Memory
from fusile._runtime import recorder
from fusile._runtime.protocol import Refusal, Routine

if TYPE_CHECKING:
    from fusile._runtime.engine import Engine

ALIGNMENT = 256

_serials = itertools.count()


def with_substitute(
    engine: Engine, routine: Routine, sizes: Sequence[int], launch: Callable[[list[Memory]], None]
) -> Routine:
    """`launch` does the same work on operands of these sizes in bytes. It only allocates and launches."""

    @cache
    def substitute() -> _Substitute:
        notes = _Substitute(engine, sizes)
        with recorder.recording(notes):
            launch(list(notes.operands))
        for call, _ in notes.launches:
            call.program.open()
        return notes

    def run(queue: Any, *handles: Any) -> None:
        try:
            routine.run(queue, *handles)
        except Refusal:
            substitute().run(queue, handles)

    # A variant of its own leaves its first call, which may compile, to the backlog's thread.
    return routine._replace(run=run, variant=(routine.variant, next(_serials)))


def _placeholder(engine: Engine, address: int, nbytes: int) -> Memory:
    """With an owner, the pool neither counts it nor frees it."""
    return engine.wrap(None, address, nbytes, 0, engine)


class _Substitute:
    """A `Recorder`. What it allocates has an offset in one block of scratch memory for an address."""

    refused_read: RuntimeError | None = None
    assumes_success = False

    def __init__(self, engine: Engine, sizes: Sequence[int]) -> None:
        self.operands = {_placeholder(engine, 0, nbytes): index for index, nbytes in enumerate(sizes)}
        self.launches: list[tuple[recorder.KernelCall, Sequence[Memory]]] = []
        self._scratch_bytes = 0

    def allocate(self, engine: Engine, nbytes: int, contents: Memory | None = None) -> Memory:
        assert contents is None
        offset, self._scratch_bytes = self._scratch_bytes, self._scratch_bytes + round_up(nbytes, ALIGNMENT)
        return _placeholder(engine, offset, nbytes)

    def fetch(self, engine: Engine, memory: Memory) -> NoReturn:
        raise AssertionError("a substitute stays on its device")

    def note(
        self,
        engine: Engine,
        work: recorder.KernelCall | Routine,
        operands: Sequence[Memory],
        reads: Sequence[Memory],
        writes: Sequence[Memory],
    ) -> None:
        assert isinstance(work, recorder.KernelCall) and not work.program.can_fault
        self.launches.append((work, operands))

    def run(self, queue: Any, handles: Sequence[Any]) -> None:
        with queue.borrow(self._scratch_bytes) as scratch:
            for (program, grid, group, scalars, _), memories in self.launches:
                addresses = [
                    handles[self.operands[x]] if x in self.operands else scratch + x.address for x in memories
                ]
                queue.launch(program.address, grid, group, addresses, scalars, False)
