"""Eigenvalues of Hermitian matrices and singular values, by QR iteration on two real diagonals.

The sweeps are those of LAPACK's `steqr` and `bdsqr`. One item chases the bulge and notes its rotations, and
then each item applies them to its rows of the vectors. Where several crews share those rows, each iterates on
its own copy of the diagonals, so that none has to wait for another.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms.factorizations.arithmetic import epsilon, larger, times, tiny
from fusile._algorithms.factorizations.copies import copy, fill, hermitian, normalized
from fusile._algorithms.factorizations.matrix import Index, Matrix, least
from fusile._algorithms.factorizations.reflections import basis, to_bidiagonal, to_hessenberg
from fusile._algorithms.factorizations.teams import Crew, Step, Team
from fusile._compiler.scalar import Scalar

#: A value takes two or three.
MOST_SWEEPS_A_VALUE = 30

#: A crew's columns: the diagonal, the one beside it, and the cosines and sines for each of two sides.
_STATE = 6

#: What a crew remembers of its last sweep: the ends of the block, and whether it went upwards.
_LOW, _HIGH, _UPWARDS = range(3)


def eigh(team: Team, source: Matrix, w: Matrix, *vectors: Matrix) -> None:
    a, scale = normalized(team, hermitian, source)
    taus = to_hessenberg(team, a, is_hermitian=True)
    bases = [basis(team, a, taus, a.rows, 1) for _ in vectors]
    d = _diagonalize(team, _chase_tridiagonal, a, bases, scale, "Eigenvalues did not converge")
    team.map(_put_in_order, a.rows, False, d, scale, w, *bases, *vectors)


def svd(team: Team, source: Matrix, *results: Matrix) -> None:
    """U, S and Vh, or S alone, for a matrix that is not wide."""
    a, scale = normalized(team, copy, source)
    n, (left, right) = a.columns, to_bidiagonal(team, a)
    s, bases, vectors = results[0], [], []
    if len(results) > 1:
        u, s, vh = results
        bases, vectors = [basis(team, a.H, right, n, 1), basis(team, a, left, u.columns, 0)], [vh.H, u]
        fill(team, u[:, n:], copy, bases[1][:, n:])
    d = _diagonalize(team, _chase_bidiagonal, a.H[:, :n], bases, scale, "SVD did not converge")
    team.map(_put_in_order, n, True, d, scale, s, *bases, *vectors)


def _diagonalize(
    team: Team, chase: Step, a: Matrix, bases: list[Matrix], scale: Matrix, message: str
) -> Matrix:
    """Iterates on the diagonal of `a` and the one below it, and gives the former."""
    n, parts = a.rows, team.parts(bases[-1].rows) if bases else 1
    states, blocks = team.matrix(n, _STATE * parts, scale.dtype), team.matrix(3, parts, dt.int32)
    team.map(_begin, parts, states, blocks, a)
    team.iterate(_sweep, MOST_SWEEPS_A_VALUE * n, parts, chase, states, blocks, *bases)
    team.run(_check_converged, blocks, scale, message)
    return states[:, 0]


def _begin(crew: Crew, part: Index, states: Matrix, blocks: Matrix, a: Matrix) -> None:
    n, state = a.rows, states[:, _STATE * part :]
    for i in crew.each(0, n):
        state[i, 0], state[i, 1] = a[i, i].real, a[least(i + 1, n - 1), i].real
    with crew.first():
        blocks[_LOW, part], blocks[_HIGH, part], blocks[_UPWARDS, part] = n, n - 1, 0


def _check_converged(crew: Crew, blocks: Matrix, scale: Matrix, message: str) -> None:
    crew.fail((blocks[_HIGH] > 0) | crew.b.isnan(scale[0]), message)


def _sweep(crew: Crew, part: Index, chase: Step, states: Matrix, blocks: Matrix, *bases: Matrix) -> Scalar:
    b, state, block = crew.b, states[:, _STATE * part :], blocks[:, part]
    with crew.first():
        # Between equal singular values, rounding the shift keeps an element from getting any smaller.
        tolerance = epsilon(state.dtype) * (10 if chase is _chase_bidiagonal else 1)
        _find_block(crew.solo, state[:, 0], state[:, 1], block, tolerance)
    crew.sync()
    low, high, upwards = [crew.index(block[i]) for i in (_LOW, _HIGH, _UPWARDS)]
    with crew.first(), b.when(low < high):
        d, e = state[low : high + 1, 0].reversed_if(upwards), state[low:high, 1].reversed_if(upwards)
        chase(crew.solo, d, e, state[:, 2:] if bases else None, upwards)
    crew.sync()
    for side, vectors in enumerate(bases):
        share = (vectors.rows - 1) // blocks.columns + 1
        lines = vectors.H[low : high + 1, part * share : least(part * share + share, vectors.rows)]
        _rotate(crew, lines.reversed_if(upwards), state[:, 2 + 2 * side :])
    return high == 0


def _find_block(crew: Crew, d: Matrix, e: Matrix, block: Matrix, tolerance: float) -> None:
    """The last that is not diagonal yet. All its sweeps start from the end that was the larger at first."""
    b = crew.b
    low, high = b.variable(block[_HIGH], b.index), b.variable(block[_HIGH], b.index)
    with b.block() as search:
        for i in crew.backwards(high.get()):
            with b.when(e[i] * e[i] <= tolerance**2 * abs(d[i] * d[i + 1]) + tiny(d.dtype)):
                e[i] = 0
                with b.when(low < high):
                    b.leave(search)
                high.set(i)
            low.set(i)
    with b.when(high < block[_LOW]):
        block[_UPWARDS] = abs(d[low]) < abs(d[high])
    block[_LOW], block[_HIGH] = low, high


def _rotate(crew: Crew, lines: Matrix, turns: Matrix) -> None:
    """Rotates each row and the next, in turn."""
    for i in crew.range(0, lines.rows - 1):
        c, s = turns[i, 0], turns[i, 1]
        for j in crew.each(0, lines.columns):
            x, y = lines[i, j], lines[i + 1, j]
            lines[i, j], lines[i + 1, j] = times(x, c) + times(y, s), times(y, c) - times(x, s)


def _rotation(f: Scalar, g: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The cosine and sine that take (f, g) to (r, 0), and r. No square overflows in a normalized matrix."""
    b, sixteenth = f.builder, np.finfo(f.dtype).maxexp // 16
    is_small = larger(abs(f), abs(g)) < 2.0 ** (-5 * sixteenth)
    up, down = [b.select(is_small, 2.0 ** (n * sixteenth), b.constant(1, f.dtype)) for n in (11, -11)]
    f, g = f * up, g * up
    r = b.sqrt(b.multiply_add(f, f, g * g))
    divisor = b.select(r == 0, 1, r)
    return b.select(r == 0, 1, f / divisor), g / divisor, r * down


