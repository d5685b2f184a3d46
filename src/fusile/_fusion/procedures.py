"""Adding procedures to the graph: work that launches its own kernels, or a routine of a library."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fusile._dtypes import DType
from fusile._fusion.evaluation import origin, pending, pending_copy
from fusile._fusion.graph import Node, Value, lock
from fusile._fusion.layout import Shape, is_contiguous
from fusile._fusion.operations import OperandWindow, Procedure, Sibling
from fusile._runtime import Engine, Memory
from fusile._runtime.protocol import NativeCall


def procedure(
    launch: Callable[..., Sequence[Memory]],
    operands: Sequence[Value],
    results: Sequence[tuple[Shape, DType, *tuple[object, ...]]],
    *params: Hashable,
    dense: bool = True,
    overwrites: bool = False,
    natively: Callable[..., NativeCall | None] | None = None,
    **absorbs: Callable[..., Any] | None,
) -> list[Node]:
    """The pending results of `launch(engine, *places, *params)`, which gives their memory.

    With `dense`, each operand's memory begins with its elements in C order. Otherwise it is read where it
    lies. The last result is not empty. With `overwrites`, a result may take over the memory of an operand
    that nothing else holds.
    """
    engine, (shape, dtype, *_), *others = operands[0].engine, *results
    with lock:  # no write may come between looking through a copy and becoming the reader of its source
        op, args = (
            Procedure(launch, params, natively, overwrites, **absorbs),
            tuple(map(dense_node, operands) if dense else operands),
        )
        # `pending` may run the graph, and by then it must have all the results.
        nodes = [(Node if others else pending)(engine, op, args, dtype, shape)]
        for number, (shape, dtype, *_) in enumerate(others, start=1):
            make = Node if number < len(others) else pending
            nodes.append(make(engine, Sibling(number), (nodes[0],), dtype, shape))
    return nodes


def dense_node(value: Value) -> Node:
    """A node that begins with the elements in C order. It may be the source of a copy, so only read it."""
    source, (shape, strides, offset) = origin(value)
    if not offset and is_contiguous(shape, strides):
        return source
    return value if type(value) is Node else pending_copy(value)


def launch_algorithm(
    engine: Engine, source: OperandWindow, algorithm: Callable[..., Memory], *params: Hashable
) -> list[Memory]:
    """The `launch` of a function from one dense operand's memory to that of one result."""
    return [algorithm(source.memory, *params)]
