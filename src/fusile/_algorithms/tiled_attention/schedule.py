"""What the passes of attention ask of a device.

A group owns some rows of one side, queries or keys, and gives each a *lane*. It goes through the rows of the
other side a *step* at a time. A *tile* has a cell for each row of a step and each lane. Lanes never mix, so
those beyond the last row may compute anything. Every sum has one fixed order.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType


class Rows(NamedTuple):
    """One head of an operand."""

    width: int
    read: Callable[[Scalar, Scalar], Scalar]  #: takes a row and a column


class Cell(NamedTuple):
    place: Scalar  #: in a tile
    lane: Scalar
    own: Scalar  #: the row that the lane stands for
    other: Scalar


class Totals(Protocol):
    """A row of sums for each lane."""

    def add(self, weights: Pointer, rows: Rows, decay: Pointer | None = None) -> None:
        """Multiplies each lane's sums by its `decay`, and adds the step's rows times their weights."""

    def drain(self, write: Callable[[Scalar, Scalar, Scalar], None]) -> None:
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

    @contextmanager
    def steps(self, start: Scalar | int, stop: Scalar) -> Iterator[None]:
        with self.b.range(start, stop, self.step, unroll=1) as self.start:
            self.count = self.b.minimum(stop - self.start, self.step)
            yield

    @abstractmethod
    def tile(self) -> Pointer: ...

    @abstractmethod
    def per_lane(self, dtype: DType | None = None) -> Pointer:
        """Room for a number for each lane."""

    @abstractmethod
    def totals(self, width: int) -> Totals: ...

    @abstractmethod
    def each_lane(self) -> AbstractContextManager[Scalar]:
        """Those that have a row."""

    @abstractmethod
    def each_cell(self) -> AbstractContextManager[Cell]: ...

    @abstractmethod
    def fold(self, combine: Callable[[Scalar, Scalar], Scalar], into: Pointer, tile: Pointer) -> None:
        """Combines each lane's number with its cells, one after the other."""

    @abstractmethod
    def dots_with(self, own: Rows) -> Callable[[Pointer, Rows], None]:
        """A function that fills a tile with the products of these rows and the step's.

        Each is a chain of fused multiply-adds from column 0, so it does not depend on which side is owned.
        """

    @abstractmethod
    def staged(self, read: Callable[[Scalar, Scalar], Scalar], by_lane: bool) -> Callable[[Cell], Scalar]:
        """`read(own, other)` for the step's cells. `by_lane` says that a lane's are neighbours in memory."""
