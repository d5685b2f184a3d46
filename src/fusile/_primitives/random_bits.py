"""One draw of random numbers, as a pending array that fuses like any elementwise op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fusile._algorithms.groups import position_type
from fusile._algorithms.philox import Sample
from fusile._core.array import Array, own
from fusile._core.primitive import Primitive, Result, bind
from fusile._fusion import members
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import Operand
from fusile._fusion.operations import Special


def draw(sample: Sample, words: Sequence[Operand], like: Result, *parameters: Array) -> Array:
    """`words` are the generator's key and the number of this draw. The parameters broadcast."""
    return bind(_draw, *parameters, sample=sample, words=words, like=like)


def _lower(result: Result, *parameters: Array, sample: Sample, words: Any, like: Result) -> Array:
    shape, dtype, engine = result
    assert engine is not None
    batches = members.within.batches  # each of their members draws numbers of its own
    whole = members.sizes_of(batches) + shape
    position = members.member(
        pending(engine, Special.IOTA, (), position_type(math.prod(whole)), whole), batches
    )
    operands = (*words, position, *[x._value for x in parameters])
    return own(pending(engine, sample, operands, dtype, shape), True)


_draw = Primitive("random draw", lambda *parameters, like, **others: like, _lower)
