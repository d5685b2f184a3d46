"""The array type. Its operators and methods are written in the layers above, which `attach` them.

Arrays are made by two functions of the C extension. `own(node, scalar=False)` gives the array that owns a new
node; with `scalar`, a 0-d one stands for a NumPy scalar. `window(x, shape, strides, offset, mode=None)` gives
a view on the node behind `x`, counting elements from that node's start. Autodiff needs no more of a view.
"""

from __future__ import annotations

import enum
import math
from typing import TYPE_CHECKING, Any, TypeVar

from fusile import _missing
from fusile._backends.device_table import Device
from fusile._fusion.graph import as_view
from fusile._fusion.layout import Shape
from fusile._native import Handle, Shortcut, own, window

if TYPE_CHECKING:  # for type checkers and editors, which cannot follow `attach`
    from fusile._interop.protocols import Protocols
    from fusile._numpy.conversions import Conversions
    from fusile._numpy.methods import Methods
    from fusile._numpy.operators import Operators

    class _Base(Handle, Operators, Conversions, Methods, Protocols): ...
else:
    _Base = Handle

__all__ = ["SCALARS", "Array", "Mode", "attach", "check_writable", "own", "owner_of", "window"]


T = TypeVar("T")


class Mode(enum.Enum):
    """What a write to an array does. Where it is refused, the value says why."""

    WRITABLE = enum.auto()
    SCALAR = enum.auto()  #: stands where NumPy gives a scalar, so `+=` rebinds
    WEAK = enum.auto()  #: likewise for a Python float or integer, so it does not widen an array's dtype
    OVERLAPPING = "its elements share memory, as a broadcast array's do. Write to a copy."
    PART = (
        "it is a copy of the real or imaginary part of an array that is still in use, which would not see "
        "the write. Assign to z.real or z.imag itself, or write to a copy."
    )
    READ_ONLY = "it is read-only. Write to a copy."
    LOCKED = "it is read-only, since flags.writeable was set to False. Write to a copy."
    PICKED = (
        "it was picked by an index on the device, so it is a copy where NumPy gives a view. "
        "Write x[i, j] rather than x[i][j], or index with int(i)."
    )
    MAPPED = "it is an argument that fs.vmap maps. Write to a copy, and return that."
    DIFFERENTIATED = "it is an argument that is being differentiated. Write to a copy."


SCALARS = (Mode.SCALAR, Mode.WEAK)


@_missing.advising(_missing.ARRAY_METHODS)
class Array(_Base):
    """An n-dimensional array on a device, with NumPy's semantics.

    Make one with `fs.asarray`, `fs.zeros` and their kin. Operations on arrays are deferred, and run as
    fused kernels when a value is needed.
    """

    __module__ = "fusile"
    __slots__ = ()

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
    def base(self) -> Array | None:
        """The array whose elements a view shows, or None if this is no view."""
        return self._base

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]


def attach(methods: type[T]) -> type[T]:
    """A decorator that gives `Array` what a class defines."""
    for name, member in vars(methods).items():
        if callable(member) or isinstance(member, property):
            if type(member) is Shortcut and name.startswith("__"):  # an operator, made by another function
                member.__name__, member.__qualname__ = name, f"{methods.__name__}.{name}"
            named: Any = member.__func__ if isinstance(member, staticmethod) else member
            if getattr(named, "__qualname__", "").startswith(f"{methods.__name__}."):
                named.__module__, named.__qualname__ = "fusile", f"Array.{named.__name__}"
                if (inner := getattr(named, "__wrapped__", named)).__name__ == name:
                    inner.__qualname__ = named.__qualname__  # which a wrong call names
            setattr(Array, name, member)
    return methods


def owner_of(x: Array) -> Array:
    return x if x._base is None else x._base


def check_writable(target: Array) -> None:
    if target._mode is not Mode.WRITABLE and target._mode not in SCALARS:
        raise ValueError(f"cannot write to this array: {target._mode.value}")
