"""Forward mode inside a kernel: a typed function rewritten on dual numbers.

Each floating cell gains a partial for each seed that it can depend on, and control flow is left as it is, so
branches and run-time loops differentiate with no tape. The result is a typed function like any other, and
rewriting it again gives second derivatives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.op import OPS, Slope
from fusile._compiler.scalar import Scalar
from fusile._compiler.typed_function import (
    Apply,
    Assign,
    Branch,
    Cell,
    Effect,
    Instruction,
    Scope,
    Term,
    TypedFunction,
    prune,
    walk,
)
from fusile._dtypes import DType, Number

#: The position of an input, and the direction in which it moves: 1, or 1j for an imaginary part.
Seed: TypeAlias = tuple[int, Number]


def differentiate(
    function: TypedFunction, seeds: Sequence[Seed]
) -> tuple[TypedFunction, list[tuple[int, Seed]]]:
    """A typed function with the same inputs that gives the partials of `function`'s outputs.

    The list has the position of the output, and the seed, for each of them. Those left out are zero.
    """
    recorder = _SlopeOps()
    partials: dict[Seed, dict[Term, Cell]] = {}
    for seed in seeds:
        source = function.inputs[seed[0]]
        assert isinstance(source, Cell)
        partials[seed] = {
            cell: Cell(cell.dtype, cell.name and f"d_{cell.name}") for cell in _reach(function, source)
        }
        recorder.steps.append(Assign(partials[seed][source], (seed[1],)))
    steps = recorder.steps + _rewrite(function.steps, list(partials.values()))
    found = [
        (i, seed) for i, output in enumerate(function.outputs) for seed in seeds if output in partials[seed]
    ]
    outputs = [partials[seed][function.outputs[i]] for i, seed in found]
    prune(steps, outputs)
    return TypedFunction(f"d_{function.name}", function.inputs, steps, outputs), found


def _reach(function: TypedFunction, source: Cell) -> set[Cell]:
    """The cells whose values can change smoothly with `source`."""
    readers: dict[Term, list[Cell]] = {}
    for step in walk(function.steps):
        if isinstance(step, Apply | Assign) and dt.kind(step.target.dtype) in "fc":
            for i, operand in enumerate(step.operands):
                if isinstance(step, Assign) or step.typed.op.slopes[i]:
                    readers.setdefault(operand, []).append(step.target)
    reached, frontier = set(), [source]
    while frontier:
        cell = frontier.pop()
        reached.add(cell)
        frontier += readers.pop(cell, ())
    return reached


def _rewrite(steps: Sequence[Instruction], directions: Sequence[dict[Term, Cell]]) -> list[Instruction]:
    xp = _SlopeOps()
    for step in steps:
        if isinstance(step, Branch):
            step = replace(step, otherwise=_rewrite(step.otherwise, directions))
        if isinstance(step, Branch | Scope):
            step = replace(step, body=_rewrite(step.body, directions))
        if not (isinstance(step, Effect) and step.kind == "print"):  # the forward pass has printed
            xp.steps.append(step)
        if isinstance(step, Apply | Assign):
            xp.known.clear()
            for partials in directions:
                if step.target in partials:
                    xp.steps.append(Assign(partials[step.target], (_tangent(xp, step, partials),)))
    return xp.steps


def _tangent(xp: _SlopeOps, step: Apply | Assign, partials: dict[Term, Cell]) -> Term:
    if isinstance(step, Assign):
        return partials.get(step.operands[0], 0)
    values = dict(zip("xyz", map(xp.wrap, step.operands), strict=False), out=xp.wrap(step.target))
    terms = [
        _push(xp, step, slope, xp.astype(xp.wrap(partials[operand]), dtype), values)
        for operand, dtype, slope in zip(step.operands, step.typed.inputs, step.typed.op.slopes, strict=True)
        if slope and operand in partials
    ]
    return sum(terms[1:], terms[0]).term


def _push(xp: _SlopeOps, step: Apply, slope: Slope, tangent: _Value, values: dict[str, Any]) -> _Value:
    if step.typed.op is ops.sign and tangent.dtype.kind == "c":
        # The one map that is not its own transpose, but the conjugate of it.
        return xp.conj(slope.times(xp, xp.conj(tangent), values))
    return slope.times(xp, tangent, values)


class _Value(Scalar):
    """A cell with a scalar's operators."""

    __slots__ = ("term",)

    def __init__(self, recorder: Any, cell: Cell) -> None:
        super().__init__(recorder, cell.dtype)
        self.term = cell


class _SlopeOps:
    """The op namespace that slopes are written against, making steps."""

    def __init__(self) -> None:
        self.steps: list[Instruction] = []
        #: What has been computed for the current step, so that its partials share the work on its slopes.
        self.known: dict[tuple[Any, ...], _Value] = {}

    def __getattr__(self, name: str) -> Callable[..., _Value]:
        return partial(self.apply, name)

    def wrap(self, term: Term) -> Any:
        return _Value(self, term) if isinstance(term, Cell) else term

    def apply(self, name: str, *operands: Any) -> _Value:
        op, simpler = ops.simplify(OPS[name], operands)
        typed = op.resolve(tuple(getattr(x, "dtype", type(x)) for x in simpler))
        terms = tuple(getattr(x, "term", x) for x in simpler)
        if (typed, *terms) not in self.known:
            self.steps.append(Apply(target := Cell(typed.output), typed, terms))
            self.known[typed, *terms] = _Value(self, target)
        return self.known[typed, *terms]

    def astype(self, value: Any, dtype: DType) -> _Value:
        if getattr(value, "dtype", None) is dtype:
            return value
        self.steps.append(Assign(target := Cell(dtype), (getattr(value, "term", value),)))
        return _Value(self, target)
