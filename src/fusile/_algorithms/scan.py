"""Inclusive scans along the middle axis of dense (outer, length, inner) memory.

A line is cut into chunks. One pass totals each chunk but the last, the totals are scanned in turn, and a
second pass scans each chunk on from the total before it. That reads the input twice, where a chained scan
reads it once; but the order of every operation is fixed, so floats repeat bit for bit.
Short lines take one pass.
"""

from __future__ import annotations

import itertools
import math
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, cooperates, index_type, launch, scan_group
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._integers import ceil_div
from fusile._runtime import Limits, Memory
from fusile._runtime.protocol import OCCUPANCY

#: Ops whose operands may be regrouped and reordered. Any other is applied one element after another.
ASSOCIATIVE = frozenset(
    {"add", "multiply", "minimum", "maximum", "fmin", "fmax", "logaddexp", "logaddexp2", "hypot", "gcd"}
    | {f"{family}_{name}" for family in ("logical", "bitwise") for name in ("and", "or", "xor")}
)

_SHORT_LINE = 32  # an item of a GPU scans this much alone
_SMALL_BLOCK = 224  # and from shared memory, lines that interleave in blocks of up to so many elements
_RUN = 4  # of which it loads this many at a time
_TASK_ELEMENTS = 1 << 16
_TASK_COLUMNS = 256


class _Variant(NamedTuple):
    op: str
    source: DType
    dtype: DType
    index_type: DType
    group: int
    width: int  #: elements of a tile for each item, or lines that an item walks side by side
    totals: bool = False  #: gives only the total of each chunk

    @property
    def accumulator(self) -> DType:
        return dt.widened(self.dtype) if self.op in ASSOCIATIVE else self.dtype


