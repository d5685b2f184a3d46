"""Checks and normalizes what users pass: shapes, axes, dtypes and devices."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.exceptions import AxisError

from fusile._backends import device_table
from fusile._backends.device_table import Device
from fusile._core.array import Array
from fusile._fusion.layout import Shape
from fusile._runtime import Engine
from fusile._sizes import Size

Axes: TypeAlias = int | Sequence[int] | None
DeviceLike: TypeAlias = Device | str | None
ShapeLike: TypeAlias = int | Sequence[int]

_OPERANDS = (Array, int, float, complex, np.generic, np.ndarray, list, tuple, range, Size)

MOST_AXES = 64
MOST_ELEMENTS = 1 << 62


def engine_of(device: DeviceLike) -> Engine:
    return device_table.device(device)._engine


def is_operand(value: Any) -> bool:
    """Whether an operator should take `value` on, or leave it to the other operand."""
    return isinstance(value, _OPERANDS)


def _integer(value: Any) -> Any:
    return value if type(value) is Size else operator.index(value)


def integers(name: str, values: Any) -> Shape:
    """One integer or several, as a tuple."""
    try:
        if not (isinstance(values, (tuple, list, range)) or getattr(values, "ndim", 0) > 0):
            return (_integer(values),)
        return tuple(map(_integer, values))
    except TypeError:
        raise TypeError(f"{name}: expected an integer or a sequence of integers, got {values!r}") from None


def as_shape(name: str, shape: ShapeLike) -> Shape:
    extents = integers(name, shape)
    if min(extents, default=0) < 0:
        raise ValueError(f"{name}: the shape {extents} has a negative extent")
    check_size(name, extents)
    return extents


def check_size(name: str, shape: Shape) -> None:
    if len(shape) > MOST_AXES:
        raise ValueError(f"{name}: {len(shape)} axes are more than the {MOST_AXES} that an array can have")
    if math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise ValueError(f"{name}: an array of shape {shape} is too big to index")


def as_axis(name: str, axis: int, ndim: int) -> int:
    try:
        number = operator.index(axis)
    except TypeError:
        raise TypeError(f"{name}: an axis is an integer, not {axis!r}") from None
    if not -ndim <= number < ndim:
        raise AxisError(number, ndim, name)
    return number % ndim


def as_axes(name: str, axes: Axes, ndim: int) -> Shape:
    """The axes in the order given. None stands for all."""
    if axes is None:
        return tuple(range(ndim))
    if type(axes) is int:
        return (as_axis(name, axes, ndim),)
    found = tuple([as_axis(name, axis, ndim) for axis in integers(name, axes)])
    if len(set(found)) != len(found):
        raise ValueError(f"{name}: an axis is repeated in {axes}")
    return found


def is_fortran(name: str, order: str) -> bool:
    """Whether `order=` asks for the first axis to vary fastest."""
    if order not in ("C", "F"):
        raise ValueError(f'{name}: order={order!r} is not supported. Pass "C" or "F".')
    return order == "F"


@lru_cache(maxsize=1024)
def broadcast(name: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, start=rank - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent != 1 and extent != result[axis]:
                listed = " and ".join(map(str, shapes))
                raise ValueError(
                    f"{name}: cannot broadcast shapes {listed}: {result[axis]} != {extent}. "
                    "Axes are matched from the right; x[:, None] adds one of length 1."
                )
    found = tuple(result)
    if found not in shapes:
        check_size(name, found)
    return found


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    if shape == target:
        return True
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(a in (1, b) for a, b in pairs)


def mixed_devices(name: str, first: Engine, second: Engine) -> ValueError:
    return ValueError(
        f"{name}: the operands are on different devices, {first.device} and {second.device}. "
        f'Move one, for example with x.to_device("{first.device}").'
    )
