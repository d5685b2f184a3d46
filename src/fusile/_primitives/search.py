"""Binary search in a sorted line, in which NaN comes last. It is pending, and fuses on both sides."""

from __future__ import annotations

import math
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms.groups import position_type
from fusile._compiler import ops
from fusile._compiler.builder import Builder
from fusile._compiler.op import own_op
from fusile._compiler.scalar import Scalar
from fusile._core import filling, views
from fusile._core.array import Array, own
from fusile._core.elementwise import as_dtype
from fusile._core.primitive import Primitive, Result, bind
from fusile._fusion.evaluation import locate, pending
from fusile._fusion.graph import Constant, Table, lock
from fusile._fusion.schedules.cpu_map import LARGE
from fusile._integers import round_up


def search(line: Array, values: Array, right: bool = False) -> Array:
    """Where each value would go: before its equals, or with `right` after them."""
    return bind(_search, line, values, right=right)


def _infer(line: Array, values: Array, right: bool) -> Result:
    return Result(values.shape, dt.int64)


def _lower(result: Result, line: Array, values: Array, right: bool) -> Array:
    common = ops.result_type(line.dtype, values.dtype)
    if not line.size:
        return views.as_scalar(filling.full(line._value.engine, result.shape, dt.int64, 0))
    with lock:
        (view,) = locate([line._value])
        dtype = position_type(math.prod(view.base.shape) + line.size)
        steps = line.size.bit_length()
        numbers = [Constant(n, dtype) for n in (view.offset, *view.strides, line.size, steps)]
        args = Table(view.base), *numbers, as_dtype(values, common)._value
        # A CPU waits for each step's load in turn, unless it can vectorize the searches.
        unrolls = not view.engine.limits.simt and values.size >= LARGE and steps <= 28
        op = _searching(right=right, unrolled=round_up(steps, 4) if unrolls else 0)
        return own(pending(view.engine, op, args, dt.int64, values.shape), True)


def _precedes(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    if x.dtype in dt.COMPLEX:
        x_class, y_class = (2 * b.isnan(z.real).astype(dt.int32) + b.isnan(z.imag) for z in (x, y))
        by_imag = ~_precedes(b, y.real, x.real) & _precedes(b, x.imag, y.imag)
        return b.select(x_class == y_class, _precedes(b, x.real, y.real) | by_imag, x_class < y_class)
    return (x < y) | (b.isnan(y) & ~b.isnan(x)) if dt.kind(x.dtype) == "f" else x < y


@own_op("searchsorted", cost=128)
def _searching(b: Builder, *operands: Any, right: bool, unrolled: int) -> Scalar:
    """Where `value` belongs in a sorted line that is not empty.

    Every search takes the same `steps`, the bit length of `length`, so lanes stay together. `unrolled` is a
    number of steps that is enough, to be written out, or 0 for a loop.
    """
    table, start, stride, length, steps, value = operands
    passed = b.variable(0, length.dtype)

    def advance(jump: Scalar | int) -> None:
        reach = passed + jump
        element = table[(start + (b.minimum(reach, length) - 1) * stride).astype(b.index)].astype(value.dtype)
        goes_on = ~_precedes(b, value, element) if right else _precedes(b, element, value)
        passed.set(b.select(goes_on & (reach <= length), reach, passed))

    if unrolled:
        for step in reversed(range(unrolled)):
            advance(1 << step)
    else:
        jump = b.variable(b.constant(1, length.dtype) << (steps - 1))
        with b.range(0, steps):
            advance(jump)
            jump.set(jump >> 1)
    return passed.astype(dt.int64)


_search = Primitive("searchsorted", _infer, _lower)
