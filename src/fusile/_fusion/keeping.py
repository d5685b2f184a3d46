"""What becomes of a large node that nobody has asked for, but that a later graph may want again.

If it takes more memory than what it is quickly computed from, it stays pending. Otherwise it is stored with
its axes in the order in which its operands lie, so that a network that is channels-last inside stays so. The
node then becomes a pending copy of that memory, and to its readers is in C order like any other.
"""

from __future__ import annotations

from collections.abc import Set
from operator import attrgetter

from fusile._fusion.flat import Entry, Purpose, rank_all
from fusile._fusion.layout import Shape, c_strides, memory_order, picked, strides_in_order
from fusile._fusion.operations import Procedure, Reduction, Sibling, Special, cast, check_of

#: With fewer elements a launch takes as long either way, and storing keeps graphs small.
LARGE = 1 << 18

#: The most instructions that it is worth repeating for each element.
CHEAP = 8

_by_rank = attrgetter("rank")


def kept(
    entries: list[Entry], roots: Set[Entry], spare: Set[Entry], purpose: Purpose
) -> dict[Entry, Shape | None]:
    """The entries to store, with strides for those that stand for a node in another order. It adds those."""
    found: dict[Entry, Shape | None] = dict.fromkeys(roots)
    # A procedure's operands are stored in any case, and it has been told that they are in C order.
    fixed = {arg.source for each in entries if isinstance(each.op, Procedure) for arg in each.args}
    for entry in sorted(spare, key=_by_rank):
        if entry in fixed or not (_is_large(entry) and _is_better_repeated(entry, found.keys())):
            found[entry] = None
    if purpose is not Purpose.ROOM:
        fixed |= roots
    free = [each for each in found if each not in fixed and _is_large(each)]
    if not free:
        return found
    orders: dict[Entry, Shape | None] = {}
    for entry in sorted(entries, key=_by_rank):
        orders[entry] = _natural_order(entry, orders)
    for entry in sorted(free, key=_by_rank):
        if order := orders[entry]:
            del found[entry]
            found[_reordered(entries, entry, order)] = strides_in_order(entry.shape, order)
    rank_all(entries)
    return found


def _is_large(entry: Entry) -> bool:
    return not _is_leaf(entry) and entry.size >= LARGE


def _is_leaf(entry: Entry) -> bool:
    """Whether it is in memory, in C order, by the time that it is read."""
    return entry.op is Special.STORED or isinstance(entry.op, Reduction | Procedure | Sibling)


def _is_better_repeated(entry: Entry, stored: Set[Entry]) -> bool:
    below, nbytes, cost = [entry], 0, 0
    for each in below:
        if _is_leaf(each) or each in stored:
            nbytes += each.size * each.dtype.itemsize
        elif not isinstance(each.op, Special):
            cost += each.op.cost or 1
            if cost > CHEAP or check_of(each.op) or any(arg.op is Special.TABLE for arg in each.args):
                return False
            below += {arg.source for arg in each.args}.difference(below)
    return nbytes < entry.size * entry.dtype.itemsize


def _natural_order(entry: Entry, orders: dict[Entry, Shape | None]) -> Shape | None:
    """That of its whole operands, or C order if they disagree. None if it has none."""
    if _is_leaf(entry):
        return ()
    if entry.op is Special.VIEW:
        return () if orders[entry.source] else memory_order(entry.shape, entry.strides)
    found = {orders[arg] for arg in entry.args if arg.shape == entry.shape} - {None}
    return () if len(found) > 1 else next(iter(found), None)


def _reordered(entries: list[Entry], entry: Entry, order: Shape) -> Entry:
    """Puts a transposed copy between an entry and its operation. That copy takes over the entry's number."""

    def add(op: object, shape: Shape, strides: Shape, *args: Entry) -> Entry:
        entries.append(Entry(len(entries), op, entry.dtype, shape, strides, 0, list(args)))
        return entries[-1]

    shape, turned = entry.shape, picked(entry.shape, order)
    computed = add(entry.op, shape, entry.strides, *entry.args)
    source = add(Special.VIEW, turned, picked(entry.strides, order), computed)
    copy = add(cast(entry.dtype), turned, c_strides(turned), source)
    entry.op, entry.args = cast(entry.dtype), [add(Special.VIEW, shape, strides_in_order(shape, order), copy)]
    entry.number, copy.number = copy.number, entry.number
    return copy
