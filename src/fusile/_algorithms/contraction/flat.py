"""The GPU's kernel for too few rows to fill a tile. An item sums one part of one result."""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile._algorithms.tiled_matmul.operands import Tabled, matrices, take
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._dtypes import DType


def build(variant: tuple[DType, DType, int, bool]) -> ir.Kernel:
    """Takes what the tiled product takes, but the batch for the parts' length.

    The parts interleave, so that neighbouring items read neighbouring elements.
    """
    dtype, index, items, in_parts = variant
    b, wide = Builder("contraction", index=index, group=(items, 1, 1)), dt.widened(dtype)
    tables = b.buffer(index, "tables")
    out = matrices(b, wide, "out", None) if in_parts else Tabled(b, dtype, "out", tables)
    left, right = Tabled(b, dtype, "a", tables), Tabled(b, dtype, "b", tables)
    m, n, k, parts, batches = (b.parameter(index, name) for name in ("m", "n", "k", "parts", "batches"))
    rest, part = take(b.global_id(), parts)
    rest, column = take(rest, n)
    batch, row = take(rest, m)
    with b.when(batch < batches):
        xs, ys = left.line(batch, row, part, False), right.line(batch, part, column, True)
        total = b.variable(0, wide, "total")
        with b.range(0, b.primitive("div", k - part + parts - 1, parts)) as step:
            x, y = left.data[xs(step * parts)].astype(wide), right.data[ys(step * parts)].astype(wide)
            total.set(b.multiply_add(x, y, total))
        out.data[out.at(batch * parts + part, row, column)] = total
    return b.finish()
