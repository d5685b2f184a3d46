"""Generated matrix products, for the devices and dtypes that have no BLAS.

Sizes and strides travel as arguments. They choose only among a few tilings, layouts and index widths.
"""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile._algorithms.groups import launch
from fusile._algorithms.tiled_matmul import loops, simt
from fusile._algorithms.tiled_matmul.simt import RUN, Tiling
from fusile._dtypes import DType
from fusile._integers import ceil_div
from fusile._runtime import Engine, Gemm, Limits, Matrix, Memory

#: Largest first. The last two are for devices that can't hold the others.
TILINGS = (
    Tiling(side=16, share=8, depth=8),
    Tiling(side=16, share=4, depth=16),
    Tiling(side=8, share=4, depth=8),
    Tiling(side=4, share=4, depth=4),
    Tiling(side=1, share=4, depth=4),
)

_FEWEST_ITEMS = 64  # smaller groups leave lanes of a GPU idle
_GROUPS_A_CORE = 4  # what a long inner axis is cut up to reach
_SHORTEST_PART = 256
_NARROW_INDEX = 1 << 30  # leaves room to round sizes up to tiles


def multiply(engine: Engine, spec: Gemm, out: Memory, a: Memory, b: Memory, whole: bool) -> None:
    """What a back end's routine for the spec does, for any dtype. With `whole`, it replaces all of `out`."""
    if engine.limits.simt:
        _multiply_in_tiles(engine, spec, out, a, b, whole)
    else:
        _multiply_in_blocks(engine, spec, out, a, b, whole)


def _multiply_in_blocks(engine: Engine, spec: Gemm, out: Memory, a: Memory, b: Memory, whole: bool) -> None:
    m, n, matrices = spec.m, spec.n, [spec.out, spec.a, spec.b]
    if n < min(m, 16):  # rows this short don't fill vectors, so compute the transpose
        m, n, a, b = n, m, b, a
        matrices = [x._replace(transposed=not x.transposed) for x in (spec.out, spec.b, spec.a)]
    variant = spec.dtype, tuple(x.transposed for x in matrices)
    groups = spec.batch * ceil_div(m, loops.ROWS) * ceil_div(n, loops.COLUMNS)
    launch(engine, loops.build, variant, groups, [out, a, b], *_strides(*matrices), m, n, spec.k, whole=whole)


def _multiply_in_tiles(engine: Engine, spec: Gemm, out: Memory, a: Memory, b: Memory, whole: bool) -> None:
    dtype, batch, m, n, k = spec[:5]
    tiling = choose_tiling(engine.limits, dtype, batch, m, n, k)
    groups = tiling.groups(batch, m, n)
    parts, span = cut_inner_axis(engine.limits.cores, groups, k, tiling.depth)

    result, target, layout = dtype, out, spec.out
    if parts > 1:
        result = simt.accumulator(dtype)
        target = engine.allocate(batch * parts * m * n * result.itemsize)
        layout = layout._replace(offset=0, leading=n, batch_stride=m * n)
    largest = max(m, n, k, *[memory.nbytes // dtype.itemsize for memory in (out, a, b, target)])
    index = dt.int32 if largest < _NARROW_INDEX else dt.int64
    aligned = is_aligned(spec._replace(out=layout), RUN)
    variant = simt.Variant(dtype, result, index, tiling, spec.a.transposed, spec.b.transposed, aligned)
    scalars = *_strides(layout, spec.a, spec.b), m, n, k, parts, span
    launch(engine, simt.build, variant, groups * parts, [target, a, b], *scalars, whole=whole or parts > 1)
    if parts > 1:
        adding, groups = (dtype, index, tiling.items, False), ceil_div(batch * m * n, tiling.items)
        scalars = *_strides(spec.out), batch, m, n, parts
        launch(engine, simt.build_sum, adding, groups, [out, target], *scalars, whole=whole)


def cut_inner_axis(cores: int, groups: int, k: int, unit: int) -> tuple[int, int]:
    """The number of parts that keeps the cores busy, and their length, which is a multiple of `unit`."""
    wanted = max(1, min(_GROUPS_A_CORE * cores // groups, k // _SHORTEST_PART))
    span = ceil_div(k, wanted * unit) * unit
    return ceil_div(k, span), span


def choose_tiling(limits: Limits, dtype: DType, batch: int, m: int, n: int, k: int) -> Tiling:
    """The largest that the device can hold, that is not mostly padding, and that leaves no core idle."""
    has_registers = limits.gpu and dtype.itemsize <= 4
    possible = [
        tiling
        for tiling in TILINGS
        if tiling.items <= limits.group_size
        and tiling.shared_bytes(dtype) <= limits.shared_bytes
        and (has_registers or tiling.share == RUN)
    ]
    sensible = [tiling for tiling in possible if tiling.items >= _FEWEST_ITEMS] or possible[:1]
    parts = max(k // _SHORTEST_PART, 1)
    for tiling in sensible:
        if 2 * min(m, n) > tiling.tile and tiling.groups(batch, m, n) * parts >= limits.cores:
            return tiling
    return sensible[-1]


def is_aligned(spec: Gemm, run: int) -> bool:
    """Whether the lines of all three matrices consist of whole and aligned runs."""
    m, n, k = spec.m, spec.n, spec.k
    return not any(
        number % run
        for x, rows, columns in ((spec.a, m, k), (spec.b, k, n), (spec.out, m, n))
        for number in (x.offset, x.leading, x.batch_stride, rows if x.transposed else columns)
    )


def _strides(*matrices: Matrix) -> list[int]:
    """The arguments of a `Strided` for each."""
    return [value for x in matrices for value in (x.offset, x.batch_stride, x.leading)]
