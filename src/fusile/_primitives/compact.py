"""The positions of the elements that are not zero. The result's shape has to be read back first."""

from __future__ import annotations

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms import compaction
from fusile._algorithms.groups import position_type
from fusile._core import filling, transfer
from fusile._core.array import Array, own
from fusile._core.elementwise import converted
from fusile._core.primitive import Primitive, Result, bind
from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import lock, stored
from fusile._fusion.procedures import dense_node
from fusile._native import bytes_at_hand
from fusile._runtime import Memory, implicit_transfer, profiling

#: In its own memory, the host searches this many elements sooner than it could launch the kernels and wait.
_FEW = 1 << 17


def true_positions(x: Array, what: str) -> Array:
    """In C order, in as narrow a dtype as will do. `what` names the caller, for `fs.forbid_transfers`."""
    if not x.size:
        return filling.empty(x._value.engine, (0,), position_type(0))
    implicit_transfer(what)
    engine = x._value.engine
    if engine.backend.host_memory and x.size <= _FEW and not profiling.active:
        flags = bytes_at_hand(x)
        host = transfer.peek(x, what) if flags is None else np.frombuffer(flags, x.dtype)
        positions = host.ravel().nonzero()[0].astype(dt.int32)
        return own(stored(engine.upload(positions), dt.int32, positions.shape))
    mask = converted(x, dt.bool_)  # a copy keeps what was counted from other threads' writes
    with lock:
        ends = compaction.count_tiles(_launched(mask), mask.size)
    return bind(_compact, mask, ends=ends, count=compaction.total(ends, mask.size))


def _launched(mask: Array) -> Memory:
    node = dense_node(mask._value)
    evaluate([node])
    assert node.memory is not None
    return node.memory


def _infer(mask: Array, ends: Memory, count: int) -> Result:
    return Result((count,), position_type(mask.size))


def _lower(result: Result, mask: Array, ends: Memory, count: int) -> Array:
    """It runs at its line. In a plan's key, every new count would cost a plan."""
    with lock:
        positions = compaction.true_positions(_launched(mask), mask.size, ends, count)
    return own(stored(positions, result.dtype, result.shape))


_compact = Primitive("nonzero", _infer, _lower)
