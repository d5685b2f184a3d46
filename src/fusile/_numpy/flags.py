"""Questions about how an array lies in memory. None of them launches anything."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from fusile._core.array import SCALARS, Array, Mode
from fusile._fusion.graph import as_view
from fusile._fusion.layout import is_contiguous
from fusile._numpy import creation
from fusile._runtime import recorder

__all__ = ["isfortran", "may_share_memory", "require", "shares_memory"]

_LETTERS = {
    "C": "c_contiguous", "F": "f_contiguous", "O": "owndata", "W": "writeable", "A": "aligned",
    "X": "writebackifcopy",
}  # fmt: skip
_KEYS = _LETTERS | {name.upper(): name for name in _LETTERS.values()}
_KEYS |= {"CONTIGUOUS": "c_contiguous", "FORTRAN": "f_contiguous"}


class Flags:
    """As `numpy.ndarray.flags`: `x.flags.c_contiguous`, or `x.flags["C"]`. Only `writeable` can be set."""

    __slots__ = ("_array",)
    aligned, writebackifcopy = True, False

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def c_contiguous(self) -> bool:
        x = self._array
        return not x.size or is_contiguous(x.shape, as_view(x._value).strides)

    @property
    def f_contiguous(self) -> bool:
        x = self._array
        return not x.size or is_contiguous(x.shape[::-1], as_view(x._value).strides[::-1])

    contiguous, fortran = c_contiguous, f_contiguous

    @property
    def forc(self) -> bool:
        return self.c_contiguous or self.f_contiguous

    @property
    def fnc(self) -> bool:
        return self.f_contiguous and not self.c_contiguous

    @property
    def owndata(self) -> bool:
        return self._array.base is None

    @property
    def writeable(self) -> bool:
        return self._array._mode is Mode.WRITABLE

    @writeable.setter
    def writeable(self, allowed: bool) -> None:
        x = self._array
        if x._mode in SCALARS:
            raise ValueError("flags: those of a scalar cannot be set")
        if bool(allowed) is self.writeable:
            return
        if recorder.is_inside_jit():
            raise ValueError("flags: fs.jit cannot follow this change. Make it outside the function.")
        if allowed and (x._mode is not Mode.LOCKED or (x.base is not None and x.base._mode is Mode.LOCKED)):
            raise ValueError(f"flags: cannot make this array writeable: {x._mode.value}")
        x._mode = Mode.WRITABLE if allowed else Mode.LOCKED

    def __getitem__(self, key: str) -> bool:
        return getattr(self, _KEYS[key])

    def __setitem__(self, key: str, value: bool) -> None:
        setattr(self, _KEYS[key], value)

    def __repr__(self) -> str:
        return "".join(f"  {name.upper()} : {getattr(self, name)}\n" for name in _LETTERS.values())


def isfortran(a: Any) -> bool:
    """Whether the array is in Fortran's order, and not also in C's."""
    return a.flags.fnc


def require(a: Any, dtype: Any = None, requirements: Any = None) -> Array:
    """`a` as an array of `dtype` that has the flags in `requirements`, which may take a copy."""
    keys = [key.upper() for key in requirements or ()]
    names = {_KEYS[key] for key in keys if key not in ("E", "ENSUREARRAY")}
    if names >= {"c_contiguous", "f_contiguous"}:
        raise ValueError('require: cannot ask for both "C" and "F"')
    order = "F" if "f_contiguous" in names else "C" if "c_contiguous" in names else None
    x = creation.asarray(a, dtype, order)
    return x if all(getattr(x.flags, name) for name in names) else creation.asarray(x.copy(), order=order)


def may_share_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    """Whether the ranges of addresses of two arrays meet. With `max_work`, NumPy looks closer."""
    return np.may_share_memory(*_outlines(a, b), max_work)


def shares_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    """Whether two arrays have an element in common."""
    return np.shares_memory(*_outlines(a, b), max_work)


def _outlines(a: Any, b: Any) -> tuple[Any, Any]:
    """NumPy arrays that overlap as these two do. They point nowhere, and NumPy reads only their layouts."""
    if type(a) is not Array or type(b) is not Array:
        return ((), ()) if Array in (type(a), type(b)) else (a, b)
    first, second = as_view(a._value).base, as_view(b._value).base
    # Only memory that is shared with another library can be behind two nodes.
    both_shared = first.exposed and second.exposed and first.engine is second.engine
    if first is not second and not both_shared:
        return (), ()

    def outline(x: Array) -> Any:
        view = as_view(x._value)
        origin = view.base.memory.address if both_shared and view.base.memory else 0
        start = 4096 + origin + view.offset * x.itemsize  # NumPy refuses a null pointer
        layout = {"shape": x.shape, "strides": x.strides, "typestr": f"|V{x.itemsize}", "data": (start, True)}
        return np.asarray(SimpleNamespace(__array_interface__={**layout, "version": 3}))

    return outline(a), outline(b)
