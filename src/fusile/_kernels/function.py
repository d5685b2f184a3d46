"""What both decorators make of a function: a callable with one compiled variant for each signature."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from fusile._compiler.frontend.source import Source, source_of
from fusile._core.array import Array
from fusile._errors import KernelArgumentError
from fusile._kernels.binding import Fetch
from fusile._stored_names import importable_name

#: Variants are tried in turn, so only the latest are kept.
MOST_VARIANTS = 64


class Variant(Protocol):
    @property
    def fetch(self) -> Fetch: ...


V = TypeVar("V", bound=Variant)

#: A variant that fits a call, with the arrays and the numbers that it takes from it.
_Found: TypeAlias = tuple[V, tuple[list[Array], tuple[Any, ...]]]


class DeviceFunction(ABC, Generic[V]):
    __name__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], bounds_check: bool) -> None:
        if not callable(function):
            raise TypeError(f"expected a function to decorate, not {function!r}. Give options by keyword.")
        self.__name__ = type(function).__name__
        functools.update_wrapper(self, function, updated=())
        self._function = function if isinstance(function, FunctionType) else _calling(function)
        self._bounds_check = bounds_check
        self._variants: dict[Hashable, tuple[V, ...]] = _variants(
            source_of(self._function), type(self).__name__, bounds_check
        )

    @abstractmethod
    def __call__(self, /, *args: Any, **keywords: Any) -> Any: ...

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return importable_name(self) or (type(self), (self.__wrapped__, self._bounds_check))

    def __repr__(self) -> str:
        return f"<fusile {type(self).__name__.lower()} {self.__name__}>"

    def _find(self, key: Hashable, args: Any, keywords: Any, size: Any) -> _Found[V] | None:
        for variant in self._variants.get(key, ()):
            if found := variant.fetch(self._function, args, keywords, size):
                return variant, found
        return None

    def _keep(self, key: Hashable, variant: V, args: Any, keywords: Any, size: Any) -> _Found[V]:
        found = variant.fetch(self._function, args, keywords, size)
        if found is None:
            raise KernelArgumentError(
                f"{self.__name__}: something differs each time it is read. Pass its value instead."
            )
        # Last, or one that keeps a bounds check would take over the calls that ran without it.
        self._variants[key] = (*self._variants.get(key, ()), variant)[-MOST_VARIANTS:]
        return variant, found


@functools.lru_cache(maxsize=1024)
def _variants(source: Source, kind: str, bounds_check: bool) -> dict[Hashable, Any]:
    """Closures of the same code share their variants, so making one in a loop compiles nothing."""
    return {}


def _calling(callee: Callable[..., Any]) -> Any:
    def call(*args: Any) -> Any:
        return callee(*args)

    return call
