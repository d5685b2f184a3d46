"""NumPy's sort order, in which NaN comes last and the two zeros are equal, as keys of unsigned integers."""

from __future__ import annotations

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType


def key_type(dtype: DType) -> DType:
    return dt.uint64 if dtype.itemsize == 8 else dt.uint32


def sort_key(b: Builder, bits: Scalar, dtype: DType, descending: Scalar) -> Scalar:
    """An unsigned integer that sorts as the real value of `dtype` with these bits does."""
    ones = (1 << 8 * dtype.itemsize) - 1
    sign = ones // 2 + 1
    word = bits.astype(key_type(dtype))
    flip = b.select(descending, b.constant(ones, word.dtype), 0)
    if dt.kind(dtype) != "f":
        return word ^ (flip ^ sign if dtype.kind == "i" else flip)
    magnitude, infinity = word & (sign - 1), np.array(np.inf, dtype).view(bits.dtype).item()
    key = b.select((word ^ flip) >= sign, sign - magnitude, sign + magnitude)
    return b.select(magnitude > infinity, ones, key)


def exact_key(b: Builder, bits: Scalar, dtype: DType) -> Scalar:
    """A rising key that `bits_of` turns back. So it has -0.0 before 0.0, and an order among the NaNs."""
    sign, word = 1 << 8 * dtype.itemsize - 1, bits.astype(key_type(dtype))
    if dt.kind(dtype) != "f":
        return word ^ sign if dtype.kind == "i" else word
    ones = 2 * sign - 1
    return (b.select(word >= sign, word ^ ones, word ^ sign) - _negative_nans(dtype)) & ones


def bits_of(b: Builder, key: Scalar, dtype: DType) -> Scalar:
    sign = 1 << 8 * dtype.itemsize - 1
    if dt.kind(dtype) != "f":
        return key ^ sign if dtype.kind == "i" else key
    word = key + _negative_nans(dtype)
    return b.select(word & sign != 0, word ^ sign, ~word)


def _negative_nans(dtype: DType) -> int:
    """How many there are. They would come first, and taking this from every key wraps them to the end."""
    infinity = np.array(np.inf, dtype).view(dt.WORDS[dtype.itemsize]).item()
    return (1 << 8 * dtype.itemsize - 1) - 1 - infinity
