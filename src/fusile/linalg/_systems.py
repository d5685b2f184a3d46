"""Linear systems, inverses and determinants."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

import fusile as fs
from fusile._compiler import ops
from fusile._core import arguments, taping
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype
from fusile._core.primitive import bind
from fusile._core.views import as_scalar, repeated
from fusile._numpy import creation
from fusile._primitives import checks
from fusile._primitives.linalg import lu, svd
from fusile._primitives.linalg.notation import adjoint, from_lower
from fusile.linalg._matrices import check_square, inexact, matrices, squares

__all__ = ["SlogdetResult", "det", "inv", "lstsq", "pinv", "slogdet", "solve", "tensorinv", "tensorsolve"]

_UNSET: Any = object()


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def solve(a: Any, b: Any) -> Array:
    """The x with `a @ x == b`. A 1-d `b` is a vector. A singular matrix raises `LinAlgError`."""
    a, b = _promoted("solve", a, b)
    check_square("solve", a)
    if b.ndim == 0 or b.shape[-2:][0] != a.shape[-1]:
        raise ValueError(
            f"solve: matrices of shape {a.shape} need a right side of shape ({a.shape[-1]},) or "
            f"(..., {a.shape[-1]}, k), got {b.shape}. For a stack of vectors pass b[..., None]."
        )
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    if a.ndim == 2 and b.ndim > 2:  # one factorization serves every right side
        sides = fs.moveaxis(b, -2, 0)
        x = lu.solve(a, sides.reshape(len(a), math.prod(sides.shape[1:])))
        return fs.moveaxis(x.reshape(sides.shape), 0, -2).copy()
    if a.shape[:-2] != b.shape[:-2]:
        batch = arguments.broadcast("solve, in the batch axes", a.shape[:-2], b.shape[:-2])
        a, b = [fs.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)]
    return lu.solve(a, b)


def inv(a: Any) -> Array:
    """The inverse. A singular matrix raises `LinAlgError`."""
    return lu.inverse(squares("inv", a))


def det(a: Any) -> Array:
    """The determinant."""
    return as_scalar(bind(lu.det, squares("det", a)))


def slogdet(a: Any) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its magnitude: 0 and -inf for a singular matrix."""
    return SlogdetResult(*map(as_scalar, bind(lu.slogdet, squares("slogdet", a))))


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Array:
    """The pseudo-inverse. Singular values up to `rtol` (or `rcond`) times the largest count as zero.

    That is 1e-15 by default, and for `rtol=None` the longer side times the dtype's epsilon.
    """
    x = from_lower(squares("pinv", a)) if hermitian else matrices("pinv", a)
    if rcond is not None and rtol is not _UNSET:
        raise ValueError("pinv: rcond and rtol are the same thing. Pass one of them.")
    if rcond is None:
        rcond = 1e-15 if rtol is _UNSET else default_tolerance(x) if rtol is None else rtol
    tolerance = as_tolerance(rcond, x)
    batch = arguments.broadcast("pinv, in the batch axes", x.shape[:-2], tolerance.shape)
    return bind(svd.pinv, repeated(x, batch + x.shape[-2:]), repeated(tolerance, batch))


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The least x that minimizes `norm(b - a @ x)`, the squared residuals, the rank and the singular values.

    The residuals are empty unless `a` is tall and of full rank.
    """
    a, b = _promoted("lstsq", a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise LinAlgError(f"lstsq: needs shapes (m, n) and (m,) or (m, k), got {a.shape} and {b.shape}")
    if rcond is None or rcond < 0:
        rcond = default_tolerance(a) if rcond is None else float(np.finfo(a.dtype).eps)
    (m, n), sides = a.shape, b if b.ndim == 2 else b[:, None]
    u, s, vh = svd.svd(a, False)
    kept = svd.is_significant(s, as_tolerance(rcond, a))
    if taping.is_tracked(a):
        x = pinv(a, rcond) @ sides
    else:
        x = adjoint(vh) @ (fs.where(kept, 1 / s, 0)[:, None] * (adjoint(u) @ sides))
    rank = kept.sum(dtype=np.int32)
    if m > n and checks.has_full_rank("lstsq", rank, n):
        residuals = (abs(sides - a @ x) ** 2).sum(0)
    else:
        residuals = fs.empty_like(s, shape=0)
    return x if b.ndim == 2 else x[:, 0], residuals, rank, s


def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> Array:
    """The x with `tensordot(a, x, x.ndim) == b`, once `axes` of `a` are moved to its end."""
    a, b = _promoted("tensorsolve", a, b)
    if axes is not None:
        a = fs.moveaxis(a, axes, range(-len(axes), 0))
    shape = a.shape[b.ndim :]
    if a.size != math.prod(shape) ** 2:
        raise LinAlgError(f"tensorsolve: shape {a.shape} is not a square matrix when cut after axis {b.ndim}")
    return solve(a.reshape(math.prod(shape), math.prod(shape)), b.ravel()).reshape(shape)


def tensorinv(a: Any, ind: int = 2) -> Array:
    """The inverse of `a` as a map from its later axes to its first `ind`."""
    x = inexact("tensorinv", a)
    if ind <= 0:
        raise ValueError(f"tensorinv: ind must be positive, not {ind}")
    rows, columns = x.shape[:ind], x.shape[ind:]
    return inv(x.reshape(math.prod(rows), math.prod(columns))).reshape(columns + rows)


def default_tolerance(a: Array) -> float:
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


def as_tolerance(share: Any, a: Array) -> Array:
    if type(share) in (int, float):  # it takes the precision of the singular values
        return fs.full((), share, np.finfo(a.dtype).dtype, device=a.device)
    return creation.operand("the tolerance", share, a._value.engine)


def _promoted(name: str, a: Any, b: Any) -> list[Array]:
    pair = [inexact(name, x) for x in creation.operands(name, a, b)]
    dtype = ops.result_type(*[x.dtype for x in pair])
    return [as_dtype(x, dtype) for x in pair]
