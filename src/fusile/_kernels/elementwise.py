"""Scalar functions as pending nodes, one for each result, which fuse like any op.

The pullback applies the function's dual to the saved arguments, in the same way as the function
itself is applied. So nothing but the arguments is kept, and the pullback can be differentiated again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, TypeAlias, overload

from fusile import _dtypes as dt
from fusile._compiler import dual, ops
from fusile._compiler.builder import Builder
from fusile._compiler.frontend.translation import narrow_floats, translate
from fusile._compiler.scalar import Scalar
from fusile._compiler.typed_function import Apply, Cell, Effect, Scope, Storage, TypedFunction, walk
from fusile._core.array import Array, own, owner_of, window
from fusile._core.elementwise import apply, common_place
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._dtypes import DType
from fusile._fusion.evaluation import evaluate, locate, pending, pending_check
from fusile._fusion.graph import Constant, Operand, Table, base_of
from fusile._fusion.layout import Shape
from fusile._kernels.arguments import CallSignature, Passed
from fusile._kernels.binding import Fetch
from fusile._kernels.function import DeviceFunction
from fusile._runtime import Engine

#: What a loop is taken to cost, so that its result is stored rather than computed twice.
LOOP_COST = 500


@dataclass(frozen=True, eq=False)
class _OutputOp:
    """The operation of one result's node. Those that end up in one kernel run the function once."""

    function: TypedFunction
    position: int
    name: str
    cost: int
    check: TypedFunction | None

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        results = builder.once((self.function, *operands), lambda: self.function.emit(builder, operands))
        return results[self.position]


class _Map:
    """A function, applied at every position of a shape."""

    def __init__(self, function: TypedFunction) -> None:
        self.function = function
        cost = sum(
            step.typed.cost
            if isinstance(step, Apply)
            else LOOP_COST * (isinstance(step, Scope) and step.repeats)
            for step in walk(function.steps)
        )
        count = len(function.outputs)
        faults = any(
            isinstance(step, Effect) and step.kind in ("fault", "stop") for step in walk(function.steps)
        )
        self.pending = pending_check if faults else pending
        self.outputs = [
            (
                _OutputOp(function, i, function.name, 1 + cost // count, function if faults else None),
                cell.dtype,
            )
            for i, cell in enumerate(function.outputs)
        ]
        self._duals: dict[tuple[bool, ...], _Derivative] = {}
        #: The places of the arrays that it indexes. Others arrive an element at a time.
        self.tables = [i for i, receiver in enumerate(function.inputs) if isinstance(receiver, Storage)]

    def derivative(self, arrays: Sequence[Array], wanted: Sequence[bool]) -> _Derivative:
        key = tuple(wanted)
        if key not in self._duals:
            seeds = [
                (i, direction)
                for i, want in enumerate(wanted)
                if want
                for direction in ((1, 1j) if arrays[i].dtype.kind == "c" else (1,))
            ]
            function, partials = dual.differentiate(self.function, seeds)
            self._duals[key] = _Map(function), partials
        return self._duals[key]


#: The map that gives the partial derivatives, and for each the output and the input that it relates.
_Derivative: TypeAlias = tuple[_Map, list[tuple[int, dual.Seed]]]

#: A map, where it is applied, and the numbers that follow the arrays among its inputs.
_Call: TypeAlias = tuple[_Map, Engine, Shape, list[Constant]]


def _infer(*arrays: Array, call: _Call) -> list[Result]:
    return _results_of(call[0], call[1], call[2])


@functools.lru_cache(maxsize=256)
def _results_of(mapped: _Map, engine: Engine, shape: Shape) -> list[Result]:
    return [Result(shape, dtype, engine) for _, dtype in mapped.outputs]


def _lower(results: list[Result], *arrays: Array, call: _Call) -> list[Array]:
    mapped, engine, shape, numbers = call
    operands: list[Operand] = [x._value for x in arrays]
    for i in mapped.tables:
        operands[i] = Table(locate([arrays[i]._value])[0].base)
    args = (*operands, *numbers)
    outputs = []
    for op, dtype in mapped.outputs:
        outputs.append(own(mapped.pending(engine, op, args, dtype, shape), True))
    return outputs


def _pullback(
    cotangents: list[Array | None], wanted: Sequence[bool], saved: Saved, call: _Call
) -> list[Array | None]:
    mapped, engine, shape, numbers = call
    derivative, partials = mapped.derivative(saved.operands, wanted)
    slopes = bind(_apply, *saved.operands, call=(derivative, engine, shape, numbers))
    totals: list[Array | None] = [None] * len(wanted)
    for (output, (i, direction)), slope in zip(partials, slopes, strict=True):
        if (g := cotangents[output]) is not None:
            term = apply(ops.chain, g, slope)
            term = apply(ops.real, term) if term.dtype.kind == "c" else term
            term = term if direction == 1 else term * -direction
            total = totals[i]
            totals[i] = term if total is None else total + term
    return totals


_apply = Primitive(
    "elementwise function", _infer, _lower, _pullback, saves=("operands",), depends_on="shapes"
)


class _Variant(NamedTuple):
    fetch: Fetch
    mapped: _Map
    #: The arrays that are more than an argument to broadcast: the place of each, and whether it is a table.
    others: list[tuple[int, Passed, bool]]
    numbers: list[DType]
    structure: Any


class Elementwise(DeviceFunction[_Variant]):
    """A scalar function that broadcasts over arrays."""

    @property
    def _scalar_function(self) -> Any:
        """What the front end inlines when other device code calls this."""
        return self._function

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        given = (*args, *keywords.values()) if keywords else args
        are_arrays = [type(x) is Array for x in given]
        key = (*are_arrays, *keywords)
        found = self._find(key, args, keywords, None)
        found = found or self._keep(key, self._compile(args, keywords), args, keywords, None)
        variant, (arrays, numbers) = found
        spread = list(compress(given, are_arrays))
        for i, passed, is_table in variant.others:
            array = arrays[i]
            if is_table or passed.captured:
                passed.refuse_tracked(array, self.__name__)
            if is_table:
                evaluate([base_of(array._value)])
                arrays[i] = owner_of(array)
            # A table takes no part in broadcasting, but it does have a device.
            spread.append(window(array, (), (), 0) if is_table else array)
        engine, shape = common_place(self.__name__, spread)
        constants = list(map(Constant, numbers, variant.numbers))
        results = bind(_apply, *arrays, call=(variant.mapped, engine, shape, constants))
        return _nested(variant.structure, results)

    def _compile(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> _Variant:
        call = CallSignature(self._function, args, keywords, broadcasts=True)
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
            [
                (i, passed, isinstance(receiver, Storage))
                for i, (receiver, passed) in enumerate(arrays.items())
                if isinstance(receiver, Storage) or not passed.is_argument
            ],
            [cell.dtype for cell in numbers.values()],
            done.structure,
        )


def _nested(structure: Any, results: list[Array]) -> Any:
    return (
        results[structure]
        if type(structure) is int
        else tuple([_nested(part, results) for part in structure])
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
