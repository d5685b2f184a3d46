"""What the code generators need to know about the flow of values. Nothing here changes its input."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from fusile._compiler import ir

Scope = ir.Block | ir.Loop | ir.For

_PURE = (ir.Compute, ir.Call, ir.Load, ir.Position)


def _operands(statement: ir.Statement) -> Sequence[ir.Operand | str | int]:
    if type(statement) is ir.Compute:  # most are, and this is several times as fast as `match`
        return statement.args
    match statement:
        case ir.Load() | ir.Prefetch():
            return (statement.index,)
        case ir.Store():
            return (statement.index, *statement.values)
        case ir.Turn():
            return (*statement.target_lines, *statement.source_lines)
        case ir.Call():
            return statement.args
        case ir.Atomic():
            return (statement.index, *statement.args)
        case ir.Shuffle():
            return (statement.value, statement.lane)
        case ir.Ballot():
            return (statement.flag,)
        case ir.Peek():
            return (statement.index, statement.group)
        case ir.Instruction():
            return (*[index for _, index in statement.places], *statement.args)
        case ir.NativeGroup():
            return (statement.entry, *statement.place, *statement.numbers)
        case ir.Print():
            return statement.pieces
        case ir.If():
            return (statement.condition,)
        case ir.For():
            return (statement.start, statement.stop, statement.step)
    return ()


def reads(statement: ir.Statement) -> list[ir.Register]:
    """The registers that a statement reads itself, apart from those that its body reads."""
    return [operand for operand in _operands(statement) if type(operand) is ir.Register]


def writes(statement: ir.Statement) -> tuple[ir.Register, ...]:
    """The registers that a statement assigns itself."""
    if type(statement) is ir.Compute:
        return (statement.target,)
    match statement:
        case ir.Load() | ir.Instruction():
            return statement.targets
        case ir.Call() | ir.Position() | ir.Atomic() | ir.Shuffle() | ir.Ballot() | ir.Peek():
            return (statement.target,)
        case ir.For():
            return (statement.counter,)
    return ()


def definitions(body: Sequence[ir.Statement]) -> dict[ir.Register, list[ir.Statement]]:
    """The statements that assign each register."""
    return _by_target(ir.walk(body))


def _by_target(statements: Iterable[ir.Statement]) -> dict[ir.Register, list[ir.Statement]]:
    found: dict[ir.Register, list[ir.Statement]] = {}
    for statement in statements:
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
    assigned = dict.fromkeys(known)

    def visit(statements: Sequence[ir.Statement], *given: ir.Register) -> None:
        before = len(assigned)
        assigned.update(dict.fromkeys(given))
        for statement in statements:
            for operand in _operands(statement):
                if type(operand) is ir.Register and operand not in assigned:
                    found[operand] = None
            if not isinstance(statement, ir.Compound):
                for register in writes(statement):
                    assigned[register] = None
                continue
            visit(statement.body, *writes(statement))
            if isinstance(statement, ir.If):
                visit(statement.otherwise)
        truncate(assigned, before)

    visit(body)
    return list(found)


def truncate(registers: dict[ir.Register, None], length: int) -> None:
    """Forgets those of a scope that has ended. A copy for each scope would take quadratic time."""
    while len(registers) > length:
        registers.popitem()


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
        if type(statement) is ir.If:
            branches = [rewrite(branch, change, copies) for branch in (statement.body, statement.otherwise)]
            statement = ir.If(statement.condition, *branches)
        elif isinstance(statement, Scope):
            copy = copies[statement] = replace(statement)
            copy.body = rewrite(statement.body, change, copies)
            statement = copy
        elif type(statement) is ir.Leave:
            statement = ir.Leave(copies.get(statement.scope, statement.scope))
        result += change(statement)
    return result


def pruned(body: Sequence[ir.Statement]) -> list[ir.Statement]:
    """The same without the statements that only compute what nothing needs."""
    statements = ir.walk(body)
    unread = _by_target(statements)
    needed = [statement for statement in statements if type(statement) not in _PURE]
    for statement in needed:  # which grows
        for operand in _operands(statement):
            if type(operand) is ir.Register:
                needed += unread.pop(operand, ())
    dead = set(statements).difference(needed)
    return rewrite(body, lambda s: () if s in dead else (s,)) if dead else list(body)


def scalar_offsets(scalars: Sequence[ir.Register]) -> list[int]:
    """Where each scalar argument starts in their block of bytes, and then where the block ends."""
    offsets, end = [], 0
    for scalar in scalars:
        size = scalar.dtype.itemsize
        offsets.append(end + -end % size)
        end = offsets[-1] + size
    return [*offsets, end]
