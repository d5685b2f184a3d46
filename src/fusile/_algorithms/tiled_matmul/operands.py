"""What both kinds of matmul kernel share: their parameters, and arithmetic on positions."""

from __future__ import annotations

from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType


class Strided:
    """A `Matrix` among a kernel's parameters."""

    def __init__(self, b: Builder, dtype: DType, name: str, transposed: bool = False) -> None:
        self.data = b.buffer(dtype, name)
        self.transposed = transposed
        self.offset, self.batch_stride, self.leading = (
            b.parameter(b.index, f"{name}_{part}") for part in ("offset", "batch_stride", "leading")
        )

    def at(self, batch: Scalar, row: Scalar, column: Scalar) -> Scalar:
        slow, fast = (column, row) if self.transposed else (row, column)
        return self.offset + batch * self.batch_stride + slow * self.leading + fast


def tiles(extent: Scalar, size: int) -> Scalar:
    return extent.builder.primitive("div", extent + (size - 1), size)


def take(number: Scalar, count: Scalar) -> tuple[Scalar, Scalar]:
    """`divmod`, for a positive count."""
    return number.builder.primitive("div", number, count), number.builder.primitive("rem", number, count)
