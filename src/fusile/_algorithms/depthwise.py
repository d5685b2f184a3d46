"""Convolution with one small filter for each channel, on a GPU.

It has too little to sum for a matrix product. Instead an item takes a tile of positions in one plane, and
loads each element that the tile's windows hold once. Which elements meet is worked out as the kernel is
built.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.groups import launch, position_type
from fusile._algorithms.tiled_matmul.operands import take
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._fusion.layout import Shape, channels_last, strides_in_order
from fusile._fusion.operations import OperandWindow
from fusile._integers import ceil_div, round_up
from fusile._runtime import Engine, Limits, Memory
from fusile._runtime.protocol import OCCUPANCY, ROLES, in_order

ITEMS = 128
MOST_TAPS = 81
MOST_STRIDE = 16  #: over all axes
#: The tile of each rank.
TILES = {1: (4,), 2: (4, 4), 3: (2, 2, 4)}
#: For the filters' gradient: the sums that a multiprocessor's items keep, and the most tiles in one sum.
SUMS_A_CORE, LONGEST_SUM = 256 * 49, 256


class Variant(NamedTuple):
    dtype: DType
    unknown: str
    size: Shape
    stride: Shape
    dilation: Shape
    channels_last: bool
    positions: DType = dt.int32

    @property
    def tile(self) -> Shape:
        """In positions of the images if they are the unknown, and otherwise of the output."""
        tile = TILES[len(self.size)]
        return tuple(map(round_up, tile, self.stride)) if self.unknown == "images" else tile

    def meetings(self, axis: int) -> list[tuple[int, int, int]]:
        """Each position in the images, tap and position in the output that a tile multiplies or sums."""
        step, gap, pairs = self.stride[axis], self.dilation[axis], self.tile[axis]
        places = itertools.product(range(pairs), range(self.size[axis]))
        if self.unknown != "images":
            return [(at * step + tap * gap, tap, at) for at, tap in places]
        return [(at, tap, (at - tap * gap) // step) for at, tap in places if not (at - tap * gap) % step]


def suits(limits: Limits, dtype: DType, images: Shape, filters: Shape, stride: Shape) -> bool:
    return (
        limits.gpu
        and limits.group_size >= ITEMS
        and dt.kind(dtype) == "f"
        and len(stride) in TILES
        and filters[1] == 1 < filters[0] == images[1]
        and math.prod(filters[2:]) <= MOST_TAPS
        and math.prod(stride) <= MOST_STRIDE
    )


def _tile_counts(variant: Variant, shapes: Sequence[Shape], padding: Shape) -> list[int]:
    """Tiles of the images begin where a window does, which may be in the padding."""
    extents = shapes[2][2:]
    if variant.unknown == "images":
        extents = tuple(
            [n + pad % step for n, pad, step in zip(shapes[0][2:], padding, variant.stride, strict=True)]
        )
    return list(map(ceil_div, extents, variant.tile))


def parts(limits: Limits, variant: Variant, shapes: Sequence[Shape], padding: Shape) -> int:
    """How many items share the sums of each filter."""
    tiles = shapes[0][0] * math.prod(_tile_counts(variant, shapes, padding))
    filling = limits.cores * min(SUMS_A_CORE // math.prod(variant.size), OCCUPANCY) // shapes[0][1]
    return max(min(filling, tiles), ceil_div(tiles, LONGEST_SUM))


def run(
    engine: Engine,
    a: OperandWindow,
    b: OperandWindow,
    variant: Variant,
    shapes: tuple[Shape, ...],
    padding: Shape,
) -> list[Memory]:
    """The `shapes` are in the order of `ROLES`, and so are the two known arrays.

    The filters' gradient comes in wide parts, as (*size, channels, parts) or (*size, parts, channels).
    """
    (batch, channels, *_), counts = shapes[0], _tile_counts(variant, shapes, padding)
    shape, share = shapes[ROLES.index(variant.unknown)], batch * math.prod(counts)
    size, itemsize = math.prod(shape), variant.dtype.itemsize
    if variant.unknown == "filters":
        share = parts(engine.limits, variant, shapes, padding)
        size, itemsize = size * share, dt.widened(variant.dtype).itemsize
    out, rank = engine.allocate(size * itemsize), len(shape)
    order = channels_last(rank) if variant.channels_last else tuple(range(rank))
    arrays = in_order(variant.unknown, a, b, OperandWindow(out, (shape, strides_in_order(shape, order), 0)))
    layouts = [n for x in arrays for n in (x.layout[2], *x.layout[0], *x.layout[1])]
    beyond = max(x.memory.nbytes for x in arrays) // variant.dtype.itemsize + 2 * channels * share
    variant = variant._replace(positions=position_type(beyond))
    groups, memories = ceil_div(channels * share, ITEMS), [x.memory for x in arrays]
    launch(engine, build, variant, groups, memories, *layouts, share, *counts, *padding)
    return [out]


class _Array:
    """The next argument. Its innermost axis is dense, unless it holds the filters."""

    def __init__(self, b: Builder, dtype: DType, rank: int, dense: int | None) -> None:
        self.b, self.memory, self.offset = b, b.buffer(dtype), b.parameter(b.index)
        self.shape, self.strides = ([b.parameter(b.index) for _ in range(rank)] for _ in range(2))
        if dense is not None:
            self.strides[dense] = b.constant(1, b.index)

    def aim(self, first: Scalar, second: Scalar | int, corner: Sequence[Scalar] | None) -> None:
        """Later positions count from there. With no corner they count from 0, and all exist."""
        self.corner, self.start = corner, self.offset + first * self.strides[0] + second * self.strides[1]

    def along(self, axis: int, at: int) -> tuple[Scalar, Scalar | None]:
        """The offset of the nearest position that exists, and whether that is the one asked for."""
        b, stride = self.b, self.strides[2 + axis]
        if self.corner is None:
            return at * stride, None
        wanted = self.corner[axis] + at
        nearest = b.minimum(b.maximum(wanted, 0), self.shape[2 + axis] - 1)
        return nearest * stride, nearest == wanted

    def find(self, at: Shape) -> tuple[Scalar, Scalar | None]:
        """The same for positions along the first few axes."""
        if not at:
            return self.start, None
        start, so_far = self.b.once((self, at[:-1]), lambda: self.find(at[:-1]))
        offset, exists = self.b.once((self, len(at), at[-1]), lambda: self.along(len(at) - 1, at[-1]))
        return start + offset, exists if so_far is None else so_far & exists

    def read(self, at: Shape) -> Scalar:
        """Loads under no condition travel together, so what lies outside is dropped afterwards."""

        def load() -> Scalar:
            place, exists = self.find(at)
            value = self.memory[place].astype(dt.widened(self.memory.dtype))
            return value if exists is None else self.b.select(exists, value, 0)

        return self.b.once((self, "read", at), load)


def build(variant: Variant) -> ir.Kernel:
    b, wide = Builder("depthwise", index=variant.positions, group=(ITEMS, 1, 1)), dt.widened(variant.dtype)
    rank, unknown = len(variant.size), ROLES.index(variant.unknown)
    dense = 1 if variant.channels_last else rank + 1
    images, filters, output = arrays = [
        _Array(b, wide if role == variant.unknown == "filters" else variant.dtype, rank + 2, axis)
        for role, axis in zip(ROLES, [dense, None, dense], strict=True)
    ]
    share, item = b.parameter(b.index), b.global_id()
    counts, padding = ([b.parameter(b.index) for _ in range(rank)] for _ in range(2))
    (batch, channels), tiles = images.shape[:2], math.prod(counts[1:], start=counts[0])
    meetings = [
        tuple(zip(*each, strict=True)) for each in itertools.product(*map(variant.meetings, range(rank)))
    ]
    results = itertools.product(*map(range, variant.size if variant.unknown == "filters" else variant.tile))
    sums = {at: b.variable(0, wide, "total") for at in results}

    def add_tile(channel: Scalar, number: Scalar) -> None:
        numbers: list[Scalar] = []
        for count in reversed(counts):
            number, position = take(number, count)
            numbers.insert(0, position)
        axes = list(zip(numbers, variant.tile, variant.stride, padding, strict=True))
        if variant.unknown == "images":
            windows = [i * (n // step) + take(pad, b.constant(step, b.index))[0] for i, n, step, pad in axes]
        else:
            windows = [i * n for i, n, _, _ in axes]
        images.aim(
            number, channel, [i * step - pad for i, (_, _, step, pad) in zip(windows, axes, strict=True)]
        )
        filters.aim(channel, 0, None)
        output.aim(number, channel, windows)
        known = [(i, x) for i, x in enumerate(arrays) if i != unknown]
        terms: dict[Shape, list[tuple[Shape, list[Scalar]]]] = defaultdict(list)  # by place in the output
        for each in meetings:
            terms[each[2]].append((each[unknown], [x.read(each[i]) for i, x in known]))
        for at, products in terms.items():
            # Beyond the output, a factor of 0 would turn an infinity into a NaN.
            with b.provided(output.find(at)[1] if variant.unknown == "filters" else None):
                for result, factors in products:
                    sums[result].set(b.multiply_add(*factors, sums[result]))

    with b.when(item < channels * share):
        if variant.channels_last:
            number, channel = take(item, channels)
        elif variant.unknown == "filters":
            channel, number = take(item, share)
        else:
            plane, tile = take(item, tiles)
            member, channel = take(plane, channels)
            number = member * tiles + tile
        if variant.unknown == "filters":
            with b.range(number, batch * tiles, share, unroll=1) as number:
                add_tile(channel, number)
            for tap, total in enumerate(sums.values()):
                filters.memory[tap * channels * share + item] = total
        else:
            add_tile(channel, number)
            out = arrays[unknown]
            for at, total in sums.items():
                place, exists = out.find(at)
                with b.provided(exists):
                    out.memory[place] = total
    return b.finish()
