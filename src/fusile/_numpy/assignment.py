"""Writing to an array: assignment, in-place operators and `out=`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fusile._core import arguments, mirrors
from fusile._core.array import Array, check_writable
from fusile._core.elementwise import as_dtype
from fusile._core.filling import constant, full
from fusile._dtypes import DType
from fusile._frames import warn_at_users_line
from fusile._fusion.graph import Node, lock
from fusile._fusion.layout import Shape
from fusile._numpy import creation
from fusile._numpy.dtypes import is_same_kind
from fusile._primitives import gather_scatter
from fusile._primitives.selection import Selection
from fusile._primitives.write import write

P = ParamSpec("P")
T = TypeVar("T")


def assign(target: Array, value: Any) -> None:
    """`target[...] = value`."""
    check_writable(target)
    if isinstance(value, creation.NUMBERS):
        write(target, constant(value, target.dtype))
    else:
        write(target, _broadcastable(value, target.shape, target, target.dtype))


def assign_selected(target: Array, selection: Selection, value: Any) -> None:
    """`target[selection] = value`."""
    check_writable(target)
    gather_scatter.assign(target, selection, fitted(value, selection.shape, target))


def check_destination(name: str, target: Any) -> None:
    if type(target) is not Array:
        raise TypeError(f"{name}: the destination must be a Fusile array, not {type(target).__name__}")


def fitted(value: Any, shape: Shape, target: Array, dtype: DType | None = None) -> Array:
    """A value for elements of `target`, as an array that broadcasts to `shape`, by default in their dtype."""
    dtype = target.dtype if dtype is None else dtype
    if isinstance(value, creation.NUMBERS):
        return full(target._value.engine, (), dtype, value)
    return as_dtype(_broadcastable(value, shape, target, dtype), dtype)


def _broadcastable(value: Any, shape: Shape, target: Array, dtype: DType) -> Array:
    value = creation.operand("assignment", value, target._value.engine, dtype)
    extra = value.ndim - len(shape)
    if extra > 0 and all(extent == 1 for extent in value.shape[:extra]):
        value = value.reshape(value.shape[extra:])
    if not arguments.broadcasts_to(value.shape, shape):
        raise ValueError(f"assignment: cannot broadcast a value of shape {value.shape} to shape {shape}")
    if value.dtype.kind == "c" and dtype.kind not in "bc":
        message = f"assigning {value.dtype} to {dtype} discards the imaginary part"
        value._value.engine.perform(warn_at_users_line, (message, np.exceptions.ComplexWarning))
    return value


def in_one_step(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that may write to its operand. Another thread's write in between would be lost."""

    @functools.wraps(function)
    def step(*args: P.args, **kwargs: P.kwargs) -> T:
        with lock:
            return function(*args, **kwargs)

    vars(step)["_scalar_function"] = function  # what a kernel calls in its place
    return step


def store_result(name: str, out: Any, result: Array) -> Array:
    """Puts the result of the operation `name`, which nobody else holds, into `out` if one is given."""
    if out is None:
        return result
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    if type(out) is not Array:
        raise TypeError(f"{name}: out must be a Fusile array, not {type(out).__name__}")
    check_writable(out)
    if out._value.engine is not result._value.engine:
        raise arguments.mixed_devices(name, out._value.engine, result._value.engine)
    if not is_same_kind(result.dtype, out.dtype):
        raise TypeError(
            f"{name}: cannot store a {result.dtype} result in an array of {out.dtype}. "
            "Use astype, or bind the result to a new name."
        )
    if not arguments.broadcasts_to(result.shape, out.shape):
        raise ValueError(
            f"{name}: a result of shape {result.shape} does not fit an array of shape {out.shape}"
        )
    if type(result._value) is Node:
        result._value.disown()
    write(out, result)
    return out


def store_picked(name: str, row: Array, result: Array) -> Array:
    """An in-place operator on a row that was picked on the device. It changes the array behind the row."""
    if not mirrors.write_back(row, store_result(name, row.copy(), result)):
        check_writable(row)
    return row
