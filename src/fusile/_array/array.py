"""The array type. Its methods are short: the work is in the functions of the same names.

Arrays are made by two functions of the C extension. `own(node, scalar=False)` gives the array that owns a new
node; with `scalar`, a 0-d one stands for a NumPy scalar. `window(x, shape, strides, offset, mode=None)` gives
a view on the node behind `x`, counting elements from that node's start. Autodiff needs no more of a view.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fusile import _dtypes as dt
from fusile._array.methods import Methods
from fusile._array.protocols import Protocols
from fusile._compiler import ops
from fusile._compiler.op import Op
from fusile._fusion._warm import Apply, Handle, configure, own, window
from fusile._fusion.graph import as_view, lock
from fusile._fusion.layout import Shape
from fusile._runtime import Device

if TYPE_CHECKING:
    from fusile._array.arguments import Axes


__all__ = ["SCALARS", "Array", "Mode", "own", "owner_of", "window"]


class Mode(enum.Enum):
    """What a write to an array does. Where it is refused, the value says why."""

    WRITABLE = enum.auto()
    SCALAR = enum.auto()  #: stands where NumPy gives a scalar, so `+=` rebinds
    WEAK = enum.auto()  #: likewise where NumPy gives a Python float, so it does not widen an array's dtype
    OVERLAPPING = "its elements share memory, as a broadcast array's do. Write to a copy."
    PART = (
        "it is a copy of the real or imaginary part of an array that is still in use, which would not see "
        "the write. Assign to z.real or z.imag itself, or write to a copy."
    )
    READ_ONLY = "it is read-only. Write to a copy."
    PICKED = (
        "it was picked by an index on the device, so it is a copy where NumPy gives a view. "
        "Write x[i, j] rather than x[i][j], or index with int(i)."
    )
    DIFFERENTIATED = "it is an argument that is being differentiated. Write to a copy."


SCALARS = (Mode.SCALAR, Mode.WEAK)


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


def _method(module: str, name: str) -> Callable[..., Array]:
    """The function `name` as a method. Its module is not imported yet when the class is made."""

    def method(self: Array, /, *args: Any, **kwargs: Any) -> Array:
        return getattr(globals()[module], name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"See `fusile.{name}`."
    return method


class Array(Handle, Methods, Protocols):
    """An n-dimensional array on a device, with NumPy's semantics.

    Make one with `fs.asarray`, `fs.zeros` and their kin. Operations on arrays are recorded, and run as
    fused kernels when a value is needed.
    """

    __module__ = "fusile"
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Array:
        raise TypeError(
            "fs.Array is not called directly. Use fs.asarray(data), fs.zeros(shape) and their kin."
        )

    # Attributes

    @property
    def device(self) -> Device:
        """Where the array lives."""
        return self._value.engine.device

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._value.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.size * self.itemsize

    @property
    def strides(self) -> Shape:
        """The bytes from one element to the next, along each axis."""
        return tuple(stride * self.itemsize for stride in as_view(self._value).strides)

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return views.transpose(self)

    @property
    def mT(self) -> Array:
        """A view with the last two axes swapped."""
        return views.matrix_transpose(self)

    @property
    def real(self) -> Array:
        """The real part. Of a complex array it is a copy, but the attribute can be assigned to."""
        return reinterpretation.part(ops.real, self) if self.dtype in dt.COMPLEX else self

    @real.setter
    def real(self, value: Any) -> None:
        reinterpretation.assign_part(ops.real, self, value)

    @property
    def imag(self) -> Array:
        """The imaginary part. It is a copy, but the attribute can be assigned to."""
        return reinterpretation.part(ops.imag, self)

    @imag.setter
    def imag(self, value: Any) -> None:
        reinterpretation.assign_part(ops.imag, self, value)

    @property
    def base(self) -> Array | None:
        """The array whose elements a view shows, or None if this is no view."""
        return self._base

    @property
    def flat(self) -> flattening.Flat:
        """The elements in C order, to iterate over, index or assign to."""
        return flattening.Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value

    # Elements

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        return (self[i] for i in range(self.shape[0]))

    def __contains__(self, value: Any) -> bool:
        return bool(reductions.any(self == value))

    def __getitem__(self, index: Any) -> Array:
        return indexing.get(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        indexing.put(self, index, value)

    # To the host

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot become a NumPy array without a copy")
        return np.asarray(transfer.read(self, "numpy.asarray"), dtype)

    def item(self, *index: Any) -> Any:
        """One element as a Python number. With no index, the array must have just one."""
        if not index:
            if self.size != 1:
                raise ValueError(f"item: an array of shape {self.shape} is not one number. Pass an index.")
            return transfer.read(self, "item()").item()
        flat = len(index) == 1 and not isinstance(index[0], tuple)
        return (self.reshape(-1) if flat else self)[index[0] if len(index) == 1 else index].item()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return transfer.read(self, "tolist()").tolist()

    def tobytes(self) -> bytes:
        """The elements' bytes in C order."""
        return transfer.read(self, "tobytes()").tobytes()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"the truth of an array of shape {self.shape} is ambiguous. Use .any() or .all()."
            )
        return bool(transfer.peek(self, "bool()"))

    def __int__(self) -> int:
        return int(transfer.peek(self._only("int"), "int()").item())

    def __float__(self) -> float:
        return float(transfer.read(self._only("float"), "float()").item())

    def __complex__(self) -> complex:
        return complex(transfer.read(self._only("complex"), "complex()").item())

    def __index__(self) -> int:
        if self.shape or dt.kind(self.dtype) not in "iu":
            raise TypeError(f"only a 0-d integer array is an index, not {self.dtype} of shape {self.shape}")
        return operator.index(transfer.peek(self, "an index").item())

    def _only(self, name: str) -> Array:
        if self.shape:
            raise TypeError(
                f"{name}() needs a 0-d array, not one of shape {self.shape}. Use .item() or an index."
            )
        return self

    def __repr__(self) -> str:
        return printing.represent(self)

    def __str__(self) -> str:
        return printing.show(self)

    def __format__(self, spec: str) -> str:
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

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    def __matmul__(self, other: Any) -> Array:
        return products.matmul(self, other) if arguments.is_operand(other) else NotImplemented

    def __rmatmul__(self, other: Any) -> Array:
        return products.matmul(other, self) if arguments.is_operand(other) else NotImplemented

    def __imatmul__(self, other: Any) -> Array:
        with lock:
            product = products.matmul(self, other)
            if product.shape != self.shape:
                raise ValueError(
                    f"@=: the product has shape {product.shape}, which does not fit {self.shape}"
                )
            return assignment.store_result("matmul", self, product)

    # Methods

    def astype(self, dtype: Any, *, casting: str = "unsafe", copy: bool = True) -> Array:
        """The elements converted to `dtype`."""
        if casting != "unsafe":
            casts.check("astype", self.dtype, dt.canonical(dtype), casting)
        return elementwise.astype(self, dtype, copy=copy)

    def view(self, dtype: Any = None) -> Array:
        """A view of the whole array. With another `dtype`, a read-only copy of its bytes as that dtype."""
        return reinterpretation.view(self, self.dtype if dtype is None else dt.canonical(dtype))

    def copy(self) -> Array:
        """A copy in C order. It is made only when one of the two is written, or is asked for."""
        return elementwise.copy(self)

    def fill(self, value: Any) -> None:
        """Sets every element."""
        assignment.assign(self, value)

    def to_device(self, device: Device | str, /, *, stream: None = None) -> Array:
        """This array if it is on `device`, else a copy there."""
        if stream is not None:
            raise ValueError("to_device: stream= is not supported. Use `with fs.Stream():` around the call.")
        return transfer.move(self, arguments.engine_of(device))

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        """The same elements in another shape: a view where strides allow."""
        return views.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes permuted, by default reversed."""
        return views.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self, axis1: int, axis2: int, /) -> Array:
        """A view with two axes swapped."""
        return views.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Array:
        """A view without the given axes of length 1, by default all of them."""
        return views.squeeze(self, axis)

    def ravel(self, order: str = "C") -> Array:
        """The elements along one axis: a view if they are contiguous."""
        return views.ravel(self, order)

    def flatten(self, order: str = "C") -> Array:
        """A copy of the elements along one axis."""
        return views.reshape(self, self.size, order, copy=True)

    sum, prod = _method("reductions", "sum"), _method("reductions", "prod")
    min, max = _method("reductions", "min"), _method("reductions", "max")
    any, all = _method("reductions", "any"), _method("reductions", "all")
    argmin, argmax = _method("reductions", "argmin"), _method("reductions", "argmax")
    mean, var, std = _method("reductions", "mean"), _method("reductions", "var"), _method("reductions", "std")


configure(Array=Array, WRITABLE=Mode.WRITABLE, SCALAR=Mode.SCALAR, WEAK=Mode.WEAK)


def owner_of(x: Array) -> Array:
    return x if x._base is None else x._base


# These come last, since each of them imports `Array`.
from fusile._array import (  # noqa: E402
    arguments,
    assignment,
    elementwise,
    flattening,
    indexing,
    printing,
    products,
    reductions,
    reinterpretation,
    transfer,
    views,
)
from fusile._array import casting as casts  # noqa: E402
