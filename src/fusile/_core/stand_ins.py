"""Arrays with no device behind them, on which a function is rehearsed to see what it does to the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from fusile._core.array import Array, own, window
from fusile._dtypes import DType
from fusile._fusion.graph import Node, Value, View
from fusile._fusion.layout import Shape
from fusile._fusion.operations import Special
from fusile._native import behind_copies
from fusile._runtime import Engine
from fusile._sizes import Arithmetic


class Unrepeatable(Exception):
    """The function does more than add nodes to the graph and launch them."""


class Call(NamedTuple):
    """`function(*first, *operands)`, which is made anew at every repeat."""

    function: Callable[..., Any]
    first: tuple[Any, ...]
    operands: list[Value]
    results: list[Node]


class Launch(NamedTuple):
    nodes: list[Node]


class Effect(NamedTuple):
    """`function(*first, *operands)`, which changes memory or warns. It takes graph operands and shapes."""

    function: Callable[..., Any]
    first: tuple[Any, ...]
    operands: tuple[Any, ...]


Log: TypeAlias = Sequence[Node | Call | Launch | Effect]


class Stage(Engine):
    """Stands in for an engine. All that would touch a device raises, so a rehearsal can change nothing."""

    log: list[Node | Call | Launch | Effect]

    def __init__(self, engine: Engine, arithmetic: Arithmetic) -> None:
        self.log = []
        self.limits, self.backend = engine.limits, engine.backend
        self.device = object.__new__(type(engine.device))
        vars(self.device).update(vars(engine.device), _engine=self)
        self.origins: dict[Value, Value] = {}  #: where the operands of a lowering lie
        self._arithmetic, self._has_written = arithmetic, False

    def __repr__(self) -> str:
        return f"<Stage for {self.device}>"

    def refuse(self, *arguments: object) -> NoReturn:
        raise Unrepeatable

    allocate = upload = fetch = launch = call = submit = program = refuse  # type: ignore[assignment]

    def evaluate(self, nodes: list[Node]) -> None:
        self.log.append(Launch(nodes.copy()))

    def origin(self, value: Value) -> Value:
        """A write that is only noted has not run the copies of what it changes, so none is trusted."""
        return value if self._has_written else self.origins.get(value) or behind_copies(value)

    def perform(self, function: Callable[..., Any], first: tuple[Any, ...], *operands: Any) -> None:
        self._has_written = True
        self.log.append(Effect(function, first, operands))

    def unknown(self, dtype: DType, shape: Shape) -> Node:
        """A node of which nothing else is known: it may turn out pending or stored."""
        return Node(self, Special.STORED, (), dtype, shape)

    def call_later(
        self, function: Callable[..., Any], first: tuple[Any, ...], operands: Sequence[Array], results: Any
    ) -> list[Array]:
        nodes = [self.unknown(dtype, shape) for shape, dtype, _ in results]
        self.log.append(Call(function, first, [x._value for x in operands], nodes))
        return list(map(own, nodes))

    # These take the numbers of the key in the order in which `_native/graph/recipes.c` puts them.

    def stand_in(self, x: Array) -> Array:
        value = self.value_like(x._value, self._sizes(x.shape))
        if type(value) is View:
            return window(own(value.base), value.shape, value.strides, value.offset, x._mode)
        array = own(value)
        array._mode = x._mode
        return array

    def value_like(self, value: Value, shape: Shape) -> Value:
        if type(value) is Node:
            return self.unknown(value.dtype, shape)
        strides, offset = self._sizes(value.strides), self._arithmetic.input(varies=True)
        return View(self.unknown(value.dtype, self._sizes(value.base.shape)), shape, strides, offset)

    def _sizes(self, numbers: Shape) -> Shape:
        return tuple([self._arithmetic.input() for _ in numbers])
