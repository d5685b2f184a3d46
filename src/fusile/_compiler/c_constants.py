"""Hides arithmetic on floating constants from NVIDIA's compiler, which has a fault with it in CUDA 13.0.

Where such arithmetic would raise a flag, as `0.0 / 0.0` does, the compiler keeps it as a constant expression,
and takes that to be equal to itself. So `x != x` is false for this NaN. A short reduction of `arange` is
unrolled into constants, and a user's kernel may spell them out. Their results pass through "conceal".
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fusile import _dtypes as dt
from fusile._compiler import flow, ir

_ARITHMETIC = ("add", "sub", "mul", "div")
_WORDS = {dt.float32: dt.int32, dt.float64: dt.int64}


def concealed(body: Sequence[ir.Statement]) -> Sequence[ir.Statement]:
    """The same computation, in which no arithmetic on constants alone gives a constant."""
    statements = ir.walk(body)
    constant = _possibly_constant(statements)

    def is_at_risk(statement: ir.Statement) -> bool:
        return (
            type(statement) is ir.Compute
            and statement.primitive in _ARITHMETIC
            and statement.target.dtype in _WORDS
            and constant.issuperset(flow.reads(statement))
        )

    def change(statement: ir.Statement) -> list[ir.Statement]:
        if not is_at_risk(statement):
            return [statement]
        (target,) = flow.writes(statement)
        bits = ir.Register(_WORDS[target.dtype])
        steps = (bits, "bitcast", target), (bits, "conceal", bits), (target, "bitcast", bits)
        return [statement, *[ir.Compute(result, primitive, (x,)) for result, primitive, x in steps]]

    return flow.rewrite(body, change) if any(map(is_at_risk, statements)) else body


def _possibly_constant(statements: Sequence[ir.Statement]) -> set[ir.Register]:
    """The registers that no argument, position or load goes into. A loop's counter may be unrolled."""
    computed: set[ir.Register] = set()
    varying: list[ir.Register] = []
    readers: dict[ir.Register, list[ir.Register]] = defaultdict(list)
    for statement in statements:
        if isinstance(statement, ir.Compute | ir.Call | ir.For):
            computed.update(targets := flow.writes(statement))
            for source in flow.reads(statement):
                readers[source] += targets
        else:
            varying += flow.writes(statement)
    varying += [source for source in readers if source not in computed]
    while varying:
        computed.discard(register := varying.pop())
        varying += readers.pop(register, ())
    return computed
