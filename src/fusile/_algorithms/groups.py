"""What the hand-written kernels share: how they are launched, and how a group scans."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from struct import Struct
from typing import TypeVar

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._fusion.recall import program_of
from fusile._fusion.tracer import NARROW_LIMIT
from fusile._runtime import Engine, Limits, Memory, Program

Variant = TypeVar("Variant", bound=Hashable)

GROUP = 256

#: The shared memory that a kernel may count on where groups cooperate.
SHARED_BYTES = 32 << 10


def cooperates(limits: Limits) -> bool:
    """Whether work-items should share a tile. Where not, a task of one item loops over it."""
    return limits.simt and limits.group_size >= GROUP and limits.shared_bytes >= SHARED_BYTES


def position_type(size: int) -> DType:
    """The narrowest type for positions among `size` elements, which may take two words each."""
    return dt.int32 if 2 * size <= NARROW_LIMIT else dt.int64


def index_type(limits: Limits, size: int) -> DType:
    return position_type(size) if limits.simt else dt.int64


def launch(
    engine: Engine,
    build: Callable[[Variant], ir.Kernel],
    variant: Variant,
    groups: int,
    memories: list[Memory],
    *scalars: float,
    whole: bool = True,
) -> None:
    """Runs a kernel. With `whole`, it replaces all of each buffer that it writes.

    A complex parameter takes two scalars.
    """
    program, pack = _program(engine, build, variant)
    group = program.outline.group
    assert group is not None
    engine.launch(program, (groups, 1, 1), group, memories, pack(*scalars), program.written if whole else 0)


@lru_cache(maxsize=4096)
def _program(
    engine: Engine, build: Callable[[Variant], ir.Kernel], variant: Variant
) -> tuple[Program, Callable[..., bytes]]:
    program, _, _ = program_of(engine, build, variant)
    return program, Struct(program.outline.letters).pack


def scan_group(b: Builder, op: str, value: Scalar) -> Callable[[Scalar | int], Scalar]:
    """Scans one value from each item. Gives a function from an item's number to the total up to and with it.

    This is Hillis and Steele's scan, four terms a step. It needs no identity element.
    """
    assert b.kernel.group is not None
    size, item = b.kernel.group[0], b.position("local_id")
    cells = b.shared(value.dtype, 2 * size, "partial")
    half, distance = 0, 1
    while True:
        cells[item + half] = value
        b.barrier()
        if distance >= size:
            return lambda other: cells[other + half]
        for back in range(distance, min(4 * distance, size), distance):
            earlier = cells[b.maximum(item - back, 0) + half]
            value = b.select(item >= back, b.apply(op, earlier, value), value)
        half, distance = size - half, 4 * distance
