"""Questions about dtypes. NumPy answers, except about bfloat16."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy import dtype

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core.array import Array
from fusile._dtypes import DType, bfloat16

__all__ = ["can_cast", "dtype", "finfo", "iinfo", "isdtype", "issubdtype", "promote_types", "result_type"]

_KIND_ORDER = {"b": 0, "u": 1, "i": 2, "f": 3, "c": 4}
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _dtype_of(x: Any) -> DType:
    return dt.canonical(x.dtype if isinstance(x, Array | np.ndarray | np.generic) else x)


def finfo(type: Any, /) -> np.finfo[Any]:
    """The limits of a floating dtype, or of an array's: `eps`, `max`, `min`, `smallest_normal` and more."""
    limits: Any = ml_dtypes.finfo if _dtype_of(type) is bfloat16 else np.finfo
    return limits(_dtype_of(type))


def iinfo(type: Any, /) -> np.iinfo[Any]:
    """The limits of an integer dtype, or of an array's: `bits`, `min` and `max`."""
    return np.iinfo(_dtype_of(type))


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arrays, dtypes and Python numbers promote to. Python numbers give only their kind."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: needs at least one array or dtype")
    numbers = (bool, int, float, complex)
    types: list[Any] = [type(x) if type(x) in numbers else _dtype_of(x) for x in arrays_and_dtypes]
    return ops.result_type(*types)


def promote_types(type1: Any, type2: Any, /) -> DType:
    """The smallest dtype that both can be cast to safely."""
    return ops.result_type(dt.canonical(type1), dt.canonical(type2))


def can_cast(from_: Any, to: Any, casting: str = "safe") -> bool:
    """Whether the rule `casting` allows a dtype, or an array's, to be cast to another."""
    source, target = _dtype_of(from_), dt.canonical(to)
    if casting == "same_kind":
        return is_same_kind(source, target)
    if casting == "safe" and bfloat16 in (source, target):
        return ops.result_type(source, target) is target
    return np.can_cast(source, target, casting)  # type: ignore[arg-type]


def is_same_kind(source: DType, target: DType) -> bool:
    """NumPy's "same_kind" casting rule."""
    return _KIND_ORDER[dt.kind(source)] <= _KIND_ORDER[dt.kind(target)]


def check_cast(name: str, source: DType | type, target: DType, casting: str) -> None:
    """Raises unless the rule allows the cast. A Python number may become any dtype of its kind or above."""
    if isinstance(source, type):
        source = ops.result_type(source, target)
    if not can_cast(source, target, casting):
        raise TypeError(
            f"{name}: cannot cast {source} to {target} under the rule {casting!r}. "
            'Use astype, or pass casting="unsafe".'
        )


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a kind: a dtype, a name such as "real floating", or any of a tuple of these."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dt.canonical(dtype) is dt.canonical(kind)
    if kind not in _KINDS:
        raise ValueError(f"isdtype: {kind!r} is not a kind. The kinds are {', '.join(map(repr, _KINDS))}.")
    return dt.kind(dt.canonical(dtype)) in _KINDS[kind]


def issubdtype(arg1: Any, arg2: Any) -> bool:
    """Whether a dtype is `arg2`, or belongs to an abstract type such as `floating`."""
    arg1 = arg1.dtype if isinstance(arg1, Array) else arg1
    if arg1 in (bfloat16, ml_dtypes.bfloat16):
        return np.issubdtype(arg1, arg2) or any(arg2 is kind for kind in (np.floating, np.inexact, np.number))
    return np.issubdtype(arg1, arg2)


def inexact_type(*values: Any) -> DType:
    """The dtype in which NumPy would average the values: integers become float64."""
    return ops.result_type(result_type(*values), float)
