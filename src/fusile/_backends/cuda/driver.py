"""Calling NVIDIA's libraries: checked results, and loading without the GIL."""

from __future__ import annotations

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from fusile import _native
from fusile._errors import DeviceError, OutOfMemoryError


def call(function: Any, *args: Any) -> Any:
    """Calls the driver, whose bindings return a status and then the results. Gives the result, if any."""
    result = function(*args)
    if result[0]:
        raise error(function.__name__, int(result[0]))
    return result[-1]


def error(call: str, status: int) -> Exception:
    try:
        name = driver.CUresult(status).name
    except ValueError:  # the driver is newer than the bindings
        name = f"status {status}"
    kind = OutOfMemoryError if name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
    return kind(f"{call} failed with {name}")


def preload(library: str, *companions: str) -> None:
    """Opens a wheel's library ahead of its bindings, which would hold the GIL for as long as that takes.

    Companions are patterns for the libraries that it opens by name, and so finds only if they are open.
    """
    try:
        ctypes.CDLL(library, os.RTLD_NOLOAD)
    except OSError:
        wheels = find_spec("nvidia")
        for folder in (wheels and wheels.submodule_search_locations) or ():
            if (path := Path(folder, "cu13", "lib", library)).exists():
                for each in (path, *(found for name in companions for found in path.parent.glob(name))):
                    _native.preload(str(each))
                return
