"""The hook through which operations tell autodiff what they did.

While a gradient is being taken its tape is in `tapes`. An operation on a tracked array then calls
`record` with a pullback, which is written in ordinary array operations, so that it fuses and can be
differentiated in its turn.

What is tracked is the contents of a whole node: a write gives its owner a new `Variable`. Views are
not operations. An operand that is a view is recorded as a window on its owner's variable, which is
what makes writes through views differentiate.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusile import _dtypes as dt
from fusile._core.array import Array
from fusile._fusion import members
from fusile._fusion.layout import Layout
from fusile._native import Variable as Variable
from fusile._native import detached as detached
from fusile._native import edge_to as edge_to
from fusile._native import record as record
from fusile._native import save as save


class Sparse(NamedTuple):
    """A cotangent that may be zero nearly everywhere, in two forms."""

    dense: Callable[[], Array]  #: makes it a new array
    add_to: Callable[[Array], None]  #: adds it in place


#: Takes the cotangent of the output (a list, with None for zero, if `record` was given a list) and
#: which inputs want theirs. Gives a cotangent or None for each input. A cotangent may have the shape
#: that the input was broadcast to, and any dtype: the backward pass sums and converts.
Pullback: TypeAlias = Callable[[Any, Sequence[bool]], Sequence[Array | Sparse | None]]


class Need(enum.Enum):
    """What a pullback may need of its cotangent, besides its value."""

    OWNERSHIP = enum.auto()  #: it writes to it
    MEMORY = enum.auto()  #: it reads it from memory, and so launches its kernel
    MEMBERS = enum.auto()  #: it takes each member's apart, so that none are to be summed
    TURN = enum.auto()  #: it runs even if all of a list is zero, since other ranks wait for it


class Pulled(NamedTuple):
    """A part of the cotangent of a recipe's operand."""

    variable: Variable
    place: Layout | None
    g: Array
    is_waiting: bool = False  #: it is a pending reduction, which should go along with the next launch
    is_costly: bool = False  #: it keeps much memory alive meanwhile


class Tape:
    """One that is walked just once, and not under another, can take a whole recipe as one record.

    It then has `derive(tape, records, result, g, operands)`, which rehearses the pass through the recipe.
    """

    __slots__ = ("batches", "derive", "records", "thread")

    def __init__(self, derive: Callable[..., list[Pulled]] | None = None) -> None:
        self.derive = derive
        self.batches = members.around()  #: each of their members has a gradient of its own
        self.thread = threading.get_ident()
        self.records: list[Record] = []


#: An operand: the variable that it reads, and the layout of its view, if any. A view would keep memory alive.
Edge: TypeAlias = tuple[Variable, Layout | None]

#: The outputs, the inputs, the pullback, and what that needs.
Record: TypeAlias = tuple[Variable | list[Variable | None], Sequence[Edge | None], Pullback, Need | None]

DIFFERENTIABLE = frozenset([*dt.FLOATS, *dt.COMPLEX])

#: The open tapes of all threads. Operations look no further while it is empty.
tapes: list[Tape] = []


def own_tapes() -> list[Tape]:
    """Those that this thread has open."""
    return [tape for tape in tapes.copy() if tape.thread == threading.get_ident()]


def is_under_grad() -> bool:
    return bool(tapes and own_tapes())


def is_tracked(*values: Any) -> bool:
    """Whether a gradient that is being taken depends on one of the values."""
    return any(map(edge_to, values)) if tapes else False


def untracked(x: Array) -> Array:
    """`x`, or a copy if a gradient depends on it. A lowering computes with this, so as to leave no record."""
    return detached(x) if is_tracked(x) else x


def tapes_of(values: Sequence[Any]) -> list[Tape]:
    """The open tapes that track one of the values, outermost first."""
    found = {tape for x in values if (edge := edge_to(x)) for tape in edge[0].tapes}
    return [tape for tape in tapes.copy() if tape in found]


def pass_through(g: Array, wanted: Sequence[bool]) -> list[Array]:
    """The pullback of a copy, a conversion or a broadcast."""
    return [g]


def refuse_tracked(x: Array, what: str) -> None:
    if is_tracked(x):
        raise TypeError(
            f"{what} got an array that a gradient depends on, and would lose that gradient. "
            "Wrap it in fs.stop_gradient, return it through has_aux=True, or use fs.custom_vjp."
        )
