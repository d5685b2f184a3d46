"""Host data as a plain NumPy array, with nothing lost on the way.

`numpy.asarray` drops a mask, and rounds the integers of a table that also has floats or gaps. The columns and
tables of pandas, xarray and Arrow are known by their methods, since naming their types would import them.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from fusile import _dtypes as dt
from fusile._dtypes import DType

Host: TypeAlias = np.ndarray[Any, Any]

_PLAIN = frozenset([bool, int, float, complex, str, np.ndarray, *[dtype.type for dtype in dt.ALL]])

#: NumPy leaves these functions to a column's own methods, which skip its gaps.
_SKIP_GAPS = frozenset([
    "all", "any", "argmax", "argmin", "argsort", "cumprod", "cumsum", "max", "mean", "min", "prod", "std",
    "sum", "var",
])  # fmt: skip


def as_numpy(name: str, obj: Any, dtype: DType | None = None) -> Host:
    """`numpy.asarray` for an argument of the function `name`, or a `TypeError` where that would lose data."""
    plain = obj if type(obj) in _PLAIN else _checked(name, obj, dtype)
    if dtype is None:
        return np.asarray(plain)
    with np.errstate(all="ignore"):
        return np.asarray(plain, dtype)


def refuse_mask(name: str, obj: Any) -> None:
    if isinstance(obj, np.ndarray) and type(obj) is not np.ndarray and np.ma.is_masked(obj):
        raise TypeError(
            f"{name}: got a masked array, and a Fusile array has no mask. "
            "Pass its .filled(value), or its .data to ignore the mask."
        )


def _checked(name: str, obj: Any, dtype: DType | None) -> Any:
    if isinstance(obj, list | tuple):
        return obj if _PLAIN.issuperset(map(type, obj)) else [_checked(name, item, dtype) for item in obj]
    refuse_mask(name, obj)
    if columns := _columns(obj):
        return _table(name, columns, dtype)
    gaps = _gaps(obj)
    return _column_with_gaps(name, obj, gaps, dtype) if gaps is not None and gaps.any() else obj


def _columns(obj: Any) -> list[tuple[Any, Any]] | None:
    """A table's labels and columns, unless it is a plain matrix."""
    if hasattr(obj, "column_names"):  # Arrow
        return list(zip(obj.column_names, obj.columns, strict=True))
    if hasattr(obj, "columns") and hasattr(obj, "items"):  # pandas
        dtypes = set(obj.dtypes)
        return None if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype) else list(obj.items())
    return None


def _table(name: str, columns: list[tuple[Any, Any]], dtype: DType | None) -> Host:
    parts = [as_numpy(name, column, dtype) for _, column in columns]
    table = np.stack(parts, 1)
    for (label, _), part, stored in zip(columns, parts, table.T, strict=True):
        with np.errstate(all="ignore"):
            is_mixed = part.dtype.kind in "iu" and stored.dtype.kind in "fc"
            is_rounded = is_mixed and np.any(stored.real.astype(part.dtype) != part)
        if is_rounded:
            raise TypeError(
                f"{name}: the columns have the common dtype {table.dtype}, which would round the integers "
                f"of {label!r}. Pass that column separately, or ask fs.asarray for a dtype."
            )
    return table


def _gaps(obj: Any) -> Host | None:
    for method in ("isna", "isnull", "is_null"):
        if hasattr(obj, method):
            return np.asarray(getattr(obj, method)())
    return None


def _column_with_gaps(name: str, column: Any, gaps: Host, dtype: DType | None) -> Any:
    """NaN stands for a gap, so the result must be floating."""
    if name in _SKIP_GAPS:
        raise TypeError(
            f"{name}: the {type(column).__name__} has missing values, which a Fusile array cannot mask. "
            "Drop or fill them, or convert it with fs.asarray(data, float), which makes them NaN."
        )
    if dtype is None:
        first = int(gaps.argmin()) if gaps.ndim == 1 else None
        # NumPy gives floats for integers with gaps, so the dtype comes from an element that is present.
        dtype = np.asarray(column if first is None else column[first : first + 1]).dtype
    if dtype.kind in "biu":
        raise TypeError(
            f"{name}: the {type(column).__name__} has missing values, and an array of {dtype} has no mask "
            "for them. Drop or fill them, or convert it with fs.asarray(data, float), which makes them NaN."
        )
    return column
