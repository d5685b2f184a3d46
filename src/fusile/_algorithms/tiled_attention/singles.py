"""The schedule for float32 on tensor cores, which read only 11 significant bits of a number.

So each is split into those bits and the rest, and `x * y` is the sum of three products: that of the leading
parts, and two corrections. It is off by less than 2**-19 of itself, and on average by 2**-22.

Tensor cores round their sums towards zero, and over a long sum those errors would add up. So the corrections
have sums of their own, and each step's sums begin at 0 (Ootomo and Yokota 2022, "Recovering single precision
accuracy from Tensor Cores").
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from fusile._algorithms.tiled_attention.schedule import Rows
from fusile._algorithms.tiled_attention.tensor import SIDE, Tensor, Words
from fusile._compiler import tensor_cores
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._compiler.tensor_cores import BLOCK


class Singles(Tensor):
    def product(self, depth: int, left: Words, right: Words, symmetric: bool = True) -> Pointer:
        """If it is `symmetric`, exchanging the operands changes no bit, which takes a third set of sums."""
        square, first, second = (self.zeros(BLOCK) for _ in range(3))
        with self.unrolled(depth, BLOCK) as column:
            (x, x_rest), (y, y_rest) = (tensor_cores.split(side(column)) for side in (left, right))
            self.multiply(first, 0, x_rest, y)
            self.multiply(square, 0, x, y)
            self.multiply(second if symmetric else first, 0, x, y_rest)
        with self.unrolled(BLOCK) as i:
            # The rest of an infinity is NaN. The leading parts then give the right sum, which is not finite.
            correction = first[i] + second[i] if symmetric else first[i]
            square[i] = square[i] + self.b.call("fmax", correction, np.finfo(self.dtype).min)
        return square

    def dots_with(self, own: Rows) -> Callable[[Pointer, Rows], None]:
        left = self.own_words(own)

        def dots(tile: Pointer, rows: Rows) -> None:
            with self.unrolled(self.step, SIDE) as row:
                square = self.product(own.width, left, partial(self.blocks, rows, row))
                with self.unrolled(BLOCK) as i:
                    tile[(row >> 1) + i] = square[i]

        return dots

    def mix(self, sums: Pointer, columns: int, weights: Pointer, rows: Rows, decay: Pointer | None) -> None:
        """Of each 8 rows, the even ones come first in the sum. An item then has the weights that it gives."""
        b, stored = self.b, self.stored
        corner = self.full + self.slots[rows.memory] + self.pair * self.pitch + (self.item >> 2 & BLOCK - 1)
        staged = Rows(self.stages, corner, b.constant(self.pitch, b.index), columns, rows.tamed)

        def left(row: Scalar) -> list[Scalar]:
            return [tensor_cores.word_of([weights[(row >> 1) + i]], stored) for i in (0, 2, 1, 3)]

        def right(column: Scalar, row: Scalar) -> list[Scalar]:
            numbers = [staged.read(row + i, column + j) for j in (0, BLOCK) for i in (0, 1)]
            return [tensor_cores.word_of([x], stored) for x in numbers]

        with self.unrolled(columns, SIDE) as column:
            square = self.product(self.step, left, partial(right, column), symmetric=False)
            with self.numbers(SIDE) as (i, lane, _):
                place = (column >> 1) + i
                factor = 1 if decay is None else decay[lane.place]
                sums[place] = b.multiply_add(sums[place], factor, square[i])
