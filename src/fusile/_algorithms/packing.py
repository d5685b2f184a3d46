"""Copies many small buffers into one and back, with a launch for every few dozen."""

from __future__ import annotations

from collections.abc import Sequence

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, launch
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._dtypes import DType
from fusile._integers import ceil_div
from fusile._runtime import Engine, Memory

PARTS_PER_LAUNCH = 32
ELEMENTS_PER_ITEM = 8


def pack(
    engine: Engine,
    parts: list[Memory],
    starts: list[int],
    lengths: list[int],
    dtype: DType,
    rows: int,
    width: int,
) -> Memory:
    """A buffer of `rows` by `width`, with the parts' rows side by side. What lies between is not written."""
    whole = engine.allocate(rows * width * dtype.itemsize)
    _copy(whole, parts, starts, lengths, dtype, rows, width, packs=True)
    return whole


def unpack(
    whole: Memory, starts: Sequence[int], lengths: Sequence[int], dtype: DType, rows: int, width: int
) -> list[Memory]:
    """The parts of a buffer that is laid out as `pack` makes it."""
    parts = [whole.engine.allocate(rows * length * dtype.itemsize) for length in lengths]
    _copy(whole, parts, starts, lengths, dtype, rows, width, packs=False)
    return parts


def _copy(
    whole: Memory,
    parts: list[Memory],
    starts: Sequence[int],
    lengths: Sequence[int],
    dtype: DType,
    rows: int,
    width: int,
    packs: bool,
) -> None:
    engine = whole.engine
    if dtype.itemsize > 8:  # as twice as many words
        starts, lengths, width = [2 * n for n in starts], [2 * n for n in lengths], 2 * width
    items = min(GROUP, engine.limits.group_size) if engine.limits.simt else 1
    variant = dt.WORDS[min(dtype.itemsize, 8)], items, packs
    for first in range(0, len(parts), PARTS_PER_LAUNCH):
        chosen = slice(first, first + PARTS_PER_LAUNCH)
        count, longest = len(parts[chosen]), max(lengths[chosen])
        shares = ceil_div(longest, items * ELEMENTS_PER_ITEM) if items > 1 else 1
        spare = PARTS_PER_LAUNCH - count  # no group touches these
        memories = [whole, *parts[chosen], *[parts[first]] * spare]
        numbers = rows, width, shares, *starts[chosen], *[0] * spare, *lengths[chosen], *[0] * spare
        launch(engine, _build, variant, count * rows * shares, memories, *numbers, whole=not packs)


def _build(variant: tuple[DType, int, bool]) -> ir.Kernel:
    word, items, packs = variant
    b = Builder("pack" if packs else "unpack", index=dt.int64, group=(items, 1, 1))
    whole, *parts = (b.buffer(word) for _ in range(1 + PARTS_PER_LAUNCH))
    rows, width, shares = (b.parameter(b.index) for _ in range(3))
    starts, lengths = ([b.parameter(b.index) for _ in parts] for _ in range(2))
    group = b.position("group_id")
    line = b.primitive("div", group, shares)
    part = b.primitive("div", line, rows)
    row, first = line - part * rows, (group - line * shares) * items + b.position("local_id")
    joined, step = whole.after(row * width), shares * items
    for number, (own, start, length) in enumerate(zip(parts, starts, lengths, strict=True)):
        with b.when(part == number), b.range(first, length, step if items > 1 else 1, unroll=1) as i:
            if packs:
                joined[start + i] = own[row * length + i]
            else:
                own[row * length + i] = joined[start + i]
    return b.finish()
