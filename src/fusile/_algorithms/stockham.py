"""Fourier transforms along the middle axis of dense (outer, length, inner) memory, with no library.

Stockham's algorithm has a pass for each factor of the length. A pass joins `radix` transforms into one that
is so many times as long, and writes them to new memory in an order that needs no reversal at the end.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.groups import GROUP, index_type, launch
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._integers import ceil_div, power_above
from fusile._runtime import Memory

_RADICES = 8, 4, 2, 3, 5, 7


class _Variant(NamedTuple):
    dtype: DType
    index_type: DType
    group: int
    radix: int


def factors(length: int) -> list[int] | None:
    """The radix of each pass, or None if the length has a prime factor that is too large."""
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def fast_length(least: int) -> int:
    """One that has `factors`, and is at most a quarter longer."""
    return min(odd * power_above(ceil_div(least, odd)) for odd in (1, 3, 5, 7))


def transform(source: Memory, dtype: DType, outer: int, length: int, inner: int, inverse: bool) -> Memory:
    """Unscaled, of complex numbers. The length is at least 2, and has `factors`."""
    engine, size, done = source.engine, outer * length * inner, 1
    index, group = index_type(engine.limits, 2 * size), min(GROUP, engine.limits.group_size)
    for radix in factors(length) or ():
        out, items = engine.allocate(size * dtype.itemsize), size // radix
        scalars = items, items // outer, done, inner, -1.0 if inverse else 1.0
        variant = _Variant(dtype, index, group, radix)
        launch(engine, _build_pass, variant, ceil_div(items, group), [out, source], *scalars)
        source, done = out, done * radix
    return source


def _build_pass(variant: _Variant) -> ir.Kernel:
    """An item takes one frequency of each of the transforms so far, whose length is `done`."""
    b = Builder(f"fft_radix_{variant.radix}", index=variant.index_type, group=(variant.group, 1, 1))
    out, source = b.buffer(variant.dtype, "out"), b.buffer(variant.dtype, "source")
    items, apart, done, inner = (b.parameter(b.index, name) for name in ("items", "apart", "done", "inner"))
    item, radix, sign = b.global_id(), variant.radix, b.parameter(dt.real_part(variant.dtype), "sign")

    def mirrored(z: Scalar) -> Scalar:  # the inverse is the conjugate of the conjugate's transform
        return b.complex(z.real, sign * z.imag)

    with b.when(item < items):
        column, place = b.primitive("rem", item, apart), b.primitive("rem", item, done * inner)
        values = [mirrored(source[(item - column) * radix + column + r * apart]) for r in range(radix)]
        frequency = b.primitive("div", place, inner)
        twiddles: dict[int, Scalar] = {}
        for r in range(1, radix):
            if rest := r & (r - 1):
                twiddles[r] = twiddles[rest] * twiddles[r - rest]
            else:
                twiddles[r] = _root(b, r * frequency, radix * done, sign.dtype)
            values[r] = b.select(frequency == 0, values[r], values[r] * twiddles[r])
        for r, value in enumerate(_butterfly(b, values)):
            out[(item - place) * radix + place + r * done * inner] = mirrored(value)
    return b.finish()


def _root(b: Builder, k: Scalar, n: Scalar, dtype: DType) -> Scalar:
    """`exp(-2j * pi * k / n)`. Taking off whole quarter turns in integers keeps it accurate."""
    quarters = b.primitive("div", 4 * k + (n >> 1), n)
    angle = (quarters * n - 4 * k).astype(dtype) / n.astype(dtype) * (math.pi / 2)
    z = b.complex(b.cos(angle), b.sin(angle))
    z = b.select(quarters & 1 != 0, _turned(b, z), z)
    return b.select(quarters & 2 != 0, -z, z)


def _turned(b: Builder, z: Scalar) -> Scalar:
    """`-1j * z`"""
    return b.complex(z.imag, -z.real)


def _butterfly(b: Builder, x: Sequence[Scalar]) -> list[Scalar]:
    """The transform of a few values in registers."""
    n = len(x)
    roots = [cmath.exp(-2j * math.pi * k / n) for k in range(n)]
    if n % 2 == 0:
        even, odd = _butterfly(b, x[::2]), _butterfly(b, x[1::2])
        odd[1:] = [_turned(b, z) if 4 * k == n else z * roots[k] for k, z in enumerate(odd) if k]
        return [*map(b.add, even, odd), *map(b.subtract, even, odd)]

    def weighted(terms: dict[int, Scalar], weights: list[float], k: int) -> Scalar:
        first, *others = [
            b.complex(z.real * weights[j * k % n], z.imag * weights[j * k % n]) for j, z in terms.items()
        ]
        return sum(others, first)

    # The roots of j and -j are conjugates, so their terms share a cosine and a sine.
    half, y = range(1, n // 2 + 1), list(x)
    sums, differences = {j: x[j] + x[-j] for j in half}, {j: x[j] - x[-j] for j in half}
    y[0] = sum(sums.values(), x[0])
    for k in half:
        cosines = x[0] + weighted(sums, [root.real for root in roots], k)
        sines = _turned(b, weighted(differences, [root.imag for root in roots], k))
        y[k], y[-k] = cosines - sines, cosines + sines
    return y
