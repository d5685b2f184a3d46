"""What an expression can stand for while a function is translated.

Constants stand for themselves: Python's numbers, strings, None, dtypes, and tuples of any values.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.op import Type
from fusile._compiler.typed_function import Cell, Storage, Term
from fusile._dtypes import DType

Value: TypeAlias = Any
Span: TypeAlias = tuple[int, int]

#: Python's number types, each able to hold those before it, and the dtypes that they are computed in.
WEAK: dict[Any, DType] = {bool: dt.bool_, int: dt.int64, float: dt.float64, complex: dt.complex128}


@dataclass(eq=False, slots=True)
class Input:
    """A number that comes from the host at each call."""

    cell: Cell
    value: Any  #: at the call that is being compiled
    pinned: bool = False  #: a constant is needed, so the typed function holds for this value only


#: `(a, offset, b)` says that `a + offset < b`, where None stands for zero. The host checks it at each call.
Assumption: TypeAlias = tuple[Input | None, int, Input | None]


@dataclass(frozen=True, eq=False, slots=True)
class Computed:
    """A number that is known only on the device. Its type is a dtype, or one of Python's, which are weak.

    What is known of an integer decides whether 32 bits hold it, and which checks an index can do without.
    """

    cell: Cell
    type: Type
    span: Span | None = None  #: its least and greatest value
    limits: Mapping[Input, int] = field(default_factory=dict)  #: it is at most each input plus an offset
    origins: frozenset[Input] | None = None  #: the inputs that decide it, if nothing else does


@dataclass(frozen=True, eq=False, slots=True)
class View:
    """An array, or part of one. Its strides and offset count elements."""

    storage: Storage
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    offset: Value
    index: DType = dt.int32  #: holds the position of any element
    valid: Value = True  #: false for a row that was taken with a bad index
    element: Computed | None = None  #: what it stands for as a number, where it can be broadcast
    swept: tuple[int, ...] | None = None  #: of an argument, the axes of the `global_id`s that have indexed it


@dataclass(frozen=True, slots=True)
class Unusable:
    """What a variable holds where paths disagree about it. Only reading it is an error."""

    reason: str


@dataclass(frozen=True, eq=False, slots=True)
class Range:
    start: Value
    stop: Value
    step: Value


class Text(list[Value]):
    """An f-string: strings and numbers."""


class Reference(ABC):
    """An object of the host, reached from an argument or a captured variable.

    The typed function depends on just what is asked of it here, so whatever is never read can be anything.
    """

    path: str
    target: Any

    @abstractmethod
    def read(self) -> Value:
        """A number, an array, a tuple or a constant, if the object is one. Otherwise the reference."""

    @abstractmethod
    def is_data(self) -> bool:
        """Whether it is a number, an array or a dtype, whose attributes the front end knows itself."""

    @abstractmethod
    def attribute(self, name: str) -> Reference: ...

    @abstractmethod
    def item(self, key: Any) -> Reference: ...

    @abstractmethod
    def variable(self, name: str) -> Reference:
        """Of a function: what a name that is not local refers to."""

    @abstractmethod
    def identity(self) -> Any:
        """The object, which the translation then depends on. Of a Python function, only the code counts."""

    @abstractmethod
    def beside(self, target: Any, path: str) -> Reference:
        """A reference to an object that is the same at every call."""

    @abstractmethod
    def refusal(self) -> Exception:
        """The error for using as data an object that cannot travel."""


def read(value: Value) -> Value:
    return value.read() if isinstance(value, Reference) else value


def is_number(value: Value) -> bool:
    return type(value) is Computed or type(value) in WEAK


def type_of(number: Value) -> Type:
    return number.type if type(number) is Computed else type(number)


def is_weak(number: Value) -> bool:
    return isinstance(type_of(number), type)


def dtype_of(of: Type) -> DType:
    return WEAK[of] if isinstance(of, type) else of


def kind_of(number: Value) -> str:
    return dt.kind(dtype_of(type_of(number)))


def term_of(value: Value) -> Term:
    return value.cell if type(value) is Computed else value


def span_of(integer: Value) -> Span:
    if type(integer) is not Computed:
        return int(integer), int(integer)
    return integer.span or full_span(integer.cell.dtype)


def limits_of(integer: Value) -> Mapping[Input, int]:
    return integer.limits if type(integer) is Computed else {}


def input_of(integer: Value) -> Input | None:
    """The input that an integer is, if it is one."""
    return next((source for source in limits_of(integer) if source.cell is integer.cell), None)


def full_span(dtype: DType) -> Span:
    values = range(2) if dtype is dt.bool_ else dt.integer_range(dtype)
    return values[0], values[-1]


def fits(dtype: DType, *spans: Span) -> bool:
    least, greatest = full_span(dtype)
    return all(least <= low and high <= greatest for low, high in spans)


def hull(*spans: Span) -> Span:
    return min(low for low, _ in spans), max(high for _, high in spans)


def describe(value: Value) -> str:
    """A value as an error message names it."""
    if is_number(value):
        of = type_of(value)
        return f"a number ({of.__name__ if isinstance(of, type) else of})"
    if isinstance(value, View):
        return f"a {len(value.shape)}-d array"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if isinstance(value, Reference):
        return value.path
    if isinstance(value, np.dtype):
        return "a dtype"
    if isinstance(value, str):
        return "a string"
    return "None" if value is None else f"a {type(value).__name__.lower()}"
