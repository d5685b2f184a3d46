"""The same elements in another order or number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.arguments import Axes, ShapeLike
from fusile._core.array import Array
from fusile._core.filling import iota
from fusile._core.recipes import repeatable
from fusile._core.views import in_c_order
from fusile._numpy import creation, views
from fusile._numpy.views import flip, with_rank
from fusile._primitives import checks
from fusile._primitives import roll as primitive

__all__ = [
    "ascontiguousarray",
    "asfortranarray",
    "fliplr",
    "flipud",
    "resize",
    "roll",
    "rollaxis",
    "rot90",
    "tile",
]


def tile(x: Any, /, reps: ShapeLike) -> Array:
    """`x` laid side by side, `reps` times along each axis."""
    counts = arguments.as_shape("tile", reps)
    x = with_rank(creation.operand("tile", x), len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    single = x.reshape([n for extent in x.shape for n in (1, extent)])
    repeated = views.broadcast_to(single, [n for pair in pairs for n in pair])
    return repeated.copy().reshape([math.prod(pair) for pair in pairs])


def resize(a: Any, new_shape: ShapeLike) -> Array:
    """A new array that is filled with the elements of `a`, over and over."""
    x, shape = creation.operand("resize", a), arguments.as_shape("resize", new_shape)
    return views.cycled(x, shape) if x.size else creation.zeros_like(x, shape=shape)


def _flipped(name: str, m: Any, axis: int) -> Array:
    x = creation.operand(name, m)
    if x.ndim <= axis:
        raise ValueError(f"{name}: needs {axis + 1} or more axes, got shape {x.shape}")
    return flip(x, axis)


def flipud(m: Any) -> Array:
    """A view with the rows in reverse order."""
    return _flipped("flipud", m, 0)


def fliplr(m: Any) -> Array:
    """A view with the columns in reverse order."""
    return _flipped("fliplr", m, 1)


def rot90(m: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    """A view turned `k` quarter turns, from the first of `axes` towards the second."""
    x = creation.operand("rot90", m)
    plane = arguments.as_axes("rot90", axes, x.ndim)
    if len(plane) != 2:
        raise ValueError(f"rot90: a plane has two axes, not {axes}")
    x = x[...]
    for _ in range(k % 4):
        x = flip(x, plane[1]).swapaxes(*plane)
    return x


def rollaxis(a: Any, axis: int, start: int = 0) -> Array:
    """A view with `axis` moved to just before the axis `start`."""
    x = creation.operand("rollaxis", a)
    axis = arguments.as_axis("rollaxis", axis, x.ndim)
    start = start if start == x.ndim else arguments.as_axis("rollaxis", start, x.ndim)
    return views.moveaxis(x, axis, start - (axis < start))


def ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    """`a` if its elements lie in C order without gaps, else a copy. It has one axis or more."""
    return in_c_order(with_rank(creation.asarray(a, dtype), 1))


def asfortranarray(a: Any, dtype: Any = None) -> Array:
    """`a` if its elements lie in Fortran order without gaps, else a copy. It has one axis or more."""
    return with_rank(creation.asarray(a, dtype, "F"), 1)


def roll(x: Any, /, shift: int | Sequence[int], axis: Axes = None) -> Array:
    """The elements moved `shift` places along `axis`. Those that leave at one end come in at the other."""
    step: Any = shift
    if type(step) is Array and step.dtype.kind in "iu" and step.ndim < 2 and not checks.can_read(step):
        return _roll_by_array(creation.operand("roll", x), step.ravel(), axis)
    if type(step) is not int and isinstance(step, Array | np.integer) and not step.ndim:
        (step,) = arguments.integers("roll", step)
    is_rolled = type(x) is Array and getattr(x._value, "op", None) is primitive.ROLLED
    is_repeatable = type(step) is int and abs(step) <= primitive.NEAR and not is_rolled
    return (_near_roll if is_repeatable else _roll)(x, step, axis)


def _roll(x: Any, shift: int | Sequence[int], axis: Axes) -> Array:
    x = creation.operand("roll", x)
    if axis is None:
        return _roll(x.ravel(), shift, 0).reshape(x.shape)
    shifts, axes = arguments.integers("roll", shift), arguments.integers("roll", axis)
    (count,) = arguments.broadcast("roll, in shift and axis", (len(shifts),), (len(axes),))
    totals: dict[int, int] = {}
    for i in range(count):
        each = arguments.as_axis("roll", axes[i % len(axes)], x.ndim)
        totals[each] = totals.get(each, 0) + shifts[i % len(shifts)]
    return primitive.roll(x, totals) if x.size and totals else x.copy()


def _roll_by_array(x: Array, shifts: Array, axis: Axes) -> Array:
    if axis is None:
        return _roll_by_array(x.ravel(), shifts, 0).reshape(x.shape)
    axes = arguments.integers("roll", axis)
    (count,) = arguments.broadcast("roll, in shift and axis", shifts.shape, (len(axes),))
    for i in range(count):
        each = arguments.as_axis("roll", axes[i % len(axes)], x.ndim)
        places = iota(x._value.engine, (x.shape[each],), dt.int64) - shifts[i % len(shifts)].astype(dt.int64)
        x = x.take(places, each, mode="wrap") if x.size else x
    return x.copy()


_near_roll = repeatable(_roll)
