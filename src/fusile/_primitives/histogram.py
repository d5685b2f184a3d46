"""Counting labels, or summing their weights, into bins."""

from __future__ import annotations

from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms import histogram
from fusile._core import batching, filling, taping
from fusile._core.array import Array, own
from fusile._core.primitive import Primitive, Result, bind
from fusile._fusion.evaluation import evaluate
from fusile._fusion.operations import SUM, OperandWindow
from fusile._fusion.procedures import procedure
from fusile._primitives.gather_scatter import update
from fusile._primitives.reduce import reduce
from fusile._primitives.selection import Index, select
from fusile._primitives.write import finished
from fusile._runtime import Engine, Memory


def tally(labels: Array, bins: int, weights: Array | None = None) -> Array:
    """The labels are in range. The weights are float32 or float64."""
    engine, given = labels._value.engine, None if weights is None else weights.dtype
    dtype = dt.int64 if given is None else given
    operands = [labels] if weights is None else [labels, weights]
    is_plain = not taping.is_tracked(weights) and not batching.batches_of(operands)
    if labels.size and is_plain and histogram.suits(engine.limits, bins, given):
        return reduce(SUM, bind(_tallies, *operands, bins=bins), (0,), False, dtype)
    total, picks = filling.full(engine, (bins,), dtype, 0), select((bins,), [Index(0, labels)], 0)
    update("add", total, picks, filling.full(engine, (), dtype, 1) if weights is None else weights)
    return finished(total)


def _infer(labels: Array, weights: Array | None = None, *, bins: int) -> Result:
    rows = histogram.row_count(labels._value.engine.limits, labels.size, bins)
    return Result((rows, bins), histogram.tally_type(None if weights is None else weights.dtype))


def _lower(result: Result, labels: Array, *weights: Array, bins: int) -> Array:
    operands, of_weights = [x._value for x in (labels, *weights)], weights[0].dtype if weights else None
    (node,) = procedure(_launch, operands, [result], labels.dtype, labels.size, bins, of_weights)
    evaluate([node])  # the device has been idle since `bincount` waited for the greatest label
    return own(node)


def _launch(engine: Engine, labels: OperandWindow, *arguments: Any) -> list[Memory]:
    *places, dtype, size, bins, of_weights = arguments
    weights = places[0].memory if places else None
    return [histogram.tallies(labels.memory, dtype, size, bins, weights, of_weights)]


#: A row for each group of work-items, which add up to the histogram.
_tallies = Primitive("bincount", _infer, _lower, depends_on="layouts")
