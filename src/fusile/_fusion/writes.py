"""Changing memory. A write is launched at once, after whatever still expects the old contents.

`write(target, value)` is `target[...] = value`, for a view whose elements are distinct. It broadcasts and
converts. It is in `_native/graph/writes.c`, and comes here for what is unusual.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Collection
from typing import TypeVar

from fusile._errors import CompileError, OutOfMemoryError
from fusile._fusion import boundary, members
from fusile._fusion.evaluation import evaluate, evaluate_unasked
from fusile._fusion.graph import Constant, Node, Operand, Value, View, as_view, base_of, lock
from fusile._fusion.layout import Shape
from fusile._fusion.operations import ElementOp, Failure, cast
from fusile._native import any_overlap, run_effect, save_readers, write, written_nodes
from fusile._runtime import Memory, faults, recorder

__all__ = ["all_writable", "apply_effect", "expose", "writable", "write"]

T = TypeVar("T")

_exposed: weakref.WeakSet[Node] = weakref.WeakSet()


def prepare_write(base: Node, value: T) -> T | Node:
    """Called within a recording, and for memory that foreign code can write. Gives the value to write."""
    boundary.touch([value])
    boundary.note_write(base)
    if not base.exposed:
        return value
    _save_readers_of_aliases(base)
    return _apart(base, value)


def write_members(target: View, value: Value | Constant) -> None:
    """Called where either is a member of a batch."""
    with lock:
        members.admit(target.base, members.batches_of([value]))
        batches, rank = target.base.batches, len(target.shape)
        whole = value if isinstance(value, Constant) else members.in_whole(value, batches, rank)
        write(as_view(members.in_whole(target, batches, rank)), whole)


def apply_effect(target: Node, operation: ElementOp, args: tuple[Operand, ...], shape: Shape) -> None:
    """Runs `operation` once at each position of `shape`. It may change `target`, through a `Table` of it.

    No other operand may be the target or a view of it. Expressions that read it, such as a copy, run first.
    """
    if 0 not in shape:
        target.engine.perform(run_effect, (operation,), target, shape, *args)


def prepare_effect(
    operation: ElementOp, target: Node, shape: Shape, args: tuple[Operand, ...]
) -> tuple[Operand, ...] | None:
    """Called as `prepare_write` is, and for members. Gives the operands, or None if it has done it all."""
    if batches := members.batches_of([target, *args]):
        members.admit(target, batches)
        operation, args = members.over_wholes(operation, args, batches, len(shape))
        apply_effect(target.whole._value, operation, args, members.sizes_of(batches) + shape)
        return None
    writable(target)
    if not target.exposed:
        return args
    # A recipe leaves readers of foreign memory pending, and that memory may be the target's too.
    evaluate([base_of(arg) for arg in args if isinstance(arg, Node | View)])
    return tuple(_apart(target, arg) for arg in args)


def writable(node: Node) -> Memory:
    """The memory of `node`, which no pending expression reads any more."""
    members.refuse(node, "writing to raw memory", "Do that outside the function.")
    with lock:
        if boundary.active:
            boundary.note_write(node)
        evaluate([node])
        save_readers(node)
        if node.exposed:
            _save_readers_of_aliases(node)
        node.note_write()
    assert node.memory is not None
    return node.memory


def all_writable(nodes: list[Node]) -> None:
    """`writable` for each, at a fraction of the cost. The caller holds the lock."""
    evaluate(nodes)
    for node in nodes:
        if boundary.active or node.exposed or node.batches:
            writable(node)
        else:
            save_readers(node)
            node.note_write()


def expose(node: Node) -> Memory:
    """Like `writable`, for foreign code that may write at any time: later readers run at their line."""
    members.refuse(node, "another library", "Do that outside the function.")
    with lock:
        memory = writable(node)
        node.exposed = True
        _exposed.add(node)
    return memory


def _apart(target: Node, operand: T) -> T | Node:
    """The operand, or a copy of it if foreign code has given it memory that may be the target's too."""
    if not isinstance(operand, Node | View) or (source := base_of(operand)) is target or not source.exposed:
        return operand
    apart = Node(operand.engine, cast(operand.dtype), (operand,), operand.dtype, operand.shape)
    evaluate([apart])
    return apart


def save_carefully(readers: list[Node]) -> None:
    """Called before a write, for readers that are recorded, can fault or have failed."""
    readers = [reader for reader in readers if not reader.recorded or boundary.is_mine(reader)]
    try:
        evaluate_unasked(readers)
    except (OutOfMemoryError, CompileError):
        for reader in readers:
            _save_or_fail(reader)


def _save_readers_of_aliases(node: Node) -> None:
    """Other nodes may be on the same foreign memory. Only within a recording do they have readers."""
    for other in list(_exposed) if boundary.current() else ():
        if node.memory and other.memory and any_overlap([node.memory], [other.memory]):
            save_readers(other)


def _save_or_fail(node: Node) -> None:
    """A reader that cannot be stored must not hold up the write. It gives up its operands for the error."""
    try:
        evaluate_unasked([node])
    except (OutOfMemoryError, CompileError) as error:
        save_readers(node)  # such as its sum, which may well fit
        node.define(Failure(copy.copy(error)), (Constant(0, node.dtype),), False)


def _forgive(raised: Collection[faults.Fault]) -> None:
    """Once an error has been raised, the arrays that it spoiled in place can be read again.

    They are a program's state, which it could not even save otherwise. What was computed from them meanwhile
    stays spoiled, whether it has run yet or not.
    """
    with lock, recorder.recording(None):
        for node in written_nodes():
            memory = node.memory
            if memory and memory.mark and memory.mark.fault in raised:
                save_readers(node)
                memory.mark = node.first_mark


faults.before_raising.append(_forgive)
