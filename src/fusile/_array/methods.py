"""The methods of `numpy.ndarray` that stand for functions of the same names.

Most of those functions are built on top of this package, so a method finds its function as any Array API
program would: in the array's namespace.
"""

from __future__ import annotations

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
            raise ValueError(
                f"version {api_version!r} of the Array API is not among {', '.join(API_VERSIONS)}"
            )
        return _namespace()

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        x = self._only("round")
        return round(x.item()) if ndigits is None else x.round(ndigits)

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
