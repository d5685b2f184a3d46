"""Giving up the memory of a function's intermediate results, which are computed again if they are read.

While the function runs, each node that it makes gets a pending *twin*: the same operation on the twins of
its operands. Afterwards a stored node that only other nodes or a tape still need becomes a copy of its twin.
No Python runs again, so nothing that the function read can have changed, and none of its effects repeat.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import Node, Table, Value, View, base_of, lock
from fusile._fusion.layout import c_strides
from fusile._fusion.operations import Procedure, Sibling, Special, cast
from fusile._native import own
from fusile._runtime.interrupts import scoped

#: A longer chain of twins starts over from a result that is kept. Freeing a chain takes stack for each link.
DEEPEST = 512


class _Twin(NamedTuple):
    value: Value  #: a view only for memory in another order, see `follow`
    writes: int  #: of the original. After one more, the twin has an older value
    depth: int = 0
    owner: object = None


class Twins:
    def __init__(self) -> None:
        self._twins: weakref.WeakKeyDictionary[Node, _Twin] = weakref.WeakKeyDictionary()
        self._snapshots: weakref.WeakKeyDictionary[Node, _Twin] = weakref.WeakKeyDictionary()
        self._is_busy = False

    def add(self, node: Node) -> None:
        if self._is_busy or not self._can_repeat(node):
            return
        args, depth, reads_memory = list(node.args), 0, isinstance(node.op, Procedure | Sibling)
        with lock:
            try:
                self._is_busy = True
                for place, arg in enumerate(args):
                    if isinstance(arg, Node | View):
                        twin = self._source(base_of(arg), reads_memory)
                        args[place], depth = _like(arg, twin.value), max(depth, twin.depth)
                made = Node(node.engine, node.op, tuple(args), node.dtype, node.shape)
                # A write runs the nearest readers that are held, and leaves those in between out of date.
                reads_original = reads_memory or Table in map(type, args)
                self._twins[node] = _Twin(made, 0, depth + 1, own(made) if reads_original else None)
            finally:
                self._is_busy = False

    def _can_repeat(self, node: Node) -> bool:
        if type(node.op) is Procedure:
            return not node.op.overwrites
        if type(node.op) is Sibling:
            return node.args[0] in self._twins
        if any(type(arg) is Table and arg.base.exposed for arg in node.args):
            return False
        return node.op not in (Special.STORED, Special.MEMBER) and 0 not in node.shape

    def _source(self, node: Node, reads_memory: bool) -> _Twin:
        twin = self._twins.get(node)
        if twin and twin.writes == node.writes and (reads_memory or twin.depth < DEEPEST):
            return twin
        if reads_memory and not node.exposed:
            return _Twin(node, node.writes)
        # A write then runs this copy, and not all the twins.
        twin = self._snapshots.get(node)
        if node.exposed or not twin or twin.writes != node.writes:
            self._twins.pop(node, None)
            copy = _copy(node)
            twin = self._snapshots[node] = _Twin(copy, node.writes, 0, own(copy))
            if node.exposed:
                evaluate([copy])
        return twin

    def follow(self, node: Node) -> None:
        """The node has become a copy of memory in another order, so that is the memory to give up."""
        (view,), twin = node.args, self._twins.get(node)
        assert type(view) is View
        if not twin or twin.writes != node.writes or type(twin.value) is not Node:
            self._twins.pop(view.base, None)  # it would be computed from the node, and so from itself
        elif view.base not in self._twins:
            axes = zip(node.shape, view.strides, c_strides(node.shape), strict=True)
            in_twin = {in_memory: step for extent, in_memory, step in axes if extent > 1}
            strides = tuple([in_twin.get(step, 0) for step in c_strides(view.base.shape)])
            turned = View(twin.value, view.base.shape, strides, 0)
            self._twins[view.base] = _Twin(turned, 0, twin.depth + 1, twin.owner)

    def give_up_memory(self) -> None:
        with lock:
            for node, twin in list(self._twins.items()):
                if node.memory is not None and not (node.held or node.writes or _is_table(node)):
                    node.unsettle(cast(node.dtype), (twin.value,))


def _is_table(node: Node) -> bool:
    return any(type(arg) is Table and arg.base is node for reader in node.readers for arg in reader.args)


def _copy(value: Value) -> Node:
    return Node(value.engine, cast(value.dtype), (value,), value.dtype, value.shape)


def _like(value: Value, twin: Value) -> Value:
    base = twin if isinstance(twin, Node) else _copy(twin)
    return View(base, value.shape, value.strides, value.offset) if isinstance(value, View) else base


#: By thread, the innermost. What an inner function has made is to an outer one like an argument.
active: dict[int, Twins] = {}


def make_twin(node: Node) -> None:
    if twins := active.get(threading.get_ident()):
        twins.add(node)


def note_reordered(node: Node) -> None:
    if twins := active.get(threading.get_ident()):
        twins.follow(node)


@scoped
def twinning() -> Iterator[Twins]:
    thread = threading.get_ident()
    outer = active.get(thread)
    try:
        twins = active[thread] = Twins()
        yield twins
    finally:
        if outer:
            active[thread] = outer
        else:
            active.pop(thread, None)
