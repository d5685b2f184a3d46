"""Stable sorts of real numbers along the last axis. NaN comes last either way, and the zeros are equal."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

from fusile import _dtypes as dt
from fusile._algorithms import host_sort, radix, short_rows
from fusile._algorithms.groups import position_type
from fusile._core import filling, taping
from fusile._core.array import Array, own
from fusile._core.primitive import Primitive, Result, bind, like_operand, with_leading_axis
from fusile._fusion.procedures import launch_algorithm, procedure
from fusile._primitives import host_library, routines
from fusile._runtime import Memory
from fusile._runtime.protocol import HostFunction


def order(lines: Array, descending: bool = False, wide: bool = False) -> Array:
    """The indices that sort each line, in as narrow a dtype as will do. With `wide`, int64 is preferred."""
    return bind(_order, lines, descending=descending, wide=wide and _is_long(lines))


def sorted_values(lines: Array, descending: bool) -> Array | None:
    """The sorted lines, or None where it is better to take them in their `order`, as a derivative needs."""
    if taping.is_tracked(lines) or not (_with_numpy(lines, descending) or _is_long(lines)):
        return None
    return bind(_sort, lines, descending=descending)


def _is_long(lines: Array) -> bool:
    return lines.shape[-1] > short_rows.longest(lines._value.engine.limits)


def _with_numpy(lines: Array, descending: bool) -> HostFunction | None:
    """NumPy's vectorized sort far outruns the kernels on a CPU, but for narrow dtypes and tiny lines."""
    spec = HostFunction("sort", host_sort.sort, (descending,), work=64 * lines.size)
    return spec if lines.itemsize >= 4 and lines.shape[-1] >= 8 and routines.is_offered(spec, lines) else None


def _infer_order(lines: Array, descending: bool, wide: bool) -> Result:
    return Result(lines.shape, dt.int64 if wide else position_type(lines.shape[-1]))


def _lower_order(result: Result, lines: Array, descending: bool, wide: bool) -> Array:
    if lines.shape[-1] == 1:
        return filling.full(lines._value.engine, lines.shape, result.dtype, 0)
    if _is_long(lines):
        return _by(radix.sort, result, lines, descending, result.dtype)
    return _by(short_rows.order, result, lines, descending)


def _lower_sort(result: Result, lines: Array, descending: bool) -> Array:
    if spec := _with_numpy(lines, descending):
        return host_library.run(spec, [lines], [result])[0]
    return _by(radix.sort, result, lines, descending, None)


def _by(algorithm: Callable[..., Memory], result: Result, lines: Array, *options: Hashable) -> Array:
    sizes = math.prod(lines.shape[:-1]), lines.shape[-1]
    (node,) = procedure(launch_algorithm, [lines._value], [result], algorithm, lines.dtype, *sizes, *options)
    return own(node)


_order = Primitive("argsort", _infer_order, _lower_order, batch=with_leading_axis)
_sort = Primitive("sort", like_operand, _lower_sort, batch=with_leading_axis)
