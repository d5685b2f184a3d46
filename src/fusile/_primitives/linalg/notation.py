"""What lets formulas on stacks of matrices read as they do in the literature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import filling, views
from fusile._core.array import Array, window
from fusile._core.elementwise import apply, converted
from fusile._core.primitive import Primitive, Saved, with_leading_axis
from fusile._fusion.graph import as_view

where: Callable[..., Array] = partial(apply, ops.where)


def adjoint(x: Array) -> Array:
    return x.conj().mT


def skew(x: Array) -> Array:
    return x - adjoint(x)


def positions(like: Array, count: int) -> Array:
    return filling.iota(like._value.engine, (count,), dt.int64)


def offsets(like: Array, *shape: int) -> Array:
    """How far each element of a matrix is above the diagonal. The shape is by default that of `like`."""
    rows, columns = shape or like.shape[-2:]
    return apply(
        ops.subtract, positions(like, columns), filling.iota(like._value.engine, (rows, 1), dt.int64)
    )


def identity(like: Array, rows: int, columns: int) -> Array:
    """An identity matrix for each matrix of `like`."""
    one = converted(offsets(like, rows, columns) == 0, like.dtype)
    return views.repeated(one, like.shape[:-2] + one.shape)


def diagonal_of(x: Array) -> Array:
    """Of square matrices."""
    view = as_view(x._value)
    *batch, down, across = view.strides
    return window(x, view.shape[:-1], (*batch, down + across), view.offset)


def from_diagonal(values: Array) -> Array:
    return where(offsets(values, *values.shape[-1:] * 2) == 0, values[..., None, :], 0)


def from_lower(x: Array) -> Array:
    """The Hermitian matrices that the lower triangles of `x` stand for."""
    offset = offsets(x)
    return where(offset < 0, x, where(offset == 0, x.real, adjoint(x)))


def primitive(
    name: str, infer: Callable[..., Any], lower: Callable[..., Any], rule: Callable[..., list[Any]]
) -> Primitive:
    """One whose pullback is `rule(*operands, *results, *cotangents)`, in which None stands for zero.

    The rule has the literature's cotangents, which are the conjugates of autodiff's.
    """

    def pullback(g: Any, wanted: Sequence[bool], saved: Saved, **params: Any) -> list[Array | None]:
        cotangents = [None if x is None else x.conj() for x in (g if isinstance(g, list) else [g])]
        return [None if x is None else x.conj() for x in rule(*saved.operands, *saved.results, *cotangents)]

    return Primitive(name, infer, lower, pullback, saves=("operands", "results"), batch=with_leading_axis)


def or_zero(g: Array | None, result: Array) -> Array:
    return filling.full(result._value.engine, result.shape, result.dtype, 0) if g is None else g


def over(g: Array, divisor: Array) -> Array:
    """A quotient in which a zero cotangent stays zero."""
    return apply(ops.chain, g, 1 / divisor)


def over_gaps(g: Array, values: Array) -> Array:
    """g[i, j] / (values[j] - values[i]), and zero on the diagonal."""
    same = offsets(g) == 0
    return where(same, 0, over(g, where(same, 1, values[..., None, :] - values[..., None])))


def not_unique(name: str, a: Array, way_out: str) -> ValueError:
    return ValueError(
        f"{name}: the vectors that complete the basis for shape {a.shape} are arbitrary, "
        f"so they have no derivative. Pass {way_out}."
    )
