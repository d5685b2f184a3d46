"""Going between a leading axis and the members of a batch, which `_fusion/members.py` describes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from fusile._core import taping, views
from fusile._core.array import Array, own
from fusile._core.elementwise import converted
from fusile._fusion import members
from fusile._fusion.evaluation import pending_copy
from fusile._fusion.graph import Value, View, as_view, base_of
from fusile._fusion.members import Batch, Batches


def batches_of(arrays: Iterable[Array]) -> Batches:
    return members.batches_of([x._value for x in arrays])


def batches_in(x: Array) -> Batches:
    return base_of(x._value).batches or members.NONE


def is_member(x: Array) -> bool:
    return base_of(x._value).batches is not None


def split(x: Array, batch: Batch) -> Array:
    """The members of the batch, which lie along the first axis of `x`."""
    whole, others = x._value, batches_in(x)
    batches = others | {batch}
    if others:
        whole = members.in_whole(whole, others, x.ndim)
        whole = _moved(whole, len(others), members.in_order(batches).index(batch))
    result = own(members.member(pending_copy(whole), batches), True)
    if taping.is_tracked(x):
        taping.record(result, [x], partial(_pull_split, batch), taping.Need.MEMBERS)
    return result


def joined(x: Array, batch: Batch) -> Array:
    """The members of the batch along a new first axis. They are all alike if `x` is not of that batch."""
    batches = batches_in(x)
    if batch not in batches:
        return converted(views.as_mutable(x), x.dtype, (batch.size, *x.shape))
    whole = members.in_whole(x._value, batches, x.ndim)
    if len(batches) == 1:
        result = own(pending_copy(whole))
    else:
        whole = pending_copy(_moved(whole, members.in_order(batches).index(batch), len(batches) - 1))
        result = own(members.member(whole, batches - {batch}))
    if taping.is_tracked(x):
        taping.record(result, [x], partial(_pull_joined, batch))
    return result


def spread(x: Array, batches: Batches) -> Array:
    """`x` as a member of all those batches."""
    for batch in batches - batches_in(x):
        x = split(joined(x, batch), batch)
    return x


def _pull_split(batch: Batch, g: Array, wanted: object) -> list[Array]:
    return [joined(g, batch)]


def _pull_joined(batch: Batch, g: Array, wanted: object) -> list[Array]:
    return [split(g, batch)]


def _moved(value: Value, source: int, place: int) -> Value:
    if source == place:
        return value
    view = as_view(value)
    shape, strides = list(view.shape), list(view.strides)
    for numbers in shape, strides:
        numbers.insert(place, numbers.pop(source))
    return View(view.base, tuple(shape), tuple(strides), view.offset)
