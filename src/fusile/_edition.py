"""Tells which of the library's code is running, for what is kept on disk from one process to the next.

The files are looked at before any is imported. A module whose file is still the same once it has been
loaded, or loaded again, has the code of that moment.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np


class _Stamp(NamedTuple):
    path: str
    size: int
    changed: int  #: in nanoseconds. Unlike the time of modification, no tool can set it back


def _stamp(path: str) -> _Stamp:
    status = os.stat(path)
    return _Stamp(path, status.st_size, status.st_ctime_ns)


def _stamps(folder: str, package: str) -> Iterator[tuple[str, _Stamp]]:
    for entry in list(os.scandir(folder)):
        name, _, suffix = entry.name.partition(".")
        if suffix == "py":
            yield package if name == "__init__" else f"{package}.{name}", _stamp(entry.path)
        elif name != "__pycache__" and entry.is_dir():
            yield from _stamps(entry.path, f"{package}.{name}")


try:
    _AT_IMPORT = dict(_stamps(os.path.dirname(__file__), "fusile"))
except OSError:  # in an archive, for one
    _AT_IMPORT = {}

#: By name, the specs of the modules that are known to have that code. Each load makes a new spec.
_checked: dict[str, object] = {}


def edition() -> str | None:
    """Equal only in processes that run the same code. None where the files cannot tell."""
    for name, stamp in _AT_IMPORT.items():
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is not _checked.get(name):
            try:
                if _stamp(stamp.path) != stamp:
                    return None
            except OSError:
                return None
            _checked[name] = spec
    return _digest()


@cache
def _digest() -> str | None:
    from hashlib import sha256

    # Whole seconds are too coarse, and a read-only image may give every build of it the same time.
    if not any(stamp.changed % 10**9 for stamp in _AT_IMPORT.values()):
        return None
    stamps = sorted(map(tuple, _AT_IMPORT.values()))
    return sha256(ascii([sys.version, np.__version__, ml_dtypes.__version__, stamps]).encode()).hexdigest()
