"""Curves through samples: linear interpolation, and polynomials with the highest power first."""

from __future__ import annotations

import operator
from typing import Any

from fusile import _dtypes as dt
from fusile._array import Array, creation
from fusile._array.joining import concat
from fusile._array.searching import searchsorted
from fusile._array.ufuncs import abs, isnan, sqrt
from fusile._numpy.calculus import convolve
from fusile._numpy.contractions import vecdot
from fusile._numpy.dtypes import result_type
from fusile._numpy.padding import pad
from fusile._numpy.pointwise import choose_by, clip, select
from fusile._numpy.stacking import with_rank

__all__ = ["interp", "polyadd", "polyder", "polyfit", "polyint", "polymul", "polysub", "polyval", "vander"]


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


def _coefficients(name: str, *polynomials: Any) -> list[Array]:
    found = [with_rank(p, 1) for p in creation.operands(name, *polynomials)]
    if any(p.ndim != 1 for p in found):
        raise ValueError(f"{name}: coefficients must be vectors, not shapes {[p.shape for p in found]}")
    return found


def polyval(p: Any, x: Any) -> Array:
    """The polynomial with the coefficients `p` at `x`, by Horner's rule."""
    p, x = creation.operands("polyval", p, x)
    y = creation.zeros_like(x)
    for coefficient in p:
        y = y * x + coefficient
    return y


def _aligned(name: str, a1: Any, a2: Any) -> list[Array]:
    found = _coefficients(name, a1, a2)
    return [pad(p, (max(map(len, found)) - len(p), 0)) for p in found]


def polyadd(a1: Any, a2: Any) -> Array:
    """The coefficients of the sum of two polynomials."""
    return operator.add(*_aligned("polyadd", a1, a2))


def polysub(a1: Any, a2: Any) -> Array:
    """The coefficients of the difference of two polynomials."""
    return operator.sub(*_aligned("polysub", a1, a2))


def polymul(a1: Any, a2: Any) -> Array:
    """The coefficients of the product of two polynomials. Leading zeros are kept."""
    a, b = _coefficients("polymul", a1, a2)
    return convolve(a, b)


def polyint(p: Any, m: int = 1) -> Array:
    """The coefficients of the `m`-th antiderivative that is 0 at 0."""
    (coefficients,) = _coefficients("polyint", p)
    if m < 0:
        raise ValueError(f"polyint: the order, {m}, is negative")
    for _ in range(m):
        powers = creation.arange(len(coefficients), 0, -1, device=coefficients.device)
        coefficients = pad(coefficients / powers, (0, 1))
    return coefficients


def polyder(p: Any, m: int = 1) -> Array:
    """The coefficients of the `m`-th derivative."""
    (coefficients,) = _coefficients("polyder", p)
    if m < 0:
        raise ValueError(f"polyder: the order, {m}, is negative")
    for _ in range(m):
        coefficients = coefficients[:-1] * creation.arange(
            len(coefficients) - 1, 0, -1, device=coefficients.device
        )
    return coefficients


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Array:
    """The matrix whose columns are the first `N` powers of the vector `x`, by default the highest first."""
    x = creation.operand("vander", x)
    if x.ndim != 1:
        raise ValueError(f"vander: needs a vector, got shape {x.shape}")
    exponents = creation.iota(len(x) if N is None else N, dt.int64, x.device)
    return x[:, None] ** (exponents if increasing else exponents[::-1])


def polyfit(x: Any, y: Any, deg: int, *, w: Any = None) -> Array:
    """The polynomial of degree `deg` that fits the points, or each column of `y`, in least squares.

    `w` multiplies the residuals. There must be more than `deg` distinct values in `x`.
    """
    x, y = creation.operands("polyfit", x, y)
    if x.ndim != 1 or y.ndim not in (1, 2) or len(x) != len(y) or not x.size:
        raise TypeError(f"polyfit: needs shapes (n,) and (n,) or (n, k), got {x.shape} and {y.shape}")
    if not 0 <= deg < len(x):
        raise ValueError(f"polyfit: {len(x)} points determine a degree from 0 to {len(x) - 1}, not {deg}")
    powers, rest = vander(x + 0.0, deg + 1).T, y.T.astype(result_type(x, y, dt.float64))
    if w is not None:
        w = creation.operand("polyfit", w, x._value.engine)
        if w.shape != x.shape:
            raise TypeError(f"polyfit: weights of shape {w.shape} do not fit {len(x)} points")
        powers, rest = powers * w, rest * w

    # Modified Gram-Schmidt, which is stable for least squares when it is applied to `y` as well.
    steps = []
    for _ in range(deg + 1):
        norm = sqrt(vecdot(powers[0], powers[0]).real)
        unit = powers[0] / norm
        overlaps, share = vecdot(unit, powers[1:]), vecdot(unit, rest)
        powers, rest = powers[1:] - overlaps[:, None] * unit, rest - share[..., None] * unit
        steps.append((norm, overlaps, share))
    solution = creation.zeros_like(rest, shape=(0, *y.shape[1:]))
    for norm, overlaps, share in reversed(steps):
        solution = concat([((share - overlaps @ solution) / norm)[None], solution])
    return solution
