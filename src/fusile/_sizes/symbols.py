"""Integers that note what is done with them."""

from __future__ import annotations

import enum
import math
import operator
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

#: Registers have 128 bits, which the multiplier that stands for a 64-bit division needs.
REGISTER_BYTES = 16
UNBOUNDED = (1 << 8 * REGISTER_BYTES - 1) - 1


class Operation(enum.IntEnum):
    """`_native/graph/cases.c` has the same list."""

    INPUT, CONSTANT, ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, EQUAL = range(8)


INPUT, CONSTANT, ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, EQUAL = Operation
_FUNCTIONS = {
    ADD: operator.add,
    SUBTRACT: operator.sub,
    MULTIPLY: operator.mul,
    DIVIDE: operator.floordiv,
    REMAINDER: operator.mod,
    EQUAL: operator.eq,
}


class Register(int):
    """Where the C extension finds the value of a size."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"r{int(self)}"


class Arithmetic:
    """All that has been done with the numbers of one key."""

    def __init__(self, numbers: Sequence[int], is_general: bool) -> None:
        """Unless it `is_general`, only the inputs that are said to vary become sizes."""
        self._numbers = iter(numbers)
        self._is_general = is_general
        #: Two words for each input: the place of the input that it must equal, or else -1 and its value.
        self._expected = array("q")
        self._inputs: dict[int, Size] = {}
        self._steps: dict[tuple[int, int, int], Size] = {}
        self.hashed: dict[int, Size] = {}
        self.is_open = True

    def input(self, varies: bool = False) -> Any:
        """The next number of the key. Equal ones are one size, and 0 and 1 are themselves."""
        value, place = next(self._numbers), len(self._expected) // 2
        if varies:
            size = self._step(INPUT, place, 0, value)
        elif self._is_general and abs(value) > 1:
            if value not in self._inputs:
                self._inputs[value] = self._step(INPUT, place, 0, value)
            size = self._inputs[value]
        else:
            self._expected.extend((-1, value))
            return value
        self._expected.extend((size.step[1], 0))
        return size

    def compute(self, operation: Operation, a: Size | int, b: Size | int) -> Size:
        x, y = self._operand(a), self._operand(b)
        if x.register > y.register and operation in (ADD, MULTIPLY, EQUAL):
            x, y = y, x
        return self._step(operation, x.register, y.register, _FUNCTIONS[operation](x.value, y.value))

    def _operand(self, x: Size | int) -> Size:
        if not isinstance(x, Size):
            constant = self._step(CONSTANT, x, 0, x)
            constant.low = constant.high = x
            return constant
        if x.arithmetic is not self:
            raise RuntimeError("a size has outlived its arithmetic")
        return x

    def _step(self, operation: Operation, a: int, b: int, value: int) -> Size:
        step = operation, a, b
        found = self._steps.get(step)
        if found is None:
            self.check_open()
            found = self._steps[step] = Size(self, len(self._steps), step, int(value))
        return found

    def check_open(self) -> None:
        if not self.is_open:
            raise RuntimeError("a size has outlived its arithmetic")

    def close(self) -> tuple[bytes, bytes]:
        """What the inputs must equal, and the steps, each with the range in which its result must lie."""
        steps = []
        for size in self._steps.values():
            operation, a, b = size.step
            steps.append(array("i", (operation, 0 if operation is CONSTANT else a, b)).tobytes())
            steps += [end.to_bytes(REGISTER_BYTES, "little", signed=True) for end in (size.low, size.high)]
        self.is_open, self._steps, self._inputs, self.hashed = False, {}, {}, {}
        return self._expected.tobytes(), b"".join(steps)


def _arithmetic(operation: Operation, neutral: int | None, reflected: bool = False) -> Callable[..., Any]:
    function = _FUNCTIONS[operation]

    def method(self: Size, other: Any) -> Any:
        kind = type(other)
        if kind is int or kind is bool:
            if other == neutral:
                return self
            if not other and (operation is MULTIPLY or (reflected and operation is not SUBTRACT)):
                return 0
            if operation is REMAINDER and other == 1 and not reflected:
                return 0
        elif kind is float:
            return function(other, int(self)) if reflected else function(int(self), other)
        elif kind is not Size:
            return NotImplemented
        elif other is self and operation is SUBTRACT:
            return 0
        a, b = (other, self) if reflected else (self, other)
        result = self.arithmetic.compute(operation, a, b)
        # The 0 and 1 of `n % n` and `n // n` must be plain, to be the same keys as those that are written
        # out.
        divides = operation in (DIVIDE, REMAINDER) and type(b) is Size and abs(result.value) <= 1
        return int(result) if divides and self.arithmetic.compute(REMAINDER, a, b) == 0 else result

    return method


def _pinning(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        return function(pinned(other), int(self)) if reflected else function(int(self), pinned(other))

    return method


@dataclass(eq=False, repr=False, slots=True)
class Size:
    """Stands for an `int`. Whatever cannot be noted, such as `range(size)`, pins it to its present value."""

    arithmetic: Arithmetic
    register: int
    step: tuple[int, int, int]
    value: int
    low: int = -UNBOUNDED
    high: int = UNBOUNDED

    __add__ = __radd__ = _arithmetic(ADD, 0)
    __mul__ = __rmul__ = _arithmetic(MULTIPLY, 1)
    __sub__, __rsub__ = _arithmetic(SUBTRACT, 0), _arithmetic(SUBTRACT, None, reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic(DIVIDE, 1), _arithmetic(DIVIDE, None, reflected=True)
    __mod__, __rmod__ = _arithmetic(REMAINDER, None), _arithmetic(REMAINDER, None, reflected=True)
    __truediv__, __rtruediv__ = _pinning(operator.truediv), _pinning(operator.truediv, reflected=True)
    __and__ = __rand__ = _pinning(operator.and_)
    __pow__, __rlshift__ = _pinning(operator.pow), _pinning(operator.lshift, reflected=True)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __lshift__(self, bits: int) -> Any:
        return self * (1 << bits)

    def __rshift__(self, bits: int) -> Any:
        return self // (1 << bits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> int:
        size, bits = abs(self), self.value.bit_length()
        size._confine(1 << bits >> 1, (1 << bits) - 1)
        return bits

    def __index__(self) -> int:
        self._confine(self.value, self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(int(self) if self.arithmetic.is_open else self.value)

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __eq__(self, other: object) -> bool:
        if type(other) is Size:
            return other is self or (other.arithmetic is self.arithmetic and self - other == 0)
        if not isinstance(other, int):
            return int(self) == other if isinstance(other, float) else NotImplemented
        if self.value == other:
            self._confine(other, other)
        elif self.low <= other <= self.high:
            int(self.arithmetic.compute(EQUAL, self, other))
        return self.value == other

    def __hash__(self) -> int:
        """Equal sizes are one key. None is the same key as an `int`, so no cache confuses the two."""
        twin = self.arithmetic.hashed.setdefault(self.value, self)
        return id(twin if twin == self else self)

    def __lt__(self, other: Any) -> bool:
        return self._is_below(other, 0)

    def __le__(self, other: Any) -> bool:
        return self._is_below(other, 1)

    def __gt__(self, other: Any) -> bool:
        return not self._is_below(other, 1)

    def __ge__(self, other: Any) -> bool:
        return not self._is_below(other, 0)

    def _is_below(self, other: Any, slack: int) -> bool:
        if type(other) is Size:
            return bool(self - other < slack)
        if isinstance(other, float):
            value = self.value if math.isinf(other) else int(self)
            return value <= other if slack else value < other
        bound = operator.index(other) + slack
        self._confine(*((-UNBOUNDED, bound - 1) if self.value < bound else (bound, UNBOUNDED)))
        return self.value < bound

    def _confine(self, low: int, high: int) -> None:
        if low > self.low or high < self.high:
            self.arithmetic.check_open()
            self.low, self.high = max(self.low, low), min(self.high, high)


def pinned(value: T) -> T:
    """A number, or nested tuples of any kind, with each size pinned and replaced by its value."""
    return _replaced(value, int)


def with_registers(value: T) -> T:
    """The same with each size replaced by its register, unless it is pinned already."""
    return _replaced(value, lambda size: size.value if size.low == size.high else Register(size.register))


def _replaced(value: Any, replace: Callable[[Size], int]) -> Any:
    if type(value) is Size:
        return replace(value)
    if not isinstance(value, tuple):
        return value
    parts = [_replaced(part, replace) for part in value]
    return value if all(map(operator.is_, parts, value)) else tuple.__new__(type(value), parts)
