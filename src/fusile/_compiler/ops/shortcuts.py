"""The cases of an op that an operand which is a Python number decides before any kernel is built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler.op import Op
from fusile._compiler.ops import integers, table

_POWERS: dict[float, Op] = {
    -1: table.reciprocal,
    0: table.one,
    0.5: table.sqrt,
    1: table.positive,
    2: table.square,
    3: table.cube,
}
_RANGES = {dtype: dt.integer_range(dtype) for dtype in (*dt.SIGNED, *dt.UNSIGNED)}
_RANGES[dt.bool_] = _RANGES[dt.int64]


def simplify(op: Op, operands: Sequence[Any]) -> tuple[Op, Sequence[Any]]:
    """An op and operands that give the same result. Operands have a `dtype` or are Python numbers."""
    if not op.simplifies:
        return op, operands
    x, y = operands
    if op is table.pow:
        if type(y) in (int, float):
            return _power(x, y) or (op, operands)
    elif type(x) is int or type(y) is int:
        return _comparison(op, x, y) or (op, operands)
    return op, operands


def _power(x: Any, exponent: float) -> tuple[Op, Sequence[Any]] | None:
    base = getattr(x, "dtype", type(x))
    output = table.pow.resolve((base, type(exponent))).output
    if exponent < 0 and output.kind in "iu":
        raise ValueError(integers.negative_power(exponent))
    cheaper = _POWERS.get(exponent)
    if cheaper is None or base is dt.bool_ or cheaper.resolve((base,)).output is not output:
        return None
    return cheaper, (x,)


def _comparison(op: Op, x: Any, y: Any) -> tuple[Op, Sequence[Any]] | None:
    """Every integer compares with a number outside its dtype as zero does."""
    value, number = (y, x) if type(x) is int else (x, y)
    fitting = _RANGES.get(getattr(value, "dtype", None))  # type: ignore[arg-type]
    if fitting is None or number in fitting:
        return None
    sign = 1 if number > 0 else -1
    holds = op.reference(sign, 0) if number is x else op.reference(0, sign)
    return table.equal if holds else table.not_equal, (value, value)
