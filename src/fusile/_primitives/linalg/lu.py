"""Linear systems and determinants, by LU factorization."""

from __future__ import annotations

import math

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms import factorizations
from fusile._compiler import ops
from fusile._core import filling
from fusile._core.array import Array
from fusile._core.elementwise import apply
from fusile._core.primitive import Result, bind, like_operand
from fusile._primitives.linalg import generated, lapack
from fusile._primitives.linalg import notation as nt
from fusile._primitives.linalg.notation import adjoint
from fusile._primitives.linalg.svd import svd


def solve(a: Array, b: Array) -> Array:
    return bind(_solve, a, b)


def right_solve(b: Array, a: Array) -> Array:
    """b times the inverse of a."""
    return solve(a.mT, b.mT).mT


def inverse(a: Array) -> Array:
    return bind(_inverse, a)


def _lower_inverse(result: Result, a: Array) -> Array:
    if found := generated.attempt(factorizations.inv, [a], [result]):
        return found[0]
    if not lapack.has("getrs", a):
        return lapack.with_numpy(np.linalg.inv, [a], [result])[0]
    return _substituted(a, nt.identity(a, *a.shape[-2:]))


def _lower_solve(result: Result, a: Array, b: Array) -> Array:
    if found := generated.attempt(factorizations.solve, [a, b], [result]):
        return found[0]
    if not lapack.has("getrs", a):
        return lapack.with_numpy(np.linalg.solve, [a, b], [result])[0]
    return _substituted(a, b)


def _substituted(a: Array, b: Array) -> Array:
    lu, pivots, info = _factors(a)
    (x,) = lapack.call("getrs", a, b.shape[-2:], lu, pivots, lapack.columns(b))
    return lapack.checked(info != 0, "Singular matrix", x.mT)[0]


def _lower_det(result: Result, a: Array) -> Array:
    if a.size and (found := generated.attempt(factorizations.det, [a], [result], can_fail=False)):
        return found[0]
    if a.size and not lapack.has("getrf", a):
        return lapack.with_numpy(np.linalg.det, [a], [result], can_fail=False)[0]
    sign, log = _determinant(a)
    return (sign * apply(ops.exp, log)).astype(result.dtype)


def _infer_slogdet(a: Array) -> list[Result]:
    return [lapack.room(a), lapack.room(a, dtype=dt.real_part(a.dtype))]


def _lower_slogdet(results: list[Result], a: Array) -> list[Array]:
    if a.size and (found := generated.attempt(factorizations.det, [a], results, can_fail=False)):
        return found
    if a.size and not lapack.has("getrf", a):
        return lapack.with_numpy(np.linalg.slogdet, [a], results, can_fail=False)
    return [x.astype(result.dtype) for x, result in zip(_determinant(a), results, strict=True)]


def _determinant(a: Array) -> list[Array]:
    """Its sign and its logarithm, in double precision, since the exponential magnifies an error."""
    if not a.size:
        return [filling.full(a._value.engine, a.shape[:-2], dt.float32, value) for value in (1, 0)]
    lu, pivots, info = _factors(a)
    diagonal = nt.diagonal_of(lu).astype(dt.complex128 if a.dtype in dt.COMPLEX else dt.float64)
    exchanged = pivots != nt.positions(a, a.shape[-1]) + 1
    sign = (apply(ops.sign, diagonal) * nt.where(exchanged, -1.0, 1.0)).prod(-1)
    log = apply(ops.log, abs(diagonal)).sum(-1)
    return [nt.where(info > 0, 0, sign), nt.where(info > 0, -math.inf, log)]


def _factors(a: Array) -> list[Array]:
    pivots = Result(a.shape[:-1], dt.int32)
    return lapack.call("getrf", a, a.shape[-1:], lapack.columns(a), pivots, lapack.status(a))


def _solve_pullback(a: Array, b: Array, x: Array, gx: Array) -> list[Array]:
    gb = solve(adjoint(a), gx)
    return [-gb @ adjoint(x), gb]


def _inverse_pullback(a: Array, x: Array, gx: Array) -> list[Array]:
    return [-(adjoint(x) @ gx @ adjoint(x))]


def _det_pullback(a: Array, value: Array, g: Array) -> list[Array]:
    try:
        adjugate = value[..., None, None] * inverse(a)
    except np.linalg.LinAlgError:
        u, s, vh = svd(a, False)
        others = nt.where(nt.offsets(a) == 0, 1, s[..., None, :]).prod(-1)
        turn = bind(det, u @ vh)[..., None, None]
        adjugate = turn * (adjoint(vh) * others[..., None, :]) @ adjoint(u)
    return [g[..., None, None] * adjoint(adjugate)]


def _slogdet_pullback(
    a: Array, sign: Array, log: Array, gsign: Array | None, glog: Array | None
) -> list[Array]:
    g = nt.or_zero(glog, log)
    if gsign is not None and a.dtype in dt.COMPLEX:
        g = g + 1j * (gsign * sign.conj()).imag
    return [g[..., None, None] * adjoint(inverse(a))]


_solve = nt.primitive("solve", lambda a, b: like_operand(b), _lower_solve, _solve_pullback)
_inverse = nt.primitive("inv", like_operand, _lower_inverse, _inverse_pullback)
det = nt.primitive("det", lapack.room, _lower_det, _det_pullback)
slogdet = nt.primitive("slogdet", _infer_slogdet, _lower_slogdet, _slogdet_pullback)
