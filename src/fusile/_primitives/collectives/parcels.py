"""How arrays travel: a large one in its own memory, and the small ones of each dtype in one buffer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

from fusile import _dtypes as dt
from fusile._algorithms.packing import pack, unpack
from fusile._dtypes import DType
from fusile._fusion.graph import Node, stored
from fusile._fusion.layout import Shape
from fusile._fusion.operations import OperandWindow
from fusile._fusion.procedures import procedure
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
        if len(self._shapes) == 1:
            return [stored(memory, self.dtype, rows + self._shapes[0])]
        results = [(rows + shape, self.dtype) for shape in self._shapes]
        whole = stored(memory, self.dtype, (*rows, self._width))
        return procedure(self._unpack, [whole], results, math.prod(rows))

    def _unpack(self, engine: Engine, whole: OperandWindow, rows: int) -> list[Memory]:
        return unpack(whole.memory, self._starts, self._lengths, self.dtype, rows, self._width)


@lru_cache(maxsize=1024)
def parcels_for(dtypes: Sequence[DType], shapes: Sequence[Shape], gpu: bool) -> tuple[Parcel, ...]:
    """Arrays with no elements are in none."""
    groups: dict[object, list[int]] = {}
    for number, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=True)):
        if nbytes := math.prod(shape) * dtype.itemsize:
            is_large = nbytes >= (LARGE_ON_A_GPU if gpu else LARGE_ON_A_CPU)
            groups.setdefault(number if is_large else dtype.name, []).append(number)
    return tuple(Parcel(dtypes[each[0]], each, [shapes[n] for n in each]) for each in groups.values())
