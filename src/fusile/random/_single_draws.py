"""With no `size`, NumPy draws a Python float, which leaves a float32 array in float32. So do these draws."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from fusile import _dtypes as dt
from fusile._core.array import Array, Mode

_Class = TypeVar("_Class", bound=type)


def single_floats_are_weak(cls: _Class) -> _Class:
    """Applies to each public method that takes a `size`."""
    for name, method in list(vars(cls).items()):
        if not name.startswith("_") and "size" in (names := list(inspect.signature(method).parameters)):
            setattr(cls, name, _weakening(method, names.index("size")))
    return cls


def _weakening(method: Callable[..., Array], place_of_size: int) -> Callable[..., Array]:
    @functools.wraps(method)
    def draw(*args: Any, **kwargs: Any) -> Array:
        result = method(*args, **kwargs)
        if result._mode is Mode.SCALAR and result.dtype is dt.float64:
            size = args[place_of_size] if len(args) > place_of_size else kwargs.get("size")
            if size is None:
                result._mode = Mode.WEAK
        return result

    method.__qualname__ = f"Generator.{method.__name__}"  # which a wrong call names
    return draw
