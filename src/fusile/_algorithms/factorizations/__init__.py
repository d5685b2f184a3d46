"""Generated factorizations of a batch of dense matrices, of any size and of any dtype that LAPACK has.

Each method is written once, for any of the teams in `teams.py`. The sizes choose the team:

| matrices | team | they lie in | sizes are |
|---|---|---|---|
| tiny | a work-item | its registers, or its own memory | in the code |
| up to `SMALL` | a part of a warp, or all of one | shared memory | in the code |
| up to `MOST_ROWS_OF_A_GROUP` | a group | the device's memory | arguments |
| larger | a launch for each step | the device's memory | arguments |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from fusile import _dtypes as dt
from fusile._algorithms.factorizations.elimination import cholesky, det, inv, solve
from fusile._algorithms.factorizations.matrix import Index, Matrix, Registers
from fusile._algorithms.factorizations.reflections import qr
from fusile._algorithms.factorizations.rotations import eigh, svd
from fusile._algorithms.factorizations.schur import eig
from fusile._algorithms.factorizations.teams import Crew, Launches, Style, Team
from fusile._algorithms.groups import launch, position_type
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import ACCESS_BYTES, Pointer
from fusile._dtypes import DType
from fusile._integers import ceil_div, power_below
from fusile._runtime import Engine, Limits, Memory

__all__ = ["FEW", "SMALL", "Method", "cholesky", "det", "eig", "eigh", "inv", "prepare", "qr", "solve", "svd"]

#: `method(team, *operands, *results)`.
Method: TypeAlias = Callable[..., None]

#: The rows, columns and dtype of each matrix of a batch.
Form: TypeAlias = tuple[int, int, DType]

#: On a CPU, fewer matrices than this are not worth a kernel for their size.
FEW = 32

SMALL = 16
MOST_ROWS_OF_AN_ITEM = 8
MOST_ROWS_OF_A_GROUP = 96

#: A group with its matrices in shared memory has this many items, and up to so many crews in so many bytes.
WARP, MOST_CREWS, MOST_SHARED_BYTES = 32, 8, 12 << 10

#: So many matrices for each multiprocessor fill a GPU.
MANY_A_CORE = 16

#: The methods that do not iterate.
DIRECT = solve, inv, det, cholesky, qr

#: The orders up to which those are unrolled for real numbers, and up to which all else is.
MOST_UNROLLED, MOST_UNROLLED_OTHERWISE = 8, 4


class Variant(NamedTuple):
    """A kernel that runs a whole method."""

    method: Method
    operands: int
    dtypes: tuple[DType, ...]  #: of the operands, and then of the results
    shapes: tuple[tuple[int, int], ...] | None  #: None where they are arguments
    group: int
    style: Style


def prepare(
    engine: Engine, method: Method, batch: int, forms: Sequence[Form], operands: int
) -> Callable[[list[Memory]], list[Memory]]:
    """A function from the memory of the operands to a list that begins with that of the results.

    `forms` describes the former and then the latter. All are in C order.
    """
    variant, rooms = choose(engine.limits, method, batch, forms, operands)
    nbytes = [batch * m * n * dtype.itemsize for m, n, dtype in [*forms[operands:], *rooms]]
    if isinstance(variant, Variant):
        groups = ceil_div(batch * variant.style.lanes, variant.group)
        scalars = [batch] if variant.shapes else [batch, *[size for m, n, _ in forms for size in (m, n)]]

    def run(given: list[Memory]) -> list[Memory]:
        made = list(map(engine.allocate, nbytes))
        if isinstance(variant, Variant):
            launch(engine, build, variant, groups, given + made, *scalars)
        else:
            pairs = zip(given + made, forms, strict=True)
            matrices = [Matrix((memory, m * n), dtype, 0, m, n, n, 1) for memory, (m, n, dtype) in pairs]
            method(Launches(engine, batch, variant), *matrices)
        return made

    return run


def choose(
    limits: Limits, method: Method, batch: int, forms: Sequence[Form], operands: int
) -> tuple[Variant | Style, list[Form]]:
    """One kernel and the room to allocate for it, or else the style of `Launches`."""
    needs = Team()
    method(needs, *[Matrix(None, dtype, 0, m, n, n, 1) for m, n, dtype in forms])
    shapes, dtypes = tuple([form[:2] for form in forms]), tuple([form[2] for form in forms])
    side, rows = max(map(max, shapes)), max(m for m, _, _ in needs.rooms)
    most = batch * max((m + 1) * (n + 1) for m, n, _ in [*forms, *needs.rooms])
    kernel = partial(Variant, method, operands, dtypes)

    if limits.gpu:
        style = Style(position_type(most), min(256 if rows > 256 else 64, limits.group_size))
    else:  # items that share a matrix would only take turns, and PoCL takes minutes over their barriers
        style = Style(dt.int64, 1, widens=limits.float64)
    if side <= (MOST_ROWS_OF_AN_ITEM if limits.gpu else SMALL) and (limits.gpu or batch >= FEW):
        is_short = method in DIRECT and dtypes[0].kind == "f"
        unrolls = side <= (MOST_UNROLLED if is_short else MOST_UNROLLED_OTHERWISE) and method is not eig
        group = style.lanes if limits.simt else 64
        return kernel(shapes, group, style._replace(lanes=1, unrolls=unrolls)), []

    nbytes = sum(m * (n | 1) * dtype.itemsize for m, n, dtype in needs.rooms)
    fit = limits.shared_bytes // 2 // nbytes
    if side <= SMALL and style.lanes >= WARP and fit:
        # Much of a step is one item's work, so a GPU that is full gains from fewer items for each matrix.
        # The barriers of `eig` depend on the values, so its crews cannot share them.
        most_crews = min(fit, MOST_CREWS, max(1, MOST_SHARED_BYTES // nbytes))
        is_full = batch >= MANY_A_CORE * limits.cores
        crews = power_below(most_crews) if is_full and method is not eig else 1
        return kernel(shapes, WARP, style._replace(lanes=WARP // crews, crews=crews)), []
    return (kernel(None, style.lanes, style), needs.rooms) if rows <= MOST_ROWS_OF_A_GROUP else (style, [])


def build(variant: Variant) -> ir.Kernel:
    method, operands, dtypes, shapes, group, style = variant
    index, lanes, crews, unrolls = style.index_type, style.lanes, style.crews, style.unrolls
    b = Builder(method.__name__, index=index, group=(group, 1, 1))
    pointers, batch = [b.buffer(dtype) for dtype in dtypes], b.parameter(index, "batch")
    sizes: Sequence[Any] = shapes or [(b.parameter(index, "m"), b.parameter(index, "n")) for _ in dtypes]
    member = b.global_id() if lanes == 1 else b.position("group_id")
    if crews > 1:  # one with no matrix must reach the barriers too, so it repeats the last
        seat = b.position("local_id") // lanes
        member = b.minimum(member * crews + seat, batch - 1)

    def own(pointer: Pointer, m: Index, n: Index, by_rows: bool = True) -> Matrix:
        return Matrix(pointer, pointer.dtype, member * (m * n), m, n, *((n, 1) if by_rows else (1, m)))

    def private(m: int, n: int, dtype: DType, by_rows: bool = True) -> Matrix:
        store = Registers(b, dtype) if unrolls and method in DIRECT else b.local(dtype, m * n)
        return Matrix(store, dtype, 0, m, n, *((n, 1) if by_rows else (1, m)))

    def room(m: Index, n: Index, dtype: DType) -> Matrix:
        """An item walks down its column, while its neighbours take the next ones."""
        if not shapes:
            return own(b.buffer(dtype), m, n, by_rows=lanes > 1)
        if lanes > 1:  # the crews' elements alternate and rows are of odd length, which spares the banks
            cells = b.shared(dtype, m * (n | 1) * crews)
            return Matrix(cells, dtype, seat if crews > 1 else 0, m, n, (n | 1) * crews, crews)
        return private(m, n, style.working(dtype), by_rows=False)

    with b.provided(member < batch if lanes == 1 else None):
        outer = [own(pointer, *size) for pointer, size in zip(pointers, sizes, strict=True)]
        inner = [private(x.rows, x.columns, x.dtype) for x in outer] if unrolls else outer
        staged = list(zip(outer, inner, strict=True)) if unrolls else []
        for x, copy in staged[:operands]:
            for run in _runs(x):
                for i, value in zip(run, x.store.load(x.start + run.start, len(run)), strict=True):
                    copy.store[i] = value
        method(Crew(b, style, room), *inner)
        for x, copy in staged[operands:]:
            for run in _runs(x):
                x.store.store(x.start + run.start, [copy.store[i] for i in run])
    return b.finish()


def _runs(x: Matrix) -> list[range]:
    """The elements that each access can move, in a batch of small dense matrices."""
    count = x.rows * x.columns
    width = math.gcd(count, ACCESS_BYTES // x.dtype.itemsize)
    return [range(i, i + width) for i in range(0, count, width)]
