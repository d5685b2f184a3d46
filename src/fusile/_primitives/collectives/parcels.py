"""How arrays travel: a large one in its own memory, and the small ones of each dtype in one buffer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

from fusile import _dtypes as dt
from fusile._algorithms.packing import pack
from fusile._dtypes import DType
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import Node, View, stored
from fusile._fusion.layout import Shape, c_strides
from fusile._fusion.operations import cast
from fusile._integers import round_up
from fusile._native import pick
from fusile._runtime import Engine, Memory
from fusile._runtime.protocol import ROW_ALIGNMENT

#: From this size, copying an array takes about as long as a message of its own.
LARGE_ON_A_GPU, LARGE_ON_A_CPU = 4 << 20, 64 << 10


class Parcel:
    """One rank's share of some arrays, side by side. A buffer with every rank's has a row for each."""

    def __init__(self, dtype: DType, numbers: list[int], shapes: list[Shape]) -> None:
        self.dtype, self.numbers, self._shapes = dtype, numbers, shapes
        self._lengths = list(map(math.prod, shapes))
        spaces = [round_up(length, ROW_ALIGNMENT // dtype.itemsize) for length in self._lengths[:-1]]
        self._starts = list(itertools.accumulate(spaces, initial=0))
        self._strides = list(map(c_strides, shapes))
        self._width = self._starts[-1] + self._lengths[-1]
        self.nbytes = self._width * dtype.itemsize

    def buffer(self, reduces: bool) -> tuple[DType, int]:
        """As a `Collective` takes it."""
        dtype = dt.real_part(self.dtype) if reduces else self.dtype
        return dtype, self.nbytes // dtype.itemsize

    def packed(self, engine: Engine, memories: list[Memory], rows: int) -> Memory:
        """`memories` are those of all the operands."""
        parts = pick(memories, self.numbers)
        if len(parts) == 1:
            return parts[0]
        return pack(engine, parts, self._starts, self._lengths, self.dtype, rows, self._width)

    def unpacked(self, memory: Memory, rows: Shape) -> list[Node]:
        """The arrays, with `rows` before their own axes. The copies out of a shared buffer stay pending."""
        dtype, engine, shapes, strides = self.dtype, memory.engine, self._shapes, self._strides
        if len(shapes) == 1:
            return [stored(memory, dtype, rows + shapes[0])]
        if rows:
            shapes, strides = [rows + shape for shape in shapes], [(self._width, *each) for each in strides]
        whole, copy = stored(memory, dtype, (*rows, self._width)), cast(dtype)
        views = map(View, itertools.repeat(whole), shapes, strides, self._starts)
        return [pending(engine, copy, (view,), dtype, view.shape) for view in views]


@lru_cache(maxsize=1024)
def parcels_for(dtypes: Sequence[DType], shapes: Sequence[Shape], gpu: bool) -> tuple[Parcel, ...]:
    """Arrays with no elements are in none."""
    groups: dict[object, list[int]] = {}
    for number, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=True)):
        if nbytes := math.prod(shape) * dtype.itemsize:
            is_large = nbytes >= (LARGE_ON_A_GPU if gpu else LARGE_ON_A_CPU)
            groups.setdefault(number if is_large else dtype.name, []).append(number)
    return tuple(Parcel(dtypes[each[0]], each, [shapes[n] for n in each]) for each in groups.values())
