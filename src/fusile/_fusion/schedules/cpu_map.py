"""Elementwise nests on the CPU: a task is a box of three nested loops, and LLVM vectorizes the innermost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import Emitter, Position, Template
from fusile._fusion.nest import Nest
from fusile._fusion.operations import FOLD_LIMIT
from fusile._fusion.schedules.launch import Launch
from fusile._fusion.spec import Spec, separate
from fusile._integers import ceil_div
from fusile._runtime import Limits

OUTER, MIDDLE, INNER = range(3)

#: Instructions in a task: enough to outweigh waking a thread, few enough to balance the load.
TASK_COST = 1 << 19


class Options(NamedTuple):
    independent: bool
    inner: int  #: the exact extent of a small matrix's rows, or 0


def task_elements(nest: Nest) -> int:
    return max(TASK_COST // (nest.cost + 4), 256) // 64 * 64


def share(emitter: Emitter, axis: int, grid_axis: int) -> tuple[Scalar | int, Scalar | int]:
    """The part of an axis that falls to this task."""
    if not emitter.spec.ranks[axis]:
        return 0, 1
    b, length = emitter.builder, emitter.size(f"share{axis}")
    start = b.position("group_id", grid_axis) * length
    return start, b.minimum(start + length, emitter.extent(axis))


def schedule(nest: Nest, limits: Limits) -> Launch:
    outer, inner = list(nest.kept[:-1]), nest.kept[-1:]
    across = _crossing(nest, outer, inner)
    middle = outer[-1:] if across is None else [across]
    axes = [[dim for dim in outer if dim not in middle], middle, inner]

    budget = task_elements(nest)
    shares = [1, 1, 1]
    for axis in (INNER, MIDDLE, OUTER):
        # A transposed operand touches a cache line for each column, and must find it again in the next row.
        most = 64 if axis == INNER and across is not None else budget
        shares[axis] = max(min(nest.size(axes[axis]), most), 1)
        budget //= shares[axis]
    x, y, z = (ceil_div(nest.size(axes[axis]), shares[axis]) for axis in (INNER, MIDDLE, OUTER))
    small = bool(nest.folds and middle) and nest.size(inner) <= FOLD_LIMIT
    options = Options(not nest.has_effects, nest.size(inner) if small else 0)
    sizes = {f"share{axis}": size for axis, size in enumerate(shares)}
    return Launch(_build, options, *separate(nest, axes, sizes), (x, y, z))


def _crossing(nest: Nest, outer: Sequence[int], inner: Sequence[int]) -> int | None:
    """A dimension other than the innermost along which a large operand runs."""
    crossing = [access for access in nest.streams if outer and abs(access.strides[inner[0]]) >= 16]
    return next((dim for access in crossing for dim in outer if abs(access.strides[dim]) == 1), None)


def _build(spec: Spec, options: Options) -> Template:
    emitter = Emitter(spec, 1, dt.int64)
    b = emitter.builder
    unrolled = 0 < options.inner < 8  # too short for a vector, so the loop around it gets to be one
    with (
        b.range(*share(emitter, OUTER, 2)) as i,
        b.range(*share(emitter, MIDDLE, 1), independent=options.independent and unrolled) as j,
    ):
        place = (Position(i), Position(j))
        if unrolled:
            emitter.compute_and_store(spec.outputs, [[(*place, Position(k))] for k in range(options.inner)])
        else:
            # LLVM would sink them into a user's branch, and then find the loop not worth vectorizing.
            emitter.load_invariants([output.term for output in spec.outputs], place, INNER)
            bounds = (0, options.inner) if options.inner else share(emitter, INNER, 0)
            with b.range(*bounds, independent=options.independent) as k:
                emitter.compute_and_store(spec.outputs, [[(*place, Position(k))]])
    return emitter.finish()
