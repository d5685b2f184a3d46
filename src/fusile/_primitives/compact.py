"""The positions of the elements that are not zero. The result's shape has to be read back first."""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile._algorithms import compaction
from fusile._algorithms.groups import position_type
from fusile._core import borrowing, filling, transfer
from fusile._core.array import Array, own
from fusile._core.elementwise import converted
from fusile._core.host_data import Host
from fusile._core.primitive import Primitive, Result, bind
from fusile._fusion import members
from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import base_of, lock, stored
from fusile._fusion.procedures import dense_node
from fusile._runtime import Memory, implicit_transfer, profiling

#: In its own memory, the host searches this many elements sooner than it could launch the kernels and wait.
_FEW = 1 << 17


def true_positions(x: Array, what: str) -> Array:
    """In C order, as int32 or int64. `what` names the caller, for `fs.forbid_transfers`."""
    members.refuse(base_of(x._value), what, "The result's shape would depend on its data. Use fs.where.")
    if not x.size:
        return filling.empty(x._value.engine, (0,), position_type(0))
    implicit_transfer(what)
    engine = x._value.engine
    if engine.backend.host_memory and x.size <= _FEW and not profiling.active:
        if (found := borrowing.call_at_hand(_search, x)) is not None:
            return found
        positions = _search(transfer.peek(x, what))
        return own(stored(engine.upload(positions), dt.canonical(positions.dtype), positions.shape))
    return compacted(converted(x, dt.bool_))  # a copy keeps what was counted from other threads' writes


def compacted(mask: Array, count: int | None = None) -> Array:
    """`true_positions` of a mask that nobody writes. It reads nothing back if it is told their `count`."""
    if count == 0:
        return filling.empty(mask._value.engine, (0,), position_type(0))
    with lock:
        ends = compaction.count_tiles(_launched(mask), mask.size)
    return bind(_compact, mask, ends=ends, count=count or compaction.total(ends, mask.size))


def _search(flags: Host) -> Host:
    """Positions among several axes are yet to be divided, which is quicker in 32 bits."""
    return flags.nonzero()[0] if flags.ndim == 1 else flags.ravel().nonzero()[0].astype(dt.int32)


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
