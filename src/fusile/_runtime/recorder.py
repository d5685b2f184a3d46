"""The hook by which `fs.jit` takes over one thread's allocations, launches and reads."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fusile import _native
from fusile._frames import users_line
from fusile._native import Memory
from fusile._runtime.interrupts import scoped
from fusile._runtime.protocol import Routine

if TYPE_CHECKING:
    from fusile._runtime.engine import Engine
    from fusile._runtime.programs import Program
    from fusile._runtime.protocol import Extents


class KernelCall(NamedTuple):
    program: Program
    grid: Extents
    group: Extents
    scalars: bytes
    overwritten: int


class Recorder(Protocol):
    """Takes the place of the devices: it gives placeholders for memory, and notes launches and calls."""

    refused_read: RuntimeError | None
    assumes_success: bool  #: the function went on without learning whether `linalg` had failed

    def allocate(self, engine: Engine, nbytes: int, contents: Memory | None = None) -> Memory: ...

    def fetch(self, engine: Engine, memory: Memory) -> Memory: ...

    def note(
        self,
        engine: Engine,
        work: KernelCall | Routine,
        operands: Sequence[Memory],
        reads: Sequence[Memory],
        writes: Sequence[Memory],
    ) -> None: ...


class _JitState(threading.local):
    recorder: Recorder | None = None
    runs_plain = False  #: a jitted function is running with no recording


local = _JitState()


@scoped
def recording(recorder: Recorder | None) -> Iterator[None]:
    """Sends this thread's launches to `recorder`, or with None to the devices."""
    before, local.recorder = local.recorder, recorder
    _native.divert(+1)
    try:
        yield
    finally:
        _native.divert(-1)
        local.recorder = before


@scoped
def running_plain(is_jitted: bool = True) -> Iterator[None]:
    before, local.runs_plain = local.runs_plain, is_jitted
    try:
        yield
    finally:
        local.runs_plain = before


def is_inside_jit() -> bool:
    """Whether host reads are refused."""
    return local.recorder is not None or local.runs_plain


def host_read_error(what: str) -> RuntimeError:
    error = RuntimeError(
        f"{what} cannot be replayed, so it is not allowed inside fs.jit.\n"
        f"{users_line()}\n"
        "Return the array and read it outside, or keep the decision on the device with fs.where."
    )
    if local.recorder:
        local.recorder.refused_read = error
    return error
