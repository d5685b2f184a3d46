"""The backward pass: runs a tape's pullbacks in reverse, and adds up what they give.

Pullbacks only build pending expressions, so the pass fuses like any other code.
"""

from __future__ import annotations

import math
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import batching
from fusile._core.array import Array, window
from fusile._core.elementwise import as_dtype
from fusile._core.taping import Edge, Need, Pulled, Record, Sparse, Tape, Variable
from fusile._core.views import permuted
from fusile._fusion import members
from fusile._fusion.evaluation import locate
from fusile._fusion.graph import base_of
from fusile._fusion.layout import Layout, Shape, is_contiguous, merge_axes, span
from fusile._fusion.members import Batches
from fusile._fusion.operations import SUM, Procedure, Special
from fusile._native import pull_back
from fusile._numpy import creation, elementwise, reductions, views
from fusile._primitives.concat import concat
from fusile._primitives.reduce import reduce
from fusile._primitives.write import finished

#: A pending sum over this many bytes is worth a launch of its own, to let them go.
LARGE_BYTES = 1 << 20

#: So many windows are compared: they may make up a whole, or lie apart so that a half-precision sum is exact.
FEW_WINDOWS = 4


class Cotangents:
    """The running sum for each variable. Half precision is summed in float32, and rounded when taken."""

    def __init__(self) -> None:
        self._sums: dict[Variable | None, Array] = {}
        self._owned: set[Variable] = set()  #: whose sum nobody else holds, so that it can be written
        self._windows: dict[Variable, list[Layout]] = {}  #: those that make up a sum in half precision
        #: The latest windows' cotangents, which are not in the sum yet. Together they may make up the whole.
        self._pieces: dict[Variable | None, dict[Layout, Array]] = {}
        self._shrinking: list[Variable] = []  #: whose sum is a pending reduction of something larger
        self._costly: list[Variable] = []  #: those of them that keep much memory alive

    def pull_back(self, tape: Tape, records: list[Record]) -> None:
        """Takes the records off the list, latest first, so that what each has saved is freed after its turn.

        The loop is in `_native/graph/backward.c`. Only for plain cases does it do without `take_for` and
        `receive`.
        """
        pull_back(tape, records, self, self._sums, self._pieces, self._shrinking, self._costly)

    def take_for(self, outputs: Variable | list[Variable | None], need: Need | None) -> Any:
        """What a record's pullback is called with, or None if that would all be zero."""
        if isinstance(outputs, Variable):
            g = self.take(outputs, need is Need.OWNERSHIP)
            if need is Need.MEMORY and g is not None and self._may_shrink():
                self._shrink(g)
            return _widened(g) if need is Need.OWNERSHIP and g is not None else g  # it is a running sum too
        parts = [self.take(output) for output in outputs]
        return parts if need is Need.TURN or any(part is not None for part in parts) else None

    def _may_shrink(self) -> bool:
        return bool(self._shrinking)

    def receive(self, edge: Edge, pulled: Array | Sparse, g: Any, need: Need | None) -> None:
        """Adds what a pullback has made of `g`."""
        if isinstance(pulled, Sparse):
            return self._add_sparse(edge, pulled)
        self.add(edge, pulled, need is Need.OWNERSHIP and pulled is g)
        if self._costly and pulled is not g:
            node = base_of(pulled._value)
            if node.op is Special.STORED or type(node.op) is Procedure:
                self._shrink()  # nothing fuses across this pullback, so waiting would gain nothing

    def receive_from_members(
        self, edge: Edge, pulled: Array | Sparse, g: Any, need: Need | None, batches: Batches, tape: Tape
    ) -> None:
        """What the members of a batch share gets the sum of their cotangents."""
        if need is not Need.MEMBERS and (shared := batches - tape.batches - (edge[0].batches or set())):
            total = pulled.dense() if isinstance(pulled, Sparse) else pulled
            for batch in members.in_order(shared):
                total = reduce(SUM, batching.joined(total, batch), (0,), False, dt.widened(total.dtype))
            pulled = total
        self.receive(edge, pulled, g, need)

    def take(self, variable: Variable | None, writable: bool = False) -> Array | None:
        """A `writable` sum comes back with more in it, so it is not rounded yet."""
        if variable and variable in self._pieces:
            self._add_pieces(variable, is_all=not writable and variable not in self._sums)
        total = self._sums.pop(variable, None)
        if total is None or variable is None:
            return None
        if writable:
            return total if variable in self._owned else total.copy()
        return total if total.dtype is variable.dtype else as_dtype(total, variable.dtype)

    def add(self, edge: Edge, g: Array, owned: bool = False) -> None:
        variable, place = edge
        shape = place[0] if place else variable.shape
        if g.dtype is not variable.dtype or g.shape != shape:
            if g.dtype.kind == "c" and variable.dtype.kind != "c":
                g = elementwise.apply(ops.real, g)
            if g.shape != shape:
                self._shrinking.append(variable)
                if math.prod(g.shape) * g.dtype.itemsize >= LARGE_BYTES:
                    self._costly.append(variable)
                g = _summed_to(g, shape)
            if g.dtype is not variable.dtype:
                goes_on = owned or variable in self._sums or variable in self._pieces
                if not (goes_on and g.dtype is dt.widened(variable.dtype)):
                    g = as_dtype(g, variable.dtype)
        if place is not None:
            if g.size:
                self._add_window(variable, *_in_memory_order(place, g))
        elif variable in self._sums:
            self._sums[variable] = _widened(self._sums[variable]) + g
            self._owned.add(variable)
        else:
            self._sums[variable] = g
            if owned:
                self._owned.add(variable)

    def _add_sparse(self, edge: Edge, g: Sparse) -> None:
        """In place where it can, so that a loop of gathers from one table costs the table once."""
        variable, place = edge
        if place is None and variable in self._owned:
            total = self._sums[variable] = _widened(self._sums[variable])
            g.add_to(total)
            finished(total)
        else:
            self.add(edge, g.dense(), owned=True)

    def _shrink(self, *cotangents: Array) -> None:
        """Left pending, the gradients of biases would keep every layer's cotangent to the end of the pass.

        They sum what the next cotangent is made of, so they can mostly share its kernel.
        """
        sums = [self._sums[variable] for variable in self._shrinking if variable in self._sums]
        sums += [g for variable in self._shrinking for g in self._pieces.get(variable, {}).values()]
        self._shrinking.clear()
        self._costly.clear()
        locate([x._value for x in (*cotangents, *sums)])

    def _add_window(self, variable: Variable, place: Layout, g: Array) -> None:
        shape, strides, offset = place
        if g.size == math.prod(variable.shape) and is_contiguous(shape, strides):
            self.add((variable, None), g.reshape(variable.shape))
        elif (axis := _overlapping_axis(place)) is not None:
            rest = shape[:axis] + shape[axis + 1 :], strides[:axis] + strides[axis + 1 :]
            for i, part in enumerate(views.moveaxis(g, axis, 0)):
                self._add_window(variable, (*rest, offset + i * strides[axis]), part)
        else:
            self._add_part(variable, place, g)

    def _add_part(self, variable: Variable, place: Layout, g: Array) -> None:
        pieces = self._pieces.setdefault(variable, {})
        pieces[place] = _widened(pieces[place]) + g if place in pieces else g
        if len(pieces) > FEW_WINDOWS:
            self._add_pieces(variable, is_all=False)

    def _add_pieces(self, variable: Variable, is_all: bool) -> None:
        """The parts of a split are joined, which needs no zeros and may fuse."""
        pieces = self._pieces.pop(variable)
        if columns := _as_columns(math.prod(variable.shape), tuple(pieces)):
            parts = [pieces[place].reshape(shape) for place, shape in columns]
            joined = concat(parts, 1, variable.dtype if is_all else None).reshape(variable.shape)
            return self.add((variable, None), joined.copy(), owned=True)
        for place, g in pieces.items():
            self._add_in_place(variable, place, g)

    def _add_in_place(self, variable: Variable, place: Layout, g: Array) -> None:
        """So that a loop over the rows of an array costs each row once."""
        total = self.take(variable, writable=True)
        if total is None:
            total = creation.zeros(variable.shape, g.dtype, device=g.device)
            self._windows[variable] = [place]
        elif total.dtype in dt.HALVES:
            earlier = self._windows.setdefault(variable, [])
            is_exact = g.dtype is total.dtype and 0 < len(earlier) < FEW_WINDOWS
            if not is_exact or any(_overlap(place, each) for each in earlier):
                total = _widened(total)
            earlier.append(place)
        part = window(total, *place)
        part += g
        self.add((variable, None), finished(total), owned=True)


