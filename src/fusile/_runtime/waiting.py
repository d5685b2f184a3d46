"""Three ways to wait for one thing: block, await, or be called back.

Foreign threads never run Python. They post a token to a mailbox, whose descriptor an event loop or the
callback thread watches, and the rest happens there.
"""

from __future__ import annotations

import contextvars
import itertools
import os
import selectors
import threading
import time
import types
import weakref
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from fusile._native import Mailbox, running_loop
from fusile._runtime.interrupts import Lock, interruptibly, uninterrupted

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

#: A blocking wait returns to Python this often, so that Ctrl-C is handled.
SLICE_SECONDS = 0.05
#: A loop polls this long before it sleeps: being woken costs about as much.
POLL_SECONDS = 80e-6
#: In one turn of a loop at most this many waiters go on, and no more than take about that long. Each may run
#: a whole request before it waits again, and a timer or a socket needs two or three turns.
BURST, TURN_SECONDS = 4, 250e-6
#: A device may be lost while a queue of its stands still, so pending waits are also polled, slowly.
WATCHDOG_SECONDS = 0.25

#: The layers above hold this while they decide on work and submit it. An event loop may need it at any time,
#: so code that has to wait passes the wait to `outside`, which runs it once the lock is released.
submitting = Lock()


class Waitable:
    """Something that ends once, well or badly."""

    __slots__ = ()

    def poll(self, seconds: float, /) -> bool:
        """Whether it has ended, after waiting that long at most."""
        raise NotImplementedError

    def notify(self, mailbox: Mailbox, token: int) -> None:
        """Has the token posted when it ends."""
        raise NotImplementedError

    def abort(self, status: int) -> None:
        """Takes the failure status that a driver posted with the token."""
        raise NotImplementedError

    def block(self) -> None:
        ended = self.poll(SLICE_SECONDS)
        while not ended:
            ended = interruptibly(self.poll, SLICE_SECONDS)

    @types.coroutine
    def suspend(self) -> Generator[Any, None, None]:
        """It always lets other tasks run, even if the wait is over already."""
        callbacks = _LoopCallbacks.of(running_loop())
        callbacks.waiters += 1
        try:
            if callbacks.waiters > BURST:
                yield from callbacks.join_line(self)
            else:
                yield
                if not self.poll(0 if callbacks.pending else POLL_SECONDS):
                    yield from callbacks.sleep_until(self)
        finally:
            callbacks.waiters -= 1

    @uninterrupted
    def call_when_done(self, callback: Callable[[], None]) -> None:
        """Calls back later, once: on this thread's running loop, or else on the callback thread."""
        loop = running_loop()
        callbacks = _ThreadCallbacks.get() if loop is None else _LoopCallbacks.of(loop)
        callbacks.add(self, callback)


def finish_callbacks(deadline: float) -> None:
    """Gives the callback thread until then to deliver what is pending."""
    callbacks = _ThreadCallbacks.instance
    while callbacks and (callbacks.pending or callbacks.delivering) and time.monotonic() < deadline:
        time.sleep(0.001)


class _Callbacks:
    """Matches posted tokens to callbacks. Whoever removes an entry calls it, so it is called once."""

    LOGGED: type[BaseException] = Exception  # KeyboardInterrupt and its like are left to the event loop

    def __init__(self) -> None:
        self.mailbox = Mailbox()
        self.pending: dict[int, tuple[Waitable, Callable[[], None]]] = {}
        self.delivering = False
        self._tokens = itertools.count()

    def add(self, waitable: Waitable, callback: Callable[[], None]) -> int:
        token = next(self._tokens)
        self.pending[token] = waitable, callback
        waitable.notify(self.mailbox, token)
        return token

    def read_mail(self) -> None:
        for token, status in self.mailbox.take():
            self._deliver(token, status, POLL_SECONDS)

    def poll_all(self) -> None:
        for token in list(self.pending):
            self._deliver(token, 0, 0)

    def _deliver(self, token: int, status: int, seconds: float) -> None:
        entry = self.pending.get(token)
        if entry is None:
            return
        waitable, callback = entry
        if status:
            waitable.abort(status)
        if not waitable.poll(seconds):
            return
        self.delivering = True
        del self.pending[token]
        try:
            callback()
        except self.LOGGED:
            import logging

            logging.getLogger("fusile").exception("Exception in an event's callback")
        finally:
            self.delivering = False


