"""Ops on the front end's values: NumPy's rules where a dtype takes part, Python's among Python's numbers.

A Python int behaves as an int64, and is computed in 32 bits wherever its span shows that they are enough.
One that may reach 2**63 is held as a uint64, so that a hash which masks its overflow gets Python's values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.frontend import spans
from fusile._compiler.frontend.values import (
    WEAK,
    Assumption,
    Computed,
    Input,
    Span,
    Value,
    dtype_of,
    fits,
    full_span,
    input_of,
    is_weak,
    kind_of,
    span_of,
    term_of,
    type_of,
)
from fusile._compiler.op import OPS, Op, Type, Typed
from fusile._compiler.typed_function import Apply, Assign, Cell, Instruction
from fusile._dtypes import DType
from fusile._errors import CompileError

_PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
_KEEP_BOOLS = {"bitwise_and", "bitwise_or", "bitwise_xor", "where", "minimum", "maximum"}
_SUMS_AND_PRODUCTS = {"add", "subtract", "multiply", "negative", "bitwise_invert"}
#: Ops for which the low 64 bits of the operands decide those of the result, whatever their signs.
_MODULAR = {*_SUMS_AND_PRODUCTS, "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift"}
_LARGEST_FOLDED_EXPONENT = 4096


class Arithmetic:
    """Appends steps to `steps`. Operands are numbers: constants or `Computed`."""

    def __init__(self) -> None:
        self.steps: list[Instruction] = []
        self.assumptions: dict[Assumption, None] = {}

    @contextmanager
    def into(self, steps: list[Instruction]) -> Iterator[None]:
        outer, self.steps = self.steps, steps
        try:
            yield
        finally:
            self.steps = outer

    def apply(self, name: str, *operands: Value) -> Value:
        try:
            if name == "where":
                operands = (self.cast(operands[0], bool), *operands[1:])
            if all(map(is_weak, operands)):
                return self._among_python_numbers(OPS[name], operands)
            return self._with_dtypes(OPS[name], operands)
        except (TypeError, ValueError, OverflowError) as error:
            raise CompileError(str(error)) from None

    def _with_dtypes(self, op: Op, operands: Sequence[Value]) -> Value:
        types = [type_of(x) for x in operands]
        if op.simplifies:
            if op is not ops.pow and all(kind_of(x) in "biu" for x in operands):
                # A Python int is compared exactly, even where the other side's dtype cannot hold it.
                types = [x.cell.dtype if type(x) is Computed else type(x) for x in operands]
            op, operands, types = _simplified(op, operands, types)
        typed = op.resolve(tuple(types))
        return self._step(typed, operands, typed.output)

    def _among_python_numbers(self, op: Op, operands: Sequence[Value]) -> Value:
        if op.name not in _KEEP_BOOLS:
            operands = [self.cast(x, int) if type_of(x) is bool else x for x in operands]
        types = [type_of(x) for x in operands]
        if not any(type(x) is Computed for x in operands):
            folded = _fold(op, operands, types)
            if folded is not None:
                return folded
        if all(kind_of(x) in "bi" for x in operands) and int in types:
            return self._among_python_ints(op, operands)
        return self._weak_step(op, operands, [dtype_of(of) for of in types])

    def _among_python_ints(self, op: Op, operands: Sequence[Value]) -> Value:
        if not fits(dt.int64, *map(span_of, operands)):
            if op is ops.divide:
                return self.apply(op.name, *[self.cast(x, float) for x in operands])
            if op is ops.remainder and operands[1] in (2**63, 2**64):
                return self.apply("bitwise_and", operands[0], operands[1] - 1)
            if op.simplifies and op is not ops.pow:  # a comparison, which is exact between any dtypes
                return self.cast(self._with_dtypes(op, operands), bool)
            if op in (ops.minimum, ops.maximum) and not fits(dt.uint64, *map(span_of, operands)):
                first_wins = self.apply("less" if op is ops.minimum else "greater", *operands)
                holder = dt.int64 if op is ops.minimum else dt.uint64
                choices = [self._wrapped(x, holder) for x in operands]
                return self._weak_step(ops.where, [first_wins, *choices], [dt.bool_, holder, holder])
        dtype = _integer_dtype(op, operands)
        types = [dtype if type_of(x) is int else type_of(x) for x in operands]
        if op.name in _MODULAR:
            operands = [self._wrapped(x, dtype) for x in operands]
        return self._weak_step(op, operands, types)

    def _wrapped(self, integer: Value, dtype: DType) -> Value:
        if fits(dtype, span_of(integer)):
            return integer
        if type(integer) is Computed:
            return self.cast(integer, dtype)
        low, high = full_span(dtype)
        return (integer - low) % (high - low + 1) + low

    def _weak_step(self, op: Op, operands: Sequence[Value], types: list[Type]) -> Computed:
        op, operands, types = _simplified(op, operands, types)
        typed = op.resolve(tuple(types))
        return self._step(typed, operands, _PYTHON_TYPES[dt.kind(typed.output)])

    def _step(self, typed: Typed, operands: Sequence[Value], result: Type) -> Computed:
        for operand, dtype in zip(operands, typed.inputs, strict=True):
            self._require_fit(operand, dtype)
        self.steps.append(Apply(cell := Cell(typed.output), typed, tuple(map(term_of, operands))))
        origins = _origins(operands)
        if typed.output.kind in "iu" and all(kind_of(x) in "biu" for x in operands):
            known = [span_of(x) for x in operands]
            span = spans.result_span(typed.name, known)
            if span and fits(typed.output, span, *known):
                return Computed(cell, result, span, spans.result_limits(typed.name, operands), origins)
        return Computed(cell, result, origins=origins)

    def cast(self, value: Value, to: Type) -> Value:
        """To a dtype as NumPy does it, or to one of Python's types."""
        if type_of(value) is to:
            return value
        dtype = dtype_of(to)
        if kind_of(value) == "c" and dtype.kind not in "bc":
            raise CompileError("a complex number cannot become a real one. Take its .real, or its abs().")
        if type(value) is not Computed:
            constant = _checked(to if isinstance(to, type) else lambda x: dt.convert(x, dtype), value)
            if isinstance(to, type):
                return constant
            self.steps.append(Assign(cell := Cell(dtype), (constant,)))
            return Computed(cell, to, span_of(constant) if dtype.kind in "iu" else None)
        if to is int and kind_of(value) in "iu":
            return replace(value, type=int)
        if value.cell.dtype is dtype:
            return replace(value, type=to)
        self.steps.append(Assign(cell := Cell(dtype), (value.cell,)))
        if kind_of(value) in "biu" and dtype.kind in "iu" and fits(dtype, span_of(value)):
            return replace(value, cell=cell, type=to, span=span_of(value))
        return Computed(cell, to, origins=value.origins)

    def copy(self, target: Cell, value: Value) -> None:
        if type(value) is int:
            self._require_fit(value, target.dtype)
        self.steps.append(Assign(target, (term_of(value),)))

    def _require_fit(self, value: Value, dtype: DType) -> None:
        """NumPy refuses a Python int that a dtype cannot hold. One that the device has computed wraps."""
        source = input_of(value) if type_of(value) is int else None
        if source and dtype.kind in "iu" and not fits(dtype, span_of(value)):
            low, high = full_span(dtype)
            self.assumptions |= {(None, low - 1, source): None, (source, -high - 1, None): None}
            value = source.value
        if type(value) is int:
            _checked(lambda x: dt.convert(x, dtype), value)


