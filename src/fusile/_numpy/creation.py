"""Making arrays. A filled or counting array is pending, so one that is only read never takes memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import arguments, filling, host_data, transfer
from fusile._core.arguments import DeviceLike, ShapeLike
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype, converted
from fusile._core.recipes import repeatable
from fusile._core.views import as_mutable, in_c_order
from fusile._dtypes import DType
from fusile._errors import OutOfMemoryError
from fusile._exchange import cuda_interface, dlpack
from fusile._fusion import boundary
from fusile._fusion.evaluation import check_dtype
from fusile._fusion.layout import Shape
from fusile._primitives.concat import stack
from fusile._primitives.move import move
from fusile._runtime import Engine, implicit_transfer

__all__ = ["ones_like", "zeros_like"]  # `host_kinds` exports the others


NUMBERS = (int, float, complex, np.generic)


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
    result = found if dtype is None else found.astype(dtype, copy=False)
    result = move(result, engine or found._value.engine)
    if copy is False and result is not found:
        raise ValueError(
            f"asarray: {found.dtype} on {found.device} to {result.dtype} on {result.device} needs a copy"
        )
    copy = copy or (bool(boundary.active) and boundary.is_upload(found._value))  # it stands for host data
    return as_mutable(result.copy() if copy and result is found else result)


def _laid_out(x: Array, order: str, copy: bool | None) -> Array:
    is_fortran = arguments.is_fortran("asarray", order)
    turned = x.T if is_fortran else x
    dense = in_c_order(turned)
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


def operand(name: str, x: Any, engine: Engine | None = None, dtype: DType | None = None) -> Array:
    """An argument of the function `name` as an array, on `engine` if one is given. Host data gets `dtype`."""
    found = x if type(x) is Array else implicit(name, x, engine, dtype)
    if engine is not None and found._value.engine is not engine:
        raise arguments.mixed_devices(name, engine, found._value.engine)
    return found


def operand_or_objects(name: str, x: Any, engine: Engine | None) -> Array | host_data.Host:
    """`operand`, or a NumPy array of items that no device can hold."""
    found = x if type(x) is Array else on_a_device(x, engine)
    if found is None and (host := host_data.as_numpy(name, x)).dtype.kind in "OSUMm":
        return host
    return operand(name, x if found is None else found, engine)


def operands(name: str, *values: Any) -> list[Array]:
    """Several arguments as arrays on one device, which those that are arrays already decide."""
    engine = engine_among(values)
    return [operand(name, x, engine) for x in values]


def engine_among(values: Iterable[Any]) -> Engine | None:
    """That of the first array, if there is one."""
    for x in values:
        if type(x) is Array:
            return x._value.engine
    return None


def mask(name: str, where: Any, beside: Array) -> Array:
    """The argument `where=` as a boolean array."""
    found = operand(name, where, beside._value.engine)
    if found.dtype is not dt.bool_ and hasattr(where, "dtype"):
        raise TypeError(f"{name}: where= must be boolean, not {found.dtype}. Pass a comparison.")
    return as_dtype(found, dt.bool_)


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
        return stack([_item(item, dtype, engine) for item in obj], 0)
    if isinstance(obj, (np.ndarray, *NUMBERS)):
        return None
    found = dlpack.import_from_gpu(obj)
    return cuda_interface.import_array(obj) if found is None else found


def _item(item: Any, dtype: DType | None, engine: Engine) -> Array:
    if dtype is None and type(item) is Array and item._value.engine is engine:
        return item
    return asarray(item, dtype, device=engine.device)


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
    check_fits(name, engine, extents, dtype)
    return engine, extents, dtype


def check_fits(name: str, engine: Engine, extents: Shape, dtype: DType) -> None:
    check_dtype(engine, dtype)
    nbytes, most = math.prod(extents) * dtype.itemsize, engine.limits.allocation_bytes
    if nbytes > most:
        raise OutOfMemoryError(
            f"{name}: shape {extents} of {dtype} takes {nbytes:,} bytes, "
            f"and the largest array that {engine.device} can hold has {most:,}"
        )


def _in_order(name: str, x: Array, order: str | None) -> Array:
    """A new array, which is in C order, in the order that was asked for."""
    return x if order is None or not arguments.is_fortran(name, order) else _laid_out(x, order, None)


def empty(
    shape: ShapeLike, dtype: Any = None, order: str | None = "C", *, device: DeviceLike = None
) -> Array:
    """An array whose elements are yet to be written."""
    engine, extents, dtype = checked_request("empty", shape, dtype, device)
    if order is not None and arguments.is_fortran("empty", order) and len(extents) > 1:
        return filling.empty(engine, extents[::-1], dtype).T
    return filling.empty(engine, extents, dtype)


def full(
    shape: ShapeLike,
    fill_value: Any,
    dtype: Any = None,
    order: str | None = "C",
    *,
    device: DeviceLike = None,
) -> Array:
    """An array with every element `fill_value`."""
    if isinstance(fill_value, NUMBERS):
        natural = np.asarray(fill_value).dtype if dtype is None else dtype
        return _filled("full", shape, fill_value, natural, order, device)
    value = asarray(fill_value, dtype, device=device)
    _, extents, dtype = checked_request("full", shape, value.dtype, value.device)
    if not arguments.broadcasts_to(value.shape, extents):
        raise ValueError(f"full: cannot broadcast shape {value.shape} to {extents}")
    return _in_order("full", converted(value, dtype, extents), order)


def _filled(name: str, shape: ShapeLike, number: Any, dtype: Any, order: Any, device: DeviceLike) -> Array:
    return _in_order(name, filling.full(*checked_request(name, shape, dtype, device), number), order)


def zeros(
    shape: ShapeLike, dtype: Any = None, order: str | None = "C", *, device: DeviceLike = None
) -> Array:
    """An array of zeros."""
    return _filled("zeros", shape, 0, dtype, order, device)


def ones(shape: ShapeLike, dtype: Any = None, order: str | None = "C", *, device: DeviceLike = None) -> Array:
    """An array of ones."""
    return _filled("ones", shape, 1, dtype, order, device)


def _like(
    x: Any, dtype: Any, order: str | None, shape: ShapeLike | None, device: DeviceLike
) -> dict[str, Any]:
    found = x if type(x) is Array else on_a_device(x, None)
    x = np.asarray(x) if found is None else found
    if device is None and found is not None:
        device = found.device
    return {
        "shape": x.shape if shape is None else shape,
        "dtype": x.dtype if dtype is None else dtype,
        "order": "C" if order in ("K", "A") else order,
        "device": device,
    }


def empty_like(
    x: Any,
    /,
    dtype: Any = None,
    order: str | None = "K",
    *,
    shape: ShapeLike | None = None,
    device: DeviceLike = None,
) -> Array:
    """`empty` with the shape, dtype and device of `x`."""
    is_alike = dtype is None and order == "K" and shape is None and device is None
    if is_alike and type(x) is Array and x._base is None:
        return filling.empty(x._value.engine, x.shape, x.dtype)
    return empty(**_like(x, dtype, order, shape, device))


def full_like(
    x: Any,
    /,
    fill_value: Any,
    dtype: Any = None,
    order: str | None = "K",
    *,
    shape: ShapeLike | None = None,
    device: DeviceLike = None,
) -> Array:
    """`full` with the shape, dtype and device of `x`."""
    return full(fill_value=fill_value, **_like(x, dtype, order, shape, device))


@repeatable
def zeros_like(
    x: Any,
    /,
    dtype: Any = None,
    order: str | None = "K",
    *,
    shape: ShapeLike | None = None,
    device: DeviceLike = None,
) -> Array:
    """`zeros` with the shape, dtype and device of `x`."""
    return zeros(**_like(x, dtype, order, shape, device))


@repeatable
def ones_like(
    x: Any,
    /,
    dtype: Any = None,
    order: str | None = "K",
    *,
    shape: ShapeLike | None = None,
    device: DeviceLike = None,
) -> Array:
    """`ones` with the shape, dtype and device of `x`."""
    return ones(**_like(x, dtype, order, shape, device))


def iota(shape: ShapeLike, dtype: Any, device: DeviceLike) -> Array:
    """An array in which each element is its own position in C order."""
    return filling.iota(*checked_request("arange", shape, dtype, device))
