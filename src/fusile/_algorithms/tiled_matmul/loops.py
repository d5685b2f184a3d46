"""The CPU's matmul kernel for what BLAS lacks. A group computes one block of the result.

The block's totals and a contiguous copy of a panel of `b` stay in the cache, whatever the strides are.
The innermost loop runs along a row of both, so it vectorizes.
"""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile._algorithms.tiled_matmul.operands import Strided, take, tiles
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._dtypes import DType

ROWS, COLUMNS = 64, 128
_DEPTH = 32  # of a panel
_STEPS = 4  # of the inner axis, for each time that a total is loaded and stored


def build(variant: tuple[DType, tuple[bool, ...]]) -> ir.Kernel:
    """Takes the matrices `out`, `a` and `b`, then m, n and k. The grid has a group for each block."""
    dtype, transposed = variant
    b = Builder("matmul", index=dt.int64, group=(1, 1, 1))
    out, left, right = (
        Strided.declared(b, dtype, *each) for each in zip(("out", "a", "b"), transposed, strict=True)
    )
    m, n, k = (b.parameter(b.index, name) for name in "mnk")
    wide = dt.widened(dtype)
    totals, panel = b.local(wide, ROWS * COLUMNS, "totals"), b.local(wide, _DEPTH * COLUMNS, "panel")

    rest, block_column = take(b.position("group_id"), tiles(n, COLUMNS))
    batch, block_row = take(rest, tiles(m, ROWS))
    top, first = block_row * ROWS, block_column * COLUMNS
    rows, columns = b.minimum(m - top, ROWS), b.minimum(n - first, COLUMNS)

    with b.range(0, rows) as i, b.range(0, columns, independent=True) as j:
        totals[i * COLUMNS + j] = 0
    with b.range(0, k, _DEPTH) as start:
        depth = b.minimum(k - start, _DEPTH)
        # Steps beyond the end read the last one again, and count as zero.
        with b.range(0, tiles(depth, _STEPS) * _STEPS) as p, b.range(0, columns, independent=True) as j:
            value = right.data[right.at(batch, start + b.minimum(p, depth - 1), first + j)]
            panel[p * COLUMNS + j] = b.select(p < depth, value, 0)
        with b.range(0, rows) as i, b.range(0, depth, _STEPS) as p:
            steps, factors = [p + step for step in range(_STEPS)], []
            for step in steps:
                value = left.data[left.at(batch, top + i, start + b.minimum(step, depth - 1))]
                factors.append(b.select(step < depth, value.astype(wide), 0))
            with b.range(0, columns, independent=True) as j:
                total = totals[i * COLUMNS + j]
                for step, factor in zip(steps, factors, strict=True):
                    total = b.multiply_add(factor, panel[step * COLUMNS + j], total)
                totals[i * COLUMNS + j] = total
    with b.range(0, rows) as i, b.range(0, columns, independent=True) as j:
        out.data[out.at(batch, top + i, first + j)] = totals[i * COLUMNS + j]
    return b.finish()
