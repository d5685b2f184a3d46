"""Convolution of arrays (batch, channels, *extents), without copying their windows.

`sum(output * convolution(images, filters))` is linear in each of its three arrays, and the primitive is its
gradient in one of them, the *unknown*. So every pullback is the same primitive with another unknown.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusile._compiler import ops
from fusile._core.array import Array, own
from fusile._core.elementwise import as_dtype
from fusile._core.primitive import Primitive, Result, Saved, all_mapped, bind, like_operand
from fusile._core.taping import Need
from fusile._fusion.evaluation import evaluate, origin, pending_copy
from fusile._fusion.graph import Node, View, lock
from fusile._fusion.layout import Shape, c_strides
from fusile._fusion.operations import cast
from fusile._fusion.twins import note_reordered
from fusile._primitives import routines, strided
from fusile._primitives.convolution import depthwise, implicit
from fusile._primitives.convolution.form import Form
from fusile._primitives.windows import Sliding
from fusile._runtime.protocol import Convolution, in_order, known_roles


def is_offered(form: Form, x: Array) -> bool:
    return routines.is_offered(Convolution(x.dtype, form.unknown, (), (), ()), x)


def fits_a_library(shapes: Sequence[Shape]) -> bool:
    return all(math.prod(shape) < 1 << 31 for shape in shapes)


def convolution(form: Form, a: Array, b: Array, order: Shape | None = None, now: bool = False) -> Array:
    """The unknown, from the other two in the order of `ROLES`. None of them is empty.

    An `order` of axes is for the device's library, or for its depthwise kernel. All three arrays are then
    stored in it. The result is launched `now`, or left pending.
    """
    dtype = a.dtype if a.dtype is b.dtype else ops.result_type(a.dtype, b.dtype)
    a, b = (_reordered(as_dtype(x, dtype), order) for x in (a, b))
    return _bind(form, a, b, order, now)


def _bind(form: Form, a: Array, b: Array, order: Shape | None, now: bool) -> Array:
    if order and not (is_offered(form, a) or depthwise.suits_a_gpu(form, a, form.shapes(a.shape, b.shape))):
        order = None  # a library need not solve for every unknown
    fields = form.unknown, tuple(form.sliding), form.groups, form.spare  # a recipe takes only plain tuples
    primitive = _convolution if not order else _in_c_order if order[1] == 1 else _channels_last
    return bind(primitive, a, b, fields=fields, order=order, now=now)


def _form(unknown: str, sliding: tuple[Shape, ...], groups: int, spare: Shape) -> Form:
    return Form(unknown, Sliding(*sliding), groups, spare)


def _reordered(x: Array, order: Shape | None) -> Array:
    return bind(_reorder, x, order=order) if order else x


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


def _infer(a: Array, b: Array, fields: Any, order: Shape | None, now: bool) -> Result:
    return Result(_form(*fields).shape(a.shape, b.shape), a.dtype)


def _lower(result: Result, a: Array, b: Array, fields: Any, order: Shape | None, now: bool) -> Array:
    form = _form(*fields)
    shapes = in_order(form.unknown, a.shape, b.shape, result.shape)
    if depthwise.suits_a_gpu(form, a, shapes):
        y = depthwise.on_a_gpu(result, form, a, b, shapes, order or tuple(range(a.ndim)))
    elif order:
        _, stride, dilation, padding, _ = form.sliding
        spec = Convolution(result.dtype, form.unknown, stride, padding, dilation)
        operands = [strided.packed(x, order) for x in (a, b)]
        (y,) = strided.call(spec, operands, [(result, order)], False, implicit.as_a_library)
    elif depthwise.suits_a_cpu(form, a, shapes):
        y = depthwise.on_a_cpu(result, form, a, b, shapes)
    else:
        y = implicit.lower(result, form, a, b)
    if now:
        evaluate([origin(y._value)[0]])
    return y


def _pullback(
    g: Array, wanted: Sequence[bool], saved: Saved, fields: Any, order: Shape | None, now: bool
) -> list[Array | None]:
    """The results are launched now, as those of a product's pullback are."""
    form = _form(*fields)
    known = known_roles(form.unknown)
    arrays = dict(zip(known, saved.operands, strict=True))
    arrays[form.unknown] = _reordered(g, order)

    def gradient(role: str) -> Array:
        a, b = (arrays[other] for other in known_roles(role))
        return _bind(form._replace(unknown=role), a, b, order, now=True)

    return [gradient(role) if want else None for want, role in zip(wanted, known, strict=True)]


def _batch(
    primitive: Primitive,
    mapped: Sequence[bool],
    a: Array,
    b: Array,
    fields: Any,
    order: Shape | None,
    now: bool,
) -> Array:
    """Members that share their filters make one batch. Others get groups, with which a library is slow."""
    form, count = _form(*fields), (a if mapped[0] else b).shape[0]
    if form.unknown != "filters" and not mapped[form.unknown == "output"]:
        a, b = (_merged(a, 0), b) if mapped[0] else (a, _merged(b, 0))
        order = order if fits_a_library(form.shapes(a.shape, b.shape)) else None
        return _parted(_bind(form, a, b, order, now), 0, count)
    known = zip(known_roles(form.unknown), all_mapped(mapped, (a, b)), strict=True)
    a, b = (_merged(x, 0) if role == "filters" else _merged(x.swapaxes(0, 1), 1) for role, x in known)
    y = _bind(form._replace(groups=count * form.groups), a, b, None, now)
    return _parted(y, 0, count) if form.unknown == "filters" else _parted(y, 1, count).swapaxes(0, 1)


def _merged(x: Array, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def _parted(x: Array, axis: int, count: int) -> Array:
    return x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])


_reorder = Primitive(
    "reorder", like_operand, _lower_reordered, lambda g, wanted, saved, order: [g], depends_on="layouts"
)
_convolution = Primitive("convolution", _infer, _lower, _pullback, ("other",), Need.MEMORY, batch=_batch)
_in_c_order = replace(_convolution, depends_on="layouts")  # it writes nothing, so a recipe can hold it
_channels_last = replace(_in_c_order, need=None)  # it has no use for a cotangent in C order
