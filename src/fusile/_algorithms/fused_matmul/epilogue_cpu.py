"""The CPU's kernel for what `epilogue.py` does. The library multiplies one block, which stays in the cache.

Without a reduction, a group has one block. With one, it has all the blocks of its rows, one after another.
The blocks are those in which the product is computed alone, since their edges can change its last bits.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.fused_matmul.epilogue import COLUMNS, ROWS
from fusile._compiler import ir
from fusile._fusion.emitter import ORIGIN, Coordinate, Emitter, Template
from fusile._fusion.nest import Nest
from fusile._fusion.schedules import Schedule
from fusile._fusion.schedules.cpu_map import chains
from fusile._fusion.schedules.cpu_reduce import Totals, totals_for
from fusile._fusion.spec import Spec, separate
from fusile._integers import ceil_div
from fusile._runtime import Engine, Gemm
from fusile._runtime.protocol import Extents

#: A shorter row leaves too much of the loop along it to single elements.
SHORTEST_ROW = 32

#: The bytes for a block. A large one does not stay in the cache, so it saves no time but only memory.
ROOMS = 1 << 20, 8 << 20


class Options(NamedTuple):
    element: int  #: as in `epilogue.Options`
    room: int  #: for the elements of a block
    numbers: int  #: how many the library's call takes
    run: int  #: the totals of a row, or with no reduction the vectors that are worked on at once


def schedule(engine: Engine, gemm: Gemm, nest: Nest, element: int) -> Schedule | None:
    """The nest computes the product as the term `element`. None if they are better left apart."""
    routine = engine.backend.routine(gemm)
    if not (routine and (call := routine.native) and call.blocks) or call.blocks.columns < SHORTEST_ROW:
        return None
    (height, width, scalars), (across, down, batch) = call.blocks, call.grid
    grid = 1 if nest.reducers else across, down, batch
    room = next((size for size in ROOMS if height * width * gemm.dtype.itemsize <= size), 0)
    if not room or not _pays(call.grid, grid, room, engine.limits.cores):
        return None

    numbers = {f"number{i}": number for i, number in enumerate(scalars)}
    sizes = {"entry": call.code.entry, "m": gemm.m, "height": height, "width": width, "across": across}
    spec, geometry = separate(nest, [nest.kept, nest.reduced], sizes | numbers)
    if any(len(pattern.strides[COLUMNS]) > 1 for pattern in spec.patterns):
        return None  # a loop that divides would not vectorize
    run = totals_for(width) if nest.reducers else chains(nest, width)
    options = Options(element, room // gemm.dtype.itemsize, len(numbers), run)
    return Schedule(_build, options, spec, geometry, grid)


def _pays(blocks: Extents, groups: Extents, room: int, cores: int) -> bool:
    """Fewer groups than blocks must leave no more cores idle. A large block pays only as one of many."""
    count = math.prod(blocks)
    turns = ceil_div(math.prod(groups), cores) * (count // math.prod(groups))
    return 16 * turns <= 17 * ceil_div(count, cores) and (room == ROOMS[0] or count >= 4 * cores)


def _build(spec: Spec, options: Options) -> Template:
    emitter = Emitter(spec, 1, dt.int64, rows=[ROWS])
    b, (_, dtype, _, (*tables, _)) = emitter.builder, spec.terms[options.element]
    (each,), row_outputs = emitter.passes([COLUMNS])
    block = b.local(dtype, options.room, "block")
    lanes = Totals(emitter, [each], options.run, COLUMNS)  # of one row within a block
    totals = Totals(emitter, [each], options.room // SHORTEST_ROW)  # one for each row
    m, height, width, across = map(emitter.size, ("m", "height", "width", "across"))
    place, down, matrix = (b.position("group_id", axis) for axis in range(3))
    top, rows = matrix * m + down * height, b.minimum(m - down * height, height)

    totals.clear(each, rows)
    with b.range(0, across) if each.reductions else nullcontext(place) as place:
        first, columns = place * width, b.minimum(emitter.extent(COLUMNS) - place * width, width)
        buffers = block.buffer, *[emitter.pointer(spec.terms[table].detail).buffer for table in tables]
        numbers = tuple([emitter.size(f"number{i}").operand for i in range(options.numbers)])
        where = place.operand, down.operand, matrix.operand
        b.add_statement(ir.NativeGroup(emitter.size("entry").operand, where, buffers, numbers))
        with b.range(0, rows) as i:
            row, run = Coordinate(top + i), options.run if each.reductions else width
            emitter.load_invariants(each.terms(spec), (row,), COLUMNS)
            lanes.clear(each, options.run, (row, Coordinate(first)))
            with b.range(0, columns, run) as start:
                count, unroll = b.minimum(columns - start, run), 0 if each.reductions else options.run
                with b.range(0, count, independent=True, unroll=unroll) as j:
                    point = row, Coordinate(first + start + j)
                    emitter.provide(options.element, point, block[i * width + start + j])
                    lanes.visit(each, j, [point])
            for reduction in each.reductions:
                found = lanes.combined(reduction, options.run)
                totals.put(reduction, i, totals.merged(reduction, totals.get(reduction, i), found))
    with b.range(0, rows, independent=True) as i:
        point = Coordinate(top + i), ORIGIN
        emitter.compute_and_store(row_outputs, [[point]], lambda reduction: totals.get(reduction, i))
    return emitter.finish()
