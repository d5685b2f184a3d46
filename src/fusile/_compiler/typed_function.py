"""A user's function once its types are known: ops of the table, in structured control flow.

The front end makes a typed function once for each signature. It no longer refers to the user's objects, so it
can be differentiated, and emitted into any number of kernels, at any later time and on any thread.

A cell is either computed by one step, or assigned by any number of `Assign` steps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.op import Typed
from fusile._compiler.scalar import Scalar, Variable
from fusile._dtypes import DType, Number


@dataclass(eq=False, slots=True)
class Cell:
    dtype: DType
    name: str = ""


@dataclass(eq=False, slots=True)
class Storage:
    """The elements of an array: an input, or `length` of them in "shared" or "local" memory."""

    dtype: DType
    name: str = ""
    space: str = "global"
    length: int = 0
    origin: Any = None  #: the user's line that made it

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


Term: TypeAlias = Cell | Storage | Number


@dataclass(eq=False, slots=True)
class Apply:
    target: Cell
    typed: Typed
    operands: tuple[Term, ...]


@dataclass(eq=False, slots=True)
class Assign:
    """Converts its one operand to the target's dtype."""

    target: Cell
    operands: tuple[Term]


@dataclass(eq=False, slots=True)
class Effect:
    """Anything else: `code` gets a builder and the operands. No derivative passes through it.

    With a target, the kind is "pure", "load", "atomic", "subgroup" for a call that all the items make, or
    "group" for one that also gives them all the same result. Without, it is
    "store", "barrier", "print", "comment", "fault", "stop" for a fault that ends the item's work, or
    "sweep", which only notes a store to a storage at the item's own position along the axes that follow.
    """

    target: Cell | None
    kind: str
    code: Callable[..., Any]
    operands: tuple[Term, ...] = ()
    origin: Any = None  #: the user's line


@dataclass(eq=False, slots=True)
class Branch:
    operands: tuple[Term]
    body: list[Instruction] = field(default_factory=list)
    otherwise: list[Instruction] = field(default_factory=list)
    origin: Any = None


@dataclass(eq=False, slots=True)
class Scope:
    """A block or a loop. A loop with a target counts it through its operands: start, stop and step."""

    repeats: bool = False
    target: Cell | None = None
    operands: tuple[Term, ...] = ()
    body: list[Instruction] = field(default_factory=list)
    label: object = field(default_factory=object)
    origin: Any = None
    may_not_end: bool = False


@dataclass(eq=False, slots=True)
class Exit:
    """Goes on after the enclosing scope that has this label."""

    label: object
    operands: tuple[()] = ()


Instruction: TypeAlias = Apply | Assign | Effect | Branch | Scope | Exit


@dataclass(eq=False)
class TypedFunction:
    name: str
    inputs: list[Cell | Storage]
    steps: list[Instruction]
    outputs: list[Cell]

    def emit(self, builder: Builder, operands: Sequence[Any]) -> list[Scalar]:
        """Takes a scalar for each cell among the inputs and a pointer for each storage."""
        emitter = _Lowering(builder, self.steps)
        for source, operand in zip(self.inputs, operands, strict=True):
            emitter.values[source] = (
                builder.astype(operand, source.dtype) if type(source) is Cell else operand
            )
        emitter.run(self.steps)
        results = [emitter.value(output) for output in self.outputs]
        return [Scalar(builder, result.dtype, *result.parts) for result in results]


def walk(steps: Sequence[Instruction]) -> Iterator[Instruction]:
    """Every step, outer ones first."""
    for step in steps:
        yield step
        if isinstance(step, Branch | Scope):
            yield from walk(step.body)
        if isinstance(step, Branch):
            yield from walk(step.otherwise)


