"""Copying several memories in one launch, where a launch for each would take longer than the copies."""

from __future__ import annotations

from collections.abc import Sequence

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, launch
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._dtypes import DType
from fusile._runtime import Engine, Memory

#: So that the arguments fit on every device.
MOST_PAIRS = 24
#: The words of each memory that one group copies, on a GPU and on a CPU.
SIMT_SHARE, LOOP_SHARE = 4 * GROUP, 1 << 16


def copy_all(engine: Engine, targets: Sequence[Memory], sources: Sequence[Memory]) -> None:
    """Fills each target from the start of its source. No target may be among the sources."""
    limits = engine.limits
    group, share = (min(GROUP, limits.group_size), SIMT_SHARE) if limits.simt else (1, LOOP_SHARE)
    pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0].nbytes]
    for first in range(0, len(pairs), MOST_PAIRS):
        some = pairs[first : first + MOST_PAIRS]
        words = tuple([dt.uint8 if target.nbytes % 4 else dt.uint32 for target, _ in some])
        lengths = [target.nbytes // word.itemsize for (target, _), word in zip(some, words, strict=True)]
        memories = [memory for pair in some for memory in pair]
        launch(engine, _build, (words, group, share), -(-max(lengths) // share), memories, *lengths)


def _build(variant: tuple[tuple[DType, ...], int, int]) -> ir.Kernel:
    words, group, share = variant
    b = Builder("copies", index=dt.int64, group=(group, 1, 1))
    start = b.position("group_id") * share
    for word in words:
        target, source, length = b.buffer(word), b.buffer(word), b.parameter(b.index)
        with b.range(start + b.position("local_id"), b.minimum(start + share, length), group) as i:
            target[i] = source[i]
    return b.finish()
