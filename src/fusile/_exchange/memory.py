"""Arrays on another library's memory, and their memory for another library.

Either way the node is exposed, so nothing pending ever reads it, and its memory is shared, so every use is
ordered with foreign code's. That also keeps two arrays on the same memory in step.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusile._core import filling, taping, transfer
from fusile._core.array import SCALARS, Array, Mode, own, window
from fusile._dtypes import DType
from fusile._fusion import writes
from fusile._fusion.graph import as_view, stored
from fusile._fusion.layout import Shape, c_strides, is_contiguous, span
from fusile._runtime import Engine, sharing

#: Kernels take it that a buffer starts at a multiple of this.
ALIGNMENT = 16


class Region(NamedTuple):
    """Where an array's elements lie. Strides count elements."""

    address: int
    dtype: DType
    shape: Shape
    strides: Shape
    read_only: bool


def is_read_only(x: Array) -> bool:
    return x._mode not in (Mode.WRITABLE, *SCALARS)


def lend(x: Array, what: str, stream: int | None) -> Region:
    """The region stays valid while `x` lives, and is ready for work on the consumer's CUDA `stream`."""
    taping.refuse_tracked(x, what)
    view = as_view(x._value)
    memory = writes.expose(view.base)
    address = memory.address + view.offset * x.itemsize
    sharing.hand_over(memory, view.base, stream)
    return Region(address if x.size else 0, x.dtype, x.shape, view.strides, is_read_only(x))


def borrow(engine: Engine, region: Region, owner: object, stream: int | None, may_copy: bool) -> Array:
    """An array on memory that `owner` keeps alive, and that its producer may be writing on `stream`."""
    address, dtype, shape, strides, read_only = region
    if 0 in shape:
        return filling.empty(engine, shape, dtype)
    size = dtype.itemsize
    low, high = span(shape, strides, 0)
    if address % size:
        if not (may_copy and engine.backend.host_memory):
            raise BufferError(
                f"cannot share {dtype} at {address:#x}, which is not a multiple of {size}. Copy it first."
            )
        raw = engine.backend.adopt(address + low * size, (high - low + 1) * size)
        host = np.ndarray(shape, dtype, raw, -low * size, [stride * size for stride in strides])
        return transfer.upload(host, engine)

    offset = (address + low * size) % ALIGNMENT // size - low
    count = offset + high + 1
    memory = engine.adopt(address - offset * size, count * size, owner)
    sharing.take_over(memory, stream)
    whole = not offset and is_contiguous(shape, strides)
    node = stored(memory, dtype, shape if whole else (count,))
    writes.expose(node)
    x = own(node)
    if read_only:
        x._mode = Mode.READ_ONLY
    if whole:
        return x
    return window(x, shape, strides, offset, Mode.OVERLAPPING if _may_overlap(shape, strides) else None)


def strides_or_dense(shape: Shape, strides: Shape | None) -> Shape:
    """Producers leave out the strides of C order, and put anything in those of an axis of length 1."""
    dense = c_strides(shape)
    return tuple(b if n == 1 else a for n, a, b in zip(shape, strides or dense, dense, strict=True))


def _may_overlap(shape: Shape, strides: Shape) -> bool:
    reach = 0
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride <= reach:
            return True
        reach += (extent - 1) * stride
    return False
