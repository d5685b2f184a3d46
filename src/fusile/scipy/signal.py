"""Convolution and correlation of arrays of any rank, with SciPy's arguments.

`mode` is "full", "same" (the shape of `in1`) or "valid" (only where one array covers the other).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import fusile as fs
from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._numpy import creation
from fusile.scipy._stencils import Weights, as_weights, correlated

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve"]

_BOUNDARIES = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap"}
_BOUNDARIES |= {"symm": "symmetric", "symmetric": "symmetric"}

#: Three transforms take about as long as this many multiplications for each element of the full result.
_COST_OF_TRANSFORMS = 1000


def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Array:
    """The convolution of two arrays of one rank, by the `method` "direct" or "fft".

    "auto" takes transforms only for large floating arrays, so integers stay exact.
    """
    return _convolved("convolve", *_operands("convolve", in1, in2), mode, method)


def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Array:
    """The cross-correlation, which is `convolve` with `in2` reversed and conjugated."""
    x, w = _operands("correlate", in1, in2)
    return _convolved("correlate", x, _conjugate(_reversed(w)), mode, method)


def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Array:
    """The convolution of two matrices. The `boundary` of `in1` is "fill", "wrap" or "symm"."""
    x, w = _operands("convolve2d", in1, in2, rank=2)
    return _direct("convolve2d", x, w, mode, boundary, fillvalue)


def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Array:
    """The cross-correlation of two matrices, with the arguments of `convolve2d`."""
    x, w = _operands("correlate2d", in1, in2, rank=2)
    return _direct("correlate2d", x, _conjugate(_reversed(w)), mode, boundary, fillvalue, late=True)


def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Axes = None) -> Array:
    """`convolve` along `axes` by Fourier transforms, in floating point. The other axes broadcast."""
    x, w = _operands("fftconvolve", in1, in2)
    if not x.size or not w.size:
        return fs.zeros(0, device=x.device)
    listed = arguments.as_axes("fftconvolve", axes, x.ndim)
    if axes is not None and not listed:
        raise ValueError("fftconvolve: axes cannot be empty")
    long = [axis for axis in listed if x.shape[axis] > 1 and w.shape[axis] > 1]
    _covers("fftconvolve", mode, [x.shape[axis] for axis in long], [w.shape[axis] for axis in long])
    dtype = dt.widened(dt.inexact(fs.result_type(x.dtype, w.dtype)))
    x, w = (each.astype(dtype, copy=False) for each in creation.operands("fftconvolve", x, w))
    if long:
        lengths = [_smooth(x.shape[axis] + w.shape[axis] - 1) for axis in long]
        there, back = (fs.fft.fftn, fs.fft.ifftn) if dtype.kind == "c" else (fs.fft.rfftn, fs.fft.irfftn)
        full = back(there(x, lengths, long) * there(w, lengths, long), lengths, long)
    else:
        full = x * w
    kept = []
    for axis, (n, k) in enumerate(zip(x.shape, w.shape, strict=True)):
        whole, valid = (n + k - 1, abs(n - k) + 1) if axis in long else (max(n, k),) * 2
        length = {"full": whole, "same": n, "valid": valid}[mode]
        kept.append(slice((whole - length) // 2, (whole + length) // 2))
    return full[tuple(kept)].copy()


def _operands(name: str, in1: Any, in2: Any, rank: int | None = None) -> tuple[Array, Weights]:
    w = as_weights(name, in2)
    x = creation.operand(name, in1, creation.engine_among([in1, w]))
    if x.ndim != w.ndim or rank not in (None, x.ndim):
        wanted = "the same number of" if rank is None else rank
        raise ValueError(f"{name}: the arrays must have {wanted} axes, not shapes {x.shape} and {w.shape}")
    return x, w


def _reversed(w: Any) -> Any:
    return w[(slice(None, None, -1),) * w.ndim + (...,)]


def _conjugate(w: Any) -> Any:
    return w.conj() if w.dtype.kind == "c" else w


def _covers(name: str, mode: str, first: Sequence[int], second: Sequence[int]) -> bool:
    """Checks the mode, and tells whether the first shape is at least the second along every axis."""
    if mode not in ("full", "same", "valid"):
        raise ValueError(f'{name}: mode is "full", "same" or "valid", not {mode!r}')
    excess = [n - k for n, k in zip(first, second, strict=True)] or [0]
    if mode == "valid" and min(excess) < 0 < max(excess):
        raise ValueError(f'{name}: for "valid", one of the shapes {first} and {second} must cover the other')
    return min(excess) >= 0


def _convolved(name: str, x: Array, w: Weights, mode: str, method: str) -> Array:
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f'{name}: method is "auto", "direct" or "fft", not {method!r}')
    _covers(name, mode, x.shape, w.shape)
    dtype = fs.result_type(x.dtype, w.dtype)
    is_exact = dt.kind(dtype) in "biu"
    pairs = list(zip(x.shape, w.shape, strict=True))
    results = math.prod({"full": n + k - 1, "same": n, "valid": abs(n - k) + 1}[mode] for n, k in pairs)
    is_large = results * min(x.size, w.size) > _COST_OF_TRANSFORMS * math.prod(n + k - 1 for n, k in pairs)
    if method == "fft" or (method == "auto" and is_large and not is_exact):
        result = fftconvolve(x, w, mode)
        return (fs.rint(result) if is_exact else result).astype(dtype, copy=False)
    return _direct(name, x, w, mode)


def _direct(
    name: str, x: Array, w: Weights, mode: str, boundary: str = "fill", fill: Any = 0, late: bool = False
) -> Array:
    """Where "same" falls between two elements of the full result, it starts at the later one if `late`."""
    if boundary not in _BOUNDARIES:
        raise ValueError(f'{name}: boundary is "fill", "wrap" or "symm", not {boundary!r}')
    if not x.size or not w.size:
        raise ValueError(f"{name}: cannot take an empty array, of shapes {x.shape} and {w.shape}")
    covers, dtype = _covers(name, mode, x.shape, w.shape), fs.result_type(x.dtype, w.dtype)
    if not x.ndim:
        return x * w
    parts = []  # of the full result: the start and the length
    for n, k in zip(x.shape, w.shape, strict=True):
        same, valid = ((k - 1 + late) // 2, n), (min(n, k) - 1, abs(n - k) + 1)
        parts.append({"full": (0, n + k - 1), "same": same, "valid": valid}[mode])
    is_zero_outside = _BOUNDARIES[boundary] == "constant" and type(fill) is not Array and fill == 0
    if not covers if mode == "valid" else is_zero_outside and w.size > x.size:  # the smaller one slides
        x, w = creation.operand(name, w, x._value.engine), x
    margins = [
        (k - 1 - start, start + length - n)
        for n, k, (start, length) in zip(x.shape, w.shape, parts, strict=True)
    ]
    x = x.astype(dtype, copy=False)
    if any(max(pair) > 0 for pair in margins):
        options = {"constant_values": fill} if _BOUNDARIES[boundary] == "constant" else {}
        x = fs.pad(x, [(max(a, 0), max(b, 0)) for a, b in margins], _BOUNDARIES[boundary], **options)
    x = x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in margins)]
    return correlated(name, x, _reversed(w))


def _smooth(n: int) -> int:
    """The least length from `n` on with no prime factor above 5, for which transforms are quick."""
    odd = [3**i * 5**j for i in range(n.bit_length()) for j in range(n.bit_length() // 2 + 1)]
    return min(factor << ((n - 1) // factor).bit_length() for factor in odd)
