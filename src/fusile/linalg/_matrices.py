"""What the functions of `linalg` share: checks of their arguments, and small pieces of notation."""

from __future__ import annotations

from typing import Any

from numpy.linalg import LinAlgError

import fusile as fs
from fusile import _dtypes as dt
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._numpy import creation


def inexact(name: str, x: Any) -> Array:
    """An argument in a dtype that LAPACK has. Integers become float64."""
    found = creation.operand(name, x)
    if found.dtype in dt.HALVES:
        raise TypeError(f"{name}: {found.dtype} is not supported. Use x.astype(fs.float32).")
    return found.astype(dt.inexact(found.dtype), copy=False)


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


def complex_of(dtype: DType) -> DType:
    return dt.complex128 if dt.real_part(dtype) is dt.float64 else dt.complex64


def conj(x: Array) -> Array:
    return fs.conj(x) if x.dtype in dt.COMPLEX else x


def adjoint(x: Array) -> Array:
    return conj(x).mT


def identity(like: Array, rows: int, columns: int | None = None) -> Array:
    """An identity matrix for each matrix of `like`."""
    one = fs.eye(rows, columns, dtype=like.dtype, device=like.device)
    return fs.broadcast_to(one, like.shape[:-2] + one.shape)


def on_diagonal(x: Array) -> Array:
    """A mask of the diagonal of the last two axes."""
    return fs.eye(x.shape[-2], x.shape[-1], dtype=dt.bool_, device=x.device)


def diagonal_of(x: Array) -> Array:
    return fs.diagonal(x, 0, -2, -1)


def from_diagonal(values: Array) -> Array:
    mask = fs.eye(values.shape[-1], dtype=dt.bool_, device=values.device)
    return fs.where(mask, values[..., None, :], 0)


def from_lower(x: Array) -> Array:
    """The Hermitian matrices that the lower triangles of `x` stand for."""
    rows = fs.arange(x.shape[-1], device=x.device)[:, None]
    return fs.where(rows > rows.mT, x, fs.where(rows == rows.mT, x.real, adjoint(x)))
