"""What Fusile takes from NumPy as it is, because its subject is on the host: text, dates, masks and tests."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile._core import transfer
from fusile._core.array import Array

#: Names of `numpy`. Not every platform has the last two.
NAMES = [
    "False_", "ScalarType", "True_", "array2string", "array_repr", "array_str", "base_repr", "binary_repr",
    "busday_count", "busday_offset", "busdaycalendar", "bytes_", "char", "character", "clongdouble",
    "datetime64", "datetime_as_string", "datetime_data", "dtypes", "flexible", "format_float_positional",
    "format_float_scientific", "fromregex", "is_busday", "isnat", "little_endian", "longdouble", "memmap",
    "mintypecode", "object_", "rec", "recarray", "record", "sctypeDict", "str_", "strings", "timedelta64",
    "typecodes", "typename", "void",
    *{"complex256", "float128"}.intersection(vars(np)),
]  # fmt: skip


def reading(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of NumPy's functions, which gets copies on the host of the arrays among its arguments."""
    name = function.__name__

    @functools.wraps(function)
    def on_the_host(*args: Any, **kwargs: Any) -> Any:
        is_changed = name in ("put", "putmask") or (name == "fix_invalid" and not kwargs.get("copy", True))
        if type(kwargs.get("out")) is Array or (is_changed and args and type(args[0]) is Array):
            raise TypeError(f"{name}: it runs on the host, so it cannot write to a Fusile array")
        args, kwargs = transfer.read_all((args, kwargs), name)
        return function(*args, **kwargs)

    return on_the_host


def lend(namespace: dict[str, Any], module: str, reads: Callable[[str, Any], bool]) -> None:
    """Fills a module with the public names of one of NumPy's. Those that `reads` picks become `reading`."""
    source = importlib.import_module(module)
    namespace["__all__"] = sorted(set(source.__all__))
    for name in source.__all__:
        value = getattr(source, name)
        namespace[name] = reading(value) if reads(name, value) else value
