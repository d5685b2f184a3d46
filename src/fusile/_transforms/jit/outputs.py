"""How to make again what a function leaves behind: its result, and the values that it stores."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile._core.array import Array, Mode, window
from fusile._frames import Line
from fusile._fusion.graph import Node, View, as_view, base_of
from fusile._fusion.layout import Layout
from fusile._native import ABSENT
from fusile._transforms.jit import anatomy, copying, purity
from fusile._transforms.jit.guards import Guard
from fusile._transforms.jit.placement import offset_of
from fusile._transforms.jit.snapshot import Snapshot, Unreplayable, put


class From(enum.Enum):
    RESULT = enum.auto()  #: an array that the launches compute, or a view of one
    INPUT_VIEW = enum.auto()  #: a new view of an array that was there before
    REACHED = enum.auto()  #: an object that was there before, by the number of its guard
    CONSTANT = enum.auto()
    JOINED = enum.auto()  #: a new object, made of earlier outputs


class OutputRecipe(NamedTuple):
    source: From
    which: Any
    detail: Any = None


_RESULT, _REACHED, _CONSTANT, _JOINED = From.RESULT, From.REACHED, From.CONSTANT, From.JOINED


class Outputs:
    def __init__(self, outputs: list[OutputRecipe], result: int, stores: list[tuple[Guard, int]]) -> None:
        self._outputs = outputs
        self._result = result
        self.stores = stores

    def build(self, reached: Sequence[Any], results: Sequence[Array]) -> Any:
        """Makes the stores, and gives the function's result."""
        made: list[Any] = []
        for source, which, detail in self._outputs:
            if source is _RESULT:
                value = results[which]
                if type(detail) is Mode:
                    value._mode = detail
                else:
                    value = window(value, *detail)
            elif source is _JOINED:
                value = which([made[part] for part in detail])
            elif source is _CONSTANT:
                value = which
            elif source is _REACHED:
                value = reached[which]
            else:
                shape, strides, distance, mode = detail
                value = window(reached[which], shape, strides, offset_of(reached[which]) + distance, mode)
            made.append(value)
        for guard, place in self.stores:
            put(guard, reached[guard.parent], made[place])
        return made[self._result]


class Description:
    """Takes apart what one call has left. Raises `Unreplayable` for anything that cannot be made again."""

    def __init__(self, snapshot: Snapshot, result: Any, changes: dict[int, Any]) -> None:
        self.results: dict[Node, int] = {}  #: the nodes that are new at every run
        self.viewed: list[Node] = []  #: those from outside that new views show
        self.arrays: list[Array] = []
        self._snapshot = snapshot
        self._inputs = {base_of(snapshot.values[number]._value): number for number in snapshot.arrays}
        self._outputs: list[OutputRecipe] = []
        #: By id. Holding the object keeps the id its own.
        self.places: dict[int, tuple[int, Any]] = {}
        self._unfinished: dict[int, copying.Parts] = {}

        stores = []
        for number, value in changes.items():
            guard, (path, line) = snapshot.guards[number], snapshot.origins[number]
            # A new number fails its own guard at the next call, so that replaying it would gain nothing.
            if not snapshot.can_put(number) or value is ABSENT or anatomy.is_atom(value):
                raise Unreplayable(f"it changes {path}", line)
            stores.append((guard, self._place(value, f"it sets {path} to", line)))
        place = self._place(result, "it returns", snapshot.line)
        self.outputs = Outputs(self._outputs, place, stores)

    def _place(self, value: Any, doing: str, line: Line) -> int:
        """Where among the outputs the value is made."""
        if id(value) in self.places:
            return self.places[id(value)][0]
        output: OutputRecipe | None = None
        if parts := self._unfinished.get(id(value)):  # it holds itself, so it is made empty and filled later
            output = parts.empty and OutputRecipe(From.JOINED, lambda _, empty=parts.empty: empty(), ())
        elif not (output := self._describe(value)) and (parts := copying.split(value)):
            self._unfinished[id(value)] = parts
            children = [self._place(part, doing, line) for part in parts.children]
            output = OutputRecipe(From.JOINED, parts.join, children)
            if id(value) in self.places:
                children.append(self.places[id(value)][0])
                output = output._replace(which=lambda made, join=parts.join: join(made[:-1], made[-1]))
        if output is None:
            raise Unreplayable(f"{doing} something that a replay cannot make: {type(value).__name__}", line)
        self._outputs.append(output)
        self.places[id(value)] = len(self._outputs) - 1, value
        return len(self._outputs) - 1

    def _describe(self, value: Any) -> OutputRecipe | None:
        """For a value that need not be taken apart."""
        cls = type(value)
        if cls is Array:
            self.arrays.append(value)
        if id(value) in self._snapshot.numbers:
            return OutputRecipe(From.REACHED, self._snapshot.numbers[id(value)])
        if cls is Array:
            return self._describe_array(value)
        if anatomy.is_atom(value) or purity.is_pure(value) or anatomy.native_base(cls) is np.generic:
            return OutputRecipe(From.CONSTANT, value)
        if cls is np.ndarray and self._is_separate(value):
            original = value.copy("K")
            return OutputRecipe(From.JOINED, lambda _: original.copy("K"), ())
        return None

    def _is_separate(self, host: Any) -> bool:
        """Whether a copy of a new NumPy array is as good, because nothing else shows its memory."""
        owner = host if host.base is None else host.base
        if type(owner) is not np.ndarray or owner.base is not None or host.dtype.hasobject:
            return False
        others = [*self._snapshot.values, *[x for _, x in self.places.values()]]
        return host.flags.writeable and not any(
            isinstance(x, np.ndarray) and np.may_share_memory(host, x) for x in others
        )

    def _describe_array(self, x: Array) -> OutputRecipe | None:
        view = as_view(x._value)
        node = view.base
        layout: Layout = view.shape, view.strides, view.offset
        if node.recorded:
            number = self.results.setdefault(node, len(self.results))
            return OutputRecipe(
                From.RESULT, number, (*layout, x._mode) if type(x._value) is View else x._mode
            )
        if node not in self._inputs:
            return None
        self.viewed.append(node)
        distance = view.offset - offset_of(self._snapshot.values[self._inputs[node]])
        return OutputRecipe(
            From.INPUT_VIEW, self._inputs[node], (view.shape, view.strides, distance, x._mode)
        )
