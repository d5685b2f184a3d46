"""What 32 neighbouring work-items of a group do together, with the same bits on every device.

A device whose warps are that wide has instructions for it. Others go through shared memory, so the whole
group must take part.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType

WIDTH = 32
_DISTANCES = 16, 8, 4, 2, 1


def shuffle(b: Builder, value: Scalar, item: Scalar, lane: Scalar) -> Scalar:
    """The value of a lane from 0 to 31. `item` is the work-item's number in its group."""
    if b.warp == WIDTH:
        return b.shuffle(value, lane.astype(dt.int32))
    cells = _cells(b, value.dtype)
    cells[item] = value
    b.barrier()
    found = cells[(item & -WIDTH) + lane]
    b.barrier()
    return found


def total(b: Builder, value: Scalar, item: Scalar) -> Scalar:
    return _combined(b, b.add, value.astype(dt.widened(value.dtype)), item)


def extreme(b: Builder, value: Scalar, item: Scalar, comparison: str) -> Scalar:
    """A NaN wins. The device's own `min` and `max` could choose either of two zeros."""
    found = _combined(b, lambda x, y: b.select(b.apply(comparison, x, y) | b.isnan(x), x, y), value, item)
    is_lopsided = b.warp == WIDTH and dt.kind(value.dtype) == "f"
    return b.shuffle(found, b.constant(0, dt.int32)) if is_lopsided else found


def ballot(b: Builder, flag: Scalar, item: Scalar) -> Scalar:
    """A uint32 with each lane's flag in the bit of its number."""
    if b.warp == WIDTH:
        b.add_statement(ir.Ballot(bits := ir.Register(dt.uint32), flag.operand))
        return Scalar(b, dt.uint32, bits)
    return _combined(b, b.bitwise_or, flag.astype(dt.uint32) << (item & WIDTH - 1).astype(dt.uint32), item)


def _combined(b: Builder, combine: Callable[[Scalar, Scalar], Scalar], value: Scalar, item: Scalar) -> Scalar:
    """Lanes 16 apart are combined first, then those 8 apart, and so on."""
    if b.warp == WIDTH:
        for distance in _DISTANCES:
            value = combine(value, b.shuffle(value, distance))
        return value
    # The results have cells of their own, so the next call need not wait for their readers.
    cells, result = _cells(b, value.dtype), _group_size(b) + (item >> 5)
    cells[item] = value
    b.barrier()
    with b.when(item & WIDTH - 1 == 0):
        values = [cells[item + lane] for lane in range(WIDTH)]
        for distance in _DISTANCES:
            values = [*map(combine, values[:distance], values[distance:])]
        cells[result] = values[0]
    b.barrier()
    return cells[result]


def _group_size(b: Builder) -> int:
    assert b.kernel.group is not None
    return math.prod(b.kernel.group)


def _cells(b: Builder, dtype: DType) -> Pointer:
    """All of a kernel's calls on one dtype share them."""
    name, size = f"lanes of {dtype}", _group_size(b)
    for buffer in b.kernel.scratch:
        if buffer.name == name:
            return Pointer(b, dtype, buffer)
    return b.shared(dtype, size + size // WIDTH, name)
