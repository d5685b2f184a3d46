"""Copying an array to another device."""

from __future__ import annotations

from collections.abc import Sequence

from fusile._core import taping
from fusile._core.array import Array, own
from fusile._core.primitive import Primitive, Result, Saved, bind, with_leading_axis
from fusile._fusion.evaluation import check_dtype, evaluate
from fusile._fusion.graph import base_of, stored
from fusile._runtime import Engine


def move(x: Array, engine: Engine) -> Array:
    source = x._value.engine
    return x if source is engine else bind(_move, x, source=source, target=engine)


def _lower(result: Result, x: Array, source: Engine, target: Engine) -> Array:
    """It runs at its line, since a graph stays on one device."""
    node = base_of((x if x._base is None else taping.detached(x))._value)
    evaluate([node])
    assert node.memory is not None
    return own(stored(target.fetch(node.memory), x.dtype, x.shape))


def _infer(x: Array, source: Engine, target: Engine) -> Result:
    check_dtype(target, x.dtype)
    return Result(x.shape, x.dtype, target)


def _pullback(g: Array, wanted: Sequence[bool], saved: Saved, source: Engine, target: Engine) -> list[Array]:
    return [move(g, source)]


_move = Primitive("move", _infer, _lower, _pullback, batch=with_leading_axis)
