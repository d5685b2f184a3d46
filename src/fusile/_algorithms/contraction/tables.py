"""A product of matrices whose axes each span several axes in memory, and the tables that flatten those."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple, TypeAlias

from fusile._algorithms.groups import launch
from fusile._algorithms.tiled_matmul.operands import take
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._dtypes import DType
from fusile._integers import ceil_div
from fusile._runtime import Engine, Memory

_ENTRIES = 1024  # of each table, for a group
_ITEMS = 128

#: For the batch, the rows, the columns and the inner axis: which of `out`, `a` and `b` have it.
_OWNERS = (0, 1, 2), (0, 1), (0, 2), (1, 2)

#: The same tables in the order of the kernels' parameters: batch, rows and columns of each matrix.
_ORDER = [(kind, owner) for owner, kinds in enumerate([(0, 1, 2), (0, 1, 3), (0, 3, 2)]) for kind in kinds]


class Axis(NamedTuple):
    """An extent, and its stride in each array."""

    extent: int
    out: int = 0
    a: int = 0
    b: int = 0


Axes: TypeAlias = tuple[Axis, ...]


class Contraction(NamedTuple):
    """`out = a @ b`. Only the inner axes may be empty, and no two results share a place."""

    batch: Axes
    rows: Axes
    columns: Axes
    inner: Axes
    offsets: tuple[int, ...]  #: of `out`, `a` and `b`

    @property
    def sizes(self) -> list[int]:
        """The batch, m, n and k."""
        return [math.prod([axis.extent for axis in axes]) for axes in self[:4]]


class Tables(NamedTuple):
    """What `fill` needs."""

    rank: int
    groups: int
    length: int
    starts: list[int]  #: the arguments of a `Tabled` for each of `out`, `a` and `b`
    scalars: list[int]


def lay_out(spec: Contraction) -> Tables:
    sizes, rank = spec.sizes, max(map(len, spec[:4]))
    *starts, length = itertools.accumulate([sizes[kind] for kind, _ in _ORDER], initial=0)
    scalars = [*starts, *spec.offsets]
    for axes, size, owners in zip(spec[:4], sizes, _OWNERS, strict=True):
        scalars.append(size)
        for extent, *strides in [*reversed(axes), *[Axis(1)] * (rank - len(axes))]:
            scalars += [max(extent, 1), *[strides[owner] if extent > 1 else 0 for owner in owners]]
    return Tables(rank, ceil_div(max(sizes), _ENTRIES), length, starts, scalars)


def fill(engine: Engine, tables: Tables, index: DType) -> Memory:
    memory = engine.allocate(tables.length * index.itemsize)
    items = min(_ITEMS, engine.limits.group_size) if engine.limits.simt else 1
    launch(engine, build, (index, items, tables.rank), tables.groups, [memory], *tables.scalars)
    return memory


def build(variant: tuple[DType, int, int]) -> ir.Kernel:
    index, items, rank = variant
    b = Builder("offsets", index=index, group=(items, 1, 1))
    tables = b.buffer(index, "tables")
    starts = {table: b.parameter(index, "start") for table in _ORDER}
    offsets = [b.parameter(index, "offset") for _ in range(3)]
    first = b.position("group_id") * _ENTRIES
    for kind, owners in enumerate(_OWNERS):
        stop = b.minimum(first + _ENTRIES, b.parameter(index, "size"))
        with b.range(first + b.position("local_id"), stop, items, independent=True, unroll=1) as number:
            rest, entries = number, [b.constant(0, index) if kind else offsets[owner] for owner in owners]
            for axis in range(rank):
                extent = b.parameter(index, "extent")
                rest, place = take(rest, extent) if axis < rank - 1 else (rest, rest)
                entries = [entry + place * b.parameter(index, "stride") for entry in entries]
            for owner, entry in zip(owners, entries, strict=True):
                tables[starts[kind, owner] + number] = entry
    return b.finish()
