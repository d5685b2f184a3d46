"""Scalar functions as pending nodes, one for each result, which fuse like any op.

The pullback applies the function's dual program to the saved arguments, in the same way as the function
itself is applied. So nothing but the arguments is kept, and the pullback can be differentiated again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, overload

from fusile import _dtypes as dt
from fusile._compiler import dual, ops
from fusile._compiler.builder import Builder
from fusile._compiler.frontend.translation import narrow_floats, translate
from fusile._compiler.scalar import Scalar
from fusile._compiler.typed_function import Apply, Cell, Effect, Scope, Storage, TypedFunction, walk
from fusile._core import taping
from fusile._core.array import Array, own, owner_of, window
from fusile._dtypes import DType
from fusile._fusion.evaluation import evaluate, locate, pending, pending_check
from fusile._fusion.graph import Constant, Operand, Table, base_of
from fusile._fusion.layout import Shape
from fusile._kernels.arguments import Call, Passed
from fusile._kernels.binding import Bind
from fusile._kernels.function import DeviceFunction
from fusile._numpy import elementwise as array_ops
from fusile._runtime import Engine

#: What a loop is taken to cost, so that its result is stored rather than computed twice.
LOOP_COST = 500


class _Whole(NamedTuple):
    """A stored array, or a pending copy of one, that a function indexes."""

    array: Array


Argument: TypeAlias = Array | Constant | _Whole


@dataclass(frozen=True, eq=False)
class _Result:
    """The operation of one result's node. Those that end up in one kernel run the program once."""

    program: TypedFunction
    position: int
    name: str
    cost: int
    check: TypedFunction | None

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        results = builder.once((self.program, *operands), lambda: self.program.emit(builder, operands))
        return results[self.position]


