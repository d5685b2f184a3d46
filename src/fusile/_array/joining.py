"""Joining arrays. Each part is computed straight into its place in the result.

On a GPU, a few equal parts that interleave finely are instead a pending choice among them, which fuses.
Their separate kernels would each write a piece of every line of memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fusile import _dtypes as dt
from fusile._array import arguments, assignment, creation, recording, views
from fusile._array.array import Array, own
from fusile._compiler import ops
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._fusion import writes
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import Node, Operand, View, as_view
from fusile._fusion.layout import Shape, c_strides
from fusile._fusion.operations import Reduction, Special, cast
from fusile._fusion.tracer import COSTLY

__all__ = ["concat", "stack"]

#: Every element of a choice computes all the parts, so they must be few.
MOST_CHOICES = 4

#: Runs of up to this many elements are still in the nearest cache when their neighbours read them again.
NEAR_RUN = 1024

#: Writing runs this short takes longer than storing costly parts and choosing among them afterwards.
SHORT_RUN = 8


@dataclass(frozen=True)
class _Choice:
    """The first operand says which of the others to take."""

    dtype: DType
    name = "join"
    cost = 2

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        which, *parts = operands
        chosen, *others = (builder.astype(part, self.dtype) for part in parts)
        for number, part in enumerate(others, start=1):
            chosen = builder.select(which == number, part, chosen)
        return chosen


def _parts(name: str, arrays: Iterable[Any]) -> list[Array]:
    parts = creation.operands(name, *arrays)
    if not parts:
        raise ValueError(f"{name}: there are no arrays to join")
    return parts


def concat(
    arrays: Iterable[Any], /, axis: int | None = 0, out: Array | None = None, *, dtype: Any = None
) -> Array:
    """The arrays joined along an existing axis, or flattened and joined if `axis` is None."""
    parts = _parts("concat", arrays)
    if axis is None:
        parts, axis = [views.ravel(part) for part in parts], 0
    first = parts[0].shape
    if not first:
        raise ValueError("concat: 0-d arrays have no axis to join along. Use stack.")
    along = arguments.as_axis("concat", axis, len(first))
    before, after = first[:along], first[along + 1 :]
    for number, part in enumerate(parts):
        if part.ndim != len(first) or (part.shape[:along], part.shape[along + 1 :]) != (before, after):
            raise ValueError(
                f"concat: array {number} has shape {part.shape} and array 0 has {first}; "
                f"they may differ only along axis {along}"
            )
    common = ops.result_type(*{part.dtype for part in parts})
    dtype = common if dtype is None else dt.canonical(dtype)
    if not assignment.is_same_kind(common, dtype):
        raise TypeError(f"concat: cannot convert {common} to {dtype}. Use astype.")

    edges = [0, *itertools.accumulate(part.shape[along] for part in parts)]
    places = [(*[slice(None)] * along, slice(*bounds)) for bounds in itertools.pairwise(edges)]
    shape = (*before, edges[-1], *after)
    if _interleave(parts, along):
        result = own(_chosen(parts, along, dtype, shape))
    else:
        result = creation.empty(shape, dtype, device=parts[0].device)
        for place, part in zip(places, parts, strict=True):
            writes.write(as_view(result[place]._value), part._value)
        assignment.finished(result)

    def pullback(g: Array, wanted: Sequence[bool]) -> list[Array | None]:
        return [g[place] if want else None for place, want in zip(places, wanted, strict=True)]

    if recording.is_tracked(*parts):
        recording.record(result, parts, pullback)
    return assignment.store_result("concat", out, result)


def _interleave(parts: Sequence[Array], axis: int) -> bool:
    first = parts[0]
    run = math.prod(first.shape[axis:])
    if not (first._value.engine.limits.simt and 1 < len(parts) <= MOST_CHOICES and run <= NEAR_RUN):
        return False
    if not first.size or any(part.shape != first.shape for part in parts):
        return False
    return run < SHORT_RUN or all(_is_cheap(part._value) for part in parts)


def _is_cheap(value: Operand) -> bool:
    """Whether the tracer would compute it again for each part, rather than store it."""
    below, total = [value], 0
    while below and total < COSTLY:
        operand = below.pop()
        node = operand if isinstance(operand, Node) else operand.base
        if node is None:
            continue
        if isinstance(op := node.op, Special | Reduction):
            total += 1
        else:
            total += max(op.cost, 1)
            below += node.args
    return total < COSTLY


def _chosen(parts: Sequence[Array], axis: int, dtype: DType, shape: Shape) -> Node:
    """The parts are broadcast along one more axis, which counts them."""
    engine, before, run = parts[0]._value.engine, shape[:axis], parts[0].shape[axis:]
    which = pending(engine, Special.IOTA, (), dt.int32, (len(parts), *[1] * len(run)))
    spread = [views.expand_dims(part, axis)._value for part in parts]
    choice = pending(engine, _Choice(dtype), (which, *spread), dtype, (*before, len(parts), *run))
    return pending(engine, cast(dtype), (View(choice, shape, c_strides(shape), 0),), dtype, shape)


def stack(arrays: Iterable[Any], /, axis: int = 0, out: Array | None = None, *, dtype: Any = None) -> Array:
    """Arrays of one shape, joined along a new axis."""
    parts = _parts("stack", arrays)
    for number, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ValueError(
                f"stack: array {number} has shape {part.shape}, but array 0 has {parts[0].shape}"
            )
    along = arguments.as_axis("stack", axis, parts[0].ndim + 1)
    return concat([views.expand_dims(part, along) for part in parts], along, out, dtype=dtype)
