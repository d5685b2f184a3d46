"""Making arrays. A filled or counting array is pending, so one that is only read never takes memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._array import arguments, elementwise, host_data, joining, transfer, views
from fusile._array.arguments import DeviceLike, ShapeLike
from fusile._array.array import Array, own
from fusile._compiler import ops
from fusile._dtypes import DType
from fusile._errors import OutOfMemoryError
from fusile._fusion.evaluation import check_dtype, pending
from fusile._fusion.graph import stored
from fusile._fusion.layout import Shape
from fusile._fusion.operations import Special, cast
from fusile._runtime import Engine, implicit_transfer

__all__ = [
    "arange",
    "array",
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]

#: Each may turn another library's device array into an `Array` on the same memory, or give None.
importers: list[Callable[[Any], Array | None]] = []


def asarray(
    obj: Any,
    /,
    dtype: Any = None,
    order: str | None = None,
    *,
    device: DeviceLike = None,
    copy: bool | None = None,
) -> Array:
    """`obj` as an array. Host data is copied to `device`, by default the current one; an array stays put.

    With the `order` "C" or "F", the elements lie in that order without gaps, which may take a copy.
    """
    if order not in (None, "K", "A"):
        return _laid_out(asarray(obj, dtype, device=device, copy=copy), order, copy)
    dtype = None if dtype is None else dt.canonical(dtype)
    engine = None if device is None else arguments.engine_of(device)
    found = obj if type(obj) is Array else on_a_device(obj, engine, dtype)
    if found is None:
        if copy is False:
            raise ValueError(f"asarray: a {type(obj).__name__} cannot become an array without a copy")
        return transfer.upload(_host("asarray", obj, dtype), engine or arguments.engine_of(None))
    result = found if dtype is None else elementwise.astype(found, dtype, copy=False)
    result = transfer.move(result, engine or found._value.engine)
    if copy is False and result is not found:
        raise ValueError(
            f"asarray: {found.dtype} on {found.device} to {result.dtype} on {result.device} needs a copy"
        )
    return views.as_mutable(result.copy() if copy and result is found else result)


def _laid_out(x: Array, order: str, copy: bool | None) -> Array:
    is_fortran = arguments.is_fortran("asarray", order)
    turned = x.T if is_fortran else x
    dense = views.in_c_order(turned)
    if dense is turned:
        return x
    if copy is False:
        raise ValueError(f"asarray: strides {x.strides} are not in order {order!r}, which needs a copy")
    return dense.T if is_fortran else dense


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = None,
    ndmin: int = 0,
    device: DeviceLike = None,
) -> Array:
    """Like `asarray`, but a copy by default, with at least `ndmin` axes."""
    x = asarray(object, dtype, order, device=device, copy=copy)
    return x if x.ndim >= ndmin else x.reshape((1,) * (ndmin - x.ndim) + x.shape)


def operand(name: str, x: Any, engine: Engine | None = None) -> Array:
    """An argument of the function `name` as an array, on `engine` if one is given."""
    found = x if type(x) is Array else implicit(name, x, engine)
    if engine is not None and found._value.engine is not engine:
        raise arguments.mixed_devices(name, engine, found._value.engine)
    return found


def operands(name: str, *values: Any) -> list[Array]:
    """Several arguments as arrays on one device, which those that are arrays already decide."""
    engine = None
    for x in values:
        if type(x) is Array:
            engine = x._value.engine
            break
    return [operand(name, x, engine) for x in values]


def mask(name: str, where: Any, beside: Array) -> Array:
    """The argument `where=` as a boolean array."""
    found = operand(name, where, beside._value.engine)
    if found.dtype is not dt.bool_ and hasattr(where, "dtype"):
        raise TypeError(f"{name}: where= must be boolean, not {found.dtype}. Pass a comparison.")
    return elementwise.as_dtype(found, dt.bool_)


def implicit(name: str, obj: Any, engine: Engine | None, dtype: DType | None = None) -> Array:
    """Uploads an operand that the user did not ask to have uploaded."""
    found = on_a_device(obj, engine, dtype)
    if found is not None:
        return found
    host, engine = _host(name, obj, dtype), engine or arguments.engine_of(None)
    if host.shape:
        implicit_transfer(f"a host operand of {name}")
    if not engine.limits.float64 and dtype is None and not hasattr(obj, "dtype"):
        # Python's numbers ask for no precision, so they get what the device has.
        host = _host(name, host, {dt.float64: dt.float32, dt.complex128: dt.complex64}.get(host.dtype))
    return transfer.upload(host, engine)


def _host(name: str, obj: Any, dtype: DType | None) -> host_data.Host:
    host = host_data.as_numpy(name, obj, dtype)
    return host.astype(dt.canonical(host.dtype), copy=False)


def on_a_device(obj: Any, engine: Engine | None, dtype: DType | None = None) -> Array | None:
    """`obj` as an array if it is on a device, or is a nest of sequences that holds arrays.

    A nest's items go straight to `dtype`, since their common dtype may not hold them all exactly.
    """
    if isinstance(obj, list | tuple):
        inside = _first_array(obj)
        if inside is None:
            return None
        engine = engine or inside._value.engine
        return joining.stack([asarray(item, dtype, device=engine.device) for item in obj])
    if isinstance(obj, np.ndarray | np.generic | int | float | complex):
        return None
    return next((found for importer in importers if (found := importer(obj)) is not None), None)


def holds_arrays(obj: Any) -> bool:
    """Whether `obj` is an array, or a nest of sequences with one inside."""
    return _first_array([obj]) is not None


def _first_array(items: list[Any] | tuple[Any, ...]) -> Array | None:
    if set(map(type, items)).isdisjoint((Array, list, tuple)):
        return None
    for item in items:
        found = _first_array(item) if isinstance(item, list | tuple) else item
        if type(found) is Array:
            return found
    return None


def checked_request(
    name: str, shape: ShapeLike, dtype: Any, device: DeviceLike
) -> tuple[Engine, Shape, DType]:
    """The arguments for a new array, which must fit on its device."""
    engine, extents, dtype = arguments.engine_of(device), arguments.as_shape(name, shape), dt.canonical(dtype)
    check_dtype(engine, dtype)
    nbytes, most = math.prod(extents) * dtype.itemsize, engine.limits.allocation_bytes
    if nbytes > most:
        raise OutOfMemoryError(
            f"{name}: shape {extents} of {dtype} takes {nbytes:,} bytes, "
            f"and the largest array that {engine.device} can hold has {most:,}"
        )
    return engine, extents, dtype


def _in_order(name: str, x: Array, order: str | None) -> Array:
    """A new array, which is in C order, in the order that was asked for."""
    return x if order is None or not arguments.is_fortran(name, order) else _laid_out(x, order, None)


def empty(
    shape: ShapeLike, dtype: Any = None, order: str | None = "C", *, device: DeviceLike = None
) -> Array:
    """An array whose elements are yet to be written."""
    engine, extents, dtype = checked_request("empty", shape, dtype, device)
    memory = engine.allocate(math.prod(extents) * dtype.itemsize)
    if order is not None and arguments.is_fortran("empty", order) and len(extents) > 1:
        return own(stored(memory, dtype, extents[::-1])).T
    return own(stored(memory, dtype, extents))


def full(
    shape: ShapeLike,
    fill_value: Any,
    dtype: Any = None,
    order: str | None = "C",
    *,
    device: DeviceLike = None,
) -> Array:
    """An array with every element `fill_value`."""
    if isinstance(fill_value, int | float | complex | np.generic):
        natural = np.asarray(fill_value).dtype if dtype is None else dtype
        return _in_order("full", _filled("full", shape, fill_value, natural, device), order)
    value = asarray(fill_value, dtype, device=device)
    _, extents, dtype = checked_request("full", shape, value.dtype, value.device)
    return _in_order("full", elementwise.converted(views.broadcast_to(value, extents), dtype), order)


def _filled(name: str, shape: ShapeLike, number: Any, dtype: Any, device: DeviceLike) -> Array:
    engine, extents, dtype = checked_request(name, shape, dtype, device)
    return own(pending(engine, cast(dtype), (elementwise.constant(number, dtype),), dtype, extents))


def zeros(
    shape: ShapeLike, dtype: Any = None, order: str | None = "C", *, device: DeviceLike = None
) -> Array:
    """An array of zeros."""
    return _in_order("zeros", _filled("zeros", shape, 0, dtype, device), order)


def ones(shape: ShapeLike, dtype: Any = None, order: str | None = "C", *, device: DeviceLike = None) -> Array:
    """An array of ones."""
    return _in_order("ones", _filled("ones", shape, 1, dtype, device), order)


def _like(x: Any, dtype: Any, shape: ShapeLike | None, device: DeviceLike) -> dict[str, Any]:
    found = x if type(x) is Array else on_a_device(x, None)
    x = np.asarray(x) if found is None else found
    if device is None and found is not None:
        device = found.device
    return {
        "shape": x.shape if shape is None else shape,
        "dtype": x.dtype if dtype is None else dtype,
        "device": device,
    }


def empty_like(
    x: Any, /, dtype: Any = None, *, shape: ShapeLike | None = None, device: DeviceLike = None
) -> Array:
    """`empty` with the shape, dtype and device of `x`."""
    return empty(**_like(x, dtype, shape, device))


def full_like(
    x: Any,
    /,
    fill_value: Any,
    dtype: Any = None,
    *,
    shape: ShapeLike | None = None,
    device: DeviceLike = None,
) -> Array:
    """`full` with the shape, dtype and device of `x`."""
    return full(fill_value=fill_value, **_like(x, dtype, shape, device))


def zeros_like(
    x: Any, /, dtype: Any = None, *, shape: ShapeLike | None = None, device: DeviceLike = None
) -> Array:
    """`zeros` with the shape, dtype and device of `x`."""
    return zeros(**_like(x, dtype, shape, device))


def ones_like(
    x: Any, /, dtype: Any = None, *, shape: ShapeLike | None = None, device: DeviceLike = None
) -> Array:
    """`ones` with the shape, dtype and device of `x`."""
    return ones(**_like(x, dtype, shape, device))


def iota(shape: ShapeLike, dtype: Any, device: DeviceLike) -> Array:
    """An array in which each element is its own position in C order."""
    engine, extents, dtype = checked_request("arange", shape, dtype, device)
    return own(pending(engine, Special.IOTA, (), dtype, extents))


def arange(
    start: Any = None, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    """Values from `start` up to but not including `stop`, `step` apart."""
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
    return elementwise.as_dtype(steps if (first, delta) == (0, 1) else first + steps * delta, dtype)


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
    wide = ops.result_type(*map(elementwise.type_of, ends), float)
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
    values = elementwise.converted(views.moveaxis(values, 0, axis), dtype)
    return (values, step) if retstep else values


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """An `N` by `M` matrix with ones on the `k`-th diagonal and zeros elsewhere."""
    _, (rows, columns), dtype = checked_request("eye", (N, N if M is None else M), dtype, device)
    return elementwise.converted(
        iota(columns, dt.int64, device) - iota((rows, 1), dt.int64, device) == k, dtype
    )
