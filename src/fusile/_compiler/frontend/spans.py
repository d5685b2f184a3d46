"""Interval arithmetic on integers, exact as Python's is. A caller checks that a result fits its dtype."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

from fusile._compiler.frontend.values import Computed, Input, Span, Value, hull, limits_of, span_of

#: Integer ops as Python does them, for constants and for the ends of spans.
EXACT: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": operator.pow,
    "negative": operator.neg,
    "positive": operator.pos,
    "abs": abs,
    "minimum": min,
    "maximum": max,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
}
_MONOTONIC = {"add", "subtract", "multiply", "negative", "positive", "minimum", "maximum", "bitwise_invert"}


def result_span(name: str, spans: Sequence[Span]) -> Span | None:
    """Bounds on the result of an op, if any are known."""
    first, last = spans[0], spans[-1]
    if (
        name in _MONOTONIC
        or (name == "floor_divide" and last[0] > 0)
        or (name.endswith("shift") and last[0] >= 0 and last[1] < 64)
    ):
        corners = [EXACT[name](*corner) for corner in product(*spans)]
        return min(corners), max(corners)
    if name == "where":
        return hull(*spans[1:])
    if name == "abs":
        return 0, _magnitude(first)
    if name == "bitwise_right_shift":
        return hull(first, (0, 0))
    if name == "floor_divide":
        return 0 if min(first[0], last[0]) >= 0 else -_magnitude(first), _magnitude(first)
    if name == "remainder":
        return min(last[0] + 1, 0), max(last[1] - 1, 0)
    if name == "bitwise_and" and max(first[0], last[0]) >= 0:
        return 0, min(high for low, high in spans if low >= 0)
    if name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        both = hull(first, last)
        bound = 1 << _magnitude(both).bit_length()
        return 0 if both[0] >= 0 else -bound, bound - 1
    return None


def _magnitude(span: Span) -> int:
    return max(-span[0], span[1])


def result_limits(name: str, operands: Sequence[Value]) -> Mapping[Input, int]:
    """The inputs that bound the result of an op from above."""
    x, y = operands[0], operands[-1]
    if name == "add":
        return tightest(shifted(x, span_of(y)[1]), shifted(y, span_of(x)[1]))
    if name == "subtract":
        return shifted(x, -span_of(y)[0])
    return tightest(limits_of(x), limits_of(y)) if name == "minimum" else {}


def shifted(integer: Value, by: int) -> dict[Input, int]:
    return {source: offset + by for source, offset in limits_of(integer).items()}


def tightest(first: Mapping[Input, int], second: Mapping[Input, int]) -> dict[Input, int]:
    return {**first, **{source: min(offset, first.get(source, offset)) for source, offset in second.items()}}


def below(value: Computed, bound: Value, strictly: bool) -> Computed:
    """An integer with the knowledge that it is less than `bound`, or at most `bound`."""
    low, high = span_of(value)
    span = low, max(low, min(high, span_of(bound)[1] - strictly))
    return replace(value, span=span, limits=tightest(value.limits, shifted(bound, -strictly)))


def above(value: Computed, bound: Value, strictly: bool) -> Computed:
    low, high = span_of(value)
    return replace(value, span=(min(high, max(low, span_of(bound)[0] + strictly)), high))
