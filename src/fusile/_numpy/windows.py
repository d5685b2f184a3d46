"""Views whose elements overlap or skip. They copy nothing, fuse into their readers, and differentiate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusile._core import arguments
from fusile._core.arguments import Axes, ShapeLike
from fusile._core.array import Array, Mode, owner_of, window
from fusile._fusion.graph import as_view
from fusile._fusion.layout import span
from fusile._numpy import creation


def _refuse_writes(name: str, writeable: bool) -> None:
    if writeable:
        raise ValueError(
            f"{name}: writeable=True is not supported, since parallel writes to one place would race"
        )


def sliding_window_view(
    x: Any, window_shape: ShapeLike, axis: Axes = None, *, writeable: bool = False
) -> Array:
    """A read-only view of every window of `window_shape`. The windows' own axes come last."""
    name = "sliding_window_view"
    _refuse_writes(name, writeable)
    x, widths = creation.operand(name, x), arguments.as_shape(name, window_shape)
    listed = range(x.ndim) if axis is None else arguments.integers(name, axis)
    axes = [arguments.as_axis(name, each, x.ndim) for each in listed]
    if len(axes) != len(widths):
        raise ValueError(f"{name}: a window of shape {widths} needs {len(widths)} axes, not {len(axes)}")
    view, shape = as_view(x._value), list(x.shape)
    for each, width in zip(axes, widths, strict=True):
        if width > shape[each]:
            raise ValueError(f"{name}: a window of shape {widths} does not fit in shape {x.shape}")
        shape[each] -= width - 1
    strides = (*view.strides, *[view.strides[each] for each in axes])
    return window(x, (*shape, *widths), strides, view.offset, Mode.OVERLAPPING)


def as_strided(
    x: Any, shape: ShapeLike | None = None, strides: Sequence[int] | None = None, *, writeable: bool = False
) -> Array:
    """A read-only view with the given shape and strides in bytes. It must stay inside the storage of `x`."""
    _refuse_writes("as_strided", writeable)
    x = creation.operand("as_strided", x)
    extents = x.shape if shape is None else arguments.as_shape("as_strided", shape)
    in_bytes = x.strides if strides is None else arguments.integers("as_strided", strides)
    if len(in_bytes) != len(extents) or any(stride % x.itemsize for stride in in_bytes):
        raise ValueError(
            f"as_strided: shape {extents} needs {len(extents)} strides that are multiples of {x.itemsize}, "
            f"not {in_bytes}"
        )
    steps, offset = tuple(stride // x.itemsize for stride in in_bytes), as_view(x._value).offset
    first, last = span(extents, steps, offset)
    if 0 not in extents and (first < 0 or last >= owner_of(x).size):
        raise ValueError(
            f"as_strided: shape {extents} with strides {in_bytes} reaches elements {first} to {last} "
            f"of a storage of {owner_of(x).size}"
        )
    return window(x, extents, steps, offset, Mode.OVERLAPPING)
