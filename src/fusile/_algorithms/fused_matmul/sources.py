"""Whether a product of a few rows absorbs the nest that computes its matrix.

It then uses each element where it is computed. The result is all that it writes.
"""

from __future__ import annotations

from dataclasses import replace

from fusile import _dtypes as dt
from fusile._algorithms.fused_matmul import few_rows, few_rows_cpu, matrices
from fusile._algorithms.fused_matmul.few_rows import COLUMNS, INNER, QUAD
from fusile._compiler.tensor_cores import BLOCK
from fusile._fusion.absorption import Pair
from fusile._fusion.nest import Nest, Output, Term, TermKind
from fusile._fusion.schedules import Schedule
from fusile._fusion.spec import Axes, separate
from fusile._integers import ceil_div, power_above
from fusile._runtime import Gemm, Limits

#: An item's block, the items of a group, and how far their loop is unrolled.
ON_TENSOR_CORES, WIDE, NARROW = ((2, 16), 256, 2), ((4, 8), 128, 1), ((2, 8), 256, 1)

#: A longer one must have columns in proportion, or too few groups would share the work.
LONG_INNER_AXIS = 2048


def schedule(pair: Pair, gemm: Gemm) -> Schedule | None:
    nest, limits, (dtype, _, _, n, k, a, b, *_) = pair.nest, pair.engine.limits, gemm
    if dt.widened(dtype) is not dt.float32 or a.transposed or pair.operands[0] == pair.operands[1]:
        return None
    ((element, store),), (lines, length) = nest.outputs, (n, k) if b.transposed else (k, n)
    if store is None or nest.reduced or nest.cost > matrices.MOST_COST or b.offset or b.leading != length:
        return None
    if (lined := matrices.in_lines(nest, store, lines, length)) is None:
        return None

    axes = [lined.kept, lined.reduced] if b.transposed else [lined.reduced, lined.kept]
    largest = max(lined.loads, key=lined.footprint, default=None)
    along = COLUMNS if largest and largest.strides[axes[COLUMNS][-1]] == 1 else INNER
    rows, product = len(lined.accesses), len(lined.terms) + 1
    terms = (
        Term(TermKind.TABLE, dtype, rows),
        Term(TermKind.MAP, dtype, matrices.PRODUCT, (element, product - 1)),
    )
    nest = replace(
        lined,
        terms=[*lined.terms, *terms],
        outputs=[Output(product, rows + 1)],
        accesses=[
            *lined.accesses,
            *[matrices.whole(lined, x, dtype) for x in (pair.operands[0], pair.result)],
        ],
        wide=lined.wide or matrices.is_wide(gemm),
    )
    return (_on_gpu if limits.simt else _on_cpu)(nest, axes, along, gemm, limits)


def _on_gpu(nest: Nest, axes: Axes, along: int, gemm: Gemm, limits: Limits) -> Schedule | None:
    """Memory runs `along` one of the axes."""
    dtype, _, m, n, k, a = gemm[:6]
    has_tensor_cores = limits.tensor_cores and dtype in dt.HALVES and k % (QUAD * 2 * BLOCK) == 0
    block, items, unroll = ON_TENSOR_CORES if has_tensor_cores else WIDE if n >= 64 * limits.cores else NARROW
    if k % block[INNER] or a.offset % BLOCK or a.leading % BLOCK or k > max(LONG_INNER_AXIS, 4 * n):
        return None
    width = block[along]
    while nest.extents[axes[along][-1]] % width:
        width //= 2
    rows = max(power_above(m), BLOCK if has_tensor_cores else 1)
    options = few_rows.Options(rows, block, along, width, items, has_tensor_cores, unroll)
    if items > limits.group_size or options.totals * dt.float32.itemsize > limits.shared_bytes:
        return None
    spec, geometry = separate(nest, axes, matrices.sizes(gemm), along, width)
    return Schedule(few_rows.build, options, spec, geometry, (ceil_div(n, options.strip), 1, 1))


def _on_cpu(nest: Nest, axes: Axes, along: int, gemm: Gemm, limits: Limits) -> Schedule | None:
    lanes = limits.vector_bytes // dt.float32.itemsize
    if along != INNER or gemm.k % lanes:
        return None
    spec, geometry = separate(nest, axes, matrices.sizes(gemm))
    if any(len(pattern.strides[INNER]) > 1 for pattern in spec.patterns):
        return None  # a loop that divides would not vectorize
    return Schedule(few_rows_cpu.build, lanes, spec, geometry, (ceil_div(gemm.n, few_rows_cpu.STRIP), 1, 1))
