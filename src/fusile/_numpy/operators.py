"""Python's special methods of an array: arithmetic, indexing, and becoming a number or text."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.op import Op
from fusile._core import arguments, transfer
from fusile._core.array import SCALARS, Array, Mode, attach
from fusile._fusion.graph import lock
from fusile._native import Apply
from fusile._numpy import assignment, elementwise, indexing, printing, products, reductions


def _unary(op: Op) -> Callable[[Array], Array]:
    return Apply(op, lambda self: elementwise.as_operator(op, self))


def _binary(op: Op) -> Callable[[Array, Any], Array]:
    return Apply(op, lambda self, other: elementwise.operate(op, self, other))


def _equality(op: Op) -> Callable[[Array, Any], Array]:
    return Apply(op, lambda self, other: elementwise.compare(op, self, other))


def _reflected(op: Op) -> Callable[[Array, Any], Array]:
    return Apply(op, lambda self, other: elementwise.operate(op, other, self), True)


def _in_place(op: Op) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any) -> Array:
        if self._mode in SCALARS:
            return elementwise.operate(op, self, other)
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
        return (self[i] for i in range(self.shape[0]))

    def __contains__(self: Any, value: Any) -> bool:
        return bool(reductions.any(self == value))

    def __getitem__(self: Any, index: Any) -> Array:
        return indexing.get(self, index)

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        indexing.put(self, index, value)

    # To the host

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot become a NumPy array without a copy")
        return np.asarray(transfer.read(self, "numpy.asarray"), dtype)

    def item(self: Any, *index: Any) -> Any:
        """One element as a Python number. With no index, the array must have just one."""
        if not index:
            if self.size != 1:
                raise ValueError(f"item: an array of shape {self.shape} is not one number. Pass an index.")
            return transfer.read(self, "item()").item()
        flat = len(index) == 1 and not isinstance(index[0], tuple)
        return (self.reshape(-1) if flat else self)[index[0] if len(index) == 1 else index].item()

    def tolist(self: Any) -> Any:
        """The elements as nested lists of Python numbers."""
        return transfer.read(self, "tolist()").tolist()

    def tobytes(self: Any) -> bytes:
        """The elements' bytes in C order."""
        return transfer.read(self, "tobytes()").tobytes()

    def __bool__(self: Any) -> bool:
        if self.size != 1:
            raise ValueError(
                f"the truth of an array of shape {self.shape} is ambiguous. Use .any() or .all()."
            )
        return bool(transfer.peek(self, "bool()"))

    def __int__(self: Any) -> int:
        return int(transfer.peek(self._only("int"), "int()").item())

    def __float__(self: Any) -> float:
        return float(transfer.read(self._only("float"), "float()").item())

    def __complex__(self: Any) -> complex:
        return complex(transfer.read(self._only("complex"), "complex()").item())

    def __index__(self: Any) -> int:
        if self.shape or dt.kind(self.dtype) not in "iu":
            raise TypeError(f"only a 0-d integer array is an index, not {self.dtype} of shape {self.shape}")
        return operator.index(transfer.peek(self, "an index").item())

    def _only(self: Any, name: str) -> Array:
        if self.shape:
            raise TypeError(
                f"{name}() needs a 0-d array, not one of shape {self.shape}. Use .item() or an index."
            )
        return self

    def __repr__(self: Any) -> str:
        return printing.represent(self)

    def __str__(self: Any) -> str:
        return printing.show(self)

    def __format__(self: Any, spec: str) -> str:
        return format(transfer.peek(self, "printing")[()], spec) if spec else str(self)

    # Operators

    __add__, __radd__, __iadd__ = _binary(ops.add), _reflected(ops.add), _in_place(ops.add)
    __sub__, __rsub__, __isub__ = _binary(ops.subtract), _reflected(ops.subtract), _in_place(ops.subtract)
    __mul__, __rmul__, __imul__ = _binary(ops.multiply), _reflected(ops.multiply), _in_place(ops.multiply)
    __truediv__, __rtruediv__ = _binary(ops.divide), _reflected(ops.divide)
    __itruediv__ = _in_place(ops.divide)
    __floordiv__, __rfloordiv__ = _binary(ops.floor_divide), _reflected(ops.floor_divide)
    __ifloordiv__ = _in_place(ops.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(ops.remainder), _reflected(ops.remainder), _in_place(ops.remainder)
    __pow__, __rpow__, __ipow__ = _binary(ops.pow), _reflected(ops.pow), _in_place(ops.pow)
    __and__, __rand__ = _binary(ops.bitwise_and), _reflected(ops.bitwise_and)
    __iand__ = _in_place(ops.bitwise_and)
    __or__, __ror__, __ior__ = _binary(ops.bitwise_or), _reflected(ops.bitwise_or), _in_place(ops.bitwise_or)
    __xor__, __rxor__ = _binary(ops.bitwise_xor), _reflected(ops.bitwise_xor)
    __ixor__ = _in_place(ops.bitwise_xor)
    __lshift__, __rlshift__ = _binary(ops.bitwise_left_shift), _reflected(ops.bitwise_left_shift)
    __ilshift__ = _in_place(ops.bitwise_left_shift)
    __rshift__, __rrshift__ = _binary(ops.bitwise_right_shift), _reflected(ops.bitwise_right_shift)
    __irshift__ = _in_place(ops.bitwise_right_shift)
    __lt__, __le__ = _binary(ops.less), _binary(ops.less_equal)
    __gt__, __ge__ = _binary(ops.greater), _binary(ops.greater_equal)
    __eq__, __ne__ = _equality(ops.equal), _equality(ops.not_equal)  # type: ignore[assignment]
    __neg__, __pos__ = _unary(ops.negative), _unary(ops.positive)
    __abs__, __invert__ = _unary(ops.abs), _unary(ops.bitwise_invert)
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self: Any, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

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
