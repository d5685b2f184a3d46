"""QR factorization, by Householder reflections."""

from __future__ import annotations

import math

import numpy as np

from fusile._algorithms import factorizations
from fusile._core import filling, taping
from fusile._core.array import Array
from fusile._core.primitive import Result, bind
from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import base_of
from fusile._primitives.concat import concat
from fusile._primitives.linalg import generated, lapack
from fusile._primitives.linalg import notation as nt
from fusile._primitives.linalg.lu import right_solve
from fusile._primitives.linalg.notation import adjoint
from fusile._primitives.routines import InPlace


def qr(a: Array, mode: str) -> list[Array]:
    """R, and before it Q unless the mode is "r" and no derivative needs it."""
    return bind(_qr, a, mode="reduced" if mode == "r" and taping.is_tracked(a) else mode)


def _infer(a: Array, mode: str) -> list[Result]:
    m, n = a.shape[-2:]
    inner = m if mode == "complete" else min(m, n)
    return [lapack.room(a, m, inner)] * (mode != "r") + [lapack.room(a, inner, n)]


def _lower(results: list[Result], a: Array, mode: str) -> list[Array]:
    m, (inner, n) = a.shape[-2], results[-1].shape[-2:]
    k, engine = min(m, n), a._value.engine
    if not a.size:
        return [nt.identity(a, m, inner).copy(), filling.empty(engine, a.shape, a.dtype)]
    if found := generated.attempt(factorizations.qr, [a], results, can_fail=False):
        return found
    if not lapack.has("geqrf", a):
        return lapack.with_numpy(np.linalg.qr, [a], results, mode, can_fail=False)
    packed, tau = lapack.call("geqrf", a, (m, n), lapack.columns(a), lapack.room(a, k))
    r = nt.where(nt.offsets(a, inner, n) >= 0, packed.mT[..., :inner, :], 0)
    if mode == "r":
        return [r]
    if math.prod(a.shape[:-2]) > k and m * inner <= 1 << 14:
        return [_reflected(packed.mT, tau, nt.identity(a, m, inner)), r]
    q = filling.empty(engine, (*a.shape[:-2], inner, m), a.dtype)
    q[..., :k, :] = packed[..., :k, :]
    q[..., k:, :] = 0
    (q,) = lapack.call("orgqr", a, (m, inner, k), InPlace(q), tau)
    return [q.mT.copy(), r]


def _reflected(packed: Array, tau: Array, q: Array) -> Array:
    """Applies the reflections to a whole batch at a time, which no library routine does."""
    rows = nt.positions(q, q.shape[-2])[:, None]
    for j in reversed(range(tau.shape[-1])):
        v = nt.where(rows > j, packed[..., j, None], rows == j)
        q = q - tau[..., j, None, None] * v * (v.conj() * q).sum(-2, keepdims=True)
        evaluate([base_of(q._value)])
    return q


def _pullback(a: Array, q: Array, r: Array, gq: Array | None, gr: Array | None) -> list[Array]:
    m, n = a.shape[-2:]
    k = min(m, n)
    if q.shape[-1] > k and gq is not None:
        raise nt.not_unique("qr", a, 'mode="reduced"')
    q, r, gq, gr = q[..., :k], r[..., :k, :], nt.or_zero(gq, q)[..., :k], nt.or_zero(gr, r)[..., :k, :]
    # A wide matrix is a square one, and more columns that Q only rotates.
    square, gsquare, grest = r[..., :k], gr[..., :k], gr[..., k:]
    if n > k:
        gq = gq + a[..., k:] @ adjoint(grest)
    ga = right_solve(gq + q @ nt.from_lower(square @ adjoint(gsquare) - adjoint(gq) @ q), adjoint(square))
    return [concat([ga, q @ grest], a.ndim - 1) if n > k else ga]


_qr = nt.primitive("qr", _infer, _lower, _pullback)
