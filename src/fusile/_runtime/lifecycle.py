"""What happens to open devices when the process forks or exits."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time

from fusile._errors import DeviceError
from fusile._runtime import faults, waiting
from fusile._runtime.engine import Engine
from fusile._runtime.interrupts import Lock
from fusile._runtime.programs import compilers
from fusile._runtime.waiting import submitting
from fusile._runtime.workers import Workers

#: Work in flight gets this long at exit, to print and to report its faults.
GRACE_SECONDS = 5.0
#: A helper thread gets this long to finish the job that it has begun.
HELPER_SECONDS = 10.0

USE_SPAWN = 'Start the process with "spawn": multiprocessing.get_context("spawn").'

engines: list[Engine] = []


def _wait_for(pools: list[Workers]) -> None:
    deadline = time.monotonic() + HELPER_SECONDS
    while any(workers.unfinished for workers in pools) and time.monotonic() < deadline:
        time.sleep(0.0005)


def _before_fork() -> None:
    # The child gets no threads, so a device can carry on there only if it has nothing under way.
    for engine in engines:
        if engine.backend.survives_fork:
            engine.drain()
    _wait_for([compilers])


def _after_fork() -> None:
    compiling = compilers.unfinished
    for workers in Workers.everyone:
        workers.reset()
    for engine in engines:
        engine.lock, engine.adding_build = Lock(), threading.Lock()
        engine.backlog.forget_helper()
        if not engine.backend.survives_fork:
            engine.lose(DeviceError(f"its driver does not survive a fork. {USE_SPAWN}"))
        elif compiling or any(lane.finished < lane.issued for lane in engine.lanes):
            engine.lose(DeviceError(f"another thread was using it during a fork. {USE_SPAWN}"))


def _at_exit() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    deadline = time.monotonic() + (0 if interrupted else GRACE_SECONDS)
    for engine in engines:
        if engine.failure is None:
            for fence in [lane.fence() for lane in engine.lanes]:
                while not fence.poll(0.01) and time.monotonic() < deadline:
                    pass
    waiting.finish_callbacks(deadline)
    faults.report_unobserved()

    for engine in engines:
        if engine.backlog.entries:
            engine.lose(DeviceError("the interpreter is exiting"))
    # A compiler or a library that is still running when its static data is destroyed crashes the process.
    Workers.stopped = any(workers.unfinished for workers in Workers.everyone)
    _wait_for(Workers.everyone)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
os.register_at_fork(
    before=submitting.__enter__, after_in_parent=submitting.__exit__, after_in_child=submitting.reset
)
atexit.register(_at_exit)
