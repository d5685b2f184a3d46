"""Matrix products of arrays with any axes and strides, which are read where they lie.

A first launch writes the offset of each batch, row and column into tables. The product's kernel then knows
nothing of ranks or strides, so a few kernels serve them all. Every result is summed in one fixed order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.contraction import flat, lanes, tables
from fusile._algorithms.contraction.tables import Axis, Contraction
from fusile._algorithms.groups import GROUP, launch, position_type
from fusile._algorithms.tiled_matmul import choose_tiling, cut_inner_axis, simt
from fusile._compiler import ir
from fusile._dtypes import DType
from fusile._integers import ceil_div, round_up
from fusile._runtime import Engine, Limits, Memory
from fusile._runtime.protocol import OCCUPANCY

__all__ = ["Axis", "Contraction", "contract", "with_lanes_on"]

_CACHED = 1 << 15  # elements
_CORES = 16  # that a CPU is taken to have, so that its results do not depend on its threads
_FEWEST_ROWS = 8  # for a tile
_SHORTEST_PART, _LONGEST_PART = 64, 4096  # of the flat kernel. A longer running sum would lose digits


class _Product(NamedTuple):
    build: Callable[[Any], ir.Kernel]
    variant: Any
    groups: int
    parts: int
    arguments: tuple[int, ...]


def contract(
    engine: Engine, spec: Contraction, dtype: DType, out: Memory, a: Memory, b: Memory, whole: bool
) -> None:
    """On the CPU, `b` is in at least float32. With `whole`, this replaces all of `out`."""
    largest = max(out.nbytes, a.nbytes, b.nbytes) // dtype.itemsize
    (batch, m, n, k), index, layout, product = _plan(engine.limits, spec, dtype, position_type(largest))
    offsets, parts = tables.fill(engine, layout, index), product.parts
    target, places = out, layout.starts
    if parts > 1:
        target = engine.allocate(batch * parts * m * n * dt.widened(dtype).itemsize)
        places = [0, m * n, n, *places[3:]]
    scalars = *places, m, n, k, parts, *product.arguments
    launch(engine, *product[:3], [offsets, target, a, b], *scalars, whole=whole or parts > 1)
    if parts > 1:
        items = min(GROUP, engine.limits.group_size)
        adding, groups = (dtype, index, items, True), ceil_div(batch * m * n, items)
        scalars = *layout.starts[:3], batch, m, n, parts
        launch(engine, simt.build_sum, adding, groups, [offsets, out, target], *scalars, whole=whole)


def with_lanes_on(spec: Contraction, axis: Axis) -> Contraction:
    """For the CPU: the same sums, with one of the batch's or the columns' axes as the rows.

    Its stride in `b` is small. Whole vectors are read along it, so `b` needs room for one beyond its end.
    """
    batch, columns = (tuple([x for x in axes if x is not axis]) for axes in (spec.batch, spec.columns))
    return spec._replace(batch=batch + spec.rows, rows=(axis,), columns=columns)


@lru_cache(maxsize=1024)
def _plan(
    limits: Limits, spec: Contraction, dtype: DType, index: DType
) -> tuple[list[int], DType, tables.Tables, _Product]:
    layout, sizes = tables.lay_out(spec), spec.sizes
    batch, m, n, _ = sizes
    schedule = _in_lanes if not limits.simt else _in_tiles if m >= _FEWEST_ROWS else _flat
    product = schedule(limits, spec, dtype, index)
    if index is dt.int32 and position_type(max(layout.length, batch * m * n * product.parts)) is dt.int64:
        return _plan(limits, spec, dtype, dt.int64)
    return sizes, index, layout, product


def _in_lanes(limits: Limits, spec: Contraction, dtype: DType, index: DType) -> _Product:
    (batch, m, n, k), (rows,), width = spec.sizes, spec.rows, lanes.WIDEST
    if not rows.a:  # other groups read the same lines of `b`, and should find them in the cache
        width = min(round_up(_CACHED // (spec.inner[0].extent * m) + 1, lanes.HELD), width)
    count = lanes.count(dtype)
    if limits.vector_bytes == 64 and not rows.b and ceil_div(m, count) % 2 == 0:
        count *= 2  # two vectors for each column, to keep both multipliers busy
    groups = batch * ceil_div(m, count) * ceil_div(n, width)
    parts, span = cut_inner_axis(_CORES, groups, max(k, 1), 16 * lanes.DEPTH)
    out_step = rows.out if parts == 1 and rows.out <= 2 else 0
    variant = lanes.Variant(dtype, index, count, parts > 1, rows.a != 0, rows.b, out_step)
    a_run = _run([(axis.extent, axis.a) for axis in spec.inner])
    out_run = n if parts > 1 else _run([(axis.extent, axis.out) for axis in spec.columns])
    return _Product(lanes.build, variant, groups * parts, parts, (span, batch, width, a_run, out_run))


def _run(axes: list[tuple[int, int]]) -> int:
    """How many elements in turn are neighbours, along axes of these extents and strides."""
    run = 1
    for extent, stride in reversed(axes):
        if extent > 1 and stride != run:
            break
        run *= extent
    return run


def _in_tiles(limits: Limits, spec: Contraction, dtype: DType, index: DType) -> _Product:
    batch, m, n, k = spec.sizes
    tiling = choose_tiling(limits, dtype, batch, m, n, k)
    groups = tiling.groups(batch, m, n)
    parts, span = cut_inner_axis(limits.cores, groups, max(k, 1), tiling.depth)
    result = dt.widened(dtype) if parts > 1 else dtype
    b_transposed = spec.inner[-1].extent > spec.columns[-1].extent  # items load along the longer lines
    variant = simt.Variant(dtype, result, index, tiling, False, b_transposed, False, (parts == 1, True))
    return _Product(simt.build, variant, groups * parts, parts, (span,))


def _flat(limits: Limits, spec: Contraction, dtype: DType, index: DType) -> _Product:
    (batch, m, n, k), items = spec.sizes, min(GROUP, limits.group_size)
    wanted = min(OCCUPANCY * limits.cores // (batch * m * n), k // _SHORTEST_PART, _LONGEST_PART)
    parts = max(wanted, ceil_div(k, _LONGEST_PART), 1)
    groups = ceil_div(batch * m * n * parts, items)
    return _Product(flat.build, (dtype, index, items, parts > 1), groups, parts, (batch,))
