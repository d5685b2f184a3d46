"""First weights, to assign in place of a layer's own: `layer.weight = he_normal(layer.weight.shape)`.

A shape of two axes is a `Dense` layer's (n_in, n_out), and a longer one a `Conv`'s (n_out, n_in, *window).
The fan-in is n_in times the window's size, and the fan-out n_out times that.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import fusile as fs
from fusile import Array, _missing
from fusile import _dtypes as dt
from fusile.nn import _operands
from fusile.nn._activations import normal_cdf

__all__ = [
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "orthogonal",
    "truncated_normal",
]


def glorot_uniform(
    shape: Sequence[int], gain: float = 1.0, *, dtype: Any = np.float32, rng: Any = None
) -> Array:
    """Uniform, with a variance of 2 * gain**2 / (fan-in + fan-out). `Dense` starts with these."""
    return _operands.uniform(rng, _checked(shape), float(gain) * math.sqrt(6 / sum(_fans(shape))), dtype)


def glorot_normal(
    shape: Sequence[int], gain: float = 1.0, *, dtype: Any = np.float32, rng: Any = None
) -> Array:
    """Normal, with a variance of 2 * gain**2 / (fan-in + fan-out)."""
    return _normal(shape, float(gain) * math.sqrt(2 / sum(_fans(shape))), dtype, rng)


def he_uniform(shape: Sequence[int], *, dtype: Any = np.float32, rng: Any = None) -> Array:
    """Uniform, with a variance of 2 / fan-in, which suits `relu`."""
    return _operands.uniform(rng, _checked(shape), math.sqrt(6 / _fans(shape)[0]), dtype)


def he_normal(shape: Sequence[int], *, dtype: Any = np.float32, rng: Any = None) -> Array:
    """Normal, with a variance of 2 / fan-in, which suits `relu`."""
    return _normal(shape, math.sqrt(2 / _fans(shape)[0]), dtype, rng)


def lecun_normal(shape: Sequence[int], *, dtype: Any = np.float32, rng: Any = None) -> Array:
    """Normal, with a variance of 1 / fan-in."""
    return _normal(shape, math.sqrt(1 / _fans(shape)[0]), dtype, rng)


def truncated_normal(
    shape: Sequence[int], std: float = 1.0, *, dtype: Any = np.float32, rng: Any = None
) -> Array:
    """Normal with the deviation `std`, but never beyond twice that. What is left deviates by 0.88 * std."""
    uniform = _operands.generator(rng).random(_checked(shape), dtype=dt.float32)
    share = 0.5 + (uniform - 0.5) * math.erf(math.sqrt(2))
    x = (share - 0.5) * math.sqrt(2 * math.pi)
    for _ in range(5):  # Newton's method for normal_cdf(x) = share, which closes in from the side of 0
        x = x + (share - normal_cdf(x)) * math.sqrt(2 * math.pi) * fs.exp(0.5 * x * x)
    return _operands.parameter(fs.clip(x, -2, 2) * float(std), dtype)


def orthogonal(shape: Sequence[int], gain: float = 1.0, *, dtype: Any = np.float32, rng: Any = None) -> Array:
    """`gain` times a matrix with orthonormal rows or columns. Its columns are all axes but the first."""
    rows, *rest = _checked(shape, least=2)
    columns = math.prod(rest)
    wide = dt.float64 if np.dtype(dtype) == dt.float64 else dt.float32
    tall = _operands.generator(rng).standard_normal((max(rows, columns), min(rows, columns)), dtype=wide)
    q, r = fs.linalg.qr(tall)
    q = fs.where(r.diagonal() < 0, -q, q)  # which makes all such matrices equally likely
    return _operands.parameter(float(gain) * (q if rows >= columns else q.T).reshape(rows, *rest), dtype)


def _normal(shape: Sequence[int], std: float, dtype: Any, rng: Any) -> Array:
    values = _operands.generator(rng).standard_normal(_checked(shape), dtype=dt.float32)
    return _operands.parameter(values * std, dtype)


def _fans(shape: Sequence[int]) -> tuple[int, int]:
    first, second, *window = _checked(shape, least=2)
    return (second * math.prod(window), first * math.prod(window)) if window else (first, second)


def _checked(shape: Sequence[int], least: int = 0) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list):
        raise TypeError(
            f"nn.init: expected a shape, got a {type(shape).__name__}. An initializer gives a new array: "
            "layer.weight = nn.init.he_normal(layer.weight.shape)."
        )
    if len(shape) < least or any(operator.index(extent) < 1 for extent in shape):
        raise ValueError(f"nn.init: expected a shape of {least} or more positive extents, got {shape}")
    return tuple(shape)


if not TYPE_CHECKING:

    def __getattr__(name):
        raise AttributeError(_missing.explain(name, "nn.init"))

    def __dir__():
        return __all__
