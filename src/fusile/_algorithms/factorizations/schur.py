"""Eigenvalues of general matrices: balancing, Francis's double shifts, and the complex Schur form.

A real matrix stays real until only blocks of two rows are left on its diagonal. So its real eigenvalues have
no imaginary part at all, and the others come in exact pairs.
"""

from __future__ import annotations

import math

from fusile import _dtypes as dt
from fusile._algorithms.factorizations.arithmetic import (
    conj,
    epsilon,
    exponent,
    larger,
    over,
    power_of_two,
    size,
    squared,
    times,
    tiny,
    unit_scale,
)
from fusile._algorithms.factorizations.copies import copy, fill, normalized, upper
from fusile._algorithms.factorizations.matrix import Index, Matrix, least
from fusile._algorithms.factorizations.reflections import basis, find_reflection, reflect, to_hessenberg
from fusile._algorithms.factorizations.teams import Crew, Team
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar

MOST_SWEEPS_A_VALUE = 40
MOST_BALANCINGS = 64

#: What is remembered of the last sweep: the ends of its block, and how many sweeps that block has had.
_LOW, _HIGH, _SWEEPS = range(3)


def eig(team: Team, source: Matrix, w: Matrix, *vectors: Matrix) -> None:
    a, scale = normalized(team, copy, source)
    n, weights = a.rows, fill(team, team.matrix(a.rows, 1, scale.dtype), _one)
    team.iterate(_balance, MOST_BALANCINGS, 1, a, weights)
    taus = to_hessenberg(team, a, is_hermitian=False)
    bases = [basis(team, a, taus, n, 1) for _ in vectors]
    fill(team, a, upper, a, 1)

    block, bulge = fill(team, team.matrix(3, 1, dt.int32), _whole, n), team.matrix(4, 1, a.dtype)
    team.iterate(_sweep, MOST_SWEEPS_A_VALUE * (n + 8), 1, a, block, bulge, *bases)
    team.run(_check_converged, block, scale, a)
    t, *bases = [fill(team, team.matrix(n, n, w.dtype), copy, x) for x in (a, *bases)]
    team.run(_split_blocks, t, *bases)
    fill(team, w, _unscaled, t, scale)
    for v, z in zip(vectors, bases, strict=True):
        x, y = team.matrix(n, n, w.dtype), team.matrix(n, n, w.dtype)
        team.map(_substitute, n, x, t)
        team.map(_transform_back, n, y, x, z, weights)
        team.map(_make_unit, n, v, y, t, a.dtype.kind != "c")


def _one(b: Builder, i: Index, j: Index) -> int:
    return 1


def _whole(b: Builder, i: Index, j: Index, n: Index) -> Scalar:
    return b.astype(i == _HIGH, b.index) * (n - 1)


def _unscaled(b: Builder, i: Index, j: Index, t: Matrix, scale: Matrix) -> Scalar:
    return over(t[i, i], scale[0])


def _check_converged(crew: Crew, block: Matrix, scale: Matrix, a: Matrix) -> None:
    """`a` is to carry the fault to the results."""
    message = "Eigenvalues did not converge, or the array contains infs or NaNs"
    crew.fail((block[_HIGH] > 1) | crew.b.isnan(scale[0]), message)


def _balance(crew: Crew, part: Index, a: Matrix, weights: Matrix) -> Scalar:
    """Scales each column and its row by powers of two, to like sizes. Tells if they all were already."""
    b, real = crew.b, weights.dtype
    is_balanced = b.variable(True, dt.bool_)
    with b.range(0, a.rows) as k:
        column = crew.sum(0, a.rows, lambda i: size(a[i, k]), real)
        row = crew.sum(0, a.rows, lambda j: size(a[k, j]), real)
        factor = power_of_two((exponent(row) - exponent(column)) >> 1, real)
        weight = weights[k] * factor
        helps = (column > 0) & (row > 0) & (column * factor + row / factor < 0.95 * (column + row))
        helps &= (weight > tiny(real)) & (weight < 1 / tiny(real))
        crew.sync()
        for i in crew.each(0, b.select(helps, crew.index(a.rows), 0)):
            with b.when(i == k) as on_diagonal:
                weights[k] = weight
            with b.otherwise(on_diagonal):
                a[i, k], a[k, i] = times(a[i, k], factor), over(a[k, i], factor)
        crew.sync()
        is_balanced.set(is_balanced & ~helps)
    return is_balanced.get()


