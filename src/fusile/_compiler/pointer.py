"""Memory as a kernel under construction sees it: elements of any dtype, over the IR's plain buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType

if TYPE_CHECKING:
    from fusile._compiler.builder import Builder

ACCESS_BYTES = 16
CACHE_LINE = 64  #: of a CPU
SQUARE = 8  #: the side of what `Pointer.turn` copies


def stored_as(dtype: DType) -> DType:
    """The type of the words that hold `dtype` in memory. A complex number takes two."""
    if dtype is dt.bool_:
        return dt.uint8
    return dt.uint16 if dtype in dt.HALVES else dt.real_part(dtype)


class Pointer:
    """A flat array of `dtype`. Indices are not checked."""

    def __init__(
        self, builder: Builder, dtype: DType, buffer: ir.Buffer, start: Scalar | None = None
    ) -> None:
        self.builder = builder
        self.dtype = dtype
        self.buffer = buffer
        self._start = start
        self._words = dtype.itemsize // buffer.dtype.itemsize

    def after(self, count: Scalar) -> Pointer:
        """What follows so many elements."""
        return Pointer(self.builder, self.dtype, self.buffer, self._index(count.astype(self.builder.index)))

    def parts(self) -> Pointer:
        """The real and imaginary parts of complex elements, in turn."""
        start = None if self._start is None else 2 * self._start
        return Pointer(self.builder, dt.real_part(self.dtype), self.buffer, start)

    def __getitem__(self, index: Scalar | int) -> Scalar:
        return self.load(index, 1)[0]

    def __setitem__(self, index: Scalar | int, value: Any) -> None:
        self.store(index, [value])

    def load(self, index: Scalar | int, count: int) -> list[Scalar]:
        """`count` neighbours, in as few accesses as can be.

        `count` is a power of two, and the index is aligned to it or to 16 bytes, whichever is less.
        """
        words = [ir.Register(self.buffer.dtype) for _ in range(count * self._words)]
        for start, part in self._accesses(index, words):
            self.builder.add_statement(ir.Load(part, self.buffer, start))
        return [self._decode(words[i : i + self._words]) for i in range(0, len(words), self._words)]

    def store(self, index: Scalar | int, values: Sequence[Any]) -> None:
        """The mirror of `load`. Values are converted to the pointer's dtype."""
        self.buffer.written = True
        words = [word for value in values for word in self._encode(self.builder.astype(value, self.dtype))]
        for start, part in self._accesses(index, words):
            self.builder.add_statement(ir.Store(self.buffer, start, part))

    def can_turn(self, source: Pointer) -> bool:
        return self.dtype is source.dtype and self._words == 1

    def turn(self, lines: Sequence[Scalar], source: Pointer, source_lines: Sequence[Scalar]) -> None:
        """See `ir.Turn`."""
        self.buffer.written = True
        to, of = (
            tuple([x._index(i).operand for i in xs]) for x, xs in ((self, lines), (source, source_lines))
        )
        self.builder.add_statement(ir.Turn(self.buffer, to, source.buffer, of))

    def prefetch(self, index: Scalar, count: int) -> None:
        first = self._index(index) * self._words
        for offset in range(0, count * self._words, CACHE_LINE // self.buffer.dtype.itemsize):
            self.builder.add_statement(ir.Prefetch(self.buffer, (first + offset).operand))

    def peek(self, group: Scalar, index: Scalar | int) -> Scalar:
        """An element of shared memory as another group of the cluster has it."""
        words = [ir.Register(self.buffer.dtype) for _ in range(self._words)]
        first = self._index(index) * self._words
        for offset, word in enumerate(words):
            self.builder.add_statement(ir.Peek(word, self.buffer, (first + offset).operand, group.operand))
        return self._decode(words)

    def atomic(self, kind: str, index: Scalar | int, *values: Any) -> Scalar:
        """An atomic on a real dtype of 32 or 64 bits, bitwise ones on integers only. Gives the old value."""
        self.buffer.written = True
        operands = [self.builder.astype(value, self.dtype) for value in values]
        if self.dtype.kind != "f" or kind in ("add", "exchange"):
            return self._atomic(kind, index, operands)
        b, word = self.builder, dt.int32 if self.dtype is dt.float32 else dt.int64
        if kind == "cas":
            old = self._atomic(kind, index, [b.primitive("bitcast", x, dtype=word) for x in operands])
            return b.primitive("bitcast", old, dtype=self.dtype)
        # "min" and "max" of floats. The first guess is a plain load, which the exchange then confirms.
        seen = b.variable(b.primitive("bitcast", self[index], dtype=word))
        with b.loop() as loop:
            guess = seen.get()
            new = b.apply(f"{kind}imum", b.primitive("bitcast", guess, dtype=self.dtype), *operands)
            seen.set(self._atomic("cas", index, [guess, b.primitive("bitcast", new, dtype=word)]))
            with b.when(seen == guess):
                b.leave(loop)
        return b.primitive("bitcast", seen, dtype=self.dtype)

    def _atomic(self, kind: str, index: Scalar | int, operands: Sequence[Scalar]) -> Scalar:
        old, args = ir.Register(operands[0].dtype), tuple(x.operand for x in operands)
        bits = old.dtype is not self.dtype
        self.builder.add_statement(ir.Atomic(old, kind, self.buffer, self._index(index).operand, args, bits))
        return Scalar(self.builder, old.dtype, old)

    def _index(self, index: Scalar | int) -> Scalar:
        index = index if isinstance(index, Scalar) else self.builder.constant(index, self.builder.index)
        return index if self._start is None else self._start + index

    def _accesses(self, index: Scalar | int, words: Sequence[Any]) -> list[tuple[ir.Operand, Any]]:
        first = self._index(index)
        if self._words > 1:
            first = first * self._words
        width = ACCESS_BYTES // self.buffer.dtype.itemsize
        return [
            ((first + i if i else first).operand, tuple(words[i : i + width]))
            for i in range(0, len(words), width)
        ]

    def _decode(self, words: Sequence[ir.Operand]) -> Scalar:
        builder = self.builder
        if self.dtype is dt.bool_:
            words = [builder.compute("ne", dt.bool_, words[0], ir.Literal(dt.uint8, 0))]
        elif self.dtype in dt.HALVES:
            words = [builder.from_half_bits(words[0], self.dtype)]
        return Scalar(builder, self.dtype, *words)

    def _encode(self, value: Scalar) -> Sequence[ir.Operand]:
        if self.dtype is dt.bool_:
            return [self.builder.compute("convert", dt.uint8, value.operand)]
        if self.dtype in dt.HALVES:
            return [self.builder.to_half_bits(value.operand, self.dtype)]
        return value.parts
