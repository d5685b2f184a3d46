"""Philox4x32-10 (Salmon et al. 2011, "Parallel Random Numbers: As Easy as 1, 2, 3"), as a fused operation.

A block of four words is a pure function of a 64-bit key and a 128-bit counter. The counter holds 48 bits of
position in the array, 16 that count an element's attempts, and the 64-bit number of the draw. So an element
is the same whichever kernel computes it, and however often.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar, Variable
from fusile._dtypes import DType

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10

#: No sampler here comes near it, unless a parameter is NaN.
_MOST_ATTEMPTS = 256


def philox(key: Sequence[Scalar], counter: Sequence[Scalar]) -> list[Scalar]:
    words = list(counter)
    for _ in range(_ROUNDS):
        (low0, high0), (low1, high1) = map(_product, words[::2], _MULTIPLIERS)
        words = [high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0]
        key = [part + step for part, step in zip(key, _KEY_STEPS, strict=True)]
    return words


def _product(word: Scalar, multiplier: int) -> tuple[Scalar, Scalar]:
    return word * multiplier, word.builder.primitive("mulhi", word, multiplier)


def _halves(word: Scalar) -> list[Scalar]:
    return [word.astype(dt.uint32), (word >> 32).astype(dt.uint32)]


class Bits:
    """The random words of one element, as wide as its dtype."""

    def __init__(self, b: Builder, dtype: DType, key: Scalar, draw: Scalar, position: Scalar) -> None:
        self.builder, self.dtype, self.position = b, dtype, position
        self._key, self._draw = _halves(key), _halves(draw)

    def _block(self, position: Scalar, attempt: Scalar | int) -> list[Scalar]:
        low, high = _halves(position.astype(dt.uint64))
        words = philox(self._key, [low, high | attempt << 16, *self._draw])
        if self.dtype.itemsize == 4:
            return words
        wide = [word.astype(dt.uint64) for word in words]
        return [wide[0] | wide[1] << 32, wide[2] | wide[3] << 32]

    def pair(self) -> list[Scalar]:
        """Two words, shared with a neighbour. Where one item computes a block's elements, it is made once."""
        if self.dtype.itemsize == 8:
            return self._block(self.position >> 1, 0)
        words, is_second = self._block(self.position >> 2, 0), self.position & 2 != 0
        return [self.builder.select(is_second, words[k + 2], words[k]) for k in (0, 1)]

    def word(self) -> Scalar:
        first, second = self.pair()
        return self.builder.select(self.position & 1 != 0, second, first)

    @contextmanager
    def attempts(self, result: Variable) -> Iterator[Attempt]:
        """A loop that goes on until an attempt accepts a value as the result."""
        b = self.builder
        with b.block() as done, b.range(0, _MOST_ATTEMPTS, unroll=1) as number:

            def accept(condition: Scalar, value: Any) -> None:
                with b.when(condition):
                    result.set(value)
                    b.leave(done)

            yield Attempt(lambda k: self._block(self.position, 2 * number.astype(dt.uint32) + k + 1), accept)


@dataclass(frozen=True)
class Attempt:
    block: Callable[[int], list[Scalar]]  #: the first or the second of this attempt's own
    accept: Callable[[Scalar, Any], None]


@dataclass(frozen=True)
class Sample:
    """(key, draw, position, *parameters): one element of a draw."""

    sampler: Callable[..., Scalar]
    dtype: DType  #: that it computes in
    cost = 120

    @property
    def name(self) -> str:
        return f"random_{self.sampler.__name__}"

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        return self.sampler(Bits(builder, self.dtype, *operands[:3]), *operands[3:])
