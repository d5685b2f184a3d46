"""Code for integer ops. Nothing traps, and every result is defined, as NumPy defines it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.op import Code
from fusile._compiler.scalar import Scalar

if TYPE_CHECKING:
    from fusile._compiler.builder import Builder


def unsigned(x: Scalar) -> Scalar:
    return x.astype(dt.WORDS[x.dtype.itemsize])


def _known(x: Scalar) -> int | None:
    return int(x.operand.value) if isinstance(x.operand, ir.Literal) else None


def _is_power_of_two(n: int | None) -> bool:
    return n is not None and n > 0 and n.bit_count() == 1


def compare(b: Builder, x: Scalar, y: Scalar, primitive: str) -> Scalar:
    if x.dtype is y.dtype:
        if x.dtype is dt.bool_:
            x, y = x.astype(dt.uint8), y.astype(dt.uint8)
        return b.primitive(primitive, x, y)
    signed_first = x.dtype is dt.int64
    if_negative = primitive == "ne" or (primitive != "eq" and signed_first)
    as_unsigned = b.primitive(primitive, unsigned(x), unsigned(y))
    return b.select((x if signed_first else y) < 0, if_negative, as_unsigned)


def absolute(b: Builder, x: Scalar) -> Scalar:
    return b.select(x < 0, -x, x)


def sign(b: Builder, x: Scalar) -> Scalar:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def reciprocal(b: Builder, x: Scalar) -> Scalar:
    return b.select(abs(x) == 1, x, 0)


def _divmod(b: Builder, x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """C's quotient and remainder, with both 0 for a divisor of 0, and MIN / -1 wrapping."""
    if _known(y) not in (None, 0, -1):
        return b.primitive("div", x, y), b.primitive("rem", x, y)
    special = y == 0 if x.dtype.kind == "u" else (y == 0) | (y == -1)
    divisor = b.select(special, 1, y)
    return b.select(special, x * y, b.primitive("div", x, divisor)), b.primitive("rem", x, divisor)


def _rounded_up(remainder: Scalar, y: Scalar) -> Scalar:
    """Whether truncation gave a quotient above the floor."""
    return remainder < 0 if (_known(y) or 0) > 0 else (remainder != 0) & ((remainder ^ y) < 0)


def floor_divide(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    divisor = _known(y)
    if divisor and _is_power_of_two(divisor):
        return x >> (divisor.bit_length() - 1)
    quotient, rest = _divmod(b, x, y)
    return quotient if x.dtype.kind == "u" else quotient - _rounded_up(rest, y).astype(x.dtype)


def remainder(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    divisor = _known(y)
    if divisor and _is_power_of_two(divisor):
        return x & (divisor - 1)
    rest = fmod(b, x, y)
    return rest if x.dtype.kind == "u" else b.select(_rounded_up(rest, y), rest + y, rest)


def fmod(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    return _divmod(b, x, y)[1]


def shift(primitive: str) -> Code:
    def code(b: Builder, x: Scalar, count: Scalar) -> Scalar:
        width = 8 * x.dtype.itemsize
        if _known(count) in range(width):
            return b.primitive(primitive, x, count)
        within = unsigned(count) < width
        shifted = b.primitive(primitive, x, b.select(within, count, width - 1))
        return shifted if primitive == "shr" and x.dtype.kind == "i" else b.select(within, shifted, 0)

    return code


def power(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """By squaring. A negative exponent is a fault, since NumPy refuses it."""
    if y.dtype.kind == "i" and (_known(y) is None or (_known(y) or 0) < 0):
        with b.when(y < 0):
            b.fault(lambda details: ValueError(negative_power(details[0])), y)
    result, base, bits = b.variable(1, x.dtype), b.variable(x), b.variable(unsigned(y))
    with b.loop() as loop:
        result.set(b.select((bits & 1) != 0, result * base, result))
        bits.set(bits >> 1)
        with b.when(bits == 0):
            b.leave(loop)
        base.set(base * base)
    return result.get()


def negative_power(exponent: object) -> str:
    return (
        f"pow: integers to negative integer powers are not allowed, and an exponent is {exponent}. "
        "Make the base or the exponent a float."
    )


def gcd(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    larger, smaller = b.variable(unsigned(abs(x))), b.variable(unsigned(abs(y)))
    with b.loop() as loop:
        with b.when(smaller == 0):
            b.leave(loop)
        rest = b.primitive("rem", larger, smaller)
        larger.set(smaller)
        smaller.set(rest)
    return larger.get()


def lcm(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    return unsigned(abs(x)) // gcd(b, x, y) * unsigned(abs(y))


def bitwise_count(b: Builder, x: Scalar) -> Scalar:
    return b.primitive("popcount", unsigned(abs(x)))