class _Rehearsed(Cotangents):
    """The pass through a recipe. What is added in place to an operand's sum is left to the real pass."""

    def __init__(self, operands: list[Variable | None]) -> None:
        super().__init__()
        self._operands = operands
        self._parts: list[Pulled] = []

    def pulled(self) -> list[Pulled]:
        sums = [
            (variable, g) for variable, g in self._sums.items() if variable and variable in self._operands
        ]
        return [self._pulled(variable, None, g) for variable, g in sums] + self._parts

    def _pulled(self, variable: Variable, place: Layout | None, g: Array) -> Pulled:
        return Pulled(variable, place, g, variable in self._shrinking, variable in self._costly)

    def _may_shrink(self) -> bool:
        return True  # the real pass may have sums that are waiting

    def _add_part(self, variable: Variable, place: Layout, g: Array) -> None:
        if variable in self._operands:
            self._parts.append(self._pulled(variable, place, g))
        else:
            super()._add_part(variable, place, g)


def derive(
    tape: Tape, records: list[Record], result: Variable, g: Array, operands: list[Variable | None]
) -> list[Pulled]:
    cotangents = _Rehearsed(operands)
    cotangents.add((result, None), g)
    cotangents.pull_back(tape, records)
    return cotangents.pulled()


@lru_cache(maxsize=1024)
def _as_columns(size: int, windows: tuple[Layout, ...]) -> list[tuple[Layout, Shape]] | None:
    """If they are blocks of columns that make up a matrix of that size, each in its turn with its shape."""
    blocks: list[tuple[Layout, Shape]] = []
    edge, periods = 0, set()
    for place in sorted(windows, key=itemgetter(2)):
        shape, strides, offset = place
        axes = merge_axes(shape, strides)
        width = axes.pop()[0] if axes and axes[-1][1] == 1 else 1
        rows, period = axes.pop() if axes else (1, size)
        if axes or offset != edge or rows * period != size:
            return None
        blocks.append((place, (rows, width)))
        periods.add(period)
        edge += width
    return blocks if periods == {edge} else None