def _chase_tridiagonal(crew: Crew, d: Matrix, e: Matrix, turns: Matrix | None, upwards: Scalar) -> None:
    """A sweep with Wilkinson's shift."""
    b, last = crew.b, e.rows
    half, corner = (d[last - 1] - d[last]) * 0.5, e[last - 1]
    shift = d[last] - corner * (corner / (half + b.copysign(_length(half, corner), half)))
    g, c, s, p = [b.variable(x, d.dtype) for x in (d[0] - shift, 1, 1, 0)]
    for i in crew.range(0, last):
        kept = c * e[i]
        cosine, sine, r = _rotation(g, s * e[i])
        with b.when(i > 0):
            e[i - 1] = r
        top = d[i] - p
        r = (d[i + 1] - top) * sine + 2 * cosine * kept
        _assign((g, cosine * r - kept), (c, cosine), (s, sine), (p, sine * r))
        d[i] = top + p
        if turns is not None:
            turns[i, 0], turns[i, 1] = cosine, sine
    d[last], e[last - 1] = d[last] - p, g


def _chase_bidiagonal(crew: Crew, d: Matrix, e: Matrix, turns: Matrix | None, upwards: Scalar) -> None:
    """A shift would cost the small values of a graded block their digits, and cannot pass a zero."""
    b, last = crew.b, e.rows

    def note(i: Index, right: tuple[Scalar, ...], left: tuple[Scalar, ...]) -> None:
        if turns is not None:  # reversing a bidiagonal matrix transposes it
            for place, (c, s, *_) in (2 * upwards, right), (2 - 2 * upwards, left):
                turns[i, place], turns[i, place + 1] = c, s

    smallest, largest = b.variable(abs(d[last])), b.variable(abs(d[last]))
    for i in crew.range(0, last):
        smallest.set(b.minimum(smallest, abs(d[i])))
        largest.set(larger(largest, larger(abs(d[i]), abs(e[i]))))
    with b.when(smallest * 1024 < largest) as is_graded:
        _chase_unshifted(crew, d, e, note)
    with b.otherwise(is_graded):
        _chase_shifted(crew, d, e, note)


