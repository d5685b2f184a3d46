"""Householder's reflections, and the forms that they reduce a matrix to.

As in LAPACK, a reflection is `1 - tau v v^H`. Its `v` begins with a 1 that is not stored, and the rest of it
takes the place of the elements that it has made zero.
"""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile._algorithms.factorizations.arithmetic import conj, larger, over, size, squared, times, unit_scale
from fusile._algorithms.factorizations.copies import copy, fill, identity, upper
from fusile._algorithms.factorizations.matrix import Index, Matrix, least
from fusile._algorithms.factorizations.teams import Crew, Team


def qr(team: Team, source: Matrix, *results: Matrix) -> None:
    """R, and before it Q if there are two results."""
    count = least(source.rows, source.columns)
    a = fill(team, team.matrix(source.rows, source.columns, source.dtype), copy, source)
    taus = team.matrix(count, 1, a.dtype)
    for k in team.range(0, count):
        _annihilate(team, a[k:, k:], taus[k:])
    fill(team, results[-1], upper, a, 0)
    for q in results[:-1]:
        fill(team, q, copy, basis(team, a, taus, q.columns, 0))


def to_hessenberg(team: Team, a: Matrix, is_hermitian: bool) -> Matrix:
    """`Q^H a Q`, with a real subdiagonal. Of a Hermitian matrix it leaves out what is above the diagonal."""
    taus = team.matrix(a.rows, 1, a.dtype)
    for k in team.range(0, a.rows - 1):
        _annihilate(team, a[k + 1 :, k:], taus[k:])
        rows = a.H[k + 1 :, k + 1 if is_hermitian else 0 :]
        team.map(reflect, rows.columns, rows, a[k + 1 :, k], taus[k:], True)
    return taus[: a.rows - 1]


def to_bidiagonal(team: Team, a: Matrix) -> tuple[Matrix, Matrix]:
    """`Q^H a P`, which is real and upper bidiagonal, for a matrix that is not wide."""
    n = a.columns
    left, right = team.matrix(n, 1, a.dtype), team.matrix(n, 1, a.dtype)
    for k in team.range(0, n - 1):
        _annihilate(team, a[k:, k:], left[k:])
        _annihilate(team, a.H[k + 1 :, k:], right[k:])
    team.run(find_reflection, a[n - 1 :, n - 1], left[n - 1 :])
    return left, right[: n - 1]


def basis(team: Team, vectors: Matrix, taus: Matrix, columns: Index, skipped: int) -> Matrix:
    """Columns of the product of reflections, whose vectors begin `skipped` rows below the diagonal."""
    q = fill(team, team.matrix(vectors.rows, columns, vectors.dtype), identity)
    for k in team.backwards(taus.rows):
        block = q[k + skipped :, k + skipped :]
        team.map(reflect, block.columns, block, vectors[k + skipped :, k], taus[k:], False)
    return q


def _annihilate(team: Team, block: Matrix, tau: Matrix) -> None:
    """Reflects a block so that its first column is zero below the top."""
    team.run(find_reflection, block[:, 0], tau)
    team.map(reflect, block.columns - 1, block[:, 1:], block[:, 0], tau, True)


def find_reflection(crew: Crew, x: Matrix, tau: Matrix) -> None:
    """The one whose adjoint takes `x` to a real multiple of the first axis."""
    b, top = crew.b, x[0]
    tail = crew.largest(1, x.rows, lambda i: size(x[i]), x.dtype)
    scale = unit_scale(larger(tail, size(top)))
    alpha = times(top, scale)
    squares = crew.sum(1, x.rows, lambda i: squared(times(x[i], scale)), dt.real_part(x.dtype))
    beta = -b.copysign(b.sqrt(squared(alpha) + squares), alpha.real)
    is_needless = (tail == 0) & (top.imag == 0)
    factor = b.select(is_needless, 0, 1 / (alpha - beta))
    for i in crew.each(1, x.rows):
        x[i] = times(x[i], scale) * factor
    with crew.first():
        x[0] = b.select(is_needless, top.real, beta / scale)
        tau[0] = b.select(is_needless, 0, over(beta - alpha, beta))


def reflect(crew: Crew, j: Index, block: Matrix, v: Matrix, tau: Matrix, is_adjoint: bool) -> None:
    x = block[:, j]
    top = x[0]
    along = top + crew.sum(1, x.rows, lambda i: conj(v[i]) * x[i], x.dtype)
    along *= conj(tau[0]) if is_adjoint else tau[0]
    with crew.first():
        x[0] = top - along
    for i in crew.each(1, x.rows):
        x[i] = crew.b.multiply_add(v[i], -along, x[i])
