"""Nodes that stand for every member of a batch, as the arrays within `fs.vmap` do.

A *member* node has the shape of one member, and never has memory. Its `whole` is an ordinary array, with one
more leading axis for each of its `batches`, oldest first. Whatever is asked of a member is at once done to
its whole. So the code above sees single members, and the planner a program that was batched by hand.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder
from fusile._fusion.evaluation import evaluate, pending, pending_check, pending_copy
from fusile._fusion.graph import Constant, Node, Operand, Table, Value, View, as_view, base_of, lock, stored
from fusile._fusion.layout import Shape, c_strides
from fusile._fusion.operations import Cast, ElementOp, Procedure, Reduction, Special, cast, check_of
from fusile._native import next_birth, own, protect_older, save_readers
from fusile._runtime.interrupts import scoped


@dataclass(frozen=True, eq=False)
class Batch:
    size: int
    birth: int  #: nodes with a higher one were made within it


Batches: TypeAlias = frozenset[Batch]

NONE: Batches = frozenset()


class _Local(threading.local):
    batches = NONE


#: Its `batches` are those of the calls of `vmap` that this thread is within.
within = _Local()

#: Those of all threads, since a function may hand its members to another.
opened: set[Batch] = set()


def around() -> Batches:
    """The batches whose members may be met here."""
    return within.batches | opened if opened else within.batches


@scoped
def new_batch(size: int) -> Iterator[Batch]:
    batch, before = Batch(size, next_birth()), within.batches
    try:
        opened.add(batch)
        within.batches = before | {batch}
        yield batch
    finally:
        within.batches = before
        opened.discard(batch)


@scoped
def entering(batches: Batches) -> Iterator[None]:
    before = within.batches
    try:
        within.batches = before | batches
        yield
    finally:
        within.batches = before


@scoped
def protecting_older_nodes() -> Iterator[None]:
    """Within it, this thread's writes to the nodes from before it raise."""
    before = protect_older(next_birth())
    try:
        yield
    finally:
        protect_older(before)


@lru_cache(maxsize=64)
def in_order(batches: Batches) -> list[Batch]:
    return sorted(batches, key=attrgetter("birth"))


@lru_cache(maxsize=64)
def sizes_of(batches: Batches) -> Shape:
    return tuple([batch.size for batch in in_order(batches)])


def batches_of(operands: Iterable[Operand]) -> Batches:
    found = NONE
    for operand in operands:
        if type(operand) is not Constant and (batches := base_of(operand).batches) and batches is not found:
            found = found | batches if found else batches
    return found


def refuse(node: Node, what: str, way_out: str) -> None:
    if node.batches:
        if not node.batches <= around():
            raise TypeError(
                f"{what} got an array that has escaped from fs.vmap. Return it from the function."
            )
        raise TypeError(f"{what} needs one array, but under fs.vmap this is one for each member. {way_out}")


def member(whole: Node, batches: Batches) -> Node:
    """One of `whole`, which nothing else may hold."""
    shape = whole.shape[len(batches) :]
    if not batches:
        return whole
    if 0 in shape:
        return pending(whole.engine, cast(whole.dtype), (Constant(0, whole.dtype),), whole.dtype, shape)
    node = Node(whole.engine, Special.MEMBER, (), whole.dtype, shape)
    node.become_member(batches, own(whole))
    return node


def in_whole(value: Value, batches: Batches, rank: int) -> Value:
    """Its elements in all members, to broadcast against the whole of a node of those batches and rank."""
    node = base_of(value)
    if not node.batches:
        return value
    whole = node.whole._value
    if value is node and node.batches == batches and len(node.shape) == rank:
        return whole
    view, (extents, steps) = as_view(value), _leading(node, batches, rank - len(value.shape))
    return View(whole, extents + view.shape, steps + view.strides, view.offset)


def _leading(node: Node, batches: Batches, gap: int) -> tuple[Shape, Shape]:
    """The extents and strides of the batches in its whole, followed by `gap` axes of length 1."""
    steps = dict(zip(in_order(node.batches), c_strides(node.whole.shape), strict=False))
    axes = [(each.size, steps[each]) if each in steps else (1, 0) for each in in_order(batches)]
    extents, strides = zip(*axes, *[(1, 0)] * gap, strict=True)
    return extents, strides


def make_member(node: Node, op: Any, args: tuple[Any, ...]) -> None:
    """Called for a new node that reads a member, where `_native/graph/members.c` has no quick way."""
    if type(op) is Procedure:
        raise NotImplementedError("fs.vmap has met a primitive that has no batching rule")
    batches = batches_of(args)
    if type(op) is Reduction:
        op = after_axes(op, len(batches))
        args = (in_whole(args[0], batches, len(args[0].shape)),)
    else:
        op, args = over_wholes(op, args, batches, len(node.shape))
    make = pending_check if check_of(op) else pending
    node.become_member(batches, own(make(node.engine, op, args, node.dtype, sizes_of(batches) + node.shape)))


@lru_cache(maxsize=256)
def after_axes(op: Reduction, count: int) -> Reduction:
    """The reduction of a whole, which has that many more axes in front."""
    return op._replace(axes=tuple([axis + count for axis in op.axes]))


def over_wholes(
    op: ElementOp, args: Sequence[Operand], batches: Batches, rank: int
) -> tuple[ElementOp, tuple[Operand, ...]]:
    """What does an op in all members at once."""
    operands, tables, starts = [], [], []
    for place, arg in enumerate(args):
        if type(arg) is Table and arg.base.batches:
            whole = arg.base.whole._value
            evaluate([whole])
            arg, start = Table(whole), _starts(arg.base, batches, rank)
            tables.append(place)
            starts.append(start)
        operands.append(in_whole(arg, batches, rank) if isinstance(arg, Node | View) else arg)
    return _InMembers(op, tuple(tables)) if tables else op, (*operands, *starts)


def _starts(node: Node, batches: Batches, rank: int) -> View:
    """Where each member begins in the whole."""
    size = max(math.prod(node.whole.shape), 1)
    positions = pending(node.engine, Special.IOTA, (), dt.int32 if size < 1 << 31 else dt.int64, (size,))
    return View(positions, *_leading(node, batches, rank), 0)


@dataclass(frozen=True)
class _InMembers:
    """An op whose tables at those places hold all members. Its last operands say where its own begin."""

    op: ElementOp
    tables: tuple[int, ...]

    name = property(attrgetter("op.name"))
    cost = property(attrgetter("op.cost"))
    check = property(lambda self: check_of(self.op))

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Any:
        given = list(operands[: -len(self.tables)])
        for place, start in zip(self.tables, operands[len(given) :], strict=True):
            given[place] = given[place].after(start)
        return self.op.emit(builder, given)


def admit(node: Node, batches: Batches) -> None:
    """Before a write that differs among those batches, gives each of their members a copy of the node."""
    missing = batches - (node.batches or NONE)
    if not missing:
        return
    if node.exposed or any(node.birth < batch.birth for batch in missing):
        raise ValueError(
            "under fs.vmap, each member would write its own values to one array from outside. "
            "Write to a copy that is made inside the function, and return that."
        )
    with lock:
        save_readers(node)
        if node.batches:
            batches = missing | node.batches
            old = in_whole(node, batches, len(node.shape))
        elif type(node.op) is Cast:
            old = Node(node.engine, node.op, node.args, node.dtype, node.shape)
        else:
            evaluate([node])
            assert node.memory is not None
            old = stored(node.memory, node.dtype, node.shape)
        whole = pending_copy(old, sizes_of(batches) + node.shape)
        node.become_member(batches, own(whole))
