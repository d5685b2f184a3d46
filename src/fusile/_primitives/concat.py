"""Joining arrays. Each part is computed straight into its place in the result.

On a GPU, a few parts that interleave finely are instead a pending choice among them, which fuses.
Their separate kernels would each write a piece of every line of memory.
Images that lie with their channels last are joined so.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.builder import Builder
from fusile._compiler.op import own_op
from fusile._compiler.pointer import ACCESS_BYTES
from fusile._compiler.scalar import Scalar
from fusile._core import batching, filling, taping, views
from fusile._core.array import Array, own
from fusile._core.elementwise import converted
from fusile._core.primitive import Primitive, Result, Saved, bind, with_leading_axis
from fusile._dtypes import DType
from fusile._fusion import writes
from fusile._fusion.evaluation import pending, pending_copy
from fusile._fusion.graph import Node, Operand, View, as_view, base_of
from fusile._fusion.layout import Shape, c_strides, channels_last, picked
from fusile._fusion.operations import Procedure, Reduction, Sibling, Special, join
from fusile._fusion.tracer import COSTLY
from fusile._primitives import strided
from fusile._primitives.write import finished

#: Every element of a choice computes all the parts, so they must be few.
MOST_CHOICES = 8

#: Up to this many equal parts are broadcast, and so can share their loads and fuse with reductions.
MOST_BROADCAST = 4

#: Runs of up to this many elements are still in the nearest cache when their neighbours read them again.
NEAR_RUN = 1024

#: Writing runs this short takes longer than storing costly parts and choosing among them afterwards.
SHORT_RUN = 8

#: Other joins of fewer elements stay in the cache, and their writes take the host less time.
LARGE = 1 << 16

_LEAVES = {Special, Reduction, Procedure, Sibling}


def concat(parts: Sequence[Array], axis: int, dtype: DType | None = None) -> Array:
    """The axis is not negative. The dtype is by default the parts' common one."""
    if len(parts) == 1:
        return converted(parts[0], parts[0].dtype if dtype is None else dtype)
    common = ops.result_type(*{part.dtype for part in parts})
    return bind(_concat, *parts, axis=axis, dtype=common if dtype is None else dtype)


def stack(parts: Sequence[Array], axis: int, dtype: DType | None = None) -> Array:
    for number, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ValueError(
                f"stack: array {number} has shape {part.shape}, but array 0 has {parts[0].shape}"
            )
    if axis == 0 and dtype is None and _are_elements(parts):
        joined = filling.empty(parts[0]._value.engine, (len(parts),), parts[0].dtype)
        for number, part in enumerate(parts):
            joined[number] = part
        return finished(joined)
    return concat([views.expanded(views.as_mutable(part), [axis]) for part in parts], axis, dtype)


def _are_elements(parts: Sequence[Array]) -> bool:
    """Whether they are 0-d and alike, on a device where writing one may take no launch."""
    first = parts[0]
    is_plain = not first.shape and not first._value.engine.limits.simt and not taping.tapes
    return is_plain and all(part.dtype is first.dtype and not batching.is_member(part) for part in parts)


def _infer(*parts: Array, axis: int, dtype: DType) -> Result:
    first = parts[0].shape
    before, after = first[:axis], first[axis + 1 :]
    for number, part in enumerate(parts):
        if part.ndim != len(first) or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise ValueError(
                f"concat: array {number} has shape {part.shape} and array 0 has {first}; "
                f"they may differ only along axis {axis}"
            )
    return Result((*before, sum(part.shape[axis] for part in parts), *after), dtype)


def _places(shapes: Sequence[Shape], axis: int) -> list[tuple[slice, ...]]:
    edges = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    return [(*[slice(None)] * axis, slice(*bounds)) for bounds in itertools.pairwise(edges)]


def _lower(result: Result, *parts: Array, axis: int, dtype: DType) -> Array:
    if _are_images_with_channels_last(parts, dtype):
        order = channels_last(len(result.shape))
        turned = [views.permuted(part, order) for part in parts]
        joined = _in_c_order(turned, order.index(axis), dtype, picked(result.shape, order))
        return strided.in_c_order(base_of(joined._value), result.shape, order)
    return _in_c_order(parts, axis, dtype, result.shape)


