"""Finds the element of each row that has a given rank, its pivot, and splits the row around it.

A search learns the pivot's key a digit at a time, from the highest down. It counts the next digits of the
keys that begin as the pivot's does, and the counts say in which of them the rank falls. Nothing moves.

Where rows are many or short, one group does all for a row, in one kernel. Other rows are cut into chunks.
A launch for each digit then adds up the chunks' counts, and every kernel begins by reading the digits so far
off those totals. Only integers are added, and the split is stable, so no result depends on timing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, cooperates, index_type, launch
from fusile._algorithms.ordering import bits_of, exact_key, key_type, sort_key
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._compiler.subgroups import WIDTH
from fusile._dtypes import DType
from fusile._integers import ceil_div, round_up
from fusile._runtime import Limits, Memory

#: The pivots; the split rows; their int64 indices; or those of the largest elements, up to the pivot.
Goal: TypeAlias = Literal["pivots", "elements", "indices", "largest"]
Place = TypeVar("Place", int, Scalar)

_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS
_DIGITS_AN_ITEM = _DIGITS // GROUP
_LONGEST_UNCUT = 1 << 16  # one group gets through this in the time of the launches that cutting takes
_SHORTEST_CHUNK = 1 << 13
_ROWS_A_CORE = 1.5  # this many keep a core busy
_CHUNKS_A_CORE = 12


class _Variant(NamedTuple):
    dtype: DType
    index_type: DType
    width: int  #: neighbours that an item takes at a time
    goal: Goal
    is_cut: bool
    warp: int

    @property
    def digits(self) -> int:
        return ceil_div(8 * self.dtype.itemsize, _DIGIT_BITS)


def suits(limits: Limits, length: int) -> bool:
    return cooperates(limits) and length < 1 << 31  # counts have 32 bits


def find(source: Memory, ranks: Memory, dtype: DType, rows: int, length: int, count: int) -> Memory:
    """The pivots for each row's `count` ranks, which are int64."""
    out = source.engine.allocate(rows * count * dtype.itemsize)
    variant, _, totals, sizes = _tally(source, ranks, dtype, rows, length, count, 0, "pivots")
    memories = [source, ranks, totals, out]
    launch(source.engine, _build_pivots, variant, rows * count, memories, *sizes, 1, variant.digits)
    return out


def split(source: Memory, dtype: DType, rows: int, length: int, rank: int, goal: Goal) -> Memory:
    """What sorts before each row's pivot, what is tied with it, and then the rest, each in its old order."""
    engine, kept = source.engine, rank + 1 if goal == "largest" else length
    variant, chunks, totals, sizes = _tally(source, source, dtype, rows, length, 1, rank, goal)
    sides, scalars = source, (*sizes, chunks, variant.digits)
    if variant.is_cut:
        sides = engine.allocate(rows * chunks * 2 * dt.int32.itemsize)
        launch(engine, _build_sides, variant, rows * chunks, [source, source, totals, sides], *scalars)
    out = engine.allocate(rows * kept * (dtype if goal == "elements" else dt.int64).itemsize)
    launch(engine, _build_split, variant, rows * chunks, [source, source, totals, sides, out], *scalars)
    return out


def _tally(
    source: Memory, ranks: Memory, dtype: DType, rows: int, length: int, count: int, rank: int, goal: Goal
) -> tuple[_Variant, int, Memory, tuple[int, ...]]:
    """Cuts the rows if that pays, and counts their digits. `source` stands in for what is not read."""
    engine, limits, searches = source.engine, source.engine.limits, rows * count
    width = 64 // max(dtype.itemsize, 4) if limits.gpu and length > 8 * GROUP else 4
    chunk = length
    if length > _LONGEST_UNCUT and searches < _ROWS_A_CORE * limits.cores:
        share = ceil_div(length, ceil_div(_CHUNKS_A_CORE * limits.cores, searches))
        chunk = round_up(max(share, _SHORTEST_CHUNK), GROUP * width)
    chunks, sizes = ceil_div(length, chunk), (length, count, rank, chunk)
    variant = _Variant(dtype, index_type(limits, searches * length), width, goal, chunks > 1, limits.warp)
    if not variant.is_cut:
        return variant, chunks, source, sizes
    totals = engine.allocate(searches * variant.digits * _DIGITS * dt.int32.itemsize)
    launch(engine, _build_clear, _DIGITS, searches * variant.digits, [totals])
    for known in range(variant.digits):
        memories = [source, ranks, totals]
        launch(engine, _build_tally, variant, searches * chunks, memories, *sizes, chunks, known, whole=False)
    return variant, chunks, totals, sizes


