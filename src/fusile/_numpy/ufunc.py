"""An op of the table as a function that users call, with the keywords and methods of NumPy's ufuncs."""

from __future__ import annotations

from contextlib import suppress
from inspect import signature
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.op import Op
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._core.elementwise import type_of
from fusile._core.shortcuts import shortcut
from fusile._dtypes import DType
from fusile._fusion.graph import lock
from fusile._numpy import assignment, creation, elementwise, folding, scans
from fusile._numpy.dtypes import check_cast

#: Every ufunc, by the name of its op.
UFUNCS: dict[str, Ufunc] = {}

_DOC = """{name}{signature}

{summary}

It works on each element. Operands broadcast and promote as in NumPy. The result is computed in `dtype`,
and stored in `out` at the places where `where` is true, if these are given."""


_ABSENT: Any = object()

#: What `inspect` and `help` show, by the number of operands.
_SIGNATURES = {
    1: signature(lambda x, /, out=None, *, where=True, dtype=None, casting="same_kind": None),
    2: signature(lambda x1, x2, /, out=None, *, where=True, dtype=None, casting="same_kind": None),
}


class Ufunc:
    """An elementwise function. Operands broadcast and promote as in NumPy."""

    nout = 1

    def __init__(self, op: Op, summary: str, name: str = "") -> None:
        self._op = op
        self.nin = op.arity
        self.__name__ = name or op.name
        self.__signature__ = _SIGNATURES[op.arity]
        self.__doc__ = _DOC.format(name=self.__name__, signature=self.__signature__, summary=summary)
        UFUNCS[op.name] = self

    @shortcut("apply_own")
    def __call__(
        self,
        x1: Any,
        x2: Any = _ABSENT,
        /,
        out: Array | tuple[Array] | None = None,
        *,
        where: Any = True,
        dtype: Any = None,
        casting: str = "same_kind",
    ) -> Array:
        """A function of one operand takes `out` in the place of `x2`."""
        op = self._op
        operands = (x1,) if x2 is _ABSENT else (x1, x2)
        if len(operands) != op.arity:
            if op.arity == 2 or out is not None:
                raise TypeError(f"{self.__name__} takes {op.arity} operand(s), not {len(operands)}")
            operands, out = (x1,), x2
        is_plain = dtype is None and casting == "same_kind"
        if is_plain and out is None and where is True:
            return elementwise.apply(op, *operands)
        target = out[0] if isinstance(out, tuple) and len(out) == 1 else out
        if not elementwise.PLAIN.issuperset(map(type, operands)):
            operands = elementwise.prepare(op.name, operands)[2]  # an upload need not hold up others
        with lock:  # an operand may be `out`, and another thread's write to it meanwhile would be lost
            if is_plain:
                result = elementwise.apply(op, *operands)
            else:
                result = self._cast_and_apply(
                    operands, None if dtype is None else dt.canonical(dtype), casting
                )
            return _store(op.name, target, result, where, casting)

    def _cast_and_apply(self, operands: tuple[Any, ...], dtype: DType | None, casting: str) -> Array:
        op = self._op
        engine, _, operands = elementwise.prepare(op.name, operands)
        types = tuple(map(type_of, operands))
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
            check_cast(op.name, source, target, casting)
        pairs = zip(operands, typed.inputs, strict=True)
        return elementwise.apply(op, *[creation.asarray(x, d, device=engine.device) for x, d in pairs])

    def reduce(
        self,
        array: Any,
        /,
        axis: Axes = 0,
        dtype: Any = None,
        out: Array | None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Array:
        """The elements along `axis` combined by this function, as `add.reduce` is `sum`."""
        result = folding.reduce(self._binary("reduce"), array, axis, dtype, keepdims, initial, where)
        return assignment.store_result(f"{self.__name__}.reduce", out, result)

    def accumulate(self, array: Any, /, axis: int = 0, dtype: Any = None, out: Array | None = None) -> Array:
        """`reduce` of the first 1, 2, 3... elements along `axis`, as `add.accumulate` is `cumsum`."""
        name = f"{self._binary('accumulate').name}.accumulate"
        result = scans.scan(self.__name__, creation.operand(name, array), axis, dtype)
        return assignment.store_result(name, out, result)

    def reduceat(
        self, array: Any, /, indices: Any, axis: int = 0, dtype: Any = None, out: Array | None = None
    ) -> Array:
        """`reduce` of the elements from each index up to the next, or of one element if that is no greater.

        The last segment runs to the end of `axis`. It waits for the device, to check the indices.
        """
        result = folding.reduceat(self._binary("reduceat"), array, indices, axis, dtype)
        return assignment.store_result(f"{self.__name__}.reduceat", out, result)

    def outer(
        self,
        a: Any,
        b: Any,
        /,
        *,
        out: Array | None = None,
        where: Any = True,
        dtype: Any = None,
        casting: str = "same_kind",
    ) -> Array:
        """This function of every pair of an element of `a` and one of `b`. The axes of `a` come first."""
        x, y = creation.operands(f"{self._binary('outer').name}.outer", a, b)
        return self(x.reshape(x.shape + (1,) * y.ndim), y, out, where=where, dtype=dtype, casting=casting)

    def at(self, a: Array, indices: Any, b: Any = None, /) -> None:
        """Updates `a[indices]` in place, once for each time that an index occurs."""
        if (b is None) != (self.nin == 1):
            complaint = "takes no" if self.nin == 1 else "needs a"
            raise ValueError(f"{self.__name__}.at: {complaint} second operand")
        folding.at(self._op, a, indices, b)

    def _binary(self, method: str) -> Op:
        if self.nin != 2:
            raise ValueError(f"{self.__name__}.{method}: only a function of two operands has this method")
        return self._op

    def __repr__(self) -> str:
        return f"<fusile ufunc {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__


def _store(name: str, out: Any, result: Array, where: Any, casting: str) -> Array:
    """`store_result` under a mask and a casting rule. With no `out`, the masked places hold 0."""
    if type(out) is Array and result.dtype is not out.dtype:
        check_cast(name, result.dtype, out.dtype, casting)
        result = result.astype(out.dtype)
    if where is not True:
        rest = out if type(out) is Array else result.dtype.type(0)
        result = elementwise.apply(ops.where, creation.mask(name, where, result), result, rest)
    return assignment.store_result(name, out, result)