class _LoopCallbacks(_Callbacks):
    """Only its loop keeps it alive, so closing the loop drops the pending waits and the descriptor.

    A crowd of waiters stands in a line. If the loop has more to do than the device, their work has ended by
    their turn, and no other thread is involved. Otherwise they sleep, and then join the line again.
    """

    instances: ClassVar[dict[int, weakref.ref[_LoopCallbacks]]] = {}

    @staticmethod
    def of(loop: AbstractEventLoop | None) -> _LoopCallbacks:
        known = _LoopCallbacks.instances.get(id(loop))
        return (known and known()) or _LoopCallbacks(loop)

    @uninterrupted
    def __init__(self, loop: AbstractEventLoop | None) -> None:
        if loop is None:
            raise RuntimeError("awaiting a device needs a running asyncio event loop")
        super().__init__()
        self._loop = loop
        self._watching = False
        self._line: deque[tuple[Future[None], Waitable | None]] = deque()  # None if it is known to have ended
        self._last_turn = 0.0, 0  # when it was, and how many went on
        self._step_seconds = POLL_SECONDS  # how long one of them may keep the loop
        self.waiters = 0
        # An empty context, or the loop would keep the first waiter's context variables alive for good.
        contextvars.Context().run(loop.add_reader, self.mailbox.fileno(), self.read_mail)
        self.instances[id(loop)] = weakref.ref(self, partial(self.instances.pop, id(loop)))

    @uninterrupted
    def add(self, waitable: Waitable, callback: Callable[[], None]) -> int:
        if not self._watching:
            self._watching = True
            self._loop.call_later(WATCHDOG_SECONDS, self._watch)
        return super().add(waitable, callback)

    def join_line(self, waitable: Waitable) -> Future[None]:
        # Each waiter has a future of its own, so cancelling one disturbs no other.
        future = self._loop.create_future()
        self._line_up(future, waitable)
        return future

    def sleep_until(self, waitable: Waitable) -> Future[None]:
        future = self._loop.create_future()
        self._sleep(future, waitable)
        return future

    def _sleep(self, future: Future[None], waitable: Waitable) -> None:
        token = self.add(waitable, partial(self._line_up, future, None))
        future.add_done_callback(partial(self.pending.pop, token))

    @uninterrupted
    def _line_up(self, future: Future[None], waitable: Waitable | None) -> None:
        self._line.append((future, waitable))
        if len(self._line) > 1:
            return
        if self.waiters <= BURST:
            self._take_turn()
        else:
            self._loop.call_soon(self._take_turn)

    @uninterrupted
    def _take_turn(self) -> None:
        (then, woken), now = self._last_turn, time.perf_counter()
        if woken:  # a task's steps differ in length, so a long one is remembered for some turns
            self._step_seconds = max(min((now - then) / woken, 4 * TURN_SECONDS), 0.9 * self._step_seconds)
        allowed = min(BURST, 1 + TURN_SECONDS // self._step_seconds)
        woken, patience = 0, POLL_SECONDS
        while self._line and woken < allowed:
            future, waitable = self._line.popleft()
            if future.done():
                continue
            try:
                if waitable is None or waitable.poll(patience):
                    future.set_result(None)
                    woken += 1
                else:
                    self._sleep(future, waitable)
            except Exception as error:  # such as that no thread could be started
                future.set_exception(error)
            patience = 0
        self._last_turn = now, woken
        if self._line:
            self._loop.call_soon(self._take_turn)

    @uninterrupted
    def _watch(self) -> None:
        self._watching = bool(self.pending)
        if self._watching:
            self._loop.call_later(WATCHDOG_SECONDS, self._watch)
            self._loop.call_soon(self.poll_all)  # it runs users' callbacks, which Ctrl-C must be able to end


class _ThreadCallbacks(_Callbacks):
    LOGGED = BaseException
    instance: _ThreadCallbacks | None = None
    _creating = threading.Lock()

    @classmethod
    def get(cls) -> _ThreadCallbacks:
        with cls._creating:
            if cls.instance is None:
                cls.instance = cls()
                threading.Thread(target=cls.instance._serve, name="fusile-callbacks", daemon=True).start()
            return cls.instance

    @classmethod
    def forget(cls) -> None:
        cls.instance = None
        cls._creating = threading.Lock()

    def _serve(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self.mailbox, selectors.EVENT_READ)
        next_watch = time.monotonic()
        while True:
            selector.select(WATCHDOG_SECONDS)
            self.read_mail()
            if time.monotonic() >= next_watch:
                self.poll_all()
                next_watch = time.monotonic() + WATCHDOG_SECONDS


os.register_at_fork(after_in_child=_ThreadCallbacks.forget)
