"""The methods that turn an array into a NumPy array, a number or text. They wait for the device."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import arguments, batching, taping, transfer
from fusile._core.array import SCALARS, Array, attach
from fusile._core.shortcuts import F, shortcut
from fusile._files import replacing
from fusile._numpy import joining, views


def _read_in_place(conversion: Any, integers_only: bool = False) -> Callable[[F], F]:
    return shortcut("read", (conversion, integers_only))


@attach
class Conversions:
    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot become a NumPy array without a copy")
        return np.asarray(transfer.read(self, "numpy.asarray"), dtype)

    @_read_in_place(None)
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

    def tobytes(self: Any, order: str = "C") -> bytes:
        """The elements' bytes, in the order "C" or "F"."""
        return transfer.read(
            self.T if arguments.is_fortran("tobytes", order) else self, "tobytes()"
        ).tobytes()

    def tofile(self: Any, fid: Any, /, sep: str = "", format: str = "%s") -> None:
        """Writes the elements in C order: their bytes, or with `sep` as text. `fs.fromfile` reads them."""
        host = transfer.read(self, "tofile()")
        with nullcontext(fid) if hasattr(fid, "write") else replacing(fid) as file:
            host.tofile(file, sep, format)

    @_read_in_place(bool)
    def __bool__(self: Any) -> bool:
        if self.size != 1:
            raise ValueError(
                f"the truth of an array of shape {self.shape} is ambiguous. Use .any() or .all()."
            )
        return bool(transfer.peek(self, "bool()"))

    @_read_in_place(int)
    def __int__(self: Any) -> int:
        return int(transfer.peek(self._only("int"), "int()").item())

    __trunc__ = __int__

    @_read_in_place(float)
    def __float__(self: Any) -> float:
        return float(transfer.read(self._only("float"), "float()").item())

    def __complex__(self: Any) -> complex:
        return complex(transfer.read(self._only("complex"), "complex()").item())

    @_read_in_place(None, integers_only=True)
    def __index__(self: Any) -> int:
        if self.shape or dt.kind(self.dtype) not in "iu":
            raise TypeError(f"only a 0-d integer array is an index, not {self.dtype} of shape {self.shape}")
        return operator.index(transfer.peek(self, "an index").item())

    def __hash__(self: Any) -> int:
        """That of the number, where NumPy would give a scalar."""
        if self._mode not in SCALARS:
            raise TypeError("unhashable type: 'fusile.Array'")
        return hash(transfer.peek(self, "hash()").item())

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        x = self._only("round")
        return round(x.item()) if ndigits is None else x.round(ndigits)

    def is_integer(self: Any) -> bool:
        """Whether a 0-d array holds a whole number. It waits for the device."""
        return float(self._only("is_integer")).is_integer()

    def _only(self: Any, name: str) -> Array:
        if self.shape:
            raise TypeError(
                f"{name}() needs a 0-d array, not one of shape {self.shape}. Use .item() or an index."
            )
        return self

    def __repr__(self: Any) -> str:
        if batching.is_member(self):
            return (
                f"Array(<member of a batch>, shape={self.shape}, dtype={self.dtype}, device='{self.device}')"
            )
        shown = self.size and self.size <= np.get_printoptions()["threshold"]
        shape = "" if shown or self.shape == (0,) else f", shape={self.shape}"
        return f"Array({_text(self, ', ', 'Array(')}{shape}, dtype={self.dtype}, device='{self.device}')"

    def __str__(self: Any) -> str:
        if batching.is_member(self):
            return repr(self)
        return _text(self, " ", "") if self.shape else str(transfer.peek(self, "printing")[()])

    def __format__(self: Any, spec: str) -> str:
        return format(transfer.peek(self, "printing")[()], spec) if spec else str(self)


def _text(x: Array, separator: str, prefix: str) -> str:
    """In NumPy's format. Of a large array only the edges that are shown are copied."""
    options: Any = np.get_printoptions()
    if x.size <= options["threshold"]:
        return np.array2string(transfer.peek(x, "printing"), separator=separator, prefix=prefix)

    # One element more than the edges is kept, for NumPy to replace with its ellipsis.
    edge, corners = options["edgeitems"], taping.detached(x)
    for axis, extent in enumerate(x.shape):
        if extent > 2 * edge + 1:
            ends = slice(edge + 1), slice(extent - edge, None)
            corners = joining.concat([views.along(corners, axis, end) for end in ends], axis)
    host = transfer.peek(corners, "printing")
    return np.array2string(host, separator=separator, prefix=prefix, threshold=0)
