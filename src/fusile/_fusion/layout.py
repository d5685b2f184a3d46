"""Arithmetic on shapes and strides. Strides and offsets count elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]

#: A view's shape, strides and offset.
Layout: TypeAlias = tuple[Shape, Shape, int]


class Misfit(Exception):
    """A strided walk crosses an axis boundary, so no strides describe it.

    Where `inner` is not 0, cutting dimension `dim` into runs of that length may help.
    """

    def __init__(self, dim: int, inner: int = 0) -> None:
        self.dim = dim
        self.inner = inner


@lru_cache(maxsize=4096)
def c_strides(shape: Shape) -> Shape:
    strides = []
    step = 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent or 1
    return tuple(reversed(strides))


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    dense = c_strides(shape)
    return strides == dense or all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True))


@lru_cache(maxsize=4096)
def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    own = (0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True))
    return (*[0] * (len(target) - len(shape)), *own)


def span(shape: Shape, strides: Shape, offset: int) -> tuple[int, int]:
    """The lowest and the highest position that a window touches."""
    below, above = _reach(shape, strides)
    return offset + below, offset + above


@lru_cache(maxsize=4096)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)


def may_overlap(a: Layout, b: Layout) -> bool:
    """False for windows that lie apart, or that take turns, as two columns of a matrix do."""
    (low, high), (first, last) = span(*a), span(*b)
    if high < first or last < low:
        return False
    pairs = [pair for shape, strides, _ in (a, b) for pair in zip(shape, strides, strict=True)]
    steps = [abs(stride) for extent, stride in pairs if extent != 1 and stride]
    least = min(steps, default=1)
    return (a[2] - b[2]) % least == 0 or any(step % least for step in steps)


def merge_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest (extent, stride) pairs that visit the same positions in the same order."""
    axes: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if extent == 1:
            continue
        if axes and axes[-1][1] == extent * stride:
            extent *= axes.pop()[0]
        axes.append((extent, stride))
    return axes


@lru_cache(maxsize=4096)
def composed(
    shape: Shape, strides: Shape, offset: int, copy: Shape, source: Shape, source_strides: Shape
) -> tuple[Shape, int] | None:
    """The strides and offset, within a source, of a window on its broadcast copy. None if there are none."""
    try:
        return compose(shape, strides, offset, copy, broadcast_strides(source, source_strides, copy))
    except Misfit:
        return None


def compose(
    extents: Sequence[int], steps: Sequence[int], start: int, shape: Shape, strides: Shape
) -> tuple[Shape, int]:
    """Sends a walk over the C-order positions of `shape` through that shape's `strides`.

    The walk begins at position `start` and has a step for each of its extents. The result is its
    strides and its offset on the other side. Reshaping a view, viewing a pending expression and
    broadcasting inside a kernel are all this one question.
    """
    axes = merge_axes(shape, strides)
    if len(axes) <= 1:
        scale = axes[0][1] if axes else 0
        return tuple([step * scale for step in steps]), start * scale

    units = c_strides(tuple([extent for extent, _ in axes]))
    low = [start // unit % extent for unit, (extent, _) in zip(units, axes, strict=True)]
    high = low.copy()
    offset = sum(digit * stride for digit, (_, stride) in zip(low, axes, strict=True))
    composed = []
    for dim, (count, step) in enumerate(zip(extents, steps, strict=False)):
        if count == 1 or step == 0:
            composed.append(0)
            continue
        axis = next(i for i, unit in enumerate(units) if unit <= abs(step))
        extent, stride = axes[axis]
        digit, rest = divmod(step, units[axis])
        if rest:
            raise Misfit(dim)
        (high if digit > 0 else low)[axis] += digit * (count - 1)
        if low[axis] < 0 or high[axis] >= extent:
            run = extent // abs(digit)
            raise Misfit(dim, run if 1 < run < count and count % run == 0 else 0)
        composed.append(digit * stride)
    return tuple(composed), offset


# An *order* lists the axes from the outermost in memory to the innermost.


def picked(numbers: Shape, order: Shape) -> Shape:
    return tuple([numbers[axis] for axis in order])


def channels_last(rank: int) -> Shape:
    """That order of the axes (batch, channels, *extents)."""
    return (0, *range(2, rank), 1)


def inverse(order: Shape) -> Shape:
    """The order that puts the axes back."""
    return tuple([order.index(axis) for axis in range(len(order))])


def strides_in_order(shape: Shape, order: Shape) -> Shape:
    return picked(c_strides(picked(shape, order)), inverse(order))


def memory_order(shape: Shape, strides: Shape) -> Shape | None:
    """None if it repeats elements, and () for C order. An axis of length 1 keeps its place."""
    moving = [axis for axis, extent in enumerate(shape) if extent != 1]
    if not all(strides[axis] for axis in moving):
        return None
    by_step = sorted(moving, key=lambda axis: -abs(strides[axis]))
    places = dict(zip(moving, by_step, strict=True))
    return () if by_step == moving else tuple([places.get(axis, axis) for axis in range(len(shape))])
