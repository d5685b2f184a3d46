"""Eigenvalues, and after them the eigenvectors if those were asked for or a derivative needs them."""

from __future__ import annotations

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms import factorizations
from fusile._compiler import ops
from fusile._core import taping
from fusile._core.array import Array
from fusile._core.primitive import Result, bind, like_operand
from fusile._primitives.linalg import generated, lapack
from fusile._primitives.linalg import notation as nt
from fusile._primitives.linalg.lu import solve
from fusile._primitives.linalg.notation import adjoint
from fusile._primitives.roll import roll
from fusile._primitives.routines import InPlace


def eigh(a: Array, vectors: bool) -> list[Array]:
    """Only the lower triangle is read, which a derivative has to know."""
    if taping.is_tracked(a):
        return bind(_eigh, nt.from_lower(a), vectors=True)
    return bind(_eigh, a, vectors=vectors)


def eig(a: Array, vectors: bool) -> list[Array]:
    return bind(_eig, a, vectors=vectors or taping.is_tracked(a))


def _infer_eigh(a: Array, vectors: bool) -> list[Result]:
    return [Result(a.shape[:-1], dt.real_part(a.dtype))] + [Result(a.shape, a.dtype)] * vectors


def _infer_eig(a: Array, vectors: bool) -> list[Result]:
    dtype = ops.result_type(a.dtype, complex)
    return [Result(a.shape[:-1], dtype)] + [Result(a.shape, dtype)] * vectors


def _lower_eigh(results: list[Result], a: Array, vectors: bool) -> list[Array]:
    if found := generated.attempt(factorizations.eigh, [a], results, has_arbitrary_signs=vectors):
        return found
    if not lapack.has("syev", a):
        return lapack.with_numpy(np.linalg.eigh if vectors else np.linalg.eigvalsh, [a], results)
    columns, invalid = lapack.finite(nt.from_lower(taping.untracked(a)).mT)
    v, w, info = lapack.call(
        "syev", a, (a.shape[-1], vectors), InPlace(columns), results[0], lapack.status(a)
    )
    return lapack.checked(invalid | (info != 0), "Eigenvalues did not converge", w, *[v.mT] * vectors)


def _lower_eig(results: list[Result], a: Array, vectors: bool) -> list[Array]:
    if found := generated.attempt(factorizations.eig, [a], results, has_arbitrary_signs=True):
        return found
    if not lapack.has("geev", a):
        return lapack.with_numpy(np.linalg.eig if vectors else np.linalg.eigvals, [a], results)
    columns, invalid = lapack.finite(a.mT)
    operands = InPlace(columns), results[0], like_operand(a), lapack.status(a)
    _, w, v, info = lapack.call("geev", a, (a.shape[-1], vectors), *operands)
    if vectors and a.dtype not in dt.COMPLEX:  # two columns hold the parts of a conjugate pair
        before, after, imag = roll(v, {a.ndim - 2: 1}), roll(v, {a.ndim - 2: -1}), w.imag[..., None]
        v = nt.where(imag > 0, v + 1j * after, nt.where(imag < 0, before - 1j * v, v))
    message = "Eigenvalues did not converge, or the array contains infs or NaNs"
    return lapack.checked(invalid | (info != 0), message, w, *[v.mT] * vectors)


def _eigh_pullback(a: Array, w: Array, v: Array, gw: Array | None, gv: Array | None) -> list[Array]:
    middle = nt.from_diagonal(nt.or_zero(gw, w))
    if gv is not None:
        middle = middle + nt.over_gaps(nt.skew(adjoint(v) @ gv) / 2, w)
    return [v @ middle @ adjoint(v)]


def _eig_pullback(a: Array, w: Array, v: Array, gw: Array | None, gv: Array | None) -> list[Array]:
    middle = nt.from_diagonal(nt.or_zero(gw, w))
    if gv is not None:
        projected = adjoint(v) @ gv
        stretch = adjoint(v) @ (v * nt.diagonal_of(projected).real[..., None, :])  # which normalizing undoes
        middle = middle + nt.over_gaps(projected - stretch, w.conj())
    return [solve(adjoint(v), middle @ adjoint(v))]


_eigh = nt.primitive("eigh", _infer_eigh, _lower_eigh, _eigh_pullback)
_eig = nt.primitive("eig", _infer_eig, _lower_eig, _eig_pullback)
