"""Values inside a kernel that is being built, with NumPy's dtypes and operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fusile._compiler import ir
from fusile._dtypes import DType

if TYPE_CHECKING:
    from fusile._compiler.builder import Builder


def _forward(name: str) -> Callable[..., Scalar]:
    return lambda self, *others: self.builder.apply(name, self, *others)


def _reflected(name: str) -> Callable[[Scalar, Any], Scalar]:
    return lambda self, other: self.builder.apply(name, other, self)


class Scalar:
    """A value of any dtype. Its parts are one operand, or two for a complex number.

    A half-precision value is a float32 that has been rounded to its dtype.
    """

    __slots__ = ("builder", "dtype", "parts")
    __array_ufunc__ = None

    def __init__(self, builder: Builder, dtype: DType, *parts: ir.Operand) -> None:
        self.builder = builder
        self.dtype = dtype
        self.parts = parts

    @property
    def operand(self) -> ir.Operand:
        (only,) = self.parts
        return only

    @property
    def real(self) -> Scalar:
        if len(self.parts) == 1:
            return self
        return Scalar(self.builder, self.parts[0].dtype, self.parts[0])

    @property
    def imag(self) -> Scalar:
        if len(self.parts) == 1:
            return self.builder.constant(0, self.dtype)
        return Scalar(self.builder, self.parts[1].dtype, self.parts[1])

    def astype(self, dtype: DType) -> Scalar:
        return self.builder.astype(self, dtype)

    def __bool__(self) -> bool:
        raise TypeError("a value in a kernel is not known while the kernel is built")

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __and__, __rand__ = _forward("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _forward("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _forward("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _forward("bitwise_left_shift"), _reflected("bitwise_left_shift")
    __rshift__, __rrshift__ = _forward("bitwise_right_shift"), _reflected("bitwise_right_shift")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _forward("negative"), _forward("abs"), _forward("bitwise_invert")
    __hash__ = object.__hash__


class Variable(Scalar):
    """A scalar that can be assigned. Used as an operand, it gives the value that it has at that point."""

    __slots__ = ()

    def set(self, value: Any) -> None:
        source = self.builder.astype(value, self.dtype)
        for target, part in zip(self.parts, source.parts, strict=True):
            assert isinstance(target, ir.Register)
            self.builder.add_statement(ir.Compute(target, "move", (part,)))

    def get(self) -> Scalar:
        """A copy that later assignments leave alone."""
        copies = [self.builder.compute("move", part.dtype, part) for part in self.parts]
        return Scalar(self.builder, self.dtype, *copies)
