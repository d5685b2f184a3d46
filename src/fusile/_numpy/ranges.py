"""Evenly spaced numbers, and the identity matrix. They are pending, and take no memory until they must."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import arguments, filling
from fusile._core.arguments import DeviceLike, engine_of
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype, converted, type_of
from fusile._numpy import elementwise, views
from fusile._numpy.creation import asarray, checked_request, full, iota

__all__ = ["eye", "linspace"]


def arange(
    start: Any = None, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    """Values from `start` up to but not including `stop`, `step` apart."""
    if (
        type(start) is int
        and 1 < start < 1 << 20
        and stop is dtype is None
        and type(step) is int
        and step == 1
    ):
        return filling.iota(engine_of(device), (start,), dt.int64)  # the usual call, in a fifth of the time
    bounds = [0, start] if stop is None else [0 if start is None else start, stop]
    if bounds[1] is None:
        raise TypeError("arange: needs a stop")
    given = [
        x.item() if isinstance(x, Array | np.generic) else x for x in (*bounds, 1 if step is None else step)
    ]
    start, stop, step = given
    if step == 0:
        raise ZeroDivisionError("arange: the step is 0")
    exact = all(isinstance(x, int) for x in given)
    if not exact and not math.isfinite((stop - start) / step):
        raise ValueError(f"arange: there is no finite number of steps of {step} from {start} to {stop}")
    count = max(-((start - stop) // step) if exact else math.ceil((stop - start) / step), 0)
    if exact and count and dtype is None and start + (count - 1) * step not in dt.integer_range(dt.int64):
        raise OverflowError(f"arange: the numbers from {start} to {stop} do not fit int64. Pass a dtype.")
    dtype = dt.canonical((dt.int64 if exact else dt.float64) if dtype is None else dtype)
    if count <= 1:
        return full(count, start if count else 0, dtype, device=device)

    # As in NumPy, the step is the difference of the first two elements once they are rounded.
    first, second = (dt.convert(x, dtype) for x in (start, start + step))
    wide = dt.widened(dtype)
    steps = iota(count, wide, device)
    delta: Any = second - first
    if dt.kind(dtype) in "iu":
        delta = np.array(delta % 2**64, np.uint64).astype(dtype)[()]
    return as_dtype(steps if (first, delta) == (0, 1) else first + steps * delta, dtype)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: DeviceLike = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, and with `retstep` their spacing too."""
    num = operator.index(num)
    if num < 0:
        raise ValueError(f"linspace: the number of samples, {num}, is negative")
    if device is not None:
        start, stop = (x if np.isscalar(x) else asarray(x, device=device) for x in (start, stop))
    engine, shape, ends = elementwise.prepare("linspace", (start, stop))
    engine = engine if device is None else arguments.engine_of(device)
    wide = ops.result_type(*map(type_of, ends), float)
    if not engine.limits.float64 and dtype is not None:
        wide = dt.complex64 if wide in dt.COMPLEX else dt.float32
    start, stop = (full(shape, x, wide, device=engine.device) for x in ends)
    intervals = num - 1 if endpoint else num
    index = iota((num,) + (1,) * len(shape), dt.int64, engine.device)
    step = (stop - start) / (intervals if intervals > 0 else math.nan)
    values = index.astype(wide) * (step if intervals > 0 else stop - start) + start
    if endpoint and num > 1:
        values = elementwise.apply(ops.where, index == intervals, stop, values)
    dtype = wide if dtype is None else dt.canonical(dtype)
    if dt.kind(dtype) in "iu":
        values = elementwise.apply(ops.floor, values)
    moved = views.moveaxis(values, 0, axis)
    values = converted(moved, dtype) if shape else as_dtype(values, dtype)  # a copy would never be stored
    return (values, step) if retstep else values


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = None,
    order: str = "C",
    *,
    device: DeviceLike = None,
) -> Array:
    """An `N` by `M` matrix with ones on the `k`-th diagonal and zeros elsewhere."""
    _, (rows, columns), dtype = checked_request("eye", (N, N if M is None else M), dtype, device)
    x = converted(iota(columns, dt.int64, device) - iota((rows, 1), dt.int64, device) == k, dtype)
    return x if order == "C" else x.copy(order)
