"""Sums of numbers and of their squares that overflow only where the result does.

Numbers are multiplied by a power of two first. That is exact, so it changes no ordinary result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import fusile as fs
from fusile import Array
from fusile._compiler import ops
from fusile._compiler.ops.floats import safe_sizes
from fusile._core.elementwise import abs_squared
from fusile._integers import ceil_div, power_above
from fusile._numpy.elementwise import apply
from fusile.nn._operands import wide_dtype, widened

_Axes = tuple[int, ...]


def mean(x: Array, axes: _Axes | None = None, keepdims: bool = False) -> Array:
    """The mean, in at least float32. Its sum is no larger than the greatest element."""
    count = x.size if axes is None else math.prod([x.shape[axis] for axis in axes])
    shrink = 1 / power_above(max(count, 1))
    return (widened(x) * shrink).sum(axes, keepdims=keepdims) / count * (1 / shrink)


def mean_square(x: Array) -> Array:
    """The mean of `abs(x) ** 2`, which may fit although a square does not."""
    root = 1 << ceil_div(x.size.bit_length(), 2)  # its square is above the count
    return abs_squared(x * (1 / root)).sum() / x.size * float(root * root)


def scale_for_squares(x: Array, axes: _Axes, eps: float) -> Array:
    """For each line along `axes`, a factor, mostly 1, after which its squares and `eps` can be summed."""
    size = abs(fs.stop_gradient(x)).max(axes, keepdims=True, initial=None if x.size else 0)
    return apply(ops.safe_scale, size, math.sqrt(abs(eps)))


def scaled_norm(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """The Euclidean norm of all elements times a factor, mostly 1, and that factor. Each is read once."""
    dtype = wide_dtype(fs.result_type(*arrays))
    arrays = [x.astype(fs.result_type(x, fs.finfo(dtype).dtype), copy=False) for x in arrays]
    least, _, step = safe_sizes(fs.finfo(dtype).dtype)

    def squares(scaled: Callable[[Array], Array]) -> Array:
        first, *rest = [abs_squared(scaled(x)).sum() for x in arrays]
        return sum(rest, first)

    plain, grown = squares(lambda x: x), squares(lambda x: x * step)
    # Small elements count for nothing beside an overflow, and a CPU is slow with subnormal numbers.
    shrunk = squares(lambda x: fs.where(abs(x) > 1 / least, x, 0) * (1 / step))
    is_large, is_small = plain == math.inf, plain < least**2
    total = fs.where(is_large, shrunk, fs.where(is_small, grown, plain))
    scale = fs.where(is_large, 1 / step, fs.where(is_small, step, plain.dtype.type(1)))
    return fs.where(total == 0, 0, fs.sqrt(total)), scale  # the slope at 0 is 0, like that of `abs`
