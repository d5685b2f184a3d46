"""Attention and convolution through cuDNN.

It finds its fused attention by the exact order of the steps in a graph, so those below cannot be rearranged.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING

from fusile import _dtypes as dt
from fusile._backends.cuda import cudnn
from fusile._backends.cuda.cudnn import Descriptor, Graph, Note, Plan, Tensor, dense, transposed
from fusile._errors import DeviceError
from fusile._integers import power_above, power_below, round_up
from fusile._native import CudnnPlan
from fusile._runtime.protocol import (
    ROLES,
    Attention,
    Convolution,
    NativeCall,
    Refusal,
    Routine,
    Strided,
    in_order,
)

if TYPE_CHECKING:
    from fusile._backends.cuda.backend import CudaQueue

AMPERE, HOPPER = 80, 90

#: The latest used are kept, and any that a recording of `fs.jit` or a queued call holds.
MOST_PLANS = 512

#: Winograd's and Fourier's methods lose digits, and spread a NaN beyond its windows.
INEXACT = frozenset([Note.ROUNDS_INPUTS, Note.ROUNDS_SUMS, Note.FOURIER, Note.WINOGRAD, Note.UNREPEATABLE])

#: A repeatable backward pass keeps the scores' gradient in its workspace, so it takes this many at a time.
MOST_SCORES = 1 << 28

#: Of all members together. They become axes of a grid, which end at 65,535.
MOST_HEADS = 1 << 15

_serials = itertools.count()


class Networks:
    """One handle serves every stream of a device, which the runtime allows: it makes one call at a time."""

    def __init__(self, architecture: int) -> None:
        self._architecture = architecture
        self._call = lru_cache(MOST_PLANS)(partial(_Call, cache(cudnn.new_handle)))

    def routine(self, spec: Attention | Convolution) -> Routine | None:
        if not self._is_offered(spec):
            return None
        calls = []
        for piece in pieces(spec) if isinstance(spec, Attention) and spec.operands else [spec]:
            starts = [x.offset * x.dtype.itemsize for x in piece.operands]
            layouts = tuple(x._replace(offset=0) for x in piece.operands)
            calls.append((self._call(piece._replace(operands=layouts)), starts))
        variant = frozenset(call.serial for call, _ in calls)
        (first, starts), native = calls[0], None
        if len(calls) == 1 and first.results:
            native = NativeCall(first, (1, 1, 1), (*starts[-first.results :], *starts[: -first.results]))
        return Routine(
            type(spec).__name__.lower(), partial(_run, calls), variant, enqueues=True, native=native
        )

    def _is_offered(self, spec: Attention | Convolution) -> bool:
        """What cuDNN usually takes. Its patterns for attention differ from one architecture to the next."""
        if isinstance(spec, Convolution):
            if spec.dtype is dt.float32:
                # cuDNN 9.19 finds the filters' gradient by Winograd's method, and has no note that says so.
                return spec.unknown != "filters"
            return spec.dtype is dt.float16 or (spec.dtype is dt.bfloat16 and self._architecture >= AMPERE)
        return self._architecture == HOPPER and spec.dtype in dt.HALVES and spec.width in range(8, 129, 8)


class _Call(CudnnPlan):
    """Its plan is made at its first run, which the runtime leaves to the backlog's thread."""

    def __init__(self, handle: Callable[[], c_void_p], spec: Attention | Convolution) -> None:
        self._handle, self._spec, self.serial = handle, spec, next(_serials)
        #: A backward pass has one more operand, a float32 for each query. It comes first in the workspace.
        self.own_bytes = 0
        #: How many of the operands it writes, or 0 if it is not for the warm path.
        self.results = 1 if isinstance(spec, Convolution) else 0 if spec.backward else 2
        if isinstance(spec, Attention) and spec.backward:
            self.own_bytes = round_up(4 * math.prod(spec.operands[0].shape[:-1]), 1024)

    @cached_property
    def plan(self) -> Plan | None:
        """None if cuDNN has no kernel for it that is exact and repeats bit for bit."""
        spec, handle = self._spec, self._handle()
        try:
            if isinstance(spec, Attention):
                return Plan(
                    handle, (_attention_backward if spec.backward else _attention)(spec), set(), set()
                )
            if spec.dtype is dt.float32:
                return Plan(handle, _convolution(spec), INEXACT | {Note.TENSOR_CORES}, set())
            # For some strided shapes cuDNN's first guess uses no tensor cores, and takes nine times as long.
            _, filters, _ = in_order(spec.unknown, *spec.operands)
            return Plan(
                handle, _convolution(spec), INEXACT, {Note.TENSOR_CORES} if filters.shape[1] > 1 else set()
            )
        except DeviceError:
            return None


def _run(calls: list[tuple[_Call, list[int]]], queue: CudaQueue, *handles: int) -> None:
    with queue.context:
        plans = []
        for call, _ in calls:
            with call:
                if call.plan is None:
                    raise Refusal
                plans.append(call.plan)
        for (call, starts), plan in zip(calls, plans, strict=True):
            with call, queue.borrow(call.own_bytes + plan.workspace_bytes) as space:
                own = [space] if call.own_bytes else []
                plan.run(queue.stream, space + call.own_bytes, *map(operator.add, handles, starts), *own)
            if call.results and not call.entry:
                plan.hand_to(call, call.results)


