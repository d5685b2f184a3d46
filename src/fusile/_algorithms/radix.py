"""Sorts long rows, a byte of the key at a time from the lowest up. Every pass is stable.

A pass counts each tile's digits. Scanned in the order (digit, tile), the counts say where a tile's elements
with each digit end up, and a second kernel moves them there. Elements move as they are, and their keys are
worked out afresh, which keeps the sign of a zero and the payload of a NaN.
"""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, cooperates, index_type, launch, position_type, scan_group
from fusile._algorithms.ordering import sort_key
from fusile._algorithms.scan import scan
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._integers import ceil_div
from fusile._runtime import Limits, Memory

_DIGITS = 256  # one for each item of a group
_TASK_ELEMENTS = 1 << 16
_NIBBLES = 16
_PLACE_BITS = 16
#: With a spare word after every 32, the scan of the counters has no bank conflicts.
_PITCH = GROUP + GROUP // 32
_BOOKKEEPING_BYTES = 17 << 10  # of shared memory: counters, scans and destinations


class _Variant(NamedTuple):
    dtype: DType
    index_type: DType
    position: DType  #: within a row
    group: int
    width: int  #: elements for each item
    ordering: bool  #: each element's first position moves with it
    final: bool = False  #: only those positions are written, as int64


def sort(
    source: Memory, dtype: DType, rows: int, length: int, descending: bool, indices: DType | None
) -> Memory:
    """The sorted rows, or the `indices` that sort them: `position_type(length)` or int64."""
    engine, limits, position = source.engine, source.engine.limits, position_type(length)
    group, width = (GROUP, _width(limits, dtype)) if cooperates(limits) else (1, _TASK_ELEMENTS)
    counting = _Variant(dtype, index_type(limits, rows * length), position, group, width, False)
    moving = counting._replace(ordering=indices is not None)
    tiles, shifts = ceil_div(length, group * width), range(0, 8 * dtype.itemsize, 8)
    origins = source  # not read in the first pass
    for shift in shifts:
        scalars = length, tiles, shift, descending
        counts = engine.allocate(rows * _DIGITS * tiles * position.itemsize)
        launch(engine, _build_count, counting, rows * tiles, [source, counts], *scalars)
        ends = scan(counts, "add", position, position, rows, _DIGITS * tiles, 1)
        if indices is dt.int64 and shift == shifts[-1]:
            moving = moving._replace(final=True)
            memories = [source, ends, origins, engine.allocate(rows * length * indices.itemsize)]
        else:
            memories = [source, ends, engine.allocate(rows * length * dtype.itemsize)]
            if moving.ordering:
                memories += [origins, engine.allocate(rows * length * position.itemsize)]
        launch(engine, _build_move, moving, rows * tiles, memories, *scalars)
        source, origins = memories[2], memories[-1]
    return origins if moving.ordering else source


def _width(limits: Limits, dtype: DType) -> int:
    """As many as registers and shared memory hold, and odd, so that items' runs start in different banks."""
    fitting = (limits.shared_bytes - _BOOKKEEPING_BYTES) // (GROUP * (dtype.itemsize + 4))
    return min((fitting - 1) | 1, 15 if limits.gpu else 3)  # OpenCL for a CPU takes seconds to compile more


class _Tile:
    """A kernel's view of the part of a row that its group takes."""

    def __init__(self, name: str, variant: _Variant) -> None:
        self.variant = variant
        self.builder = b = Builder(name, index=variant.index_type, group=(variant.group, 1, 1))
        self.source = b.buffer(dt.WORDS[variant.dtype.itemsize], "source")
        self.counts = b.buffer(variant.position, "counts")
        length, self._tiles = b.parameter(b.index, "length"), b.parameter(b.index, "tiles")
        self.shift, self._descending = b.parameter(dt.uint32, "shift"), b.parameter(dt.bool_, "descending")
        self.item, size = b.position("local_id"), variant.group * variant.width
        self._row = b.primitive("div", b.position("group_id"), self._tiles)
        self._number = b.position("group_id") - self._row * self._tiles
        self.row_start, self.column = self._row * length, self._number * size
        self.start, self.length = self.row_start + self.column, b.minimum(length - self.column, size)

    def digit(self, element: Scalar) -> Scalar:
        b = self.builder
        key = sort_key(b, element, self.variant.dtype, self._descending)
        return b.primitive("shr", key, self.shift.astype(key.dtype)).astype(dt.int32) & (_DIGITS - 1)

    def count_of(self, digit: Scalar) -> Scalar:
        """Where this tile's count of a digit is kept."""
        return (self._row * _DIGITS + digit) * self._tiles + self._number

    def first_destination(self, digit: Scalar) -> Scalar:
        """Where in the row this tile's first element with a digit goes, once the counts are scanned."""
        b = self.builder
        before = self.counts[b.maximum(self.count_of(digit) - 1, 0)]
        return b.select((digit > 0) | (self._number > 0), before, 0).astype(b.index)

    def striped(self) -> list[tuple[Scalar, Scalar]]:
        """This item's places, a group apart, and their elements. Past the end, the last one stands in."""
        places = [self.item + GROUP * k for k in range(self.variant.width)]
        return [(p, self.source[self.start + self.builder.minimum(p, self.length - 1)]) for p in places]


