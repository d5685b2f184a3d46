"""The positions of the elements that are not zero. Their number is read back between two primitives."""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile._algorithms import compaction
from fusile._algorithms.groups import position_type
from fusile._core import filling, taping, transfer
from fusile._core.array import Array, own
from fusile._core.elementwise import converted
from fusile._core.primitive import Primitive, Result, bind
from fusile._fusion.evaluation import evaluate, locate
from fusile._fusion.graph import as_view, lock, stored
from fusile._fusion.layout import is_contiguous
from fusile._fusion.procedures import launch_algorithm, procedure
from fusile._runtime import Memory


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
    return own(node)


def _infer_compact(mask: Array, ends: Array, count: int) -> Result:
    return Result((count,), ends.dtype)


def _lower_compact(result: Result, mask: Array, ends: Array, count: int) -> Array:
    """It runs at its line. In a plan's key, every new count would cost a plan."""
    with lock:
        source, counts = _dense_memory(mask), _dense_memory(ends)
        positions = compaction.true_positions(source, mask.size, counts, count)
    return own(stored(positions, result.dtype, result.shape))


_count = Primitive("count of each tile", _infer_count, _lower_count)
_compact = Primitive("nonzero", _infer_compact, _lower_compact)


def _dense_memory(x: Array) -> Memory:
    """Memory that begins with the elements of `x` in C order, for reading."""
    (view,) = locate([x._value]) if x._base is None else [as_view(x._value)]
    if view.offset or not is_contiguous(view.shape, view.strides):
        view = as_view((x if x._base is None else taping.detached(x))._value)
    evaluate([view.base])
    assert view.base.memory is not None
    return view.base.memory