class _Search:
    """A group's chunk, and what it knows once it has `known` digits.

    The pivot's key is from `low` to `low + span`. The row has `tied` keys in that range, and `lesser` below.
    """

    def __init__(self, name: str, variant: _Variant) -> None:
        self.variant = variant
        self.builder = b = Builder(name, index=variant.index_type, group=(GROUP, 1, 1), warp=variant.warp)
        self.source, ranks = b.buffer(dt.WORDS[variant.dtype.itemsize], "source"), b.buffer(dt.int64, "ranks")
        self._totals = b.buffer(dt.int32, "totals")
        self.length, count, self.rank, chunk, chunks, self.known = (
            b.parameter(b.index, name) for name in ("length", "count", "rank", "chunk", "chunks", "known")
        )
        # The searches of one chunk run side by side, so that it is fetched once for all.
        self.item, group = b.position("local_id"), b.position("group_id")
        piece = b.primitive("div", group, count)
        self.row = b.primitive("div", piece, chunks)
        self.chunk, self.number = piece - self.row * chunks, self.row * count + (group - piece * count)
        self.column = self.chunk * chunk
        self.start = self.row * self.length + self.column
        self.stop = self.start + b.minimum(self.length - self.column, chunk)
        if variant.goal == "pivots":
            self.rank = ranks[self.number].astype(b.index)

        word = key_type(variant.dtype)
        self.low, self.span = b.variable(0, word), b.variable((1 << 8 * variant.dtype.itemsize) - 1, word)
        self.lesser, self.tied = b.variable(0, b.index), b.variable(self.length, b.index)
        with b.range(0, self.known, unroll=1) as place:
            self._narrow(place)

    def key(self, element: Scalar) -> Scalar:
        b, dtype = self.builder, self.variant.dtype
        if self.variant.goal == "largest":
            return sort_key(b, element, dtype, b.constant(True, dt.bool_))
        return exact_key(b, element, dtype)

    def neighbours(self, first: Scalar) -> tuple[list[Scalar], Scalar]:
        """The elements from an aligned position on, and a bit for each that lies within the chunk."""
        b, width = self.builder, self.variant.width
        elements = [b.variable(0, self.source.dtype) for _ in range(width)]
        inside = b.variable((1 << width) - 1, dt.int32)
        with b.when((first >= self.start) & (first + width <= self.stop)) as whole:
            for element, loaded in zip(elements, self.source.load(first, width), strict=True):
                element.set(loaded)
        with b.otherwise(whole):
            low, high = (b.minimum(b.maximum(end - first, 0), width) for end in (self.start, self.stop))
            inside.set((1 << high) - (1 << low))
            with b.when(inside != 0):
                for k, element in enumerate(elements):
                    element.set(self.source[first + b.minimum(b.maximum(low, k), high - 1)])
        return [*elements], inside

    def sides(self, elements: list[Scalar], inside: Scalar) -> list[Scalar]:
        """A bit for each of the neighbours that is lesser, and one for each that is tied."""
        b, keys = self.builder, [self.key(element) for element in elements]
        tests = [key < self.low for key in keys], [key - self.low <= self.span for key in keys]
        bits = [b.constant(1 << k, dt.int32) for k in range(len(keys))]
        return [inside & reduce(or_, map(lambda x, bit: b.select(x, bit, 0), test, bits)) for test in tests]

    def visit(self, stop: Scalar, action: Callable[[list[Scalar], Scalar], None]) -> None:
        """Calls it with each of this item's `neighbours`."""
        b, width = self.builder, self.variant.width
        with b.range((self.start & -width) + self.item * width, stop, GROUP * width, unroll=1) as first:
            action(*self.neighbours(first))

    def totals_at(self, place: Scalar) -> Pointer:
        return self._totals.after((self.number * self.variant.digits + place) * _DIGITS)

    def count_digits(self, place: Scalar) -> Pointer:
        """How many of the chunk's tied keys have each digit at that place."""
        b, shift = self.builder, self._shift(place)
        counts = b.shared(dt.int32, _DIGITS, "counts")
        counts.store(self.item * _DIGITS_AN_ITEM, [0] * _DIGITS_AN_ITEM)
        b.barrier()

        def count(elements: list[Scalar], inside: Scalar) -> None:
            for k, element in enumerate(elements):
                offset = self.key(element) - self.low
                with b.when((offset <= self.span) & (inside & 1 << k != 0)):
                    counts.atomic("add", b.primitive("shr", offset, shift).astype(dt.int32), 1)

        self.visit(b.select(self._is_open(), self.stop, 0), count)
        b.barrier()
        return counts

    def _is_open(self) -> Scalar:
        """A split needs no more digits than tell the pivot from the others."""
        return self.tied > (self.variant.goal != "pivots")

    def _shift(self, place: Scalar) -> Scalar:
        below = 8 * self.variant.dtype.itemsize - _DIGIT_BITS * (place + 1)
        return self.builder.maximum(below, 0).astype(self.low.dtype)

    def _narrow(self, place: Scalar) -> None:
        b, first = self.builder, self.item * _DIGITS_AN_ITEM
        found = b.shared(dt.int32, 4, "found")
        counts = self.totals_at(place) if self.variant.is_cut else self.count_digits(place)
        ends = list(accumulate(counts.load(first, _DIGITS_AN_ITEM)))
        before = self.lesser + _running_sum(b, ends[-1])[0]
        rank = self.rank - before
        with b.when((rank >= 0) & (rank < ends[-1])):
            digit = sum([end <= rank for end in ends], first)
            start = reduce(b.maximum, [b.select(end <= rank, end, 0) for end in ends])
            found.store(0, [digit, before + start, counts[digit], 0])
        b.barrier()
        with b.when(self._is_open()):
            (digit, lesser, tied, _), shift = found.load(0, 4), self._shift(place)
            self.low.set(self.low + b.primitive("shl", digit.astype(shift.dtype), shift))
            self.span.set(b.primitive("shl", 1, shift) - 1)
            self.lesser.set(lesser)
            self.tied.set(tied)


