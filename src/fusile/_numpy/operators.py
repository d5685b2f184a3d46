"""Python's operators on an array: arithmetic, comparisons, indexing and iteration."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.op import Op
from fusile._core import arguments
from fusile._core.array import SCALARS, Array, Mode, attach
from fusile._core.recipes import repeatable
from fusile._core.shortcuts import shortcut
from fusile._fusion.graph import lock
from fusile._native import bind_operators
from fusile._numpy import assignment, creation, elementwise, indexing, products, reductions

_Binary: TypeAlias = Callable[[Array, Any], Array]


def _operate(op: Op, a: Any, b: Any) -> Array:
    """A binary operator."""
    if op is ops.multiply and (_repeats(a, b) or _repeats(b, a)):
        return NotImplemented
    return _as_operator(op, a, b) if arguments.is_operand(a) and arguments.is_operand(b) else NotImplemented


def _as_operator(op: Op, *operands: Any) -> Array:
    """Python's operators make a weak number of weak operands. NumPy's functions do not."""
    result = elementwise.apply(op, *operands)
    if result._mode is Mode.SCALAR and result.dtype in (dt.float64, dt.int64) and all(map(is_weak, operands)):
        result._mode = Mode.WEAK
    return result


def is_weak(x: Any) -> bool:
    return x._mode is Mode.WEAK if type(x) is Array else type(x) in (int, float)


def _compare(op: Op, x: Array, other: Any) -> Array:
    """`==` or `!=`. Left to Python, an object that knows no arrays would give one plain `False`."""
    if arguments.is_operand(other):
        return elementwise.apply(op, x, other)
    is_equal = op is ops.equal
    answer = getattr(type(other), "__eq__" if is_equal else "__ne__")(other, x)
    if answer is not NotImplemented:
        return answer
    if isinstance(other, numbers.Number) or np.ndim(other):
        return elementwise.apply(op, x, other)
    return creation.full_like(x, not is_equal, dt.bool_)


def _repeats(items: Any, count: Any) -> bool:
    """`[0] * labels.max()` is a longer list in NumPy, whose integer scalars leave it to Python."""
    return isinstance(items, list | tuple) and count._mode in SCALARS and count.dtype.kind in "iu"


def _unary(op: Op) -> Callable[[Array], Array]:
    return shortcut("apply", op)(lambda self: _as_operator(op, self))


def _binary(op: Op) -> _Binary:
    return shortcut("apply", op)(lambda self, other: _operate(op, self, other))


def _equality(op: Op) -> _Binary:
    return shortcut("apply", op)(lambda self, other: _compare(op, self, other))


def _three_forms(op: Op) -> tuple[_Binary, _Binary, _Binary]:
    """The methods for `x + y`, `y + x` and `x += y`."""
    reflected = shortcut("apply_reflected", op)(lambda self, other: _operate(op, other, self))
    return _binary(op), reflected, _in_place(op)


def _in_place(op: Op) -> _Binary:
    @shortcut("apply_in_place", op)
    def method(self: Array, other: Any) -> Array:
        if self._mode in SCALARS:
            return _operate(op, self, other)
        if type(other) not in elementwise.PLAIN:
            if not arguments.is_operand(other):
                return NotImplemented
            _, other = elementwise.prepare(op.name, (self, other))[2]  # an upload need not hold up others
        with lock:  # another thread's write between the reading and the writing would be lost
            store = assignment.store_picked if self._mode is Mode.PICKED else assignment.store_result
            return store(op.name, self, elementwise.apply(op, self, other))

    return method


@attach
class Operators:
    def __iter__(self: Any) -> Iterator[Array]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(self.shape[0]))

    def __contains__(self: Any, value: Any) -> bool:
        return bool(reductions.any(self == value))

    __getitem__, __setitem__ = shortcut("get_item")(indexing.get), shortcut("set_item")(indexing.put)

    __add__, __radd__, __iadd__ = _three_forms(ops.add)
    __sub__, __rsub__, __isub__ = _three_forms(ops.subtract)
    __mul__, __rmul__, __imul__ = _three_forms(ops.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _three_forms(ops.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three_forms(ops.floor_divide)
    __mod__, __rmod__, __imod__ = _three_forms(ops.remainder)
    __pow__, __rpow__, __ipow__ = _three_forms(ops.pow)
    __and__, __rand__, __iand__ = _three_forms(ops.bitwise_and)
    __or__, __ror__, __ior__ = _three_forms(ops.bitwise_or)
    __xor__, __rxor__, __ixor__ = _three_forms(ops.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _three_forms(ops.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _three_forms(ops.bitwise_right_shift)
    __lt__, __le__ = _binary(ops.less), _binary(ops.less_equal)
    __gt__, __ge__ = _binary(ops.greater), _binary(ops.greater_equal)
    __eq__, __ne__ = _equality(ops.equal), _equality(ops.not_equal)  # type: ignore[assignment]
    __neg__, __pos__ = _unary(ops.negative), _unary(ops.positive)
    __abs__, __invert__ = _unary(ops.abs), _unary(ops.bitwise_invert)

    def __divmod__(self: Any, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    @repeatable
    def __matmul__(self: Any, other: Any) -> Array:
        return products.matmul(self, other) if arguments.is_operand(other) else NotImplemented

    def __rmatmul__(self: Any, other: Any) -> Array:
        return products.matmul(other, self) if arguments.is_operand(other) else NotImplemented

    @assignment.in_one_step
    def __imatmul__(self: Any, other: Any) -> Array:
        product = products.matmul(self, other)
        if product.shape != self.shape:
            raise ValueError(f"@=: the product has shape {product.shape}, which does not fit {self.shape}")
        return assignment.store_result("matmul", self, product)


bind_operators()
