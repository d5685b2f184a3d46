"""Counting into few bins. Each group fills a private row of them, so that groups don't contend."""

from __future__ import annotations

from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, SHARED_BYTES, cooperates, index_type, launch
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._dtypes import DType
from fusile._integers import ceil_div
from fusile._runtime import Limits, Memory

_GROUPS_A_CORE = 6
_IN_FLIGHT = 8
_FEWEST_ELEMENTS = 1 << 14
_MOST_ELEMENTS = 1 << 30  # so that a group's counts fit 32 bits


class _Variant(NamedTuple):
    labels: DType
    weights: DType | None
    index_type: DType
    shared_bins: int  #: 0 where a task counts straight into its row


def tally_type(weights: DType | None) -> DType:
    return dt.uint32 if weights is None else weights


def suits(limits: Limits, bins: int, weights: DType | None) -> bool:
    size = tally_type(weights).itemsize
    return not limits.simt or (
        cooperates(limits) and bins * size <= SHARED_BYTES and size <= limits.atomic_bytes
    )


def row_count(limits: Limits, size: int, bins: int) -> int:
    most = limits.cores * (_GROUPS_A_CORE if limits.simt else 1)
    return max(min(most, size // max(bins, _FEWEST_ELEMENTS)), ceil_div(size, _MOST_ELEMENTS))


def tallies(
    labels: Memory, dtype: DType, size: int, bins: int, weights: Memory | None, weight_type: DType | None
) -> Memory:
    """Rows of `tally_type` that add up to the histogram. All labels are in range."""
    engine, limits, tally = labels.engine, labels.engine.limits, tally_type(weight_type)
    rows = row_count(limits, size, bins)
    share = ceil_div(size, rows * GROUP) * GROUP
    shared_bins = 0 if not limits.simt else 1024 if bins <= 1024 else SHARED_BYTES // tally.itemsize
    variant = _Variant(dtype, weight_type, index_type(limits, size), shared_bins)
    out = engine.allocate(rows * bins * tally.itemsize)
    memories = [out, labels] if weights is None else [out, labels, weights]
    launch(engine, _build, variant, rows, memories, size, share, bins)
    return out


def _build(variant: _Variant) -> ir.Kernel:
    group, tally = GROUP if variant.shared_bins else 1, tally_type(variant.weights)
    b = Builder("bincount", index=variant.index_type, group=(group, 1, 1))
    out, labels = b.buffer(tally, "out"), b.buffer(variant.labels, "labels")
    weights = None if variant.weights is None else b.buffer(variant.weights, "weights")
    size, share, bins = (b.parameter(b.index, name) for name in ("size", "share", "bins"))
    item, row, start = b.position("local_id"), b.position("group_id") * bins, b.position("group_id") * share
    stop = b.minimum(start + share, size)
    if group == 1:
        with b.range(0, bins) as i:
            out[row + i] = 0
        with b.range(start, stop) as i:
            place = row + labels[i].astype(b.index)
            out[place] = out[place] + (1 if weights is None else weights[i])
        return b.finish()

    private = b.shared(tally, variant.shared_bins, "bins")
    with b.range(item, bins, group) as i:
        private[i] = 0
    b.barrier()
    with b.range(start + item, stop, group * _IN_FLIGHT) as i:
        places = [b.minimum(i + group * k, stop - 1) for k in range(_IN_FLIGHT)]
        loaded = [(labels[place], 1 if weights is None else weights[place]) for place in places]
        for k, (label, weight) in enumerate(loaded):
            with b.when(i + group * k < stop):
                private.atomic("add", label.astype(b.index), weight)
    b.barrier()
    with b.range(item, bins, group) as i:
        out[row + i] = private[i]
    return b.finish()
