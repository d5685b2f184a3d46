"""Indexed reads and writes, as operations that fuse.

An element's position in its node comes in two parts: `start`, which the index arrays decide, and `rest`, from
the axes that are taken whole. A `start` of `NOWHERE` stands for a bad index, and touches no other memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeAlias

from fusile import _dtypes as dt
from fusile._algorithms.index_sites import line_and_axis
from fusile._compiler.builder import Builder
from fusile._compiler.ir import FaultSite
from fusile._compiler.op import own_op
from fusile._compiler.ops.integers import unsigned
from fusile._compiler.pointer import Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._errors import KernelIndexError
from fusile._runtime import Limits

NOWHERE = -1

#: What becomes of an index that is out of range. With "trust" there is none. "drop" raises too, but is for a
#: write, which is left out and so spoils no array.
Bounds: TypeAlias = Literal["raise", "drop", "wrap", "clip", "trust"]


def out_of_bounds(index: int, axis: int, extent: int) -> str:
    return f"index {index} is out of bounds for axis {axis} with size {extent}"


def _index_error(details: Sequence[int]) -> KernelIndexError:
    site, index, extent = details[:3]
    line, axis = line_and_axis(site)
    message = out_of_bounds(index, axis, extent)
    if line is None:
        return KernelIndexError(message)
    return KernelIndexError(f"{line.filename}:{line.number}: {message}", *line)


def _dropped_write_error(details: Sequence[int]) -> KernelIndexError:
    error = _index_error(details)
    error.only_dropped_a_write = True
    return error


@dataclass(frozen=True, eq=False)
class Advance:
    """(start, index, extent, stride, site): `start` moved `index` steps along an axis."""

    bounds: Bounds
    name = "index"
    cost = 6

    @cached_property
    def check(self) -> FaultSite | None:
        return {"raise": _index_error, "drop": _dropped_write_error}.get(self.bounds)

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        b, (start, given, extent, stride, site) = builder, operands
        fits = given.dtype.itemsize < 4 or given.dtype is dt.int32
        index = given.astype(start.dtype if fits else dt.int64)
        if self.bounds == "wrap":
            index = index % extent
        elif self.bounds == "clip":
            index = b.minimum(b.maximum(index, 0), extent - 1)
        else:
            index = b.select(index < 0, index + extent, index)
        found = start >= 0
        if self.check:
            inside = unsigned(index) < unsigned(extent)
            with b.when(~inside):
                b.fault(self.check, site, given, extent)
            found = found & inside
        return b.select(found, start + index.astype(start.dtype) * stride, NOWHERE)


advance = cache(Advance)


@own_op("gather", cost=16)
def gathering(b: Builder, table: Pointer, start: Scalar, rest: Scalar) -> Scalar:
    """A bad index has marked the result, so any element will do for it."""
    return table[b.select(start >= 0, start + rest, 0).astype(b.index)]


_ATOMICS = {
    "add": "add",
    "minimum": "min",
    "maximum": "max",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
}


def has_atomic(op: str, dtype: DType, limits: Limits) -> bool:
    known = op == "add" if dtype in dt.COMPLEX else op in _ATOMICS
    return known and 4 <= dt.real_part(dtype).itemsize <= limits.atomic_bytes


@own_op("scatter", cost=16)
def scattering(
    b: Builder, table: Pointer, start: Scalar, rest: Scalar, value: Scalar, *, op: str | None
) -> None:
    """Stores the value, or combines it atomically by an op that `has_atomic`."""
    with b.when(start >= 0):
        position = (start + rest).astype(b.index)
        if op is None:
            table[position] = value
        elif table.dtype in dt.COMPLEX:
            parts = table.parts()
            parts.atomic("add", 2 * position, value.real)
            parts.atomic("add", 2 * position + 1, value.imag)
        else:
            table.atomic(_ATOMICS[op], position, value)


@own_op("scatter", cost=64)
def folding(
    b: Builder, table: Pointer, start: Scalar, rest: Scalar, values: Pointer, *run: Any, op: str
) -> None:
    """Folds a run of the values into an element, by any op. The run is a start, a stop and a step."""
    with b.when(start >= 0):
        position = (start + rest).astype(b.index)
        element = b.variable(table[position])
        with b.range(*run) as i:
            element.set(b.apply(op, element, values[i]))
        table[position] = element
