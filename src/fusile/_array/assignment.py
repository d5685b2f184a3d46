"""Writing to an array: assignment, in-place operators and `out=`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._array import arguments, creation, elementwise, mirrors, recording
from fusile._array.array import SCALARS, Array, Mode, owner_of, window
from fusile._dtypes import DType
from fusile._fusion import writes
from fusile._fusion.graph import Constant, Node, Value, View, as_view, base_of
from fusile._fusion.layout import Shape
from fusile._runtime.interrupts import uninterrupted

_KIND_ORDER = {"b": 0, "u": 1, "i": 2, "f": 3, "c": 4}


def check_writable(target: Array) -> None:
    if target._mode is not Mode.WRITABLE and target._mode not in SCALARS:
        raise ValueError(f"cannot write to this array: {target._mode.value}")


def is_same_kind(source: DType, target: DType) -> bool:
    """NumPy's "same_kind" casting rule."""
    return _KIND_ORDER[dt.kind(source)] <= _KIND_ORDER[dt.kind(target)]


def assign(target: Array, value: Any) -> None:
    """`target[...] = value`."""
    check_writable(target)
    view = as_view(target._value)
    if isinstance(value, int | float | complex | np.generic):
        _write(target, None, elementwise.constant(value, view.dtype))
        return
    value = _broadcastable(value, view.shape, target, view.dtype)
    if not _same_window(as_view(value._value), view):  # as after `a[i] += b`
        _write(target, value, value._value)


def finished(result: Array) -> Array:
    """A function's result that was made by writing to it. A fault in it lasts, as in any other result."""
    base_of(result._value).forget_writes()
    return result


def fitted(value: Any, shape: Shape, target: Array, dtype: DType | None = None) -> Array:
    """A value for elements of `target`, as an array that broadcasts to `shape`, by default in their dtype."""
    dtype = target.dtype if dtype is None else dtype
    if isinstance(value, int | float | complex | np.generic):
        return creation.full((), value, dtype, device=target.device)
    return elementwise.as_dtype(_broadcastable(value, shape, target, dtype), dtype)


def _broadcastable(value: Any, shape: Shape, target: Array, dtype: DType) -> Array:
    engine = target._value.engine
    if type(value) is not Array:
        value = creation.implicit("assignment", value, engine, dtype)
    value = creation.operand("assignment", value, engine)
    extra = value.ndim - len(shape)
    if extra > 0 and all(extent == 1 for extent in value.shape[:extra]):
        value = value.reshape(value.shape[extra:])
    if not arguments.broadcasts_to(value.shape, shape):
        raise ValueError(f"assignment: cannot broadcast a value of shape {value.shape} to shape {shape}")
    if value.dtype in dt.COMPLEX and dt.kind(dtype) not in "bc":
        message = f"assigning {value.dtype} to {dtype} discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=5)
    return value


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
    _write(out, result, result._value)
    return out


def store_picked(name: str, row: Array, result: Array) -> Array:
    """An in-place operator on a row that was picked on the device. It changes the array behind the row."""
    if not mirrors.write_back(row, store_result(name, row.copy(), result)):
        check_writable(row)
    return row


def refresh_mirrors(written: Node) -> None:
    """Every write ends with this. Warm paths first ask whether `mirrors.live` has any."""
    for copy, value in mirrors.outdated_by(written):
        _write(copy, value, value._value)


def _same_window(a: View, b: View) -> bool:
    return a.base is b.base and (a.offset, a.shape, a.strides) == (b.offset, b.shape, b.strides)


@uninterrupted
def _write(target: Array, source: Array | None, value: Value | Constant) -> None:
    view = as_view(target._value)
    writes.write(view, value)
    if recording.tapes and recording.is_tracked(target, source):
        shape, strides, offset = view.shape, view.strides, view.offset

        def pullback(g: Array, wanted: Sequence[bool]) -> list[Array | None]:
            written = window(g, shape, strides, offset)
            overwritten = written.copy()
            if wanted[0] and written.size < g.size:
                written[...] = 0
                return [g, overwritten]
            return [None, overwritten]

        owner = owner_of(target)
        recording.record(owner, [owner, source], pullback, recording.Need.OWNERSHIP)
    if mirrors.live:
        refresh_mirrors(view.base)