def prune(steps: list[Instruction], outputs: Sequence[Cell]) -> set[Term]:
    """Drops the steps whose results nothing needs. Gives the cells and storages that are still read."""
    sources: dict[Term, list[Term]] = {}
    wanted: list[Term] = list(outputs)
    for step in walk(steps):
        target = _pure_target(step)
        (sources.setdefault(target, []) if target else wanted).extend(step.operands)
    live = set()
    while wanted:
        term = wanted.pop()
        live.add(term)
        wanted += sources.pop(term, ())
    bodies = [steps, *(step.body for step in walk(steps) if isinstance(step, Branch | Scope))]
    bodies += [step.otherwise for step in walk(steps) if isinstance(step, Branch)]
    for body in bodies:
        body[:] = [step for step in body if (target := _pure_target(step)) is None or target in live]
    return live


def _pure_target(step: Instruction) -> Cell | None:
    if isinstance(step, Apply | Assign) or (isinstance(step, Effect) and step.kind != "atomic"):
        return step.target
    return None


class _Lowering:
    def __init__(self, builder: Builder, steps: Sequence[Instruction]) -> None:
        self.builder = builder
        self.values: dict[Cell | Storage, Any] = {}
        self.assignments = Counter(step.target for step in walk(steps) if isinstance(step, Assign))
        self.scopes: dict[object, Any] = {step.label: None for step in walk(steps) if isinstance(step, Exit)}

    def value(self, term: Term) -> Any:
        if not isinstance(term, Cell | Storage):
            return term
        if term not in self.values:
            self.values[term] = self._declare(term)
        return self.values[term]

    def _declare(self, term: Cell | Storage) -> Any:
        builder = self.builder
        if isinstance(term, Storage):
            allocate = builder.shared if term.space == "shared" else builder.local
            return allocate(term.dtype, term.length, term.name)
        word = dt.widened(dt.real_part(term.dtype))
        parts = [ir.Register(word, term.name) for _ in range(1 + (term.dtype.kind == "c"))]
        return Variable(builder, term.dtype, *parts)

    def _define(self, cell: Cell, value: Scalar) -> None:
        self.values[cell] = value
        for part in value.parts:
            if cell.name and isinstance(part, ir.Register):
                part.name = cell.name

    def _is_conversion(self, step: Assign, source: Any) -> bool:
        """Whether the one assignment of a cell makes a new register anyway, and so needs no variable."""
        if self.assignments[step.target] > 1 or not isinstance(source, Scalar):
            return False
        return source.dtype is not step.target.dtype and step.target.dtype.kind in "iu"

    def run(self, steps: Sequence[Instruction]) -> None:
        builder = self.builder
        for step in steps:
            operands = [self.value(operand) for operand in step.operands]
            match step:
                case Apply():
                    self._define(step.target, builder.emit(step.typed, operands))
                case Assign() if self._is_conversion(step, operands[0]):
                    self._define(step.target, builder.astype(operands[0], step.target.dtype))
                case Assign():
                    self.value(step.target).set(operands[0])
                case Effect():
                    result = step.code(builder, *operands)
                    if step.target:
                        self._define(step.target, builder.astype(result, step.target.dtype))
                case Branch():
                    with builder.when(operands[0]) as branch:
                        self.run(step.body)
                    with builder.otherwise(branch):
                        self.run(step.otherwise)
                case Scope() if step.repeats or step.label in self.scopes:
                    with self._open(step, operands) as scope:
                        self.scopes[step.label] = scope
                        self.run(step.body)
                case Scope():
                    self.run(step.body)
                case Exit():
                    builder.leave(self.scopes[step.label])

    def _open(self, scope: Scope, bounds: Sequence[Any]) -> AbstractContextManager[Any]:
        builder = self.builder
        if scope.target is None:
            return builder.loop(scope.may_not_end) if scope.repeats else builder.block()
        dtype = scope.target.dtype
        # The body may assign the variables that the bounds came from.
        start, stop, step = (
            builder.astype(x.get() if type(x) is Variable else x, dtype).operand for x in bounds
        )
        loop = ir.For(ir.Register(dtype, scope.target.name), start, stop, step, open_ended=True)
        self.values[scope.target] = Scalar(builder, dtype, loop.counter)
        builder.add_statement(loop)
        return builder.inside(loop.body, loop)