def scan(source: Memory, op: str, given: DType, dtype: DType, outer: int, length: int, inner: int) -> Memory:
    """The scan of `given` elements, converted to `dtype` first. No extent is 0."""
    engine, limits = source.engine, source.engine.limits
    index = index_type(limits, outer * length * inner)
    if cooperates(limits) and length * inner <= _SMALL_BLOCK and inner < _SHORT_LINE:
        variant = _Variant(op, given, dtype, index, GROUP // 2, min(64 // dtype.itemsize, 32))
        return _scan_blocks(source, variant, outer, length, inner)
    tiled = op in ASSOCIATIVE and cooperates(limits) and inner == 1 and length > _SHORT_LINE
    if tiled:
        group, width = _tile(length, dt.widened(dtype))
        chunk = group * width
    else:
        group = GROUP if cooperates(limits) else 1
        width = _TASK_COLUMNS if inner >= 8 and not limits.simt else 1
        chunk = _chunk(limits, outer * ceil_div(inner, width), length) if op in ASSOCIATIVE else length
    variant = _Variant(op, given, dtype, index, group, width)

    def run(variant: _Variant, out: Memory, carries: Memory, chunks: int) -> None:
        memories = [out, source, carries]
        if tiled:
            launch(engine, _build_tiles, variant, outer * chunks, memories, length, chunks)
            return
        walks = outer * chunks * ceil_div(inner, width)
        share = 1 if group > 1 else ceil_div(_TASK_ELEMENTS, chunk * min(width, inner))
        sizes = length, chunks, chunk, inner, walks, share
        launch(engine, _build_lines, variant, ceil_div(walks, group * share), memories, *sizes)

    chunks = ceil_div(length, chunk)
    carries = source  # not read while there is one chunk
    if chunks > 1:
        wide = variant.accumulator
        totals = engine.allocate(outer * (chunks - 1) * inner * wide.itemsize)
        run(variant._replace(totals=True), totals, source, chunks - 1)
        carries = scan(totals, op, wide, wide, outer, chunks - 1, inner)
    result = engine.allocate(outer * length * inner * dtype.itemsize)
    run(variant, result, carries, chunks)
    return result


def _scan_blocks(source: Memory, variant: _Variant, outer: int, length: int, inner: int) -> Memory:
    size = length * inner
    blocks = variant.group * variant.width // size
    result = source.engine.allocate(outer * size * variant.dtype.itemsize)
    sizes = length, blocks, inner, outer, 31 if size % 2 else 5
    launch(source.engine, _build_blocks, variant, ceil_div(outer, blocks), [result, source, source], *sizes)
    return result


def _tile(length: int, dtype: DType) -> tuple[int, int]:
    """A group's size, and an item's share: an odd one, so that items' runs start in different banks."""
    most = {8: 9, 16: 5}.get(dtype.itemsize, 15)
    tiles = itertools.product((64, 128, GROUP), (5, min(7, most)))
    return next((tile for tile in tiles if length <= math.prod(tile)), (GROUP, most))


def _chunk(limits: Limits, lines: int, length: int) -> int:
    """Lines are cut only while there are too few of them to occupy the device."""
    parts = limits.cores * (OCCUPANCY if limits.simt else 1) // lines
    if parts <= 2:  # the second pass would take back all that is gained
        return length
    return min(length, max(ceil_div(length, parts), _SHORT_LINE if limits.simt else _TASK_ELEMENTS))


def _begin(variant: _Variant) -> tuple[Builder, Pointer, Pointer, Pointer, Scalar, Scalar]:
    name = f"{'total' if variant.totals else 'scan'}_{variant.op}"
    b = Builder(name, index=variant.index_type, group=(variant.group, 1, 1))
    out = b.buffer(variant.accumulator if variant.totals else variant.dtype, "out")
    source, carries = b.buffer(variant.source, "source"), b.buffer(variant.accumulator, "carries")
    return b, out, source, carries, b.parameter(b.index, "length"), b.parameter(b.index, "chunks")


def _build_tiles(variant: _Variant) -> ir.Kernel:
    """A group takes one chunk. It is turned in shared memory, so that each item gets a run of neighbours."""
    op, group, width = variant.op, variant.group, variant.width
    b, out, source, carries, length, chunks = _begin(variant)
    number, item = b.position("group_id"), b.position("local_id")
    line = b.primitive("div", number, chunks)
    chunk = number - line * chunks
    start = line * length + chunk * (group * width)
    count = length - chunk * (group * width)
    places = [item + group * k for k in range(width)]
    # What lies past the end affects only what lies further past it, so the last element will do there.
    loaded = [source[start + (place if variant.totals else b.minimum(place, count - 1))] for place in places]
    values = [value.astype(variant.dtype).astype(variant.accumulator) for value in loaded]
    if variant.totals:
        through = scan_group(b, op, reduce(lambda x, y: b.apply(op, x, y), values))
        with b.when(item == 0):
            out[number] = through(group - 1)
        return b.finish()

    tile = b.shared(variant.accumulator, group * width, "tile")
    for place, value in zip(places, values, strict=True):
        tile[place] = value
    b.barrier()
    run = [tile[item * width]]
    for k in range(1, width):
        run.append(b.apply(op, run[-1], tile[item * width + k]))
    before = b.variable(scan_group(b, op, run[-1])(b.maximum(item - 1, 0)))
    with b.when(chunk > 0):
        carry = carries[number - line - 1]
        before.set(b.select(item > 0, b.apply(op, carry, before), carry))
    follows = (item > 0) | (chunk > 0)
    for k, value in enumerate(run):
        tile[item * width + k] = b.select(follows, b.apply(op, before, value), value)
    b.barrier()
    for place in places:
        with b.when(place < count):
            out[start + place] = tile[place]
    return b.finish()


def _build_blocks(variant: _Variant) -> ir.Kernel:
    """A group copies whole blocks of short lines to shared memory, where an item walks along each line.

    Blocks of an even size would start in few banks, so there a cell is skipped after every `1 << spacing`.
    """
    op, group, cells = variant.op, variant.group, variant.group * variant.width
    b, out, source, _, length, blocks = _begin(variant)
    inner, outer, spacing = (b.parameter(b.index, name) for name in ("inner", "outer", "spacing"))
    tile, item = b.shared(variant.dtype, cells + cells // 32, "tile"), b.position("local_id")
    first, size = b.position("group_id") * blocks, length * inner
    present = b.minimum(outer - first, blocks)
    source, out, count = source.after(first * size), out.after(first * size), present * size

    def cell(place: Scalar) -> Scalar:
        return place + b.primitive("shr", place, spacing)

    step = cell(b.constant(group, b.index))
    places = [(item + group * k, cell(item) + step * k) for k in range(variant.width)]
    for at, value in [(at, source[b.minimum(place, count - 1)]) for place, at in places]:
        tile[at] = value
    b.barrier()
    with b.range(item, present * inner, group, unroll=1) as line:
        start = line + b.primitive("div", line, inner) * (size - inner)
        running = b.variable(tile[cell(start)], variant.accumulator)
        with b.range(1, length, _RUN, unroll=1) as k:  # a compiler would not load ahead of the stores
            run = [cell(start + b.minimum(k + j, length - 1) * inner) for j in range(_RUN)]
            for j, (at, value) in enumerate([(at, tile[at]) for at in run]):
                with b.provided(k + j < length if j else None):
                    running.set(b.apply(op, running, value.astype(variant.accumulator)))
                    tile[at] = running
    b.barrier()
    for place, at in places:
        with b.when(place < count):
            out[place] = tile[at]
    return b.finish()


def _build_lines(variant: _Variant) -> ir.Kernel:
    """An item walks along one chunk of one line, or on the CPU of `width` neighbouring lines."""
    op, width = variant.op, variant.width
    b, out, source, carries, length, chunks = _begin(variant)
    chunk_length, inner, walks, share = (
        b.parameter(b.index, n) for n in ("chunk", "inner", "walks", "share")
    )
    running = b.local(variant.accumulator, width, "running")
    blocks, first_walk = (inner + (width - 1)) // width, b.global_id() * share

    def element(position: Scalar) -> Scalar:
        return source[position].astype(variant.dtype).astype(variant.accumulator)

    with b.range(first_walk, b.minimum(first_walk + share, walks)) as walk:
        number = b.primitive("div", walk, blocks)
        left = (walk - number * blocks) * width
        line = b.primitive("div", number, chunks)
        chunk = number - line * chunks
        start = (line * length + chunk * chunk_length) * inner + left

        def columns() -> AbstractContextManager[Any]:
            return (
                b.range(0, b.minimum(inner - left, width), independent=True) if width > 1 else nullcontext(0)
            )

        with columns() as j:
            running[j] = element(start + j)
            if not variant.totals:
                with b.when(chunk > 0):
                    running[j] = b.apply(op, carries[(number - line - 1) * inner + left + j], running[j])
                out[start + j] = running[j]
        steps = b.minimum(chunk_length, length - chunk * chunk_length)
        with b.range(1, steps, unroll=8 if variant.group > 1 else 0) as k, columns() as j:
            position = start + k * inner + j
            running[j] = b.apply(op, running[j], element(position))
            if not variant.totals:
                out[position] = running[j]
        if variant.totals:
            with columns() as j:
                out[number * inner + left + j] = running[j]
    return b.finish()
