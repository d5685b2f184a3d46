"""What all the functions inlined into one typed function share."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder
from fusile._compiler.frontend import prelude
from fusile._compiler.frontend.arithmetic import Arithmetic
from fusile._compiler.frontend.source import Location
from fusile._compiler.frontend.values import (
    Computed,
    Reference,
    Value,
    View,
    describe,
    is_number,
    is_weak,
    kind_of,
    read,
    span_of,
    term_of,
    type_of,
)
from fusile._compiler.op import OPS
from fusile._compiler.scalar import Scalar
from fusile._compiler.typed_function import Branch, Cell, Effect
from fusile._dtypes import DType
from fusile._errors import CompileError, KernelError, KernelValueError

_FAULT_DETAILS = 15


@dataclass(frozen=True)
class WorkItemAxes:
    """What `fs.simt` tells a work-item: a value for each of the three axes."""

    rank: int
    grouped: bool  #: the caller chose the group
    global_id: tuple[Value, ...]
    local_id: tuple[Value, ...]
    group_id: tuple[Value, ...]
    group_size: tuple[Value, ...]


class Restart(Exception):
    """Inputs have been pinned, or more may be assumed of them, so the translation must begin again."""


class Translator(Arithmetic):
    def __init__(self, grid: WorkItemAxes | None, bounds_check: bool, location: Location) -> None:
        super().__init__()
        self.grid = grid  #: None in an elementwise function
        self.bounds_check = bounds_check
        self.location = location
        self.active: list[object] = []  #: the functions that are being inlined
        self.cooperative = False
        #: Whether the host is to check that a loop runs at all. It is asked only if a variable needs that.
        self.counts_on_loops = False

    def apply(self, name: str, *operands: Value) -> Value:
        return self.power(*operands) if name == "pow" else super().apply(name, *operands)

    def power(self, base: Value, exponent: Value, written_with_minus: bool = False) -> Value:
        """Among Python's ints the exponent's sign decides between an int and a float. Here a value has one
        type: a float where the exponent looks negative, and else an int, for which a negative one is a fault.
        """
        if is_weak(base) and kind_of(base) in "bi" and type_of(exponent) is int:
            low, high = span_of(exponent)
            if (low < 0 and high <= 0) or (written_with_minus and type(exponent) is Computed):
                base = self.cast(base, float)
        if type(exponent) is Computed and kind_of(exponent) == "i" and _stays_whole(base, exponent):
            self._refuse_negative(exponent)
        return super().apply("pow", base, exponent)

    def _refuse_negative(self, exponent: Computed) -> None:
        """The op would fault too, but it does not know the line."""
        if not is_weak(exponent) or span_of(exponent)[0] < 0:
            with self.into(self.branch(self.apply("less", exponent, 0)).body):
                message = ["an int to the power ", exponent, " is no int. Make the base a float"]
                self.fault("fault", message, KernelValueError)

    def number(self, value: Value) -> Value:
        given, value = value, read(value)
        if is_number(value):
            return value
        if isinstance(value, View):
            if value.element:
                return value.element
            if not value.shape:
                return self.effect(
                    "load", lambda b, p, i: p[i], value.storage, value.offset, to=value.storage.dtype
                )
            raise CompileError(f"expected a number, not {describe(value)}. Take one element, as in a[i].")
        raise self.unexpected(given if value is None else value, "a number")

    def integer(self, value: Value, role: str) -> Value:
        """As a Python int."""
        value = self.number(value)
        if kind_of(value) not in "iu":
            raise CompileError(f"{role} must be an integer, not {describe(value)}. Use int(), or // for /.")
        return self.cast(value, int)

    def constant(self, value: Value, role: str) -> int:
        """An integer that must be known now. Inputs that decide it become part of the signature."""
        value = self.integer(value, role)
        if type(value) is not Computed:
            return value
        if not value.origins:
            raise CompileError(f"{role} must be known at the call. Use a literal, an argument or a shape.")
        for source in value.origins:
            source.pinned = True
        raise Restart

    def dtype(self, value: Value) -> DType:
        value = read(value)
        if not (isinstance(value, str) or is_dtype(value)):
            raise self.unexpected(value, "a dtype")
        try:
            return dt.canonical(value.identity() if isinstance(value, Reference) else value)
        except TypeError as error:
            raise CompileError(str(error)) from None

    def truth(self, value: Value) -> Value:
        value = read(value)
        if value is None or isinstance(value, tuple | str):
            return bool(value)
        if isinstance(value, Reference) and callable(value.target):
            return True
        return self.cast(self.number(value), bool)

    def unexpected(self, value: Value, wanted: str) -> Exception:
        if isinstance(value, Reference):
            return value.refusal()
        return CompileError(f"expected {wanted}, not {describe(value)}.")

    def effect(self, kind: str, code: Callable[..., Any], *operands: Value, to: DType | None = None) -> Value:
        target = None if to is None else Cell(to)
        self.steps.append(Effect(target, kind, code, tuple(map(term_of, operands)), self.location))
        return target and Computed(target, target.dtype)

    def branch(self, condition: Computed) -> Branch:
        self.steps.append(branch := Branch((condition.cell,), origin=self.location))
        return branch

    def fault(self, kind: str, pieces: Sequence[Value], error: type[KernelError] = KernelError) -> None:
        """Records an error whose message is these strings and numbers."""
        if self.grid:
            item = self.grid.global_id[: self.grid.rank]
            pieces = [*pieces, ", in work-item ", *(item if len(item) == 1 else spelled(item))]
        unknown = [piece for piece in pieces if type(piece) is Computed][:_FAULT_DETAILS]
        location = self.location
        while location.caller and location.filename == prelude.__file__:
            location = location.caller

        def site(details: Sequence[int]) -> Exception:
            known = {
                id(value): _decoded(value.cell.dtype, bits)
                for value, bits in zip(unknown, details, strict=False)
            }
            message = "".join(known.get(id(p), "?") if type(p) is Computed else str(p) for p in pieces)
            return error(f"{message}\n{location}", location.filename, location.lineno)

        self.effect(kind, lambda b, *values: b.fault(site, *[_encoded(b, x) for x in values]), *unknown)


def _stays_whole(base: Value, exponent: Value) -> bool:
    return OPS["pow"].resolve((type_of(base), type_of(exponent))).output.kind in "iu"


def is_dtype(value: Value) -> bool:
    return isinstance(value, np.dtype) or (isinstance(value, Reference) and isinstance(value.target, type))


def spelled(values: Sequence[Sequence[Value] | Value]) -> list[Value]:
    """The pieces of a message that shows a tuple. Each of its values is one piece, or a list of them."""
    pieces: list[Value] = ["("]
    for i, value in enumerate(values):
        pieces += [", " if i else "", *(value if isinstance(value, list) else [value])]
    return [*pieces, ",)" if len(values) == 1 else ")"]


def _encoded(b: Builder, value: Scalar) -> Scalar:
    if dt.kind(value.dtype) != "f":
        return value
    word = dt.int64 if value.dtype is dt.float64 else dt.int32
    return b.primitive("bitcast", value.astype(dt.widened(value.dtype)), dtype=word)


def _decoded(dtype: DType, bits: int) -> str:
    if dt.kind(dtype) == "f":
        return str(np.frombuffer(struct.pack("<q", bits), dt.widened(dtype))[0])
    return str(np.int64(bits).astype(dtype))
