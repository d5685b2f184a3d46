"""The methods of `numpy.ndarray` that stand for functions of the same names.

Most of those functions are built on top of this package, so a method finds its function as any Array API
program would: in the array's namespace.
"""

from __future__ import annotations

import operator
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusile._array.array import Array

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def _namespace() -> Any:
    return sys.modules["fusile"]


class Methods:
    __slots__ = ()

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        """The module `fusile`, which implements the Array API standard."""
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"api_version {api_version!r} is not one of {', '.join(API_VERSIONS)}")
        return _namespace()

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        x = self._only("round")
        return round(x.item()) if ndigits is None else x.round(ndigits)

    def __trunc__(self: Any) -> int:
        return int(self)

    def is_integer(self: Any) -> bool:
        """Whether a 0-d array holds a whole number. It waits for the device."""
        return float(self._only("is_integer")).is_integer()

    def round(self, decimals: int = 0, out: Array | None = None) -> Array:
        """The elements rounded to `decimals` places. Halves go to the even digit."""
        return _namespace().round(self, decimals, out)

    def clip(self, min: Any = None, max: Any = None, out: Array | None = None) -> Array:
        """The elements limited to an interval. Either bound may be None."""
        return _namespace().clip(self, min, max, out)

    def conj(self: Any) -> Array:
        """The complex conjugate. A real array gives itself."""
        return _namespace().conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def dot(self, other: Any, /, out: Array | None = None) -> Array:
        """The sum of products over the last axis of this array and the second to last of `other`."""
        return _namespace().dot(self, other, out)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
        """A read-only view of a diagonal of two axes."""
        return _namespace().diagonal(self, offset, axis1, axis2)

    def trace(
        self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Array | None = None
    ) -> Array:
        """The sum along a diagonal."""
        return _namespace().trace(self, offset, axis1, axis2, dtype, out)

    def nonzero(self) -> tuple[Array, ...]:
        """For each axis, the indices of the elements that are not zero. It waits for the device."""
        return _namespace().nonzero(self)

    def take(
        self, indices: Any, axis: int | None = None, out: Array | None = None, mode: str = "raise"
    ) -> Array:
        """The elements at `indices` along `axis`, or in the flattened array."""
        return _namespace().take(self, indices, axis=axis, out=out, mode=mode)

    def put(self, indices: Any, values: Any, mode: str = "raise") -> None:
        """Writes `values` at `indices` of the flattened array."""
        _namespace().put(self, indices, values, mode=mode)

    def compress(self, condition: Any, axis: int | None = None, out: Array | None = None) -> Array:
        """The slices along `axis` for which the vector `condition` is true."""
        return _namespace().compress(condition, self, axis, out)

    def choose(self, choices: Any, out: Array | None = None, mode: str = "raise") -> Array:
        """At each place, the element of the choice that this array numbers."""
        return _namespace().choose(self, choices, out, mode)

    def repeat(self, repeats: Any, axis: int | None = None) -> Array:
        """Each element along `axis`, or of the flattened array, `repeats` times in a row."""
        return _namespace().repeat(self, repeats, axis=axis)

    def cumsum(self, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
        """The running sum along `axis`, or of the flattened array."""
        return _namespace().cumsum(self, axis, dtype, out)

    def cumprod(self, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
        """The running product along `axis`, or of the flattened array."""
        return _namespace().cumprod(self, axis, dtype, out)

    def sort(self: Any, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """Sorts along `axis`, in place."""
        self[...] = _namespace().sort(self, axis=operator.index(axis), kind=kind, stable=stable)

    def argsort(self, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
        """The indices that would sort along `axis`."""
        return _namespace().argsort(self, axis=axis, kind=kind, stable=stable)

    def partition(self: Any, kth: Any, axis: int = -1) -> None:
        """Moves no greater elements before position `kth` and no lesser ones after it, in place."""
        self[...] = _namespace().partition(self, kth, operator.index(axis))

    def argpartition(self, kth: Any, axis: int | None = -1) -> Array:
        """The indices that would `partition` the array."""
        return _namespace().argpartition(self, kth, axis)

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Array:
        """Where the values `v` would go in this sorted vector."""
        return _namespace().searchsorted(self, v, side=side, sorter=sorter)
