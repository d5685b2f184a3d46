"""A product of floats that leaves their range only if its result does.

A reduction multiplies every n-th factor first. Of `[1e3, 1e-3] * 100` it would get an infinity and a zero,
and so NaN. Here each number is a fraction from 0.5 to 1 and an exponent of two, which rounds the same. The
pair travels as a complex number, since every schedule can reduce those.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder
from fusile._compiler.op import own_op
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import Node, Value
from fusile._fusion.layout import Shape
from fusile._fusion.operations import Reducer, Reduction

#: The exponents of this many float32 factors add up exactly in float32.
_SHORT = 1 << 16


def product(x: Value, axes: Shape, length: int, dtype: DType, shape: Shape) -> Node:
    """The product in `dtype` over the axes, which hold `length` factors."""
    engine = x.engine
    is_wide = dtype is dt.float64 or (length > _SHORT and engine.limits.float64)
    pair = dt.complex128 if is_wide else dt.complex64
    factors = pending(engine, _split(dtype=dt.real_part(pair)), (x,), pair, x.shape)
    whole = pending(engine, Reduction(_PRODUCT, axes, pair), (factors,), pair, shape)
    return pending(engine, _join(dtype=dtype), (whole,), dtype, shape)


@own_op("frexp", cost=10)
def _split(b: Builder, factor: Any, *, dtype: DType) -> Scalar:
    x, info = b.astype(factor, dtype), np.finfo(dtype)
    word = dt.int32 if dtype is dt.float32 else dt.int64
    all_ones, of_a_half = 2 * info.maxexp - 1, info.maxexp - 2  # values of the exponent's field
    is_subnormal = abs(x) < float(info.smallest_normal)
    bits = b.primitive("bitcast", b.select(is_subnormal, x * 2.0**64, x), dtype=word)
    field = (bits >> info.nmant) & all_ones
    fraction = b.primitive("bitcast", bits ^ ((field ^ of_a_half) << info.nmant), dtype=dtype)
    exponent = (field - of_a_half).astype(dt.int32).astype(dtype)
    is_special = (field == 0) | (field == all_ones)
    return b.complex(b.select(is_special, x, fraction), b.select(is_subnormal, exponent - 64, exponent))


class _Product(Reducer):
    def merge(self, b: Builder, state: Sequence[Scalar], other: Sequence[Scalar]) -> list[Scalar]:
        fraction, exponent = state[0].real * other[0].real, state[0].imag + other[0].imag
        is_small = abs(fraction) < 0.5
        return [
            b.complex(b.select(is_small, 2 * fraction, fraction), b.select(is_small, exponent - 1, exponent))
        ]


_PRODUCT = _Product("prod", "multiply", 1)


@own_op("ldexp", cost=20)
def _join(b: Builder, pair: Scalar, *, dtype: DType) -> Scalar:
    exponent = b.minimum(b.maximum(pair.imag, -4096), 4096).astype(dt.int32)
    return b.ldexp(pair.real, exponent).astype(dtype)