class _Map:
    """A program, applied at every position of a shape."""

    def __init__(self, program: TypedFunction) -> None:
        self.program = program
        cost = sum(
            step.typed.cost
            if isinstance(step, Apply)
            else LOOP_COST * (isinstance(step, Scope) and step.repeats)
            for step in walk(program.steps)
        )
        count = len(program.outputs)
        faults = any(
            isinstance(step, Effect) and step.kind in ("fault", "stop") for step in walk(program.steps)
        )
        self._pending = pending_check if faults else pending
        self._results = [
            (_Result(program, i, program.name, 1 + cost // count, program if faults else None), cell.dtype)
            for i, cell in enumerate(program.outputs)
        ]
        self._duals: dict[tuple[bool, ...], tuple[_Map, list[tuple[int, dual.Seed]]]] = {}

    def __call__(self, engine: Engine, shape: Shape, arguments: Sequence[Argument]) -> list[Array]:
        operands = tuple([x._value if type(x) is Array else _operand(x) for x in arguments])
        results = [
            own(self._pending(engine, op, operands, dtype, shape), True) for op, dtype in self._results
        ]
        if taping.tapes and taping.is_tracked(*arguments):
            saved = [
                _Whole(taping.detached(x.array)) if type(x) is _Whole else taping.save(x) for x in arguments
            ]
            taping.record(results, arguments, functools.partial(self._pullback, engine, shape, saved))
        return results

    def _pullback(
        self,
        engine: Engine,
        shape: Shape,
        saved: list[Any],
        cotangents: list[Array | None],
        wanted: Sequence[bool],
    ) -> list[Array | None]:
        key = tuple(wanted)
        if key not in self._duals:
            seeds = [
                (i, direction)
                for i, want in enumerate(wanted)
                if want
                for direction in ((1, 1j) if saved[i].dtype.kind == "c" else (1,))
            ]
            program, partials = dual.differentiate(self.program, seeds)
            self._duals[key] = _Map(program), partials
        derivative, partials = self._duals[key]
        totals: list[Array | None] = [None] * len(saved)
        for (output, (i, direction)), slope in zip(partials, derivative(engine, shape, saved), strict=True):
            if (g := cotangents[output]) is not None:
                term = array_ops.apply(ops.chain, g, slope)
                term = array_ops.apply(ops.real, term) if term.dtype.kind == "c" else term
                term = term if direction == 1 else term * -direction
                total = totals[i]
                totals[i] = term if total is None else total + term
        return totals


def _operand(argument: Any) -> Operand:
    return Table(locate([argument.array._value])[0].base) if type(argument) is _Whole else argument


class _Variant(NamedTuple):
    bind: Bind
    apply: _Map
    arrays: list[tuple[Passed, bool]]  #: with whether it is passed whole
    numbers: list[DType]
    structure: Any


class Elementwise(DeviceFunction[_Variant]):
    """A scalar function that broadcasts over arrays."""

    @property
    def _scalar_function(self) -> Any:
        """What the front end inlines when other device code calls this."""
        return self._function

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        given = (*args, *keywords.values())
        key = (*[type(x) is Array for x in given], *keywords)
        found = self._find(key, args, keywords, None)
        found = found or self._keep(key, self._compile(args, keywords), args, keywords, None)
        variant, arrays, numbers = found
        arguments: list[Argument] = []
        spread = [x for x in given if type(x) is Array]
        for array, (passed, whole) in zip(arrays, variant.arrays, strict=True):
            if taping.tapes and (whole or passed.captured):
                passed.refuse_tracked(array, self.__name__)
            if whole:
                evaluate([base_of(array._value)])
            arguments.append(_Whole(owner_of(array)) if whole else array)
            # A table takes no part in broadcasting, but it does have a device.
            spread.append(window(array, (), (), 0) if whole else array)
        engine, shape, _ = array_ops.prepare(self.__name__, spread)
        arguments += map(Constant, numbers, variant.numbers)
        return _nested(variant.structure, variant.apply(engine, shape, arguments))

    def _compile(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> _Variant:
        call = Call(self._function, args, keywords, broadcasts=True)
        # A result such as `1.0 if x > 0 else 0.0` is weak, and takes the precision of the arrays.
        given = [x.dtype for x in (*args, *keywords.values()) if type(x) is Array]
        floats = [dt.real_part(dtype) for dtype in given if dt.kind(dtype) in "fc"] or [dt.float64]
        done = translate(
            call.function, call.arguments, bounds_check=self._bounds_check, floating=ops.result_type(*floats)
        )
        arrays = {receiver: passed for receiver, passed in call.arrays.items() if receiver in done.live}
        numbers = {spelling: x.cell for spelling, x in call.inputs.items() if x.cell in done.live}
        narrow_floats(done.steps, done.outputs, numbers.values())
        inputs: list[Cell | Storage] = [*arrays, *numbers.values()]
        return _Variant(
            call.finish(done.assumptions, [passed.variable for passed in arrays.values()], numbers),
            _Map(TypedFunction(self.__name__.strip("<>"), inputs, done.steps, done.outputs)),
            [(passed, isinstance(receiver, Storage)) for receiver, passed in arrays.items()],
            [cell.dtype for cell in numbers.values()],
            done.structure,
        )


def _nested(structure: Any, results: list[Array]) -> Any:
    return (
        results[structure] if type(structure) is int else tuple(_nested(part, results) for part in structure)
    )


@overload
def elementwise(function: Callable[..., Any], /, *, bounds_check: bool = True) -> Elementwise: ...
@overload
def elementwise(*, bounds_check: bool = True) -> Callable[[Callable[..., Any]], Elementwise]: ...
def elementwise(function: Callable[..., Any] | None = None, /, *, bounds_check: bool = True) -> Any:
    """Makes a function of numbers broadcast over arrays, fuse with the ops around it, and differentiate.

    It may branch, loop, call other functions and return a tuple. Each array argument arrives one element
    at a time. An array that it captures, or finds inside an argument, can be indexed as well.
    """
    if function is None:
        return functools.partial(elementwise, bounds_check=bounds_check)
    return Elementwise(function, bounds_check)