def _sweep(crew: Crew, part: Index, h: Matrix, block: Matrix, bulge: Matrix, *bases: Matrix) -> Scalar:
    """Chases a bulge down the last block of more than two rows. `bulge` has room for a reflection."""
    b, tau = crew.b, bulge[3:]
    with crew.first():
        _find_block(crew.solo, h, block)
        with b.when(block[_HIGH] > 1):
            low, stop = block[_LOW], block[_HIGH] + 1
            _raise_bulge(b, h[low:stop, low:stop], block[_SWEEPS], bulge)
    crew.sync()
    low, high = crew.index(block[_LOW]), crew.index(block[_HIGH])
    for k in crew.range(low, b.select(high > 1, high, low)):
        stop = least(k + 3, high + 1)
        v, column = bulge[: stop - k], h[k:stop, k - 1]
        with crew.first():
            for i in crew.solo.range(0, b.select(k > low, v.rows, 0)):
                v[i], column[i] = column[i], 0
            find_reflection(crew.solo, v, tau)
            with b.when(k > low):
                column[0] = v[0]
        crew.sync()
        # The eigenvalues alone do not depend on what lies outside the block.
        top, right = (0, h.columns) if bases else (low, high + 1)
        rows, columns = h[k:stop, k:right], h.H[k:stop, top : least(k + 4, high + 1)]
        for lines in rows, columns, *[z.H[k:stop, :] for z in bases]:
            crew.map(reflect, lines.columns, lines, v, tau, True)
    return high <= 1


def _find_block(crew: Crew, h: Matrix, block: Matrix) -> None:
    b = crew.b
    low, high = b.variable(block[_HIGH], b.index), b.variable(block[_HIGH], b.index)
    with b.block() as search:
        for i in crew.backwards(high.get()):
            with b.when(_splits_after(b, h, i)):
                h[i + 1, i] = 0
                with b.when(high - low > 1):
                    b.leave(search)
                high.set(i)
            low.set(i)
    block[_SWEEPS] = b.select(high == block[_HIGH], block[_SWEEPS] + 1, 1)
    block[_LOW], block[_HIGH] = low, high


def _splits_after(b: Builder, h: Matrix, i: Scalar) -> Scalar:
    """The usual test, and then Ahues and Tisseur's, which spares the small eigenvalues of a graded matrix."""
    rounding, first, second = 2 * epsilon(h.dtype), h[i, i], h[i + 1, i + 1]
    below, above, floor = size(h[i + 1, i]), size(h[i, i + 1]), tiny(h.dtype) / rounding
    near = size(first) + size(second)
    beside = size(h[i, b.maximum(i - 1, 0)]) + size(h[least(i + 2, h.rows - 1), i + 1])
    is_small = below <= rounding * b.select(near == 0, beside, near)
    scale = unit_scale(larger(near, larger(below, above)))
    is_harmless = below * scale * above <= rounding * (size(second) * scale * size(first - second)) + floor
    return (below <= floor) | (is_small & is_harmless)


def _raise_bulge(b: Builder, h: Matrix, sweeps: Scalar, bulge: Matrix) -> None:
    """The first column of `(h - x)(h - y)`, for the eigenvalues x and y of the last two rows.

    Every tenth sweep takes other shifts, since these can go round in a cycle.
    """
    last = h.rows - 1
    is_stuck, wobble = sweeps % 10 == 0, size(h[last, last - 1]) + size(h[last - 1, last - 2])
    centre = h[last, last] + 0.75 * wobble
    others = centre, (-0.4375 * wobble).astype(h.dtype), wobble.astype(h.dtype), centre
    corner = [h[last - i, last - j] for i in (1, 0) for j in (1, 0)]
    p, q, r, s = [b.select(is_stuck, x, y) for x, y in zip(others, corner, strict=True)]
    p, s, following = h[0, 0] - p, h[0, 0] - s, h[1, 1] - s
    scale = unit_scale(size(p) + size(q) + size(h[1, 0]))
    below = times(h[1, 0], scale)
    bulge[0] = times(p, scale) * s - times(q, scale) * r + below * h[0, 1]
    bulge[1], bulge[2] = below * (p + following), below * h[2, 1]


