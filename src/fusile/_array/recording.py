"""The hook through which operations tell autodiff what they did.

While a gradient is being taken its tape is in `tapes`. An operation on a tracked array then calls
`record` with a pullback, which is written in ordinary array operations, so that it fuses and can be
differentiated in its turn.

What is tracked is the contents of a whole node: a write gives its owner a new `Variable`. Views are
not operations. An operand that is a view is recorded as a window on its owner's variable, which is
what makes writes through views differentiate.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusile import _dtypes as dt
from fusile._array.array import Array, own, owner_of
from fusile._dtypes import DType
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import View
from fusile._fusion.layout import Shape
from fusile._fusion.operations import cast

#: Takes the cotangent of the output (a list, with None for zero, if `record` was given a list) and
#: which inputs want theirs. Gives a cotangent or None for each input. A cotangent may have the shape
#: that the input was broadcast to, and any dtype: the backward pass sums and converts.
Pullback: TypeAlias = Callable[[Any, Sequence[bool]], Sequence[Array | None]]


class Tape:
    __slots__ = ("is_open", "records", "thread")

    def __init__(self) -> None:
        self.is_open = True
        self.thread = threading.get_ident()
        self.records: list[Record] = []


class Variable:
    """One version of an array's contents, and the tapes whose arguments it depends on."""

    __slots__ = ("dtype", "shape", "tapes")

    def __init__(self, array: Array, depends_on: tuple[Tape, ...]) -> None:
        self.dtype: DType = array._value.dtype
        self.shape: Shape = array._value.shape
        self.tapes = depends_on


class Window(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int


class Edge(NamedTuple):
    variable: Variable
    window: Window | None


class Record(NamedTuple):
    outputs: Variable | list[Variable | None]
    inputs: list[Edge | None]
    pullback: Pullback
    consumes: bool  #: the pullback writes to its cotangent, so it must own it


#: The open tapes of all threads. Operations look no further while it is empty.
tapes: list[Tape] = []


def is_tracked(*values: Any) -> bool:
    """Whether a gradient that is being taken depends on one of the values."""
    for value in values if tapes else ():
        if type(value) is Array and (variable := owner_of(value)._variable) is not None:
            for tape in variable.tapes:
                if tape.is_open:
                    return True
    return False


def tapes_of(values: Sequence[Any]) -> list[Tape]:
    """The open tapes that track one of the values, outermost first."""
    found = {tape for x in values if (edge := edge_to(x)) for tape in edge.variable.tapes}
    return [tape for tape in tapes.copy() if tape in found]


def is_differentiable(dtype: DType) -> bool:
    return dt.kind(dtype) in "fc"


def edge_to(x: Any) -> Edge | None:
    variable = owner_of(x)._variable if type(x) is Array else None
    if variable is None:
        return None
    value = x._value
    return Edge(variable, Window(value.shape, value.strides, value.offset) if type(value) is View else None)


def record(
    outputs: Array | Sequence[Array], inputs: Sequence[Any], pullback: Pullback, consumes: bool = False
) -> None:
    """Makes the outputs, which own their nodes, depend on those inputs that are tracked arrays."""
    edges = [edge_to(x) for x in inputs]
    depends_on = tuple({tape: None for edge in edges if edge for tape in edge.variable.tapes if tape.is_open})

    def track(output: Array) -> Variable | None:
        assert output._base is None
        output._variable = Variable(output, depends_on) if is_differentiable(output.dtype) else None
        return output._variable

    variables = track(outputs) if isinstance(outputs, Array) else [track(output) for output in outputs]
    if variables is not None:
        entry = Record(variables, edges, pullback, consumes)
        for tape in depends_on:
            tape.records.append(entry)


def detached(x: Array) -> Array:
    """The present value of `x`, untracked. It is a pending copy, which is free unless `x` is written."""
    value = x._value
    return own(pending(value.engine, cast(value.dtype), (value,), value.dtype, value.shape))


def save(x: Any) -> Any:
    """The present value of an operand or a result, for a pullback. Save a result after `record`."""
    if type(x) is not Array:
        return x
    saved = detached(x)
    if len(tapes) > 1 and is_tracked(x):  # an outer gradient will be taken of the pullback
        record(saved, [x], pass_through)
    return saved


def pass_through(g: Array, wanted: Sequence[bool]) -> list[Array]:
    """The pullback of a copy, a conversion or a broadcast."""
    return [g]


def refuse_tracked(x: Array, what: str) -> None:
    if is_tracked(x):
        raise TypeError(
            f"{what} got an array that a gradient depends on, and would lose that gradient. "
            "Wrap it in fs.stop_gradient, return it through has_aux=True, or use fs.custom_vjp."
        )
