"""Lines a nest up with the matrices of a product."""

from __future__ import annotations

from dataclasses import replace

from fusile._algorithms.tiled_matmul.operands import Strided
from fusile._compiler.op import OwnOp
from fusile._dtypes import DType
from fusile._fusion.emitter import Emitter
from fusile._fusion.nest import Access, Nest, TermKind
from fusile._fusion.tracer import NARROW_LIMIT
from fusile._runtime import Gemm, Matrix

#: The code of a nest is repeated for each of an item's elements, so it must be short.
MOST_COST = 128


def _supplied(*_: object) -> None:
    """A kernel supplies its values. Its operands say what it reads, and so whose faults it inherits."""


PRODUCT = OwnOp("matmul", 0, _supplied)

_NUMBERS = ("offset", "batch_stride", "leading")


def sizes(gemm: Gemm) -> dict[str, int]:
    """What a launch supplies besides the numbers of its nest."""
    numbers = {f"{x}_{name}": getattr(getattr(gemm, x), name) for x in "ab" for name in _NUMBERS}
    return {"m": gemm.m, "k": gemm.k, **numbers}


def operand(emitter: Emitter, table: int, name: str, transposed: bool = False) -> Strided:
    """The matrix "a" or "b" within a kernel, given the term that is its table."""
    data = emitter.pointer(emitter.spec.terms[table].detail)
    return Strided(data, transposed, *[emitter.size(f"{name}_{number}") for number in _NUMBERS])


def whole(nest: Nest, slot: int, dtype: DType) -> Access:
    """The access to an array whose positions the kernel finds for itself."""
    return Access(slot, dtype, (0,) * len(nest.extents))


def is_wide(gemm: Gemm) -> bool:
    """Whether positions need 64 bits, with room for a tile to overshoot."""

    def reach(x: Matrix, rows: int, columns: int) -> int:
        return x.offset + gemm.batch * x.batch_stride + (columns if x.transposed else rows) * x.leading

    return 2 * max(reach(gemm.a, gemm.m, gemm.k), reach(gemm.b, gemm.k, gemm.n)) > NARROW_LIMIT


def in_lines(nest: Nest, access: int, lines: int, length: int) -> Nest | None:
    """The nest with the lines of a dense matrix for kept dimensions, and their elements for reduced ones.

    None unless the access visits each element once, and any reduction runs along whole lines in order.
    """
    dims: list[int] = []
    size, walk = 1, nest.accesses[access]
    for dim in sorted([*nest.kept, *nest.reduced], key=walk.strides.__getitem__):
        if walk.strides[dim] != size:
            return None
        if size < length < size * nest.extents[dim] and dim in nest.kept:
            if length % size or nest.extents[dim] % (length // size):
                return None
            nest, size = _cut(nest, dim, length // size), length
            dims, dim = [dim, *dims], len(nest.extents) - 1
        dims, size = [dim, *dims], size * nest.extents[dim]
    strides = nest.accesses[access].strides
    along = [dim for dim in dims if strides[dim] < length]
    if size != lines * length or nest.size(along) != length:
        return None
    if walk.offset or any(strides[dim] for dim in nest.folds):
        return None
    reductions = nest.live_of(TermKind.REDUCE).values()
    if nest.reduced and (sorted(nest.reduced) != sorted(along) or not reductions):
        return None
    indices = [nest.accesses[nest.terms[arg].detail] for term in reductions for arg in term.args[1:]]
    if any(index.strides[dim] != strides[dim] for index in indices for dim in along):
        return None
    return replace(nest, kept=dims[: -len(along)], reduced=along)


def _cut(nest: Nest, dim: int, inner: int) -> Nest:
    """The dimension keeps so many steps, and a new last one counts through the rest."""
    extents = [*nest.extents, nest.extents[dim] // inner]
    extents[dim] = inner
    accesses = [x._replace(strides=(*x.strides, x.strides[dim] * inner)) for x in nest.accesses]
    return replace(nest, extents=extents, accesses=accesses)
