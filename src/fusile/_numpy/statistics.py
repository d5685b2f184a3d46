"""Weighted means, ranges and covariances."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._numpy import creation, views
from fusile._numpy.dtypes import inexact_type, result_type
from fusile._numpy.joining import concat
from fusile._numpy.pointwise import assembled, clip
from fusile._numpy.ufuncs import maximum, rint, sqrt, subtract
from fusile._numpy.views import with_rank
from fusile._primitives import checks

__all__ = ["average", "corrcoef", "cov", "ptp"]

_NO_WEIGHT = "average: the weights sum to zero, so they cannot be normalized"


def ptp(a: Any, axis: Axes = None, out: Array | None = None, keepdims: bool = False) -> Array:
    """The greatest element less the least, over `axis`."""
    x = creation.operand("ptp", a)
    return subtract(x.max(axis, keepdims=keepdims), x.min(axis, keepdims=keepdims), out=out)


def average(
    a: Any, axis: Axes = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The weighted mean over `axis`, and with `returned` the sum of the weights too.

    The weights have the shape of `a`, or of its axes `axis`. If they sum to 0 that is a
    `ZeroDivisionError`, which for weights on the device is raised when the result is read.
    """
    x = creation.operand("average", a)
    axes = arguments.as_axes("average", axis, x.ndim)
    if weights is None:
        mean = x.mean(axes, keepdims=keepdims)
        return (mean, creation.full_like(mean, math.prod(x.shape[i] for i in axes))) if returned else mean

    w = creation.operand("average", weights, x._value.engine)
    if w.shape != x.shape:
        if axis is None:
            raise TypeError(f"average: weights of shape {w.shape} need an axis to go with shape {x.shape}")
        if w.shape != tuple(x.shape[each] for each in axes):
            raise ValueError(f"average: weights of shape {w.shape} do not fit axis {axis} of shape {x.shape}")
        w = views.moveaxis(with_rank(w, x.ndim), range(-len(axes), 0), axes)
    w = w.astype(result_type(inexact_type(x), w), copy=False)
    total = w.sum(axes, keepdims=keepdims)
    if isinstance(weights, np.ndarray | list | tuple) and not creation.holds_arrays(weights):
        sums = np.sum(weights, axes if np.shape(weights) == x.shape else None, dt.widened(w.dtype))
        if np.any(sums == 0):
            raise ZeroDivisionError(_NO_WEIGHT)
    total = checks.unless(total == 0, ZeroDivisionError, _NO_WEIGHT, total)
    mean = (x * w).sum(axes, keepdims=keepdims) / total
    return (mean, views.broadcast_to(total, mean.shape).copy()) if returned else mean


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Array:
    """The covariance matrix of the variables in the rows of `m` and `y`, or in the columns unless `rowvar`.

    `fweights` counts repeats of each observation and `aweights` says its importance. Checking them waits.
    """
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"cov: ddof must be a whole number, not {ddof}")
    ddof = int(not bias) if ddof is None else ddof
    parts = creation.operands("cov", *([m] if y is None else [m, y]))
    if any(part.ndim > 2 for part in parts):
        raise ValueError(f"cov: needs vectors or matrices, got shapes {[part.shape for part in parts]}")
    dtype = result_type(*parts, dt.float64) if dtype is None else dtype
    parts = [with_rank(part if rowvar else part.T, 2).astype(dtype, copy=False) for part in parts]
    x = parts[0] if y is None else concat(parts)

    if fweights is None and aweights is None:
        deviations = weighted = x - x.mean(1, keepdims=True)
        freedom: Any = max(x.shape[1] - ddof, 0)
    else:
        importance = _weights("aweights", aweights, x)
        w = _weights("fweights", fweights, x) * importance
        deviations = x - average(x, 1, w, keepdims=True)
        weighted, freedom = deviations * w, maximum(w.sum() - ddof * (w * importance).sum() / w.sum(), 0)
    return (deviations @ weighted.conj().T / freedom).squeeze()


def _weights(name: str, weights: Any, x: Array) -> Any:
    if weights is None:
        return 1.0
    w = creation.operand("cov", weights, x._value.engine).astype(dt.real_part(x.dtype), copy=False)
    if w.shape != x.shape[1:]:
        raise RuntimeError(f"cov: {name} of shape {w.shape} do not fit {x.shape[1]} observations")
    if name == "fweights":
        message = "cov: fweights must be whole numbers. Pass other weights as aweights."
        w = checks.refusing(w != rint(w), TypeError, message, w)
    return checks.refusing(w < 0, ValueError, f"cov: {name} cannot be negative", w)


def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    """The matrix of Pearson's correlation coefficients, of variables that are laid out as for `cov`."""
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    spread = sqrt(c.diagonal().real)
    r = c / spread[:, None] / spread
    return assembled(clip(r.real, -1, 1), clip(r.imag, -1, 1)) if r.dtype in dt.COMPLEX else clip(r, -1, 1)
