"""Merges the elementwise nodes of a rehearsal that only one of them leads to, so that a repeat makes fewer.

Making a node, walking it for a key and freeing it are most of what a warm call costs. A plan takes the merged
node apart again, so the kernels are the same.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

from fusile._core.stand_ins import Call, Effect, Launch, Log
from fusile._fusion.graph import Node, Operand, Table, View, base_of
from fusile._fusion.operations import (
    Join,
    Merged,
    MergedStep,
    Procedure,
    Reduction,
    Sibling,
    Special,
    check_of,
)
from fusile._sizes import pinned

#: A graph is cut only between nodes, so each must be a small part of a kernel.
MOST_STEPS = 32


def definitions(
    log: Log, nodes: Collection[Node], kept: Iterable[Node]
) -> dict[Node, tuple[Any, tuple[Operand, ...]]]:
    """The op and the operands of each of the `nodes` that is still to be made. The `kept` ones are."""
    # What a node's readers merge into, if that is one node.
    heads: dict[Node, Node | None] = dict.fromkeys(kept)
    groups: dict[Node, list[Node]] = {}
    for entry in reversed(log):
        if isinstance(entry, Effect):  # nothing may be put off until after a write
            heads = dict.fromkeys(heads)
        if isinstance(entry, Launch | Call | Effect):
            operands = entry.nodes if isinstance(entry, Launch) else entry.operands
            heads |= dict.fromkeys(base_of(x) for x in operands if isinstance(x, Node | View | Table))
        elif entry in nodes:
            head, is_plain = heads.get(entry), _is_plain(entry)
            if not is_plain or head is None or len(groups[head]) == MOST_STEPS:
                head = entry
            groups.setdefault(head, []).append(entry)
            for arg in entry.args:
                if type(arg) is Node:
                    heads[arg] = head if is_plain and heads.get(arg, head) is head else None
                elif arg.base is not None:
                    heads[arg.base] = None
    return {head: _merged(group[::-1]) for head, group in groups.items()}


def _is_plain(node: Node) -> bool:
    is_elementwise = not isinstance(node.op, Special | Join | Reduction | Procedure | Sibling)
    return is_elementwise and not check_of(node.op) and Table not in map(type, node.args)


def _merged(group: Sequence[Node]) -> tuple[Any, tuple[Operand, ...]]:
    if len(group) == 1:
        return pinned(group[0].op), group[0].args
    operands = tuple(dict.fromkeys(arg for node in group for arg in node.args if arg not in group))
    places = {value: place for place, value in enumerate((*operands, *group))}
    steps: list[Any] = [
        MergedStep(pinned(x.op), x.dtype, tuple([places[arg] for arg in x.args])) for x in group
    ]
    return _shared(*steps), operands


@lru_cache(maxsize=4096)
def _shared(*steps: MergedStep) -> Merged:
    """Plans are found by the addresses of ops, so recipes for other sizes should have the same."""
    return Merged(steps)
