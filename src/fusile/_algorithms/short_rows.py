"""Sorts rows that fit in shared memory, in one kernel. A tile holds as many rows as it can.

A group runs Batcher's bitonic network, which is stable because equal keys are ordered by where they came
from. A task of the CPU counts for each key how many precede it: quadratic, but all in vectors.
"""

from __future__ import annotations

from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, cooperates, index_type, launch
from fusile._algorithms.ordering import key_type, sort_key
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._integers import ceil_div, log2, power_above
from fusile._runtime import Limits, Memory

_TILE = 2048
_LONGEST_COUNTED = 256


class _Variant(NamedTuple):
    dtype: DType
    index_type: DType
    group: int


def longest(limits: Limits) -> int:
    return _TILE if cooperates(limits) else _LONGEST_COUNTED


def order(source: Memory, dtype: DType, rows: int, length: int, descending: bool) -> Memory:
    """For each row, the int32 indices that sort it."""
    engine, padded = source.engine, power_above(length)
    build, group = (_build_network, GROUP) if cooperates(engine.limits) else (_build_counting, 1)
    variant = _Variant(dtype, index_type(engine.limits, rows * padded), group)
    out = engine.allocate(rows * length * dt.int32.itemsize)
    tiles = ceil_div(rows * padded, _TILE)
    launch(engine, build, variant, tiles, [out, source], rows, length, log2(padded), descending)
    return out


class _Tile:
    """A group's rows, each padded to `1 << levels` cells."""

    def __init__(self, variant: _Variant) -> None:
        self.builder = b = Builder("sort_rows", index=variant.index_type, group=(variant.group, 1, 1))
        self._dtype = variant.dtype
        self.out, self._source = (
            b.buffer(dt.int32, "out"),
            b.buffer(dt.WORDS[variant.dtype.itemsize], "source"),
        )
        rows, self.length, self.levels = (b.parameter(b.index, name) for name in ("rows", "length", "levels"))
        self._descending = b.parameter(dt.bool_, "descending")
        self.keys = b.shared(key_type(variant.dtype), _TILE, "keys")
        self._first = b.position("group_id") * _TILE
        self.cells = b.minimum((rows << self.levels) - self._first, _TILE)

    def row_start(self, cell: Scalar) -> Scalar:
        return ((self._first + cell) >> self.levels) * self.length

    def key_at(self, position: Scalar) -> Scalar:
        return sort_key(self.builder, self._source[position], self._dtype, self._descending)


def _build_network(variant: _Variant) -> ir.Kernel:
    tile = _Tile(variant)
    b, keys = tile.builder, tile.keys
    item, origins = b.position("local_id"), b.shared(dt.uint16, _TILE, "origins")
    last = (1 << tile.levels) - 1
    with b.range(item, tile.cells, GROUP, unroll=1) as cell:
        column = cell & last
        keys[cell], origins[cell] = dt.integer_range(keys.dtype)[-1], column
        with b.when(column < tile.length):
            keys[cell] = tile.key_at(tile.row_start(cell) + column)
    b.barrier()
    with b.range(0, tile.levels) as level, b.range(0, level + 1) as step:
        distance = 1 << (level - step)
        # The first step of a merge pairs mirrored cells, after which every exchange goes the same way.
        partner = b.select(step == 0, 2 * distance - 1, distance)
        with b.range(item, tile.cells >> 1, GROUP) as pair:
            low = pair + (pair & -distance)
            high = low ^ partner
            at_low, at_high = (keys[low], origins[low]), (keys[high], origins[high])
            with b.when(b.select(at_low[0] == at_high[0], at_high[1] < at_low[1], at_high[0] < at_low[0])):
                (keys[low], origins[low]), (keys[high], origins[high]) = at_high, at_low
        b.barrier()
    with b.range(item, tile.cells, GROUP, unroll=1) as cell, b.when(cell & last < tile.length):
        tile.out[tile.row_start(cell) + (cell & last)] = origins[cell]
    return b.finish()


def _build_counting(variant: _Variant) -> ir.Kernel:
    tile = _Tile(variant)
    b, keys = tile.builder, tile.keys
    with b.range(0, tile.cells, 1 << tile.levels) as cell:
        start = tile.row_start(cell)
        with b.range(0, tile.length) as i:
            keys[i] = tile.key_at(start + i)
        with b.range(0, tile.length) as i:
            key, rank = keys[i], b.variable(0, dt.int32)
            with b.range(0, tile.length) as j:
                is_earlier = j.astype(dt.int32) < i.astype(dt.int32)
                rank.set(rank + ((keys[j] < key) | ((keys[j] == key) & is_earlier)))
            tile.out[start + rank] = i
    return b.finish()
