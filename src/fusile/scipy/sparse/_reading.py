"""The entries that a constructor's argument describes."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import fusile as fs
from fusile._core import arguments
from fusile._core.array import Array
from fusile._numpy import creation
from fusile._primitives.sparse import labels
from fusile.scipy.sparse._entries import Entries, SparseIndexError, checked, indices, on_host, picks, placed


def is_scipys(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def as_shape(name: str, shape: Any) -> tuple[int, int]:
    found = arguments.integers(name, shape)
    if len(found) != 2 or min(found) < 0:
        raise ValueError(f"{name}: the shape must be two extents that are not negative, unlike {found}")
    return found[0], found[1]


def read(name: str, format: str, given: Any, shape: Any, dtype: Any) -> Entries:
    """Triplets are merged for a compressed format, as in SciPy."""
    if is_scipys(given):
        return _from_scipy(name, given, dtype)
    if not isinstance(given, tuple):
        return _from_dense(name, given, dtype)
    if len(given) == 3 and format != "coo":
        return _from_compressed(name, format, *given, shape, dtype)
    if len(given) == 2 and all(isinstance(extent, int | np.integer) for extent in given):
        nowhere = np.zeros(0, np.int64)
        return placed(fs.zeros(0, dtype), nowhere, nowhere, as_shape(name, given))
    if len(given) == 2 and hasattr(given[1], "__len__") and len(given[1]) == 2:
        entries = _from_triplets(name, given[0], *given[1], shape=shape, dtype=dtype)
        return entries if format == "coo" else entries.merged() if format == "csr" else entries.T.merged().T
    forms = "(data, (row, col))" + ("" if format == "coo" else ", (data, indices, indptr)")
    raise (TypeError if format == "coo" else ValueError)(f"{name}: a tuple must be {forms} or a shape")


def _values(name: str, data: Any, dtype: Any, *others: Any) -> Array:
    engine = creation.engine_among((data, *others))
    values = fs.asarray(data, dtype, device=engine.device if engine else None)
    if values.ndim != 1:
        raise ValueError(f"{name}: data must have one axis, not shape {values.shape}")
    return values


def _from_triplets(name: str, data: Any, row: Any, col: Any, *, shape: Any, dtype: Any) -> Entries:
    height, width = (None, None) if shape is None else as_shape(name, shape)
    rows, columns = checked(name, "row", row, height), checked(name, "column", col, width)
    values = _values(name, data, dtype, row, col)
    if not len(values) == len(rows) == len(columns):
        raise ValueError(
            f"{name}: there are {len(values)} values, {len(rows)} rows and {len(columns)} columns"
        )
    return Entries(values, rows, columns)


def _from_compressed(
    name: str, format: str, data: Any, inner: Any, indptr: Any, shape: Any, dtype: Any
) -> Entries:
    starts, values = indices(name, "indptr", indptr), _values(name, data, dtype, inner, indptr)
    inner, counts = indices(name, "indices", inner), np.diff(starts)
    height, width = (
        (len(counts), None) if shape is None else as_shape(name, shape)[:: 1 if format == "csr" else -1]
    )
    if len(starts) != height + 1:
        raise ValueError(f"{name}: indptr has {len(starts)} elements, where {height + 1} are needed")
    if len(values) != len(inner):
        raise ValueError(f"{name}: there are {len(values)} values and {len(inner)} indices")
    if starts[0] or (starts[1:] < starts[:-1]).any():
        raise ValueError(f"{name}: indptr must start at 0 and never fall")
    if (end := int(starts[-1])) > len(inner):
        raise SparseIndexError(f"{name}: indptr ends at {end}, but there are only {len(inner)} entries")
    across = checked(name, "column" if format == "csr" else "row", inner[:end], width)
    along = labels(np.repeat(np.arange(height), counts), height)
    entries = Entries(values if end == len(values) else values[:end], along, across)
    return entries if format == "csr" else entries.T


def _from_scipy(name: str, matrix: Any, dtype: Any) -> Entries:
    """Its indices are checked too, since SciPy itself lets some bad ones pass."""
    if matrix.format in ("csr", "csc"):
        return _from_compressed(
            name, matrix.format, matrix.data, matrix.indices, matrix.indptr, matrix.shape, dtype
        )
    coo = matrix.tocoo()
    return _from_triplets(name, coo.data, coo.row, coo.col, shape=coo.shape, dtype=dtype)


def _from_dense(name: str, given: Any, dtype: Any) -> Entries:
    is_on_device = any(type(leaf) is Array for leaf in fs.tree.leaves(given))
    x = fs.asarray(given) if is_on_device else np.asarray(given)
    x = x.reshape(1, -1) if x.ndim < 2 and name.endswith("matrix") else x
    if x.ndim != 2:
        raise ValueError(f"{name}: the array must have two axes, not shape {x.shape}")
    places = np.flatnonzero(on_host(name, x != 0))
    values = picks(x.reshape(-1), places) if type(x) is Array else x.reshape(-1)[places]
    return placed(fs.asarray(values, dtype), *divmod(places, x.shape[1]), x.shape)
