"""The positions of the elements that are not zero. Their number is read back between two primitives."""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile._algorithms import compaction
from fusile._algorithms.groups import position_type
from fusile._core import filling, transfer
from fusile._core.array import Array, own
from fusile._core.elementwise import converted
from fusile._core.primitive import Primitive, Result, bind
from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import lock, stored
from fusile._fusion.procedures import dense_node, launch_algorithm, procedure


def true_positions(x: Array, what: str) -> Array:
    """In C order, in as narrow a dtype as will do. `what` names the caller, for `fs.forbid_transfers`."""
    if not x.size:
        return filling.empty(x._value.engine, (0,), position_type(0))
    mask = converted(x, dt.bool_)  # a copy keeps what was counted from other threads' writes
    ends = bind(_count, mask)
    return bind(_compact, mask, ends, count=transfer.peek(ends[-1:], what).item())


def _infer_count(mask: Array) -> Result:
    return Result((compaction.tile_count(mask.size),), position_type(mask.size))


def _lower_count(result: Result, mask: Array) -> Array:
    (node,) = procedure(launch_algorithm, [mask._value], [result], compaction.count_tiles, mask.size)
    evaluate([node])  # the host is about to wait for it
    return own(node)


def _infer_compact(mask: Array, ends: Array, count: int) -> Result:
    return Result((count,), ends.dtype)


def _lower_compact(result: Result, mask: Array, ends: Array, count: int) -> Array:
    """It runs at its line. In a plan's key, every new count would cost a plan."""
    with lock:
        source, counts = dense_node(mask._value), dense_node(ends._value)
        evaluate([source, counts])
        assert source.memory is not None and counts.memory is not None
        positions = compaction.true_positions(source.memory, mask.size, counts.memory, count)
    return own(stored(positions, result.dtype, result.shape))


_count = Primitive("count of each tile", _infer_count, _lower_count)
_compact = Primitive("nonzero", _infer_compact, _lower_compact)
