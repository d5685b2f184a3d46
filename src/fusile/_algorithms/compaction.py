"""The positions of a mask's true elements: count by tiles, scan the counts, and write each tile's run."""

from __future__ import annotations

from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, cooperates, index_type, launch, position_type, scan_group
from fusile._algorithms.scan import scan
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import ACCESS_BYTES, Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._integers import ceil_div
from fusile._runtime import Engine, Memory
from fusile._runtime.transfers import Download

_TILE = GROUP * ACCESS_BYTES


class _Variant(NamedTuple):
    index_type: DType
    position: DType
    group: int


def count_tiles(mask: Memory, size: int) -> Memory:
    """For each tile, how many elements are true up to its end."""
    variant, tiles = _geometry(mask.engine, size)
    ends = mask.engine.allocate(tiles * variant.position.itemsize)
    launch(mask.engine, _build_count, variant, tiles, [ends, mask], size)
    return scan(ends, "add", variant.position, variant.position, 1, tiles, 1) if tiles > 1 else ends


def total(ends: Memory, size: int) -> int:
    """Waits for the last of the counts."""
    (_, dtype, _), tiles = _geometry(ends.engine, size)
    return Download((ends, (tiles - 1) * dtype.itemsize, dtype.itemsize)).results()[0].view(dtype).item()


def true_positions(mask: Memory, size: int, ends: Memory, count: int) -> Memory:
    """The rising positions, as `position_type(size)`."""
    variant, tiles = _geometry(mask.engine, size)
    positions = mask.engine.allocate(count * variant.position.itemsize)
    launch(mask.engine, _build_compact, variant, tiles, [positions, mask, ends], size)
    return positions


@lru_cache(maxsize=1024)
def _geometry(engine: Engine, size: int) -> tuple[_Variant, int]:
    group = GROUP if cooperates(engine.limits) else 1
    return _Variant(index_type(engine.limits, size), position_type(size), group), ceil_div(size, _TILE)


def _begin(name: str, variant: _Variant) -> tuple[Builder, Pointer, Pointer, Scalar, Scalar]:
    """The builder, the output, the mask, the start of this group's tile, and how much of the tile exists."""
    b = Builder(name, index=variant.index_type, group=(variant.group, 1, 1))
    out, mask = b.buffer(variant.position, "out"), b.buffer(dt.bool_, "mask")
    start = b.position("group_id") * _TILE
    return b, out, mask, start, b.minimum(b.parameter(b.index, "size") - start, _TILE)


def _own_flags(b: Builder, mask: Pointer, start: Scalar, length: Scalar) -> tuple[Scalar, Scalar]:
    """This item's 16 neighbours in the tile as the bits of a word, and how many are set."""
    first = b.position("local_id") * ACCESS_BYTES
    flags = b.variable(0, dt.int32)
    with b.when(first + ACCESS_BYTES <= length) as whole:
        loaded = mask.load(start + first, ACCESS_BYTES)
        flags.set(reduce(or_, [flag.astype(dt.int32) << k for k, flag in enumerate(loaded)]))
    with b.otherwise(whole), b.range(0, length - first, unroll=1) as k:
        flags.set(flags | mask[start + first + k].astype(dt.int32) << k.astype(dt.int32))
    return flags, b.primitive("popcount", flags)


def _build_count(variant: _Variant) -> ir.Kernel:
    b, out, mask, start, length = _begin("count_true", variant)
    if variant.group > 1:
        through = scan_group(b, "add", _own_flags(b, mask, start, length)[1])
        with b.when(b.position("local_id") == 0):
            out[b.position("group_id")] = through(GROUP - 1)
    else:
        count = b.variable(0, dt.int32)
        with b.range(0, length) as i:
            count.set(count + mask[start + i])
        out[b.position("group_id")] = count
    return b.finish()


def _build_compact(variant: _Variant) -> ir.Kernel:
    """Positions are collected in shared memory, so that they go out as one contiguous run."""
    b, out, mask, start, length = _begin("compact", variant)
    ends, item = b.buffer(variant.position, "ends"), b.position("local_id")
    found = b.shared(dt.uint16, _TILE, "found")
    if variant.group > 1:
        flags, own = _own_flags(b, mask, start, length)
        through = scan_group(b, "add", own)
        count, place = through(GROUP - 1), through(item) - own
        for k in range(ACCESS_BYTES):
            with b.when(flags & (1 << k) != 0):
                found[place + b.primitive("popcount", flags & ((1 << k) - 1))] = item * ACCESS_BYTES + k
        b.barrier()
    else:
        count = b.variable(0, b.index)
        with b.range(0, length) as i:
            found[count] = i  # a false element's entry is overwritten, which beats a branch
            count.set(count + mask[start + i])
    first = ends[b.position("group_id")] - count
    with b.range(item, count, variant.group) as i:
        out[first + i] = start + found[i]
    return b.finish()
