"""Copies a strided array among zeros, where no fused kernel can do it."""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, launch
from fusile._algorithms.tiled_matmul.operands import take
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._dtypes import DType
from fusile._fusion.layout import Layout
from fusile._fusion.operations import OperandWindow
from fusile._integers import ceil_div
from fusile._runtime import Engine


def with_margins(
    engine: Engine, x: OperandWindow, dtypes: tuple[DType, DType], length: int, layout: Layout
) -> OperandWindow:
    """`length` elements of the second dtype, with `x` at `layout`: a box within an array in C order."""
    memory, items = engine.allocate(length * dtypes[1].itemsize), min(GROUP, engine.limits.group_size)
    (shape, steps, start), (_, strides, offset) = layout, x.layout
    axes = [number for axis in zip(steps, shape, strides, strict=True) for number in axis]
    variant, groups = (*dtypes, len(shape), items), ceil_div(length, items)
    launch(engine, build, variant, groups, [memory, x.memory], length, start, offset, *axes)
    return OperandWindow(memory, layout)


def build(variant: tuple[DType, DType, int, int]) -> ir.Kernel:
    given, wanted, rank, items = variant
    b = Builder("with_margins", index=dt.int64, group=(items, 1, 1))
    out, x, i = b.buffer(wanted), b.buffer(given), b.global_id()
    length, start, place = (b.parameter(b.index) for _ in range(3))
    rest, is_inside = b.maximum(i - start, 0), i >= start
    for _ in range(rank):
        step, extent, stride = (b.parameter(b.index) for _ in range(3))
        position, rest = take(rest, step)
        place, is_inside = place + position * stride, is_inside & (position < extent)
    with b.when(i < length):
        value = b.variable(0, wanted)
        with b.when(is_inside):
            value.set(x[place].astype(wanted))
        out[i] = value
    return b.finish()
