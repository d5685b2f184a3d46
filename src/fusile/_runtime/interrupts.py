"""Keeping Ctrl-C, and any other exception of a signal handler, out of the runtime's bookkeeping.

Python can raise such an exception at almost any line. It waits instead while the main thread holds a `Lock`
or is in an `uninterrupted` function, so code there may take several steps to change its state, and may catch
exceptions without taking a handler's for its own. What may take long there is called `interruptibly`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

from fusile._native import Lock, interruptibly, uninterrupted

__all__ = ["Lock", "interruptibly", "scoped", "uninterrupted"]

P = ParamSpec("P")
T = TypeVar("T")


def scoped(generator: Callable[P, Iterator[T]]) -> Callable[P, GuardedBlock[T]]:
    """Like `contextlib.contextmanager`, but a block that has been entered is always left."""
    manager = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def scope(*args: P.args, **kwargs: P.kwargs) -> GuardedBlock[T]:
        generator(*args, **kwargs)  # this only checks the arguments, as a decorator with no () needs
        return GuardedBlock(functools.partial(manager, *args, **kwargs))

    return scope


class GuardedBlock(contextlib.ContextDecorator, Generic[T]):
    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[T]]) -> None:
        self._make = make

    @uninterrupted
    def __enter__(self) -> T:
        self._manager = self._make()
        return self._manager.__enter__()

    @uninterrupted
    def __exit__(self, *exception: Any) -> None:
        self._manager.__exit__(*exception)

    def _recreate_cm(self) -> GuardedBlock[T]:
        """As a decorator, it gives each call a scope of its own."""
        return GuardedBlock(self._make)
