"""The front end's door: from a call with abstract arguments to the steps and results of a typed function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.frontend.arithmetic import is_beyond_int64
from fusile._compiler.frontend.containment import contain
from fusile._compiler.frontend.expressions import Unreachable
from fusile._compiler.frontend.source import Location, source_of
from fusile._compiler.frontend.statements import inline, parameters
from fusile._compiler.frontend.translator import Restart, Translator, WorkItemAxes
from fusile._compiler.frontend.values import (
    Assumption,
    Reference,
    Value,
    describe,
    dtype_of,
    is_weak,
    kind_of,
    read,
    span_of,
    term_of,
    type_of,
)
from fusile._compiler.typed_function import (
    Apply,
    Assign,
    Branch,
    Cell,
    Effect,
    Exit,
    Instruction,
    Scope,
    Term,
    prune,
    walk,
)
from fusile._dtypes import DType
from fusile._errors import CompileError, KernelArgumentError

#: Makes the abstract arguments of the call, afresh for each attempt.
Arguments = Callable[[], tuple[list[Value], dict[str, Value]]]


@dataclass
class Translation:
    steps: list[Instruction]
    outputs: list[Cell]
    structure: Any  #: the results as they are nested in tuples, each given by its position among the outputs
    live: set[Term]  #: what the steps read
    written: set[Term]
    #: Storages that are never read, and in which every item stores at its own position along these axes.
    swept: dict[Term, tuple[Any, ...]]
    assumptions: list[Assumption]
    cooperative: bool  #: it has barriers, subgroup calls or shared memory


def translate(
    function: Reference,
    arguments: Arguments,
    *,
    grid: WorkItemAxes | None = None,
    bounds_check: bool = True,
    floating: DType = dt.float64,
) -> Translation:
    """A kernel if there is a grid, else a scalar function, whose Python floats are returned as `floating`."""
    source = source_of(function.identity())
    counts_on_loops = False
    while True:
        cx = Translator(grid, bounds_check, Location(source, source.definition, None))
        cx.counts_on_loops = counts_on_loops
        variables = parameters(function, *arguments())
        try:
            return _attempt(cx, function, variables, floating)
        except Restart:
            counts_on_loops = cx.counts_on_loops
        except (CompileError, KernelArgumentError) as error:
            raise cx.location.mark(error).with_traceback(None) from None
        except RecursionError:
            raise cx.location.mark(
                CompileError("calls or expressions nest too deeply. Write a loop.")
            ) from None


def _attempt(
    cx: Translator, function: Reference, variables: dict[str, Value], floating: DType
) -> Translation:
    outputs: list[Cell] = []

    def output(value: Value) -> Any:
        value = read(value)
        if isinstance(value, tuple):
            return tuple(map(output, value))
        if value is None:
            raise CompileError(
                "an elementwise function must return a number or a tuple of them. Add a return."
            )
        number = cx.number(value)
        dtype = dtype_of(type_of(number))
        if is_weak(number) and kind_of(number) in "fc":
            dtype = floating if kind_of(number) == "f" else ops.result_type(floating, complex)
        elif type_of(number) is int and is_beyond_int64(span_of(number)):
            dtype = dt.uint64
        outputs.append(Cell(dtype))
        cx.copy(outputs[-1], number)
        return len(outputs) - 1

    try:
        result = inline(cx, function, variables, None)
    except Unreachable:  # it always raises
        result = None if cx.grid else 0.0
    if cx.grid and read(result) is not None:
        raise CompileError(f"a kernel cannot return {describe(read(result))}. Write it to an array.")
    structure = None if cx.grid else output(result)
    prune(cx.steps, outputs)
    effects = [step for step in walk(cx.steps) if isinstance(step, Effect)]
    written = {effect.operands[0] for effect in effects if effect.kind in ("store", "atomic")}
    loaded = {effect.operands[0] for effect in effects if effect.kind in ("load", "atomic")}
    swept = {sweep[0]: sweep[1:] for sweep in _sure_sweeps(cx.steps) if sweep[0] not in loaded}
    varying = map(term_of, cx.grid.global_id + cx.grid.local_id) if cx.grid else ()
    steps = contain(cx.steps, [cell for cell in varying if isinstance(cell, Cell)])
    if steps is not cx.steps:
        steps[:0] = [Assign(cell, (0,)) for cell in outputs]  # for an item that stops early
    live = prune(steps, outputs)
    return Translation(steps, outputs, structure, live, written, swept, [*cx.assumptions], cx.cooperative)


def _sure_sweeps(steps: Sequence[Instruction]) -> set[tuple[Term, ...]]:
    found = set()
    for step in steps:
        if isinstance(step, Effect) and step.kind == "sweep":
            found.add(step.operands)
        elif isinstance(step, Branch):
            found |= _sure_sweeps(step.body) & _sure_sweeps(step.otherwise)
        elif isinstance(step, Scope) and not step.repeats:
            found |= _sure_sweeps(step.body)
        inside = list(walk([step]))
        exits = {s.label for s in inside if isinstance(s, Exit)}
        if exits - {s.label for s in inside if isinstance(s, Scope)}:
            break  # some items may skip the rest
    return found


def narrow_floats(steps: Sequence[Instruction], outputs: Collection[Cell], inputs: Collection[Cell]) -> None:
    """Holds in float32 the Python floats that are only ever used as float32, among `inputs` and variables.

    No value changes, and a kernel on float32 then runs on a device that has no float64.
    """
    reads: dict[Term, list[DType | Cell | None]] = {}
    variables = set(inputs)
    for step in walk(steps):
        target = step.target if isinstance(step, Assign) else None
        for i, operand in enumerate(step.operands):
            reads.setdefault(operand, []).append(step.typed.inputs[i] if isinstance(step, Apply) else target)
        if isinstance(step, Assign):
            variables.add(step.target)
    candidates = {cell for cell in variables if cell.dtype is dt.float64 and cell not in outputs}

    def is_narrow(use: DType | Cell | None) -> bool:
        return use is dt.float32 or (isinstance(use, Cell) and (use in candidates or use.dtype is dt.float32))

    while wide := {cell for cell in candidates if not all(map(is_narrow, reads.get(cell, ())))}:
        candidates -= wide
    for cell in candidates:
        cell.dtype = dt.float32
