"""An op of the table as a function that users call, with the keywords and methods of NumPy's ufuncs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from fusile import _dtypes as dt
from fusile._array import assignment, creation, elementwise
from fusile._array import casting as casts
from fusile._array.array import Array
from fusile._compiler import ops
from fusile._compiler.op import Op
from fusile._dtypes import DType

#: Every ufunc, by the name of its op.
UFUNCS: dict[str, Ufunc] = {}

_DOC = """{name}({operands}, /, out=None, *, where=True, dtype=None, casting="same_kind")

{summary}

It works on each element. Operands broadcast and promote as in NumPy. The result is computed in `dtype`,
and stored in `out` at the places where `where` is true, if these are given."""


class Ufunc:
    """An elementwise function. Operands broadcast and promote as in NumPy."""

    nout = 1

    def __init__(self, op: Op, summary: str) -> None:
        self._op = op
        self.nin = op.arity
        self.__name__ = op.name
        self.__doc__ = _DOC.format(name=op.name, operands="x" if op.arity == 1 else "x1, x2", summary=summary)
        UFUNCS[op.name] = self

    def __call__(
        self,
        *operands: Any,
        out: Array | tuple[Array] | None = None,
        where: Any = True,
        dtype: Any = None,
        casting: str = "same_kind",
    ) -> Array:
        op = self._op
        if len(operands) != op.arity:
            if len(operands) != op.arity + 1 or out is not None:
                raise TypeError(f"{op.name} takes {op.arity} operand(s), not {len(operands)}")
            operands, out = operands[:-1], operands[-1]
        if dtype is None and casting == "same_kind":
            result = elementwise.apply(op, *operands)
        else:
            result = self._cast_and_apply(operands, None if dtype is None else dt.canonical(dtype), casting)
        if out is None and where is True:
            return result
        return store(
            op.name, out[0] if isinstance(out, tuple) and len(out) == 1 else out, result, where, casting
        )

    def _cast_and_apply(self, operands: tuple[Any, ...], dtype: DType | None, casting: str) -> Array:
        op = self._op
        engine, _, operands = elementwise.prepare(op.name, operands)
        types = tuple(map(elementwise.type_of, operands))
        typed = op.resolve(types) if dtype is None else None
        with suppress(TypeError):  # operands that the op refuses may suit it once they are cast
            if op.resolve(types).output is dtype:
                typed = op.resolve(types)
        if typed is None:
            assert dtype is not None
            typed = op.resolve((dtype,) * op.arity)
            if typed.output is not dtype:
                raise TypeError(f"{op.name}: cannot give {dtype}. Convert its result with astype.")
        for source, target in zip(types, typed.inputs, strict=True):
            casts.check(op.name, source, target, casting)
        pairs = zip(operands, typed.inputs, strict=True)
        return elementwise.apply(op, *[creation.asarray(x, d, device=engine.device) for x, d in pairs])

    def __repr__(self) -> str:
        return f"<fusile ufunc {self.__name__!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.__name__,)


def _named(name: str) -> Ufunc:
    return UFUNCS[name]


def store(name: str, out: Any, result: Array, where: Any = True, casting: str = "same_kind") -> Array:
    """`store_result` under a mask and a casting rule. With no `out`, the masked places hold 0."""
    if type(out) is Array and result.dtype is not out.dtype:
        casts.check(name, result.dtype, out.dtype, casting)
        result = result.astype(out.dtype)
    if where is not True:
        rest = out if type(out) is Array else result.dtype.type(0)
        result = elementwise.apply(ops.where, as_mask(name, where, result), result, rest)
    return assignment.store_result(name, out, result)


def as_mask(name: str, where: Any, beside: Array) -> Array:
    mask = creation.operand(name, where, beside._value.engine)
    if mask.dtype is not dt.bool_ and hasattr(where, "dtype"):
        raise TypeError(f"{name}: where= must be boolean, not {mask.dtype}. Pass a comparison.")
    return elementwise.as_dtype(mask, dt.bool_)
