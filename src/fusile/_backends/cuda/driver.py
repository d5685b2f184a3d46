"""Calling NVIDIA's libraries: checked results, and a clear error for one that is missing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver
from cuda.pathfinder import load_nvidia_dynamic_lib

from fusile._backends.cuda import INSTALL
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


@contextmanager
def loading(library: str) -> Iterator[str]:
    """Opens one of NVIDIA's libraries, such as "cuBLAS", for a block that imports and tries its bindings.

    It gives the library's path.
    """
    try:
        yield str(load_nvidia_dynamic_lib(library.lower()).abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"{library} or its bindings were not found ({error}). {INSTALL}") from None
