"""What the code generators need to know about the flow of values. Nothing here changes its input."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from fusile._compiler import ir

Scope = ir.Block | ir.Loop | ir.For

_PURE = (ir.Compute, ir.Call, ir.Load, ir.Position)


def reads(statement: ir.Statement) -> list[ir.Register]:
    """The registers that a statement reads itself, apart from those that its body reads."""
    operands: Sequence[ir.Operand | str]
    match statement:
        case ir.Compute() | ir.Call():
            operands = statement.args
        case ir.Load():
            operands = (statement.index,)
        case ir.Store():
            operands = (statement.index, *statement.values)
        case ir.Atomic():
            operands = (statement.index, *statement.args)
        case ir.Shuffle():
            operands = (statement.value,)
        case ir.Print():
            operands = statement.pieces
        case ir.If():
            operands = (statement.condition,)
        case ir.For():
            operands = (statement.start, statement.stop, statement.step)
        case _:
            operands = ()
    return [operand for operand in operands if isinstance(operand, ir.Register)]


def writes(statement: ir.Statement) -> tuple[ir.Register, ...]:
    """The registers that a statement assigns itself."""
    match statement:
        case ir.Compute() | ir.Call() | ir.Position() | ir.Atomic() | ir.Shuffle():
            return (statement.target,)
        case ir.Load():
            return statement.targets
        case ir.For():
            return (statement.counter,)
    return ()


def definitions(body: Sequence[ir.Statement]) -> dict[ir.Register, list[ir.Statement]]:
    """The statements that assign each register."""
    found: dict[ir.Register, list[ir.Statement]] = {}
    for statement in ir.walk(body):
        for register in writes(statement):
            found.setdefault(register, []).append(statement)
    return found


def contains(body: Sequence[ir.Statement], *kinds: type) -> bool:
    return any(isinstance(statement, kinds) for statement in ir.walk(body))


def exposed(body: Sequence[ir.Statement], known: Iterable[ir.Register] = ()) -> list[ir.Register]:
    """The registers that are read with no earlier assignment in the same scope or an enclosing one.

    Every other register can be declared where it is assigned, and carries nothing into `body`.
    """
    found: dict[ir.Register, None] = {}

    def visit(statements: Sequence[ir.Statement], assigned: set[ir.Register]) -> None:
        for statement in statements:
            for register in reads(statement):
                if register not in assigned:
                    found[register] = None
            if isinstance(statement, ir.If):
                visit(statement.body, set(assigned))
                visit(statement.otherwise, set(assigned))
            elif isinstance(statement, Scope):
                visit(statement.body, assigned.union(writes(statement)))
            else:
                assigned.update(writes(statement))

    visit(body, set(known))
    return list(found)


def rewrite(
    body: Sequence[ir.Statement],
    change: Callable[[ir.Statement], Iterable[ir.Statement]],
    copies: dict[Scope, Scope] | None = None,
) -> list[ir.Statement]:
    """A copy in which every statement, inner ones first, is replaced by what `change` gives for it.

    `copies` redirects the `Leave`s of scopes that lie outside `body`.
    """
    copies = {} if copies is None else copies
    result: list[ir.Statement] = []
    for statement in body:
        if isinstance(statement, ir.If):
            branches = [rewrite(branch, change, copies) for branch in (statement.body, statement.otherwise)]
            statement = ir.If(statement.condition, *branches)
        elif isinstance(statement, Scope):
            copy = copies[statement] = replace(statement)
            copy.body = rewrite(statement.body, change, copies)
            statement = copy
        elif isinstance(statement, ir.Leave):
            statement = ir.Leave(copies.get(statement.scope, statement.scope))
        result += change(statement)
    return result


def pruned(body: Sequence[ir.Statement]) -> list[ir.Statement]:
    """A copy without the statements that only compute what nothing needs."""
    sources = definitions(body)
    needed: set[ir.Register] = set()
    pending = [register for s in ir.walk(body) if not isinstance(s, _PURE) for register in reads(s)]
    while pending:
        register = pending.pop()
        if register not in needed:
            needed.add(register)
            for source in sources.get(register, ()):
                pending += reads(source)
    return rewrite(body, lambda s: () if isinstance(s, _PURE) and needed.isdisjoint(writes(s)) else (s,))


def scalar_offsets(scalars: Sequence[ir.Register]) -> list[int]:
    """Where each scalar argument starts in their block of bytes, and then where the block ends."""
    offsets, end = [], 0
    for scalar in scalars:
        size = scalar.dtype.itemsize
        offsets.append(end + -end % size)
        end = offsets[-1] + size
    return [*offsets, end]
