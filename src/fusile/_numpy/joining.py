"""Joining arrays along an axis."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import arguments
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._numpy import assignment, creation, views
from fusile._numpy.dtypes import is_same_kind
from fusile._primitives import concat as primitive

__all__ = ["concat", "stack"]


def _parts(name: str, arrays: Iterable[Any]) -> list[Array]:
    parts = creation.operands(name, *arrays)
    if not parts:
        raise ValueError(f"{name}: there are no arrays to join")
    return parts


def concat(
    arrays: Iterable[Any], /, axis: int | None = 0, out: Array | None = None, *, dtype: Any = None
) -> Array:
    """The arrays joined along an existing axis, or flattened and joined if `axis` is None."""
    parts = _parts("concat", arrays)
    if axis is None:
        parts, axis = [views.ravel(part) for part in parts], 0
    if not parts[0].shape:
        raise ValueError("concat: 0-d arrays have no axis to join along. Use stack.")
    joined = primitive.concat(parts, arguments.as_axis("concat", axis, parts[0].ndim), _dtype(parts, dtype))
    return assignment.store_result("concat", out, joined)


def stack(arrays: Iterable[Any], /, axis: int = 0, out: Array | None = None, *, dtype: Any = None) -> Array:
    """Arrays of one shape, joined along a new axis."""
    parts = _parts("stack", arrays)
    joined = primitive.stack(parts, arguments.as_axis("stack", axis, parts[0].ndim + 1), _dtype(parts, dtype))
    return assignment.store_result("concat", out, joined)


def _dtype(parts: list[Array], asked: Any) -> DType | None:
    if asked is None:
        return None
    common, dtype = ops.result_type(*{part.dtype for part in parts}), dt.canonical(asked)
    if not is_same_kind(common, dtype):
        raise TypeError(f"concat: cannot convert {common} to {dtype}. Use astype.")
    return dtype
