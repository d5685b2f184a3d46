"""Where paths meet: each variable gets a cell that holds its value from any of them, in the promoted type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.frontend.arithmetic import holding, is_beyond_int64, promote
from fusile._compiler.frontend.translator import Translator
from fusile._compiler.frontend.values import (
    Computed,
    Span,
    Unusable,
    Value,
    View,
    describe,
    dtype_of,
    fits,
    full_span,
    hull,
    is_number,
    read,
    span_of,
    type_of,
)
from fusile._compiler.typed_function import Cell, Exit, Instruction, Scope

Variables: TypeAlias = dict[str, Value]

#: The variable that carries the value of an expression, or of a call, along a path.
RESULT = ""
UNSET = Unusable(
    "may be unset here. Give it a value on every path, for example before the branch or the loop"
)


@dataclass(frozen=True, slots=True)
class Edge:
    """The end of a path. Its steps stay open for the assignments that a meeting needs."""

    steps: list[Instruction]
    variables: Variables


def meet(cx: Translator, edges: Sequence[Edge], scope: Scope | None = None) -> Variables | None:
    """The variables after the paths have met, at the end of `scope` if given. None if there is no path."""
    if not edges:
        return None
    variables = {}
    for name in {name: None for edge in edges for name in edge.variables}:
        values = [edge.variables.get(name, UNSET) for edge in edges]
        variables[name] = merged = join(values, name)
        for edge, value in zip(edges, values, strict=True):
            if value is not merged:
                with cx.into(edge.steps):
                    transfer(cx, [(merged, value)])
    for edge in edges:
        if scope and edge.steps is not scope.body:
            edge.steps.append(Exit(scope.label))
    return variables


def join(values: Sequence[Value], name: str, fresh: bool = False) -> Value:
    """What can stand for any of the values. With `fresh`, numbers get a new cell even if they agree."""
    first = values[0]
    if not fresh and all(value is first for value in values):
        return first
    for value in values:
        if isinstance(value, Unusable):
            return value
    values = [read(value) for value in values]
    first = values[0]
    if all(isinstance(value, tuple) and len(value) == len(first) for value in values):
        return _packed([join(items, name, fresh) for items in zip(*values, strict=True)])
    agree = all(_same(value, first) for value in values)
    if agree and not (fresh and is_number(first)):
        return first
    numbers = [_as_number(value) for value in values]
    if all(map(is_number, numbers)):
        return _join_numbers(numbers, name, fresh)
    other = next(value for value in values if not _same(value, first))
    if isinstance(first, View) and isinstance(other, View):
        return Unusable("is a different array on each path that leads here. Index each array on its own path")
    return Unusable(f"is {describe(first)} on one path and {describe(other)} on another. Make them agree")


def _packed(items: Sequence[Value]) -> Value:
    return next((item for item in items if isinstance(item, Unusable)), tuple(items))


def _same(x: Value, y: Value) -> bool:
    return x is y or (isinstance(x, int | float | complex | str | np.dtype) and repr(x) == repr(y))


def _as_number(value: Value) -> Value:
    """A stand-in with the right type for an array that can be read as a number."""
    if isinstance(value, View) and (value.element or not value.shape):
        return Computed(Cell(value.storage.dtype), value.storage.dtype)
    return value


def _join_numbers(numbers: Sequence[Value], name: str, fresh: bool) -> Computed:
    first, common = numbers[0], promote([type_of(number) for number in numbers])
    dtype, span = dtype_of(common), None
    if dtype.kind in "iu":
        span = hull(*map(span_of, numbers))
        if common is int:
            # A hash starts from a seed that might be negative, and is unsigned after its first round.
            unsigned = is_beyond_int64(span) and all(span_of(x)[1] >= 0 for x in numbers)
            dtype = dt.uint64 if unsigned else holding(span)
        span = span if fits(dtype, span) else None
    if not fresh and all(type(x) is Computed and x.cell is first.cell and x.type is common for x in numbers):
        shared = [source for source in first.limits if all(source in x.limits for x in numbers)]
        return replace(first, span=span, limits={s: max(x.limits[s] for x in numbers) for s in shared})
    return Computed(Cell(dtype, name), common, span)


def transfer(cx: Translator, pairs: Sequence[tuple[Value, Value]]) -> None:
    """Gives each joined value its contents from one path, all at once: a loop's variables may be swapped."""
    moves: list[tuple[Cell, Value]] = []
    pending = list(pairs)
    for joined, value in pending:
        if joined is value:
            continue
        if isinstance(joined, tuple):
            pending += zip(joined, read(value), strict=True)
        elif type(joined) is Computed:
            number = cx.number(value)
            if type(number) is not Computed or number.cell is not joined.cell:
                moves.append((joined.cell, number))
    targets = {target for target, _ in moves}
    for i, (target, number) in enumerate(moves):
        if type(number) is Computed and number.cell in targets:
            cx.copy(saved := Cell(number.cell.dtype), number)
            moves[i] = target, replace(number, cell=saved)
    for target, number in moves:
        cx.copy(target, number)


def widen(head: Value, again: Value, name: str) -> Value:
    """A value for the head of a loop that also covers `again`: `head` itself if it does already."""
    if isinstance(head, Unusable):
        return head
    if isinstance(head, tuple) and isinstance(items := read(again), tuple) and len(items) == len(head):
        wider = tuple(widen(old, new, name) for old, new in zip(head, items, strict=True))
        return head if all(old is new for old, new in zip(head, wider, strict=True)) else _packed(wider)
    joined = join([head, again], name, fresh=True)
    if type(joined) is not Computed or type(head) is not Computed:
        return joined
    if joined.cell.dtype.kind not in "iu":
        return head if joined.type is head.type else joined
    if joined.type is head.type and span_of(joined) == span_of(head):
        return head
    span = _rounded_out(span_of(joined), span_of(head))
    dtype = holding(span) if joined.type is int else joined.cell.dtype
    return Computed(Cell(dtype, name), joined.type, span if fits(dtype, span) else None)


def _rounded_out(span: Span, before: Span) -> Span:
    """An end that has moved jumps to the next of a few stops, so that a loop settles in a few rounds."""
    low, high = span
    (low32, high32), (low64, high64) = full_span(dt.int32), full_span(dt.int64)
    if low < before[0]:
        low = 0 if low >= 0 else low32 if low >= low32 else low64
    if high > before[1]:
        high = high32 if high <= high32 else high64 if high <= high64 else full_span(dt.uint64)[1]
    return low, high
