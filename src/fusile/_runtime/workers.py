"""Helper threads, for what would stall a caller: compiling, large copies, libraries on the CPU.

They are daemons, so that exit is decided by `lifecycle` and not by whatever is still queued.
"""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, ClassVar, Generic, NoReturn, TypeVar

from fusile._native import Mailbox
from fusile._runtime.interrupts import uninterrupted
from fusile._runtime.waiting import Waitable

T = TypeVar("T")


class Signal(Waitable):
    """A flag that Python code sets."""

    def __init__(self) -> None:
        self._flag = threading.Event()
        self._actions: list[Callable[[], None]] = []

    def set(self) -> None:
        self._flag.set()
        self._act()

    @uninterrupted
    def then(self, action: Callable[[], None]) -> None:
        """Runs a quick action once the flag is set, on whichever thread sees that first."""
        self._actions.append(action)
        if self._flag.is_set():
            self._act()

    @uninterrupted
    def poll(self, seconds: float) -> bool:
        return self._flag.is_set() or self._flag.wait(seconds)

    def notify(self, mailbox: Mailbox, token: int) -> None:
        self.then(lambda: mailbox.post(token))

    def _act(self) -> None:
        while True:
            try:
                action = self._actions.pop(0)
            except IndexError:
                return
            action()


class Job(Signal, Generic[T]):
    """The outcome of a function that runs elsewhere."""

    _value: T
    _error: Exception | None = None

    @classmethod
    def done(cls, value: T) -> Job[T]:
        job = cls()
        job.run(lambda: value)
        return job

    def run(self, function: Callable[[], T]) -> None:
        try:
            self._value = function()
        except Exception as error:
            self._error = error.with_traceback(None)  # or its frames, and their arrays, would be in a cycle
        self.set()

    def result(self) -> T:
        self.block()
        if self._error is not None:
            # A copy, since each raise would otherwise add its frames, and their arrays, to one traceback.
            raise copy.copy(self._error) from self._error.__cause__
        return self._value

    async def result_later(self) -> T:
        await self.suspend()
        return self.result()


class Workers:
    """Up to `size` threads, started on demand, that take jobs in order."""

    everyone: ClassVar[list[Workers]] = []
    stopped: ClassVar[bool] = False  #: the process is exiting: no further job starts

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        self._size = size
        self.reset()
        self.everyone.append(self)

    def reset(self) -> None:
        """Starts afresh, as a forked child must."""
        self._queue: SimpleQueue[tuple[Job[Any], Callable[[], Any]]] = SimpleQueue()
        self._growing = threading.RLock()
        self._threads = 0
        self.unfinished = 0

    @uninterrupted
    def submit(self, function: Callable[[], T]) -> Job[T]:
        if self.stopped or sys.is_finalizing():
            self._refuse()
        with self._growing:
            if self._threads < min(self._size, self.unfinished + 1):
                threading.Thread(target=self._serve, name=f"fusile-{self._name}", daemon=True).start()
                self._threads += 1
        job: Job[T] = Job()
        self.unfinished += 1
        self._queue.put((job, function))
        return job

    def _refuse(self) -> NoReturn:
        raise RuntimeError(f"Fusile's {self._name} thread has stopped: the interpreter is exiting")

    def _serve(self) -> None:
        while True:
            job, function = self._queue.get()
            job.run(self._refuse if self.stopped else function)
            del job, function  # an idle thread must keep no array alive
            self.unfinished -= 1
