"""CUDA graphs, captured on streams that never run anything.

Capture is in the relaxed mode, on non-blocking streams, so other threads go on using the driver meanwhile.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver

from fusile._backends.cuda.driver import call
from fusile._native import CudaContext

if TYPE_CHECKING:
    from fusile._backends.cuda.backend import CudaQueue
    from fusile._runtime.protocol import Turn

RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
UNTIMED = int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)


class CudaGraph:
    def __init__(self, context: CudaContext, template: Any) -> None:
        self._context = context
        self._template = template
        self._executable: Any = None

    def instantiate(self) -> None:
        with self._context:
            try:
                self._executable = call(driver.cuGraphInstantiate, self._template, 0)
            finally:
                driver.cuGraphDestroy(self._template)
        weakref.finalize(self, _destroy, self._context, self._executable).atexit = False

    def launch(self, queue: CudaQueue) -> None:
        with self._context:
            call(driver.cuGraphLaunch, self._executable, queue.stream)


def _destroy(context: CudaContext, executable: Any) -> None:
    """A graph that is still running is freed when it ends."""
    with context:
        driver.cuGraphExecDestroy(executable)


def capture(
    context: CudaContext,
    branches: Sequence[CudaQueue],
    first: Callable[[CudaQueue], None],
    turns: Sequence[Turn],
    actions: Sequence[Callable[[CudaQueue], None]],
) -> CudaGraph:
    streams = [branch.stream for branch in branches]
    is_forked = any(turn.branch for turn in turns)
    awaited = {turn.after for turn in turns}
    events: dict[int | str, Any] = {}

    def mark(name: int | str, branch: int) -> None:
        events[name] = call(driver.cuEventCreate, UNTIMED)
        call(driver.cuEventRecord, events[name], streams[branch])

    def follow(name: int | str, branch: int) -> None:
        call(driver.cuStreamWaitEvent, streams[branch], events[name], 0)

    call(driver.cuStreamBeginCapture, streams[0], RELAXED)
    try:
        first(branches[0])
        if is_forked:
            mark("fork", 0)
            follow("fork", 1)
        for number, ((branch, after), action) in enumerate(zip(turns, actions, strict=True)):
            if after is not None:
                follow(after, branch)
            action(branches[branch])
            if number in awaited:
                mark(number, branch)
        if is_forked:
            mark("join", 1)
            follow("join", 0)
    except BaseException:
        status, abandoned = driver.cuStreamEndCapture(streams[0])
        if not status:
            driver.cuGraphDestroy(abandoned)
        raise
    else:
        return CudaGraph(context, call(driver.cuStreamEndCapture, streams[0]))
    finally:
        for event in events.values():
            driver.cuEventDestroy(event)
