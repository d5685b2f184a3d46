"""Gaussian elimination with partial pivoting, and Cholesky's.

Rounding decides which singular matrices meet a zero pivot, and users expect an error for the usual examples.
So the products to subtract from an element are rounded and summed apart from it, as in NumPy's LAPACK.
Beyond that, a product that equals what is left of an element leaves zero, so that equal rows always cancel.
"""

from __future__ import annotations

import math
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms.factorizations.arithmetic import (
    by_parts,
    conj,
    exponent,
    over,
    power_of_two,
    size,
    times,
    unit_scale,
)
from fusile._algorithms.factorizations.copies import copy, fill, identity, lower, zero
from fusile._algorithms.factorizations.matrix import Index, Matrix
from fusile._algorithms.factorizations.teams import Crew, Team
from fusile._compiler.scalar import Scalar


def solve(team: Team, a: Matrix, b: Matrix, x: Matrix) -> None:
    _solve(team, a, x, copy, b)


def inv(team: Team, a: Matrix, x: Matrix) -> None:
    _solve(team, a, x, identity)


def det(team: Team, a: Matrix, *results: Matrix) -> None:
    """The determinant, or with two results its sign and the logarithm of its magnitude."""
    lu, pivots = _factor(team, a)
    team.run(_multiply_pivots, lu.diagonal(), pivots, *results)


def cholesky(team: Team, a: Matrix, factor: Matrix) -> None:
    n = a.rows
    work = fill(team, team.matrix(n, n, a.dtype), lower, a)
    for k in team.range(0, n):
        team.run(_divide_by_root, work[k:, k])
        team.map(_subtract_square, n - k - 1, work[k + 1 :, k + 1 :], work[k + 1 :, k])
    team.run(_check_definite, work.diagonal())
    fill(team, factor, copy, work)


def _solve(team: Team, a: Matrix, x: Matrix, *right_sides: Any) -> None:
    lu, pivots = _factor(team, a)
    team.run(_check_regular, lu.diagonal())
    sides = fill(team, team.matrix(a.rows, x.columns, a.dtype), *right_sides)
    team.map(_substitute, x.columns, sides, lu, pivots)
    fill(team, x, copy, sides)


def _factor(team: Team, source: Matrix) -> tuple[Matrix, Matrix]:
    """U with each step's multipliers below it, and how far below the diagonal each pivot was found."""
    n = source.rows
    a = fill(team, team.matrix(n, n, source.dtype), copy, source)
    sums, pivots = fill(team, team.matrix(n, n, a.dtype), zero), team.matrix(n, 1, dt.int32)
    for k in team.range(0, n):
        team.run(_choose_pivot, a[k:, k], sums[k:, k], pivots[k:])
        team.map(_eliminate, n - k - 1, a[k:, k + 1 :], sums[k:, k + 1 :], a[k:, k], pivots[k:])
    return a, pivots


def _choose_pivot(crew: Crew, column: Matrix, sums: Matrix, pivots: Matrix) -> None:
    """Moves it to the top, and turns the rest of the column into multipliers."""
    b = crew.b

    def settled_size(i: Index) -> Scalar:
        column[i] -= sums[i]
        return size(column[i])

    place = crew.place_of_largest(column.rows, settled_size, column.dtype)
    with crew.first():
        pivots[0] = place
        crew.exchange(column, place)
    crew.sync()
    pivot = b.select(column[0] == 0, 1, column[0])
    scale = unit_scale(size(pivot))
    reciprocal = 1 / times(pivot, scale)
    for i in crew.each(1, column.rows):
        column[i] = b.select(column[i] == pivot, 1, times(column[i], scale) * reciprocal)


def _eliminate(
    crew: Crew, j: Index, block: Matrix, all_sums: Matrix, multipliers: Matrix, pivots: Matrix
) -> None:
    column, sums = block[:, j], all_sums[:, j]
    with crew.first():
        crew.exchange(column, pivots[0])
        crew.exchange(sums, pivots[0])
        column[0] -= sums[0]
    crew.sync()
    top = column[0]
    for i in crew.each(1, column.rows):
        element, total, product = column[i], sums[i], multipliers[i] * top
        sums[i] = crew.b.select(element - total == product, element, total + product)


def _substitute(crew: Crew, j: Index, sides: Matrix, lu: Matrix, pivots: Matrix) -> None:
    x = sides[:, j]

    def subtract(k: Index, start: Index, stop: Index) -> None:
        crew.sync()
        known = -x[k]
        for i in crew.each(start, stop):
            x[i] = crew.b.multiply_add(lu[i, k], known, x[i])
        crew.sync()

    for k in crew.range(0, x.rows - 1):
        with crew.first():
            crew.exchange(x[k:], pivots[k])
        subtract(k, k + 1, x.rows)
    for k in crew.backwards(x.rows):
        with crew.first():
            x[k] /= lu[k, k]
        subtract(k, 0, k)


def _multiply_pivots(crew: Crew, diagonal: Matrix, pivots: Matrix, *results: Matrix) -> None:
    """The product keeps its exponent apart, so that it overflows only if the determinant does."""
    b, real = crew.b, dt.real_part(diagonal.dtype)
    product, power, is_zero = b.variable(1, diagonal.dtype), b.variable(0, dt.int32), b.variable(0, dt.bool_)

    def mantissa(z: Scalar) -> Scalar:
        own = exponent(size(z))
        power.set(power + own)
        return times(z, power_of_two(-own, real))

    with crew.first():
        for k in crew.range(0, diagonal.rows - 1):
            product.set(b.select(pivots[k] == 0, product, -product))
        for k in crew.range(0, diagonal.rows):
            product.set(mantissa(product * mantissa(diagonal[k])))
            is_zero.set(is_zero | (diagonal[k] == 0))
        product.set(b.select(is_zero, 0, product))
        if len(results) == 1:
            results[0][0] = by_parts(lambda part: b.ldexp(part, power), product)
        else:
            results[0][0] = b.sign(product)
            results[1][0] = b.log(abs(product)) + power.astype(real) * math.log(2)


def _divide_by_root(crew: Crew, column: Matrix) -> None:
    with crew.first():
        column[0] = crew.b.sqrt(column[0].real)
    crew.sync()
    root = column[0].real
    for i in crew.each(1, column.rows):
        column[i] = over(column[i], root)


def _subtract_square(crew: Crew, j: Index, block: Matrix, column: Matrix) -> None:
    factor = conj(column[j])
    for i in crew.each(j, block.rows):
        block[i, j] -= column[i] * factor


def _check_regular(crew: Crew, diagonal: Matrix) -> None:
    is_wrong = crew.b.variable(False, dt.bool_)
    for i in crew.each(0, diagonal.rows):
        is_wrong.set(is_wrong | (diagonal[i] == 0))
    crew.fail(is_wrong, "Singular matrix")


def _check_definite(crew: Crew, diagonal: Matrix) -> None:
    is_wrong = crew.b.variable(False, dt.bool_)
    for i in crew.each(0, diagonal.rows):
        is_wrong.set(is_wrong | ~(diagonal[i].real > 0))
    crew.fail(is_wrong, "Matrix is not positive definite")
