"""Tapers for spectra, and the unwrapping of phases."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core.array import Array
from fusile._numpy import creation, ranges
from fusile._numpy.calculus import diff
from fusile._numpy.dtypes import result_type
from fusile._numpy.joining import concat
from fusile._numpy.pointwise import choose_by
from fusile._numpy.ufuncs import abs, cos
from fusile._numpy.views import moveaxis

__all__ = ["bartlett", "blackman", "hamming", "hanning", "kaiser", "unwrap"]


def _taper(length: int, formula: Callable[[Array], Array]) -> Array:
    """`formula` at evenly spaced points from -1 to 1."""
    last = float(length) - 1
    if last <= 0:
        return creation.ones(int(last == 0))
    return formula(ranges.arange(-last, last + 1, 2) / last)


def hanning(M: int) -> Array:
    """The Hann window of `M` points."""
    return _taper(M, lambda t: 0.5 + 0.5 * cos(math.pi * t))


def hamming(M: int) -> Array:
    """The Hamming window of `M` points."""
    return _taper(M, lambda t: 0.54 + 0.46 * cos(math.pi * t))


def blackman(M: int) -> Array:
    """The Blackman window of `M` points."""
    return _taper(M, lambda t: 0.42 + 0.5 * cos(math.pi * t) + 0.08 * cos(2 * math.pi * t))


def bartlett(M: int) -> Array:
    """The triangular window of `M` points."""
    return _taper(M, lambda t: 1 - abs(t))


def kaiser(M: int, beta: float) -> Array:
    """The Kaiser window of `M` points, which narrows as `beta` grows. It is computed on the host."""
    return creation.asarray(np.kaiser(float(M), float(beta)))


def unwrap(p: Any, discont: float | None = None, axis: int = -1, *, period: float = math.tau) -> Array:
    """`p` with each jump of `discont` or more, by default half a period, shortened by whole periods."""
    x = moveaxis(creation.operand("unwrap", p), axis, -1)
    half = period / 2 if dt.kind(result_type(x, period)) == "f" else period // 2
    jumps = diff(x)
    shortest = (jumps + half) % period - half
    shortest = choose_by((shortest == -half) & (jumps > 0), half, shortest)
    corrections = choose_by(abs(jumps) < (period / 2 if discont is None else discont), 0, shortest - jumps)
    parts = [x[..., :1], x[..., 1:] + corrections.cumsum(-1, shortest.dtype)]
    return concat([moveaxis(part, -1, axis) for part in parts], axis)
