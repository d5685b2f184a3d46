"""Elements picked by integer arrays, and reading them. A gather is pending, and fuses on both sides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms import addressing
from fusile._algorithms.addressing import Bounds, Gather, advance
from fusile._algorithms.groups import position_type
from fusile._array import arguments, creation, host_data, recording, scattering
from fusile._array.array import Array, own
from fusile._dtypes import DType
from fusile._fusion.evaluation import locate, pending, pending_check
from fusile._fusion.graph import Constant, Node, Operand, Table, View, as_view, lock
from fusile._fusion.layout import Shape, span
from fusile._fusion.operations import Special
from fusile._runtime import Engine

#: Up to this many indices on the host are searched for repeats, which a write must otherwise settle.
_FEW = 4096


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

    def saved(self) -> Selection:
        """For a pullback: later writes to the indices leave it alone."""
        copies = [index._replace(positions=recording.detached(index.positions)) for index in self.indices]
        return self._replace(indices=copies)

    def checking(self, bounds: Bounds) -> Selection:
        """The same, with another rule for the indices that are checked."""
        indices = [
            Index(axis, positions, bounds if rule in ("raise", "drop") else rule, distinct, site)
            for axis, positions, rule, distinct, site in self.indices
        ]
        return Selection(indices, self.block, self.at, self.shape)

    def others(self, values: Shape) -> Shape:
        """The extents or strides of the axes that are not indexed."""
        return _others(values, self.indices)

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
    others = _others(shape, indices)
    if 0 not in block and (empty := [index.axis for index in indices if not shape[index.axis]]):
        raise IndexError(f"every index is out of bounds for axis {empty[0]} with size 0")
    result = (*others[:at], *block, *others[at:])
    arguments.check_size("indexing", result)
    return Selection(indices, block, at, result)


def _others(values: Shape, indices: Sequence[Index]) -> Shape:
    if len(indices) == len(values):
        return ()
    indexed = [index.axis for index in indices]
    return tuple([value for axis, value in enumerate(values) if axis not in indexed])


def as_positions(name: str, given: Any, engine: Engine) -> Array | np.ndarray[Any, Any]:
    """An index as an array: on the device if it is there, else on the host, where it can be checked now."""
    found = given if type(given) is Array else creation.on_a_device(given, engine)
    if found is not None:
        return creation.operand(name, found, engine)
    host = host_data.as_numpy(name, given)
    return host if host.size or isinstance(given, np.ndarray) else host.astype(np.int64)


def checked(
    x: Array,
    axis: int,
    positions: Array | np.ndarray[Any, Any],
    bounds: Bounds = "raise",
    shown: int | None = None,
) -> Index:
    """Integers that a user gave for an axis of `x`. Errors call it the axis `shown`."""
    shown, extent = axis if shown is None else shown, x.shape[axis]
    if isinstance(positions, Array):
        return Index(axis, positions, bounds, site=addressing.calling_site(shown) if bounds == "raise" else 0)
    distinct = False
    if bounds == "raise" and positions.size:
        for extreme in int(positions.max()), int(positions.min()):
            if not -extent <= extreme < extent:
                raise IndexError(addressing.out_of_bounds(extreme, shown, extent))
        positions, bounds = positions.astype(position_type(extent), copy=False), "trust"
        distinct = positions.size <= _FEW and len(set((positions % extent).flat)) == positions.size
    return Index(axis, creation.implicit("indexing", positions, x._value.engine), bounds, distinct)


def along(shape: Shape, index: Index) -> Selection:
    """Pairs an index that has all the axes with each position along the others."""
    device = index.positions.device
    counters = [
        Index(axis, creation.iota((n,) + (1,) * (len(shape) - axis - 1), position_type(n), device))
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
    shape, strides = selection.others(view.shape), selection.others(view.strides)
    # A pending range cannot be viewed below its beginning, so it begins at the window's lowest position.
    low, high = span(shape, strides, 0) if shape else (0, 0)
    start = own(starts(selection.indices, view.shape, view.strides, view.offset + low, dtype))
    if low == high:
        return start, Constant(0, dtype)
    gap = len(selection.block)
    counter = pending(view.engine, Special.IOTA, (), dtype, (high - low + 1,))
    shape, strides = (*shape[:at], *[1] * gap, *shape[at:]), (*strides[:at], *[0] * gap, *strides[at:])
    return start, View(counter, shape, strides, -low)


def gather(x: Array, selection: Selection) -> Array:
    """The selected elements, as a new array."""
    if 0 in selection.shape:
        result = creation.empty(selection.shape, x.dtype, device=x.device)
    else:
        with lock:  # no write may come between finding the memory and becoming its reader
            (view,) = locate([as_view(x._value)])
            start, rest = addresses(view, selection)
            args = Table(view.base), selection.spread(start)._value, rest
            result = own(pending(view.engine, Gather(), args, x.dtype, selection.shape), True)
    if recording.is_tracked(x):
        shape, saved = x.shape, selection.saved()

        def pullback(g: Array, wanted: Sequence[bool]) -> list[recording.Sparse]:
            dense = partial(scattering.summed, shape, saved, g)
            return [recording.Sparse(dense, lambda total: scattering.update("add", total, saved, g))]

        recording.record(result, [x], pullback)
    return result


def take(x: Array, positions: Array, axis: int = 0) -> Array:
    """The slices at positions that are known to be in range."""
    return gather(x, select(x.shape, [Index(axis, positions)], axis))
