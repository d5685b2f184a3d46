"""Norms, and the measures of a matrix that follow from its singular values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

import fusile as fs
from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._core.elementwise import abs_squared
from fusile._core.recipes import repeatable
from fusile._core.views import as_scalar
from fusile._fusion.layout import Shape
from fusile._numpy import creation
from fusile._primitives.linalg.notation import identity
from fusile._primitives.linalg.svd import is_significant, svdvals
from fusile.linalg._decompositions import svd
from fusile.linalg._matrices import matrices, squares
from fusile.linalg._systems import as_tolerance, default_tolerance, inv, slogdet

__all__ = ["cond", "matrix_norm", "matrix_rank", "norm", "vector_norm"]


@repeatable
def vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, with the limits of that for `ord` 0, inf and -inf."""
    x, dtype = _widened("vector_norm", x)
    axes = arguments.as_axes("vector_norm", axis, x.ndim)
    return _of_vectors(x, 2 if ord is None else ord, axes, keepdims).astype(dtype, copy=False)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """A norm of the last two axes. `ord` is "fro", "nuc", or 1, 2 or inf with either sign."""
    return norm(x, ord, (-2, -1), keepdims)


def norm(x: Any, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """`vector_norm` over one axis or `matrix_norm` over two. By default, the 2-norm of all elements."""
    return (_euclidean_norm if ord is None else _norm)(x, ord, axis, keepdims)


def _norm(x: Any, ord: float | str | None, axis: Axes, keepdims: bool) -> Array:
    x, dtype = _widened("norm", x)
    axes = arguments.as_axes("norm", axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        result = _of_vectors(x, 2 if ord is None else ord, axes, keepdims)
    elif len(axes) == 2:
        result = _of_matrices(fs.moveaxis(x, axes, (-2, -1)), ord)
        result = fs.expand_dims(result, axes) if keepdims else result
    else:
        raise ValueError(f"norm: needs one axis or two, got axes {axes} of shape {x.shape}")
    return result.astype(dtype, copy=False)


_euclidean_norm = repeatable(_norm)  # others may take singular values, which wait for success


def _widened(name: str, x: Any) -> tuple[Array, dt.DType]:
    """The argument in the precision of the work, and the dtype of its norm."""
    found = creation.operand(name, x)
    dtype = dt.inexact(found.dtype)
    return found.astype(dt.widened(dtype), copy=False), dt.real_part(dtype)


def _of_vectors(x: Array, order: float | str, axes: Shape, keepdims: bool = False) -> Array:
    if isinstance(order, str):
        raise ValueError(f"norm: the order {order!r} is for matrices. That of a vector is a number.")
    order = float(order)
    if order == -math.inf:
        return abs(x).min(axes, keepdims=keepdims)
    if order == math.inf and all(x.shape[axis] for axis in axes):
        return abs(x).max(axes, keepdims=keepdims)
    if order in (1, math.inf):
        return abs(x).sum(axes, keepdims=keepdims)
    if order == 0:
        return (x != 0).sum(axes, dt.real_part(x.dtype), keepdims=keepdims)
    powers = abs_squared(x) if order == 2 else abs(x) ** order
    total = powers.sum(axes, keepdims=keepdims)
    root = total ** (1 / order)
    return as_scalar(fs.where(total == 0, 0, root)) if order > 0 else root  # the slope at 0 is 0, not NaN


def _of_matrices(x: Array, order: float | str | None) -> Array:
    if order in (None, "fro", "f"):
        return _of_vectors(x, 2, (-2, -1))
    if order == "nuc":
        return svdvals(x).sum(-1)
    if isinstance(order, str) or abs(order or 0) not in (1, 2, math.inf):
        raise ValueError(
            f'norm: the order of a matrix is "fro", "nuc", 1, 2 or inf, of either sign, not {order!r}'
        )
    assert order is not None
    sizes = svdvals(x) if abs(order) == 2 else abs(x).sum(-2 if abs(order) == 1 else -1)
    return _of_vectors(sizes, math.copysign(math.inf, order), (-1,))


def cond(x: Any, p: float | str | None = None) -> Array:
    """The condition number in the matrix norm `p`, by default 2. That of a singular matrix is inf."""
    a = matrices("cond", x)
    if 0 in a.shape[-2:]:
        raise LinAlgError(f"cond: matrices of shape {a.shape} have no elements")
    if p in (None, 2, -2):
        s = svdvals(a)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
        return as_scalar(fs.where(fs.isnan(ratio), math.inf, ratio))
    singular = slogdet(squares("cond", a)).sign == 0
    inverse = inv(fs.where(singular[..., None, None], identity(a, *a.shape[-2:]), a))
    product = _of_matrices(a, p) * _of_matrices(inverse, p)
    return as_scalar(fs.where(singular & ~fs.isnan(product), math.inf, product))


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    """How many singular values exceed `tol`, or else `rtol` times the largest.

    By default `rtol` is the longer side times the dtype's epsilon.
    """
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank: pass tol or rtol, not both")
    a = creation.operand("matrix_rank", A)
    if a.ndim < 2:
        return as_scalar((a != 0).any().astype(dt.int64))
    a = fs.stop_gradient(matrices("matrix_rank", a))
    s = svd(a, compute_uv=False, hermitian=hermitian)
    if tol is None:
        return is_significant(s, as_tolerance(default_tolerance(a) if rtol is None else rtol, a)).sum(-1)
    return (s > (tol if np.isscalar(tol) else creation.operands("matrix_rank", s, tol)[1][..., None])).sum(-1)
