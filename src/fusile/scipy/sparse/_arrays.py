"""The sparse array types. Each is a list of entries, and a format says only in what order they come.

As a tree, a sparse array has one leaf, its values.
"""

from __future__ import annotations

import importlib
import operator
from typing import Any, ClassVar, Self

import numpy as np

import fusile as fs
from fusile import _trees
from fusile._algorithms.sparse_rows import Integers
from fusile._backends.device_table import Device
from fusile._core import arguments
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._numpy import creation
from fusile._primitives import gather_scatter, sparse
from fusile._primitives.selection import Index, select
from fusile._primitives.sparse import Labels, labels
from fusile.scipy.sparse import _reading
from fusile.scipy.sparse._entries import Entries, joined, on_host, picks, placed, sums

__all__ = ["coo_array", "coo_matrix", "csc_array", "csc_matrix", "csr_array", "csr_matrix"]
__all__ += ["SparseArray", "issparse", "isspmatrix", "sparray", "spmatrix"]


class SparseArray:
    """The base of every format, as an array or as a matrix."""

    __array_ufunc__ = None  # so that NumPy's operators leave it to ours
    __hash__ = None  # type: ignore[assignment]

    format: ClassVar[str]
    ndim = 2

    data: Array
    _rows: Labels
    _columns: Labels

    def __init__(
        self, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, *, maxprint: Any = None
    ) -> None:
        name = type(self).__name__
        if isinstance(arg1, SparseArray):
            entries, source = arg1._entries, arg1.format
        else:
            entries = _reading.read(name, self.format, arg1, shape, dtype)
            source = self.format if isinstance(arg1, tuple) else getattr(arg1, "format", "dense")
        if shape is not None and _reading.as_shape(name, shape) != entries.shape:
            raise ValueError(f"{name}: shape is {shape}, but the matrix has shape {entries.shape}")
        values, self._rows, self._columns = (
            entries if source == self.format else _in_order(entries, self.format)
        )
        self.data = values.astype(values.dtype if dtype is None else dtype, copy=copy)

    @property
    def _entries(self) -> Entries:
        """`data` may have been replaced, as by `fs.to_numpy`."""
        values = creation.operand(type(self).__name__, self.data)
        if values.shape != (self.nnz,):
            raise ValueError(f"{type(self).__name__}: data has shape {values.shape}, for {self.nnz} entries")
        return Entries(values, self._rows, self._columns)

    def _like(self, entries: Entries, format: str | None = None) -> Any:
        """For entries that are in the order of the format."""
        return made(format or self.format, isinstance(self, spmatrix), entries)

    def _with_values(self, values: Array) -> Self:
        return self._like(self._entries.with_values(values))

    def _merged(self) -> Entries:
        return self._entries.T.merged().T if self.format == "csc" else self._entries.merged()

    def _result(self, entries: Entries) -> Any:
        """What an operation gives that finds new places."""
        format = "csc" if self.format == "csc" else "csr"
        return self._like(_in_order(entries, format), format)

    # Attributes

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self._rows.count, self._columns.count

    @property
    def nnz(self) -> int:
        """The number of stored values, zeros included."""
        return len(self._rows)

    size = nnz

    @property
    def dtype(self) -> DType:
        """The type of the values."""
        return self.data.dtype

    @property
    def device(self) -> Device:
        """Where the values live."""
        return self.data.device

    def __repr__(self) -> str:
        values = f"of {self.dtype} on {self.device}" if type(self.data) is Array else "that are on no device"
        return f"<{type(self).__name__} of shape {self.shape}, with {self.nnz} stored values {values}>"

    # Conversions

    def asformat(self, format: str | None, copy: bool = False) -> Any:
        """In the format "csr", "csc" or "coo"."""
        if format in (None, self.format):
            return self.copy() if copy else self
        values, *places = _in_order(self._entries, format)
        return self._like(Entries(values.copy(), *places), format)

    def tocsr(self, copy: bool = False) -> Any:
        """Compressed by rows."""
        return self.asformat("csr", copy)

    def tocsc(self, copy: bool = False) -> Any:
        """Compressed by columns."""
        return self.asformat("csc", copy)

    def tocoo(self, copy: bool = False) -> Any:
        """As triplets."""
        return self.asformat("coo", copy)

    def toarray(self) -> Array:
        """As a dense array."""
        entries, (height, width) = self._merged(), self.shape
        dense = fs.zeros_like(entries.values, shape=height * width)
        if entries.values.size:
            places = Index(0, labels(entries.places, dense.size).on(dense._value.engine), distinct=True)
            gather_scatter.assign(dense, select(dense.shape, [places], 0), entries.values)
        return dense.reshape(self.shape)

    todense = toarray

    def to_scipy(self) -> Any:
        """A copy on the host, as SciPy's class of the same name."""
        name = f"{self.format}_{'matrix' if isinstance(self, spmatrix) else 'array'}"
        theirs = getattr(importlib.import_module("scipy.sparse"), name)
        return theirs(fs.to_numpy(self._parts()), self.shape, copy=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._parts(), self.shape)

    def _parts(self: Any) -> tuple[Any, ...]:
        return (self.data, self.coords) if self.format == "coo" else (self.data, self.indices, self.indptr)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise TypeError(f"a {type(self).__name__} is not a dense array. Call .toarray(), or multiply with @.")

    def __bool__(self) -> bool:
        raise ValueError("the truth value of a sparse array is ambiguous")

    def __eq__(self, other: object) -> Any:
        raise TypeError("sparse arrays cannot be compared. Compare .toarray(), or abs(a - b).sum().")

    def copy(self) -> Self:
        """With values of its own."""
        return self._with_values(self.data.copy())

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> Self:
        """With the values converted, and then those at one place summed."""
        if dtype == self.dtype:
            return self.copy() if copy else self
        return self._like(self._with_values(self.data.astype(dtype, casting=casting))._merged())

    def transpose(self, axes: Any = None, copy: bool = False) -> Any:
        """It shares the values, so that of a CSR array is a CSC array."""
        if axes is not None and tuple(axes) != (1, 0):
            raise ValueError(f"transpose: a sparse array can only swap its axes, unlike {axes}")
        flipped = self._like(self._entries.T, {"csr": "csc", "csc": "csr"}.get(self.format))
        return flipped.copy() if copy else flipped

    @property
    def T(self) -> Any:
        """The transpose."""
        return self.transpose()

    def sum_duplicates(self) -> None:
        """Sorts the entries, and sums those at one place."""
        self.data, self._rows, self._columns = self._merged()

    def eliminate_zeros(self) -> None:
        """Drops the entries whose value is 0, which the host has to read."""
        kept = np.flatnonzero(on_host("eliminate_zeros", self.data != 0))
        self.data, self._rows, self._columns = self._entries.chosen(kept)

    # Arithmetic

    def conj(self, copy: bool = True) -> Self:
        """The complex conjugate."""
        return self._with_values(fs.conj(self.data))

    conjugate = conj

    def __neg__(self) -> Self:
        return self._with_values(-self.data)

    def __abs__(self) -> Any:
        entries = self._merged()
        return self._like(entries.with_values(abs(entries.values)))

    def power(self, n: Any) -> Any:
        """Each element to a positive power."""
        if np.ndim(n) or not n > 0:
            raise NotImplementedError("power: the exponent must be one positive number, so that zeros stay")
        entries = self._merged()
        return self._like(entries.with_values(entries.values**n))

    def multiply(self, other: Any) -> Any:
        """Element by element, with a sparse array of the same shape or a dense one that broadcasts to it."""
        if not is_any_sparse(other):
            return self._with_values(self.data * self._at_entries("multiply", other))
        left, right = self._entries.merged(), self._matching("multiply", other).merged()
        _, mine, theirs = np.intersect1d(left.places, right.places, True, return_indices=True)
        both = left.chosen(mine)
        return self._result(both.with_values(both.values * picks(right.values, theirs)))

    def __truediv__(self, other: Any) -> Any:
        if not arguments.is_operand(other):
            return NotImplemented
        return self._with_values(self.data / self._at_entries("divide", other))

    def __imul__(self, other: Any) -> Any:
        if is_any_sparse(other) or np.ndim(other):
            return NotImplemented
        self.data *= other
        return self

    def __itruediv__(self, other: Any) -> Any:
        if is_any_sparse(other) or np.ndim(other):
            return NotImplemented
        self.data /= other
        return self

    def __add__(self, other: Any) -> Any:
        if is_any_sparse(other):
            left, right = self._entries, self._matching("add", other)
            if left[1:] == right[1:] and self.format != "coo":
                return self._with_values(left.values + right.values)
            return self._result(joined([left, right], [(0, 0)] * 2, self.shape))
        if not arguments.is_operand(other):
            return NotImplemented
        if np.ndim(other):
            return self.toarray() + other
        if type(other) is Array or other != 0:
            raise NotImplementedError("adding a number would fill a sparse array. Call .toarray() first.")
        return self.copy()

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        if not is_any_sparse(other):
            return self.toarray() - other if np.ndim(other) else self + other
        dtype = fs.result_type(
            self.dtype, other.dtype
        )  # an unsigned one is negated only once it is wide enough
        return self + -other.astype(dtype, copy=False)

    def __rsub__(self, other: Any) -> Any:
        if is_any_sparse(other):
            return self._result(self._beside(other)) - self
        return other - self.toarray() if np.ndim(other) else -self + other

    def __matmul__(self, other: Any) -> Any:
        if is_any_sparse(other):
            right = self._beside(other)
            _check_product(self.shape, right.shape, self.shape[1], right.shape[0])
            return self._result(self._entries.times(right))
        if not arguments.is_operand(other):
            return NotImplemented
        entries = self._entries
        x = creation.operand("matmul", other, entries.values._value.engine)
        _check_product(self.shape, x.shape, self.shape[1], *x.shape[:1])
        return _times(entries, x)

    def __rmatmul__(self, other: Any) -> Any:
        if not arguments.is_operand(other):
            return NotImplemented
        entries = self._entries
        x = creation.operand("matmul", other, entries.values._value.engine)
        _check_product(x.shape, self.shape, self.shape[0], *x.shape[-1:])
        return _times(entries.T, x.T).T.copy()

    def dot(self, other: Any) -> Any:
        """The matrix product, or the product with a number."""
        return self @ other if is_any_sparse(other) or np.ndim(other) else self * other

    def _beside(self, other: Any) -> Entries:
        """The entries of a sparse operand, which may be SciPy's."""
        with fs.default_device(self.device):
            return entries_of(other)

    def _matching(self, name: str, other: Any) -> Entries:
        if other.shape != self.shape:
            raise ValueError(f"{name}: inconsistent shapes {self.shape} and {other.shape}")
        return self._beside(other)

    def _at_entries(self, name: str, dense: Any) -> Any:
        """A number, or the elements of a dense operand at the places of the entries."""
        if not np.ndim(dense):
            return dense
        x = fs.atleast_2d(creation.operand(name, dense, self.data._value.engine))
        if x.ndim > 2 or any(
            mine not in (1, theirs) for mine, theirs in zip(x.shape, self.shape, strict=True)
        ):
            raise ValueError(f"{name}: shape {np.shape(dense)} does not broadcast to {self.shape}")
        if 1 not in x.shape:
            return picks(x.reshape(-1), self._entries.places)
        by = self._columns if x.shape[0] == 1 else self._rows
        return x[0, 0] if x.size == 1 else sparse.picked(x.reshape(-1, 1), by)[:, 0]

    # Sums and parts

    def sum(self, axis: int | tuple[int, ...] | None = None, dtype: Any = None) -> Array:
        """Of all elements, or along an axis. A `spmatrix` keeps that axis, with an extent of 1."""
        values = self._entries.values
        if (axis := _one_axis("sum", axis)) is None:
            return values.sum(dtype=dtype)
        wide = values.astype(np.zeros(0, values.dtype).sum(dtype=dtype).dtype, copy=False)
        total = sums(wide, self._rows if axis else self._columns)
        return fs.expand_dims(total, axis) if isinstance(self, spmatrix) else total

    def mean(self, axis: int | tuple[int, ...] | None = None, dtype: Any = None) -> Array:
        """Of all elements, zeros included, or along an axis."""
        axis = _one_axis("mean", axis)
        mean = self.sum(axis) / (self.shape[0] * self.shape[1] if axis is None else self.shape[axis])
        return mean if dtype is None else mean.astype(dtype)

    def diagonal(self, k: int = 0) -> Array:
        """The elements `[i, i + k]`, as a dense array."""
        (height, width), (values, rows, columns) = self.shape, self._entries
        length = max(min(height + min(k, 0), width - max(k, 0)), 0)
        which = np.flatnonzero(columns.numbers - rows.numbers == k)
        return sums(picks(values, which), labels((columns if k < 0 else rows).numbers[which], length))

    def trace(self, offset: int = 0) -> Array:
        """The sum along a diagonal."""
        return self.diagonal(offset).sum()

    def __getitem__(self, key: Any) -> Any:
        """An element, or the submatrix that slices and at most one list or mask choose."""
        keys = (*key, slice(None))[: max(len(key), 2)] if isinstance(key, tuple) else (key, slice(None))
        if len(keys) != 2:
            raise IndexError(f"a sparse array takes two indices, not {len(keys)}")
        keys = tuple(each if isinstance(each, slice) else _positions(each) for each in keys)
        rows, columns = (np.arange(extent)[each] for extent, each in zip(self.shape, keys, strict=True))
        lists = sum(not isinstance(each, slice) and each.ndim > 0 for each in keys)
        ranks = sorted([rows.ndim, columns.ndim])
        if ranks[1] > 1 or lists > 1 or (ranks == [0, 1] and isinstance(self, sparray)):
            raise NotImplementedError(
                "a part of a sparse array must have two axes. Write a[[i], :] for a row, "
                "and a[rows][:, columns] for a submatrix."
            )
        part = self._entries.of_rows(rows.reshape(-1)).T.of_rows(columns.reshape(-1)).T
        return part.values.sum(dtype=self.dtype) if ranks == [0, 0] else self._result(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(
            f"{type(self).__name__} does not support item assignment. Write to its data, "
            "or build the matrix with SciPy and convert it."
        )


class sparray(SparseArray):
    """The base of the sparse arrays, for which `*` and `**` work element by element."""

    def __mul__(self, other: Any) -> Any:
        return self.multiply(other) if is_any_sparse(other) or arguments.is_operand(other) else NotImplemented

    __rmul__ = __mul__
    __pow__ = SparseArray.power


class spmatrix(SparseArray):
    """The base of the sparse matrices, for which `*` and `**` are matrix products."""

    def __mul__(self, other: Any) -> Any:
        return self.multiply(other) if _is_number(other) else self.__matmul__(other)

    def __rmul__(self, other: Any) -> Any:
        return self.multiply(other) if _is_number(other) else self.__rmatmul__(other)

    def __pow__(self, n: int) -> Any:
        if operator.index(n) < 0 or self.shape[0] != self.shape[1]:
            raise ValueError(f"a matrix of shape {self.shape} cannot be raised to the power {n}")
        if n == 0:
            diagonal, ones = np.arange(self.shape[0]), fs.ones(self.shape[0], self.dtype, device=self.device)
            return self._result(placed(ones, diagonal, diagonal, self.shape))
        return self.copy() if n == 1 else self ** (n - 1) @ self


class _Csr(SparseArray):
    format = "csr"

    @property
    def indices(self) -> Integers:
        """The column of each entry, as a read-only NumPy array."""
        return self._columns.numbers

    @property
    def indptr(self) -> Integers:
        """Where each row's entries start, and where the last end, as a read-only NumPy array."""
        return self._rows.starts


class _Csc(SparseArray):
    format = "csc"

    @property
    def indices(self) -> Integers:
        """The row of each entry, as a read-only NumPy array."""
        return self._rows.numbers

    @property
    def indptr(self) -> Integers:
        """Where each column's entries start, and where the last end, as a read-only NumPy array."""
        return self._columns.starts


class _Coo(SparseArray):
    format = "coo"

    @property
    def row(self) -> Integers:
        """The row of each entry, as a read-only NumPy array."""
        return self._rows.numbers

    @property
    def col(self) -> Integers:
        """The column of each entry, as a read-only NumPy array."""
        return self._columns.numbers

    @property
    def coords(self) -> tuple[Integers, Integers]:
        """`row` and `col`."""
        return self.row, self.col


class csr_array(_Csr, sparray):
    """Compressed by rows. Takes any matrix, `(data, (row, col))`, `(data, indices, indptr)` or a shape."""


class csc_array(_Csc, sparray):
    """Compressed by columns. Takes any matrix, `(data, (row, col))`, `(data, indices, indptr)` or a shape."""


class coo_array(_Coo, sparray):
    """Triplets in any order, which may share places. Takes any matrix, `(data, (row, col))` or a shape."""


class csr_matrix(_Csr, spmatrix):
    """`csr_array` with the operators of `spmatrix`."""


class csc_matrix(_Csc, spmatrix):
    """`csc_array` with the operators of `spmatrix`."""


class coo_matrix(_Coo, spmatrix):
    """`coo_array` with the operators of `spmatrix`."""


_CLASSES = {"csr": (csr_array, csr_matrix), "csc": (csc_array, csc_matrix), "coo": (coo_array, coo_matrix)}


def issparse(x: Any) -> bool:
    """Whether `x` is one of these sparse arrays or matrices."""
    return isinstance(x, SparseArray)


def isspmatrix(x: Any) -> bool:
    """Whether `x` is one of these sparse matrices."""
    return isinstance(x, spmatrix)


def is_any_sparse(x: Any) -> bool:
    return isinstance(x, SparseArray) or _reading.is_scipys(x)


def entries_of(matrix: Any) -> Entries:
    return (matrix if isinstance(matrix, SparseArray) else coo_array(matrix))._entries


def made(format: str, is_matrix: bool, entries: Entries) -> Any:
    if format not in _CLASSES:
        raise ValueError(f"the format {format!r} is not supported. The formats are {', '.join(_CLASSES)}.")
    return _join(_CLASSES[format][is_matrix], entries[1:], [entries.values])


def _in_order(entries: Entries, format: str) -> Entries:
    return entries.merged() if format == "csr" else entries.T.merged().T if format == "csc" else entries


def _one_axis(name: str, axis: int | tuple[int, ...] | None) -> int | None:
    """None stands for both."""
    axes = arguments.as_axes(name, axis, 2)
    if not axes:
        raise ValueError(f"{name}: a sparse array needs at least one axis")
    return None if len(axes) == 2 else axes[0]


def _positions(key: Any) -> Any:
    found = on_host("indexing", key)
    return found if found.size or found.dtype.kind == "b" else found.astype(np.int64)


def _is_number(x: Any) -> bool:
    return arguments.is_operand(x) and not np.ndim(x)


def _check_product(
    left: tuple[int, ...], right: tuple[int, ...], ours: int, theirs: int | None = None
) -> None:
    if theirs is None or len(left) + len(right) > 4:
        raise ValueError(
            f"matmul: cannot multiply {left} by {right}: the dense operand must have 1 or 2 axes"
        )
    if ours != theirs:
        raise ValueError(f"matmul: dimension mismatch: cannot multiply {left} by {right}")


def _times(entries: Entries, x: Array) -> Array:
    return sparse.product(*entries, x) if x.ndim == 2 else sparse.product(*entries, x[:, None])[:, 0]


def _join(cls: Any, places: tuple[Labels, ...], values: list[Any]) -> Any:
    matrix = object.__new__(cls)
    (matrix._rows, matrix._columns), (matrix.data,) = places, values
    return matrix


def _leaf_names(cls: type, places: tuple[Labels, ...], count: int) -> list[str]:
    """The name depends on the places, so that neither `tree.map` nor a checkpoint pairs values of others."""
    return ["data_" + "".join(each.digest[:4].hex() for each in places)]


_trees.register(SparseArray, _trees.Kind(lambda x: ([x.data], (x._rows, x._columns)), _join, _leaf_names))
