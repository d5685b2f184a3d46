"""Moving trees of arrays to a device."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile import _trees
from fusile._backends import device_table
from fusile._core import arguments
from fusile._core.arguments import DeviceLike
from fusile._core.array import Array
from fusile._numpy import creation

__all__ = ["cpu", "gpu", "to_device"]


def to_device(tree_: Any, device: DeviceLike, /, dtype: Any = None) -> Any:
    """The tree with each array, NumPy's included, on `device`. `dtype` converts the floating ones.

    An array that appears twice moves once and stays shared. A model's buffers keep at least float32.
    """
    engine = arguments.engine_of(device)
    dtype = None if dtype is None else dt.canonical(dtype)
    walked = _trees.walk(tree_)
    _trees.refuse_hidden("to_device", walked, _trees.Use.KEEP)
    roles = walked.roles() if dtype is not None and dtype in dt.HALVES else {}

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, Array | np.ndarray) or leaf.dtype.kind in "OSUMm":
            return leaf
        converts = dtype is not None and dt.kind(dt.canonical(leaf.dtype)) == "f"
        target = dt.float32 if roles.get(id(leaf)) is _trees.Role.BUFFER else dtype
        return creation.asarray(leaf, target if converts else None, device=engine.device)

    return _trees.mapped(place, walked)


def gpu(tree_: Any, /, dtype: Any = None) -> Any:
    """`to_device` for the GPU. Where there is none it warns once, and uses the default device."""
    device = device_table.device(None)
    if not device._engine.limits.gpu:
        device = next((found for found in device_table.devices() if found._description.gpu), device)
    if not device._engine.limits.gpu:
        _warn_of_no_gpu()
    return to_device(tree_, device, dtype)


def cpu(tree_: Any, /, dtype: Any = None) -> Any:
    """`to_device` for the CPU."""
    return to_device(tree_, "cpu", dtype)


@cache
def _warn_of_no_gpu() -> None:
    fallback = device_table.device(None)
    message = f"fs.gpu: no GPU was found, so arrays go to {fallback}. `python -m fusile info` says why."
    warnings.warn(message, RuntimeWarning, stacklevel=3)
