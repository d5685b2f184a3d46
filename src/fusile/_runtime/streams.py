"""Streams, events, and the waits that end in raising faults.

A stream belongs to no device: it borrows a lane from each device that it uses, for as long as it lives.
Streams are looked up by task and not through a context variable, which a child task would inherit.
"""

from __future__ import annotations

import contextvars
import copy
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from fusile._native import Mark, Memory, sole_fence, stream_stack
from fusile._runtime import recorder
from fusile._runtime.faults import Check, PendingChecks, before_raising
from fusile._runtime.interrupts import scoped, uninterrupted
from fusile._runtime.lanes import Fence, InputThrottle, Lane, borrow_lane
from fusile._runtime.waiting import Waitable
from fusile._runtime.workers import Job, Signal, Workers

if TYPE_CHECKING:
    from asyncio import Task

    from fusile._runtime.engine import Engine

T = TypeVar("T")

_numbers = itertools.count()
_deputies = Workers("deputy", 4)


class _Lanes(dict["Engine", Lane]):
    def __missing__(self, engine: Engine) -> Lane:
        with engine.lock:
            return self.get(engine) or self.setdefault(engine, borrow_lane(engine))

    @uninterrupted
    def __del__(self) -> None:
        for lane in self.values():
            lane.borrowers -= 1


class Stream:
    """A sequence of work that runs in order on each device, and alongside other streams.

    Every thread and every asyncio task has one already. `with Stream():` gives a block another.
    """

    _task: weakref.ref[Task[Any]]

    def __init__(self) -> None:
        self._lanes = _Lanes()
        self._checks = PendingChecks()
        self._number = next(_numbers)
        self._throttle = InputThrottle()

    def record(self) -> Event:
        """An event that is done once the work launched on this stream so far is. It launches nothing."""
        return _event_for(self, ())

    @uninterrupted
    def __enter__(self) -> Stream:
        stream_stack().append(self)
        return self

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        # A generator can leave its block in another task than the one that entered it.
        streams = stream_stack()
        if len(streams) > 1 and streams[-1] is self:
            streams.pop()

    def __reduce__(self) -> tuple[Any, ...]:
        """Its work stays behind, so a stream is loaded as a new one."""
        return Stream, ()

    def __setstate__(self, attributes: object) -> None:
        Stream.__init__(self)  # version 0.1.0 pickled them

    def __repr__(self) -> str:
        return f"<Stream {self._number}>"


class _ThreadStreams(threading.local):
    def __init__(self) -> None:
        self.stack = [Stream()]


#: The C extension looks the current stream up in these.
thread_streams = _ThreadStreams()
task_streams: dict[int, list[Stream]] = {}


@uninterrupted
def new_task_stack(task: Task[Any]) -> list[Stream]:
    stream = Stream()
    stack = task_streams[id(task)] = [stream]
    # The entry goes when the task ends or, if its loop was closed on it, when the task is collected.
    forget = partial(task_streams.pop, id(task))
    stream._task = weakref.ref(task, forget)
    task.add_done_callback(forget)
    return stack


def current_stream() -> Stream:
    """The stream of the innermost `with Stream():`, or else this task's or this thread's own."""
    return stream_stack()[-1]


def task_number() -> int:
    """A positive number for this task or thread, which no other will ever have."""
    return stream_stack()[0]._number + 1


def hand_over(function: Callable[[], T]) -> Job[T]:
    """Calls it on a thread that can wait for memory, with the caller's stream and settings."""
    if recorder.is_inside_jit():  # a recording would miss what another thread launches
        return Job.done(function())
    stream = current_stream()

    def on_stream() -> T:
        with stream:
            return function()

    return _deputies.submit(partial(contextvars.copy_context().run, on_stream))


@scoped
def on_behalf_of_others() -> Iterator[None]:
    """The faults of launches within it mark their results, but this stream's waits do not raise them."""
    pending = current_stream()._checks
    own = pending.copy()
    try:
        yield
    finally:
        for check in pending.copy().keys() - own.keys():
            check.withdraw()


