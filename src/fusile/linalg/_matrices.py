"""Checks of the arguments that the functions of `linalg` share."""

from __future__ import annotations

from typing import Any

from numpy.linalg import LinAlgError

from fusile import _dtypes as dt
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype
from fusile._numpy import creation


def inexact(name: str, x: Any) -> Array:
    """An argument in a dtype that LAPACK has. Integers become float64."""
    found = creation.operand(name, x)
    if found.dtype in dt.HALVES:
        raise TypeError(f"{name}: {found.dtype} is not supported. Use x.astype(fs.float32).")
    return as_dtype(found, dt.inexact(found.dtype))


def matrices(name: str, x: Any) -> Array:
    found = inexact(name, x)
    if found.ndim < 2:
        raise LinAlgError(f"{name}: needs an array of at least two axes, got shape {found.shape}")
    return found


def squares(name: str, x: Any) -> Array:
    found = inexact(name, x)
    check_square(name, found)
    return found


def check_square(name: str, x: Array) -> None:
    if x.ndim < 2 or x.shape[-2] != x.shape[-1]:
        raise LinAlgError(f"{name}: needs square matrices in the last two axes, got shape {x.shape}")
