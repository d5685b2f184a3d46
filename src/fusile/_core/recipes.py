"""Repeating what a function does to the graph, with no Python.

A `repeatable` function is rehearsed on stand-ins for its arrays, once for each structure of its arguments and
class of their sizes. What it did is its *recipe*, which the C extension follows for every call, the first one
too. Under `fs.grad` the backward pass through it is rehearsed as well, and the whole call is one record.

The function may depend on nothing but its arguments, may warn only through `Engine.perform`, and gives an
array or a flat sequence of them. Every value of an argument that is no array gets a recipe of its own, so
such arguments should seldom change. Where it reads a value, raises or writes other than by index arrays, or
an argument is of another kind, it simply runs.
"""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from fusile import _dtypes as dt
from fusile._core import taping
from fusile._core.array import Array, own, owner_of
from fusile._core.scripts import Script, Writer, needed
from fusile._core.shortcuts import shortcut
from fusile._core.stand_ins import Stage, Unrepeatable
from fusile._core.taping import Tape, Variable
from fusile._fusion.graph import Value, base_of
from fusile._fusion.layout import Layout
from fusile._fusion.operations import Reducer
from fusile._native import Shortcut
from fusile._runtime import recorder
from fusile._sizes import Case, Cases, Key, with_registers

F = TypeVar("F", bound=Callable[..., Any])

#: What an argument may be, besides an array, None, `...`, `:`, a number, a short string, a built-in class,
#: and a tuple or list of any of these. They are told apart by identity, so they must never change.
constant_types = {types.FunctionType, Shortcut, Reducer, *map(type, dt.ALL)}

#: After this many recipes for arguments that differ only in numbers, other numbers get none.
MOST_VARIANTS = 512
MOST_COUNTS = 4096  #: of such recipes, for one function


class Repeated(NamedTuple):
    """`_native/graph/recipes.c` reads the fields of these four classes by position."""

    function: Callable[..., Any]
    cases: Cases
    locates: bool
    variants: Counter[tuple[int | str | None, ...]]


class Contribution(NamedTuple):
    """Where an output of the backward script goes. The flags are those of `taping.Pulled`."""

    operand: int
    place: Layout | None
    is_waiting: bool
    is_costly: bool


class Backward(NamedTuple):
    script: Script  #: its first slots are the cotangent and the residuals
    result: int  #: the output that has a gradient
    contributions: tuple[Contribution, ...]
    residuals: tuple[int, ...]  #: slots of the forward script


class Recipe(NamedTuple):
    script: Script
    form: type | None  #: of the sequence of results, unless there is just an array
    backward: Backward | None


def repeatable(function: F) -> F:
    return shortcut("repeat", Repeated(function, Cases(), False, Counter()))(function)


def repeatable_lowering(function: F) -> F:
    """For a function that leaves no record, and reads its arrays where `evaluation.origin` finds them."""
    return shortcut("repeat", Repeated(function, Cases(), True, Counter()))(function)


def learn(
    repeated: Repeated,
    key: Key,
    given: list[Any],
    keywords: tuple[str, ...] | None,
    origins: list[Value] | None,
    tape: Tape | None,
) -> Case:
    """Called with the graph lock held, where no recipe fits. The keywords name the last arguments."""
    leaves = list(_leaves(given))
    arrays = [x for x in leaves if type(x) is Array]
    engine, arithmetic = arrays[0]._value.engine, repeated.cases.begin(key)
    key = key._replace(named=[engine, keywords, *(x for x in leaves if type(x) is not Array)])
    if repeated.cases.is_crowded(key):  # the function must be pinning its sizes, so it simply runs
        for _ in memoryview(key.numbers).cast("q"):
            arithmetic.input(varies=True)
        return repeated.cases.add(key, arithmetic, None)
    if key.digest not in repeated.cases and _keeps_changing(repeated, leaves):
        return Case(*arithmetic.close(), None)
    stage, operands, sources = Stage(engine, arithmetic), [], []
    for number, x in enumerate(arrays):
        operands.append(stage.stand_in(x))
        if origins:
            sources.append(stage.value_like(origins[number], operands[-1].shape))
    args = _with_arrays(given, iter(operands))
    kwargs = {name: args.pop() for name in reversed(keywords or ())}
    tracked = [tape is not None and taping.is_tracked(x) for x in arrays]
    try:
        stage.origins.update(zip([x._value for x in operands], sources, strict=False))
        with recorder.recording(None):
            recipe = _rehearsed(lambda: repeated.function(*args, **kwargs), operands, sources, tape, tracked)
    except Exception:  # the function raises it again, if it is the caller's
        recipe = None
    finally:
        stage.log.clear()  # its nodes hold the stage, as do the origins
        stage.origins.clear()
    return repeated.cases.add(key, arithmetic, recipe)


