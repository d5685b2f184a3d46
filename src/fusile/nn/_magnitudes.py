"""Sums of numbers and of their squares that overflow only where the result does.

Numbers are multiplied by a power of two first. That is exact, so it changes no ordinary result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Literal, TypeAlias

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.ops.floats import safe_sizes
from fusile._core.elementwise import abs_squared
from fusile._core.recipes import repeatable
from fusile._dtypes import DType
from fusile._integers import ceil_div, power_above
from fusile._numpy.elementwise import apply
from fusile.nn._operands import wide_dtype, widened

_Axes = tuple[int, ...]
Scale: TypeAlias = Array | Literal[1]

#: The three sums of this many arrays are launched together. Larger graphs would be cut for each sum apart.
ARRAYS_AT_ONCE = 8


def mean(x: Array, axes: _Axes | None = None, keepdims: bool = False) -> Array:
    """The mean, in at least float32. Its sum is no larger than the greatest element."""
    count = x.size if axes is None else math.prod([x.shape[axis] for axis in axes])
    shrink = 1 / power_above(max(count, 1))
    return (widened(x) * shrink).sum(axes, keepdims=keepdims) / count * (1 / shrink)


def mean_square(x: Array) -> Array:
    """The mean of `abs(x) ** 2`, which may fit although a square does not."""
    root = 1 << ceil_div(x.size.bit_length(), 2)  # its square is above the count
    return abs_squared(x * (1 / root)).sum() / x.size * float(root * root)


def scale_for_squares(x: Array, axes: _Axes, eps: float) -> Scale:
    """For each line along `axes`, a factor, mostly 1, after which its squares and `eps` can be summed."""
    if x.dtype is dt.float16:  # float32 holds all its squares
        return 1
    size = abs(widened(fs.stop_gradient(x))).max(axes, keepdims=True, initial=None if x.size else 0)
    return apply(ops.safe_scale, size, math.sqrt(abs(eps)))


def times(x: Array, scale: Scale) -> Array:
    return x * scale if isinstance(scale, Array) else x


def scaled_norm(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """The Euclidean norm of all elements times a factor, mostly 1, and that factor. Each is read once."""
    real = fs.finfo(wide_dtype(fs.result_type(*{x.dtype for x in arrays}))).dtype
    least, _, step = safe_sizes(real)
    sums: list[Array] = []
    for number, x in enumerate(arrays, start=1):
        sums = _with_squares(sums, x, real)
        if not number % ARRAYS_AT_ONCE:
            fs.eval(sums)
    plain, grown, shrunk = sums
    is_large, is_small = plain == math.inf, plain < least**2
    total = fs.where(is_large, shrunk, fs.where(is_small, grown, plain))
    scale = fs.where(is_large, 1 / step, fs.where(is_small, step, plain.dtype.type(1)))
    return fs.where(total == 0, 0, fs.sqrt(total)), scale  # the slope at 0 is 0, like that of `abs`


@repeatable
def _with_squares(sums: list[Array], x: Array, real: DType) -> list[Array]:
    """Adds the squares of `x` as it is, scaled up and scaled down."""
    x, (least, _, step) = x.astype(fs.result_type(x, real), copy=False), safe_sizes(real)
    # Small elements count for nothing beside an overflow, and a CPU is slow with subnormal numbers.
    shrunk = fs.where(abs(x) > 1 / least, x, 0) * (1 / step)
    own = [abs_squared(each).sum() for each in (x, x * step, shrunk)]
    return list(map(operator.add, sums, own)) or own
