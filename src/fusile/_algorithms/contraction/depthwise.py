"""The CPU's kernel for convolutions in which each channel has a filter of its own, and meets no other.

A group takes a few channels of one image, and turns them so that they are the lanes of its vectors. A table
gives the cell of the image under each tap at each position, which in the padding is one more cell of zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.contraction.lanes import Panel, Window, count
from fusile._algorithms.groups import launch
from fusile._algorithms.tiled_matmul.operands import Strided, take, tiles
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._dtypes import DType
from fusile._integers import ceil_div, round_up
from fusile._runtime import Engine, Memory
from fusile._runtime.protocol import ROLES, known_roles

#: The most cells of an image or an output, and taps of a filter. More would not stay in the cache.
MOST_CELLS, MOST_TAPS = 1 << 14, 128

_HELD = 4  # positions that stay in registers
_FEW_CELLS = 1 << 9  # fit on the stack


class Slide(NamedTuple):
    """Along one axis. The first three are extents, in the order of `ROLES`."""

    cells: int
    taps: int
    positions: int
    stride: int
    dilation: int
    padding: int


def convolve(
    engine: Engine, unknown: str, dtype: DType, planes: Sequence[int], axes: Sequence[Slide], *known: Memory
) -> Memory:
    """`planes` counts the members and the channels of the dense arrays.

    For unknown filters, the result has those of each member, and is widened.
    """
    if is_backwards := unknown == "images" and all(axis.stride == 1 for axis in axes):
        # Windows then slide backwards over the output. Sums in registers are twice as fast as those in cells.
        axes = [Slide(x.positions, x.taps, x.cells, 1, -x.dilation, -x.padding) for x in axes]
        unknown, known = "output", known[::-1]
    (members, channels), (cells, taps, positions) = planes, map(math.prod, list(zip(*axes, strict=True))[:3])
    table = engine.allocate(taps * round_up(positions, _HELD) * dt.int32.itemsize)
    numbers = [number for axis in reversed(axes) for number in axis]
    launch(engine, build_table, len(axes), taps, [table], cells, positions, *numbers)
    length = (cells, taps, positions)[ROLES.index(unknown)]
    out = engine.allocate(members * channels * length * result_type(unknown, dtype).itemsize)
    variant = unknown, dtype, _FEW_CELLS if max(cells, positions) <= _FEW_CELLS else MOST_CELLS, is_backwards
    groups = members * ceil_div(channels, count(dtype))
    launch(engine, build, variant, groups, [table, out, *known], channels, cells, taps, positions, whole=True)
    return out


def result_type(unknown: str, dtype: DType) -> DType:
    return dt.widened(dtype) if unknown == "filters" else dtype


def build_table(rank: int) -> ir.Kernel:
    """A group for each tap."""
    b = Builder("cells", index=dt.int32, group=(1, 1, 1))
    table, cells, positions = b.buffer(dt.int32, "table"), b.parameter(b.index), b.parameter(b.index)
    axes = [[b.parameter(b.index, name) for name in Slide._fields] for _ in range(rank)]
    number, pitch = b.position("group_id"), tiles(positions, _HELD) * _HELD
    with b.range(0, pitch, independent=True, unroll=1) as place:
        taps_left, left, is_inside = number, place, place < positions
        cell, step = b.constant(0, b.index), b.constant(1, b.index)
        for extent, taps, moves, stride, dilation, padding in axes:
            (taps_left, tap), (left, position) = take(taps_left, taps), take(left, moves)
            at = position * stride + tap * dilation - padding
            cell, step, is_inside = cell + at * step, step * extent, is_inside & (at >= 0) & (at < extent)
        table[number * pitch + place] = b.select(is_inside, cell, cells)
    return b.finish()


def build(variant: tuple[str, DType, int, bool]) -> ir.Kernel:
    """Takes the table, the unknown and the other two arrays. A group has a block of channels."""
    unknown, dtype, room, is_backwards = variant
    b, wide, lanes = Builder("depthwise", index=dt.int64, group=(1, 1, 1)), dt.widened(dtype), count(dtype)
    table, buffers = b.buffer(dt.int32, "table"), {unknown: b.buffer(result_type(unknown, dtype), unknown)}
    buffers |= {role: b.buffer(dtype, role) for role in known_roles(unknown)}
    channels, cells, taps, positions = (b.parameter(b.index) for _ in range(4))
    member, block = take(b.position("group_id"), tiles(channels, lanes))
    top, zero, pitch = block * lanes, b.constant(0, b.index), tiles(positions, _HELD) * _HELD
    x, w, y = panels = [Panel(b, wide, lanes, most + _HELD) for most in (room, MOST_TAPS, room)]

    windows = []
    for role, local, length in zip(ROLES, panels, (cells, taps, positions), strict=True):
        matrix = Strided(buffers[role], False, zero, channels * length, length)
        batch = zero if role == "filters" != unknown else member
        windows.append(Window(matrix, batch, top, b.minimum(channels - top, lanes), zero, length, length))
        if role != unknown:
            local.fill(windows[-1])
        with b.range(0 if role == unknown != "output" else length, length + _HELD, unroll=1) as j:
            for i in range(lanes):
                local.data[local.at(i, j)] = 0

    with b.range(0, pitch, _HELD, unroll=1) as first:
        for role, window in zip(ROLES[::2], windows[::2], strict=True):
            later = top if role == unknown else top + lanes  # for this group to write, or the next to read
            buffers[role].prefetch(window.matrix.at(window.batch, later, first * lanes), _HELD * lanes)
        held = {
            (i, h): b.variable(0 if unknown == "output" else y.data[y.at(i, first + h)], wide)
            for h, i in product(range(_HELD), range(lanes))
        }
        with b.range(0, taps, unroll=1) as tap:
            weights = [b.variable(w.data[w.at(i, tap)]) for i in range(lanes)]
            for h in range(_HELD):
                cell = table[tap * pitch + first + h].astype(b.index)
                if is_backwards:
                    # Nothing lies beyond the output, so not even an infinite weight counts there.
                    taken = b.select(cell == cells, taps, tap)  # zeros follow the weights
                    weights = [b.variable(w.data[w.at(i, taken)]) for i in range(lanes)]
                for i, value in enumerate([x.data[x.at(i, cell)] for i in range(lanes)]):
                    if unknown == "output":
                        held[i, h].set(b.multiply_add(weights[i], value, held[i, h]))
                    elif unknown == "filters":
                        weights[i].set(b.multiply_add(value, held[i, h], weights[i]))
                    else:
                        x.data[x.at(i, cell)] = b.multiply_add(weights[i], held[i, h], value)
            for i, weight in enumerate(weights if unknown == "filters" else ()):
                w.data[w.at(i, tap)] = weight
        for (i, h), total in held.items() if unknown == "output" else ():
            y.data[y.at(i, first + h)] = total
    panels[ROLES.index(unknown)].drain(windows[ROLES.index(unknown)])
    return b.finish()
