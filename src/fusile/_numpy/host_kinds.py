"""Text, dates, records and objects, which no device can hold. The functions here leave them to NumPy.

Numbers never stay on the host in this way. The library itself calls the strict functions that these wrap.
"""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import transfer
from fusile._core.arguments import DeviceLike
from fusile._core.host_data import Host
from fusile._core.shortcuts import F
from fusile._numpy import creation, ranges, sets

__all__ = [
    "arange", "array", "asanyarray", "asarray", "empty", "empty_like", "full", "full_like", "ones", "unique",
    "zeros",
]  # fmt: skip

_OBJECT = {object, np.object_, np.dtype(object), "O", "object"}


def placed(host: Host, device: DeviceLike) -> Any:
    """What a reader has made: on the device if that can hold it, and otherwise as it is."""
    is_supported = host.dtype in dt.ALL or (not host.dtype.isnative and host.dtype.newbyteorder() in dt.ALL)
    return creation.asarray(host, device=device) if is_supported else host


def _is_meant(host: Host, arguments: list[Any]) -> bool:
    """Objects are more often a mistake, such as a None among numbers, so they have to be asked for."""
    if host.dtype.kind != "O":
        return host.dtype.kind in "SUTMm" or host.dtype.names is not None
    is_asked = any(isinstance(x, type | str | np.dtype) and x in _OBJECT for x in arguments)
    return is_asked or (host.size > 0 and all(isinstance(item, str) for item in host.flat))


def _or_numpys(function: F) -> F:
    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            if kwargs.get("device") is None:
                with suppress(TypeError, ValueError, RuntimeError):  # Fusile's own error says more
                    on_host = transfer.read_all((args, kwargs), function.__name__)
                    found = getattr(np, function.__name__)(*on_host[0], **on_host[1])
                    parts = found if isinstance(found, tuple) else (found,)
                    if _is_meant(parts[0], [*args, *kwargs.values()]):
                        return (parts[0], *map(creation.asarray, parts[1:])) if parts is found else found
            raise

    return either  # type: ignore[return-value]


array, asarray = _or_numpys(creation.array), _or_numpys(creation.asarray)
asanyarray = asarray
empty, full = _or_numpys(creation.empty), _or_numpys(creation.full)
ones, zeros = _or_numpys(creation.ones), _or_numpys(creation.zeros)
empty_like, full_like = _or_numpys(creation.empty_like), _or_numpys(creation.full_like)
arange, unique = _or_numpys(ranges.arange), _or_numpys(sets.unique)
