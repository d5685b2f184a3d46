"""NumPy's sort order, in which NaN comes last and the two zeros are equal, and binary search by it."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder
from fusile._compiler.op import own_op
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


def precedes(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    if x.dtype in dt.COMPLEX:
        x_class, y_class = (2 * b.isnan(z.real).astype(dt.int32) + b.isnan(z.imag) for z in (x, y))
        by_imag = ~precedes(b, y.real, x.real) & precedes(b, x.imag, y.imag)
        return b.select(x_class == y_class, precedes(b, x.real, y.real) | by_imag, x_class < y_class)
    return (x < y) | (b.isnan(y) & ~b.isnan(x)) if dt.kind(x.dtype) == "f" else x < y


@own_op("searchsorted", cost=128)
def searching(b: Builder, *operands: Any, right: bool, unrolled: int) -> Scalar:
    """Where `value` belongs in a sorted line that is not empty.

    Every search takes the same `steps`, the bit length of `length`, so lanes stay together. `unrolled` is a
    number of steps that is enough, to be written out, or 0 for a loop.
    """
    table, start, stride, length, steps, value = operands
    passed = b.variable(0, length.dtype)

    def advance(jump: Scalar | int) -> None:
        reach = passed + jump
        element = table[(start + (b.minimum(reach, length) - 1) * stride).astype(b.index)].astype(value.dtype)
        goes_on = ~precedes(b, value, element) if right else precedes(b, element, value)
        passed.set(b.select(goes_on & (reach <= length), reach, passed))

    if unrolled:
        for step in reversed(range(unrolled)):
            advance(1 << step)
    else:
        jump = b.variable(b.constant(1, length.dtype) << (steps - 1))
        with b.range(0, steps):
            advance(jump)
            jump.set(jump >> 1)
    return passed.astype(dt.int64)
