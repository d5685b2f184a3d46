"""Calling NVIDIA's libraries: checked results, and a clear error for one that is missing."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cuda.bindings import driver
from cuda.pathfinder import load_nvidia_dynamic_lib

from fusile._backends.cuda import INSTALL
from fusile._errors import DeviceError, OutOfMemoryError

#: The files of the libraries that take tens of milliseconds to open. NVRTC 13.0 needs its builtins.
SLOW_TO_OPEN = {
    "NVRTC": ("nvrtc-builtins", "nvrtc"),
    "cuBLAS": ("cublas",),
    "cuFFT": ("cufft",),
    "cuSOLVER": ("cusolver",),
}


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


@cache
def _open_without_gil(name: str) -> None:
    """Opens the library of NVIDIA's wheel, the pathfinder's first choice too, unless another is open.

    The pathfinder would hold the GIL meanwhile, and has no way to give a path without opening it.
    """
    wheels, dlopen = find_spec("nvidia"), ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    for folder in (wheels and wheels.submodule_search_locations) or ():
        for path in Path(folder).glob(f"cu13/lib/lib{name}.so.*"):
            if not dlopen(path.name.encode(), os.RTLD_LAZY | os.RTLD_NOLOAD):
                dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_GLOBAL)


@contextmanager
def loading(library: str) -> Iterator[str]:
    """Opens one of NVIDIA's libraries, such as "cuBLAS", for a block that imports and tries its bindings.

    It gives the library's path.
    """
    for name in SLOW_TO_OPEN.get(library, ()):
        _open_without_gil(name)
    try:
        yield str(load_nvidia_dynamic_lib(library.lower()).abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"{library} or its bindings were not found ({error}). {INSTALL}") from None
