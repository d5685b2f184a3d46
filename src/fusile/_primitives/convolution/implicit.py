"""Convolution as a product that reads the windows where they lie, in an array with margins of zeros.

Windows slide over the images, unless those are the unknown: then they slide backwards over the output.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.contraction import Axis, Contraction, contract, lanes, with_lanes_on
from fusile._algorithms.contraction.margins import with_margins
from fusile._core import filling
from fusile._core.array import Array, own, window
from fusile._core.primitive import Result
from fusile._dtypes import DType
from fusile._fusion import writes
from fusile._fusion.evaluation import locate
from fusile._fusion.graph import View, as_view, lock
from fusile._fusion.layout import Layout, Shape, c_strides, strides_in_order
from fusile._fusion.operations import OperandWindow
from fusile._fusion.procedures import procedure
from fusile._integers import ceil_div, round_up
from fusile._primitives.convolution.form import Form
from fusile._primitives.windows import Sliding
from fusile._primitives.write import finished
from fusile._runtime import Engine, Memory
from fusile._runtime.protocol import ROLES, Convolution, in_order, known_roles

#: The axes of images and outputs, with their channels split. Those of positions follow.
MEMBERS, GROUPS, CHANNELS = range(3)

#: For each unknown, the arrays that are `out`, `a` and `b`. Windows slide over the last.
_MATRICES = {
    "output": ("output", "filters", "images"),
    "filters": ("filters", "output", "images"),
    "images": ("images", "filters", "output"),
}


def lower(result: Result, form: Form, a: Array, b: Array) -> Array:
    slid, other = (b, a) if form.unknown == "images" else (a, b)
    is_cpu = not a._value.engine.limits.simt
    axis, staging = _arrange(form, slid.shape, result.shape, lanes.count(a.dtype) * is_cpu)
    dtype = dt.widened(a.dtype) if is_cpu else a.dtype
    with lock:  # no write may come between finding the memory and becoming its reader
        operands = locate([other._value])
        if staging.length == slid.size and dtype is a.dtype:
            operands.append(_grouped(locate([slid._value])[0], form.groups))
        else:
            # A transposing kernel would work out a norm's factors anew for every element.
            is_transposed = axis in (MEMBERS, GROUPS, CHANNELS)
            source = locate([slid._value])[0] if is_transposed else as_view(slid._value)
            operands.append(_staged(_grouped(source, form.groups), staging, dtype))
        (node,) = procedure(_launch, operands, [result], form, axis, result.dtype, dense=False)
    return own(node)


class _Staging(NamedTuple):
    """Where the array that windows slide over lies among zeros."""

    length: int
    layout: Layout


@lru_cache(maxsize=1024)
def _arrange(form: Form, slid: Shape, result: Shape, width: int) -> tuple[int | None, _Staging]:
    """The axis of `slid` that the CPU's vectors of that width run along, if any, and a layout to suit it."""
    shape = (slid[0], form.groups, slid[1] // form.groups, *slid[2:])
    axis = _lane_axis(form, shape, result, width) if width else None
    before, after = form.sliding.before, form.sliding.after
    if form.unknown == "images":
        axes = list(zip(form.sliding.spans, form.sliding.stride, before, result[2:], slid[2:], strict=True))
        before = tuple([max((span - 1 - pad) // step, 0) for span, step, pad, _, _ in axes])
        after = tuple([max((pad + extent - 1) // step + 1 - n, 0) for _, step, pad, extent, n in axes])
    padded = (*shape[:3], *map(sum, zip(before, slid[2:], after, strict=True)))
    strides = strides_in_order(padded, tuple(sorted(range(len(shape)), key=lambda each: each == axis)))
    offset = sum([n * step for n, step in zip(before, strides[3:], strict=True)])
    return axis, _Staging(math.prod(padded) + (0 if axis is None else 2 * width), (shape, strides, offset))


def _lane_axis(form: Form, shape: Shape, result: Shape, width: int) -> int | None:
    """The fastest, by how well it fills the registers. None stands for the channels of the other operand."""
    stride, dilation = form.sliding.stride, form.sliding.dilation
    if form.unknown == "filters":
        channels, first, extents, step = result[0], CHANNELS, result[2:], dilation[-1]
    elif form.unknown == "output":
        channels, first, extents, step = result[1], MEMBERS, result[2:], stride[-1]
    else:
        channels, first, extents, step = result[1], MEMBERS, tuple(map(ceil_div, result[2:], stride)), 1
    columns = shape[first] * math.prod(extents)

    def filled(lanes_used: int, held: int) -> float:
        return lanes_used * held / (round_up(lanes_used, width) * round_up(held, lanes.HELD))

    speeds = {  # as measured: the others load a vector for each multiplication, and the last two transpose
        None: filled(channels // form.groups, columns),
        len(shape) - 1: filled(extents[-1], columns // extents[-1]) * {1: 0.55, 2: 0.4}.get(step, 0),
        GROUPS: filled(form.groups, columns) * (0.27 if form.unknown == "filters" else 0.2),
        first: filled(shape[first], math.prod(extents)) * 0.2,
    }
    return max(speeds, key=speeds.__getitem__)


def _split(layout: Layout, axis: int, groups: int) -> Layout:
    """With an axis for the groups ahead of that one."""
    shape, strides, offset = layout
    count = shape[axis] // groups
    shape = (*shape[:axis], groups, count, *shape[axis + 1 :])
    return shape, (*strides[:axis], count * strides[axis], *strides[axis:]), offset


def _grouped(view: View, groups: int) -> View:
    return View(view.base, *_split((view.shape, view.strides, view.offset), 1, groups))


def _staged(x: View, staging: _Staging, dtype: DType) -> View:
    zeros = filling.full(x.engine, (staging.length,), dtype, 0)
    writes.write(as_view(window(zeros, *staging.layout)._value), x)
    return View(as_view(finished(zeros)._value).base, *staging.layout)


def _launch(
    engine: Engine, other: OperandWindow, slid: OperandWindow, form: Form, axis: int | None, dtype: DType
) -> list[Memory]:
    size, specs = _contractions(form, other.layout, slid.layout, axis, None)
    out = engine.allocate(size * dtype.itemsize)
    for spec in specs:
        contract(engine, spec, dtype, out, other.memory, slid.memory, whole=spec is specs[0])
    return [out]


def as_a_library(engine: Engine, spec: Convolution, operands: list[OperandWindow]) -> None:
    arrays = dict(zip(ROLES, in_order(spec.unknown, *operands), strict=True))
    images, filters, _ = (arrays[role].layout[0] for role in ROLES)
    sliding = Sliding(filters[2:], spec.stride, spec.dilation, spec.padding, spec.padding)
    form = Form(spec.unknown, sliding, images[1] // filters[1], sliding.spare(images))
    out, other, slid = (arrays[role] for role in _MATRICES[spec.unknown])
    _, staging = _arrange(form, slid.layout[0], out.layout[0], 0)
    dtypes = spec.dtype, spec.dtype if engine.limits.simt else dt.widened(spec.dtype)
    slid = with_margins(
        engine, OperandWindow(slid.memory, _split(slid.layout, 1, form.groups)), dtypes, *staging
    )
    for product in _contractions(form, other.layout, slid.layout, None, out.layout[1])[1]:
        contract(engine, product, spec.dtype, out.memory, other.memory, slid.memory, whole=False)


@lru_cache(maxsize=1024)
def _contractions(
    form: Form, other: Layout, slid: Layout, axis: int | None, strides: Shape | None
) -> tuple[int, list[Contraction]]:
    """The size of the unknown, and the products that fill it: `other` is their `a`, and `slid` their `b`.

    The unknown has those `strides`, or else is in C order.
    """
    (unknown, sliding, groups, _), roles = form, _MATRICES[form.unknown]
    shapes = {roles[1]: other[0], roles[2]: (slid[0][MEMBERS], groups * slid[0][CHANNELS], *slid[0][3:])}
    shape = form.shape(*[shapes[role] for role in known_roles(unknown)])
    plain = zip(roles, [(shape, strides or c_strides(shape), 0), other], strict=False)
    layouts = {role: _split(layout, int(role != "filters"), groups) for role, layout in plain} | {
        roles[2]: slid
    }
    (images, x, _), (filters, w, _), (output, y, _) = (layouts[role] for role in ROLES)

    def ordered(*numbers: int) -> list[int]:
        """From the order of `ROLES` to that of a product."""
        return [numbers[ROLES.index(role)] for role in roles]

    group = Axis(groups, *ordered(x[1], w[0], y[1]))
    members = Axis(images[0], *ordered(x[0], 0, y[0]))
    ins, outs = Axis(images[2], *ordered(x[2], w[2], 0)), Axis(output[2], *ordered(0, w[1], y[2]))
    rows, first, summed = {
        "output": (outs, members, ins),
        "filters": (outs, ins, members),
        "images": (ins, members, outs),
    }[unknown]

    def phases(i: int, step: int, gap: int, pad: int) -> Iterator[tuple[Axis, Axis, list[int]]]:
        """What an axis of positions adds to each product: columns, an inner axis and offsets."""
        if unknown != "images":
            positions = Axis(output[i], *ordered(step * x[i], 0, y[i]))
            taps = Axis(filters[i], *ordered(gap * x[i], w[i], 0))
            columns, inner = (positions, taps) if unknown == "output" else (taps, positions)
            yield columns, inner, ordered(-pad * x[i], 0, 0)
            return
        # Elements of the images that are a stride apart meet the same taps of a filter, which may be none.
        period = step // math.gcd(step, gap)
        first_taps = {(tap * gap - pad) % step: tap for tap in range(min(period, filters[i]))}
        for start in range(min(step, images[i])):
            tap = first_taps.get(start, filters[i])
            columns = Axis(ceil_div(images[i] - start, step), *ordered(step * x[i], 0, y[i]))
            back = period * gap // step
            inner = Axis(ceil_div(filters[i] - tap, period), *ordered(0, period * w[i], -back * y[i]))
            yield columns, inner, ordered(start * x[i], tap * w[i], (start + pad - tap * gap) // step * y[i])

    specs = []
    for phase in itertools.product(*map(phases, itertools.count(3), *sliding[1:4])):
        columns, inner, starts = zip(*phase, strict=True)
        offsets = tuple(map(sum, zip((0, other[2], slid[2]), *starts, strict=True)))
        spec = Contraction((group,), (rows,), (first, *columns), (summed, *inner), offsets)
        if axis is not None:
            spec = with_lanes_on(
                spec, group if axis == GROUPS else first if axis <= CHANNELS else columns[-1]
            )
        specs.append(spec)
    return math.prod(shape), specs
