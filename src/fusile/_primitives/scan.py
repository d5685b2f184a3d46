"""Running totals along an axis. They repeat bit for bit on one device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms import scan as kernels
from fusile._compiler import ops
from fusile._core import filling, taping, views
from fusile._core.array import Array, own
from fusile._core.elementwise import apply, as_dtype, converted
from fusile._core.primitive import Primitive, Result, Saved, bind, with_leading_axis
from fusile._dtypes import DType
from fusile._fusion.procedures import launch_algorithm, procedure
from fusile._primitives import gather_scatter, selection
from fusile._primitives.concat import concat


def scan(op: str, x: Array, axis: int, dtype: DType) -> Array:
    """For a binary op of the table, in `dtype`. It is parallel if the op is associative."""
    if 0 in x.shape or x.shape[axis] == 1:
        return converted(x, dtype)
    if taping.is_tracked(x) and dtype in taping.DIFFERENTIABLE:
        if op != "add" and op not in _PULLBACKS:
            raise TypeError(f"{op}.accumulate has no derivative. add, {', '.join(_PULLBACKS)} have one.")
        x = as_dtype(x, dtype)
    return bind(_running_sum if op == "add" else _scan, x, op=op, axis=axis, dtype=dtype)


def after(initial: int, x: Array, axis: int) -> Array:
    first = filling.full(x._value.engine, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype, initial)
    return concat([first, x], axis)


def _infer(x: Array, op: str, axis: int, dtype: DType) -> Result:
    return Result(x.shape, dtype)


def _lower(result: Result, x: Array, op: str, axis: int, dtype: DType) -> Array:
    sizes = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    (node,) = procedure(launch_algorithm, [x._value], [result], kernels.scan, op, x.dtype, dtype, *sizes)
    return own(node)


def _sum_to_the_end(g: Array, wanted: Sequence[bool], saved: Saved, axis: int, **params: Any) -> list[Array]:
    return [views.flipped(scan("add", views.flipped(g, [axis]), axis, g.dtype), [axis])]


def _pullback(
    g: Array, wanted: Sequence[bool], saved: Saved, op: str, axis: int, **params: Any
) -> list[Array]:
    """A rule of `_PULLBACKS` takes the cotangent, the operand and the result, with the scanned axis first."""
    wide = [as_dtype(each, dt.widened(each.dtype)) for each in (g, *saved.operands, *saved.results)]
    return [views.moved(_PULLBACKS[op](*[views.moved(each, [axis], [0]) for each in wide]), [0], [axis])]


def _pull_through_links(g: Array, links: Array) -> Array:
    """Solves `h[i] = g[i] + links[i] * h[i + 1]` by doubling. Nothing divides, so zeros are fine."""
    total, distance = g.copy(), 1
    while distance < len(total):
        total[:-distance] += _times(total[distance:], links)
        links, distance = _times(links[:-distance], links[distance:]), 2 * distance
    return total


def _times(a: Array, b: Array) -> Array:
    """A zero wins over a part of the product that has overflowed."""
    return apply(ops.chain_both, a, b)


def _product(g: Array, x: Array, y: Array) -> Array:
    return _times(_pull_through_links(g, x[1:]), after(1, y[:-1], 0))


def _log_sum(base: float) -> Callable[[Array, Array, Array], Array]:
    def share(part: Array, whole: Array) -> Array:
        return apply(ops.exp, apply(ops.lead, part, whole) * base)

    return lambda g, x, y: _pull_through_links(g, share(y[:-1], y[1:])) * share(x, y)


def _extreme(g: Array, x: Array, y: Array) -> Array:
    """Each result's gradient goes to the latest element that equals it."""
    number = filling.iota(x._value.engine, (len(x),) + (1,) * (x.ndim - 1), dt.int64)
    sources = scan("maximum", apply(ops.where, x == y, number, 0), 0, dt.int64)
    return gather_scatter.summed(x.shape, selection.along(x.shape, selection.Index(0, sources)), g)


_PULLBACKS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "multiply": _product,
    "logaddexp": _log_sum(1.0),
    "logaddexp2": _log_sum(math.log(2)),
    **dict.fromkeys(("minimum", "maximum", "fmin", "fmax"), _extreme),
}


_running_sum = Primitive("cumsum", _infer, _lower, _sum_to_the_end, batch=with_leading_axis)
_scan = Primitive(
    "accumulate", _infer, _lower, _pullback, saves=("operands", "results"), batch=with_leading_axis
)
