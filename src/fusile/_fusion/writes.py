"""Changing memory. A write is submitted at once, after whatever still expects the old contents."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Collection
from typing import TypeVar

from fusile._errors import CompileError, OutOfMemoryError
from fusile._fusion import boundary, plan
from fusile._fusion.evaluation import evaluate, evaluate_unasked
from fusile._fusion.graph import Constant, Node, Operand, Value, View, base_of, lock, stored
from fusile._fusion.layout import Shape, span
from fusile._fusion.operations import ElementOp, Failure, Procedure, Sibling, Special, cast
from fusile._native import ALIGNMENT_BITS, Flat, any_overlap, flatten, written_nodes
from fusile._runtime import Memory, faults, recorder

T = TypeVar("T")

_exposed: weakref.WeakSet[Node] = weakref.WeakSet()


def write(target: View, value: Value | Constant) -> None:
    """`target[...] = value`, which broadcasts and converts. The target's elements are distinct."""
    if 0 in target.shape:
        return
    base, engine = target.base, target.engine
    whole = math.prod(target.shape) == math.prod(base.shape)
    with lock:
        if boundary.active:
            boundary.touch([value])
            boundary.note_write(base)
        if not whole or (isinstance(base.op, Procedure | Sibling) and base.readers):  # it needs memory anyway
            evaluate([base])
        if base.exposed:
            _save_readers_of_aliases(base)
            value = _apart(base, value)
        if value is base or (isinstance(value, View) and value.base is base):
            # If the two overlap, the planner needs a node that it can store first.
            value = Node(engine, cast(value.dtype), (value,), value.dtype, value.shape)

        # The value need not be saved if only this write wants it, nor if it is about to equal the target:
        # in `x[...] = x * 2` the caller still holds the product, which can then be read from x.
        last_use = isinstance(value, Node) and not value.readers
        if isinstance(value, Node) and value.held:
            last_use &= (value.dtype, value.shape) == (target.dtype, target.shape) and not value.author
        stale = _save_readers(base, value if last_use else None)

        base.note_write()
        destination = target
        if base.memory is None:  # its old value is inlined where it is read, and never stored
            base.seen = 0
            fresh = stored(
                engine.allocate(math.prod(base.shape) * base.dtype.itemsize), base.dtype, base.shape
            )
            destination = View(fresh, target.shape, target.strides, target.offset)
        flat = _rooted(destination.base, Special.WRITE, (destination, value), target.shape)
        try:
            plan.run(flat, _overlaps(flat, destination, whole))
            if destination is not target:
                assert destination.base.memory is not None
                base.settle(destination.base.memory)
        finally:  # whatever is raised after the launch, the value's operands have changed
            written = flat.launched and base.memory is destination.base.memory
            if written and stale and stale.memory is None and stale.held:
                stale.define(cast(stale.dtype), (target,), True)
                if base.exposed:
                    evaluate([stale])


def apply_effect(target: Node, operation: ElementOp, args: tuple[Operand, ...], shape: Shape) -> None:
    """Runs `operation` once at each position of `shape`. It may change `target`, through a `Table` of it.

    No other operand may be the target or a view of it. Expressions that read it, such as a copy, run first.
    """
    if 0 in shape:
        return
    with lock:
        writable(target)
        if target.exposed:
            args = tuple(_apart(target, arg) for arg in args)
        plan.run(_rooted(target, operation, args, shape), plan.Writing())


def writable(node: Node) -> Memory:
    """The memory of `node`, which no pending expression reads any more."""
    with lock:
        if boundary.active:
            boundary.note_write(node)
        evaluate([node])
        _save_readers(node)
        if node.exposed:
            _save_readers_of_aliases(node)
        node.note_write()
    assert node.memory is not None
    return node.memory


def expose(node: Node) -> Memory:
    """Like `writable`, for foreign code that may write at any time: later readers run at their line."""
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


def _rooted(target: Node, op: object, args: tuple[Operand, ...], shape: Shape) -> Flat:
    if boundary.active:
        boundary.touch(args)
    root = Node(target.engine, op, (), target.dtype, shape)
    root.define(op, args, False)  # not as a reader of them, or a later write might run it again
    flat = flatten([root])
    assert flat is not None
    return flat


def _save_readers(node: Node, spare: object = None) -> Node | None:
    """Evaluates the nearest readers that somebody holds; those in between go when they do.

    Gives `spare` back if it is a reader and was left pending.
    """
    found = dict.fromkeys(node.readers)
    if not found:
        return None
    held: list[Node] = []
    queue = list(found)
    for reader in queue:
        above = [] if reader.held else reader.readers
        if not above and reader is not spare and (not reader.recorded or boundary.is_mine(reader)):
            held.append(reader)
        queue += [n for n in dict.fromkeys(above) if n not in found]
        found.update(dict.fromkeys(above))
    try:
        evaluate_unasked(held)
    except (OutOfMemoryError, CompileError):
        for reader in held:
            _save_or_fail(reader)
    return spare if isinstance(spare, Node) and spare in found else None


def _save_readers_of_aliases(node: Node) -> None:
    """Other nodes may be on the same foreign memory. Only within a recording do they have readers."""
    for other in list(_exposed) if boundary.current() else ():
        if node.memory and other.memory and any_overlap([node.memory], [other.memory]):
            _save_readers(other)


def _save_or_fail(node: Node) -> None:
    """A reader that cannot be stored must not hold up the write. It gives up its operands for the error."""
    try:
        evaluate_unasked([node])
    except (OutOfMemoryError, CompileError) as error:
        _save_readers(node)  # such as its sum, which may well fit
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
                _save_readers(node)
                memory.mark = node.first_mark


faults.before_raising.append(_forgive)


def _overlaps(flat: Flat, target: View, whole: bool) -> plan.Writing:
    """How the graph's other uses of the target's node lie, which the key's offsets do not say."""
    base, high_bits = target.base, target.offset & ~ALIGNMENT_BITS
    first, last = span(target.shape, target.strides, target.offset)
    aligned, apart = [], []
    for number, item in enumerate(flat.items):
        if type(item) is View and item.base is base:
            low, high = span(item.shape, item.strides, item.offset)
            if high < first or low > last:
                apart.append(number)
            elif item.offset & ~ALIGNMENT_BITS == high_bits:
                aligned.append(number)
        elif item is base and high_bits == 0:
            aligned.append(number)
    return plan.Writing(whole, tuple(aligned), tuple(apart))
