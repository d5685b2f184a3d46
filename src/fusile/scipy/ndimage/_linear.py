"""Filters that are weighted sums. Sums run in SciPy's order, so integer results are truncated alike."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

import fusile as fs
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._numpy.windows import sliding_window_view
from fusile.scipy._stencils import as_weights, correlated, folded
from fusile.scipy.ndimage._images import (
    delivered,
    extended,
    image,
    in_turn,
    narrowed,
    output_dtype,
    per_axis,
    spread,
    working_dtype,
)

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d"]
__all__ += ["gaussian_gradient_magnitude", "gaussian_laplace", "laplace", "prewitt", "sobel"]
__all__ += ["uniform_filter", "uniform_filter1d"]

#: Longer weights are summed in another order, which can move a truncated result by 1.
_LONGEST_PAIRED = 255


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The sum of each element's neighbours times `weights`. A weight of 0 hides even a NaN."""
    return _weighted("correlate", input, weights, output, mode, cval, origin, axes)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Axes = None,
) -> Array:
    """`correlate` with the weights reversed."""
    return _weighted("convolve", input, weights, output, mode, cval, origin, axes)


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """`correlate` along one axis."""
    return _weighted("correlate1d", input, weights, output, mode, cval, origin, axis)


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """`convolve` along one axis."""
    return _weighted("convolve1d", input, weights, output, mode, cval, origin, axis)


def _weighted(
    name: str, input: Any, weights: Any, output: Any, mode: str, cval: Any, origin: Any, axes: Axes
) -> Array:
    x, along = image(name, input, axes)
    w = spread(name, as_weights(name, weights), along, x.ndim)
    origins = dict(per_axis(name, along, origin))
    if name.startswith("convolve"):
        w = w[(slice(None, None, -1),) * w.ndim]
        origins = {axis: -shift - (w.shape[axis] % 2 == 0) for axis, shift in origins.items()}
    elif w.dtype.kind == "c":
        w = w.conj()
    dtype = output_dtype(name, output, x, w.dtype)
    x = extended(name, x.astype(working_dtype(x, dtype), copy=False), w.shape, origins, mode, cval)
    total = (
        _along_line(name, x, w, along[0]) if name.endswith("1d") else correlated(name, x, w, skips_zeros=True)
    )
    return delivered(name, narrowed(total, dtype), output)


def _along_line(name: str, x: Array, weights: Any, axis: int) -> Array:
    """Elements that share a weight, or its negative, are combined first."""
    w, half = weights.reshape(-1), weights.size // 2
    if isinstance(w, Array) or w.size % 2 == 0 or w.size > min(_LONGEST_PAIRED, x.shape[axis]):
        return correlated(name, x, weights)
    is_even = np.array_equal(w[:half], w[:half:-1])
    if not is_even and not np.array_equal(w[:half], -w[:half:-1]):
        return correlated(name, x, weights)
    windows, w = sliding_window_view(x, w.size, axis), w.astype(x.dtype)
    pair = operator.add if is_even else operator.sub
    pairs = (pair(windows[..., i], windows[..., -1 - i]) * w[i] for i in range(half))
    return folded(operator.add, itertools.chain([windows[..., half] * w[half]], pairs), width=2)


def _gaussian(sigma: float, order: int, truncate: float, radius: int | None) -> Any:
    """The derivative of a sampled Gaussian is that Gaussian times a polynomial."""
    radius = int(truncate * float(sigma) + 0.5) if radius is None else radius
    if not isinstance(radius, int | np.integer) or radius < 0 or order < 0:
        raise ValueError(
            f"gaussian_filter: the radius {radius} and the order {order} must be whole and at least 0"
        )
    t, variance = np.arange(-radius, radius + 1), float(sigma) * float(sigma)
    bell = np.exp(-0.5 / variance * t**2)
    factor = np.polynomial.Polynomial([1])
    for _ in range(order):
        factor = factor.deriv() + factor * np.polynomial.Polynomial([0, -1 / variance])
    return factor(t) * (bell / bell.sum())


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """`gaussian_filter` along one axis."""
    return convolve1d(input, _gaussian(sigma, order, truncate, radius), axis, output, mode, cval)


