"""Curves through samples: linear interpolation, and polynomials that fit in least squares."""

from __future__ import annotations

import warnings
from typing import Any

from numpy.exceptions import RankWarning

from fusile import _dtypes as dt
from fusile._core.array import Array
from fusile._numpy import creation
from fusile._numpy.contractions import vecdot
from fusile._numpy.dtypes import finfo, inexact_type, result_type
from fusile._numpy.joining import concat
from fusile._numpy.padding import pad
from fusile._numpy.pointwise import choose_by, clip, select
from fusile._numpy.searching import searchsorted
from fusile._numpy.ufuncs import abs, isnan, sqrt
from fusile._primitives import checks

__all__ = ["interp", "polyfit", "vander"]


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


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Array:
    """The matrix whose columns are the first `N` powers of the vector `x`, by default the highest first."""
    x = creation.operand("vander", x)
    if x.ndim != 1:
        raise ValueError(f"vander: needs a vector, got shape {x.shape}")
    exponents = creation.iota(len(x) if N is None else N, dt.int64, x.device)
    return x[:, None] ** (exponents if increasing else exponents[::-1])


def polyfit(
    x: Any,
    y: Any,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: Any = None,
    cov: bool | str = False,
) -> Any:
    """The polynomial of degree `deg` that fits the points, or each column of `y`, in least squares.

    `w` multiplies the residuals. Singular values below `rcond` times the largest count as zero, which gives
    a `RankWarning`. With `full`, the result is followed instead by the squared residuals, the rank, the
    singular values and `rcond`. With `cov` it is followed by its covariance, which is scaled by the
    residuals' variance unless `cov` is "unscaled". Like `linalg`, on which it is built, it waits.
    """
    (x, y), terms = creation.operands("polyfit", x, y), int(deg) + 1
    if deg < 0:
        raise ValueError(f"polyfit: the degree, {deg}, is negative")
    if x.ndim != 1 or y.ndim not in (1, 2) or len(x) != len(y) or not x.size:
        raise TypeError(f"polyfit: needs shapes (n,) and (n,) or (n, k), got {x.shape} and {y.shape}")
    rcond = len(x) * finfo(inexact_type(x)).eps if rcond is None else rcond
    powers, sides = vander(x + 0.0, terms), y if y.ndim == 2 else y[:, None]
    if w is not None:
        w = creation.operand("polyfit", w, x._value.engine)
        if w.shape != x.shape:
            raise TypeError(f"polyfit: weights of shape {w.shape} do not fit {len(x)} points")
        powers, sides = powers * w[:, None], sides * w[:, None]

    # Columns of one length make the rank independent of the unit of `x`.
    lengths = sqrt(vecdot(powers, powers, axis=0).real)
    lengths = choose_by(lengths == 0, 1, lengths)
    linalg = x.__array_namespace__().linalg  # it is built on this package
    q, r = linalg.qr(powers / lengths)
    scaled, _, rank, singular_values = linalg.lstsq(r, q.conj().T @ sides, rcond)
    solution = scaled / lengths[:, None]
    fit = solution.reshape(terms, *y.shape[1:])
    squares = (abs(sides - powers @ solution) ** 2).sum(0)
    is_determined = checks.has_full_rank("polyfit", rank, terms)
    if full:
        return fit, squares if len(x) > terms and is_determined else squares[:0], rank, singular_values, rcond

    if not is_determined:
        message = f"polyfit: the points barely determine a degree of {deg}. Lower it, or center x."
        warnings.warn(message, RankWarning, stacklevel=2)
    if not cov:
        return fit
    if cov != "unscaled" and len(x) <= terms:
        raise ValueError(f"polyfit: scaling the covariance takes more than {terms} points, not {len(x)}")
    factor = linalg.inv(r) / lengths[:, None]
    variance = 1.0 if cov == "unscaled" else squares / (len(x) - terms)
    covariance = (factor @ factor.conj().T)[..., None] * variance
    return fit, covariance if y.ndim == 2 else covariance[..., 0]
