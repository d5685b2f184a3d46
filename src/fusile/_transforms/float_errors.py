"""`errstate`: reporting the line that makes a NaN or an infinity.

Devices keep no floating-point flags, so a result is compared with its operands, which waits for it. While any
context asks for that, checked methods take the places of those of `Array` and `Ufunc`. At other times the
warm path has nothing to test. The library's own arithmetic is not checked, since its formulas make NaN on
purpose in branches that they then drop.
"""

from __future__ import annotations

import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator
from contextvars import ContextVar, Token
from typing import Any, Self

import numpy as np

from fusile import _dtypes as dt
from fusile._core import batching, taping, transfer
from fusile._core.array import Array
from fusile._frames import warn_at_users_line
from fusile._native import bind_operators
from fusile._numpy import creation, ufuncs
from fusile._numpy.ufunc import Ufunc
from fusile._transforms.jit.function import Jitted

__all__ = ["errstate", "geterr", "seterr"]

_How = str | None

_KINDS = {"divide": "divide by zero", "over": "overflow", "under": "underflow", "invalid": "invalid value"}
_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "pow", "matmul": "matmul",
}  # fmt: skip
#: An element of the result depends on many of the operands'.
_MIXING = {"accumulate", "cumprod", "cumsum", "dot", "matmul", "mean", "prod", "reduce", "std", "sum", "var"}
#: These have poles, and cannot overflow.
_LOGARITHMS = {"atanh", "log", "log10", "log1p", "log2"}
_DIVISIONS = {"divide", "floor_divide", "fmod", "remainder"}
#: These give 0 only for an operand that is 0 or infinite, or else by underflow.
_SCALING = {"divide", "exp", "exp2", "multiply", "pow", "reciprocal", "square"}


class _Treatments:
    """Some of them are not "ignore". The checks stay for as long as one of these lives, in any context."""

    def __init__(self, by_kind: dict[str, str]) -> None:
        self.by_kind = by_kind
        with _lock:
            _living.append(None)
            _switch()
        weakref.finalize(self, _forget).atexit = False


_current: ContextVar[_Treatments | None] = ContextVar("errstate", default=None)
_lock = threading.RLock()  # a finalizer can run while it is held
_living: list[None] = []
_originals: dict[tuple[type, str], Any] = {}


def geterr() -> dict[str, str]:
    """What happens on each kind of floating-point error: "ignore", the default, or "warn" or "raise"."""
    found = _current.get()
    return dict(found.by_kind) if found else dict.fromkeys(_KINDS, "ignore")


def seterr(
    all: _How = None, divide: _How = None, over: _How = None, under: _How = None, invalid: _How = None
) -> dict[str, str]:
    """`errstate` with no end. It gives the treatments as they were."""
    before = geterr()
    _set(_asked(all, divide, over, under, invalid))
    return before


class errstate(ContextDecorator):
    """A `with` block or a decorator, in which floating-point errors "warn" or "raise" on their line.

    It covers operators, ufuncs and the methods of arrays. Each of them then waits for the device.
    """

    def __init__(
        self,
        *,
        all: _How = None,
        divide: _How = None,
        over: _How = None,
        under: _How = None,
        invalid: _How = None,
    ) -> None:
        self._asked = _asked(all, divide, over, under, invalid)
        self._tokens: list[Token[_Treatments | None]] = []

    def _recreate_cm(self) -> Self:
        """Threads may call a decorated function at once."""
        return type(self)(**self._asked)

    def __enter__(self) -> None:
        self._tokens.append(_set(self._asked))

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._tokens.pop())


def _asked(all: _How, *each: _How) -> dict[str, str]:
    asked = {kind: how for kind, own in zip(_KINDS, each, strict=True) if (how := own or all)}
    for kind, how in asked.items():
        if how not in ("ignore", "warn", "raise"):
            raise ValueError(f'{kind}={how!r} is not supported. Pass "ignore", "warn" or "raise".')
    return asked


def _set(asked: dict[str, str]) -> Token[_Treatments | None]:
    by_kind = geterr() | asked
    return _current.set(None if set(by_kind.values()) == {"ignore"} else _Treatments(by_kind))


# Putting the checks in and taking them out


def _forget() -> None:
    with _lock:
        _living.pop()
        _switch()


