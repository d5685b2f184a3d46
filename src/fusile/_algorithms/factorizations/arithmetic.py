"""Arithmetic on real or complex scalars that keeps clear of overflow and underflow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType


def by_parts(function: Callable[[Scalar], Scalar], z: Scalar) -> Scalar:
    return z.builder.complex(function(z.real), function(z.imag)) if z.dtype.kind == "c" else function(z)


def times(z: Scalar, real: Any) -> Scalar:
    return by_parts(lambda part: part * real, z)


def over(z: Scalar, real: Any) -> Scalar:
    return by_parts(lambda part: part / real, z)


def conj(z: Scalar) -> Scalar:
    return z.builder.conj(z)


def size(z: Scalar) -> Scalar:
    """The magnitude of the larger part, or NaN."""
    return larger(abs(z.real), abs(z.imag)) if z.dtype.kind == "c" else abs(z)


def larger(x: Scalar, y: Any) -> Scalar:
    return x.builder.primitive("max", x, y)


def squared(z: Scalar) -> Scalar:
    """The square of the magnitude."""
    return z.real * z.real + z.imag * z.imag if z.dtype.kind == "c" else z * z


def epsilon(dtype: DType) -> float:
    """The largest relative error of rounding."""
    return float(np.finfo(dtype).eps) / 2


def tiny(dtype: DType) -> float:
    return float(np.finfo(dtype).tiny)


def exponent(x: Scalar) -> Scalar:
    """That of a real number's leading bit, within what `power_of_two` takes with either sign."""
    b, info = x.builder, np.finfo(x.dtype)
    bits = b.primitive("bitcast", abs(x), dtype=dt.WORDS[x.dtype.itemsize])
    return _within_range((bits >> info.nmant).astype(dt.int32) - (info.maxexp - 1), x.dtype)


def power_of_two(power: Scalar, dtype: DType) -> Scalar:
    """The nearest that is a normal number, and has a normal reciprocal."""
    info = np.finfo(dtype)
    field = (_within_range(power, dtype) + (info.maxexp - 1)).astype(dt.WORDS[dtype.itemsize])
    return power.builder.primitive("bitcast", field << info.nmant, dtype=dtype)


def unit_scale(x: Scalar) -> Scalar:
    """A power of two that takes a real number near to 1."""
    return power_of_two(-exponent(x), x.dtype)


def _within_range(power: Scalar, dtype: DType) -> Scalar:
    b, lowest = power.builder, int(np.finfo(dtype).minexp)
    return b.minimum(b.maximum(power, lowest), -lowest)