def _chase_unshifted(crew: Crew, d: Matrix, e: Matrix, note: Step) -> None:
    """Demmel and Kahan's sweep, which subtracts nothing."""
    b, last = crew.b, e.rows
    right_c, left_c, left_s = [b.variable(x, d.dtype) for x in (1, 1, 0)]
    for i in crew.range(0, last):
        right = c, s, r = _rotation(d[i] * right_c, e[i])
        with b.when(i > 0):
            e[i - 1] = left_s * r
        left = _rotation(left_c * r, d[i + 1] * s)
        d[i] = left[2]
        _assign((right_c, c), (left_c, left[0]), (left_s, left[1]))
        note(i, right, left)
    end = d[last] * right_c
    d[last], e[last - 1] = end * left_c, end * left_s


def _chase_shifted(crew: Crew, d: Matrix, e: Matrix, note: Step) -> None:
    """Golub and Kahan's sweep. Its shift is the smaller singular value of the last two rows."""
    b, last = crew.b, e.rows
    x, y, corner = abs(d[last - 1]), abs(d[last]), e[last - 1]
    shift = 2 * x * (y / (_length(x + y, corner) + _length(x - y, corner)))
    f, g, beside = [b.variable(x) for x in ((d[0] - shift) * (1 + shift / d[0]), e[0], e[0])]
    for i in crew.range(0, last):
        right = c, s, r = _rotation(f, g)
        with b.when(i > 0):
            e[i - 1] = r
        above, below = c * beside - s * d[i], c * d[i + 1]
        left = c, s, r = _rotation(c * d[i] + s * beside, s * d[i + 1])
        d[i], d[i + 1] = r, c * below - s * above
        following = e[least(i + 1, last - 1)]
        _assign((f, c * above + s * below), (g, s * following), (beside, c * following))
        note(i, right, left)
    e[last - 1] = f


def _length(x: Scalar, y: Scalar) -> Scalar:
    """For a `y` that is not negligible, whose square does not underflow."""
    return x.builder.sqrt(x * x + y * y)


def _assign(*pairs: tuple[Any, Scalar]) -> None:
    for variable, value in pairs:
        variable.set(value)


def _put_in_order(
    crew: Crew, j: Index, are_singular: bool, d: Matrix, scale: Matrix, values: Matrix, *vectors: Matrix
) -> None:
    """Moves a value and its vectors to their place. `vectors` has the sources, and then the targets."""
    b, count = crew.b, len(vectors) // 2

    def precedes(i: Index) -> Scalar:
        x, y = (-abs(d[i]), -abs(d[j])) if are_singular else (d[i], d[j])
        return crew.index((x < y) | ((x == y) & (crew.index(i) < j)))

    place = crew.sum(0, d.rows, precedes, b.index)
    with crew.first():
        values[place] = (abs(d[j]) if are_singular else d[j]) / scale[0]
    for side, (source, target) in enumerate(zip(vectors[:count], vectors[count:], strict=True)):
        sign = b.copysign(1, d[j]) if are_singular and side == 0 else 1
        for i in crew.each(0, source.rows):
            target[i, place] = times(source[i, j], sign)
