"""The frequencies of a transform's results, and their order."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.arguments import Axes, DeviceLike
from fusile._core.array import Array
from fusile._core.recipes import repeatable
from fusile._numpy import creation

__all__ = ["fftfreq", "fftshift", "ifftshift", "rfftfreq"]


def fftfreq(n: int, d: Any = 1.0, device: DeviceLike = None, *, dtype: Any = None) -> Array:
    """The frequency of each result of `fft` for `n` samples `d` apart: zero, the positive, the negative."""
    n = _count("fftfreq", n)
    index = fs.arange(n, device=device)
    return _per_length("fftfreq", fs.where(2 * index < n, index, index - n), n * d, dtype)


def rfftfreq(n: int, d: Any = 1.0, device: DeviceLike = None, *, dtype: Any = None) -> Array:
    """The frequency of each result of `rfft` for `n` samples `d` apart."""
    n = _count("rfftfreq", n)
    return _per_length("rfftfreq", fs.arange(n // 2 + 1, device=device), n * d, dtype)


@repeatable
def fftshift(x: Any, axes: Axes = None) -> Array:
    """Moves the zero frequency to the middle of `axes`, by default all."""
    return _shifted("fftshift", x, axes, 1)


@repeatable
def ifftshift(x: Any, axes: Axes = None) -> Array:
    """Undoes `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)


def _count(name: str, n: Any) -> int:
    n = n.item() if isinstance(n, Array) and not n.ndim else n
    if not isinstance(n, int | np.integer) or n < 0:
        raise ValueError(f"{name}: the number of samples must be a positive integer, not {n!r}")
    return int(n)


def _per_length(name: str, cycles: Array, length: Any, dtype: Any) -> Array:
    dtype = dt.canonical(dtype)
    if dt.kind(dtype) != "f":
        raise ValueError(f"{name}: dtype must be a real floating one, not {dtype}")
    wide = dt.float64 if cycles._value.engine.limits.float64 else dt.widened(dtype)
    return (cycles.astype(wide) * (1.0 / length)).astype(dtype, copy=False)


def _shifted(name: str, x: Any, axes: Axes, direction: int) -> Array:
    found = creation.operand(name, x)
    chosen = range(found.ndim) if axes is None else arguments.integers(name, axes)
    steps = [direction * (found.shape[arguments.as_axis(name, axis, found.ndim)] // 2) for axis in chosen]
    return fs.roll(found, tuple(steps), tuple(chosen)) if steps else found.copy()
