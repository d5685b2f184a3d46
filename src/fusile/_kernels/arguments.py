"""Arguments and captured variables, converted as the code reads them and no further.

An object is known by its path from the call. Numbers and arrays at the end of a path travel; the containers,
modules and functions on the way only leave guards in the binding.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.frontend.values import (
    WEAK,
    Computed,
    Input,
    Reference,
    Span,
    Value,
    View,
    full_span,
)
from fusile._compiler.op import Type
from fusile._compiler.typed_function import Cell, Storage
from fusile._core import taping
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._errors import CompileError, KernelArgumentError
from fusile._kernels.binding import NARROW, Binding, placement
from fusile._numpy.scalar_types import ScalarType

#: Modules whose attributes nobody rebinds, so that `math.pi` is a literal.
_STABLE_MODULES = frozenset(["math", "cmath", "numpy", "ml_dtypes", "fusile", "fusile.simt"])

#: A Python int travels as the first of these whose span holds it.
_INTEGER_CLASSES = {dt.int32: (-NARROW, NARROW), dt.int64: full_span(dt.int64), dt.uint64: (2**63, 2**64 - 1)}


@dataclass(frozen=True)
class Passed:
    """An array that compiled code takes: element by element for a cell, whole for a storage."""

    variable: str
    path: str
    captured: bool
    is_argument: bool  #: itself, and not inside one

    def refuse_tracked(self, array: Array, name: str) -> None:
        if taping.is_tracked(array):
            raise KernelArgumentError(
                f"{name}: a gradient depends on {self.path}, and would be lost here. Pass the array as an "
                "argument of an @fs.elementwise function, wrap it in fs.stop_gradient, or use fs.custom_vjp."
            )


class CallSignature(Binding):
    """One call of a function, as it is being compiled."""

    def __init__(
        self, function: FunctionType, args: tuple[Any, ...], keywords: dict[str, Any], broadcasts: bool
    ) -> None:
        super().__init__()
        self.broadcasts = broadcasts
        self.arrays: dict[Cell | Storage, Passed] = {}
        self.paths = 0
        self.function = Path(self, function, function.__name__, "function")
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        self.args = [
            Path(
                self,
                x,
                f"argument {i + 1}" + "".join(f" ({name})" for name in names[i : i + 1]),
                f"args[{i}]",
            )
            for i, x in enumerate(args)
        ]
        self.keywords = {
            name: Path(self, x, f"argument {name}", f"keywords[{self.constant(name)}]")
            for name, x in keywords.items()
        }
        for name, path in [*zip(names, self.args, strict=False), *self.keywords.items()]:
            path.name = name

    def arguments(self) -> tuple[list[Value], dict[str, Value]]:
        self.attempt += 1

        def value(path: Path) -> Value:
            return path.element() if self.broadcasts and type(path.target) is Array else path

        return [value(path) for path in self.args], {
            name: value(path) for name, path in self.keywords.items()
        }

    def number(
        self, expression: str, value: Any, of: Type, dtype: DType, name: str, span: Span | None = None
    ) -> Value:
        source = self.inputs.setdefault(expression, Input(Cell(dtype, name), value))
        if source.pinned:
            return value.item() if isinstance(value, np.generic) else value
        return Computed(source.cell, of, span, {source: 0} if of is int else {}, frozenset([source]))

    def extent(self, expression: str, value: int, narrow: bool, name: str) -> Value:
        dtype, span = (dt.int32, (0, NARROW - 1)) if narrow else (dt.int64, (0, full_span(dt.int64)[1]))
        return self.number(expression, value, int, dtype, name, span)


class Path(Reference):
    def __init__(
        self, call: CallSignature, target: Any, path: str, expression: str, parent: Path | None = None
    ) -> None:
        self.call = call
        self.target = target
        self.path = path
        self.name: str = parent.name if parent else ""
        self.captured: bool = parent.captured if parent else False
        self.fixed = False  #: the same object at every call, so it needs no guard
        self._expression = expression
        self._parent = parent
        self._children: dict[Any, Path] = {}
        self._read: tuple[int, Value] = (-1, None)
        call.paths += 1
        self._variable = f"v{call.paths}"

    def fetch(self) -> str:
        """The variable of the binding that holds the object."""
        if self.fixed:
            return self.call.constant(self.target)
        self.call.add(f"{self._variable} = {self._expression.format(self._parent and self._parent.fetch())}")
        return self._variable

    def _require(self, condition: str, expected: Any) -> None:
        if not self.fixed:
            self.call.require(condition.format(self.fetch(), self.call.constant(expected)))

    # Going deeper

    def _child(self, key: Any, target: Any, path: str, expression: str, name: str) -> Path:
        if key not in self._children:
            self._children[key] = child = Path(self.call, target, path, expression, self)
            child.name = name
        return self._children[key]

    def attribute(self, name: str) -> Path:
        try:
            target = getattr(self.target, name)
        except AttributeError:
            raise KernelArgumentError(
                f"{self.path} ({type(self.target).__name__}) has no attribute `{name}`."
            ) from None
        if isinstance(self.target, ModuleType) and self.target.__name__ in _STABLE_MODULES:
            self.identity()
            return self.beside(target, f"{self.target.__name__}.{name}")
        if isinstance(self.target, np.ndarray | str | bytes):
            raise self.refusal()
        path = self.path if name.startswith("__") else f"{self.path}.{name}"
        return self._child(name, target, path, f"{{0}}.{name}", f"{self.name}_{name}")

    def item(self, key: Any) -> Path:
        if isinstance(self.target, str | bytes | bytearray | memoryview):
            raise self.refusal()
        shown = f'"{key}"' if isinstance(key, str) else key
        if not hasattr(self.target, "__getitem__") or hasattr(self.target, "__dlpack__"):
            raise self.refusal()
        try:
            target = self.target[key]
        except (LookupError, TypeError):
            known = f" Its keys are {list(self.target)[:8]}." if isinstance(self.target, Mapping) else ""
            raise KernelArgumentError(f"{self.path} has no item {shown}.{known}") from None
        self._require("type({0}) is {1}", type(self.target))
        expression = f"{{0}}[{self.call.constant(key)}]"
        return self._child((key,), target, f"{self.path}[{shown}]", expression, f"{self.name}_{key}")

    def variable(self, name: str) -> Path:
        function, key = self.target, self.call.constant(name)
        try:
            if name in function.__code__.co_freevars:
                position = function.__code__.co_freevars.index(name)
                target, expression = (
                    function.__closure__[position].cell_contents,
                    f"{{0}}.__closure__[{position}].cell_contents",
                )
            elif name in function.__globals__:
                target, expression = function.__globals__[name], f"{{0}}.__globals__[{key}]"
            else:
                self._require("{1} not in {0}.__globals__", name)
                return self.beside(function.__builtins__[name], name)
        except (KeyError, ValueError):
            raise CompileError(f"`{name}` is not defined.") from None
        child = self._child(
            (None, name), target, name if callable(target) else f"captured variable {name}", expression, name
        )
        child.captured = True
        child.fixed = self.fixed
        return child

    def beside(self, target: Any, path: str) -> Path:
        child = self._child(id(target), target, path, "", path)
        child.fixed = True
        return child

    # Depending on the object

    def identity(self) -> Any:
        target = self.target
        module = target.__globals__.get("__name__", "") if isinstance(target, FunctionType) else None
        if module is not None and not module.startswith("fusile."):
            self._require("{0}.__code__ is {1}", target.__code__)
        else:
            self._require("{0} is {1}", target)
        return target

    def is_data(self) -> bool:
        return isinstance(self.target, (Array, np.generic, np.dtype, ScalarType, *WEAK))

    def read(self) -> Value:
        if self._read[0] != self.call.attempt:
            self._read = self.call.attempt, self._convert()
        return self._read[1]

    def _convert(self) -> Value:
        target = self.target
        if target is None or isinstance(target, bool):
            return self.identity()
        if type(target) is ScalarType:
            return self.identity().dtype
        self._require("type({0}) is {1}", type(target))
        if type(target) is Array:
            return self._array()
        if isinstance(target, tuple | list):
            self._require("len({0}) == {1}", len(target))
            return tuple(self.item(i) for i in range(len(target)))
        if isinstance(target, np.dtype) and target in dt.ALL:
            return dt.canonical(target)  # its type says which it is
        if isinstance(target, np.generic):
            if target.dtype not in dt.ALL:
                return self
            dtype, value = dt.canonical(target.dtype), target.item()
            number = f"{type(value).__name__}({self.fetch()})"  # ten times as quick as `item`
            return self.call.number(number, value, dtype, dtype, self.name)
        of = next((of for of in WEAK if isinstance(target, of)), None)
        if of is None:
            return self
        if self.fixed:
            return of(target)
        number = self.fetch() if type(target) is of else f"{of.__name__}({self.fetch()})"
        return (
            self._integer(number)
            if of is int
            else self.call.number(number, of(target), of, WEAK[of], self.name)
        )

    def _integer(self, number: str) -> Value:
        value = int(self.target)
        for dtype, (low, high) in _INTEGER_CLASSES.items():
            if low <= value <= high:
                self.call.require(f"{low} <= {number} <= {high}")
                return self.call.number(number, value, int, dtype, self.name, (low, high))
        self._require("{0} == {1}", value)
        return value

    def _passed(self, receiver: Cell | Storage) -> None:
        self._require("{0}._value.dtype is {1}", self.target.dtype)
        self.call.arrays[receiver] = Passed(self.fetch(), self.path, self.captured, self._parent is None)

    def element(self) -> Computed:
        self._passed(cell := Cell(self.target.dtype, self.name))
        return Computed(cell, cell.dtype)

    def _array(self) -> View:
        call, name, v = self.call, self.name, self.fetch()
        self._passed(storage := Storage(self.target.dtype, name))
        guarantees, strides, offset = placement(self.target._value)
        call.add(f"{v}_value = {v}._value")
        call.add(f"{v}_shape = {v}_value.shape")
        found = f"dense({v}_shape) if type({v}_value) is Node else placement({v}_value)"
        call.add(f"{v}_guarantees, {v}_strides, {v}_offset = {found}")
        call.require(f"{v}_guarantees == {call.constant(guarantees)}")
        index = dt.int32 if guarantees.narrow else dt.int64
        shape = [
            call.extent(f"{v}_shape[{axis}]", extent, guarantees.narrow, f"{name}_shape{axis}")
            for axis, extent in enumerate(self.target.shape)
        ]
        steps = [
            call.number(f"{v}_strides[{axis}]", stride, index, index, f"{name}_stride{axis}")
            for axis, stride in enumerate(strides[: len(strides) - guarantees.unit_stride])
        ]
        steps += [1] * guarantees.unit_stride
        start = call.number(f"{v}_offset", offset, index, index, f"{name}_offset")
        return View(
            storage,
            tuple(shape),
            tuple(steps),
            start,
            index,
            element=self.element() if call.broadcasts else None,
            swept=(),
        )

    def refusal(self) -> KernelArgumentError:
        target = self.target
        if isinstance(target, np.ndarray) or hasattr(target, "__dlpack__"):
            library = type(target).__module__.partition(".")[0]
            problem = f"a {library} array, not a Fusile array. Move it with fs.asarray first"
        elif isinstance(target, str):
            problem = "a string, which cannot travel to a device. Pass a number, a bool or a function instead"
        else:
            problem = (
                f"of type {type(target).__name__}. Only numbers, Fusile arrays and trees of them can travel"
            )
        return KernelArgumentError(f"{self.path} is {problem}.")