def _build_count(variant: _Variant) -> ir.Kernel:
    tile = _Tile("count_digits", variant)
    b = tile.builder
    counts = b.shared(dt.int32, _DIGITS, "counts")
    with b.range(tile.item, _DIGITS, variant.group) as digit:
        counts[digit] = 0
    if variant.group > 1:
        elements = tile.striped()
        b.barrier()
        for place, element in elements:
            with b.when(place < tile.length):
                counts.atomic("add", tile.digit(element), 1)
        b.barrier()
    else:
        with b.range(0, tile.length) as place:
            digit = tile.digit(tile.source[tile.start + place])
            counts[digit] = counts[digit] + 1
    with b.range(tile.item, _DIGITS, variant.group) as digit:
        tile.counts[tile.count_of(digit)] = counts[digit]
    return b.finish()


def _build_move(variant: _Variant) -> ir.Kernel:
    tile = _Tile("move_by_digit", variant)
    b, item = tile.builder, tile.item
    out = None if variant.final else b.buffer(tile.source.dtype, "out")
    origins = []
    if variant.ordering:
        written = dt.int64 if variant.final else variant.position
        origins = [b.buffer(variant.position, "origins"), b.buffer(written, "origins_out")]
    destinations = b.shared(b.index, _DIGITS, "destinations")

    def move(element: Scalar, place: Scalar, destination: Scalar) -> None:
        if out is not None:
            out[destination] = element
        if origins:
            origin = b.variable(tile.column + place, variant.position)
            with b.when(tile.shift > 0):
                origin.set(origins[0][tile.start + place])
            origins[1][destination] = origin

    if variant.group == 1:
        with b.range(0, _DIGITS) as digit:
            destinations[digit] = tile.row_start + tile.first_destination(digit)
        with b.range(0, tile.length) as place:
            element = tile.source[tile.start + place]
            digit = tile.digit(element)
            destination = destinations[digit]
            destinations[digit] = destination + 1
            move(element, place, destination)
        return b.finish()

    # The tile is sorted in shared memory first, so that elements with one digit go out side by side.
    # What is sorted is a ticket for each element: its digit above its place. Padding has the last digit.
    elements = b.shared(tile.source.dtype, GROUP * variant.width, "elements")
    tickets = b.shared(dt.int32, GROUP * variant.width, "tickets")
    first = tile.first_destination(item)
    count = (tile.counts[tile.count_of(item)] - first).astype(dt.int32)
    for place, element in tile.striped():
        digit = b.select(place < tile.length, tile.digit(element), _DIGITS - 1)
        elements[place], tickets[place] = element, digit << _PLACE_BITS | place
    destinations[item] = tile.row_start + first - (scan_group(b, "add", count)(item) - count)
    counters = b.shared(dt.uint16, _NIBBLES * _PITCH, "counters")
    for shift in _PLACE_BITS, _PLACE_BITS + 4:
        _sort_by_nibble(b, tickets, variant.width, shift, counters)
    for rank in (item + GROUP * k for k in range(variant.width)):
        with b.when(rank < tile.length):
            ticket = tickets[rank]
            place = ticket & ((1 << _PLACE_BITS) - 1)
            move(elements[place], place, destinations[ticket >> _PLACE_BITS] + rank)
    return b.finish()


def _sort_by_nibble(b: Builder, tickets: Pointer, width: int, shift: int, counters: Pointer) -> None:
    """Sorts the tile by four bits. Items count their own runs, and a scan by (nibble, item) ranks all.

    The counters of nibbles n and n + 8 share a word, so that each item has a bank to itself.
    """
    item, words = b.position("local_id").astype(dt.int32), _NIBBLES // 2
    own = 2 * (item + (item >> 5))
    for word in range(words):
        counters.store(own + 2 * _PITCH * word, [0, 0])
    run = []
    for ticket in [tickets[item * width + k] for k in range(width)]:
        counter = own + (ticket >> shift & 7) * (2 * _PITCH) + (ticket >> (shift + 3) & 1)
        seen = counters[counter]
        counters[counter] = seen + 1
        run.append((ticket, counter, seen))
    b.barrier()

    scanned = [2 * (item * words + (item >> 2) + word) for word in range(words)]
    pairs = [counters.load(counter, 2) for counter in scanned]
    sums = list(accumulate(low.astype(dt.int32) | high.astype(dt.int32) << 16 for low, high in pairs))
    through = scan_group(b, "add", sums[-1])
    before = through(item) - sums[-1] + (through(GROUP - 1) << 16)  # the high halves follow all of the low
    for counter, earlier in zip(scanned, [0, *sums], strict=False):
        both = before + earlier
        counters.store(counter, [both, both >> 16])
    b.barrier()

    for ticket, counter, seen in run:
        tickets[counters[counter].astype(dt.int32) + seen] = ticket
    b.barrier()