def _build_clear(size: int) -> ir.Kernel:
    b = Builder("clear_counts", index=dt.int64, group=(GROUP, 1, 1))
    b.buffer(dt.int32, "counts").store(b.global_id() * (size // GROUP), [0] * (size // GROUP))
    return b.finish()


def _build_tally(variant: _Variant) -> ir.Kernel:
    search = _Search("tally_digits", variant)
    b, totals = search.builder, search.totals_at(search.known)
    counts = search.count_digits(search.known)
    with b.range(search.item, _DIGITS, GROUP, unroll=1) as digit, b.when((count := counts[digit]) > 0):
        totals.atomic("add", digit, count)
    return b.finish()


def _build_pivots(variant: _Variant) -> ir.Kernel:
    search = _Search("find_pivots", variant)
    b = search.builder
    out = b.buffer(search.source.dtype, "out")
    with b.when(search.item == 0):
        out[search.number] = bits_of(b, search.low, variant.dtype)
    return b.finish()


def _build_sides(variant: _Variant) -> ir.Kernel:
    """How many of each chunk's elements are lesser, and how many tied."""
    search = _Search("count_sides", variant)
    b = search.builder
    out, counts = b.buffer(dt.int32, "out"), [b.variable(0, dt.int32) for _ in range(2)]

    def count(elements: list[Scalar], inside: Scalar) -> None:
        for total, bits in zip(counts, search.sides(elements, inside), strict=True):
            total.set(total + b.primitive("popcount", bits))

    search.visit(search.stop, count)
    totals = [_running_sum(b, count)[1] for count in counts]
    with b.when(search.item == 0):
        out.store(2 * b.position("group_id"), totals)
    return b.finish()


def _running_sum(b: Builder, value: Scalar) -> tuple[Scalar, Scalar]:
    """The sum over the group's earlier items, and over all. A barrier must come before it runs again."""
    item = b.position("local_id").astype(dt.int32)
    lane, sums = item & WIDTH - 1, b.shared(dt.int32, GROUP // WIDTH, "sums")
    through = b.variable(value, dt.int32)
    if b.warp == WIDTH:
        for distance in 1, 2, 4, 8, 16:
            earlier = b.shuffle(through, (lane - distance) & WIDTH - 1)
            through.set(through + b.select(lane >= distance, earlier, 0))
    else:
        values = b.shared(dt.int32, GROUP, "values")
        values[item] = value
        b.barrier()
        with b.range(item - lane, item, unroll=1) as other:
            through.set(through + values[other])
    with b.when(lane == WIDTH - 1):
        sums[item >> 5] = through
    b.barrier()
    parts = sums.load(0, GROUP // WIDTH)
    before = [b.select(item >> 5 > k, part, 0) for k, part in enumerate(parts[:-1])]
    return sum(before, through - value), reduce(b.add, parts)


def _build_split(variant: _Variant) -> ir.Kernel:
    """Each tile is split in shared memory first, so that its three parts go out side by side."""
    search = _Search("split_at_pivot", variant)
    b, item, width, goal = search.builder, search.item, variant.width, variant.goal
    sides, tile_size = b.buffer(dt.int32, "sides"), GROUP * width
    out = b.buffer(search.source.dtype if goal == "elements" else dt.int64, "out")
    staged = b.shared(out.dtype if goal == "elements" else dt.int32, _padded(tile_size + GROUP), "staged")
    kept = search.rank + 1 if goal == "largest" else search.length
    out = out.after(search.row * kept)

    earlier: Sequence[Scalar] = [b.constant(0, dt.int32)] * 2
    if variant.is_cut:
        sums, group = [b.variable(0, dt.int32) for _ in range(2)], b.position("group_id")
        with b.range(group - search.chunk + item, group, GROUP, unroll=1) as other:
            for total, count in zip(sums, sides.load(2 * other, 2), strict=True):
                total.set(total + count)
        earlier = [_running_sum(b, total)[1] for total in sums]
    greater = search.lesser + search.tied + search.column - earlier[0] - earlier[1]
    fronts = [b.variable(x, b.index) for x in (earlier[0], search.lesser + earlier[1], greater)]

    with b.range(search.start & -width, search.stop, tile_size, unroll=1) as tile:
        first, start = tile + item * width, b.maximum(tile, search.start)
        size = b.minimum(tile + tile_size, search.stop) - start
        elements, inside = search.neighbours(first)
        is_lesser, is_tied = search.sides(elements, inside)
        own = b.primitive("popcount", is_lesser) | b.primitive("popcount", is_tied) << 16
        (lesser, tied), (lessers, ties) = ((x & 0xFFFF, x >> 16) for x in _running_sum(b, own))
        others = (b.maximum(first, start) - start).astype(dt.int32) - lesser - tied
        places = [lesser, lessers + tied, lessers + ties + others]
        if goal == "largest":
            inside, size = is_lesser | is_tied, lessers + ties
        with b.when(inside != 0):
            for k, element in enumerate(elements):
                place = tile_size + item.astype(dt.int32)  # a spare cell, for one that is on no side
                for side, bits in enumerate((is_lesser, is_tied, inside & ~(is_lesser | is_tied))):
                    place = b.select(bits & 1 << k != 0, places[side], place)
                    places[side] += bits & 1 << k != 0
                staged[_padded(place)] = (
                    element if goal == "elements" else first + k - search.row * search.length
                )
        b.barrier()
        offsets = fronts[0], fronts[1] - lessers, fronts[2] - lessers - ties
        with b.range(item, size, GROUP, unroll=width // 4) as i:
            target = i + b.select(i < lessers, offsets[0], b.select(i < lessers + ties, *offsets[1:]))
            with b.provided(target < kept if goal == "largest" else None):
                out[target] = staged[_padded(i)]
        for front, moved in zip(fronts, (lessers, ties, size - lessers - ties), strict=True):
            front.set(front + moved)
    return b.finish()


def _padded(place: Place) -> Place:
    """With a spare cell after every 32, the items' runs start in different banks."""
    return place + (place >> 5)
