"""The warm path of a call, written out as Python while the call is first compiled.

Each thing that the front end learns of an argument or a capture adds a line that fetches it, and a guard
that it is still so. The finished function gives what travels to the device, or None if a guard fails.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from fusile._compiler.frontend.values import Assumption, Input
from fusile._core.array import Array
from fusile._fusion.graph import Node, Value
from fusile._fusion.layout import Shape, c_strides

#: Integers and sizes below this are "narrow". Sums of two of them still fit in 32 bits.
NARROW = 1 << 30

#: Takes the function, its arguments, its keyword arguments and the size of the launch.
Fetch: TypeAlias = Callable[..., tuple[list[Array], tuple[Any, ...]] | None]


class ArrayGuarantees(NamedTuple):
    """What compiled code may rely on of an array that it indexes."""

    ndim: int
    narrow: bool
    unit_stride: bool  #: along the last axis


def placement(value: Value) -> tuple[ArrayGuarantees, Shape, int]:
    """An array's guarantees, strides and offset."""
    if type(value) is Node:
        return _dense(value.shape)
    return _guarantees(value.shape, value.strides, value.base.shape), value.strides, value.offset


@lru_cache(maxsize=1024)
def _dense(shape: Shape) -> tuple[ArrayGuarantees, Shape, int]:
    """The `placement` of a whole node, which a warm call gets without entering a Python function."""
    return _guarantees(shape, c_strides(shape), shape), c_strides(shape), 0


@lru_cache(maxsize=1024)
def _guarantees(shape: Shape, strides: Shape, whole: Shape) -> ArrayGuarantees:
    narrow = max([math.prod(whole), *shape, *map(abs, strides)]) < NARROW
    return ArrayGuarantees(len(shape), narrow, strides[-1:] == (1,))


class Binding:
    def __init__(self) -> None:
        self.inputs: dict[str, Input] = {}  #: by the expression that gives the number
        self.attempt = 0  #: counts the front end's restarts
        self._lines: dict[str, None] = {}
        self._names: dict[int, str] = {}
        self._namespace: dict[str, Any] = {"placement": placement, "dense": _dense, "Node": Node}

    def constant(self, value: Any) -> str:
        """An expression for an object. The user's strings never become code."""
        name = self._names.setdefault(id(value), f"k{len(self._names)}")
        self._namespace[name] = value
        return name

    def add(self, line: str) -> None:
        self._lines[line] = None

    def require(self, condition: str) -> None:
        self.add(f"if not ({condition}): return None")

    def spelling(self, source: Input | None) -> str:
        return next((expression for expression, known in self.inputs.items() if known is source), "0")

    def finish(
        self, assumptions: Iterable[Assumption], arrays: Iterable[str], numbers: Iterable[str]
    ) -> Fetch:
        for expression, source in self.inputs.items():
            if source.pinned:
                self.require(f"{expression} == {self.constant(source.value)}")
        for small, offset, large in assumptions:
            if small is not large:
                self.require(f"{self.spelling(small)} + {offset} < {self.spelling(large)}")
        result = f"return [{', '.join(arrays)}], ({''.join(f'{number}, ' for number in numbers)})"
        lines = [
            "def fetch(function, args, keywords, size):",
            "    try:",
            *[f"        {line}" for line in (*self._lines, result)],
            "    except (AttributeError, LookupError, TypeError, ValueError):",
            "        return None",
        ]
        exec("\n".join(lines), self._namespace)
        return self._namespace["fetch"]
