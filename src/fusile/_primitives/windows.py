"""Taking sliding windows from (batch, channels, *extents), and adding them up. Each is the other's transpose.

Slices would tie a recipe to the extents, so the layouts are worked out here.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile._core import filling, taping
from fusile._core.array import Array, own, window
from fusile._core.elementwise import as_dtype, converted
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._fusion import writes
from fusile._fusion.evaluation import locate, pending_copy
from fusile._fusion.graph import View, as_view
from fusile._fusion.layout import Shape
from fusile._primitives.write import finished


class Sliding(NamedTuple):
    """How a window moves. Each field has a number for each axis that it slides along."""

    size: Shape
    stride: Shape
    dilation: Shape
    before: Shape  #: the padding
    after: Shape

    @property
    def spans(self) -> Shape:
        return tuple([(n - 1) * gap + 1 for n, gap in zip(self.size, self.dilation, strict=True)])

    @property
    def is_padded(self) -> bool:
        return any(self.before) or any(self.after)

    @property
    def overlaps(self) -> bool:
        return any(map(operator.gt, self.spans, self.stride))

    @property
    def unpadded(self) -> Sliding:
        none = (0,) * len(self.size)
        return self._replace(before=none, after=none)

    @property
    def unequal_margins(self) -> Sliding:
        """With only the padding by which the end exceeds the start."""
        return self.unpadded._replace(after=tuple(map(operator.sub, self.after, self.before)))

    def padded(self, shape: Shape) -> Shape:
        return (*shape[:2], *map(sum, zip(self.before, shape[2:], self.after, strict=True)))

    def travel(self, shape: Shape) -> Shape:
        """How far a window can move in an array of that shape. It is negative where none fits."""
        return tuple([n - span for n, span in zip(self.padded(shape)[2:], self.spans, strict=True)])

    def positions(self, shape: Shape) -> Shape:
        return tuple([n // step + 1 for n, step in zip(self.travel(shape), self.stride, strict=True)])

    def spare(self, shape: Shape) -> Shape:
        """How many elements lie beyond the last window."""
        return tuple([int(n % step) for n, step in zip(self.travel(shape), self.stride, strict=True)])

    def extents(self, positions: Shape, spare: Shape) -> Shape:
        """Those of an array with so many positions, and `spare` elements beyond its last window."""
        axes = zip(positions, self.stride, self.spans, spare, self.before, self.after, strict=True)
        return tuple([(n - 1) * step + span + more - a - b for n, step, span, more, a, b in axes])


def windows(x: Array, sliding: Sliding, fill: float = 0) -> Array:
    """All windows, as (batch, channels, *positions, *size). They are pending, and fuse into their readers."""
    return bind(_padded_windows if sliding.is_padded else _windows, x, sliding=sliding, fill=fill)


def padded(x: Array, sliding: Sliding, fill: float) -> Array:
    return bind(_pad, x, sliding=sliding, fill=fill) if sliding.is_padded else x


def overlap_add(parts: Array, sliding: Sliding, spare: Shape) -> Array:
    """The sum of windows, each in its place."""
    if sliding.is_padded or any(spare) or not sliding.size == sliding.spans == sliding.stride:
        return bind(_overlap_add, parts, sliding=sliding, spare=spare)
    return _interleaved(parts).reshape(_infer_sum(parts, sliding, spare).shape)


def _interleaved(parts: Array) -> Array:
    """With each axis of a window after that of its positions, which is their order in memory."""
    rank = parts.ndim // 2 - 1
    return parts.transpose(0, 1, *[axis + i for axis in range(2, 2 + rank) for i in (0, rank)])


def _slid(view: View, sliding: Sliding, shape: Shape) -> View:
    steps = [
        step * n
        for each in (sliding.stride, sliding.dilation)
        for step, n in zip(view.strides[2:], each, strict=True)
    ]
    return View(view.base, shape, (*view.strides[:2], *steps), view.offset)


def _inside(padded: Array, sliding: Sliding, shape: Shape) -> Array:
    view = as_view(padded._value)
    margin = sum([n * step for n, step in zip(sliding.before, view.strides[2:], strict=True)])
    return window(padded, shape, view.strides, view.offset + margin)


def _infer_padded(x: Array, sliding: Sliding, fill: float) -> Result:
    return Result(sliding.padded(x.shape), x.dtype)


def _lower_padded(result: Result, x: Array, sliding: Sliding, fill: float) -> Array:
    whole = filling.full(x._value.engine, result.shape, x.dtype, fill)
    writes.write(as_view(_inside(whole, sliding, x.shape)._value), x._value)
    return finished(whole)


def _pull_padded(
    g: Array, wanted: Sequence[bool], saved: Saved, sliding: Sliding, fill: float
) -> list[Array]:
    return [_inside(g, sliding, saved.shapes[0])]


def _infer_windows(x: Array, sliding: Sliding, fill: float) -> Result:
    return Result((*x.shape[:2], *sliding.positions(x.shape), *sliding.size), x.dtype)


def _lower_windows(result: Result, x: Array, sliding: Sliding, fill: float) -> Array:
    if sliding.is_padded:
        x = _lower_padded(_infer_padded(x, sliding, fill), x, sliding, fill)
    view = _slid(as_view(x._value), sliding, result.shape)
    return own(pending_copy(view))


def _pull_windows(
    g: Array, wanted: Sequence[bool], saved: Saved, sliding: Sliding, fill: float
) -> list[Array]:
    return [overlap_add(g, sliding, sliding.spare(saved.shapes[0]))]


def _infer_sum(parts: Array, sliding: Sliding, spare: Shape) -> Result:
    return Result((*parts.shape[:2], *sliding.extents(parts.shape[2 : -len(spare)], spare)), parts.dtype)


def _lower_sum(result: Result, parts: Array, sliding: Sliding, spare: Shape) -> Array:
    """Along an axis where windows overlap, each place within them gets a launch of its own."""
    choices: list[Any] = []
    for n, span, step in zip(sliding.size, sliding.spans, sliding.stride, strict=True):
        choices += [slice(None)], range(n) if span > step else [slice(None)]
    places, parts = list(itertools.product([...], *choices)), taping.untracked(parts)
    dtype = parts.dtype
    if len(places) > 1:
        locate([parts._value])  # or each launch might compute them anew
        dtype = dt.widened(dtype)
    total = filling.full(parts._value.engine, sliding.padded(result.shape), dtype, 0)
    view = _slid(as_view(total._value), sliding, parts.shape)
    targets, parts = _interleaved(window(total, view.shape, view.strides, view.offset)), _interleaved(parts)
    for place in places:
        target = targets[place]
        target += parts[place]
    if not sliding.is_padded:
        return as_dtype(finished(total), parts.dtype)
    return converted(_inside(finished(total), sliding, result.shape), parts.dtype)


def _pull_sum(g: Array, wanted: Sequence[bool], saved: Saved, sliding: Sliding, spare: Shape) -> list[Array]:
    return [windows(g, sliding)]


_pad = Primitive("pad", _infer_padded, _lower_padded, _pull_padded)
_padded_windows = Primitive("windows", _infer_windows, _lower_windows, _pull_windows)
_windows = replace(_padded_windows, depends_on="shapes")  # it writes nothing, so a recipe can hold it
_overlap_add = Primitive("overlap-add", _infer_sum, _lower_sum, _pull_sum)
