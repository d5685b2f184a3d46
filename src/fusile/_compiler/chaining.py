"""Kernels as the links of a chain, in which each is launched while those before it still run.

Small kernels spend their time waiting: to be launched, for their code, and for memory. A link does as much of
that as it can before it waits for its predecessor.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import fields, replace
from functools import partial
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import flow, ir

#: The most registers that are loaded ahead of the wait.
MOST_WORDS = 32


def looking_ahead(kernel: ir.Kernel, constants: Set[ir.Buffer]) -> ir.Kernel:
    """An early kernel that loads from `constants` before its wait, so no running kernel may write those.

    It takes the loads that every item makes, and whose addresses come from no memory.
    """
    definitions = flow.definitions(kernel.body)
    settled = {register for register, found in definitions.items() if len(found) == 1}
    settled -= set(flow.exposed(kernel.body))
    known = set(kernel.scalars) - definitions.keys()
    ahead: set[ir.Statement] = set()
    words = 0
    for statement in kernel.body:
        if not (known.issuperset(flow.reads(statement)) and settled.issuperset(flow.writes(statement))):
            continue
        if type(statement) in (ir.Compute, ir.Position):
            known.update(flow.writes(statement))
        elif type(statement) is ir.Load and statement.buffer in constants and words < MOST_WORDS:
            words += max(len(statement.targets) * statement.buffer.dtype.itemsize // 4, 1)
            ahead.add(statement)
    for statement in reversed(kernel.body):
        if statement in ahead:
            ahead.update(*[definitions.get(register, ()) for register in flow.reads(statement)])
    first, rest = ([each for each in kernel.body if (each in ahead) is side] for side in (True, False))
    return replace(kernel, body=[*first, ir.Await(), *rest])


def side_by_side(kernels: Sequence[ir.Kernel], counts: Sequence[int]) -> ir.Kernel:
    """One kernel for several that are independent, with so many groups each, all of one size.

    It takes all their buffers, and then each one's scalars from a multiple of 8 bytes. Among those are their
    tables and records for faults, which whoever launches it must supply.
    """
    name = "_".join(dict.fromkeys(kernel.name for kernel in kernels))
    whole = ir.Kernel(name, group=kernels[0].group, aliased=any(x.aliased for x in kernels), early=True)
    group, first = ir.Register(dt.int32, "group"), 0
    whole.body.append(ir.Position(group, "group_id", 0))
    rest = whole.body
    for kernel, count in zip(kernels, counts, strict=True):
        own = _copied(kernel, {})
        if flow.scalar_offsets(whole.scalars)[-1] % 8:
            whole.scalars.append(ir.Register(dt.int32, "padding"))
        whole.buffers += own.buffers
        whole.scalars += own.scalars
        whole.scratch += own.scratch
        body = flow.rewrite(own.body, partial(_within, first, count))
        first += count
        if first == sum(counts):
            rest += body
        else:
            branch = ir.If(is_own := ir.Register(dt.bool_), body)
            rest += [ir.Compute(is_own, "lt", (group, ir.Literal(dt.int32, first))), branch]
            rest = branch.otherwise
    return whole


def _within(first: int, count: int, statement: ir.Statement) -> list[ir.Statement]:
    """The statement, for a kernel that has only `count` of the groups, from `first` on."""
    match statement:
        case ir.Position(target, "group_id", 0):
            own = ir.Register(target.dtype)
            start = ir.Literal(target.dtype, first)
            return [ir.Position(own, "group_id", 0), ir.Compute(target, "sub", (own, start))]
        case ir.Position(target, "group_count", 0):
            return [ir.Compute(target, "move", (ir.Literal(target.dtype, count),))]
    return [statement]


def _copied(part: Any, copies: dict[Any, Any]) -> Any:
    """Any piece of IR, with registers and buffers of its own except where `copies` has them already."""
    if type(part) in (list, tuple):
        return type(part)(_copied(each, copies) for each in part)
    if type(part).__module__ != ir.__name__ or type(part) is ir.Literal:
        return part
    if part not in copies:
        copies[part] = copy = replace(part)
        for field in fields(part):
            setattr(copy, field.name, _copied(getattr(part, field.name), copies))
    return copies[part]
