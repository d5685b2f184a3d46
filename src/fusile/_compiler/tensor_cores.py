"""The instructions that feed tensor cores and drive them, for float16, bfloat16 and float32.

A *block* is 8 x 8 elements, which a warp holds in one word a lane: lane `4 * r + c` has columns `2 * c` and
`2 * c + 1` of row `r`, the first of them in the low bits. All lanes take part in loading and multiplying.
Of float32 a block has four columns, and that lane has column `c`.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar, Variable
from fusile._dtypes import DType

WARP = 32
BLOCK = 8
SQUARE = 64


def start_copy(shared: Pointer, to: Scalar, source: Pointer, at: Scalar, exists: Scalar) -> None:
    """Of 16 aligned bytes of global memory. Unless the source `exists`, it is not read and they are 0."""
    places = (shared.buffer, to.operand), (source.buffer, at.operand)
    shared.builder.add_statement(ir.Instruction("start_copy", places=places, args=(exists.operand,)))


def close_batch(b: Builder) -> None:
    """The copies that this item has started since the last call, if any, are one batch."""
    b.add_statement(ir.Instruction("close_batch"))


def await_batches(b: Builder, but: int) -> None:
    """Waits for this item's batches, `but` for the latest few. Others see them after a barrier."""
    b.add_statement(ir.Instruction(f"await_batches_but_{but}"))


def load_blocks(shared: Pointer, at: Scalar, transposed: bool) -> list[Scalar]:
    """Four blocks. Lane `8 * i + r` says where row `r` of block `i` begins, or its column if `transposed`."""
    b, words = shared.builder, tuple(ir.Register(dt.uint32) for _ in range(4))
    name = "load_transposed_blocks" if transposed else "load_blocks"
    b.add_statement(ir.Instruction(name, words, ((shared.buffer, at.operand),)))
    return [Scalar(b, dt.uint32, word) for word in words]


def add_product(
    totals: Sequence[Variable], left: Sequence[Scalar], right: Sequence[Scalar], dtype: DType
) -> None:
    """`totals += left @ right.T`, of shapes (16, 8), (16, 16) and (8, 16), each in blocks down the columns.

    The totals are float32, so each of their two blocks takes two registers. Operands of float32 have half
    as many columns, and only the first 11 significant bits of each are read.
    """
    b, sums = totals[0].builder, tuple(ir.Register(dt.float32) for _ in totals)
    args = tuple(x.operand for x in (*left, *right, *totals))
    b.add_statement(ir.Instruction(f"add_{dtype.name}_product", sums, args=args))
    for total, value in zip(totals, sums, strict=True):
        total.set(Scalar(b, dt.float32, value))


def word_of(numbers: Sequence[Scalar], dtype: DType) -> Scalar:
    """The neighbours that fill one, rounded to that dtype."""
    b, word = numbers[0].builder, ir.Register(dt.uint32)
    if dtype is dt.float32:
        return b.primitive("bitcast", *numbers, dtype=dt.uint32)
    b.add_statement(ir.Instruction(f"{dtype.name}_word", (word,), args=tuple(x.operand for x in numbers)))
    return Scalar(b, dt.uint32, word)


def split(words: Sequence[Scalar]) -> tuple[list[Scalar], list[Scalar]]:
    """Of float32: what a product reads of each, and the rest."""
    b, parts = words[0].builder, [(ir.Register(dt.uint32), ir.Register(dt.uint32)) for _ in words]
    for word, targets in zip(words, parts, strict=True):
        b.add_statement(ir.Instruction("split_word", targets, args=(word.operand,)))
    return [Scalar(b, dt.uint32, x) for x, _ in parts], [Scalar(b, dt.uint32, x) for _, x in parts]


def made_finite(word: Scalar, dtype: DType) -> Scalar:
    """Infinities and NaNs become the largest numbers."""
    finite = ir.Register(dt.uint32)
    word.builder.add_statement(ir.Instruction(f"finite_{dtype.name}_word", (finite,), args=(word.operand,)))
    return Scalar(word.builder, dt.uint32, finite)


def publish(b: Builder) -> None:
    """Lets `add_square_product` see, after a barrier, what this item has put in shared memory."""
    b.add_statement(ir.Instruction("publish"))


def add_square_product(
    totals: Sequence[Variable], shared: Pointer, left: Scalar, right: Scalar, right_is_transposed: bool
) -> None:
    """`totals += left @ right`, of three squares, by four warps together. Only Hopper has it.

    Each warp has 16 rows of the totals, as `add_product` has them, from left to right. The operands begin at
    multiples of 1,024 bytes, and line `i` of each has its run `j` of 16 bytes in place `j ^ i % 8`.
    """
    b, sums = shared.builder, tuple(ir.Register(dt.float32) for _ in totals)
    shared.buffer.alignment = 1024
    name = f"add_{shared.dtype.name}_square_product{'_transposed' * right_is_transposed}"
    places = (shared.buffer, left.operand), (shared.buffer, right.operand)
    b.add_statement(ir.Instruction(name, sums, places, tuple(x.operand for x in totals)))
    for total, value in zip(totals, sums, strict=True):
        total.set(Scalar(b, dt.float32, value))