def _switch() -> None:
    if _living and not _originals:
        for cls, attribute, replace in _replacements():
            _originals[cls, attribute] = vars(cls)[attribute]
            setattr(cls, attribute, replace(vars(cls)[attribute]))
    elif _originals and not _living:
        while _originals:
            (cls, attribute), original = _originals.popitem()
            setattr(cls, attribute, original)
        bind_operators()


def _replacements() -> Iterator[tuple[type, str, Callable[[Any], Any]]]:
    yield Jitted, "__call__", _unreplayed
    for attribute in "__call__", "accumulate", "reduce":
        yield Ufunc, attribute, functools.partial(_checked, attribute)
    for attribute in _MIXING.intersection(vars(Array)):
        yield Array, attribute, functools.partial(_checked, attribute)
    for short, name in _OPERATORS.items():
        for form in "", "r", "i":
            yield Array, f"__{form}{short}__", functools.partial(_checked, name, form=form)


def _unreplayed(call: Callable[..., Any]) -> Callable[..., Any]:
    def plain_if_checking(self: Jitted, /, *args: Any, **kwargs: Any) -> Any:
        return self._variants.function(*args, **kwargs) if _current.get() else call(self, *args, **kwargs)

    return plain_if_checking


def _checked(called: str, method: Callable[..., Any], form: str | None = None) -> Callable[..., Any]:
    """`form` is None for a method, and otherwise what comes before an operator's name: "", "r" or "i"."""

    def checked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_library = caller.startswith("fusile.") and caller != "fusile._interop.dispatch"
        name = self.__name__ if called == "__call__" else called
        if is_library or not _current.get() or (type(self) is Ufunc and self.__name__ not in vars(np)):
            return method(self, *args, **kwargs)
        if type(self) is Ufunc:
            given = args[: self.nin if called == "__call__" else 1]
        elif form is None and name != "dot":
            given = (self,)
        else:
            given = (*args[:1], self) if form == "r" else (self, *args[:1])
        given += tuple(kwargs[key] for key in ("b", "initial", "mean") if kwargs.get(key) is not None)
        # The result may be written over an operand.
        before = [taping.detached(x) if type(x) is Array else x for x in given]
        result = method(self, *args, **kwargs)
        if type(result) is Array:
            _report(name, _errors(name, before, taping.detached(result)), kwargs.get("where", True))
        return result

    return checked


# Finding errors


def _errors(name: str, given: list[Any], result: Array) -> dict[str, Array]:
    """Where each kind has occurred."""
    engine = result._value.engine
    numbers = [x.item() if isinstance(x, np.generic) else x for x in given]
    operands = [
        x if isinstance(x, int | float | complex) else creation.operand(name, x, engine) for x in numbers
    ]

    def holds(test: Callable[[Any], Any]) -> Any:
        """For all that an element of the result is made from."""
        found = [test(x) for x in operands]
        mixes = name in _MIXING
        return functools.reduce(operator.and_, [x.all() if mixes and type(x) is Array else x for x in found])

    if dt.kind(result.dtype) not in "fc":
        return {"divide": (result == result) & (operands[-1] == 0)} if name in _DIVISIONS else {}
    is_finite = holds(lambda x: ufuncs.isfinite(x) if type(x) is Array else x - x == 0)
    is_pole = name in _LOGARITHMS or (
        name in (*_DIVISIONS, "pow", "reciprocal") and operands[0 if name == "pow" else -1] == 0
    )
    is_infinite = ufuncs.isinf(result) & is_finite
    errors = {"divide": is_infinite & is_pole, "over": is_infinite & (is_pole ^ True)}
    if name in _SCALING:
        errors["under"] = (result == 0) & is_finite & holds(lambda x: x != 0)
    return errors | {"invalid": ufuncs.isnan(result) & holds(lambda x: x == x)}


def _report(name: str, errors: dict[str, Array], where: Any) -> None:
    treatments = geterr()
    where = True if name in _MIXING else where
    found = {kind: (places & where).any() for kind, places in errors.items() if treatments[kind] != "ignore"}
    wholes = {kind: x._value.whole.any() if batching.is_member(x) else x for kind, x in found.items()}
    has_occurred = transfer.to_numpy(wholes)
    for kind in filter(has_occurred.get, found):
        message = f"{_KINDS[kind]} encountered in {name}"
        if treatments[kind] == "raise":
            raise FloatingPointError(message)
        warn_at_users_line(message)
