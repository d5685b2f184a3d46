"""Cutting or padding one axis. Slices and `concat` would write, which no recipe can hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusile._algorithms.groups import position_type
from fusile._compiler import ops
from fusile._core import filling, taping
from fusile._core.array import Array, window
from fusile._core.elementwise import apply
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._fusion.graph import as_view
from fusile._primitives.gather_scatter import take


def resized(x: Array, axis: int, length: int, fill: float = 0) -> Array:
    """The axis, which is not empty, is cut or padded at its end."""
    return x if x.shape[axis] == length else bind(_resize, x, axis=axis, length=length, fill=fill)


def _infer(x: Array, axis: int, length: int, fill: float) -> Result:
    return Result((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)


def _lower(result: Result, x: Array, axis: int, length: int, fill: float) -> Array:
    x, given = taping.untracked(x), x.shape[axis]
    if length < given:
        return window(x, result.shape, as_view(x._value).strides, as_view(x._value).offset).copy()
    places = filling.iota(x._value.engine, (length,), position_type(length))
    is_given = (places < given).reshape(length, *[1] * (x.ndim - axis - 1))
    return apply(ops.where, is_given, take(x, apply(ops.minimum, places, given - 1), axis), fill)


def _pullback(g: Array, wanted: Sequence[bool], saved: Saved, axis: int, **params: Any) -> list[Array]:
    return [resized(g, axis, saved.shapes[0][axis])]


_resize = Primitive("resize", _infer, _lower, _pullback, depends_on="shapes")
