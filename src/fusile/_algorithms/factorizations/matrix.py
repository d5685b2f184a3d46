"""Windows on one matrix of a batch, which are sliced alike in a kernel and on the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar, Variable
from fusile._dtypes import DType

#: An `int` where it is known as the code is built or run on the host, and otherwise a `Scalar`.
Index: TypeAlias = Any


def least(i: Index, j: Index) -> Index:
    if i is j:
        return i
    scalar = i if isinstance(i, Scalar) else j
    return scalar.builder.minimum(i, j) if isinstance(scalar, Scalar) else min(i, j)


@dataclass(slots=True)
class Matrix:
    """`a[i, j]` is an element, and any slice gives a window. A vector is one column, and takes one index.

    Slices are neither clipped nor counted from the end.
    """

    store: Any  #: a `Pointer` in a kernel, and on the host the `Memory` of the batch with its stride
    dtype: DType
    start: Index
    rows: Index
    columns: Index
    down: Index
    across: Index
    conjugated: bool = False

    def __getitem__(self, key: Any) -> Any:
        i, j = key if type(key) is tuple else (key, 0)
        if type(i) is not slice and type(j) is not slice:
            return self._as_stored(self.store[self._place(i, j)])
        (top, rows), (left, columns) = _span(i, self.rows), _span(j, self.columns)
        return self._window(self._place(top, left), rows, columns, self.down, self.across)

    def __setitem__(self, key: Any, value: Any) -> None:
        i, j = key if type(key) is tuple else (key, 0)
        self.store[self._place(i, j)] = self._as_stored(value)

    @property
    def H(self) -> Matrix:
        """The conjugate transpose."""
        adjoint = self._window(self.start, self.columns, self.rows, self.across, self.down)
        adjoint.conjugated = self.dtype.kind == "c" and not self.conjugated
        return adjoint

    def diagonal(self) -> Matrix:
        return self._window(self.start, least(self.rows, self.columns), 1, self.down + self.across, 0)

    def reversed_if(self, condition: Scalar) -> Matrix:
        """With its rows in the opposite order, if the condition is 1 and not 0."""
        start, down = self._place((self.rows - 1) * condition, 0), self.down * (1 - 2 * condition)
        return self._window(start, self.rows, self.columns, down, self.across)

    def _window(self, start: Index, rows: Index, columns: Index, down: Index, across: Index) -> Matrix:
        return Matrix(self.store, self.dtype, start, rows, columns, down, across, self.conjugated)

    def _place(self, i: Index, j: Index) -> Index:
        return self.start + i * self.down + j * self.across

    def _as_stored(self, value: Any) -> Any:
        return self.store.builder.conj(value) if self.conjugated else value


class Registers:
    """Stands in for a `Pointer` in code with no loop or branch, which then compiles several times faster."""

    def __init__(self, builder: Builder, dtype: DType) -> None:
        self.builder, self._dtype = builder, dtype
        self._values: dict[int, Scalar] = {}

    def __getitem__(self, index: int) -> Scalar:
        return self._values[index]

    def __setitem__(self, index: int, value: Any) -> None:
        value = self.builder.astype(value, self._dtype)
        self._values[index] = value.get() if isinstance(value, Variable) else value


def _span(key: Any, length: Index) -> tuple[Index, Index]:
    if type(key) is not slice:
        return key, 1
    stop = length if key.stop is None else key.stop
    return (0, stop) if key.start is None else (key.start, stop - key.start)
