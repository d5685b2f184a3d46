"""Conversions of half precision for CPUs with no instruction for them. All round to nearest, ties to even."""

from __future__ import annotations

from fusile import _dtypes as dt
from fusile._compiler.llvm.floats import bits_of, from_bits
from fusile._compiler.scalar import Scalar

_REBIAS = (127 - 15) << 23


def _round_off(bits: Scalar, count: int) -> Scalar:
    """Drops the `count` lowest bits. A carry out of the fraction rightly raises the exponent."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def float_to_bfloat(x: Scalar) -> Scalar:
    return x.builder.select(x != x, 0x7FC0, _round_off(bits_of(x), 16)).astype(dt.uint16)


def float_to_half(x: Scalar) -> Scalar:
    b, size = x.builder, abs(x)
    normal = b.primitive("min", _round_off(bits_of(size) - _REBIAS, 13), 0x7C00)
    # The spacing of float32 above 0.5 is that of the subnormal halves, so the addition does the rounding.
    subnormal = bits_of(size + 0.5) & 0x7FF
    magnitude = b.select(x != x, 0x7E00, b.select(size < 2.0**-14, subnormal, normal))
    return (magnitude | (bits_of(x) >> 16 & 0x8000)).astype(dt.uint16)


def half_to_float(bits: Scalar) -> Scalar:
    b, wide = bits.builder, bits.astype(dt.uint32)
    size = wide & 0x7FFF
    normal = (size << 13) + _REBIAS
    subnormal = bits_of(size.astype(dt.int32).astype(dt.float32) * 2.0**-24)
    magnitude = b.select(size < 0x400, subnormal, b.select(size < 0x7C00, normal, normal + _REBIAS))
    return from_bits(magnitude | (wide & 0x8000) << 16)
