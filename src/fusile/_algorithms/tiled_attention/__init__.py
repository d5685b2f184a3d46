"""Attention that stores no scores, forward or backward, as generated kernels.

Every array has the axes (*batch, heads, rows, width), and the elements of a row are neighbours. The operands
are `q`, `k`, `v`, then any mask, and any seeds: a row for each head, with a
word for each query and then for each key. Lengths and strides travel as arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.groups import launch
from fusile._algorithms.tiled_attention import passes, simt, tensor
from fusile._algorithms.tiled_attention.passes import Mask, Variant
from fusile._compiler import ir
from fusile._dtypes import DType
from fusile._fusion.graph import View
from fusile._fusion.layout import Shape, broadcast_strides, c_strides
from fusile._fusion.operations import OperandWindow
from fusile._integers import ceil_div
from fusile._runtime import Engine, Limits, Memory
from fusile._runtime.protocol import Attention

#: A sum of two positions must fit in 32 bits.
LONGEST = 1 << 29


class Problem(NamedTuple):
    variant: Variant
    interleaved: tuple[bool, ...]  #: for each result, whether its heads lie side by side in memory
    causal: bool
    scale: float
    rate: float  #: of dropout


def cut(rate: float) -> int:
    """A weight is dropped if its `chance` is less."""
    return int(rate * 2**32)


def fits(limits: Limits, dtype: DType, *widths: int) -> bool:
    if tensor.suits(limits, dtype, widths):
        return True
    needed = simt.shared_bytes(dt.widened(dtype), max(widths))
    return not limits.simt or (limits.group_size >= simt.ITEMS and needed <= limits.shared_bytes)


def row_multiple(limits: Limits, dtype: DType, *widths: int) -> int:
    """The rows of `q`, `k`, `v`, `y` and its cotangent must begin at multiples of so many elements."""
    return tensor.run_of(dtype) if tensor.suits(limits, dtype, widths) else 1


def variant_for(q: View, v: View, mask: View | None, drops: bool) -> Variant:
    kind = None if mask is None else Mask(mask.dtype, mask.strides[-2] != 0, mask.strides[-1] != 0)
    return Variant(
        q.dtype, int(q.shape[-1]), int(v.shape[-1]), len(q.shape) - 3, kind, drops, q.engine.limits
    )


def forward(engine: Engine, *arguments: Any) -> list[Memory]:
    """Takes the operands, then the `Problem`. Gives `y` and the notes."""
    *operands, problem = arguments
    rows, dtype = operands[0].layout[0][:-1], problem.variant.dtype
    y = _new(engine, dtype, (*rows, problem.variant.value_width), problem.interleaved[0])
    notes = _new(engine, dt.widened(dtype), (*rows, 2))
    _launch(engine, passes.forward, problem, [*operands, y, notes], y)
    return [y.memory, notes.memory]


def backward(engine: Engine, *arguments: Any) -> list[Memory]:
    """Takes the operands, the notes, the cotangent of `y`, `y`, and the `Problem`. Gives three gradients."""
    *given, y, problem = arguments
    dtype = problem.variant.dtype
    gradients = [
        _new(engine, dtype, x.layout[0], way) for x, way in zip(given, problem.interleaved, strict=False)
    ]
    _differentiate(engine, problem, given, y, *gradients)
    return [x.memory for x in gradients]


def as_a_library(engine: Engine, spec: Attention, operands: list[OperandWindow]) -> None:
    arrays = list(map(_spread, operands))
    given, (y, logarithms, *rest) = arrays[: 3 + spec.has_bias], arrays[3 + spec.has_bias :]
    mask = Mask(spec.operands[3].dtype, *map(bool, given[3].layout[1][-2:])) if spec.has_bias else None
    variant = Variant(spec.dtype, spec.width, spec.width, 1, mask, False, engine.limits, one_note=True)
    problem = Problem(variant, (), spec.causal, spec.scale, 0)
    if spec.backward:
        _differentiate(engine, problem, [*given, logarithms, rest[0]], y, *rest[1:])
    else:
        _launch(engine, passes.forward, problem, [*given, y, logarithms], y)


def _spread(x: OperandWindow) -> OperandWindow:
    """Its axes of one element broadcast."""
    shape, strides, offset = x.layout
    return OperandWindow(x.memory, (shape, broadcast_strides(shape, strides, shape), offset))


def _differentiate(
    engine: Engine, problem: Problem, given: list[OperandWindow], y: OperandWindow, *gradients: OperandWindow
) -> None:
    dq, dk, dv = gradients
    means = _new(engine, dt.widened(problem.variant.dtype), (*y.layout[0][:-1], 1))
    _launch(engine, passes.query_gradient, problem, [*given, y, means, dq], dq)
    _launch(engine, passes.key_gradients, problem, [*given, means, dk, dv], dk)


def stored_shape(shape: Shape, interleaved: bool) -> Shape:
    """With the heads and the rows swapped, if they are `interleaved`. It serves for strides too."""
    return (*shape[:-3], shape[-2], shape[-3], shape[-1]) if interleaved else shape


def _new(engine: Engine, dtype: DType, shape: Shape, interleaved: bool = False) -> OperandWindow:
    strides = stored_shape(c_strides(stored_shape(shape, interleaved)), interleaved)
    return OperandWindow(engine.allocate(math.prod(shape) * dtype.itemsize), (shape, strides, 0))


def _launch(
    engine: Engine,
    build: Callable[[Variant], ir.Kernel],
    problem: Problem,
    arrays: Sequence[OperandWindow],
    owned: OperandWindow,
) -> None:
    variant, _, causal, scale, rate = problem
    (heads, queries, _), (key_heads, keys, _) = (x.layout[0][-3:] for x in arrays[:2])
    *leading, rows, _ = owned.layout[0]
    sizes = queries, keys, keys - queries if causal else keys, heads // key_heads, *leading
    layouts = [number for x in arrays for number in (x.layout[2], *x.layout[1][:-1])]
    groups = math.prod(leading) * ceil_div(rows, _lanes(variant))
    memories = [x.memory for x in arrays]
    launch(engine, build, variant, groups, memories, scale, 1 / (1 - rate), cut(rate), *sizes, *layouts)


@cache
def _lanes(variant: Variant) -> int:
    return variant.schedule().lanes
