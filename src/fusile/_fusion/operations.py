"""What a pending node can compute."""

from __future__ import annotations

import copy
import enum
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType, Number
from fusile._fusion.layout import Layout
from fusile._runtime import Memory
from fusile._runtime.protocol import NativeCall

#: Reductions of up to this many elements are unrolled into their consumer, like an elementwise op.
FOLD_LIMIT = 16

#: So few rows take no longer than their launch does, so one kernel serves many lengths of them.
FEW_ROWS = 16


class ElementOp(Protocol):
    """Computes one element from one element of each operand. It must be hashable, as part of a key.

    One that compares by identity may have a method `made_of`, which gives all that its code depends on.
    Its kernels are then found on disk without being built: see `recall.py`.
    """

    @property
    def name(self) -> str: ...

    @property
    def cost(self) -> int:
        """Roughly how many instructions it takes."""

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Any:
        """Operands are scalars, or a pointer for a `Table`. Gives a scalar, or None if run for its effect."""


def check_of(op: object) -> Hashable:
    """An op that can fault has a `check`, which is equal for those that fail on the same operands."""
    return getattr(op, "check", None)


@dataclass(frozen=True, eq=False)
class Cast:
    """Converts, broadcasts or plainly copies its operand."""

    dtype: DType
    name = "copy"
    cost = 0

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        return builder.astype(operands[0], self.dtype)

    def made_of(self) -> tuple[object, ...]:
        return (self.dtype,)


cast = cache(Cast)


@dataclass(frozen=True, eq=False)
class Failure:
    """Stands for a value that could not be computed, and never can be. No kernel is built that reads it."""

    error: Exception
    name = "failure"
    cost = 0

    def emit(self, builder: Builder, operands: Sequence[Any]) -> NoReturn:
        raise copy.copy(self.error)


@dataclass(frozen=True, eq=False)
class Join:
    """Its operands, converted, end to end along an axis. They broadcast along the others."""

    axis: int  #: negative, so that it holds for the whole of a batch too
    name = "join"
    cost = 8


join = cache(Join)


class MergedStep(NamedTuple):
    op: ElementOp
    dtype: DType
    args: tuple[int, ...]  #: places among the operands of the merged node, and then among its steps


class Merged(tuple[MergedStep, ...]):
    """Elementwise ops of a recipe as one node, which is the last of them. A plan takes it apart."""

    __hash__ = object.__hash__

    @property
    def cost(self) -> int:
        return sum(step.op.cost or 1 for step in self)


class Procedure(NamedTuple):
    """Work that is no loop nest, and launches what it needs itself: a library's routine, a scan, a sort.

    `launch(engine, *operands, *params)` gets an `OperandWindow` for each operand, and gives the memory of
    each result. Its node is the first result. As part of a plan's key, it must be hashable.

    `natively(engine, *layouts, *params)` may describe the same work as one call on the result's memory and
    the operands', which then needs no Python.

    `absorbs_reader(pair, *params)` may give one `Schedule` for the work and a nest that reads its only
    result, and `absorbs_source` for the work and the nest of its last operand. See `absorption.py`.
    """

    launch: Callable[..., Sequence[Memory]]
    params: tuple[Hashable, ...]
    natively: Callable[..., NativeCall | None] | None = None
    overwrites: bool = False  #: a result takes over the memory of an operand, so it can run only once
    absorbs_reader: Callable[..., Any] | None = None  #: `_native/graph/flat.c` reads these two by position
    absorbs_source: Callable[..., Any] | None = None


class Sibling(NamedTuple):
    """A further result of the procedure that is its operand. They all get their memory in one step."""

    number: int


@dataclass(slots=True)
class OperandWindow:
    """Where a procedure's operand lies."""

    memory: Memory
    layout: Layout


class Special(enum.Enum):
    STORED = enum.auto()  #: its value is in memory
    CONSTANT = enum.auto()
    VIEW = enum.auto()
    TABLE = enum.auto()
    IOTA = enum.auto()  #: each element is its own position in C order
    MEMBER = enum.auto()  #: see `members.py`
    WRITE = enum.auto()  #: puts its second operand into its first, a view

    __hash__ = object.__hash__  # the default is Python code


@dataclass(frozen=True, eq=False)
class Reducer:
    """A commutative way to combine states. A state is a value, with its index where `indexed`."""

    name: str
    op: str
    neutral: int | str
    indexed: bool = False

    def identity(self, dtypes: Sequence[DType]) -> list[Number]:
        value = self.neutral if isinstance(self.neutral, int) else _extreme(dtypes[0], self.neutral)
        return [value, *[_extreme(dtype, "highest") for dtype in dtypes[1:]]]

    def merge(self, b: Builder, state: Sequence[Scalar], other: Sequence[Scalar]) -> list[Scalar]:
        if self in (MIN, MAX) and state[0].dtype in (dt.float32, dt.float64):
            return [b.primitive(self.name, state[0], other[0])]  # unlike the op, it is free to pick a zero
        if not self.indexed:
            return [b.apply(self.op, state[0], other[0])]
        (old, old_index), (new, new_index) = state, other
        better, tied = b.apply(self.op, new, old), new == old
        if dt.kind(old.dtype) in "fc":  # the first NaN wins
            old_nan, new_nan = old != old, new != new
            better, tied = (better | new_nan) & ~old_nan, tied | (new_nan & old_nan)
        wins = better | (tied & (new_index < old_index))
        return [b.select(wins, new, old), b.select(wins, new_index, old_index)]

    def extend(self, b: Builder, state: Sequence[Scalar], later: Sequence[Scalar]) -> list[Scalar]:
        """`merge`, for a state whose index is not the lower one."""
        if not self.indexed or dt.kind(state[0].dtype) in "bc":
            return self.merge(b, state, later)
        old, new = state[0], later[0]
        wins = ~(old <= new if self is ARGMIN else old >= new) & (old == old)
        return [b.select(wins, x, y) for x, y in zip(later, state, strict=True)]


SUM = Reducer("sum", "add", 0)
DOT = Reducer("sum", "add", 0)  #: of a matrix product, whose terms need not be rounded
PROD = Reducer("prod", "multiply", 1)
MIN = Reducer("min", "minimum", "highest")
MAX = Reducer("max", "maximum", "lowest")
ANY = Reducer("any", "logical_or", 0)
ALL = Reducer("all", "logical_and", 1)
ARGMIN = Reducer("argmin", "less", "highest", indexed=True)
ARGMAX = Reducer("argmax", "greater", "lowest", indexed=True)


def in_order_up_to(*reducers: Reducer) -> int:
    """So many elements are unrolled even in few rows, to round and overflow as they do in NumPy's order."""
    return FOLD_LIMIT if PROD in reducers else 7


class Reduction(NamedTuple):
    reducer: Reducer
    axes: tuple[int, ...]
    accumulator: DType


def _extreme(dtype: DType, which: str) -> Number:
    highest = which == "highest"
    kind = dt.kind(dtype)
    if kind == "b":
        return highest
    if kind in "iu":
        return int(np.iinfo(dtype).max if highest else np.iinfo(dtype).min)
    infinity = math.inf if highest else -math.inf
    return complex(infinity, infinity) if kind == "c" else infinity
