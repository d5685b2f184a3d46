"""Products over shared axes. Each becomes one matmul, or a multiplication that fuses into its sum."""

from __future__ import annotations

import math
from typing import Any

from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.array import Array
from fusile._core.recipes import repeatable
from fusile._numpy import assignment, creation
from fusile._numpy.dtypes import result_type
from fusile._numpy.joining import stack
from fusile._numpy.products import matmul
from fusile._numpy.views import moveaxis, with_rank

__all__ = ["cross", "dot", "inner", "kron", "outer", "tensordot", "vdot", "vecdot", "vecmat"]


def _contracted(name: str, a: Array, b: Array, of_a: Any, of_b: Any) -> Array:
    left, right = arguments.as_axes(name, of_a, a.ndim), arguments.as_axes(name, of_b, b.ndim)
    shared = [a.shape[axis] for axis in left]
    if shared != [b.shape[axis] for axis in right]:
        raise ValueError(
            f"{name}: axes {left} of shape {a.shape} do not match axes {right} of shape {b.shape}"
        )
    count, length = len(shared), math.prod(shared)
    a, b = moveaxis(a, left, range(-count, 0)), moveaxis(b, right, range(count))
    rows, columns = a.shape[: a.ndim - count], b.shape[count:]
    if not rows and not columns:
        return matmul(a.reshape(length), b.reshape(length))
    product = a.reshape(math.prod(rows), length) @ b.reshape(length, math.prod(columns))
    return product.reshape(rows + columns)


@repeatable
def tensordot(a: Any, b: Any, /, axes: Any = 2) -> Array:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or over listed axes."""
    a, b = creation.operands("tensordot", a, b)
    of_a, of_b = axes if isinstance(axes, tuple | list) else (range(-axes, 0), range(axes))
    return _contracted("tensordot", a, b, of_a, of_b)


@repeatable
def dot(a: Any, b: Any, out: Array | None = None) -> Array:
    """The sum of products over the last axis of `a` and the second to last of `b`, or its only one."""
    a, b = creation.operands("dot", a, b)
    if not a.ndim or not b.ndim:
        product = a * b
    elif b.ndim <= 2 and a.shape[-1] == b.shape[0]:
        product = matmul(a, b)
    else:
        product = _contracted("dot", a, b, -1, max(b.ndim - 2, 0))
    return assignment.store_result("dot", out, product)


@repeatable
def inner(a: Any, b: Any, /) -> Array:
    """The sum of products over the last axes, with no conjugation."""
    a, b = creation.operands("inner", a, b)
    return _contracted("inner", a, b, -1, -1) if a.ndim and b.ndim else a * b


def summed_product(a: Array, b: Array, axes: Any) -> Array:
    """`(a * b).sum(axes)` as matmul computes it: in the common dtype, with half precision widened."""
    dtype = result_type(a, b)
    wide = dt.widened(dtype)
    products = a.astype(wide, copy=False) * b.astype(wide, copy=False)
    return (products.any(axes) if dtype is dt.bool_ else products.sum(axes, wide)).astype(dtype, copy=False)


@repeatable
def vdot(a: Any, b: Any, /) -> Array:
    """The dot product of the flattened arrays, with `a` conjugated."""
    a, b = creation.operands("vdot", a, b)
    if a.size != b.size:
        raise ValueError(f"vdot: shapes {a.shape} and {b.shape} differ in size")
    return summed_product(a.conj(), b.reshape(a.shape), None)


@repeatable
def vecdot(x1: Any, x2: Any, /, out: Array | None = None, *, axis: int = -1) -> Array:
    """Dot products along `axis`, with `x1` conjugated. The other axes broadcast."""
    a, b = (moveaxis(x, axis, -1) for x in creation.operands("vecdot", x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"vecdot: the vectors along axis {axis} have lengths {a.shape[-1]} and {b.shape[-1]}"
        )
    return assignment.store_result("vecdot", out, summed_product(a.conj(), b, -1))


def vecmat(x1: Any, x2: Any, /) -> Array:
    """Conjugated vectors (..., k) times matrices (..., k, n), which gives (..., n)."""
    v, a = creation.operands("vecmat", x1, x2)
    if v.ndim < 1 or a.ndim < 2:
        raise ValueError(f"vecmat: needs shapes (..., k) and (..., k, n), got {v.shape} and {a.shape}")
    return (v.conj()[..., None, :] @ a)[..., 0, :]


@repeatable
def outer(a: Any, b: Any, out: Array | None = None) -> Array:
    """The matrix of products of the flattened arrays."""
    a, b = creation.operands("outer", a, b)
    return assignment.store_result("outer", out, a.ravel()[:, None] * b.ravel())


def kron(a: Any, b: Any) -> Array:
    """The Kronecker product: a block `a[i, j] * b` for each element of `a`."""
    a, b = creation.operands("kron", a, b)
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    coarse = a.reshape([n for extent in a.shape for n in (extent, 1)])
    fine = b.reshape([n for extent in b.shape for n in (1, extent)])
    return (coarse * fine).reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


@repeatable
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    """The cross product of vectors of three components. `axis` stands for all three axes."""
    a, b = creation.operands("cross", a, b)
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = moveaxis(a, axisa, 0), moveaxis(b, axisb, 0)
    if (len(u), len(v)) != (3, 3):
        raise ValueError(
            f"cross: needs vectors of 3 components, got {len(u)} and {len(v)}. "
            "In the plane, use a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]."
        )
    return stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)
