"""The instructions of tensor cores as PTX's manual describes them, in shared memory and barriers."""

from fusile import _dtypes as dt
from fusile._compiler import tensor_cores
from fusile._compiler.scalar import Scalar
from fusile._fusion import recall


def play(monkeypatch):
    monkeypatch.setattr(recall, "_key", lambda *_: None)  # what is built from now on is not the library's
    for function in (start_copy, close_batch, await_batches, load_blocks, add_product, word_of, made_finite):
        monkeypatch.setattr(tensor_cores, function.__name__, function)


def start_copy(shared, to, source, at, exists):
    b = shared.builder
    shared.store(to, [0] * 8)
    with b.when(exists):
        shared.store(to, source.load(at, 8))


def close_batch(b):
    pass


def await_batches(b, but):
    pass


def word_of(pair, dtype):
    b = pair[0].builder
    low, high = (Scalar(b, dt.uint16, b.to_half_bits(x.operand, dtype)).astype(dt.uint32) for x in pair)
    return low | high << 16


def made_finite(word, dtype):
    b, largest = word.builder, 0x7BFF if dtype is dt.float16 else 0x7F7F
    low, high = (half & 0x8000 | b.minimum(half & 0x7FFF, largest) for half in (word, word >> 16))
    return low | high << 16


def shuffle(b, value, lane):
    """Of a float32."""
    lane = lane if isinstance(lane, Scalar) else b.position("local_id") & 31 ^ lane
    word = exchanged([b.primitive("bitcast", value, dtype=dt.uint32)])(0, lane)
    return b.primitive("bitcast", word, dtype=dt.float32)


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
    row, pair = row_and_pair(b)
    for block in range(4):
        places = [(2 * pair + e, row) if transposed else (row, 2 * pair + e) for e in (0, 1)]
        pair_of_them = [shared[starts(0, 8 * block + i).astype(dt.int32) + j] for i, j in places]
        words.append(word_of(pair_of_them, shared.dtype))
    return words


def add_product(totals, left, right, dtype):
    b, words = totals[0].builder, exchanged([*left, *right])
    row, pair = row_and_pair(b)

    def element(first_word, step, line, k):
        word = words(first_word + step * (k >> 3), 4 * line + (k >> 1 & 3))
        bits = (word >> (16 * (k & 1)).astype(dt.uint32)).astype(dt.uint16)
        return Scalar(b, dt.float32, b.from_half_bits(bits.operand, dtype))

    with b.range(0, 16, unroll=1) as k:
        for i, total in enumerate(totals):
            total.set(total + element(i // 2, 2, row, k) * element(4, 1, 2 * pair + i % 2, k))
