"""Which elements some integer arrays pick, and where those lie."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.addressing import Bounds, advance
from fusile._algorithms.groups import position_type
from fusile._core import arguments, filling, taping
from fusile._core.array import Array, own
from fusile._dtypes import DType
from fusile._fusion.evaluation import pending, pending_check
from fusile._fusion.graph import Constant, Node, Operand, View
from fusile._fusion.layout import Shape, span
from fusile._fusion.operations import Special


class Index(NamedTuple):
    """Positions along one axis. Negative ones count from the end."""

    axis: int
    positions: Array
    bounds: Bounds = "trust"
    distinct: bool = False  #: it has no repeats, alone or together with the selection's others of its shape
    site: int = 0


class Selection(NamedTuple):
    """What indices pick from any array of one shape. They broadcast to `block`, which replaces their axes."""

    indices: Sequence[Index]
    block: Shape
    at: int  #: how many of the other axes come before the block
    shape: Shape  #: of the result

    @property
    def distinct(self) -> bool:
        count = math.prod(self.block)
        return count <= 1 or any(index.distinct and index.positions.size == count for index in self.indices)

    @property
    def positions(self) -> list[Array]:
        return [index.positions for index in self.indices]

    def over(self, positions: Iterable[Any]) -> Selection:
        """The same with other positions. A primitive gets those as operands, and the rest as a parameter."""
        pairs = zip(self.indices, positions, strict=False)
        indices = [Index(axis, x, bounds, distinct, site) for (axis, _, bounds, distinct, site), x in pairs]
        return Selection(indices, self.block, self.at, self.shape)

    def pattern(self) -> Selection:
        """As a primitive's parameter. A tape keeps those, and must not keep the positions alive by them."""
        return self.over(itertools.repeat(None)) if taping.tapes else self

    def checking(self, bounds: Bounds) -> Selection:
        """The same, with another rule for the indices that are checked."""
        indices = [
            Index(axis, positions, bounds if rule in ("raise", "drop") else rule, distinct, site)
            for axis, positions, rule, distinct, site in self.indices
        ]
        return Selection(indices, self.block, self.at, self.shape)

    def spread(self, x: Array) -> Array:
        """An array of the block's shape, made to broadcast against the result."""
        after = len(self.shape) - self.at - len(self.block)
        return x.reshape(x.shape + (1,) * after) if after else x


def select(shape: Shape, indices: Sequence[Index], at: int) -> Selection:
    shapes = [index.positions.shape for index in indices]
    try:
        block = arguments.broadcast("indexing", *shapes) if len(shapes) > 1 else shapes[0]
    except ValueError:
        raise IndexError(f"index arrays of shapes {', '.join(map(str, shapes))} do not broadcast") from None
    others = unindexed(shape, indices)
    if (
        0 in shape
        and 0 not in block
        and (empty := [index.axis for index in indices if not shape[index.axis]])
    ):
        raise IndexError(f"every index is out of bounds for axis {empty[0]} with size 0")
    result = (*others[:at], *block, *others[at:])
    arguments.check_size("indexing", result)
    return Selection(indices, block, at, result)


def unindexed(values: Shape, indices: Sequence[Index]) -> Shape:
    """The extents or strides of the axes that are not indexed."""
    if len(indices) == len(values):
        return ()
    indexed = [index.axis for index in indices]
    return tuple([value for axis, value in enumerate(values) if axis not in indexed])


def along(shape: Shape, index: Index) -> Selection:
    """Pairs an index that has all the axes with each position along the others."""
    engine = index.positions._value.engine
    counters = [
        Index(axis, filling.iota(engine, (n,) + (1,) * (len(shape) - axis - 1), position_type(n)))
        for axis, n in enumerate(shape)
        if axis != index.axis
    ]
    return select(shape, [*counters, index], 0)


def starts(indices: Sequence[Index], shape: Shape, strides: Shape, offset: int, dtype: DType) -> Node:
    """The positions that the indices pick in a window, or `NOWHERE`, in the shape of their block."""
    start: Any = Constant(offset, dtype)
    block: Shape = ()
    for axis, positions, bounds, _, site in indices:
        value = positions._value
        block = arguments.broadcast("indexing", block, value.shape) if block else value.shape
        numbers = Constant(shape[axis], dtype), Constant(strides[axis], dtype), Constant(site, dt.int32)
        op = advance(bounds)
        start = (pending_check if op.check else pending)(
            value.engine, op, (start, value, *numbers), dtype, block
        )
    return start


def addresses(view: View, selection: Selection) -> tuple[Array, Operand]:
    """The `start` and the `rest` of each selected element's position in the node behind a view."""
    dtype, at = position_type(max(math.prod(view.base.shape), *view.shape)), selection.at
    shape, strides = unindexed(view.shape, selection.indices), unindexed(view.strides, selection.indices)
    # A pending range cannot be viewed below its beginning, so it begins at the window's lowest position.
    low, high = span(shape, strides, 0) if shape else (0, 0)
    start = own(starts(selection.indices, view.shape, view.strides, view.offset + low, dtype))
    if low == high:
        return start, Constant(0, dtype)
    gap = len(selection.block)
    counter = pending(view.engine, Special.IOTA, (), dtype, (high - low + 1,))
    shape, strides = (*shape[:at], *[1] * gap, *shape[at:]), (*strides[:at], *[0] * gap, *strides[at:])
    return start, View(counter, shape, strides, -low)