def _in_c_order(parts: Sequence[Array], axis: int, dtype: DType, shape: Shape) -> Array:
    if _interleave(parts, axis):
        return own((_chosen if _are_few_and_equal(parts) else _joined)(parts, axis, dtype, shape))
    joined = filling.empty(parts[0]._value.engine, shape, dtype)
    for place, part in zip(_places([part.shape for part in parts], axis), parts, strict=True):
        writes.write(as_view(joined[place]._value), part._value)
    return finished(joined)


def _pullback(g: Array, wanted: Sequence[bool], saved: Saved, axis: int, dtype: DType) -> list[Array | None]:
    return [
        g[place] if want else None for place, want in zip(_places(saved.shapes, axis), wanted, strict=True)
    ]


_concat = Primitive("concat", _infer, _lower, _pullback, batch=with_leading_axis)


@own_op("join", cost=2)
def _choice(b: Builder, which: Scalar, *parts: Any, dtype: DType) -> Scalar:
    chosen, *others = (b.astype(part, dtype) for part in parts)
    for number, part in enumerate(others, start=1):
        chosen = b.select(which == number, part, chosen)
    return chosen


def _are_images_with_channels_last(parts: Sequence[Array], dtype: DType) -> bool:
    """As a GPU's convolutions leave and want them in half precision."""
    is_large = parts[0].ndim > 2 and sum(part.size for part in parts) >= LARGE
    return dtype in dt.HALVES and is_large and all(map(strided.is_channels_last, parts))


def _interleave(parts: Sequence[Array], axis: int) -> bool:
    if not parts[0]._value.engine.limits.simt or len(parts) > MOST_CHOICES:
        return False
    run = min(math.prod(part.shape[axis:]) for part in parts)
    if run > NEAR_RUN or not all(part.size for part in parts):
        return False
    is_large = math.prod(parts[0].shape[:axis]) > 1 and sum(part.size for part in parts) >= LARGE
    if not (is_large or _are_few_and_equal(parts)):
        return False
    return run < SHORT_RUN or all(_is_cheap(part._value) for part in parts)


def _are_few_and_equal(parts: Sequence[Array]) -> bool:
    return len(parts) <= MOST_BROADCAST and all(part.shape == parts[0].shape for part in parts)


def _is_cheap(value: Operand) -> bool:
    """Whether the tracer would compute it again for each part, and it needs no tiles to be read."""
    below, total = [value], 0
    while below and total < COSTLY:
        operand = below.pop()
        node = operand if type(operand) is Node else operand.base
        if node is None:
            continue
        if type(operand) is View and 1 in operand.strides[:-1] and operand.strides[-1] >= SHORT_RUN:
            return False
        if type(op := node.op) in _LEAVES:
            total += 1
        else:
            total += op.cost or 1
            below += node.args
    return total < COSTLY


def _joined(parts: Sequence[Array], axis: int, dtype: DType, shape: Shape) -> Node:
    """The last axis is joined in the longest runs that divide every part, of which each is one access."""
    unit = ACCESS_BYTES // dtype.itemsize if axis == len(shape) - 1 else 1
    while any(part.shape[axis] % unit for part in parts):
        unit //= 2

    def in_runs(whole: Shape) -> Shape:
        return (*whole[:-1], whole[-1] // unit, unit)

    runs = []
    for view in (as_view(part._value) for part in parts):
        *outer, step = view.strides
        runs.append(View(view.base, in_runs(view.shape), (*outer, step * unit, step), view.offset))
    joined = pending(parts[0]._value.engine, join(axis - len(shape) - 1), tuple(runs), dtype, in_runs(shape))
    return pending_copy(View(joined, shape, c_strides(shape), 0))


def _chosen(parts: Sequence[Array], axis: int, dtype: DType, shape: Shape) -> Node:
    """The parts are broadcast along one more axis, which counts them."""
    engine, before, run = parts[0]._value.engine, shape[:axis], parts[0].shape[axis:]
    with_axis = (*[slice(None)] * axis, None)
    which = pending(engine, Special.IOTA, (), dt.int32, (len(parts), *[1] * len(run)))
    spread = [part[with_axis]._value for part in parts]
    choice = pending(engine, _choice(dtype=dtype), (which, *spread), dtype, (*before, len(parts), *run))
    return pending_copy(View(choice, shape, c_strides(shape), 0))
