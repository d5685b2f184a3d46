"""The GPU's kernel for a few rows times a large matrix, whose elements it computes as it goes.

That is how weights in int8 are read just once. The spec has the matrix's columns and the inner axis for axes.
A group takes a strip of columns. Its items take blocks of the strip in turn, each for all the rows, and
their totals are added in a fixed order. The sum of a product has no other order on tensor cores, so there
a lane calls whichever elements it has by the places that the instruction gives it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.fused_matmul import matrices
from fusile._algorithms.tiled_matmul.operands import Strided
from fusile._compiler import ir, tensor_cores
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._compiler.tensor_cores import BLOCK, WARP
from fusile._fusion.emitter import Coordinate, Emitter, Template, pack
from fusile._fusion.spec import Spec

COLUMNS, INNER = range(2)

MOST = 16  #: rows

#: Neighbouring items take neighbouring blocks of the same columns. On tensor cores those are summed at once.
QUAD = 4


class Options(NamedTuple):
    rows: int  #: at most
    block: tuple[int, int]  #: the columns of an item, and its steps along the inner axis at a time
    packed_axis: int
    width: int  #: of the packs along that axis
    items: int
    tensor_cores: bool
    unroll: int

    @property
    def strip(self) -> int:
        return self.block[COLUMNS] * WARP // QUAD

    @property
    def parts(self) -> int:
        """The totals that a group has for each result."""
        return self.items // WARP * (1 if self.tensor_cores else QUAD)

    @property
    def totals(self) -> int:
        return self.parts * self.rows * self.strip


def parts_of(emitter: Emitter) -> tuple[int, Strided, Pointer]:
    """The term of the matrix's element, the rows, and the result, which is a function of those two."""
    terms, ((term, target),) = emitter.spec.terms, emitter.spec.outputs
    element, table = terms[term].args
    assert target is not None
    return element, matrices.operand(emitter, table, "a"), emitter.pointer(target)


def build(spec: Spec, options: Options) -> Template:
    emitter = Emitter(spec, options.items)
    b, (element, x, out) = emitter.builder, parts_of(emitter)
    b.kernel.early = True
    dtype, wide = x.data.dtype, dt.float32
    m, n, k = emitter.size("m"), emitter.extent(COLUMNS), emitter.extent(INNER)
    (breadth, depth), strip, rows = options.block, options.strip, options.rows
    widths = [options.width if axis == options.packed_axis else 1 for axis in (COLUMNS, INNER)]

    item = b.position("local_id") & (options.items - 1)
    warp, quad, lane = item >> 5, item >> 2 & (BLOCK - 1), item & (QUAD - 1)
    first = b.position("group_id") * strip
    # Beyond the edges, the last row and the last columns are computed again.
    columns: list[Coordinate] = []
    for j in range(0, breadth, widths[COLUMNS]):
        columns += pack(b.minimum(first + quad * breadth + j, n - widths[COLUMNS]), widths[COLUMNS])
    own = [quad + i for i in range(0, rows, BLOCK)] if options.tensor_cores else range(rows)
    lines = [x.offset + b.minimum(i, m - 1) * x.leading for i in own]
    held = rows // QUAD if options.tensor_cores else rows
    totals = [[b.variable(0, wide, "total") for _ in range(held)] for _ in columns]
    for column in columns:
        emitter.load_invariants([element], (column,), INNER)

    stride = options.items // WARP * QUAD * depth
    with b.range((warp * QUAD + lane) * depth, k, stride, unroll=options.unroll) as start:
        steps = [step for i in range(0, depth, widths[INNER]) for step in pack(start + i, widths[INNER])]
        for point in product(columns, steps):
            emitter.values(emitter.loads([element]), point)
        b.add_statement(ir.LoadHint())
        ys = [[emitter.values([element], (column, step))[0] for step in steps] for column in columns]
        for i, line in enumerate(lines):
            xs = x.data.load(line + start, depth)
            if not options.tensor_cores:
                for step, (y, sums) in product(range(depth), zip(ys, totals, strict=True)):
                    sums[i].set(b.multiply_add(xs[step].astype(wide), y[step].astype(wide), sums[i]))
                continue
            for step, j in product(range(0, depth, 4), range(0, breadth, 2)):
                left = [_word(y[at : at + 2]) for at in (step, step + 2) for y in ys[j : j + 2]]
                right = [_word(xs[at : at + 2]) for at in (step, step + 2)]
                pairs = [total for sums in totals[j : j + 2] for total in sums[2 * i : 2 * i + 2]]
                tensor_cores.add_product(pairs, left, right, dtype)

    partial = b.shared(wide, options.totals, "partial")
    part = warp if options.tensor_cores else warp * QUAD + lane
    for i in range(held):
        row = i // 2 * BLOCK + i % 2 + 2 * lane if options.tensor_cores else i
        partial.store((part * rows + row) * strip + quad * breadth, [sums[i] for sums in totals])
    b.barrier()
    with b.range(item, m * strip, options.items, unroll=1) as place:
        down, across = emitter.divide_by(place, strip)
        total, *others = [partial[place + i * rows * strip] for i in range(options.parts)]
        with b.when(first + across < n):
            out[down * n + first + across] = sum(others, total)
    return emitter.finish()


def _word(pair: Sequence[Scalar]) -> Scalar:
    b = pair[0].builder
    low, high = (Scalar(b, dt.uint16, b.to_half_bits(x.operand, x.dtype)).astype(dt.uint32) for x in pair)
    return low | high << 16
