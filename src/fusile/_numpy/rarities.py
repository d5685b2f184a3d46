"""NumPy's seldom used functions, which are loaded on first use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core import arguments, transfer
from fusile._core.array import Array
from fusile._numpy import creation, sorting, ufuncs, views
from fusile._primitives import checks


def apply_over_axes(func: Callable[[Array, int], Array], a: Any, axes: Any) -> Array:
    """Calls `func(a, axis)` for each of `axes` in turn, and puts back an axis that it drops."""
    x = creation.operand("apply_over_axes", a)
    for given in axes if np.ndim(axes) else [axes]:
        axis = arguments.as_axis("apply_over_axes", given, x.ndim)
        found = func(x, axis)
        if found.ndim not in (x.ndim, x.ndim - 1):
            raise ValueError(f"apply_over_axes: the function turned shape {x.shape} into {found.shape}")
        x = found if found.ndim == x.ndim else views.expand_dims(found, axis)
    return x


def asarray_chkfinite(a: Any, dtype: Any = None, order: str | None = None) -> Array:
    """`asarray`, or a `ValueError` for an infinity or a NaN. It waits for the device."""
    x = creation.asarray(a, dtype, order)
    message = "asarray_chkfinite: the array must not contain infinities or NaN"
    return checks.refusing(~ufuncs.isfinite(x), ValueError, message, x)


def mask_indices(n: int, mask_func: Callable[[Array, Any], Any], k: Any = 0) -> tuple[Array, ...]:
    """Where a function such as `triu` leaves an `n` by `n` matrix of ones nonzero. It waits."""
    return creation.operand("mask_indices", mask_func(creation.ones((n, n), dt.int64), k)).nonzero()


def sort_complex(a: Any) -> Array:
    """The elements as complex numbers, sorted along the last axis by real and then by imaginary part."""
    x = sorting.sort(creation.operand("sort_complex", a))
    return x if x.dtype in dt.COMPLEX else x.astype(dt.complex64 if x.dtype.char in "bhBH" else dt.complex128)


def common_type(*arrays: Any) -> Any:
    """NumPy's floating or complex scalar type that holds the elements of all the arrays."""
    return np.common_type(*[np.empty(0, x.dtype) for x in arrays])


def min_scalar_type(a: Any, /) -> dt.DType:
    """The smallest dtype that holds a number, which it waits for. An array with axes gives its own."""
    return (
        a.dtype
        if type(a) is Array and a.ndim
        else np.min_scalar_type(transfer.read_all(a, "min_scalar_type"))
    )


class broadcast:
    """The shape that arrays broadcast to, and an iterator over tuples of their elements."""

    def __init__(self, *arrays: Any) -> None:
        self._arrays = views.broadcast_arrays(*arrays)
        self.shape = self._arrays[0].shape if arrays else ()
        self.size, self.numiter = math.prod(self.shape), len(arrays)
        self.nd = self.ndim = len(self.shape)
        self.reset()

    def reset(self) -> None:
        """Goes back to the first elements."""
        self.index, self.iters = 0, tuple(iter(x.flat) for x in self._arrays)

    def __iter__(self) -> Iterator[tuple[Array, ...]]:
        return self

    def __next__(self) -> tuple[Array, ...]:
        if self.index == self.size:
            raise StopIteration
        self.index += 1
        return tuple(map(next, self.iters))
