"""The attributes and methods of `numpy.ndarray`. Most stand for the functions of the same names."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

import fusile
from fusile import _dtypes as dt
from fusile._backends.device_table import Device
from fusile._compiler import ops
from fusile._core import arguments
from fusile._core.array import Array, attach
from fusile._core.recipes import repeatable
from fusile._core.shortcuts import shortcut
from fusile._numpy import (
    assignment,
    contractions,
    creation,
    editing,
    elementwise,
    flattening,
    matrices,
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
from fusile._numpy.dtypes import check_cast
from fusile._numpy.flags import Flags
from fusile._primitives.move import move

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


@attach
class Methods:
    def __new__(cls, shape: Any, dtype: Any = None, *, order: str | None = None) -> Any:
        """As `fs.empty`. To make an array of data, use `fs.asarray`."""
        if dtype is None and isinstance(shape, list | np.ndarray | Array) and np.ndim(shape):
            raise TypeError(
                f"Array: with no dtype, a shape must be an integer or a tuple, not {type(shape).__name__}. "
                "To make an array of data, use fs.asarray."
            )
        return creation.empty(shape, dtype, order)

    @property
    @repeatable
    def T(self: Any) -> Array:
        """A view with the axes reversed."""
        return views.transpose(self)

    @property
    @repeatable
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

    @property
    def flags(self: Any) -> Flags:
        """How the elements lie, and whether they can be written."""
        return Flags(self)

    def setflags(self: Any, write: bool | None = None) -> None:
        """Sets `flags.writeable`. Views that exist already keep theirs."""
        if write is not None:
            self.flags.writeable = write

    def astype(
        self: Any, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True
    ) -> Array:
        """The elements converted to `dtype`."""
        if casting != "unsafe":
            check_cast("astype", self.dtype, dt.canonical(dtype), casting)
        result = elementwise.astype(self, dtype, copy=copy)
        return result if order == "K" else creation.asarray(result, order=order)

    def view(self: Any, dtype: Any = None) -> Array:
        """A view of the whole array. With another `dtype`, a read-only copy of its bytes as that dtype."""
        return reinterpretation.view(self, self.dtype if dtype is None else dt.canonical(dtype))

    def fill(self: Any, value: Any) -> None:
        """Sets every element."""
        assignment.assign(self, value)

    def to_device(self: Any, device: Device | str, /, *, stream: None = None) -> Array:
        """This array if it is on `device`, else a copy there."""
        if stream is not None:
            raise ValueError("to_device: stream= is not supported. Use `with fs.Stream():` around the call.")
        return move(self, arguments.engine_of(device))

    @shortcut("reshape", True)
    def reshape(self: Any, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        """The same elements in another shape: a view where strides allow."""
        return views.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    @repeatable
    def transpose(self: Any, *axes: Any) -> Array:
        """A view with the axes permuted, by default reversed."""
        return views.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self: Any, order: str = "C") -> Array:
        """A copy of the elements along one axis."""
        return views.reshape(self, self.size, order, copy=True)

    def __array_namespace__(self: Any, *, api_version: str | None = None) -> Any:
        """The module `fusile`, which implements the Array API standard."""
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"api_version {api_version!r} is not one of {', '.join(API_VERSIONS)}")
        return fusile

    def conj(self: Any) -> Array:
        """The complex conjugate. A real array gives itself."""
        return ufuncs.conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def put(self: Any, indices: Any, values: Any, mode: str = "raise") -> None:
        """Writes `values` at `indices` of the flattened array."""
        taking.put(self, indices, values, mode=mode)

    def compress(self: Any, condition: Any, axis: int | None = None, out: Array | None = None) -> Array:
        """The slices along `axis` for which the vector `condition` is true."""
        return editing.compress(condition, self, axis, out)

    @assignment.in_one_step
    def sort(self: Any, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """Sorts along `axis`, in place."""
        self[...] = sorting.sort(self, axis=operator.index(axis), kind=kind, stable=stable)

    @assignment.in_one_step
    def partition(self: Any, kth: Any, axis: int = -1) -> None:
        """Moves no greater elements before position `kth` and no lesser ones after it, in place."""
        self[...] = sorting.partition(self, kth, operator.index(axis))

    def searchsorted(self: Any, v: Any, side: str = "left", sorter: Any = None) -> Array:
        """Where the values `v` would go in this sorted vector."""
        return searching.searchsorted(self, v, side=side, sorter=sorter)

    # These are the functions themselves.
    sum, prod, min, max = reductions.sum, reductions.prod, reductions.min, reductions.max
    any, all, argmin, argmax = reductions.any, reductions.all, reductions.argmin, reductions.argmax
    mean, var, std = reductions.mean, reductions.var, reductions.std
    cumsum, cumprod = scans.cumsum, scans.cumprod
    argsort, argpartition = sorting.argsort, sorting.argpartition
    copy, round, clip = elementwise.copy, pointwise.round, pointwise.clip
    ravel, squeeze, swapaxes = views.ravel, views.squeeze, views.swapaxes
    dot, diagonal, trace = contractions.dot, matrices.diagonal, matrices.trace
    take, repeat, choose, nonzero = taking.take, taking.repeat, editing.choose, searching.nonzero