def _keeps_changing(repeated: Repeated, leaves: list[Any]) -> bool:
    """Counts a new structure, and tells whether many have differed from it in little but their numbers."""
    rest = tuple(map(_apart_from_numbers, leaves))
    if None not in rest:
        return False
    if len(repeated.variants) > MOST_COUNTS:
        repeated.variants.clear()
    repeated.variants[rest] += 1
    return repeated.variants[rest] > MOST_VARIANTS


def _apart_from_numbers(leaf: Any) -> int | str | None:
    """What tells an argument from others. All numbers give None."""
    if type(leaf) in (int, float):
        return None
    return leaf if type(leaf) is str else id(leaf.dtype if type(leaf) is Array else leaf)


def _rehearsed(
    call: Callable[[], Any],
    operands: list[Array],
    sources: list[Value],
    real: Tape | None,
    tracked: list[bool],
) -> Recipe:
    stage: Any = operands[0]._value.engine
    tape = Tape()
    for x, is_tracked in zip(operands, tracked, strict=True):
        owner_of(x)._variable = Variable(owner_of(x), (tape,)) if is_tracked else None
    variables = [owner_of(x)._variable for x in operands]
    try:
        taping.tapes.append(tape)
        result = call()
    finally:
        taping.tapes.remove(tape)
        records, tape.records = tape.records, []
    if variables != [owner_of(x)._variable for x in operands]:  # a write that the real tape must hear of
        raise Unrepeatable
    arrays = [result] if type(result) is Array else result
    if type(arrays) not in (tuple, list) or any(
        getattr(x, "_value", stage).engine is not stage for x in arrays
    ):
        raise Unrepeatable

    forward, stage.log = stage.log, []
    found = enumerate(owner_of(x)._variable for x in arrays)
    made = {variable: place for place, variable in found if variable and variable not in variables}
    backward, residuals = None, []
    if made and real and real.derive:
        ((variable, place),) = made.items()
        g = own(stage.unknown(variable.dtype, variable.shape))
        pulled = real.derive(tape, records, variable, g, variables)
        residuals = [
            node for node in needed(stage.log, [each.g._value for each in pulled]) if node in forward
        ]
        script, _ = Writer([g._value, *residuals], True).write(stage.log, [each.g for each in pulled])
        contributions = [
            Contribution(variables.index(each.variable), with_registers(each.place), *each[3:])
            for each in pulled
        ]
        backward = Backward(script, place, tuple(contributions), ())

    given = [part for x in [*(x._value for x in operands), *sources] for part in (x, base_of(x), x.shape)]
    script, places = Writer(given, not sources).write(forward, arrays, operands, residuals)
    return Recipe(
        script,
        None if type(result) is Array else type(result),
        backward and backward._replace(residuals=places),
    )


def _leaves(values: Sequence[Any]) -> Iterator[Any]:
    for x in values:
        yield from _leaves(x) if type(x) in (tuple, list) else [x]


def _with_arrays(x: Any, arrays: Iterator[Array]) -> Any:
    if type(x) in (tuple, list):
        return type(x)([_with_arrays(part, arrays) for part in x])
    return next(arrays) if type(x) is Array else x
