"""NumPy's running totals, and the dtypes that they take."""

from __future__ import annotations

from typing import Any

from fusile import _dtypes as dt
from fusile._compiler.op import OPS
from fusile._core import arguments
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._fusion.graph import lock
from fusile._numpy import assignment, creation
from fusile._numpy.reductions import TOTAL_TYPES
from fusile._primitives import scan as primitive

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum"]


def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    """The running sum along `axis`, or of the flattened array."""
    x = creation.operand("cumsum", a)
    flatten = axis is None and x.ndim > 1
    return _cumulative("cumsum", "add", x.reshape(x.size) if flatten else x, axis, dtype, out)


def cumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    """The running product along `axis`, or of the flattened array."""
    x = creation.operand("cumprod", a)
    flatten = axis is None and x.ndim > 1
    return _cumulative("cumprod", "multiply", x.reshape(x.size) if flatten else x, axis, dtype, out)


def cumulative_sum(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    out: Array | None = None,
    include_initial: bool = False,
) -> Array:
    """The running sum along `axis`, which `include_initial` begins with a zero."""
    return _cumulative("cumulative_sum", "add", x, axis, dtype, out, 0 if include_initial else None)


def cumulative_prod(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    out: Array | None = None,
    include_initial: bool = False,
) -> Array:
    """The running product along `axis`, which `include_initial` begins with a one."""
    return _cumulative("cumulative_prod", "multiply", x, axis, dtype, out, 1 if include_initial else None)


def _cumulative(
    name: str, op: str, x: Any, axis: int | None, dtype: Any, out: Array | None, initial: int | None = None
) -> Array:
    x = creation.operand(name, x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"{name}: an array of shape {x.shape} needs an axis")
    with lock:  # `out` may be `x`, and another thread's write to it meanwhile would be lost
        x = x if x.shape else x.reshape(1)
        along = arguments.as_axis(name, axis, x.ndim) if axis else 0
        result = primitive.scan(op, x, along, running_type(name, op, x, dtype))
        result = result if initial is None else primitive.after(initial, result, along)
        return assignment.store_result(name, out, result)


def scan(op_name: str, x: Array, axis: int, dtype: Any = None) -> Array:
    """What `ufunc.accumulate` gives for a binary op of the table. It is parallel if the op is associative."""
    axis = arguments.as_axis(f"{op_name}.accumulate", axis, x.ndim)
    return primitive.scan(op_name, x, axis, running_type(f"{op_name}.accumulate", op_name, x, dtype))


def natural_type(op_name: str, dtype: DType) -> DType:
    if op_name in ("add", "multiply"):
        return TOTAL_TYPES.get(dtype.kind, dtype)
    typed = OPS[op_name].resolve((dtype, dtype))
    return typed.output if typed.inputs[0] is typed.output else dtype


def running_type(name: str, op_name: str, x: Array, asked: Any) -> DType:
    """The dtype in which an op is applied to its own results, and by default the natural one."""
    dtype = natural_type(op_name, x.dtype) if asked is None else dt.canonical(asked)
    if (output := OPS[op_name].resolve((dtype, dtype)).output) is not dtype:
        raise TypeError(f"{name}: on {dtype} the op gives {output}, so it cannot be repeated")
    return dtype
