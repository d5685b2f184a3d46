"""Steps that fill a matrix, as every method does at its start and its end."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms.factorizations.arithmetic import conj, exponent, power_of_two, size, times
from fusile._algorithms.factorizations.matrix import Index, Matrix
from fusile._algorithms.factorizations.teams import Crew, Step, Team
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar


def fill(team: Team, target: Matrix, formula: Step, *sources: Any) -> Matrix:
    """Sets each element to `formula(b, i, j, *sources)`."""
    team.map(_fill_column, target.columns, target, formula, *sources)
    return target


def _fill_column(crew: Crew, j: Index, target: Matrix, formula: Step, *sources: Any) -> None:
    for i in crew.each(0, target.rows):
        target[i, j] = formula(crew.b, i, j, *sources)


def copy(b: Builder, i: Index, j: Index, a: Matrix) -> Scalar:
    return a[i, j]


def zero(b: Builder, i: Index, j: Index) -> int:
    return 0


def identity(b: Builder, i: Index, j: Index) -> Any:
    return i == j


def lower(b: Builder, i: Index, j: Index, a: Matrix) -> Scalar:
    return b.select(b.astype(i >= j, dt.bool_), a[i, j], 0)


def upper(b: Builder, i: Index, j: Index, a: Matrix, subdiagonals: Index) -> Scalar:
    return b.select(b.astype(i <= j + subdiagonals, dt.bool_), a[i, j], 0)


def hermitian(b: Builder, i: Index, j: Index, a: Matrix) -> Scalar:
    """What the lower triangle stands for."""
    element = b.select(b.astype(i >= j, dt.bool_), a[i, j], conj(a[j, i]))
    return b.select(b.astype(i == j, dt.bool_), element.real.astype(a.dtype), element)


def normalized(team: Team, formula: Step, source: Matrix) -> tuple[Matrix, Matrix]:
    """A copy that is safe to iterate on, and the power of two by which it was multiplied.

    Its largest element is about the fourth root of the largest number, so that sums of products do not
    overflow and little underflows. A matrix that is not finite becomes zero, and its factor NaN.
    """
    a = fill(team, team.matrix(source.rows, source.columns, source.dtype), formula, source)
    scale = team.matrix(1, 1, dt.real_part(a.dtype))
    team.run(_normalize, a, scale)
    return a, scale


def _normalize(crew: Crew, a: Matrix, scale: Matrix) -> None:
    b = crew.b

    def largest_in_row(i: Index) -> Scalar:
        return crew.solo.largest(0, a.columns, lambda j: size(a[i, j]), a.dtype)

    top = crew.largest(0, a.rows, largest_in_row, a.dtype)
    factor = power_of_two(np.finfo(top.dtype).maxexp // 4 - exponent(top), top.dtype)
    is_finite = b.isfinite(top)
    for i in crew.each(0, a.rows):
        for j in crew.range(0, a.columns):
            a[i, j] = b.select(is_finite, times(a[i, j], factor), 0)
    with crew.first():
        scale[0] = b.select(is_finite, factor, float("nan"))
