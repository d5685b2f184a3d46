"""Turns the log of a rehearsal into instructions for `_native/graph/recipes.c`."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fusile._core import merging, mirrors
from fusile._core.array import Array, Mode, owner_of
from fusile._core.stand_ins import Call, Effect, Launch, Log, Unrepeatable
from fusile._fusion.graph import Constant, Node, Table, Value, View, base_of
from fusile._fusion.operations import Special, check_of
from fusile._sizes import Size, pinned, with_registers


class Kind(enum.IntEnum):
    FILL, NUMBER, VIEW, TABLE, NODE, CALL, LAUNCH, EFFECT = range(8)


class Output(NamedTuple):
    """The C reads the fields of these two classes by position."""

    value: int  #: its slot
    operand: int | None  #: the one that it is a view of
    mode: Mode
    is_operand: bool


class Script(NamedTuple):
    slots: list[Any]  #: as they begin: with what is the same at every repeat, and None for the rest
    instructions: list[tuple[Any, ...]]
    outputs: tuple[Output, ...]


def needed(log: Log, wanted: Iterable[Value]) -> dict[Node, None]:
    """The nodes that the values and the log's launches read, down to those that the log did not make."""
    found = dict.fromkeys(map(base_of, wanted))
    for entry in reversed(log):
        if isinstance(entry, Launch):
            operands: Sequence[Any] = entry.nodes
        elif isinstance(entry, Effect):
            operands = [x for x in entry.operands if type(x) is not tuple]
        elif isinstance(entry, Call):
            operands = entry.operands if any(node in found for node in entry.results) else ()
        else:
            operands = entry.args if entry in found else ()
        found |= dict.fromkeys(base_of(x) for x in operands if type(x) is not Constant)
    return found


class Writer:
    """A slot holds a node, a view, a constant, or the numbers that one of those is made with."""

    def __init__(self, given: Sequence[Any], looks_through_copies: bool) -> None:
        """`given` is what the first slots will be filled with."""
        self._slots: list[Any] = [None] * len(given)
        self._places: dict[Any, int] = {_name(each): place for place, each in enumerate(given)}
        self._instructions: list[list[Any]] = []
        self._last_uses = dict.fromkeys(range(len(given)), -1)
        self._births: dict[int, int] = {}  # of nodes
        self._looks_through_copies = looks_through_copies

    def write(
        self, log: Log, arrays: Sequence[Array], operands: Sequence[Array] = (), kept: Sequence[Node] = ()
    ) -> tuple[Script, tuple[int, ...]]:
        """A script that gives the arrays, and the slots in which it leaves the `kept` nodes."""
        wanted = [*(base_of(x._value) for x in arrays), *kept]
        nodes = needed(log, wanted)
        definitions = merging.definitions(log, nodes, wanted)
        for entry in log:
            if isinstance(entry, Launch):
                self._add(Kind.LAUNCH, None, self._all(entry.nodes), self._looks_through_copies)
            elif isinstance(entry, Effect):
                self._add(Kind.EFFECT, None, self._all(entry.operands), entry.function, pinned(entry.first))
            elif isinstance(entry, Call):
                if any(node in nodes for node in entry.results):
                    self._add(
                        Kind.CALL, entry.results, self._all(entry.operands), entry.function, entry.first
                    )
            elif entry in definitions and entry not in self._places and entry.op is not Special.STORED:
                op, read = definitions[entry]
                shape, *args = self._all([entry.shape, *read])
                fields = op, entry.dtype, shape, tuple(args)
                self._add(Kind.NODE, [entry], *fields, bool(entry.author and check_of(entry.op)))
        outputs = tuple([self._output(x, operands) for x in arrays])
        places = self._all(kept)
        return Script(self._slots, list(self._with_lifetimes()), outputs), places

    def _output(self, x: Array, operands: Sequence[Array]) -> Output:
        if id(owner_of(x)) in mirrors.live:
            raise Unrepeatable
        (slot,) = self._all([x._value])
        for number, operand in enumerate(operands):
            if owner_of(x) is owner_of(operand):
                if x is not operand and x._base is None:
                    raise Unrepeatable
                return Output(slot, number, x._mode, x is operand)
        return Output(slot, None, x._mode, False)

    def _all(self, values: Iterable[Any]) -> tuple[int, ...]:
        """The slots that the next instruction reads."""
        places = tuple(map(self._slot, values))
        self._last_uses |= dict.fromkeys(places, len(self._instructions))
        return places

    def _slot(self, value: Any) -> int:
        name = _name(value)
        if name in self._places:
            return self._places[name]
        if type(value) is View:
            self._add(Kind.VIEW, [value], *self._all([value.base, value.shape, value.strides, value.offset]))
        elif type(value) is Table:
            self._add(Kind.TABLE, [value], *self._all([value.base]))
        elif type(value) is Constant and type(value.real) is Size:
            self._add(Kind.NUMBER, [value], with_registers(value.real), value.dtype)
        elif type(value) is Constant or "r" not in name:
            self._places[name] = len(self._slots)
            self._slots.append(with_registers(value))
        else:
            self._add(Kind.FILL, [value], with_registers(value))
        return self._places[name]

    def _add(self, kind: Kind, made: Sequence[Any] | None, *fields: Any) -> None:
        self._instructions.append([int(kind), len(self._slots), *fields])
        for value in made or ():
            place = self._places[_name(value)] = len(self._slots)
            self._slots.append(None)
            self._last_uses[place] = len(self._instructions)
            if type(value) is Node:
                self._births[place] = len(self._instructions)

    def _with_lifetimes(self) -> Iterable[tuple[Any, ...]]:
        """What may launch is told which slots are done with, and which nodes are still to be used."""
        dropped: set[int] = set()
        for now, (kind, target, *fields) in enumerate(self._instructions):
            if kind in (Kind.CALL, Kind.LAUNCH, Kind.EFFECT):
                dead = [
                    place for place, last in self._last_uses.items() if last < now and place not in dropped
                ]
                held = [
                    place for place, birth in self._births.items() if birth <= now < self._last_uses[place]
                ]
                dropped.update(dead)
                fields = [dead, held, *fields]
            yield kind, target, *fields


def _name(value: Any) -> Any:
    """Operands are named by themselves, and numbers by their spelling, in which a register begins with r."""
    return value if isinstance(value, Node | View | Table | Constant) else repr(with_registers(value))