@lru_cache(maxsize=1024)
def _overlap(*windows: Layout) -> bool:
    """Whether two windows with positive strides have an element in common."""
    memory = np.empty(max(span(*each)[1] for each in windows) + 1, np.uint8)  # it is never touched
    a, b = (np.ndarray(shape, np.uint8, memory, offset, strides) for shape, strides, offset in windows)
    return np.shares_memory(a, b)


def _widened(total: Array) -> Array:
    return as_dtype(total, dt.float32) if total.dtype.itemsize == 2 else total


def _summed_to(g: Array, shape: Shape) -> Array:
    """Undoes a broadcast."""
    axes, keepdims = _broadcast_axes(g.shape, shape)
    total = reduce(SUM, g, axes, keepdims)
    return total if total.shape == shape else total.reshape(shape)


@lru_cache(maxsize=1024)
def _broadcast_axes(full: Shape, shape: Shape) -> tuple[Shape, bool]:
    """The axes along which `shape` was repeated, and whether it has any of them."""
    extra = len(full) - len(shape)
    axes = tuple(axis for axis, extent in enumerate(full) if axis < extra or shape[axis - extra] != extent)
    return axes, len(axes) > extra


def _in_memory_order(place: Layout, g: Array) -> tuple[Layout, Array]:
    """The same window with positive, falling strides and no repeats, and its cotangent to match."""
    shape, strides, offset = place
    repeats, backwards, order, steps = _memory_order(shape, strides)
    if repeats:
        g = reductions.sum(g, repeats, keepdims=True)
    if backwards:
        g = views.flip(g, backwards)
        offset += sum((shape[axis] - 1) * strides[axis] for axis in backwards)
    if order:
        g = permuted(g, order)
    return (g.shape, steps, offset), g


@lru_cache(maxsize=1024)
def _memory_order(shape: Shape, strides: Shape) -> tuple[list[int], list[int], list[int], Shape]:
    """The axes that repeat, those that run backwards, their new order if it differs, and the new strides."""
    repeats = [axis for axis, stride in enumerate(strides) if stride == 0 and shape[axis] > 1]
    backwards = [axis for axis, stride in enumerate(strides) if stride < 0]
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    steps = tuple(abs(strides[axis]) for axis in order)
    return repeats, backwards, [] if order == sorted(order) else order, steps


def _overlapping_axis(place: Layout) -> int | None:
    """The shorter of two axes that may reach one element in two ways, as those of sliding windows do."""
    shape, strides, _ = place
    reach = 0
    inner: list[int] = []
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1:
            if strides[axis] <= reach:
                return min(axis, inner[-1], key=shape.__getitem__)
            reach += (shape[axis] - 1) * strides[axis]
            inner.append(axis)
    return None
