"""What the kernels of products share: their parameters, and arithmetic on positions."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType


class Strided(NamedTuple):
    """A `Matrix` among a kernel's parameters."""

    data: Pointer
    transposed: bool
    offset: Scalar
    batch_stride: Scalar
    leading: Scalar

    @staticmethod
    def declared(b: Builder, dtype: DType, name: str, transposed: bool = False) -> Strided:
        """The next buffer and the next three scalars."""
        numbers = [b.parameter(b.index, f"{name}_{part}") for part in ("offset", "batch_stride", "leading")]
        return Strided(b.buffer(dtype, name), transposed, *numbers)

    def at(self, batch: Scalar, row: Scalar, column: Scalar) -> Scalar:
        slow, fast = (column, row) if self.transposed else (row, column)
        return self.offset + batch * self.batch_stride + slow * self.leading + fast

    def line(
        self, batch: Scalar, row: Scalar, column: Scalar, down: bool
    ) -> Callable[[Scalar | int], Scalar]:
        """Gives the index that lies some steps from there, `down` the column or else along the row."""
        first, stride = self.at(batch, row, column), 1 if down == self.transposed else self.leading
        return lambda steps: first + steps * stride


class Tabled:
    """Matrices in which an element's index is the sum of three entries: its batch's, row's and column's."""

    def __init__(self, b: Builder, dtype: DType, name: str, tables: Pointer) -> None:
        self.data, self._tables = b.buffer(dtype, name), tables
        self._starts = [b.parameter(b.index, f"{name}_{axis}") for axis in ("batches", "rows", "columns")]

    def batch(self, number: Scalar) -> Scalar:
        return self._entry(0, number)

    def row(self, number: Scalar) -> Scalar:
        return self._entry(1, number)

    def column(self, number: Scalar) -> Scalar:
        return self._entry(2, number)

    def at(self, batch: Scalar, row: Scalar, column: Scalar) -> Scalar:
        return self.batch(batch) + self.row(row) + self.column(column)

    def line(
        self, batch: Scalar, row: Scalar, column: Scalar, down: bool
    ) -> Callable[[Scalar | int], Scalar]:
        first = self.batch(batch) + (self.column(column) if down else self.row(row))
        return lambda steps: first + (self.row(row + steps) if down else self.column(column + steps))

    def _entry(self, table: int, number: Scalar) -> Scalar:
        return self._tables[self._starts[table] + number].astype(number.dtype)


def matrices(
    b: Builder, dtype: DType, name: str, tables: Pointer | None, transposed: bool = False
) -> Strided | Tabled:
    return Strided.declared(b, dtype, name, transposed) if tables is None else Tabled(b, dtype, name, tables)


def tiles(extent: Scalar, size: int) -> Scalar:
    return extent.builder.primitive("div", extent + (size - 1), size)


def take(number: Scalar, count: Scalar) -> tuple[Scalar, Scalar]:
    """`divmod`, for a positive count."""
    return number.builder.primitive("div", number, count), number.builder.primitive("rem", number, count)
