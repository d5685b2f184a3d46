"""CUDA graphs, captured on streams that never run anything.

Capture is in the relaxed mode, on non-blocking streams, so other threads go on using the driver meanwhile.
"""

from __future__ import annotations

import struct
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver

from fusile._backends.cuda.driver import call, error
from fusile._native import CudaContext
from fusile._runtime.faults import RECORD_WORDS

if TYPE_CHECKING:
    from fusile._backends.cuda.backend import CudaQueue
    from fusile._backends.cuda.toolchain import CudaToolchain
    from fusile._runtime.protocol import Action, Turn

RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
UNTIMED = int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
REPLACE = int(driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)

#: Tells a loop's node whether to go on. The driver supplies the function that it calls.
TEST = f"""
typedef unsigned long long Word;
extern "C" __device__ void cudaGraphSetConditional(Word handle, unsigned value);

extern "C" __global__ void fs_test(const char *flag, const unsigned *records, Word count, Word handle) {{
    unsigned faults = 0;
    for (Word i = 0; i < count; i++) faults |= records[{RECORD_WORDS} * i];
    cudaGraphSetConditional(handle, *flag && !faults);
}}"""


#: Each is a context, a call of the driver, and what that destroys. A finalizer may run on an event loop's
#: thread and within any lock, so it leaves them here.
_dropped: deque[tuple[CudaContext, Any, Any]] = deque()


def destroy_dropped() -> None:
    """A graph that is still running is freed when it ends."""
    with suppress(IndexError):
        while True:
            context, destroy, graph = _dropped.popleft()
            with context:
                destroy(graph)


class CudaGraph:
    def __init__(self, context: CudaContext, template: Any, actions: object) -> None:
        self._context = context
        self._template = template
        self._executable: Any = None
        self._actions = actions  # which keep its kernels loaded
        self._drop_template = self._when_dropped(driver.cuGraphDestroy, template)

    def _when_dropped(self, destroy: Any, graph: Any) -> Callable[[], object]:
        finalizer = weakref.finalize(self, _dropped.append, (self._context, destroy, graph))
        finalizer.atexit = False
        return finalizer

    def instantiate(self) -> None:
        try:
            with self._context:
                self._executable = call(driver.cuGraphInstantiate, self._template, 0)
            self._when_dropped(driver.cuGraphExecDestroy, self._executable)
        finally:
            self._drop_template()
            destroy_dropped()

    def launch(self, queue: CudaQueue) -> None:
        with self._context:
            call(driver.cuGraphLaunch, self._executable, queue.stream)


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
        return CudaGraph(context, call(driver.cuStreamEndCapture, streams[0]), actions)
    finally:
        for event in events.values():
            driver.cuEventDestroy(event)


class Repeater:
    """Adds a conditional node to the graph that a queue is capturing."""

    def __init__(self, context: CudaContext, toolchain: CudaToolchain) -> None:
        binary = toolchain.compile(TEST)
        with context:
            self._module = call(driver.cuModuleLoadData, binary)
            self._test = int(call(driver.cuModuleGetFunction, self._module, b"fs_test"))

    def __call__(self, body: Sequence[Action], flag: int, records: int, count: int, queue: CudaQueue) -> None:
        context, (graph, _) = call(driver.cuCtxGetCurrent), _captured(queue)
        handle = call(driver.cuGraphConditionalHandleCreate, graph, context, 0, 0)
        scalars = struct.pack("QQ", count, int(handle))

        def test(queue: CudaQueue) -> None:
            queue.launch(self._test, (1, 1, 1), (1, 1, 1), [flag, records], scalars, False)

        test(queue)
        parameters = driver.CUgraphNodeParams()
        parameters.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        parameters.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        parameters.conditional.handle, parameters.conditional.ctx = handle, context
        parameters.conditional.size = 1
        _, last = _captured(queue)
        node = call(driver.cuGraphAddNode, graph, last, None, len(last), parameters)
        call(driver.cuStreamUpdateCaptureDependencies, queue.stream, [node], None, 1, REPLACE)

        inner, inside = queue.branches[0], parameters.conditional.phGraph_out[0]
        call(driver.cuStreamBeginCaptureToGraph, inner.stream, inside, None, None, 0, RELAXED)
        try:
            for action in (*body, test):
                action(inner)
        finally:
            call(driver.cuStreamEndCapture, inner.stream)


def _captured(queue: CudaQueue) -> tuple[Any, list[Any]]:
    """The graph, and the nodes that the next one is to follow."""
    status, _, _, graph, last, *_ = driver.cuStreamGetCaptureInfo(queue.stream)
    if status:
        raise error("cuStreamGetCaptureInfo", int(status))
    return graph, last
