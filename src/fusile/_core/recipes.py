"""What `bind` remembers of a lowering, so that the next call like it builds the same nodes in C.

It remembers a chain: one node on all the operands, and then nodes that each read the one before.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from fusile._core.array import Array, Mode
from fusile._dtypes import DType
from fusile._fusion.graph import Node, View
from fusile._fusion.layout import Shape

MOST_RECIPES = 1024


class Recipe(NamedTuple):
    """`_native/graph/recipes.c` reads the fields by position."""

    windows: list[tuple[Shape, Shape]]  #: the shape and strides with which each operand's memory is read
    nodes: list[tuple[Any, DType, Shape]]
    is_scalar: bool


def remember(recipes: dict[Hashable, Recipe], key: Hashable, sources: Sequence[Any], result: Array) -> None:
    """A source is an operand's value, or the node and the offset at which that lies."""
    node: Any = result._value
    nodes: list[tuple[Any, DType, Shape]] = []
    while type(node) is Node and node.args:
        nodes.insert(0, (node.op, node.dtype, node.shape))
        args: Any = node.args
        if len(args) == len(sources) and all(map(_reads, args, sources)):
            if len(recipes) >= MOST_RECIPES:
                recipes.clear()
            windows = [(arg.shape, arg.strides) for arg in args if arg not in sources]
            recipes[key] = Recipe(windows, nodes, result._mode is Mode.SCALAR)
            return
        node = args[0] if len(args) == 1 else None


def _reads(arg: Any, source: Any) -> bool:
    if type(source) is tuple:
        return type(arg) is View and (arg.base, arg.offset) == source[:2]
    return arg is source
