"""Indexing. Negative indices wrap, and a bad one records a fault in place of the access.

A check is left out where the index is known to be in range, either always or for arguments like this
call's. In the second case the comparison is made on the host, once for each launch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fusile import _dtypes as dt
from fusile._compiler.frontend import spans
from fusile._compiler.frontend.arithmetic import holding
from fusile._compiler.frontend.translator import Translator, spelled
from fusile._compiler.frontend.values import (
    Computed,
    Input,
    Value,
    View,
    describe,
    input_of,
    kind_of,
    limits_of,
    read,
    span_of,
    term_of,
)
from fusile._compiler.typed_function import Cell
from fusile._errors import CompileError, KernelIndexError


def select(cx: Translator, view: View, key: Value) -> View:
    """The part of `view` that integers and slices pick."""
    key = read(key)
    keys = key if isinstance(key, tuple) else (key,)
    if len(keys) > len(view.shape):
        raise CompileError(f"{len(keys)} indices are too many for {describe(view)}.")
    offset, within, indices, shape, strides = view.offset, True, [], [], []
    for part, extent, stride in zip(keys, view.shape, view.strides, strict=False):
        if isinstance(part, slice):
            position, length, step = _slice(cx, part, extent)
            indices.append(":")
            shape.append(length)
            strides.append(_times(cx, view, stride, step))
        else:
            indices.append(cx.integer(part, "an index"))
            position, inside = locate(cx, indices[-1], extent)
            within = _both(cx, within, inside)
        if span_of(position) != (0, 0):
            distance = _times(cx, view, position, stride)
            offset = (
                distance if span_of(offset) == (0, 0) else _in_index_type(cx, view, "add", offset, distance)
            )
    check(cx, within, indices, view.storage.name, view.shape)
    shape += view.shape[len(keys) :]
    strides += view.strides[len(keys) :]
    valid = _both(cx, view.valid, within)
    return View(
        view.storage, tuple(shape), tuple(strides), offset, view.index, valid, swept=_swept(cx, view, indices)
    )


def _swept(cx: Translator, view: View, indices: list[Value]) -> tuple[int, ...] | None:
    ids = [term_of(x) for x in cx.grid.global_id[: cx.grid.rank]] if cx.grid else []
    if view.swept is None or not all(term_of(index) in ids for index in indices):
        return None
    return view.swept + tuple(ids.index(term_of(index)) for index in indices)


def _times(cx: Translator, view: View, x: Value, y: Value) -> Value:
    return x if span_of(y) == (1, 1) else _in_index_type(cx, view, "multiply", x, y)


def _in_index_type(cx: Translator, view: View, name: str, *operands: Value) -> Value:
    """This may wrap, but only for an index that is never used."""
    if not any(type(x) is Computed for x in operands):
        return cx.apply(name, *operands)
    size = 1 << 8 * view.index.itemsize

    def wrapped(x: Value) -> Value:
        return cx.cast(x, view.index) if type(x) is Computed else (x + size // 2) % size - size // 2

    return cx.apply(name, *map(wrapped, operands))


def _both(cx: Translator, x: Value, y: Value) -> Value:
    return y if x is True else x if y is True else cx.apply("bitwise_and", x, y)


def _wrapped(cx: Translator, index: Value, extent: Value) -> Value:
    low, high = span_of(index)
    if low >= 0:
        return index
    if high < 0:
        return cx.apply("add", index, extent)
    from_end = cx.apply("add", spans.below(index, 0, strictly=True), extent)
    return cx.apply("where", cx.apply("less", index, 0), from_end, index)


def locate(cx: Translator, index: Value, extent: Value) -> tuple[Value, Value]:
    """The position that an index stands for, and whether it is in range."""
    position = _wrapped(cx, index, extent)
    if not cx.bounds_check or is_within(cx, index, extent):
        return position, True
    unsigned = dt.uint32 if holding(span_of(position), span_of(extent)) is dt.int32 else dt.uint64
    if type(position) is int and position < 0:
        return 0, False
    operands = [cx.cast(x, unsigned) if type(x) is Computed else x for x in (position, extent)]
    return position, cx.apply("less", *operands)


def is_within(cx: Translator, index: Value, extent: Value) -> bool:
    """Whether an index is known to be in range. It may leave the host an assumption to check."""
    low, high = span_of(index)
    least = span_of(extent)[0]
    if -least <= low and high < least:
        return True
    size = input_of(extent)
    if size is None and type(extent) is Computed:
        return False
    candidates: list[tuple[Input | None, int]] = [(None, max(high, -low - 1))]
    if low >= 0:
        candidates[:0] = sorted(limits_of(index).items(), key=lambda limit: limit[0] is not size)
    for source, offset in candidates:
        if (source.value if source else 0) + offset < (size.value if size else extent):
            cx.assumptions[source, offset if size else offset - extent, size] = None
            return True
    return False


def check(cx: Translator, within: Value, indices: list[Value], name: str, shape: tuple[Value, ...]) -> None:
    if within is True:
        return
    with cx.into(cx.steps if within is False else cx.branch(within).otherwise):
        index = indices if len(indices) == 1 else spelled(indices)
        message = ["index ", *index, f" is out of bounds for {name or 'an array'} of shape ", *spelled(shape)]
        cx.fault("fault", message, KernelIndexError)


def _slice(cx: Translator, part: slice, extent: Value) -> tuple[Value, Value, int]:
    """The start, the length and the step, clamped as Python clamps them."""
    step = 1 if part.step is None else cx.constant(part.step, "the step of a slice")
    if step == 0:
        raise CompileError("the step of a slice cannot be zero.")
    if part.start is None and part.stop is None and step == 1:
        return 0, extent, 1
    ends = (0, extent) if step > 0 else (-1, cx.apply("subtract", extent, 1))

    def bound(given: Value, default: Value) -> Value:
        if read(given) is None:
            return default
        position = _wrapped(cx, cx.integer(given, "the bound of a slice"), extent)
        return cx.apply("minimum", cx.apply("maximum", position, ends[0]), ends[1])

    start, stop = bound(part.start, ends[step < 0]), bound(part.stop, ends[step > 0])
    return start, count(cx, start, stop, step), step


def count(cx: Translator, start: Value, stop: Value, step: Value) -> Value:
    """The length of a range."""
    negated = cx.apply("floor_divide", cx.apply("subtract", start, stop), step)
    return cx.apply("maximum", cx.apply("negative", negated), 0)


def _access(cx: Translator, element: View, kind: str, code: Callable[..., Value], *operands: Value) -> Value:
    """Gives zero, and does nothing, after a bad index."""
    dtype = None if kind == "store" else element.storage.dtype
    if element.valid is True:
        return cx.effect(kind, code, element.storage, element.offset, *operands, to=dtype)
    result = None if dtype is None else Computed(Cell(dtype), dtype)
    if result:
        cx.copy(result.cell, 0)
    if element.valid is not False:
        with cx.into(cx.branch(element.valid).body):
            found = _access(cx, replace(element, valid=True), kind, code, *operands)
            if result:
                cx.copy(result.cell, found)
    return result


def load(cx: Translator, element: View) -> Value:
    return _access(cx, element, "load", lambda b, pointer, i: pointer[i])


def subscript(cx: Translator, view: View, key: Value) -> Value:
    """`view[key]`: a smaller view, or a number."""
    part = select(cx, view, key)
    return part if part.shape else load(cx, part)


def store(cx: Translator, element: View, value: Value) -> None:
    if element.swept is not None:
        cx.effect("sweep", lambda b, *operands: None, element.storage, *element.swept)
    _access(
        cx, element, "store", lambda b, pointer, i, x: pointer.store(i, [x]), _written(cx, element, value)
    )


def atomic(cx: Translator, kind: str, element: View, *values: Value) -> Value:
    dtype = element.storage.dtype
    kinds = "iu" if kind in ("and", "or", "xor") else "iuf"
    if dtype.itemsize not in (4, 8) or dt.kind(dtype) not in kinds:
        allowed = "integers" if kinds == "iu" else "integers or floats"
        raise CompileError(f"atomic_{kind} needs an array of 32-bit or 64-bit {allowed}, not of {dtype}.")
    if element.storage.space == "local":
        raise CompileError(
            "a local array belongs to one work-item and needs no atomics. Use plain assignment."
        )
    operands = [_written(cx, element, value) for value in values]
    if kind == "sub":
        kind, operands = "add", [cx.apply("negative", *operands)]
    return _access(cx, element, "atomic", lambda b, pointer, i, *xs: pointer.atomic(kind, i, *xs), *operands)


def _written(cx: Translator, element: View, value: Value) -> Value:
    if cx.grid is None:
        raise CompileError(
            "an elementwise function cannot write to an array. Return the value, or use @fs.kernel."
        )
    if element.shape:
        raise CompileError(
            f"cannot assign to {describe(element)}. Give an index for each axis, or assign a tuple."
        )
    return cx.cast(cx.number(value), element.storage.dtype)


def pick(cx: Translator, items: tuple[Value, ...], key: Value) -> Value:
    """An item of a tuple. Only numbers can be picked by an index that is not known yet."""
    if isinstance(key, slice):
        bounds = [
            x if x is None else cx.constant(x, "a slice of a tuple") for x in (key.start, key.stop, key.step)
        ]
        if bounds[2] == 0:
            raise CompileError("the step of a slice cannot be zero.")
        return items[slice(*bounds)]
    key = cx.number(key)
    index = cx.cast(key, int) if kind_of(key) == "b" else cx.integer(key, "an index")
    if type(index) is Computed and items and all(_is_scalar(read(item)) for item in items):
        position, within = locate(cx, index, len(items))
        check(cx, within, [index], "a tuple", (len(items),))
        result: Value = 0 if within is not True else cx.number(items[0])
        for i, item in enumerate(items):
            result = cx.apply("where", cx.apply("equal", position, i), cx.number(item), result)
        return result
    index = cx.constant(index, "an index into a tuple that holds more than numbers")
    if not -len(items) <= index < len(items):
        raise CompileError(f"index {index} is out of range for {describe(items)}.")
    return items[index]


def _is_scalar(value: Value) -> bool:
    return isinstance(value, Computed | int | float | complex)
