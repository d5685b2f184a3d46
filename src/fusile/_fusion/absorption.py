"""A procedure that runs in one kernel with a neighbour: the nest that gives an operand, or one that reads it.

The planner finds such pairs. The procedure says whether it has a kernel for them, and whether that pays.
"""

from __future__ import annotations

from typing import NamedTuple

from fusile._fusion.flat import Entry
from fusile._fusion.layout import Layout
from fusile._fusion.nest import Nest
from fusile._runtime import Engine


class Pair(NamedTuple):
    """What `Procedure.absorbs_reader` and `Procedure.absorbs_source` are asked about. Arrays are slots."""

    engine: Engine
    nest: Nest
    result: int
    operands: list[int]
    layouts: list[Layout]
    is_kept: bool  #: the result is to be stored, whatever the nest does with it

    @staticmethod
    def of(engine: Engine, nest: Nest, procedure: Entry, is_kept: bool) -> Pair:
        slots = [arg.source.number for arg in procedure.args]
        layouts = [(arg.shape, arg.strides, arg.offset) for arg in procedure.args]
        return Pair(engine, nest, procedure.number, slots, layouts, is_kept)
