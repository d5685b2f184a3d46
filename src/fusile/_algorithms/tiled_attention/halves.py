"""The schedule for half precision on tensor cores.

Weights are rounded to half precision for their products, as they are in the composed form.
"""

from __future__ import annotations

from collections.abc import Callable

from fusile._algorithms.tiled_attention.schedule import Rows
from fusile._algorithms.tiled_attention.tensor import SIDE, Tensor, Words
from fusile._compiler import tensor_cores
from fusile._compiler.pointer import Pointer
from fusile._compiler.tensor_cores import BLOCK


class Halves(Tensor):
    def product(self, depth: int, left: Words, right: Words) -> Pointer:
        square = self.zeros(BLOCK)
        with self.unrolled(depth, SIDE) as column:
            self.multiply(square, 0, left(column), right(column))
        return square

    def dots_with(self, own: Rows) -> Callable[[Pointer, Rows], None]:
        left = self.own_words(own)

        def dots(tile: Pointer, rows: Rows) -> None:
            with self.numbers(self.step) as (place, _, _):
                tile[place] = 0
            with self.unrolled(own.width, SIDE) as column, self.unrolled(self.step, SIDE) as row:
                self.multiply(tile, row >> 1, left(column), self.blocks(rows, row, column))

        return dots

    def mix(self, sums: Pointer, columns: int, weights: Pointer, rows: Rows, decay: Pointer | None) -> None:
        if decay is not None:
            with self.numbers(columns) as (place, lane, _):
                sums[place] = sums[place] * decay[lane.place]
        with self.unrolled(self.step, SIDE) as row:
            cells = [weights[(row >> 1) + i] for i in range(BLOCK)]
            left = [tensor_cores.word_of(cells[i : i + 2], self.stored) for i in range(0, BLOCK, 2)]
            with self.unrolled(columns, SIDE) as column:
                right = self.blocks(rows, row, column, transposed=True)
                if rows.tamed:
                    right = [tensor_cores.made_finite(word, self.stored) for word in right]
                self.multiply(sums, column >> 1, left, right)
