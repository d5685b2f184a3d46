"""Convolution of arrays (batch, channels, *extents), by a library or by the kernel for depthwise filters.

`sum(output * convolution(images, filters))` is linear in each of its three arrays, and the primitive is its
gradient in one of them, the *unknown*. So every pullback is the same primitive with another unknown.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from fusile import _dtypes as dt
from fusile._algorithms import depthwise
from fusile._core.array import Array, own
from fusile._core.primitive import Primitive, Result, Saved, bind, like_operand
from fusile._fusion.evaluation import evaluate, origin, pending_copy
from fusile._fusion.graph import Node, View, as_view, lock
from fusile._fusion.layout import Shape, c_strides, memory_order, picked
from fusile._fusion.operations import cast
from fusile._fusion.procedures import procedure
from fusile._fusion.twins import note_reordered
from fusile._primitives import implicit_convolution as implicit
from fusile._primitives import routines, strided
from fusile._primitives.windows import Sliding
from fusile._runtime.protocol import ROLES, Convolution
from fusile._sizes import pinned


def is_offered(x: Array) -> bool:
    return routines.is_offered(Convolution(x.dtype, "output", (), (), ()), x)


def is_depthwise(x: Array, images: Shape, filters: Shape, stride: Shape) -> bool:
    """Whether it suits the kernel for depthwise filters, on the device of `x`."""
    return depthwise.suits(x._value.engine.limits, x.dtype, images, filters, stride)


def is_channels_last(x: Array) -> bool:
    """Whether `x` lies so, or is being computed from an array that does."""
    value: Any = x._value
    while type(value) is Node:
        arrays = [arg for arg in value.args if isinstance(arg, Node | View) and arg.shape == x.shape]
        value = arrays[-1] if arrays else None
    return type(value) is View and memory_order(x.shape, value.strides) == (0, *range(2, x.ndim), 1)


def convolution(
    unknown: str, a: Array, b: Array, shape: Shape, steps: tuple[Shape, ...], channels_last: bool
) -> Array:
    """The unknown, of that shape, from the other two in the order of `ROLES`. None of them is empty.

    The `steps` are the stride, the padding and the dilation.
    """
    order = (0, *range(2, a.ndim), 1) if channels_last else tuple(range(a.ndim))
    a, b = (bind(_reorder, x, order=order) for x in (a, b))
    return bind(_convolution, a, b, unknown=unknown, shape=shape, steps=steps, order=order, now=False)


def _lower_reordered(result: Result, x: Array, order: Shape) -> Array:
    """`x`, as a pending copy of memory that lies in that order, which the pullbacks then read too."""
    (source, layout), view = origin(x._value), strided.packed(x, order)
    evaluate([view.base])
    if view.base is not source and source.shape == x.shape and layout == (x.shape, c_strides(x.shape), 0):
        view.engine.perform(_read_from_now_on, (), source, view)
    return own(pending_copy(view))


def _read_from_now_on(node: Node, copy: View) -> None:
    """Otherwise a residual connection would compute the node again, and with it all the blocks before."""
    with lock:
        if node.memory is None and not node.batches:
            node.define(cast(node.dtype), (copy,), True)
            note_reordered(node)


def _infer(a: Array, b: Array, shape: Shape, **params: Any) -> Result:
    return Result(shape, a.dtype)


def _lower(
    result: Result,
    *known: Array,
    unknown: str,
    shape: Shape,
    steps: tuple[Shape, ...],
    order: Shape,
    now: bool,
) -> Array:
    stride, padding, dilation = steps
    shapes = [x.shape for x in known]
    shapes.insert(ROLES.index(unknown), shape)
    if is_depthwise(known[0], shapes[0], shapes[1], stride):
        return _lower_depthwise(known, unknown, pinned(tuple(shapes)), steps, order, now)
    spec = Convolution(result.dtype, unknown, stride, padding, dilation)
    operands = [strided.packed(x, order) for x in known]
    return strided.call(spec, operands, [(result, order)], now, implicit.as_a_library)[0]


def _lower_depthwise(
    known: Sequence[Array],
    unknown: str,
    shapes: tuple[Shape, ...],
    steps: tuple[Shape, ...],
    order: Shape,
    now: bool,
) -> Array:
    (stride, padding, dilation), (channels, _, *size), dtype = steps, shapes[1], known[0].dtype
    variant = depthwise.Variant(dtype, unknown, tuple(size), stride, dilation, order[-1] == 1)
    by_tap, shape = (*range(2, len(order)), 0, 1), shapes[ROLES.index(unknown)]
    orders = [
        by_tap if role == "filters" and variant.channels_last else order for role in ROLES if role != unknown
    ]
    operands = list(map(strided.packed, known, orders))  # neighbouring items read neighbouring elements
    evaluate([x.base for x in operands])  # so that a model's layers all use the same plans
    stored = picked(shape, order), dtype
    if unknown == "filters":
        parts = depthwise.parts(operands[0].engine.limits, variant, shapes, padding)
        axes = (parts, channels) if variant.channels_last else (channels, parts)
        stored = (math.prod(size), *axes), dt.widened(dtype)
    (node,) = procedure(depthwise.run, operands, [stored], variant, shapes, padding, dense=False)
    if unknown == "filters":
        sums = own(node).sum(1 if variant.channels_last else 2).astype(dtype)
        node, order = as_view(sums.reshape(*size, channels, 1).copy()._value).base, by_tap
    if now:
        evaluate([node])
    return strided.in_c_order(node, shape, order)


def _pullback(g: Array, wanted: Sequence[bool], saved: Saved, **params: Any) -> list[Array | None]:
    """The results are launched now, as those of a product's pullback are."""
    known = [role for role in ROLES if role != params["unknown"]]
    arrays = dict(zip(known, saved.operands, strict=True))
    arrays[params["unknown"]] = bind(_reorder, g, order=params["order"])

    def gradient(role: str, shape: Shape) -> Array:
        others = [arrays[other] for other in ROLES if other != role]
        return bind(_convolution, *others, **params | {"unknown": role, "shape": shape, "now": True})

    operands = zip(wanted, known, saved.shapes, strict=True)
    return [gradient(role, shape) if want else None for want, role, shape in operands]


def _batch(primitive: Primitive, mapped: Sequence[bool], a: Array, b: Array, **params: Any) -> Array:
    """A library is slow with the groups that members with filters of their own need, and limits sizes."""
    unknown, shape, (stride, padding, dilation) = params["unknown"], params["shape"], params["steps"]
    count = (a if mapped[0] else b).shape[0]
    if max(a.size, b.size, count * math.prod(shape)) < 1 << 31:
        apply = partial(bind, primitive, **params | {"shape": (count * shape[0], *shape[1:])})
        if (y := implicit.in_one_batch(unknown, mapped, a, b, apply)) is not None:
            return y
    shapes = [x.shape[is_mapped:] for x, is_mapped in zip((a, b), mapped, strict=True)]
    shapes.insert(ROLES.index(unknown), shape)
    images, filters, _ = shapes
    sliding = Sliding(filters[2:], stride, dilation, padding, padding)
    form = implicit.Form(unknown, sliding, images[1] // filters[1], sliding.spare(images))
    return implicit.in_groups(form, mapped, a, b, params["now"])


_reorder = Primitive(
    "reorder", like_operand, _lower_reordered, lambda g, wanted, saved, order: [g], depends_on="layouts"
)
_convolution = Primitive(
    "convolution", _infer, _lower, _pullback, ("other",), depends_on="layouts", batch=_batch
)
