"""Sorts short rows in shared memory, with Batcher's bitonic network. A tile holds as many rows as fit.

A network is not stable, so equal keys are ordered by where they came from.
"""

from __future__ import annotations

from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, cooperates, index_type, launch
from fusile._algorithms.ordering import bits_type, sort_key
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._fusion.schedules.launch import ceil_div, log2, power_above
from fusile._runtime import Memory

LONGEST_ROW = 2048


class _Variant(NamedTuple):
    dtype: DType
    index_type: DType
    group: int


def order(source: Memory, dtype: DType, rows: int, length: int, descending: bool) -> Memory:
    """For each row, the int32 indices that sort it."""
    engine, padded = source.engine, power_above(length)
    group = GROUP if cooperates(engine.limits) else 1
    variant = _Variant(dtype, index_type(engine.limits, rows * padded), group)
    out = engine.allocate(rows * length * dt.int32.itemsize)
    tiles = ceil_div(rows * padded, LONGEST_ROW)
    launch(engine, _build, variant, tiles, [out, source], rows, length, log2(padded), descending)
    return out


def _build(variant: _Variant) -> ir.Kernel:
    dtype, index, group = variant
    b = Builder("sort_rows", index=index, group=(group, 1, 1))
    out, source = b.buffer(dt.int32, "out"), b.buffer(bits_type(dtype), "source")
    rows, length, levels = (b.parameter(index, name) for name in ("rows", "length", "levels"))
    descending = b.parameter(dt.bool_, "descending")
    key_type = dt.uint64 if dtype.itemsize == 8 else dt.uint32
    keys, origins = b.shared(key_type, LONGEST_ROW, "keys"), b.shared(dt.uint16, LONGEST_ROW, "origins")
    item, first = b.position("local_id"), b.position("group_id") * LONGEST_ROW
    cells = b.minimum((rows << levels) - first, LONGEST_ROW)

    def place_of(cell: Scalar) -> tuple[Scalar, Scalar]:
        """A cell's column, and the position of that element in memory."""
        column = cell & ((1 << levels) - 1)
        return column, ((first + cell) >> levels) * length + column

    def meet() -> None:
        if group > 1:
            b.barrier()

    with b.range(item, cells, group) as cell:
        column, position = place_of(cell)
        keys[cell], origins[cell] = dt.integer_range(key_type)[-1], column
        with b.when(column < length):
            keys[cell] = sort_key(b, source[position], dtype, descending)
    meet()
    with b.range(0, levels) as level, b.range(0, level + 1) as step:
        distance = 1 << (level - step)
        # The first step of a merge pairs mirrored cells, after which every exchange goes the same way.
        partner = b.select(step == 0, 2 * distance - 1, distance)
        with b.range(item, cells >> 1, group) as pair:
            low = pair + (pair & -distance)
            high = low ^ partner
            for_low, for_high = (keys[low], origins[low]), (keys[high], origins[high])
            swaps = b.select(for_low[0] == for_high[0], for_high[1] < for_low[1], for_high[0] < for_low[0])
            for table, x, y in zip((keys, origins), for_low, for_high, strict=True):
                table[low], table[high] = b.select(swaps, y, x), b.select(swaps, x, y)
        meet()
    with b.range(item, cells, group) as cell:
        column, position = place_of(cell)
        with b.when(column < length):
            out[position] = origins[cell]
    return b.finish()
