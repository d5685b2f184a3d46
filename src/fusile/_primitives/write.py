"""Writing to a window of an array. It is launched at its line, after whatever expects the old contents."""

from __future__ import annotations

from collections.abc import Sequence

from fusile._core import mirrors
from fusile._core.array import Array, window
from fusile._core.primitive import Primitive, Result, Saved, bind, like_operand
from fusile._fusion import writes
from fusile._fusion.graph import Constant, Node, Value, as_view, base_of
from fusile._runtime.interrupts import uninterrupted


@uninterrupted
def write(target: Array, value: Array | Constant) -> None:
    """`target[...] = value`, which broadcasts and converts."""
    if type(value) is not Array:
        bind(_write, target, number=value)
    elif not _same_window(value._value, target._value):  # as after `a[i] += b`
        bind(_write, target, value)
    if mirrors.live:
        refresh_mirrors(base_of(target._value))


def refresh_mirrors(written: Node) -> None:
    """Every write ends with this."""
    written.engine.perform(_refresh_mirrors, (), written)


def _refresh_mirrors(written: Node) -> None:
    for copy, value in mirrors.outdated_by(written) if mirrors.live else ():
        write(copy, value)


def finished(result: Array) -> Array:
    """A function's result that was made by writing to it. A fault in it lasts, as in any other result."""
    result._value.engine.perform(Node.forget_writes, (), base_of(result._value))
    return result


def _same_window(a: Value, b: Value) -> bool:
    if base_of(a) is not base_of(b):
        return False
    a, b = as_view(a), as_view(b)
    return (a.offset, a.shape, a.strides) == (b.offset, b.shape, b.strides)


def _lower(result: Result, target: Array, *value: Array, number: Constant | None = None) -> None:
    writes.write(as_view(target._value), number or value[0]._value)


def _pullback(g: Array, wanted: Sequence[bool], saved: Saved, **params: object) -> list[Array | None]:
    written = window(g, *saved.place)
    overwritten = written.copy()
    if wanted[0] and written.size < g.size:
        written[...] = 0
        return [g, overwritten]
    return [None, overwritten]


_write = Primitive("write", like_operand, _lower, _pullback, writes=True)