def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Axes = None,
) -> Array:
    """Convolves with a Gaussian, or its derivative of that `order`, cut at `radius` or `truncate` sigmas."""

    def step(x: Array, dtype: DType, axis: int, sigma: float, order: int, mode: str, radius: Any) -> Array:
        return gaussian_filter1d(x, sigma, axis, order, dtype, mode, cval, truncate, radius=radius)

    x, along = image("gaussian_filter", input, axes)
    passes = per_axis("gaussian_filter", along, sigma, order, mode, radius)
    return in_turn("gaussian_filter", x, output, step, [each for each in passes if each[1] > 1e-15])


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """`uniform_filter` along one axis."""
    x, _ = image("uniform_filter1d", input)
    if size < 1:
        raise RuntimeError(f"uniform_filter1d: the size must be at least 1, not {size}")
    dtype = output_dtype("uniform_filter1d", output, x)
    total = correlate1d(x, np.ones(size), axis, working_dtype(x, dtype), mode, cval, origin)
    return delivered("uniform_filter1d", narrowed(total / int(size), dtype), output)


def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The mean over a box of that size around each element."""

    def step(x: Array, dtype: DType, axis: int, size: int, mode: str, origin: int) -> Array:
        return uniform_filter1d(x, int(size), axis, dtype, mode, cval, origin)

    x, along = image("uniform_filter", input, axes)
    passes = per_axis("uniform_filter", along, size, mode, origin)
    return in_turn("uniform_filter", x, output, step, [each for each in passes if each[1] > 1])


def sobel(input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Array:
    """The central difference along `axis`, smoothed along the others with the weights 1, 2, 1."""
    return _edges("sobel", input, axis, [1, 2, 1], output, mode, cval)


def prewitt(input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Array:
    """The central difference along `axis`, smoothed along the others with the weights 1, 1, 1."""
    return _edges("prewitt", input, axis, [1, 1, 1], output, mode, cval)


def _edges(
    name: str, input: Any, axis: int, smoothing: list[int], output: Any, mode: Any, cval: Any
) -> Array:
    x, (across,) = image(name, input, axis)

    def step(x: Array, dtype: DType, axis: int, mode: str) -> Array:
        return correlate1d(x, [-1, 0, 1] if axis == across else smoothing, axis, dtype, mode, cval)

    passes = per_axis(name, range(x.ndim), mode)
    return in_turn(name, x, output, step, sorted(passes, key=lambda each: each[0] != across))


def laplace(
    input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Axes = None
) -> Array:
    """The sum of the second differences along the axes."""
    x, along = image("laplace", input, axes)
    dtype = output_dtype("laplace", output, x)
    terms = [
        correlate1d(x, [1, -2, 1], axis, dtype, each, cval) for axis, each in per_axis("laplace", along, mode)
    ]
    return delivered("laplace", _total(terms, x, dtype), output)


def gaussian_laplace(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: Any = None,
) -> Array:
    """The sum of the second derivatives of `gaussian_filter` along the axes."""
    name = "gaussian_laplace"
    x, along = image(name, input, axes)
    dtype = output_dtype(name, output, x)
    terms = _derivatives(name, 2, x, along, sigma, dtype, mode, cval, truncate, radius)
    return delivered(name, _total(terms, x, dtype), output)


def gaussian_gradient_magnitude(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: Any = None,
) -> Array:
    """The length of the gradient of `gaussian_filter`."""
    name = "gaussian_gradient_magnitude"
    x, along = image(name, input, axes)
    dtype = output_dtype(name, output, x)
    terms = _derivatives(name, 1, x, along, sigma, dtype, mode, cval, truncate, radius)
    total = _total([term * term for term in terms], x, dtype)
    return delivered(name, narrowed(fs.sqrt(total), dtype) if terms else total, output)


def _derivatives(
    name: str,
    order: int,
    x: Array,
    axes: list[int],
    sigma: Any,
    dtype: DType,
    mode: Any,
    cval: Any,
    truncate: float,
    radius: Any,
) -> list[Array]:
    return [
        gaussian_filter(
            x,
            sigma,
            [order * (each == axis) for each in axes],
            dtype,
            edge,
            cval,
            truncate,
            radius=radius,
            axes=tuple(axes),
        )
        for axis, edge in per_axis(name, axes, mode)
    ]


def _total(terms: list[Array], x: Array, dtype: DType) -> Array:
    """With no axis to filter, the result is the input."""
    return sum(terms[1:], terms[0]) if terms else x.astype(dtype)
