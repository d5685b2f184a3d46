"""The singular value decomposition, and the pseudo-inverse that is made of it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms import factorizations
from fusile._core import filling, taping
from fusile._core.array import Array
from fusile._core.primitive import Result, bind
from fusile._primitives.linalg import generated, lapack
from fusile._primitives.linalg import notation as nt
from fusile._primitives.linalg.notation import adjoint
from fusile._primitives.routines import InPlace
from fusile._runtime.protocol import JACOBI_ORDER


def svd(a: Array, full: bool) -> list[Array]:
    return bind(_svd, a, vectors=True, full=full)


def svdvals(a: Array) -> Array:
    return svd(a, False)[1] if taping.is_tracked(a) else bind(_svd, a, vectors=False, full=False)[0]


def is_significant(s: Array, tolerance: Array) -> Array:
    """Which of the falling singular values exceed that share of the largest."""
    return s > tolerance[..., None] * s[..., :1]


def _infer(a: Array, vectors: bool, full: bool) -> list[Result]:
    m, n = a.shape[-2:]
    k = min(m, n)
    s = lapack.room(a, k, dtype=dt.real_part(a.dtype))
    return [lapack.room(a, m, m if full else k), s, lapack.room(a, n if full else k, n)] if vectors else [s]


def _lower(results: list[Result], a: Array, vectors: bool, full: bool) -> list[Array]:
    m, n = a.shape[-2:]
    if not a.size:
        u, vh = [nt.identity(a, *x.shape[-2:]).copy() for x in results[::2]]
        return [u, filling.empty(a._value.engine, *results[1][:2]), vh]
    tall = taping.untracked(a).mT if m < n else a
    if found := generated.attempt(
        factorizations.svd, [tall], _infer(tall, vectors, full), has_arbitrary_signs=vectors
    ):
        return [found[2].mT.copy(), found[1], found[0].mT.copy()] if vectors and m < n else found
    if not lapack.has("gesvd", a):
        if vectors:
            return lapack.with_numpy(np.linalg.svd, [a], results, full)
        return lapack.with_numpy(np.linalg.svdvals, [a], results)
    width = (max(m, n) if full else min(m, n)) if vectors else 0
    for u, s, vh, failed in _attempts(tall, width):
        factors = [s] if not vectors else [vh.mT, s, u.mT] if m < n else [u, s, vh]
        with suppress(np.linalg.LinAlgError):
            return lapack.checked(failed, "SVD did not converge", *factors)
    raise np.linalg.LinAlgError("SVD did not converge")


def _attempts(a: Array, width: int) -> Iterator[tuple[Array, Array, Array, Array]]:
    """U with `width` columns, S, Vh, and which of the tall matrices failed. Width 0 asks for no vectors."""
    m, n = a.shape[-2:]
    columns, invalid = lapack.finite(a.mT)
    values = lapack.room(a, n, dtype=dt.real_part(a.dtype))
    if math.prod(a.shape[:-2]) == 1 or m > JACOBI_ORDER:
        outputs = values, lapack.room(a, width, m), lapack.room(a, min(n, width), n), lapack.status(a)
        _, s, u, vh, info = lapack.call("gesvd", a, (m, n, width, False), InPlace(columns), *outputs)
        yield u.mT, s, vh.mT, invalid | (info != 0)
        return

    outputs = values, lapack.room(a, m, m), lapack.room(a, n, n), lapack.status(a)
    _, s, u, v, first = lapack.call("gesvdj", a, (m, n, width > 0), InPlace(columns), *outputs)
    yield u.mT[..., :width], s, v.conj(), invalid | (first != 0)

    # Jacobi's method may not converge. QR iteration then takes those matrices, and gives Vh instead of V.
    again = [InPlace(x.copy()) for x in (lapack.finite(a.mT)[0], s, u, v, first)]
    _, s, u, v, info = lapack.call("gesvd", a, (m, n, m if width else 0, True), *again)
    vh = nt.where((first != 0)[..., None, None], v.mT, v.conj())
    yield u.mT[..., :width], s, vh, invalid | (info != 0)


def _pullback(
    a: Array, u: Array, s: Array, vh: Array, gu: Array | None, gs: Array | None, gvh: Array | None
) -> list[Array]:
    m, n = a.shape[-2:]
    k = min(m, n)
    if (u.shape[-1] > k and gu is not None) or (vh.shape[-2] > k and gvh is not None):
        raise nt.not_unique("svd", a, "full_matrices=False")
    u, vh, across, down = u[..., :k], vh[..., :k, :], s[..., None, :], s[..., None]
    if gu is None and gvh is None:
        return [(u * nt.or_zero(gs, s)[..., None, :]) @ vh]

    gu, gvh = nt.or_zero(gu, u), nt.or_zero(gvh, vh)
    left, right = nt.skew(adjoint(u) @ gu), nt.skew(vh @ adjoint(gvh))
    middle = nt.from_diagonal(nt.or_zero(gs, s)) + nt.over_gaps(left * across + down * right, s * s)
    if a.dtype in dt.COMPLEX:
        middle = middle + nt.from_diagonal(nt.over(nt.diagonal_of(left), 2 * s))
    ga = u @ middle @ vh
    if m > k:
        ga = ga + nt.over(gu - u @ (adjoint(u) @ gu), across) @ vh
    if n > k:
        ga = ga + u @ nt.over(gvh - (gvh @ adjoint(vh)) @ vh, down)
    return [ga]


def _infer_pinv(a: Array, tolerance: Array) -> Result:
    return Result(a.mT.shape, a.dtype)


def _lower_pinv(result: Result, a: Array, tolerance: Array) -> Array:
    u, s, vh = svd(taping.untracked(a), False)
    reciprocals = nt.where(is_significant(s, taping.untracked(tolerance)), 1 / s, 0)
    return ((adjoint(vh) * reciprocals[..., None, :]) @ adjoint(u)).copy()


def _pinv_pullback(a: Array, tolerance: Array, p: Array, g: Array) -> list[Array | None]:
    """It holds wherever the rank is constant, even where that of the SVD does not."""
    ph = adjoint(p)
    left, right = adjoint(g) @ p @ ph, ph @ (p @ adjoint(g))
    return [left - a @ (p @ left) + right - (right @ p) @ a - ph @ (g @ ph), None]


_svd = nt.primitive("svd", _infer, _lower, _pullback)
pinv = nt.primitive("pinv", _infer_pinv, _lower_pinv, _pinv_pullback)
