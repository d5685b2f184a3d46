"""Linear maps that are given by what they do to a vector.

An operator is a tree of its attributes. Those that are made of others hold them in partials, which are trees
too, so that the arrays of all move and differentiate.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

import fusile as fs
from fusile import _dtypes as dt
from fusile import _trees
from fusile._core import arguments
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._numpy import creation
from fusile.scipy.sparse._arrays import csr_array, is_any_sparse, issparse
from fusile.scipy.sparse._reading import as_shape

__all__ = ["LinearOperator", "aslinearoperator"]

Map: TypeAlias = Callable[[Array], Any]


class LinearOperator:
    """A matrix that is known by its products. `rmatvec` and `rmatmat` multiply by its conjugate transpose.

    A subclass defines `_matvec` or `_matmat`, and calls `super().__init__(dtype, shape)`.
    """

    __array_ufunc__ = None
    ndim = 2

    def __init__(
        self,
        shape: Any,
        matvec: Any = None,
        rmatvec: Map | None = None,
        matmat: Map | None = None,
        dtype: Any = None,
        rmatmat: Map | None = None,
    ) -> None:
        if isinstance(matvec, tuple | list):
            dtype, shape, matvec = shape, matvec, None
        self.shape = as_shape("LinearOperator", shape)
        if dtype is not None:
            self.dtype = dt.canonical(dtype)
        given = {"_matvec": matvec, "_rmatvec": rmatvec, "_matmat": matmat, "_rmatmat": rmatmat}
        vars(self).update({name: function for name, function in given.items() if function is not None})
        if not self._has("_matvec") and not self._has("_matmat"):
            raise TypeError("LinearOperator: matvec is missing")

    def _has(self, method: str) -> bool:
        return method in vars(self) or getattr(type(self), method) is not getattr(LinearOperator, method)

    @cached_property
    def dtype(self) -> DType:
        """If it was not given, that of the product with a vector of int8."""
        return self.matvec(fs.zeros(self.shape[1], dt.int8)).dtype

    def _matvec(self, x: Array) -> Any:
        return self._matmat(x.reshape(-1, 1))

    def _matmat(self, X: Array) -> Any:
        return fs.stack([self.matvec(column) for column in X.T], axis=1)

    def _rmatvec(self, x: Array) -> Any:
        if self._has("_rmatmat"):
            return self._rmatmat(x.reshape(-1, 1))
        if self._has("_adjoint"):
            return self._adjoint().matvec(x)
        raise NotImplementedError("LinearOperator: rmatvec is not defined")

    def _rmatmat(self, X: Array) -> Any:
        return fs.stack([self.rmatvec(column) for column in X.T], axis=1)

    def _adjoint(self) -> LinearOperator:
        return _made_of(self.shape[::-1], _adjoint_times, _times, self)

    def matvec(self, x: Any) -> Array:
        """The product with a vector or with one column."""
        return _applied("matvec", self._matvec, self.shape, x)

    def rmatvec(self, x: Any) -> Array:
        """That of the conjugate transpose."""
        return _applied("rmatvec", self._rmatvec, self.shape[::-1], x)

    def matmat(self, X: Any) -> Array:
        """The product with a dense matrix."""
        return _applied("matmat", self._matmat, self.shape, X)

    def rmatmat(self, X: Any) -> Array:
        """That of the conjugate transpose."""
        return _applied("rmatmat", self._rmatmat, self.shape[::-1], X)

    def adjoint(self) -> LinearOperator:
        """The conjugate transpose."""
        return self._adjoint()

    def transpose(self) -> LinearOperator:
        """The transpose."""
        return _made_of(self.shape[::-1], _transposed_times, _conjugate_times, self)

    H, T = property(adjoint), property(transpose)

    def dot(self, x: Any) -> Any:
        """The product with an array, which is an array, or with an operator or a number, which is none."""
        if isinstance(x, LinearOperator) or is_any_sparse(x):
            if x.shape[0] != self.shape[1]:
                raise ValueError(f"LinearOperator: cannot multiply {self.shape} by {x.shape}")
            return _made_of((self.shape[0], x.shape[1]), _chain, _adjoint_chain, self, aslinearoperator(x))
        return _times(self, x) if np.ndim(x) else _made_of(self.shape, _scaled, _adjoint_scaled, self, x)

    __call__ = __mul__ = __matmul__ = dot

    def __rmul__(self, x: Any) -> Any:
        if is_any_sparse(x):
            return aslinearoperator(x) @ self
        return _transposed_times(self, fs.transpose(x)).T if np.ndim(x) else self.dot(x)

    __rmatmul__ = __rmul__

    def __truediv__(self, x: Any) -> Any:
        return NotImplemented if np.ndim(x) or not arguments.is_operand(x) else self.dot(1 / x)

    def __neg__(self) -> LinearOperator:
        return self.dot(-1)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, LinearOperator):
            return NotImplemented
        if other.shape != self.shape:
            raise ValueError(f"LinearOperator: cannot add {self.shape} and {other.shape}")
        return _made_of(self.shape, _sum, _adjoint_sum, self, other)

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, LinearOperator) else NotImplemented

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of shape {self.shape}>"


def aslinearoperator(A: Any) -> LinearOperator:
    """From a sparse or a dense matrix, or from anything that has `shape` and `matvec`."""
    if isinstance(A, LinearOperator):
        return A
    if hasattr(A, "matvec"):
        return LinearOperator(A.shape, A.matvec, getattr(A, "rmatvec", None), dtype=getattr(A, "dtype", None))
    matrix = as_matrix("aslinearoperator", A)
    made = _made_of(matrix.shape, operator.matmul, _adjoint_of_matrix, matrix)
    made.dtype = matrix.dtype
    return made


def as_matrix(name: str, A: Any) -> Any:
    if is_any_sparse(A):
        return A if issparse(A) else csr_array(A)
    if not hasattr(A, "shape"):
        raise TypeError(f"{name}: a {type(A).__name__} is neither a matrix nor a LinearOperator")
    if len(A.shape) > 2:
        raise ValueError(f"{name}: a matrix has two axes, not shape {A.shape}")
    return fs.atleast_2d(creation.operand(name, A))


def conjugate(x: Any) -> Array:
    """A real array is not copied."""
    return x if type(x) is Array and x.dtype.kind != "c" else fs.conj(x)


def _applied(name: str, function: Map, shape: tuple[int, int], given: Any) -> Array:
    x, (height, width) = creation.operand(name, given), shape
    if x.shape[:1] != (width,) or not (x.ndim == 2 if name.endswith("mat") else x.shape[1:] in ((), (1,))):
        raise ValueError(f"{name}: dimension mismatch: cannot multiply {shape} by {x.shape}")
    y = creation.operand(name, function(x), x._value.engine)
    if y.size * width != x.size * height:
        raise ValueError(f"{name}: an operator of shape {shape} gave shape {y.shape} for {x.shape}")
    return y.reshape(height, *x.shape[1:])


def _made_of(
    shape: Any, times: Callable[..., Any], adjoint: Callable[..., Any], *parts: Any
) -> LinearOperator:
    forward, backward = partial(times, *parts), partial(adjoint, *parts)
    return LinearOperator(shape, forward, backward, forward, rmatmat=backward)


def _times(A: LinearOperator, x: Any) -> Array:
    return A.matvec(x) if np.shape(x)[1:] in ((), (1,)) else A.matmat(x)


def _adjoint_times(A: LinearOperator, x: Any) -> Array:
    return A.rmatvec(x) if np.shape(x)[1:] in ((), (1,)) else A.rmatmat(x)


def _transposed_times(A: LinearOperator, x: Array) -> Array:
    return conjugate(_adjoint_times(A, conjugate(x)))


def _conjugate_times(A: LinearOperator, x: Array) -> Array:
    return conjugate(_times(A, conjugate(x)))


def _adjoint_of_matrix(matrix: Any, x: Array) -> Array:
    return conjugate(matrix.T @ conjugate(x))


def _chain(A: LinearOperator, B: LinearOperator, x: Array) -> Array:
    return _times(A, _times(B, x))


def _adjoint_chain(A: LinearOperator, B: LinearOperator, x: Array) -> Array:
    return _adjoint_times(B, _adjoint_times(A, x))


def _sum(A: LinearOperator, B: LinearOperator, x: Array) -> Array:
    return _times(A, x) + _times(B, x)


def _adjoint_sum(A: LinearOperator, B: LinearOperator, x: Array) -> Array:
    return _adjoint_times(A, x) + _adjoint_times(B, x)


def _scaled(A: LinearOperator, factor: Any, x: Array) -> Array:
    return factor * _times(A, x)


def _adjoint_scaled(A: LinearOperator, factor: Any, x: Array) -> Array:
    return factor.conjugate() * _adjoint_times(A, x)


def _split(A: LinearOperator) -> tuple[list[Any], Any]:
    children = dict(vars(A))
    fixed = tuple((name, children.pop(name)) for name in ("shape", "dtype") if name in children)
    return list(children.values()), (tuple(children), fixed)


def _join(cls: Any, data: Any, children: list[Any]) -> LinearOperator:
    A = object.__new__(cls)
    vars(A).update([*data[1], *zip(data[0], children, strict=True)])
    return A


_trees.register(LinearOperator, _trees.Kind(_split, _join, lambda cls, data, count: data[0]))
