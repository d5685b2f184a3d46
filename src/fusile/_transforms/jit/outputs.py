"""How to make again what a function leaves behind: its result, and the values that it stores.

Each of these has a place in one list. It begins with the values that the guards have fetched.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusile._core.array import Array, Mode, window
from fusile._frames import Line
from fusile._fusion.graph import Node, View, as_view, base_of
from fusile._fusion.layout import Shape
from fusile._native import ABSENT, array_on, pick
from fusile._transforms.jit import anatomy, copying, purity
from fusile._transforms.jit.guards import Guard
from fusile._transforms.jit.placement import offset_of
from fusile._transforms.jit.snapshot import Snapshot, Unreplayable, put


class Outputs:
    def __init__(self) -> None:
        self.rest: list[Any] = []  #: of the list: constants, and None for what a run makes
        self.arrays: list[
            tuple[int, Any, Shape, Mode]
        ] = []  #: the place, dtype, shape and mode of each result
        self.steps: list[tuple[int, Callable[[Any], Any], list[int]]] = []  #: a place is made from others
        self.stores: list[tuple[Guard, int]] = []
        self.result = 0

    def build(self, reached: list[Any], results: list[Any]) -> Any:
        """Makes the stores, and gives the function's result. `results` is the memory of the new arrays."""
        made = reached
        made += self.rest
        for (place, dtype, shape, mode), memory in zip(self.arrays, results):  # noqa: B905  (that is slower)
            made[place] = array_on(memory, dtype, shape, mode)
        for place, make, parts in self.steps:
            made[place] = make(pick(made, parts))
        for guard, place in self.stores:
            put(guard, made[guard.parent], made[place])
        return made[self.result]


class Description:
    """Takes apart what one call has left. Raises `Unreplayable` for anything that cannot be made again."""

    def __init__(self, snapshot: Snapshot, result: Any, changes: dict[int, Any]) -> None:
        self.outputs = outputs = Outputs()
        self.results: dict[Node, int] = {}  #: the nodes that are new at every run, with their places
        self.viewed: list[Node] = []  #: those from outside that new views show
        self.values: dict[int, Any] = {}  #: all that it has come upon, by id
        self._places: dict[int, int] = {}
        self._snapshot = snapshot
        self._inputs = {base_of(snapshot.values[number]._value): number for number in snapshot.arrays}
        self._unfinished: dict[int, copying.Parts] = {}

        for number, value in changes.items():
            path, line = snapshot.origins[number]
            # A new number fails its own guard at the next call, so that replaying it would gain nothing.
            if not snapshot.can_put(number) or value is ABSENT or anatomy.is_atom(value):
                raise Unreplayable(f"it changes {path}", line)
            outputs.stores.append((snapshot.guards[number], self._place(value, f"it sets {path} to", line)))
        outputs.result = self._place(result, "it returns", snapshot.line)
        modes = {x._value: x._mode for x in self.values.values() if type(x) is Array}
        for node, place in self.results.items():
            outputs.arrays.append((place, node.dtype, node.shape, modes.get(node, Mode.WRITABLE)))

    def _place(self, value: Any, doing: str, line: Line) -> int:
        key = id(value)
        if key in self._places:
            return self._places[key]
        place = None
        if parts := self._unfinished.get(key):  # it holds itself, so it is made empty and filled later
            place = parts.empty and self._step(lambda _, empty=parts.empty: empty())  # type: ignore[misc]
        elif (place := self._describe(value)) is None and (parts := copying.split(value)):
            self._unfinished[key], join = parts, parts.join
            children = [self._place(part, doing, line) for part in parts.children]
            if key in self._places:
                place = self._step(lambda made: join(made[1:], made[0]), self._places[key], *children)
            else:
                place = self._step(join, *children)
        if place is None:
            raise Unreplayable(f"{doing} something that a replay cannot make: {type(value).__name__}", line)
        self._places[key], self.values[key] = place, value
        return place

    def _new_place(self, constant: Any = None) -> int:
        self.outputs.rest.append(constant)
        return len(self._snapshot.values) + len(self.outputs.rest) - 1

    def _step(self, make: Callable[[Any], Any], *parts: int) -> int:
        self.outputs.steps.append((place := self._new_place(), make, list(parts)))
        return place

    def _describe(self, value: Any) -> int | None:
        """The place of a value that need not be taken apart."""
        cls = type(value)
        if id(value) in self._snapshot.numbers:
            return self._snapshot.numbers[id(value)]
        if cls is Array:
            return self._describe_array(value)
        if anatomy.is_atom(value) or purity.is_pure(value) or anatomy.native_base(cls) is np.generic:
            return self._new_place(value)
        if cls is np.ndarray and self._is_separate(value):
            original = value.copy("K")
            return self._step(lambda _: original.copy("K"))
        return None

    def _is_separate(self, host: Any) -> bool:
        """Whether a copy of a new NumPy array is as good, because nothing else shows its memory."""
        owner = host if host.base is None else host.base
        if type(owner) is not np.ndarray or owner.base is not None or host.dtype.hasobject:
            return False
        others = [
            x for x in (*self._snapshot.values, *self.values.values()) if issubclass(type(x), np.ndarray)
        ]
        return host.flags.writeable and not any(np.may_share_memory(host, x) for x in others)

    def _describe_array(self, x: Array) -> int | None:
        view = as_view(x._value)
        node, distance = view.base, view.offset
        if node.recorded:
            source = self.results.get(node) or self.results.setdefault(node, self._new_place())
            if type(x._value) is not View:
                return source
        elif node in self._inputs:
            self.viewed.append(node)
            source = self._inputs[node]
            distance -= offset_of(self._snapshot.values[source])
        else:
            return None
        return self._step(partial(_view, view.shape, view.strides, distance, x._mode), source)


def _view(shape: Shape, strides: Shape, distance: int, mode: Mode, sources: list[Array]) -> Array:
    return window(sources[0], shape, strides, offset_of(sources[0]) + distance, mode)
