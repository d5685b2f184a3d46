"""Hides negated integers from NVIDIA's assembler, which has three faults with them in CUDA 13.0.

- It merges a negation into a signed minimum or maximum, and loses it when it joins two of those into one
  instruction: `max(-a, -b, -c)` gives `max(-a, b, -c)`.
- It negates 8 or 16 bits in a 32-bit register and takes the result to be in range: `-x` and `abs(x)` of
  -32768 go on as +32768.
- It takes an absolute value to be positive, though that of the least integer is not: `abs(x) % y` loses
  its sign.

The compiler before it makes negations out of other arithmetic, and maxima out of comparisons. So whatever
could turn into a negation passes through "conceal" before it is compared or widened. A plain negation does
so at once, so that no absolute value is made of it. "conceal" changes nothing, but neither compiler can see
through it.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusile import _dtypes as dt
from fusile._compiler import flow, ir

_ORDERINGS = ("min", "max", "lt", "le")
_SIGNED = (dt.int32, dt.int64)
_NARROW = (dt.int8, dt.int16, dt.uint16)

#: What these give does not depend on the bits above a narrow operand's own.
_WRAPPING = ("move", "select", "add", "sub", "mul", "neg", "not", "and", "or", "xor")


def concealed(body: Sequence[ir.Statement]) -> Sequence[ir.Statement]:
    """The same computation, with the primitive "conceal" wherever one of the faults could strike."""
    negated = _possibly_negated(ir.walk(body))

    def change(statement: ir.Statement) -> list[ir.Statement]:
        if type(statement) is not ir.Compute:
            return [statement]
        if statement.primitive in _WRAPPING:
            target = statement.target
            is_plain = target in negated and target.dtype.kind == "i" and _only_negates(statement)
            return [statement, ir.Compute(target, "conceal", (target,))] if is_plain else [statement]
        at_risk = _NARROW + _SIGNED if statement.primitive in _ORDERINGS else _NARROW
        copies = {x: ir.Register(x.dtype) for x in statement.args if x.dtype in at_risk and x in negated}
        hiding = [ir.Compute(copy, "conceal", (x,)) for x, copy in copies.items()]
        args = tuple(copies.get(x, x) for x in statement.args)
        return [*hiding, ir.Compute(statement.target, statement.primitive, args)] if copies else [statement]

    return flow.rewrite(body, change) if negated else body


def _possibly_negated(statements: Sequence[ir.Statement]) -> set[object]:
    """The registers computed from something with a minus sign, and the buffers that they are stored in."""
    flows: list[tuple[Sequence[object], Sequence[object]]] = []
    negated: set[object] = set()
    for statement in statements:
        if type(statement) is ir.Compute:
            if statement.target.dtype.kind in "iu" and statement.primitive not in _ORDERINGS:
                if _has_minus_sign(statement):
                    negated.add(statement.target)
                else:
                    flows.append((statement.args, (statement.target,)))
        elif type(statement) is ir.Store:  # a compiler passes the value straight on to a later load
            flows.append((statement.values, (statement.buffer,)))
        elif type(statement) is ir.Load and statement.buffer.written:
            flows.append(((statement.buffer,), statement.targets))
        elif type(statement) is ir.For:
            flows.append(((statement.start, statement.step), (statement.counter,)))
    known = 0
    while known < len(negated):  # a loop can carry a value back to an earlier statement
        known = len(negated)
        for sources, targets in flows:
            if any(type(source) is not ir.Literal and source in negated for source in sources):
                negated.update(targets)
    return negated


def _only_negates(compute: ir.Compute) -> bool:
    primitive, args = compute.primitive, compute.args
    literals = [x.value if type(x) is ir.Literal else None for x in args]
    return (
        primitive == "neg"
        or (primitive == "sub" and literals[0] == 0)
        or (primitive == "mul" and -1 in literals)
    )


def _has_minus_sign(compute: ir.Compute) -> bool:
    primitive, args = compute.primitive, compute.args
    if primitive in ("neg", "not") or (primitive == "sub" and type(args[1]) is ir.Register):
        return True
    if primitive == "add":  # `x + y == 0` becomes `x == -y`, which only the second fault gets wrong
        return compute.target.dtype in _NARROW and ir.Literal not in map(type, args)
    if primitive not in ("mul", "div", "xor", "select", "move"):
        return False
    literals = [_as_signed(x) for x in args if type(x) is ir.Literal and x.dtype.kind in "iu"]
    return -1 in literals or (primitive == "mul" and min(literals, default=0) < 0)


def _as_signed(literal: ir.Literal) -> int:
    half = 1 << 8 * literal.dtype.itemsize - 1
    return (int(literal.value) + half) % (2 * half) - half
