"""Running totals along an axis. They are launched at their line, and repeat bit for bit on one device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms import scan as kernels
from fusile._array import (
    access,
    arguments,
    assignment,
    creation,
    elementwise,
    joining,
    recording,
    scattering,
    selection,
    views,
)
from fusile._array.array import Array, own
from fusile._compiler import ops
from fusile._compiler.op import OPS
from fusile._dtypes import DType
from fusile._fusion.evaluation import check_dtype
from fusile._fusion.graph import lock, stored

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum"]


def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    """The running sum along `axis`, or of the flattened array."""
    x = creation.operand("cumsum", a)
    return _cumulative("cumsum", "add", x.reshape(x.size) if axis is None else x, axis, dtype, out)


def cumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    """The running product along `axis`, or of the flattened array."""
    x = creation.operand("cumprod", a)
    return _cumulative("cumprod", "multiply", x.reshape(x.size) if axis is None else x, axis, dtype, out)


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
    x = x if x.shape else x.reshape(1)
    along = arguments.as_axis(name, axis or 0, x.ndim)
    result = scan(op, x, along, dtype)
    return assignment.store_result(name, out, result if initial is None else _after(initial, result, along))


def scan(op_name: str, x: Array, axis: int, dtype: Any = None) -> Array:
    """What `ufunc.accumulate` gives for a binary op of the table. It is parallel if the op is associative."""
    axis = arguments.as_axis(f"{op_name}.accumulate", axis, x.ndim)
    dtype = running_type(f"{op_name}.accumulate", op_name, x, dtype)
    check_dtype(x._value.engine, dtype)
    shape = x.shape
    if not x.size or shape[axis] == 1:
        return elementwise.converted(x, dtype)
    with lock:
        sizes = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        result = own(stored(kernels.scan(op_name, access.dense(x), x.dtype, dtype, *sizes), dtype, shape))
    if recording.is_differentiable(dtype) and recording.is_tracked(x):
        _record(op_name, elementwise.as_dtype(x, dtype), result, axis)
    return result


def natural_type(op_name: str, dtype: DType) -> DType:
    if op_name in ("add", "multiply"):
        return {"b": dt.int64, "i": dt.int64, "u": dt.uint64}.get(dt.kind(dtype), dtype)
    typed = OPS[op_name].resolve((dtype, dtype))
    return typed.output if typed.inputs[0] is typed.output else dtype


def running_type(name: str, op_name: str, x: Array, asked: Any) -> DType:
    """The dtype in which an op is applied to its own results, and by default the natural one."""
    dtype = natural_type(op_name, x.dtype) if asked is None else dt.canonical(asked)
    if (output := OPS[op_name].resolve((dtype, dtype)).output) is not dtype:
        raise TypeError(f"{name}: on {dtype} the op gives {output}, so it cannot be repeated")
    return dtype


def _after(initial: int, x: Array, axis: int) -> Array:
    first = creation.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), initial, x.dtype, device=x.device)
    return joining.concat([first, x], axis)


# Derivatives. Each takes the cotangent, the operand and the result, with the scanned axis first.


def _record(op_name: str, x: Array, result: Array, axis: int) -> None:
    if op_name == "add":
        recording.record(result, [x], lambda g, wanted: [_sum_to_the_end(g, axis)])
        return
    if op_name not in _PULLBACKS:
        raise TypeError(f"{op_name}.accumulate has no derivative. add, {', '.join(_PULLBACKS)} have one.")

    def pullback(g: Array, wanted: Any) -> list[Array]:
        wide = [elementwise.as_dtype(each, dt.widened(each.dtype)) for each in (g, *saved)]
        pulled = _PULLBACKS[op_name](*[views.moveaxis(each, axis, 0) for each in wide])
        return [views.moveaxis(pulled, 0, axis)]

    recording.record(result, [x], pullback)
    saved = recording.save(x), recording.save(result)


def _sum_to_the_end(g: Array, axis: int) -> Array:
    return views.flip(scan("add", views.flip(g, axis), axis), axis)


def _pull_through_links(g: Array, links: Array) -> Array:
    """Solves `h[i] = g[i] + links[i] * h[i + 1]` by doubling. Nothing divides, so zeros are fine."""
    total, distance = g.copy(), 1
    while distance < len(total):
        total[:-distance] += _times(total[distance:], links)
        links, distance = _times(links[:-distance], links[distance:]), 2 * distance
    return total


def _times(a: Array, b: Array) -> Array:
    """A zero wins over a part of the product that has overflowed."""
    return elementwise.apply(ops.chain_both, a, b)


def _product(g: Array, x: Array, y: Array) -> Array:
    return _times(_pull_through_links(g, x[1:]), _after(1, y[:-1], 0))


def _log_sum(base: float) -> Callable[[Array, Array, Array], Array]:
    def share(part: Array, whole: Array) -> Array:
        return elementwise.apply(ops.exp, elementwise.apply(ops.lead, part, whole) * base)

    return lambda g, x, y: _pull_through_links(g, share(y[:-1], y[1:])) * share(x, y)


def _extreme(g: Array, x: Array, y: Array) -> Array:
    """Each result's gradient goes to the latest element that equals it."""
    number = creation.iota((len(x),) + (1,) * (x.ndim - 1), dt.int64, x.device)
    sources = scan("maximum", elementwise.apply(ops.where, x == y, number, 0), 0)
    return scattering.summed(x.shape, selection.along(x.shape, selection.Index(0, sources)), g)


_PULLBACKS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "multiply": _product,
    "logaddexp": _log_sum(1.0),
    "logaddexp2": _log_sum(math.log(2)),
    **dict.fromkeys(("minimum", "maximum", "fmin", "fmax"), _extreme),
}
