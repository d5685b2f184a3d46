"""When pending nodes run: on demand, or when their graph has grown too large."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fusile import _dtypes as dt
from fusile._dtypes import DType
from fusile._fusion import boundary, plan
from fusile._fusion.flat import Flat, is_copy
from fusile._fusion.graph import WEIGHT_BYTES, Node, Operand, Value, View, as_view, lock, stored
from fusile._fusion.layout import Misfit, Shape, broadcast_strides, compose
from fusile._runtime import Engine

#: A weight counts shared nodes many times, so one above this only prompts an exact count.
HEAVY = 320

#: A graph runs once it has more items than this,
MOST_ITEMS = 160

#: or once the arrays that only it keeps alive pass this size, and three times the largest of them.
MOST_ORPHAN_BYTES = 64 << 20


class _Local(threading.local):
    defers_exposed = False


_local = _Local()


def pending(engine: Engine, op: Any, args: tuple[Operand, ...], dtype: DType, shape: Shape) -> Node:
    """A new node. Its operands broadcast to `shape`, unless `op` is a reduction."""
    if not engine.limits.float64:
        check_dtype(engine, dtype)
    if 0 in shape:
        return stored(engine.allocate(0), dtype, shape)
    node = Node(engine, op, args, dtype, shape)
    if node.weight > HEAVY:
        _bound(node)
    return node


def check_dtype(engine: Engine, dtype: DType) -> None:
    if dt.real_part(dtype) is dt.float64 and not engine.limits.float64:
        narrow = "complex64" if dtype is dt.complex128 else "float32"
        raise TypeError(
            f"{engine.device} has no {dtype} arithmetic. Pass dtype=fs.{narrow}, or use another device."
        )


def _bound(node: Node) -> None:
    with lock:
        flat = Flat([node])
        leaves = [item for item in flat.items if type(item) is Node and item.memory is not None]
        orphans = [leaf.nbytes for leaf in leaves if leaf.owner() is None]
        exposed = any(leaf.exposed for leaf in leaves)
        if (
            len(flat.items) > MOST_ITEMS
            or sum(orphans) > max(MOST_ORPHAN_BYTES, 3 * max(orphans, default=0))
            or (exposed and not _local.defers_exposed)
        ):
            # What the user holds at such a point is most likely the state of a loop.
            held = [n for n in flat.pending[1:] if n.shape == node.shape and n.owner() is not None]
            evaluate([node, *[n for n in held if not is_copy(n)]])
        elif not exposed:
            node.weight = len(flat.items) + sum(leaf.nbytes for leaf in leaves) // WEIGHT_BYTES


@contextmanager
def deferring_exposed() -> Iterator[None]:
    """Within it, memory that foreign code can write is read as lazily as any other."""
    before, _local.defers_exposed = _local.defers_exposed, True
    try:
        yield
    finally:
        _local.defers_exposed = before


def evaluate(nodes: Iterable[Node]) -> None:
    """Launches the pending ones on the current stream. Afterwards each has its memory."""
    with lock:
        roots = [node for node in dict.fromkeys(nodes) if node.memory is None]
        if boundary.active:
            boundary.touch(*roots)
            roots = [root for root in roots if root.memory is None]
        while roots:
            engine = roots[0].engine
            here = [root for root in roots if root.engine is engine]
            flat = Flat(here)
            plan.run(engine, flat, wanted_items(flat, len(here)))
            roots = [root for root in roots if root.memory is None]


def wanted_items(flat: Flat, roots: int) -> tuple[int, ...]:
    """The roots, and what would otherwise be computed over and over."""
    if not flat.repeated:
        return tuple(range(roots))
    numbers = flat.numbers
    return (
        *range(roots),
        *[numbers[n] for n in flat.repeated if numbers[n] >= roots and flat.worth_storing(n)],
    )


def locate(values: Sequence[Value]) -> list[View]:
    """Where each value can be read from memory, looking through pending copies.

    A result may therefore show another array's memory: it is for reading, and for now.
    """
    with lock:
        views = [through_copies(as_view(value)) for value in values]
        evaluate([view.base for view in views])
    return views


def through_copies(view: View) -> View:
    """The same elements, in the node that pending copies take them from."""
    if boundary.active:
        boundary.touch(view)
    while view.base.memory is None and is_copy(view.base):
        copy, (source,) = view.base, view.base.args
        assert isinstance(source, Node | View)
        if type(source) is Node and source.shape == copy.shape:
            view = View(source, view.shape, view.strides, view.offset)
            continue
        inner = as_view(source)
        spread = broadcast_strides(inner.shape, inner.strides, copy.shape)
        try:
            strides, offset = compose(view.shape, view.strides, view.offset, copy.shape, spread)
        except Misfit:
            break
        view = View(inner.base, view.shape, strides, offset + inner.offset)
    return view
