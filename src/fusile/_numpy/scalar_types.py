"""`fs.float32`, `fs.floating` and their kin, which know that a 0-d array may stand for a NumPy scalar.

The library itself uses the dtypes of `_dtypes`, which it compares with `is`. `dt.canonical` leads there.
"""

from __future__ import annotations

import builtins
from functools import cache
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import recipes
from fusile._core.array import SCALARS, Array
from fusile._core.views import as_scalar
from fusile._dtypes import DType
from fusile._numpy import creation

__all__ = [
    "bfloat16", "bool", "bool_", "byte", "cdouble", "complex64", "complex128", "complexfloating", "csingle",
    "double", "float16", "float32", "float64", "floating", "generic", "half", "inexact", "int8", "int16",
    "int32", "int64", "int_", "intc", "integer", "intp", "long", "longlong", "number", "short",
    "signedinteger", "single", "ubyte", "uint", "uint8", "uint16", "uint32", "uint64", "uintc", "uintp",
    "ulong", "ulonglong", "unsignedinteger", "ushort",
]  # fmt: skip


class ScalarFamily(type):
    """A class that has the members of its base, one of NumPy's, and the 0-d arrays that stand for them."""

    def __instancecheck__(cls, x: Any) -> builtins.bool:
        return issubclass(x.dtype.type if type(x) is Array and x._mode in SCALARS else type(x), cls)

    def __subclasscheck__(cls, other: Any) -> builtins.bool:
        base = cls.__mro__[1]
        if issubclass(other, dt.bfloat16.type) and base in (np.floating, np.inexact, np.number):
            return True
        return issubclass(other, base)


@cache
def _family(base: Any) -> Any:
    return ScalarFamily(base.__name__, (base,), {"__module__": "fusile", "__doc__": base.__doc__})


class ScalarType(dt.Alias):
    """It makes numbers, as NumPy's scalar type does, and serves as the dtype, whose attributes it has.

    It is no class, since a class that Python makes could change, and so cannot be the argument of a recipe.
    """

    __module__ = "fusile"

    def __init__(self, dtype: DType) -> None:
        # They are copied, since a `__getattr__` would slow each conversion by NumPy, which probes for others.
        vars(self).update({name: getattr(dtype, name) for name in dir(dtype) if not name.startswith("_")})
        self.dtype = self.__numpy_dtype__ = dtype  # NumPy looks here
        self.__name__ = dtype.name
        self.__bases__ = (dtype.type,)  # and `issubclass` here
        self.__doc__ = f"The dtype {dtype}. Called, it converts a number, a sequence or an array."

    def __call__(self, value: Any = 0, imag: Any = None, /) -> Any:
        if imag is not None:
            return self.dtype.type(value, imag)
        if not creation.holds_arrays(value) and not np.ndim(value):
            return self.dtype.type(value)
        return as_scalar(creation.asarray(value, self.dtype))

    def __instancecheck__(self, x: Any) -> builtins.bool:
        return isinstance(x, _family(self.dtype.type))

    def __subclasscheck__(self, other: Any) -> builtins.bool:
        return issubclass(other, self.dtype.type)

    def __or__(self, other: Any) -> Any:
        return _family(self.dtype.type) | other

    __ror__ = __or__

    def __eq__(self, other: object) -> builtins.bool:
        return NotImplemented if other is None else self.dtype.__eq__(other)  # NumPy takes None for float64

    def __lt__(self, other: Any) -> builtins.bool:
        return self.dtype < other

    def __le__(self, other: Any) -> builtins.bool:
        return self.dtype <= other

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"fusile.{self.dtype}"

    def __str__(self) -> str:
        return str(self.dtype)


recipes.constant_types.add(ScalarType)

bool = bool_ = ScalarType(dt.bool_)
int8, int16, int32, int64 = map(ScalarType, dt.SIGNED)
uint8, uint16, uint32, uint64 = map(ScalarType, dt.UNSIGNED)
float16, bfloat16, float32, float64 = map(ScalarType, dt.FLOATS)
complex64, complex128 = map(ScalarType, dt.COMPLEX)

byte, short, intc, ubyte, ushort, uintc = int8, int16, int32, uint8, uint16, uint32
int_ = intp = long = longlong = int64
uint = uintp = ulong = ulonglong = uint64
half, single, double, csingle, cdouble = float16, float32, float64, complex64, complex128

generic, number, inexact = map(_family, (np.generic, np.number, np.inexact))
integer, signedinteger, unsignedinteger = map(_family, (np.integer, np.signedinteger, np.unsignedinteger))
floating, complexfloating = map(_family, (np.floating, np.complexfloating))
