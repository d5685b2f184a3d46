"""The derivatives of the primitives.

A rule takes the operands, the results and the results' cotangents, with None for zero. It is written as in
the literature, with adjoints; `record` conjugates on the way in and out, since autodiff's cotangents are not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numpy.linalg import LinAlgError

import fusile as fs
from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import taping
from fusile._core.array import Array
from fusile._numpy import elementwise
from fusile.linalg import _primitives
from fusile.linalg._matrices import (
    adjoint,
    conj,
    diagonal_of,
    from_diagonal,
    from_lower,
    identity,
    on_diagonal,
)


def record(results: list[Array], operands: list[Array], rule: Callable[..., list[Array]]) -> None:
    if not taping.is_tracked(*operands):
        return

    def pullback(cotangents: list[Array | None], wanted: Sequence[bool]) -> list[Array]:
        return [conj(g) for g in rule(*saved, *[None if g is None else conj(g) for g in cotangents])]

    taping.record(results, operands, pullback)
    saved = [taping.save(x) for x in (*operands, *results)]


def solve(a: Array, b: Array, x: Array, gx: Array) -> list[Array]:
    gb = _primitives.solve(adjoint(a), gx)
    return [-gb @ adjoint(x), gb]


def det(a: Array, value: Array, g: Array) -> list[Array]:
    try:
        adjugate = value[..., None, None] * _inverse(a)
    except LinAlgError:
        u, s, vh = _primitives.svd(a, False)
        others = fs.where(on_diagonal(a), 1, s[..., None, :]).prod(-1)
        turn = _primitives.det(u @ vh)[..., None, None]
        adjugate = turn * (adjoint(vh) * others[..., None, :]) @ adjoint(u)
    return [g[..., None, None] * adjoint(adjugate)]


def slogdet(a: Array, sign: Array, log: Array, gsign: Array | None, glog: Array | None) -> list[Array]:
    g = _or_zero(glog, log)
    if gsign is not None and a.dtype in dt.COMPLEX:
        g = g + 1j * (gsign * conj(sign)).imag
    return [g[..., None, None] * adjoint(_inverse(a))]


def cholesky(a: Array, factor: Array, g: Array) -> list[Array]:
    upper = adjoint(factor)
    middle = from_lower(upper @ g) / 2
    return [_primitives.solve(upper, _right_solve(middle, factor))]


def qr(a: Array, q: Array, r: Array, gq: Array | None, gr: Array | None) -> list[Array]:
    m, n = a.shape[-2:]
    k = min(m, n)
    if q.shape[-1] > k and gq is not None:
        raise _not_unique("qr", a, 'mode="reduced"')
    q, r, gq, gr = q[..., :k], r[..., :k, :], _or_zero(gq, q)[..., :k], _or_zero(gr, r)[..., :k, :]
    # A wide matrix is a square one, and more columns that Q only rotates.
    square, gsquare, grest = r[..., :k], gr[..., :k], gr[..., k:]
    if n > k:
        gq = gq + a[..., k:] @ adjoint(grest)
    ga = _right_solve(gq + q @ from_lower(square @ adjoint(gsquare) - adjoint(gq) @ q), adjoint(square))
    return [fs.concat([ga, q @ grest], -1) if n > k else ga]


def eigh(a: Array, w: Array, v: Array, gw: Array | None, gv: Array | None) -> list[Array]:
    middle = from_diagonal(_or_zero(gw, w))
    if gv is not None:
        middle = middle + _over_gaps(_skew(adjoint(v) @ gv) / 2, w)
    return [v @ middle @ adjoint(v)]


def eig(a: Array, w: Array, v: Array, gw: Array | None, gv: Array | None) -> list[Array]:
    middle = from_diagonal(_or_zero(gw, w))
    if gv is not None:
        projected = adjoint(v) @ gv
        stretch = adjoint(v) @ (v * diagonal_of(projected).real[..., None, :])  # which normalizing undoes
        middle = middle + _over_gaps(projected - stretch, conj(w))
    return [_primitives.solve(adjoint(v), middle @ adjoint(v))]


def svd(
    a: Array, u: Array, s: Array, vh: Array, gu: Array | None, gs: Array | None, gvh: Array | None
) -> list[Array]:
    m, n = a.shape[-2:]
    k = min(m, n)
    if (u.shape[-1] > k and gu is not None) or (vh.shape[-2] > k and gvh is not None):
        raise _not_unique("svd", a, "full_matrices=False")
    u, vh, across, down = u[..., :k], vh[..., :k, :], s[..., None, :], s[..., None]
    if gu is None and gvh is None:
        return [(u * _or_zero(gs, s)[..., None, :]) @ vh]

    gu, gvh = _or_zero(gu, u), _or_zero(gvh, vh)
    left, right = _skew(adjoint(u) @ gu), _skew(vh @ adjoint(gvh))
    middle = from_diagonal(_or_zero(gs, s)) + _over_gaps(left * across + down * right, s * s)
    if a.dtype in dt.COMPLEX:
        middle = middle + from_diagonal(_over(diagonal_of(left), 2 * s))
    ga = u @ middle @ vh
    if m > k:
        ga = ga + _over(gu - u @ (adjoint(u) @ gu), across) @ vh
    if n > k:
        ga = ga + u @ _over(gvh - (gvh @ adjoint(vh)) @ vh, down)
    return [ga]


def pinv(a: Array, p: Array, g: Array) -> list[Array]:
    """It holds wherever the rank is constant, even where that of the SVD does not."""
    ph = adjoint(p)
    left, right = adjoint(g) @ p @ ph, ph @ (p @ adjoint(g))
    return [left - a @ (p @ left) + right - (right @ p) @ a - ph @ (g @ ph)]


def _inverse(a: Array) -> Array:
    return _primitives.solve(a, identity(a, a.shape[-1]))


def _right_solve(b: Array, a: Array) -> Array:
    """b times the inverse of a."""
    return _primitives.solve(a.mT, b.mT).mT


def _skew(x: Array) -> Array:
    return x - adjoint(x)


def _over(g: Array, divisor: Array) -> Array:
    """A quotient in which a zero cotangent stays zero."""
    return elementwise.apply(ops.chain, g, 1 / divisor)


def _over_gaps(g: Array, values: Array) -> Array:
    """g[i, j] / (values[j] - values[i]), and zero on the diagonal."""
    same = on_diagonal(g)
    return fs.where(same, 0, _over(g, fs.where(same, 1, values[..., None, :] - values[..., None])))


def _or_zero(g: Array | None, result: Array) -> Array:
    return fs.zeros_like(result) if g is None else g


def _not_unique(name: str, a: Array, way_out: str) -> ValueError:
    return ValueError(
        f"{name}: the vectors that complete the basis for shape {a.shape} are arbitrary, "
        f"so they have no derivative. Pass {way_out}."
    )