def _split_blocks(crew: Crew, t: Matrix, *bases: Matrix) -> None:
    """Makes each block of two rows triangular, by a rotation to one of its eigenvectors."""
    b = crew.b
    with b.range(0, t.rows - 1) as k:
        block = t[k : k + 2, k : k + 2]
        first, second, lead = _eigenvalues(b, block)
        is_block, scale = block[1, 0] != 0, unit_scale(larger(size(lead), size(block[1, 0])))
        c, s = times(lead, scale), times(block[1, 0], scale)
        length = b.sqrt(squared(c) + squared(s))
        c, s = over(c, length), over(s, length)
        crew.sync()
        with b.when(is_block):
            for lines in [t[k:, k + 2 :], t.H[k:, :k], *[z.H[k:, :] for z in bases]] if bases else ():
                for j in crew.each(0, lines.columns):
                    x, y = lines[0, j], lines[1, j]
                    lines[0, j], lines[1, j] = conj(c) * x + conj(s) * y, c * y - s * x
            with crew.first():
                x, y = [block[i, 1] * conj(c) - block[i, 0] * conj(s) for i in range(2)]
                block[0, 0], block[0, 1] = first, conj(c) * x + conj(s) * y
                block[1, 0], block[1, 1] = 0, second
        crew.sync()


def _eigenvalues(b: Builder, block: Matrix) -> tuple[Scalar, Scalar, Scalar]:
    """Both, and the first less the last element, which with the element below makes its eigenvector."""
    half, above, below = times(block[0, 0] - block[1, 1], 0.5), block[0, 1], block[1, 0]
    scale = unit_scale(larger(size(half), b.sqrt(size(above)) * b.sqrt(size(below))))
    product = times(times(above, scale) * below, scale)
    root = over(b.sqrt(times(half, scale) * times(half, scale) + product), scale)
    is_pair = (root.real == 0) & (half.imag == 0) & (block[1, 1].imag == 0)
    agreement = b.select(is_pair, root.imag, (conj(times(half, scale)) * root).real)
    lead = half + b.select(agreement < 0, -root, root)
    push = b.select(lead == 0, 0, over(product / times(lead, scale), scale))
    first = b.select(is_pair, block[1, 1] + lead, block[0, 0] + push)
    return first, b.select(is_pair, conj(first), block[1, 1] - push), lead


def _substitute(crew: Crew, j: Index, vectors: Matrix, t: Matrix) -> None:
    """An eigenvector of a triangular matrix. It is scaled down whenever an element would exceed 1."""
    b, x, value = crew.b, vectors[:, j], t[j, j]
    least_gap = larger(epsilon(t.dtype) * size(value), math.sqrt(tiny(t.dtype)))
    for i in crew.each(0, j + 1):
        x[i] = b.select(crew.index(i) == j, 1, -t[i, j])
    crew.sync()
    for k in crew.backwards(crew.index(j)):
        gap = t[k, k] - value
        known = x[k] / b.select(size(gap) < least_gap, least_gap.astype(t.dtype), gap)
        scale = unit_scale(larger(size(known), 1))
        known = times(known, scale)
        crew.sync()
        for i in crew.each(0, j + 1):
            x[i] = b.select(k == i, known, times(x[i], scale) - b.select(k > i, t[i, k] * known, 0))
        crew.sync()


def _transform_back(crew: Crew, j: Index, y: Matrix, x: Matrix, z: Matrix, weights: Matrix) -> None:
    def element(i: Index) -> Scalar:
        return crew.solo.sum(0, j + 1, lambda k: z[i, k] * x[k, j], y.dtype)

    for i in crew.each(0, y.rows):
        y[i, j] = times(element(i), weights[i])


def _make_unit(crew: Crew, j: Index, v: Matrix, y: Matrix, t: Matrix, is_real: bool) -> None:
    """Its largest element becomes real and positive."""
    b, x = crew.b, y[:, j]
    peak = x[crew.place_of_largest(x.rows, lambda i: abs(x[i]), x.dtype)]
    keeps_imag = (t[j, j].imag != 0) | (not is_real)

    def element(i: Index) -> Scalar:
        ratio = x[i] / peak
        return b.select(x[i] == peak, 1, b.select(keeps_imag, ratio, ratio.real.astype(x.dtype)))

    length = b.sqrt(crew.sum(0, x.rows, lambda i: squared(element(i)), dt.real_part(x.dtype)))
    for i in crew.each(0, x.rows):
        v[i, j] = over(element(i), length)
