"""An array's memory, for code that launches its own kernels or calls a library."""

from __future__ import annotations

from typing import NamedTuple

from fusile._core import taping
from fusile._core.array import Array, check_writable
from fusile._fusion import writes
from fusile._fusion.evaluation import evaluate, locate
from fusile._fusion.graph import View, as_view, base_of
from fusile._fusion.layout import Shape, is_contiguous
from fusile._runtime import Memory


class Place(NamedTuple):
    """Where an array's elements lie. Strides and offset count elements."""

    memory: Memory
    strides: Shape
    offset: int


def for_reading(*arrays: Array) -> list[Place]:
    """Launches the arrays' pending work. Copies are looked through, so take the places to write first."""
    return [_place(view) for view in locate([x._value for x in arrays])]


def for_writing(x: Array) -> Place:
    """Launches the array's pending work, and whatever still expects its present contents."""
    check_writable(x)
    writes.writable(base_of(x._value))
    return _place(as_view(x._value))


def dense(x: Array) -> Memory:
    """Memory that begins with the elements of `x` in C order, for reading."""
    (view,) = locate([x._value]) if x._base is None else [as_view(x._value)]
    if view.offset or not is_contiguous(view.shape, view.strides):
        view = as_view((x if x._base is None else taping.detached(x))._value)
    evaluate([view.base])
    return _place(view).memory


def _place(view: View) -> Place:
    assert view.base.memory is not None
    return Place(view.base.memory, view.strides, view.offset)
