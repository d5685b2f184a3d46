"""The op table's entries as functions that users call."""

from __future__ import annotations

from typing import Any

from fusile import _dtypes as dt
from fusile._array import assignment, creation, elementwise
from fusile._array.array import Array
from fusile._compiler.op import OPS, Op


class Ufunc:
    """An elementwise function. Operands broadcast and promote as in NumPy."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self.__name__ = op.name
        self.__doc__ = (
            f"Elementwise `{op.name}` of {op.arity} operand(s), which broadcast and promote as in NumPy."
        )

    def __call__(self, *operands: Any, out: Array | None = None, dtype: Any = None) -> Array:
        op = self._op
        if len(operands) == op.arity + 1 and out is None:
            *inputs, out = operands
            operands = tuple(inputs)
        if len(operands) != op.arity:
            raise TypeError(f"{op.name} takes {op.arity} operand(s), not {len(operands)}")
        if dtype is not None:
            dtype = dt.canonical(dtype)
            operands = tuple(creation.operand(op.name, x).astype(dtype, copy=False) for x in operands)
        result = elementwise.apply(op, *operands)
        return result if out is None else assignment.store_result(op.name, out, result)

    def __repr__(self) -> str:
        return f"<fusile function {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.__name__,)


UFUNCS = {name: Ufunc(op) for name, op in OPS.items() if op.public}


def _named(name: str) -> Ufunc:
    return UFUNCS[name]
