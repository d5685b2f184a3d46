"""The instructions of tensor cores as PTX's manual describes them, in shared memory and barriers."""

import math

from fusile import _dtypes as dt
from fusile._compiler import tensor_cores
from fusile._compiler.scalar import Scalar
from fusile._fusion import recall

#: The bits of a float32 that a product reads.
READ = 0xFFFFE000


def play(monkeypatch):
    monkeypatch.setattr(recall, "_key", lambda *_: None)  # what is built from now on is not the library's
    copying = start_copy, close_batch, await_batches, load_blocks
    for function in (*copying, add_product, word_of, split, made_finite):
        monkeypatch.setattr(tensor_cores, function.__name__, function)


def start_copy(shared, to, source, at, exists):
    b, run = shared.builder, 16 // shared.dtype.itemsize
    shared.store(to, [0] * run)
    with b.when(exists):
        shared.store(to, source.load(at, run))


def close_batch(b):
    pass


def await_batches(b, but):
    pass


def word_of(numbers, dtype):
    b = numbers[0].builder
    if dtype is dt.float32:
        return b.primitive("bitcast", *numbers, dtype=dt.uint32)
    low, high = (Scalar(b, dt.uint16, b.to_half_bits(x.operand, dtype)).astype(dt.uint32) for x in numbers)
    return low | high << 16


def single(word):
    return word.builder.primitive("bitcast", word, dtype=dt.float32)


def split(words):
    leading = [word & READ for word in words]
    return leading, [
        word_of([single(x) - single(y)], dt.float32) for x, y in zip(words, leading, strict=True)
    ]


def made_finite(word, dtype):
    b, largest = word.builder, 0x7BFF if dtype is dt.float16 else 0x7F7F
    low, high = (half & 0x8000 | b.minimum(half & 0x7FFF, largest) for half in (word, word >> 16))
    return low | high << 16


def shuffle(b, value, lane):
    """Of a float32."""
    lane = lane if isinstance(lane, Scalar) else b.position("local_id") & 31 ^ lane
    return single(exchanged([word_of([value], dt.float32)])(0, lane))


def exchanged(words):
    """Gives a function from a word's number and a lane to that word of that lane."""
    b, item = words[0].builder, words[0].builder.position("local_id")
    if "cells" not in vars(b):
        b.cells = b.shared(dt.uint32, 6 * b.kernel.group[0])
    b.barrier()
    for number, word in enumerate(words):
        b.cells[6 * item + number] = word
    b.barrier()
    return lambda number, lane: b.cells[6 * ((item & -32) + lane) + number]


def row_and_pair(b):
    lane = b.position("local_id") & 31
    return lane >> 2, lane & 3


def load_blocks(shared, at, transposed):
    b, starts, words = shared.builder, exchanged([at]), []
    (row, pair), width = row_and_pair(b), 4 // shared.dtype.itemsize
    for block in range(4):
        places = [(2 * pair + e, row) if transposed else (row, width * pair + e) for e in range(width)]
        numbers = [shared[starts(0, 8 * block + i).astype(dt.int32) + j] for i, j in places]
        words.append(word_of(numbers, shared.dtype))
    return words


def add_product(totals, left, right, dtype):
    b, words = totals[0].builder, exchanged([*left, *right])
    row, pair = row_and_pair(b)

    def element(first_word, step, line, k):
        pair = k if dtype is dt.float32 else k >> 1
        word = words(first_word + step * (pair >> 2), 4 * line + (pair & 3))
        if dtype is dt.float32:
            return single(word & READ)
        bits = (word >> (16 * (k & 1)).astype(dt.uint32)).astype(dt.uint16)
        return Scalar(b, dt.float32, b.from_half_bits(bits.operand, dtype))

    exact = [b.variable(total, dt.float64) for total in totals]
    with b.range(0, 32 // dtype.itemsize, unroll=1) as k:
        for i, total in enumerate(exact):
            total.set(
                total + element(i // 2, 2, row, k).astype(dt.float64) * element(4, 1, 2 * pair + i % 2, k)
            )
    for total, value in zip(totals, exact, strict=True):
        total.set(towards_zero(value))


def towards_zero(value):
    """As measurements show that they round (Fasi and others 2021). The manual does not say."""
    nearest = value.astype(dt.float32)
    is_beyond = (abs(nearest) > abs(value)) & (abs(nearest) < math.inf)
    return single(word_of([nearest], dt.float32) - is_beyond.astype(dt.uint32))
