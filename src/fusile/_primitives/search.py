"""Binary search in a sorted line. It is pending, and fuses on both sides."""

from __future__ import annotations

import math

from fusile import _dtypes as dt
from fusile._algorithms.groups import position_type
from fusile._algorithms.ordering import searching
from fusile._compiler import ops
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
        op = searching(right=right, unrolled=round_up(steps, 4) if unrolls else 0)
        return own(pending(view.engine, op, args, dt.int64, values.shape), True)


_search = Primitive("searchsorted", _infer, _lower)
