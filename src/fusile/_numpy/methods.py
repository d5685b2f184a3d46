"""The attributes and methods of `numpy.ndarray`. Most stand for the functions of the same names."""

from __future__ import annotations

import operator
from typing import Any

import fusile
from fusile import _dtypes as dt
from fusile._backends.device_table import Device
from fusile._compiler import ops
from fusile._core import arguments
from fusile._core.arguments import Axes
from fusile._core.array import Array, attach
from fusile._numpy import (
    assignment,
    contractions,
    editing,
    elementwise,
    flattening,
    matrices,
    partitions,
    pointwise,
    reductions,
    reinterpretation,
    scans,
    searching,
    sorting,
    taking,
    ufuncs,
    views,
)
from fusile._numpy import casting as casts
from fusile._primitives.move import move

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


@attach
class Methods:
    @property
    def T(self: Any) -> Array:
        """A view with the axes reversed."""
        return views.transpose(self)

    @property
    def mT(self: Any) -> Array:
        """A view with the last two axes swapped."""
        return views.matrix_transpose(self)

    @property
    def real(self: Any) -> Array:
        """The real part. Of a complex array it is a copy, but the attribute can be assigned to."""
        return reinterpretation.part(ops.real, self) if self.dtype in dt.COMPLEX else self

    @real.setter
    def real(self: Any, value: Any) -> None:
        reinterpretation.assign_part(ops.real, self, value)

    @property
    def imag(self: Any) -> Array:
        """The imaginary part. It is a copy, but the attribute can be assigned to."""
        return reinterpretation.part(ops.imag, self)

    @imag.setter
    def imag(self: Any, value: Any) -> None:
        reinterpretation.assign_part(ops.imag, self, value)

    @property
    def flat(self: Any) -> flattening.FlatIterator:
        """The elements in C order, to iterate over, index or assign to."""
        return flattening.FlatIterator(self)

    @flat.setter
    def flat(self: Any, value: Any) -> None:
        self.flat[:] = value

    def astype(self: Any, dtype: Any, *, casting: str = "unsafe", copy: bool = True) -> Array:
        """The elements converted to `dtype`."""
        if casting != "unsafe":
            casts.check("astype", self.dtype, dt.canonical(dtype), casting)
        return elementwise.astype(self, dtype, copy=copy)

    def view(self: Any, dtype: Any = None) -> Array:
        """A view of the whole array. With another `dtype`, a read-only copy of its bytes as that dtype."""
        return reinterpretation.view(self, self.dtype if dtype is None else dt.canonical(dtype))

    def copy(self: Any) -> Array:
        """A copy in C order. It is made only when one of the two is written, or is asked for."""
        return elementwise.copy(self)

    def fill(self: Any, value: Any) -> None:
        """Sets every element."""
        assignment.assign(self, value)

    def to_device(self: Any, device: Device | str, /, *, stream: None = None) -> Array:
        """This array if it is on `device`, else a copy there."""
        if stream is not None:
            raise ValueError("to_device: stream= is not supported. Use `with fs.Stream():` around the call.")
        return move(self, arguments.engine_of(device))

    def reshape(self: Any, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        """The same elements in another shape: a view where strides allow."""
        return views.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def transpose(self: Any, *axes: Any) -> Array:
        """A view with the axes permuted, by default reversed."""
        return views.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self: Any, axis1: int, axis2: int, /) -> Array:
        """A view with two axes swapped."""
        return views.swapaxes(self, axis1, axis2)

    def squeeze(self: Any, axis: Axes = None) -> Array:
        """A view without the given axes of length 1, by default all of them."""
        return views.squeeze(self, axis)

    def ravel(self: Any, order: str = "C") -> Array:
        """The elements along one axis: a view if they are contiguous."""
        return views.ravel(self, order)

    def flatten(self: Any, order: str = "C") -> Array:
        """A copy of the elements along one axis."""
        return views.reshape(self, self.size, order, copy=True)

    def __array_namespace__(self: Any, *, api_version: str | None = None) -> Any:
        """The module `fusile`, which implements the Array API standard."""
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"api_version {api_version!r} is not one of {', '.join(API_VERSIONS)}")
        return fusile

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        x = self._only("round")
        return round(x.item()) if ndigits is None else x.round(ndigits)

    def __trunc__(self: Any) -> int:
        return int(self)

    def is_integer(self: Any) -> bool:
        """Whether a 0-d array holds a whole number. It waits for the device."""
        return float(self._only("is_integer")).is_integer()

    def round(self: Any, decimals: int = 0, out: Array | None = None) -> Array:
        """The elements rounded to `decimals` places. Halves go to the even digit."""
        return pointwise.round(self, decimals, out)

    def clip(self: Any, min: Any = None, max: Any = None, out: Array | None = None) -> Array:
        """The elements limited to an interval. Either bound may be None."""
        return pointwise.clip(self, min, max, out)

    def conj(self: Any) -> Array:
        """The complex conjugate. A real array gives itself."""
        return ufuncs.conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def dot(self: Any, other: Any, /, out: Array | None = None) -> Array:
        """The sum of products over the last axis of this array and the second to last of `other`."""
        return contractions.dot(self, other, out)

    def diagonal(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
        """A read-only view of a diagonal of two axes."""
        return matrices.diagonal(self, offset, axis1, axis2)

    def trace(
        self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Array | None = None
    ) -> Array:
        """The sum along a diagonal."""
        return matrices.trace(self, offset, axis1, axis2, dtype, out)

    def nonzero(self: Any) -> tuple[Array, ...]:
        """For each axis, the indices of the elements that are not zero. It waits for the device."""
        return searching.nonzero(self)

    def take(
        self, indices: Any, axis: int | None = None, out: Array | None = None, mode: str = "raise"
    ) -> Array:
        """The elements at `indices` along `axis`, or in the flattened array."""
        return taking.take(self, indices, axis=axis, out=out, mode=mode)

    def put(self: Any, indices: Any, values: Any, mode: str = "raise") -> None:
        """Writes `values` at `indices` of the flattened array."""
        taking.put(self, indices, values, mode=mode)

    def compress(self: Any, condition: Any, axis: int | None = None, out: Array | None = None) -> Array:
        """The slices along `axis` for which the vector `condition` is true."""
        return editing.compress(condition, self, axis, out)

    def choose(self: Any, choices: Any, out: Array | None = None, mode: str = "raise") -> Array:
        """At each place, the element of the choice that this array numbers."""
        return editing.choose(self, choices, out, mode)

    def repeat(self: Any, repeats: Any, axis: int | None = None) -> Array:
        """Each element along `axis`, or of the flattened array, `repeats` times in a row."""
        return taking.repeat(self, repeats, axis=axis)

    def cumsum(self: Any, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
        """The running sum along `axis`, or of the flattened array."""
        return scans.cumsum(self, axis, dtype, out)

    def cumprod(self: Any, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
        """The running product along `axis`, or of the flattened array."""
        return scans.cumprod(self, axis, dtype, out)

    def sort(self: Any, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """Sorts along `axis`, in place."""
        self[...] = sorting.sort(self, axis=operator.index(axis), kind=kind, stable=stable)

    def argsort(
        self: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
    ) -> Array:
        """The indices that would sort along `axis`."""
        return sorting.argsort(self, axis=axis, kind=kind, stable=stable)

    def partition(self: Any, kth: Any, axis: int = -1) -> None:
        """Moves no greater elements before position `kth` and no lesser ones after it, in place."""
        self[...] = partitions.partition(self, kth, operator.index(axis))

    def argpartition(self: Any, kth: Any, axis: int | None = -1) -> Array:
        """The indices that would `partition` the array."""
        return partitions.argpartition(self, kth, axis)

    def searchsorted(self: Any, v: Any, side: str = "left", sorter: Any = None) -> Array:
        """Where the values `v` would go in this sorted vector."""
        return searching.searchsorted(self, v, side=side, sorter=sorter)

    sum = reductions.sum
    prod = reductions.prod
    min = reductions.min
    max = reductions.max
    any = reductions.any
    all = reductions.all
    argmin = reductions.argmin
    argmax = reductions.argmax
    mean = reductions.mean
    var = reductions.var
    std = reductions.std
