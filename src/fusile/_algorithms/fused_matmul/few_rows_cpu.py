"""The CPU's kernel for what `few_rows.py` does, where memory runs along the inner axis.

A group computes a panel of a few columns, which stays in the nearest cache while all the rows pass by.
Each result has a vector of totals. Its lanes are spelled out as scalars, which LLVM joins.
"""

from __future__ import annotations

from itertools import product

from fusile import _dtypes as dt
from fusile._algorithms.fused_matmul.few_rows import COLUMNS, INNER, MOST, parts_of
from fusile._fusion.emitter import Coordinate, Emitter, Template
from fusile._fusion.spec import Spec

STRIP = 4  #: the columns of a group
_ROWS = 2  # that are multiplied together
_DEPTH = 1024  # of a panel


def build(spec: Spec, lanes: int) -> Template:
    """The number of `lanes` divides the inner axis."""
    emitter = Emitter(spec, 1, dt.int64)
    b, (element, x, out) = emitter.builder, parts_of(emitter)
    m, n, k = emitter.size("m"), emitter.extent(COLUMNS), emitter.extent(INNER)
    panel, sums = (
        b.local(dt.float32, STRIP * _DEPTH, "panel"),
        b.local(dt.float32, MOST * STRIP * lanes, "sums"),
    )
    first = b.position("group_id") * STRIP
    block = list(product(range(_ROWS), range(STRIP), range(lanes)))

    with b.range(0, (m + (m & 1)) * (STRIP * lanes), independent=True) as cell:
        sums[cell] = 0
    with b.range(0, k, _DEPTH) as start:
        depth = b.minimum(k - start, _DEPTH)
        with b.range(0, STRIP, unroll=1) as across:
            column = Coordinate(b.minimum(first + across, n - 1))
            emitter.load_invariants([element], (column,), INNER)
            with b.range(0, depth, independent=True) as step:
                point = column, Coordinate(start + step)
                (panel[across * _DEPTH + step],) = emitter.values([element], point)
        with b.range(0, m, _ROWS, unroll=1) as top:
            rows = [b.minimum(top + i, m - 1) for i in range(_ROWS)]
            lines = [x.offset + row * x.leading + start for row in rows]
            totals = [b.variable(sums[top * (STRIP * lanes) + place]) for place in range(len(block))]
            with b.range(0, depth, lanes, unroll=1) as step:
                xs = [
                    [x.data[line + step + lane].astype(dt.float32) for lane in range(lanes)] for line in lines
                ]
                ys = [[panel[step + (j * _DEPTH + lane)] for lane in range(lanes)] for j in range(STRIP)]
                for total, (i, j, lane) in zip(totals, block, strict=True):
                    total.set(b.multiply_add(xs[i][lane], ys[j][lane], total))
            for place, total in enumerate(totals):
                sums[top * (STRIP * lanes) + place] = total
    with b.range(0, m, unroll=1) as row, b.range(0, b.minimum(n - first, STRIP), unroll=1) as across:
        head, *others = [sums[(row * STRIP + across) * lanes + lane] for lane in range(lanes)]
        out[row * n + first + across] = sum(others, head)
    return emitter.finish()
