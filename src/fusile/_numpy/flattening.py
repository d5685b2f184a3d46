"""`x.flat`: an array of any shape and strides, seen as one axis."""

from __future__ import annotations

from typing import Any

from fusile._core.array import Array
from fusile._core.views import reshaped_view
from fusile._numpy import creation, views


class FlatIterator:
    """The elements in C order. Reading gives copies, and writing changes the array."""

    def __init__(self, array: Array) -> None:
        self.base = array
        self.index = 0  #: of the element that comes next

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> FlatIterator:
        return self

    def __next__(self) -> Array:
        if self.index == len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def __getitem__(self, index: Any) -> Array:
        return self.base.reshape(len(self))[index].copy()

    def __setitem__(self, index: Any, value: Any) -> None:
        x = self.base
        view = reshaped_view(x, (x.size,))
        line = x.flatten() if view is None else view
        values = creation.asarray(value, x.dtype, device=x.device)
        if values.size:
            line[index] = views.cycled(values, line[index].shape) if values.ndim else values
        if view is None:
            x[...] = line.reshape(x.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.copy().__array__(dtype, copy)

    def copy(self) -> Array:
        """The elements as a new vector."""
        return self.base.flatten()
