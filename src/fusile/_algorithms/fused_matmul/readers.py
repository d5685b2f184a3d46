"""Whether a product absorbs the nest that reads it, and in what tiles on a GPU.

A generated product is slower than a library's, by an amount that grows with the inner axis, while the pass
over memory that it saves does not. So where there is a library, only shallow products absorb.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._algorithms.fused_matmul import epilogue, epilogue_cpu, matrices, tensor
from fusile._algorithms.tiled_matmul import choose_tiling, cut_inner_axis, is_aligned, simt
from fusile._fusion.absorption import Pair
from fusile._fusion.nest import Access, Nest, Output, Term, TermKind
from fusile._fusion.schedules import Schedule
from fusile._fusion.spec import separate
from fusile._integers import ceil_div, round_up
from fusile._runtime import Gemm, Limits

#: The fewest elements of a product that may absorb. A smaller one has too few tiles for a GPU.
SMALLEST = 1 << 20


class Way(NamedTuple):
    """Costs are for an element, in hundredths of the time that a step of the inner axis takes it alone."""

    tiling: simt.Tiling | tensor.Tiling
    resident: int  #: as in `epilogue.Options`
    batch: int
    step: int
    tile: int  #: of all that a group does besides its steps
    instruction: int  #: of the nest
    access: int  #: of writing the element to memory, or of reading it


#: Measured beside cuBLAS. The accesses are an H200's, whose fast memory leaves the least to save.
SQUARES = [Way(tensor.Tiling((128, 64), (4, 1), 64, 2, in_squares=True), 4, 8, 155, 26_000, 750, 32_000)]
BLOCKS = [Way(tensor.Tiling((128, 64), (2, 2), 64, 2), 4, 8, 215, 21_000, 1150, 32_000)]
SINGLE = [
    Way(simt.Tiling(16, 8, 8), 2, 2, 120, 4000, 80, 4500),
    Way(simt.Tiling(8, 8, 8), 6, 2, 128, 4000, 80, 4500),
]

#: A multiprocessor's share of the cache. A reduction reads its rows again for each tile, so they must fit.
CACHE_BYTES = 256 << 10

#: The instructions that a reduction takes for each element.
REDUCER_COST = 8


def schedule(pair: Pair, gemm: Gemm, has_library: bool) -> Schedule | None:
    nest, limits = pair.nest, pair.engine.limits
    if nest.has_effects or nest.crossings or nest.revisits or nest.cost > matrices.MOST_COST:
        return None
    if any(store.slot in pair.operands for store in nest.stores):
        return None  # one group would overwrite what another has yet to read
    reads = nest.live_of(TermKind.LOAD, TermKind.TABLE)
    loads = [number for number, term in reads.items() if nest.accesses[term.detail].slot == pair.result]
    if len(loads) != 1 or reads[loads[0]].kind is TermKind.TABLE:
        return None
    lined = matrices.in_lines(nest, reads[loads[0]].detail, gemm.batch * gemm.m, gemm.n)
    if lined is None or any(abs(access.strides[lined.reduced[-1]]) > 1 for access in lined.streams):
        return None
    is_stored = pair.is_kept or any(lined.moves(output, lined.reduced) for output in lined.outputs)
    if is_stored and lined.depends_on_order:
        return None  # a sum of the stored rows, by another kernel, must have the same bits
    if not limits.simt:
        return epilogue_cpu.schedule(pair.engine, gemm, *_computing(lined, loads[0], pair, gemm))
    if (options := _options(gemm, lined, limits, has_library, pair.is_kept)) is None:
        return None

    nest, element = _computing(lined, loads[0], pair, gemm)
    height, width = options.tiling.shape
    run = (tensor.RUN if isinstance(options.tiling, tensor.Tiling) else simt.RUN) if options.aligned else 1
    spec, geometry = separate(nest, [nest.kept, nest.reduced], matrices.sizes(gemm), epilogue.COLUMNS, run)
    groups = gemm.batch * ceil_div(gemm.m, height) * (1 if nest.reducers else ceil_div(gemm.n, width))
    return Schedule(epilogue.build, options._replace(element=element), spec, geometry, (groups, 1, 1))


def _options(
    gemm: Gemm, nest: Nest, limits: Limits, has_library: bool, is_kept: bool
) -> epilogue.Options | None:
    """None if the product is better left alone."""
    dtype, batch, m, n, k = gemm[:5]

    def has_runs(run: int) -> bool:
        return is_aligned(gemm, run) and nest.extents[nest.reduced[-1]] % run == 0

    aligned = has_runs(simt.RUN)
    if dtype in dt.HALVES and limits.tensor_cores and has_runs(tensor.RUN):
        ways = SQUARES if limits.square_products and not gemm.a.transposed else BLOCKS
    elif not has_library:
        alone = choose_tiling(limits, dtype, batch, m, n, k)
        if cut_inner_axis(limits.cores, alone.groups(batch, m, n), k, alone.depth)[0] > 1:
            return None  # alone, it adds in another order
        ways = [SINGLE[0]._replace(tiling=alone, resident=alone.resident, step=100, tile=0)]
    else:
        ways = SINGLE if dtype is dt.float32 and not gemm.tf32 and aligned else []
    reductions = nest.live_of(TermKind.REDUCE).values()
    state = sum(nest.terms[arg].dtype.itemsize for term in reductions for arg in term.args)
    savings = {
        way: _saving(way, gemm, nest, limits, is_kept)
        for way in ways
        if way.tiling.shared_bytes(dtype) + state * epilogue.exchanged(way.tiling, limits.warp)
        <= limits.shared_bytes
    }
    best = max(savings, key=savings.__getitem__, default=None)
    if best is None or savings[best] <= 0:
        return None
    transposed, is_ragged = (gemm.a.transposed, gemm.b.transposed), n % best.tiling.shape[1] != 0
    return epilogue.Options(
        best.tiling, 0, transposed, aligned, is_ragged, limits.warp, best.resident, best.batch
    )


def _saving(way: Way, gemm: Gemm, nest: Nest, limits: Limits, is_kept: bool) -> int:
    """Alone, the nest's instructions hide behind its accesses. Here they add to the product's."""
    (height, width), (batch, m, n, k) = way.tiling.shape, gemm[1:5]
    instructions = (nest.cost + REDUCER_COST * len(nest.reducers)) * way.instruction
    apart = 100 * k + way.access * (not is_kept) + max(way.access, instructions)
    together = round_up(k, way.tiling.depth) * way.step + way.tile + instructions
    in_turn, side_by_side = (ceil_div(n, width), 1) if nest.reducers else (1, ceil_div(n, width))
    if in_turn > 1 and way.resident * height * k * gemm.dtype.itemsize > CACHE_BYTES:
        return 0
    wave = limits.cores * max(way.resident, 1)
    tiles = round_up(batch * ceil_div(m, height) * side_by_side, wave) * in_turn
    return batch * m * n * apart - tiles * height * width * together


def _computing(nest: Nest, load: int, pair: Pair, gemm: Gemm) -> tuple[Nest, int]:
    """The nest with the product as a function of both matrices and a place, and the number of that term."""
    (_, dtype, access, _), count = nest.terms[load], len(nest.accesses)
    index = dt.int64 if nest.wide else dt.int32
    accesses = [*nest.accesses, *[matrices.whole(nest, slot, dtype) for slot in pair.operands]]
    accesses.append(Access(None, index, nest.accesses[access].strides))
    terms = [Term(TermKind.TABLE, dtype, count), Term(TermKind.TABLE, dtype, count + 1)]
    terms.append(Term(TermKind.INDEX, index, count + 2))
    added = len(terms)
    terms += [term._replace(args=tuple(arg + added for arg in term.args)) for term in nest.terms]
    terms[load + added] = Term(TermKind.MAP, dtype, matrices.PRODUCT, tuple(range(added)))
    outputs = [Output(term + added, to) for term, to in [*nest.outputs, *[(load, access)] * pair.is_kept]]
    nest = replace(
        nest, terms=terms, outputs=outputs, accesses=accesses, wide=nest.wide or matrices.is_wide(gemm)
    )
    return nest, load + added
