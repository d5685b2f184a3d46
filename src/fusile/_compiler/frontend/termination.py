"""Recognizes `while` loops that are sure to end.

A compiler has to be kept from dropping any other, which costs an instruction in each iteration.
"""

from __future__ import annotations

import ast
from collections import Counter

#: How a counter must move to make a comparison false, if it stands on the left and if on the right.
_STEPS: dict[type, tuple[type, type]] = {
    ast.Lt: (ast.Add, ast.Sub),
    ast.LtE: (ast.Add, ast.Sub),
    ast.Gt: (ast.Sub, ast.Add),
    ast.GtE: (ast.Sub, ast.Add),
}


def counters(loop: ast.While) -> list[str]:
    """The variables that every iteration moves one step towards a fixed bound in the loop's test."""
    inner = list(ast.walk(loop))
    if any(isinstance(node, ast.Continue) for node in inner):
        return []
    stores = Counter(node.id for node in inner if isinstance(node, ast.Name) and type(node.ctx) is ast.Store)

    def is_fixed(bound: ast.expr) -> bool:
        return isinstance(bound, ast.Constant) or (isinstance(bound, ast.Name) and not stores[bound.id])

    steps = {}
    for statement in loop.body:
        match statement:
            case ast.AugAssign(ast.Name(name), op, ast.Constant(int(size))) if size and stores[name] == 1:
                steps[name] = type(op)

    found = []
    is_conjunction = isinstance(loop.test, ast.BoolOp) and isinstance(loop.test.op, ast.And)
    for test in ast.iter_child_nodes(loop.test) if is_conjunction else [loop.test]:
        match test:
            case ast.Compare(left, [relation], [right]) if type(relation) in _STEPS:
                for side, bound, step in zip(
                    (left, right), (right, left), _STEPS[type(relation)], strict=True
                ):
                    if isinstance(side, ast.Name) and steps.get(side.id) is step and is_fixed(bound):
                        found.append(side.id)
    return found
