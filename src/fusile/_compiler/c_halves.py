"""Finds the half-precision arithmetic that CUDA has a shorter way to do.

The IR spells it out as widening, a float32 operation and rounding. float32 has over twice the digits,
so for the four basic operations that gives the very bits that rounding once gives.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import flow, ir
from fusile._dtypes import DType

ARITHMETIC = ("add", "sub", "mul")

#: The short division needs a range much narrower than float32's, which bfloat16 lacks.
_SHORTER = {"half": (*ARITHMETIC, "div"), "bfloat": ARITHMETIC}

_ROUNDINGS = {"float_to_half": ("half", dt.float16), "float_to_bfloat": ("bfloat", dt.bfloat16)}


def narrowed(body: Sequence[ir.Statement]) -> list[ir.Statement]:
    """A copy that works on the 16 bits where it can, with primitives such as "half_add" and "bfloat_mul"."""
    if not any(type(s) is ir.Compute and s.primitive in _ROUNDINGS for s in ir.walk(body)):
        return list(body)
    # A register that is assigned once, ahead of all its uses, still has its value at any later statement.
    sources = {register: found[0] for register, found in flow.definitions(body).items() if len(found) == 1}
    for register in flow.exposed(body):
        sources.pop(register, None)

    def operands(value: ir.Operand, primitive: str) -> tuple[ir.Operand, ...]:
        """What `value` was computed from, if by this primitive."""
        source = sources.get(value) if isinstance(value, ir.Register) else None
        if not isinstance(source, ir.Compute) or source.primitive != primitive:
            return ()
        return source.args if all(isinstance(x, ir.Literal) or x in sources for x in source.args) else ()

    def bits(value: ir.Operand, name: str, dtype: DType) -> tuple[ir.Operand, ...]:
        """The 16 bits that hold `value` exactly, if they are at hand."""
        if isinstance(value, ir.Literal) and dt.convert(value.value, dtype) == value.value:
            return (ir.Literal(dt.uint16, np.array(value.value, dtype).view(dt.uint16).item()),)
        return operands(value, f"{name}_to_float")

    def change(statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.Compute) and statement.primitive in _ROUNDINGS:
            (name, dtype), (value,) = _ROUNDINGS[statement.primitive], statement.args
            if same := bits(value, name, dtype):
                return [ir.Compute(statement.target, "move", same)]
            for primitive in _SHORTER[name]:
                args = tuple(word for x in operands(value, primitive) for word in bits(x, name, dtype))
                if len(args) == 2:
                    return [ir.Compute(statement.target, f"{name}_{primitive}", args)]
        return [statement]

    return flow.rewrite(body, change)
