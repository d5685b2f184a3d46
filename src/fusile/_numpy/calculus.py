"""Differences, integrals, convolutions, tapers and interpolation of samples. They are formulas, and fuse."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._numpy import creation, ranges
from fusile._numpy.contractions import summed_product
from fusile._numpy.dtypes import inexact_type, result_type
from fusile._numpy.joining import concat
from fusile._numpy.padding import pad
from fusile._numpy.pointwise import choose_by, clip, select
from fusile._numpy.searching import searchsorted
from fusile._numpy.ufuncs import abs, cos, isnan
from fusile._numpy.views import along, broadcast_to, moveaxis, with_rank
from fusile._numpy.windows import sliding_window_view

__all__ = [
    "bartlett", "blackman", "convolve", "correlate", "diff", "ediff1d", "gradient", "hamming", "hanning",
    "interp", "kaiser", "trapezoid", "unwrap",
]  # fmt: skip

_LATER, _EARLIER = slice(1, None), slice(-1)


def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    """The `n`-th difference of neighbours along `axis`, after `prepend` and `append` are joined on."""
    x = creation.operand("diff", x)
    if operator.index(n) < 0:
        raise ValueError(f"diff: the order, {n}, is negative")
    if n == 0:
        return x
    axis = arguments.as_axis("diff", axis, x.ndim)
    if prepend is not None or append is not None:
        parts = creation.operands("diff", *[part for part in (prepend, x, append) if part is not None])
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = along(x, axis, _LATER), along(x, axis, _EARLIER)
        x = later != earlier if x.dtype is dt.bool_ else later - earlier
    return x


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Array:
    """The differences of the flattened array, between `to_begin` and `to_end`."""
    x = creation.operand("ediff1d", ary).ravel()
    parts = [part for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    return concat(parts, None, dtype=x.dtype)


def gradient(f: Any, *varargs: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    """The derivative along each axis, by central differences inside and one-sided ones at the ends.

    `varargs` is one spacing for all axes, or for each axis a spacing or the coordinates of its samples.
    """
    f = creation.operand("gradient", f)
    axes = arguments.as_axes("gradient", axis, f.ndim)
    spacings = [
        h if isinstance(h, int | float) else creation.operand("gradient", h, f._value.engine) for h in varargs
    ]
    if not spacings or (len(spacings) == 1 and not getattr(spacings[0], "ndim", 0)):
        spacings = (spacings or [1.0]) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: {len(spacings)} spacings do not go with {len(axes)} axes")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: edge_order is 1 or 2, not {edge_order}")
    f = f.astype(inexact_type(f), copy=False)
    slopes = []
    for each, spacing in zip(axes, spacings, strict=True):
        if f.shape[each] <= edge_order:
            raise ValueError(
                f"gradient: axis {each} of shape {f.shape} needs {edge_order + 1} samples or more"
            )
        runs = _derivative(moveaxis(f, each, -1), spacing, edge_order)
        slopes.append(concat([moveaxis(run, -1, each) for run in runs], each, dtype=f.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _derivative(f: Array, spacing: Any, edge_order: int) -> list[Array]:
    """The slopes along the last axis: at the first sample, at the inner ones, and at the last."""
    if getattr(spacing, "ndim", 0):
        if spacing.shape != f.shape[-1:]:
            raise ValueError(
                f"gradient: coordinates of shape {spacing.shape} do not fit {f.shape[-1]} samples"
            )
        steps = diff(spacing.astype(inexact_type(spacing), copy=False))
        chords, weights = diff(f) / steps, steps[:-1] / (steps[:-1] + steps[1:])
        middle = chords[..., :-1] + weights * diff(chords)
    else:
        chords, middle = diff(f) / spacing, (f[..., 2:] - f[..., :-2]) / (2.0 * spacing)
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:  # a chord of a parabola has the mean of the slopes at its ends
        first, last = 2 * first - middle[..., :1], 2 * last - middle[..., -1:]
    return [first, middle, last]


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    """The integral along `axis` by the trapezoidal rule, over the coordinates `x` or at a spacing of `dx`."""
    y = creation.operand("trapezoid", y)
    axis = arguments.as_axis("trapezoid", axis, y.ndim)
    if x is not None:
        x = creation.operand("trapezoid", x, y._value.engine)
        dx = diff(x)[(..., *[None] * (y.ndim - 1 - axis))] if x.ndim == 1 else diff(x, axis=axis - y.ndim)
    return (dx * (along(y, axis, _LATER) + along(y, axis, _EARLIER)) / 2.0).sum(axis - y.ndim)


def _signals(name: str, a: Any, v: Any) -> list[Array]:
    signals = [with_rank(x, 1) for x in creation.operands(name, a, v)]
    if any(x.ndim != 1 or not x.size for x in signals):
        raise ValueError(
            f"{name}: needs two vectors that are not empty, got shapes {[x.shape for x in signals]}"
        )
    return signals


def _slid(name: str, signal: Array, weights: Array, mode: str) -> Array:
    """The dot product of `weights` with each window of `signal`, which is no shorter."""
    reach = len(weights) - 1
    margins = {"valid": (0, 0), "same": (math.ceil(reach / 2), reach // 2), "full": (reach, reach)}
    if mode not in margins:
        raise ValueError(f'{name}: mode is "valid", "same" or "full", not {mode!r}')
    padded = signal if mode == "valid" else pad(signal, margins[mode])
    return summed_product(sliding_window_view(padded, len(weights)), weights, -1)


def convolve(a: Any, v: Any, mode: str = "full") -> Array:
    """The convolution of two vectors. The mode is "full", "same" (as the longer) or "valid" (no padding)."""
    longer, shorter = sorted(_signals("convolve", a, v), key=len, reverse=True)
    return _slid("convolve", longer, shorter[::-1], mode)


def correlate(a: Any, v: Any, mode: str = "valid") -> Array:
    """The cross-correlation `c[k] = sum(a[n + k] * conj(v[n]))`, with the modes of `convolve`."""
    a, v = _signals("correlate", a, v)
    v = v.conj()
    return _slid("correlate", a, v, mode) if len(a) >= len(v) else _slid("correlate", v, a, mode)[::-1].copy()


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


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Array:
    """The polyline through (`xp`, `fp`) at `x`. `xp` increases, and beyond it lie `left` and `right`."""
    x, xp, fp = creation.operands("interp", x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(
            f"interp: xp and fp must be vectors of one length, not shapes {xp.shape} and {fp.shape}"
        )
    if result_type(x, xp) in dt.COMPLEX:
        raise TypeError("interp: x and xp must be real")
    x, xp, fp = x.astype(dt.float64), xp.astype(dt.float64), fp.astype(result_type(fp, dt.float64))
    if period is not None:
        if period == 0:
            raise ValueError("interp: the period is 0")
        period, left, right = abs(creation.asarray(period, device=x.device)), None, None
        x, order = x % period, (xp % period).argsort()
        xp, fp = (xp % period)[order], fp[order]
        xp, fp = concat([xp[-1:] - period, xp, xp[:1] + period]), pad(fp, 1, "wrap")

    after = clip(searchsorted(xp, x, side="right"), min(1, len(xp) - 1), len(xp) - 1)
    x0, x1, f0, f1 = xp[after - 1], xp[after], fp[after - 1], fp[after]
    slope = (f1 - f0) / (x1 - x0)
    line = slope * (x - x0) + f0
    # Next to an infinite sample that can be NaN, where the other end of the segment still gives an answer.
    rescued = choose_by((x == x0) | ((f0 == f1) & ~isnan(x)), f0, slope * (x - x1) + f1)
    line = choose_by(isnan(line), rescued, line)
    ends = [fp[0] if left is None else left, fp[-1] if right is None else right, fp[-1]]
    return select([x < xp[0], x > xp[-1], x == xp[-1]], ends, line)[()]
