"""The element types that arrays and kernels can hold."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Number: TypeAlias = bool | int | float | complex

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)

SIGNED = (int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
HALVES = (float16, bfloat16)
FLOATS = (*HALVES, float32, float64)
COMPLEX = (complex64, complex128)
ALL = (bool_, *SIGNED, *UNSIGNED, *FLOATS, *COMPLEX)

#: The unsigned integer with that many bytes.
WORDS = {dtype.itemsize: dtype for dtype in UNSIGNED}

_CANONICAL = {dtype: dtype for dtype in ALL}
_KINDS = {dtype: "f" if dtype is bfloat16 else dtype.kind for dtype in ALL}
_PARTS = {complex64: float32, complex128: float64}


class Alias:
    """The base of `fs.float32` and its kin, which NumPy would be slow to convert."""

    dtype: Any


def canonical(dtype: Any) -> DType:
    """The one object that stands for `dtype`, so that dtypes can be compared with `is`."""
    if isinstance(dtype, Alias):
        return dtype.dtype
    found = np.dtype(dtype)
    try:
        return _CANONICAL[found if found.isnative else found.newbyteorder()]
    except KeyError:
        raise TypeError(
            f"dtype {found} cannot live on a device. Fusile arrays hold {', '.join(map(str, ALL))}."
        ) from None


def kind(dtype: DType) -> str:
    """NumPy's kind letter (one of "biufc"), which NumPy itself does not give for bfloat16."""
    return _KINDS[dtype]


def real_part(dtype: DType) -> DType:
    """The dtype of the real part of a value."""
    return _PARTS.get(dtype, dtype)


def widened(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is carried out in: float32 for half precision."""
    return float32 if dtype is float16 or dtype is bfloat16 else dtype


def inexact(dtype: DType) -> DType:
    """`dtype` if it is floating or complex, and float64 for an integer or a bool."""
    return dtype if _KINDS[dtype] in "fc" else float64


@cache
def integer_range(dtype: DType) -> range:
    """The values that an integer dtype holds."""
    count = 1 << 8 * dtype.itemsize
    return range(count) if dtype.kind == "u" else range(-count // 2, count // 2)


def convert(value: Number, dtype: DType) -> Number:
    """A Python number rounded to `dtype`, with NumPy's error for an integer that does not fit."""
    if type(value) is int:  # these are ten times as fast as asking NumPy
        if dtype.kind in "iu" and value in integer_range(dtype):
            return value
        if (dtype is float32 or dtype is float64) and abs(value) <= 1 << 24:
            return float(value)
    with np.errstate(all="ignore"):
        return dtype.type(float(value.real) if dtype is bfloat16 else value).item()