def promote(types: Sequence[Type]) -> Type:
    if all(isinstance(of, type) for of in types):
        return max(types, key=list(WEAK).index)
    return ops.result_type(*types)


def holding(*known: Span) -> DType:
    """The dtype for Python ints within these spans."""
    if fits(dt.int32, *known):
        return dt.int32
    return dt.uint64 if not fits(dt.int64, *known) and fits(dt.uint64, *known) else dt.int64


def _integer_dtype(op: Op, operands: Sequence[Value]) -> DType:
    known = [span_of(x) for x in operands]
    if op.resolve(tuple(map(type_of, operands))).output.kind == "i":
        known.append(spans.result_span(op.name, known) or full_span(dt.int64))
    if op in (ops.floor_divide, ops.remainder) and fits(dt.uint32, *known):
        return dt.uint32  # needs no correction towards the floor
    return dt.int32 if fits(dt.int32, *known) else dt.uint64 if _is_unsigned(op, operands) else dt.int64


def _is_unsigned(op: Op, operands: Sequence[Value]) -> bool:
    """Where neither 64-bit dtype holds all that may come, this takes the one that is right more often."""
    known = [span_of(x) for x in operands]
    if not any(map(is_beyond_int64, known)):
        return False
    if op.name in _SUMS_AND_PRODUCTS:
        span = spans.result_span(op.name, known)
        return span is not None and span[0] >= 0
    if op.name in ("bitwise_and", "bitwise_or", "bitwise_xor") or fits(dt.uint64, *known):
        return True
    first, last = known[0], known[-1]  # as in `hash % n`, or `n % (2**64 - 59)`
    return (is_beyond_int64(first) and last[1] >= 0) or last[0] >= 2**63


def is_beyond_int64(span: Span) -> bool:
    return span[1] >= 2**63


def _simplified(
    op: Op, operands: Sequence[Value], types: list[Type]
) -> tuple[Op, Sequence[Value], list[Type]]:
    if not op.simplifies or all(type(x) is not Computed for x in operands):
        return op, operands, types
    stand_ins = [
        Cell(dtype_of(of)) if type(x) is Computed else x for x, of in zip(operands, types, strict=True)
    ]
    simpler, kept = ops.simplify(op, stand_ins)
    if kept is stand_ins:
        return op, operands, types
    positions = [stand_ins.index(x) for x in kept]
    return simpler, [operands[i] for i in positions], [types[i] for i in positions]


def _fold(op: Op, operands: Sequence[Any], types: list[Type]) -> Value:
    """The result for constants, or None to leave it to the device, where nothing raises."""
    if op.reference is None:
        return None
    output = op.resolve(tuple(types)).output
    try:
        if output.kind == "i" and op.name in spans.EXACT:
            huge = op in (ops.pow, ops.bitwise_left_shift) and operands[1] > _LARGEST_FOLDED_EXPONENT
            return None if huge else spans.EXACT[op.name](*operands)
        with np.errstate(all="ignore"):
            exact = [float(x) if output.kind == "f" and op is not ops.ldexp else x for x in operands]
            return np.asarray(op.reference(*exact)).item()
    except (ArithmeticError, ValueError):
        return None


def _origins(operands: Sequence[Value]) -> frozenset[Input] | None:
    origins: frozenset[Input] = frozenset()
    for operand in operands:
        if type(operand) is Computed:
            if operand.origins is None:
                return None
            origins |= operand.origins
    return origins


def _checked(convert: Callable[[Any], Any], constant: Any) -> Any:
    try:
        return convert(constant)
    except (OverflowError, ValueError) as error:
        if type(constant) is int and not fits(dt.int64, (constant, constant)):  # NumPy speaks of a C long
            raise CompileError(f"{constant} is too large here. Integers have at most 64 bits.") from None
        raise CompileError(f"{error}.") from None
