"""Triangles and diagonals. A triangle is a pending mask, and a diagonal is a strided view."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.arguments import DeviceLike
from fusile._core.array import Array, Mode, window
from fusile._core.recipes import repeatable
from fusile._fusion.graph import as_view
from fusile._numpy import assignment, creation, ranges, views
from fusile._numpy.pointwise import choose_by
from fusile._numpy.searching import as_indices
from fusile._primitives.compact import compacted
from fusile._primitives.write import finished

__all__ = [
    "diag", "diag_indices", "diag_indices_from", "diagflat", "diagonal", "fill_diagonal", "identity", "trace",
    "tri", "tril", "tril_indices", "tril_indices_from", "triu", "triu_indices", "triu_indices_from",
]  # fmt: skip


def identity(n: int, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """The `n` by `n` identity matrix."""
    return ranges.eye(n, dtype=dtype, device=device)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float, *, device: DeviceLike = None) -> Array:
    """A matrix with ones on and below the `k`-th diagonal, and zeros above."""
    rows, columns = arguments.as_shape("tri", (N, N if M is None else M))
    offsets = creation.iota(columns, dt.int64, device) - creation.iota((rows, 1), dt.int64, device)
    return (offsets <= operator.index(k)).astype(dtype, copy=False)


def _lower(name: str, x: Array, k: int) -> Array:
    if not x.ndim:
        raise TypeError(f"{name}: a 0-d array has no triangle")
    return tri(x.shape[-2:][0], x.shape[-1], k, bool, device=x.device)


@repeatable
def tril(x: Any, /, k: int = 0) -> Array:
    """A copy with zeros above the `k`-th diagonal of the last two axes."""
    x = creation.operand("tril", x)
    return choose_by(_lower("tril", x, k), x, False)


@repeatable
def triu(x: Any, /, k: int = 0) -> Array:
    """A copy with zeros below the `k`-th diagonal of the last two axes."""
    x = creation.operand("triu", x)
    return choose_by(_lower("triu", x, k - 1), False, x)


def diagonal_view(x: Array, offset: int, axis1: int, axis2: int, mode: Mode | None = None) -> Array:
    if x.ndim < 2:
        raise ValueError(f"diagonal: needs two axes or more, got shape {x.shape}")
    offset = operator.index(offset)
    corner = views.moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    view = as_view(corner._value)
    shape, strides = (*view.shape[:-2], min(view.shape[-2:])), (*view.strides[:-2], sum(view.strides[-2:]))
    return window(x, shape, strides, view.offset, mode)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A read-only view of a diagonal of two axes. It runs along the last axis of the result."""
    return diagonal_view(creation.operand("diagonal", a), offset, axis1, axis2, Mode.READ_ONLY)


def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Array | None = None
) -> Array:
    """The sum along a diagonal."""
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


def diag(v: Any, k: int = 0) -> Array:
    """The `k`-th diagonal of a matrix, or the matrix that has a vector on that diagonal."""
    x = creation.operand("diag", v)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag: needs a vector or a matrix, got shape {x.shape}")
    if k == 0:
        return choose_by(identity(len(x), bool, device=x.device), x, False)
    result = creation.zeros_like(x, shape=(len(x) + abs(k),) * 2)
    diagonal_view(result, k, 0, 1)[...] = x
    return finished(result)


def diagflat(v: Any, k: int = 0) -> Array:
    """The matrix that has the flattened `v` on its `k`-th diagonal."""
    return diag(views.ravel(v), k)


def fill_diagonal(a: Array, val: Any, wrap: bool = False) -> None:
    """Writes `val`, repeated as needed, to `a[i, ..., i]`. With `wrap`, it starts over down a tall matrix."""
    assignment.check_destination("fill_diagonal", a)
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"fill_diagonal: needs a matrix, or axes of one length, got shape {a.shape}")
    view, values = as_view(a._value), creation.operand("fill_diagonal", val, a._value.engine)
    places = window(a, (min(a.shape),), (sum(view.strides),), view.offset)
    if values.size and wrap and a.ndim == 2:
        a.flat[:: a.shape[1] + 1] = values
    elif values.size:
        places[...] = views.cycled(values, places.shape)


def diag_indices(n: int, ndim: int = 2, *, device: DeviceLike = None) -> tuple[Array, ...]:
    """The indices of the main diagonal of an array with `ndim` axes of length `n`."""
    return (ranges.arange(n, device=device),) * ndim


def diag_indices_from(arr: Any) -> tuple[Array, ...]:
    """The indices of the main diagonal of `arr`."""
    x = creation.operand("diag_indices_from", arr)
    if x.ndim < 2 or len(set(x.shape)) > 1:
        raise ValueError(f"diag_indices_from: needs two or more axes of one length, got shape {x.shape}")
    return diag_indices(len(x), x.ndim, device=x.device)


def tril_indices(n: int, k: int = 0, m: int | None = None, *, device: DeviceLike = None) -> tuple[Array, ...]:
    """The rows and columns of the lower triangle of an `n` by `m` matrix."""
    lower = tri(n, m, k, bool, device=device)
    return as_indices(compacted(lower, _count_up_to(k, *lower.shape)), lower.shape)


def triu_indices(n: int, k: int = 0, m: int | None = None, *, device: DeviceLike = None) -> tuple[Array, ...]:
    """The rows and columns of the upper triangle of an `n` by `m` matrix."""
    lower = tri(n, m, k - 1, bool, device=device)
    return as_indices(compacted(~lower, lower.size - _count_up_to(k - 1, *lower.shape)), lower.shape)


def _count_up_to(k: int, rows: int, columns: int) -> int:
    """The elements on and below the `k`-th diagonal."""
    k = min(max(operator.index(k), -rows), columns)  # or the sums could overflow
    return int((np.arange(1, rows + 1) + k).clip(0, columns).sum())


def _matrix(name: str, arr: Any) -> Array:
    x = creation.operand(name, arr)
    if x.ndim != 2:
        raise ValueError(f"{name}: needs a matrix, got shape {x.shape}")
    return x


def tril_indices_from(arr: Any, k: int = 0) -> tuple[Array, ...]:
    """The rows and columns of the lower triangle of `arr`."""
    x = _matrix("tril_indices_from", arr)
    return tril_indices(x.shape[0], k, x.shape[1], device=x.device)


def triu_indices_from(arr: Any, k: int = 0) -> tuple[Array, ...]:
    """The rows and columns of the upper triangle of `arr`."""
    x = _matrix("triu_indices_from", arr)
    return triu_indices(x.shape[0], k, x.shape[1], device=x.device)
