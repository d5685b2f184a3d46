"""What the functions of `fusile.simt` do in a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fusile import _dtypes as dt
from fusile._compiler import subgroups
from fusile._compiler.frontend import arrays
from fusile._compiler.frontend.arithmetic import holding
from fusile._compiler.frontend.translator import Translator, WorkItemAxes
from fusile._compiler.frontend.values import (
    Computed,
    Value,
    View,
    dtype_of,
    fits,
    is_weak,
    kind_of,
    read,
    span_of,
    type_of,
)
from fusile._compiler.scalar import Scalar
from fusile._compiler.subgroups import WIDTH
from fusile._compiler.typed_function import Storage
from fusile._dtypes import DType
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


def _item(cx: Translator, name: str) -> Value:
    """The work-item's number in its group, which must be made of whole subgroups."""
    _need_group(cx, name)
    grid = _grid(cx, name)
    if math.prod(grid.group_size) % WIDTH:
        raise LaunchError(
            f"fs.simt.{name} needs a group of a multiple of {WIDTH} work-items, not "
            f"{math.prod(grid.group_size)}. Launch with a larger group, and test the index in the kernel."
        )
    item = grid.local_id[0]
    for axis in range(1, grid.rank):
        item = cx.apply(
            "add", item, cx.apply("multiply", grid.local_id[axis], math.prod(grid.group_size[:axis]))
        )
    return item


def _together(
    cx: Translator,
    name: str,
    code: Callable[..., Scalar],
    value: Value,
    *others: Value,
    to: DType | None = None,
) -> Computed:
    """Calls a function of `subgroups`. Unless it is `to` a dtype, the result has the type of the value."""
    item, of = _item(cx, name), type_of(value)
    if type(value) is not Computed:
        value = cx.cast(value, holding(span_of(value)) if of is int else dtype_of(of))
    agrees = not others and math.prod(_grid(cx, name).group_size) == WIDTH
    found = cx.effect(
        "group" if agrees else "subgroup", code, value, item, *others, to=to or value.cell.dtype
    )
    return found if to else replace(found, type=of)


def _sum(cx: Translator, value: Value) -> Value:
    """Integers are widened as by NumPy's `sum`."""
    value = cx.number(value)
    if kind_of(value) == "b":
        count = cx.apply("bitwise_count", _ballot(cx, value, "subgroup_sum"))
        return replace(cx.cast(count, dt.int32), type=int, span=(0, WIDTH))
    if kind_of(value) in "fc":
        return _together(cx, "subgroup_sum", subgroups.total, value)
    low, high = span_of(value)
    dtype = dt.uint64 if kind_of(value) == "u" or high >> 63 > 0 else dt.int64
    narrow = dt.int32 if fits(dt.int32, (WIDTH * low, WIDTH * high)) else dtype
    found = _together(cx, "subgroup_sum", subgroups.total, cx.cast(value, narrow))
    return cx.cast(found, int if is_weak(value) else dtype)


def _extreme(name: str, comparison: str, cx: Translator, value: Value) -> Value:
    if kind_of(value := cx.number(value)) == "c":
        raise CompileError(f"fs.simt.{name} needs a real number. Take the .real, or the abs().")
    return _together(cx, name, partial(subgroups.extreme, comparison=comparison), value)


def _ballot(cx: Translator, condition: Value, name: str = "subgroup_ballot") -> Value:
    return _together(cx, name, subgroups.ballot, cx.truth(condition), to=dt.uint32)


def _vote(name: str, comparison: str, bits: int, cx: Translator, condition: Value) -> Value:
    return cx.cast(cx.apply(comparison, _ballot(cx, condition, name), bits), bool)


def _lane(cx: Translator, name: str = "lane_id") -> Value:
    return cx.apply("bitwise_and", _item(cx, name), WIDTH - 1)


def _shuffle(cx: Translator, value: Value, lane: Value, name: str = "subgroup_shuffle") -> Value:
    lane = cx.cast(cx.apply("bitwise_and", cx.integer(lane, "a lane"), WIDTH - 1), dt.int32)
    return _together(cx, name, subgroups.shuffle, cx.number(value), lane)


def _shuffle_by(name: str, op: str, cx: Translator, value: Value, distance: Value) -> Value:
    own = _lane(cx, name)
    other = cx.apply(op, own, cx.integer(distance, "the distance between lanes"))
    exists = cx.apply("equal", cx.apply("bitwise_and", other, -WIDTH), 0)
    return _shuffle(cx, value, cx.apply("where", exists, other, own), name)


HANDLERS: dict[str, Callable[..., Value]] = {
    **{name: partial(_position, name) for name in ("global_id", "local_id", "group_id", "group_size")},
    **{space: partial(_allocate, space) for space in ("shared", "local")},
    **{
        f"atomic_{kind}": _update(kind)
        for kind in ("add", "sub", "min", "max", "and", "or", "xor", "exchange")
    },
    "atomic_cas": lambda cx, array, index, expected, value: _atomic("cas", cx, array, index, expected, value),
    "barrier": _barrier,
    "lane_id": _lane,
    "subgroup_id": lambda cx: cx.apply("floor_divide", _item(cx, "subgroup_id"), WIDTH),
    "subgroup_sum": _sum,
    "subgroup_min": partial(_extreme, "subgroup_min", "less"),
    "subgroup_max": partial(_extreme, "subgroup_max", "greater"),
    "subgroup_ballot": _ballot,
    "subgroup_any": partial(_vote, "subgroup_any", "not_equal", 0),
    "subgroup_all": partial(_vote, "subgroup_all", "equal", (1 << WIDTH) - 1),
    "subgroup_shuffle": _shuffle,
    **{
        f"subgroup_shuffle_{way}": partial(_shuffle_by, f"subgroup_shuffle_{way}", op)
        for way, op in (("up", "subtract"), ("down", "add"), ("xor", "bitwise_xor"))
    },
    "fma": lambda cx, x, y, z: cx.apply("multiply_add", cx.number(x), cx.number(y), cx.number(z)),
}
