"""Convolution with one small filter for each channel. GPUs and the CPU each have a kernel for it.

Both give the filters' gradient in wide parts, which a reduction then adds up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusile import _dtypes as dt
from fusile._algorithms import depthwise as gpu
from fusile._algorithms.contraction import depthwise as cpu
from fusile._algorithms.contraction import lanes
from fusile._core.array import Array, own
from fusile._core.elementwise import as_dtype
from fusile._core.primitive import Result
from fusile._dtypes import DType
from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import Node, as_view
from fusile._fusion.layout import Shape, picked
from fusile._fusion.operations import OperandWindow
from fusile._fusion.procedures import procedure
from fusile._primitives import strided
from fusile._primitives.convolution.form import Form
from fusile._runtime import Engine, Memory
from fusile._runtime.protocol import known_roles
from fusile._sizes import pinned


def suits_a_gpu(form: Form, a: Array, shapes: Sequence[Shape]) -> bool:
    images, filters, _ = shapes
    return gpu.suits(a._value.engine.limits, a.dtype, images, filters, form.sliding.stride)


def on_a_gpu(
    result: Result, form: Form, a: Array, b: Array, shapes: tuple[Shape, ...], order: Shape
) -> Array:
    """The images and the output lie in that order, with their channels first or last."""
    (size, stride, dilation, padding, _), shapes = form.sliding, pinned(shapes)
    variant = gpu.Variant(a.dtype, form.unknown, size, stride, dilation, order[-1] == 1)
    channels, by_tap = shapes[0][1], (*range(2, a.ndim), 0, 1)
    operands = [  # neighbouring items read neighbouring elements
        strided.packed(x, by_tap if role == "filters" and variant.channels_last else order)
        for role, x in zip(known_roles(form.unknown), (a, b), strict=True)
    ]
    evaluate([x.base for x in operands])  # so that a model's layers all use the same plans

    def launched(shape: Shape, dtype: DType) -> Node:
        return procedure(gpu.run, operands, [(shape, dtype)], variant, shapes, padding, dense=False)[0]

    if form.unknown != "filters":
        return strided.in_c_order(launched(picked(result.shape, order), a.dtype), result.shape, order)
    parts = gpu.parts(operands[0].engine.limits, variant, shapes, padding)
    axes = (parts, channels) if variant.channels_last else (channels, parts)
    sums = own(launched((math.prod(size), *axes), dt.widened(a.dtype))).sum(1 if variant.channels_last else 2)
    return strided.in_c_order(as_view(as_dtype(sums, a.dtype)._value).base, result.shape, by_tap)


def suits_a_cpu(form: Form, a: Array, shapes: Sequence[Shape]) -> bool:
    images, filters, output = shapes
    return (
        not a._value.engine.limits.simt
        and dt.kind(a.dtype) == "f"
        and images[1] == output[1] == form.groups >= lanes.count(a.dtype) // 2
        and math.prod(filters[2:]) <= cpu.MOST_TAPS
        and max(math.prod(images[2:]), math.prod(output[2:])) <= cpu.MOST_CELLS
    )


def on_a_cpu(result: Result, form: Form, a: Array, b: Array, shapes: tuple[Shape, ...]) -> Array:
    shape = (a.shape[0], *result.shape) if form.unknown == "filters" else result.shape
    made = shape, cpu.result_type(form.unknown, a.dtype)
    (node,) = procedure(_launch_on_a_cpu, [a._value, b._value], [made], form, shapes, a.dtype)
    return as_dtype(own(node).sum(0), a.dtype) if form.unknown == "filters" else own(node)


def _launch_on_a_cpu(
    engine: Engine, a: OperandWindow, b: OperandWindow, form: Form, shapes: tuple[Shape, ...], dtype: DType
) -> list[Memory]:
    axes = list(map(cpu.Slide, *[shape[2:] for shape in shapes], *form.sliding[1:4]))
    return [cpu.convolve(engine, form.unknown, dtype, shapes[0][:2], axes, a.memory, b.memory)]