def pieces(spec: Attention) -> Iterator[Attention]:
    """Parts of the batch, and of the heads if one member has too many scores.

    A plan takes a tenth of a second or more to make, so the parts come in few sizes.
    """
    (batch, heads, queries, _), (_, groups, keys, _) = (x.shape for x in spec.operands[:2])
    shared = heads // groups
    most_groups = max(1, MOST_SCORES // (shared * queries * keys)) if spec.backward else batch * groups
    most_groups = min(most_groups, max(1, MOST_HEADS // shared))
    for members in _spans(batch, max(1, most_groups // groups)):
        for served in _spans(groups, most_groups) if most_groups < groups else [range(groups)]:
            operands = (_part(_part(x, 0, members, batch), 1, served, groups) for x in spec.operands)
            yield spec._replace(operands=tuple(operands))


def _spans(count: int, most: int) -> Iterator[range]:
    """Their lengths have two significant bits at most. The last may overlap the one before it."""
    unit = max(1, power_below(min(count, most)) // 2)
    length = min(count, most) // unit * unit
    yield from (range(start, start + length) for start in range(0, count - length + 1, length))
    if count % length:
        yield range(count - min(power_above(count % length), length), count)


def _part(x: Strided, axis: int, span: range, count: int) -> Strided:
    """That span of `count` equal parts along an axis, unless the axis is broadcast."""
    if x.shape[axis] == 1:
        return x
    each = x.shape[axis] // count
    shape = (*x.shape[:axis], each * len(span), *x.shape[axis + 1 :])
    return x._replace(shape=shape, offset=x.offset + each * span.start * x.strides[axis])


def _scores(graph: Graph, scale: Tensor, q: Tensor, keys: Tensor, bias: list[Tensor]) -> Tensor:
    scores = graph.map("*", graph.product(q, keys), scale)
    return graph.map("+", scores, *bias) if bias else scores


def _causal(graph: Graph, scores: Tensor) -> Tensor:
    rows, columns = (graph.map("index", scores, axis=axis, out=dt.int32) for axis in (2, 3))
    return graph.map("where", scores, graph.constant(-math.inf), graph.map(">=", rows, columns, out=dt.bool_))


def _attention(spec: Attention) -> Graph:
    graph, layouts = Graph(), list(spec.operands)
    layouts[1] = transposed(layouts[1])
    q, keys, v, *bias, y, logarithms = map(graph.operand, layouts)
    scores = _scores(graph, graph.constant(spec.scale), q, keys, bias)
    scores = _causal(graph, scores) if spec.causal else scores
    top = graph.reduce("max", scores)
    weights = graph.map("exp", graph.map("-", scores, top))
    total = graph.reduce("sum", weights)
    graph.map("+", top, graph.map("log", total), out=logarithms)
    graph.product(graph.map("/", weights, total, out=spec.dtype), v, y)
    return graph


def _attention_backward(spec: Attention) -> Graph:
    """With the queries' gradient summed by atomic additions it would be another graph, and not repeat."""
    graph, layouts, dtype = Graph(), list(spec.operands), spec.dtype
    layouts[1:3] = map(transposed, layouts[1:3])
    q, keys, values, *bias, y, logarithms, dy, dq, dk, dv = map(graph.operand, layouts)
    mean, scale = graph.operand(dense(dt.float32, logarithms.layout.shape)), graph.constant(spec.scale)

    def sum_over_queries(weights: Tensor, x: Tensor, out: Tensor) -> None:
        if out.layout.shape[1] == q.layout.shape[1]:
            graph.product(graph.transpose(weights, dtype), x, out)
        else:
            graph.reduce("sum", graph.product(graph.transpose(weights, dtype), x, dtype), out)

    graph.map("*", graph.reduce("sum", graph.map("*", dy, y)), graph.constant(1), out=mean)
    scores = graph.map("-", _scores(graph, scale, q, keys, bias), logarithms)
    weights = graph.map("exp", _causal(graph, scores) if spec.causal else scores)
    sum_over_queries(weights, dy, dv)
    slopes = graph.map("*", graph.map("*", graph.map("-", graph.product(dy, values), mean), weights), scale)
    sum_over_queries(slopes, q, dk)
    graph.product(slopes, graph.transpose(keys, dt.float32), dq)
    return graph


def _convolution(spec: Convolution) -> Graph:
    """cuDNN takes two or three axes, so one axis gets another before it."""
    graph, added = Graph(), int(len(spec.stride) == 1)

    def operand(x: Strided) -> Descriptor:
        shape = (*x.shape[:2], *[1] * added, *x.shape[2:])
        strides = (*x.strides[:2], *[x.shape[2] * x.strides[2]] * added, *x.strides[2:])
        return graph.operand(Strided(x.dtype, shape, strides)).descriptor

    tensors = dict(zip(ROLES, in_order(spec.unknown, *map(operand, spec.operands)), strict=True))
    padding = (0,) * added + spec.padding
    how = Descriptor(
        "convolution",
        dtype=cudnn.DATA_TYPES[dt.float32],
        mode=cudnn.CROSS_CORRELATION,
        rank=len(padding),
        before=padding,
        after=padding,
        dilation=(1,) * added + spec.dilation,
        stride=(1,) * added + spec.stride,
    )
    graph.steps.append(Descriptor(f"{spec.unknown} step", alpha=1, beta=0, how=how, **tensors))
    return graph
