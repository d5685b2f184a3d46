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
from typing import Any, TypeAlias

from fusile import _dtypes as dt
from fusile._array.array import Array
from fusile._dtypes import DType
from fusile._fusion._warm import detached as detached
from fusile._fusion.layout import Shape

#: Takes the cotangent of the output (a list, with None for zero, if `record` was given a list) and
#: which inputs want theirs. Gives a cotangent or None for each input. A cotangent may have the shape
#: that the input was broadcast to, and any dtype: the backward pass sums and converts.
Pullback: TypeAlias = Callable[[Any, Sequence[bool]], Sequence[Array | None]]


#: A view's shape, strides and offset. Not the view itself, which would keep its memory alive.
Window: TypeAlias = tuple[Shape, Shape, int]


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
        self.dtype: DType = array.dtype
        self.shape: Shape = array.shape
        self.tapes = depends_on


#: An operand: the variable that it reads, and the view through which, if any.
Edge: TypeAlias = tuple[Variable, Window | None]

#: The outputs, the inputs, the pullback, and whether that writes to its cotangent and so must own it.
Record: TypeAlias = tuple[Variable | list[Variable | None], Sequence[Edge | None], Pullback, bool]

DIFFERENTIABLE = frozenset([*dt.FLOATS, *dt.COMPLEX])

#: The open tapes of all threads. Operations look no further while it is empty.
tapes: list[Tape] = []


def is_tracked(*values: Any) -> bool:
    """Whether a gradient that is being taken depends on one of the values."""
    return any(map(edge_to, values)) if tapes else False


def tapes_of(values: Sequence[Any]) -> list[Tape]:
    """The open tapes that track one of the values, outermost first."""
    found = {tape for x in values if (edge := edge_to(x)) for tape in edge[0].tapes}
    return [tape for tape in tapes.copy() if tape in found]


def is_differentiable(dtype: DType) -> bool:
    return dtype in DIFFERENTIABLE


def edge_to(x: Any) -> Edge | None:
    """None unless `x` is a tracked array."""
    if type(x) is Array:
        base = x._base
        variable = x._variable if base is None else base._variable
        for tape in variable.tapes if variable else ():
            if tape.is_open:
                view: Any = x._value
                return variable, None if base is None else (view.shape, view.strides, view.offset)  # type: ignore[return-value]
    return None


def record(
    outputs: Array | Sequence[Array], inputs: Sequence[Any], pullback: Pullback, consumes: bool = False
) -> None:
    """Makes the outputs, which own their nodes, depend on those inputs that are tracked arrays."""
    record_edges(outputs, list(map(edge_to, inputs)), pullback, consumes)


def record_edges(
    outputs: Array | Sequence[Array], edges: Sequence[Edge | None], pullback: Pullback, consumes: bool = False
) -> None:
    depends_on: tuple[Tape, ...] = ()
    for edge in edges:
        for tape in edge[0].tapes if edge else ():
            if tape.is_open and tape not in depends_on:
                depends_on += (tape,)
    variables: Any
    if type(outputs) is Array:
        variables = outputs._variable = (
            Variable(outputs, depends_on) if outputs.dtype in DIFFERENTIABLE else None
        )
    else:
        variables = [Variable(x, depends_on) if x.dtype in DIFFERENTIABLE else None for x in outputs]
        for output, variable in zip(outputs, variables, strict=True):
            output._variable = variable
    if variables is not None:
        for tape in depends_on:
            tape.records.append((variables, edges, pullback, consumes))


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