class Event:
    """A point in a stream, made by `Stream.record`. It can be awaited, from any task or loop."""

    def __init__(self, fences: Sequence[Fence], marks: Sequence[Mark], checks: list[Check]) -> None:
        self._fences = fences
        self._marks = marks
        self._checks = checks

    def done(self) -> bool:
        """Whether the work has ended, well or badly. It does not wait."""
        return all(fence.poll(0) for fence in self._fences)

    def wait(self) -> None:
        """Blocks until the work has ended, and raises its error if it had one."""
        for fence in self._fences:
            fence.block()
        self._conclude()

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait_later().__await__()

    def exception(self) -> Exception | None:
        """The error that the work ended in, or None. It blocks if the event is not done."""
        for fence in self._fences:
            fence.block()
        return self._error()

    def add_done_callback(self, fn: Callable[[Event], object]) -> None:
        """Calls `fn(event)` once, after the work has ended.

        It runs on the event loop of the caller or, if there is none, on Fusile's callback thread.
        An exception that it raises is logged.
        """
        if not callable(fn):
            raise TypeError(f"add_done_callback: expected a function of the event, got {fn!r}")
        if inspect.iscoroutinefunction(fn):
            raise TypeError(
                "add_done_callback: nothing would await a coroutine. Await the event in a task instead."
            )
        remaining, context = self._waitables(), contextvars.copy_context()

        def advance() -> None:
            if remaining:
                remaining.pop().call_when_done(advance)
            else:
                context.run(fn, self)

        advance()

    def __repr__(self) -> str:
        return f"<Event {'done' if self.done() else 'pending'}>"

    def _waitables(self) -> list[Waitable]:
        return [*self._fences] or [_ALREADY_DONE]

    async def _wait_later(self) -> None:
        for waitable in self._waitables():
            await waitable.suspend()
        self._conclude()

    def _conclude(self) -> None:
        error = self._error()
        for fence in self._fences:
            fence.lane.engine.allocator.trim()
        if error is not None:
            for check in self._checks:
                if check.failure and check.failure.observed:
                    check.withdraw()
            try:
                raise error
            finally:
                del error  # or the traceback's frames, and their arrays, would wait for the collector

    def _error(self) -> Exception | None:
        for fence in self._fences:
            engine = fence.lane.engine
            if engine.failure is not None:
                return copy.copy(engine.failure)
        if not (self._marks or self._checks):
            return None
        if any(mark.open for mark in self._marks):
            # The launches that a mark waits for have run, but it settles only when their lanes are polled.
            for fence in self._fences:
                fence.lane.engine.catch_up()
        found = [mark.fault for mark in self._marks] + [check.failure for check in self._checks]
        faults = dict.fromkeys(fault for fault in found if fault)
        if not faults:
            return None
        for callback in before_raising:
            callback(faults)
        error, *others = (fault.observe() for fault in faults)
        if others:
            error.add_note(f"More has failed since. The next error: {others[0]}")
        return error


_ALREADY_DONE = Signal()
_ALREADY_DONE.set()


def _event_for(stream: Stream, memories: Iterable[Memory]) -> Event:
    """Covers the stream, and the writes to some memory."""
    # The checks are noted first: one that another thread adds later may lie beyond the fences.
    checks, lanes = list(stream._checks), stream._lanes.copy()
    fences: dict[Fence, None] = {}
    marks, engines = [], set()
    for memory in memories:
        engines.add(memory.engine)
        if write := memory.pending_write:
            lane, ticket = write
            if lanes.get(lane.engine) is not lane:
                fences[lane.fence(ticket)] = None
        elif memory.mark is not None and memory.mark.open:
            memory.engine.catch_up()
        if memory.mark is not None:
            marks.append(memory.mark)
    for engine, lane in lanes.items():
        # A lost device must not fail a wait for what another device has computed.
        if engine.failure is None or not engines:
            fences[lane.fence()] = None
    for engine in engines:
        engine.raise_if_lost()
    return Event(list(fences), marks, checks)


def wait(memories: Sequence[Memory] = ()) -> None:
    """Blocks for the work that writes this memory, and for the current stream. Then raises faults."""
    (sole_fence(memories) or _event_for(current_stream(), memories)).wait()


def wait_later(memories: Sequence[Memory] = ()) -> Coroutine[Any, Any, None]:
    """The same as a coroutine. What it covers is settled now, and not when it is awaited."""
    return (sole_fence(memories) or _event_for(current_stream(), memories))._wait_later()
