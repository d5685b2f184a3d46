"""What the functions of `fusile.simt` do in a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from fusile._compiler.frontend import arrays
from fusile._compiler.frontend.translator import Translator, WorkItemAxes
from fusile._compiler.frontend.values import Value, View, read
from fusile._compiler.typed_function import Storage
from fusile._errors import CompileError, LaunchError

#: Local arrays live in registers or on a small stack.
LOCAL_BYTES = 32 << 10


def _grid(cx: Translator, name: str) -> WorkItemAxes:
    if cx.grid is None:
        raise CompileError(f"fs.simt.{name} has no meaning in an elementwise function. Use @fs.kernel.")
    return cx.grid


def _need_group(cx: Translator, name: str) -> None:
    if not _grid(cx, name).grouped:
        raise LaunchError(f"fs.simt.{name} needs the size of the group. Launch with group=...")
    cx.cooperative = True


def _position(name: str, cx: Translator, axis: Value = 0) -> Value:
    values, axis = getattr(_grid(cx, name), name), cx.constant(axis, "the axis")
    if axis not in range(3):
        raise CompileError(f"the axis of {name} is 0, 1 or 2, not {axis}.")
    return values[axis]


def _allocate(space: str, cx: Translator, shape: Value, dtype: Value) -> View:
    (_need_group if space == "shared" else _grid)(cx, space)
    shape = read(shape)
    role = f"the shape of a {space} array"
    extents = tuple(cx.constant(extent, role) for extent in (shape if isinstance(shape, tuple) else [shape]))
    if any(extent < 1 for extent in extents):
        raise CompileError(f"{role} must be positive, not {extents}.")
    storage = Storage(cx.dtype(dtype), "", space, math.prod(extents))
    if space == "local" and storage.nbytes > LOCAL_BYTES:
        raise CompileError(
            f"a local array may have {LOCAL_BYTES} bytes, not {storage.nbytes}. Pass in an array instead."
        )
    storage.origin = cx.location
    return View(storage, extents, tuple(math.prod(extents[axis + 1 :]) for axis in range(len(extents))), 0)


def _barrier(cx: Translator) -> None:
    _need_group(cx, "barrier")
    cx.effect("barrier", lambda b: b.barrier())


def _atomic(kind: str, cx: Translator, array: Value, index: Value, *values: Value) -> Value:
    _grid(cx, f"atomic_{kind}")
    array = read(array)
    if not isinstance(array, View):
        raise cx.unexpected(array, "an array")
    return arrays.atomic(cx, kind, arrays.select(cx, array, index), *values)


def _update(kind: str) -> Callable[..., Value]:
    return lambda cx, array, index, value: _atomic(kind, cx, array, index, value)


HANDLERS: dict[str, Callable[..., Value]] = {
    **{name: partial(_position, name) for name in ("global_id", "local_id", "group_id", "group_size")},
    **{space: partial(_allocate, space) for space in ("shared", "local")},
    **{
        f"atomic_{kind}": _update(kind)
        for kind in ("add", "sub", "min", "max", "and", "or", "xor", "exchange")
    },
    "atomic_cas": lambda cx, array, index, expected, value: _atomic("cas", cx, array, index, expected, value),
    "barrier": _barrier,
    "fma": lambda cx, x, y, z: cx.apply("multiply_add", cx.number(x), cx.number(y), cx.number(z)),
}
