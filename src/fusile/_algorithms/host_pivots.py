"""What `pivots` does, for a CPU. NumPy's vectorized quickselect finds the pivots, one rank at a time.

With several ranks at once, or for indices, NumPy is several times slower than that and a pass to split.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusile import _dtypes as dt
from fusile._algorithms.groups import launch
from fusile._algorithms.host_sort import restore_zeros, reversal
from fusile._algorithms.pivots import Goal
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._integers import ceil_div
from fusile._runtime import Memory

_BLOCK = 1 << 16  # elements, which stay in the cache
_ELEMENTS_A_RANK = 256  # a row with fewer is sorted
_MOST_RANKS = 64


def find(lines: NDArray[Any], ranks: NDArray[Any], out: NDArray[Any], descending: bool) -> None:
    for source, wanted, found in _blocks(lines, ranks, out):
        work = reversal(source)(source, order="C") if descending else source.copy()
        is_few = wanted.shape[1] <= min(work.shape[1] // _ELEMENTS_A_RANK, _MOST_RANKS)
        if is_few and (wanted == wanted[0]).all():
            _select(work, sorted(set(wanted[0].tolist())))
        else:
            work.sort()
        found[...] = np.take_along_axis(work, wanted, 1)
    if descending:
        reversal(out)(out, out=out)


def partition(lines: NDArray[Any], out: NDArray[Any], rank: int) -> None:
    for source, work in _blocks(lines, out):
        work[...] = source
        work.partition(rank)
        restore_zeros(source, work)


def _blocks(*arrays: NDArray[Any]) -> Iterator[list[NDArray[Any]]]:
    """The same few rows of each. The last is in C order."""
    matrices = [x.reshape(-1, x.shape[-1]) for x in arrays]
    step = ceil_div(_BLOCK, arrays[0].shape[-1])
    for first in range(0, len(matrices[0]), step):
        yield [x[first : first + step] for x in matrices]


def _select(rows: NDArray[Any], ranks: Sequence[int]) -> None:
    if ranks:
        rank = ranks[middle := len(ranks) // 2]
        rows.partition(rank)
        _select(rows[:, :rank], ranks[:middle])
        _select(rows[:, rank + 1 :], [later - rank - 1 for later in ranks[middle + 1 :]])


class _Variant(NamedTuple):
    dtype: DType
    largest: bool


def split(
    source: Memory, pivots: Memory, dtype: DType, rows: int, length: int, rank: int, goal: Goal
) -> Memory:
    """The indices of `pivots.split`."""
    variant, share = _Variant(dtype, goal == "largest"), ceil_div(_BLOCK, length)
    kept = rank + 1 if variant.largest else length
    out = source.engine.allocate(rows * kept * dt.int64.itemsize)
    memories = [out, source, pivots]
    launch(source.engine, _build_split, variant, ceil_div(rows, share), memories, rows, length, kept, share)
    return out


def _build_split(variant: _Variant) -> ir.Kernel:
    b = Builder("split_at_pivot", index=dt.int64, group=(1, 1, 1))
    out, source = b.buffer(dt.int64, "out"), b.buffer(variant.dtype, "source")
    pivots = b.buffer(variant.dtype, "pivots")
    rows, length, kept, share = (b.parameter(b.index, name) for name in ("rows", "length", "kept", "share"))
    first = b.position("group_id") * share

    def split_row(row: Scalar, sides: Callable[[Scalar], tuple[Scalar, Scalar]]) -> None:
        """`sides` tells whether an element comes before the pivot, and whether it is tied with it."""
        line, fronts = source.after(row * length), [b.variable(0, b.index) for _ in range(3)]
        with b.range(0, length) as i:
            for front, is_on_side in zip(fronts[1:], sides(line[i]), strict=True):
                front.set(front + is_on_side)
        fronts[2].set(fronts[1] + fronts[2])
        with b.range(0, length) as i:
            is_before, is_tied = sides(line[i])
            place = b.select(is_before, fronts[0], b.select(is_tied, *fronts[1:]))
            with b.provided((is_before | is_tied) & (place < kept) if variant.largest else None):
                out[row * kept + place] = i
                for front, is_next in zip(fronts, (is_before, is_tied, ~(is_before | is_tied)), strict=True):
                    front.set(front + is_next)

    with b.range(first, b.minimum(first + share, rows)) as row:
        pivot = pivots[row]
        with b.when(b.isnan(pivot)) as is_nan:
            split_row(row, lambda x: (~b.isnan(x), b.isnan(x)))
        with b.otherwise(is_nan):
            split_row(row, lambda x: (x > pivot if variant.largest else x < pivot, x == pivot))
    return b.finish()
