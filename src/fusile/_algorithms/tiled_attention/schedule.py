"""What the passes of attention ask of a device.

A group owns some rows of one side, queries or keys, and gives each a *lane*. It goes through the rows of the
other side a *step* at a time. A *tile* has a cell for each row of a step and each lane. Lanes never mix, so
those beyond the last row may compute anything. Every sum has one fixed order.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType

Combine: TypeAlias = Callable[[Scalar, Scalar], Scalar]
Span: TypeAlias = tuple[Scalar | int, Scalar]


class Rows(NamedTuple):
    """One head of an operand."""

    memory: Pointer
    start: Scalar
    stride: Scalar
    width: int
    #: A row that is hidden may hold anything, which a weight of 0 would not cancel. This makes it finite.
    tamed: bool = False

    def at(self, row: Scalar | int, column: Scalar | int) -> Scalar:
        return self.start + row * self.stride + column

    def read(self, row: Scalar | int, column: Scalar | int) -> Scalar:
        x = self.memory[self.at(row, column)].astype(dt.widened(self.memory.dtype))
        return x.builder.select(abs(x) < math.inf, x, 0) if self.tamed else x

    def write(self, row: Scalar, column: Scalar | int, value: Scalar) -> None:
        self.memory[self.at(row, column)] = value


class Lane(NamedTuple):
    place: Scalar  #: among the numbers of `per_lane`
    own: Scalar  #: the row that it stands for


class Cell(NamedTuple):
    place: Scalar  #: in a tile
    lane: Scalar  #: its place
    own: Scalar  #: the row that the lane stands for
    other: Scalar


class Totals(Protocol):
    """A row of sums for each lane."""

    def add(self, weights: Pointer, rows: Rows, decay: Pointer | None = None) -> None:
        """Multiplies each lane's sums by its `decay`, and adds the step's rows times their weights."""

    def drain(self, write: Callable[[Lane, Scalar, Scalar], None]) -> None:
        """Calls `write(lane, column, sum)` for each."""


class Schedule(ABC):
    """What one operation writes, the next may read."""

    lanes: int
    step: int
    b: Builder
    dtype: DType  #: of all the arithmetic

    def begin(self, first: Scalar, length: Scalar) -> None:
        """The group owns the rows from `first`, of `length` in all."""
        self.first, self.filled = first, self.b.minimum(length - first, self.lanes)

    def steps(self, span: Span, operands: Sequence[Rows], is_clear: Callable[[], Scalar]) -> Iterator[bool]:
        """Goes through those rows of the operands. The body is built once for each item that this gives.

        True stands for a copy that runs only for whole steps of which `is_clear` holds.
        """
        start, stop = span
        with self.b.range(start, stop, self.step, unroll=1) as self.start:
            self.count = self.b.minimum(stop - self.start, self.step)
            yield False

    def weight(self, behind: Scalar, share: Scalar | None = None) -> Scalar:
        """`exp(behind) * share`. Next to nothing becomes 0, since subnormal numbers slow some CPUs."""
        b, least = self.b, math.log(np.finfo(self.dtype).smallest_normal) + 16
        weight = b.exp(b.select(behind < least, least, behind))
        return b.select(behind < least, 0, weight if share is None else weight * share)

    def own_dots(self, into: Pointer, x: Rows, y: Rows) -> None:
        """The product of each lane's two rows, rounded just as a tile's would be."""
        with self.each_lane() as lane:
            dot = self.b.variable(0, self.dtype)
            with self.b.range(0, x.width) as column:
                dot.set(self.b.multiply_add(x.read(lane.own, column), y.read(lane.own, column), dot))
            into[lane.place] = dot

    @abstractmethod
    def tile(self) -> Pointer: ...

    @abstractmethod
    def per_lane(self, dtype: DType | None = None) -> Pointer:
        """Room for a number for each lane."""

    @abstractmethod
    def totals(self, width: int) -> Totals: ...

    @abstractmethod
    def each_lane(self) -> AbstractContextManager[Lane]:
        """Those that have a row."""

    @abstractmethod
    def each_cell(self) -> AbstractContextManager[Cell]: ...

    @abstractmethod
    def fold(self, combine: Combine, identity: float, into: Pointer, tile: Pointer) -> None:
        """Combines each lane's number with its cells."""

    @abstractmethod
    def dots_with(self, own: Rows) -> Callable[[Pointer, Rows], None]:
        """A function that fills a tile with the products of these rows and the step's.

        Each is summed from column 0 in a way that does not depend on which side is owned.
        """

    def staged(self, read: Callable[[Scalar, Scalar], Scalar], by_lane: bool) -> Callable[[Cell], Scalar]:
        """`read(own, other)` for the step's cells. `by_lane` says that a lane's are neighbours in memory."""
        return lambda cell: read(cell.own, cell.other)
