"""Joining arrays. Each part is computed straight into its place in the result."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from fusile import _dtypes as dt
from fusile._array import arguments, assignment, creation, recording, views
from fusile._array.array import Array
from fusile._compiler import ops
from fusile._fusion import writes
from fusile._fusion.graph import as_view

__all__ = ["concat", "stack"]


def _parts(name: str, arrays: Iterable[Any]) -> list[Array]:
    parts = creation.operands(name, *arrays)
    if not parts:
        raise ValueError(f"{name}: there are no arrays to join")
    return parts


def concat(
    arrays: Iterable[Any], /, axis: int | None = 0, out: Array | None = None, *, dtype: Any = None
) -> Array:
    """The arrays joined along an existing axis, or flattened and joined if `axis` is None."""
    parts = _parts("concat", arrays)
    if axis is None:
        parts, axis = [views.ravel(part) for part in parts], 0
    first = parts[0].shape
    if not first:
        raise ValueError("concat: 0-d arrays have no axis to join along. Use stack.")
    along = arguments.as_axis("concat", axis, len(first))
    before, after = first[:along], first[along + 1 :]
    for number, part in enumerate(parts):
        if part.ndim != len(first) or (part.shape[:along], part.shape[along + 1 :]) != (before, after):
            raise ValueError(
                f"concat: array {number} has shape {part.shape} and array 0 has {first}; "
                f"they may differ only along axis {along}"
            )
    common = ops.result_type(*{part.dtype for part in parts})
    dtype = common if dtype is None else dt.canonical(dtype)
    if not assignment.is_same_kind(common, dtype):
        raise TypeError(f"concat: cannot convert {common} to {dtype}. Use astype.")

    edges = [0, *itertools.accumulate(part.shape[along] for part in parts)]
    places = [(*[slice(None)] * along, slice(*bounds)) for bounds in itertools.pairwise(edges)]
    result = creation.empty((*before, edges[-1], *after), dtype, device=parts[0].device)
    for place, part in zip(places, parts, strict=True):
        writes.write(as_view(result[place]._value), part._value)

    def pullback(g: Array, wanted: Sequence[bool]) -> list[Array | None]:
        return [g[place] if want else None for place, want in zip(places, wanted, strict=True)]

    if recording.is_tracked(*parts):
        recording.record(result, parts, pullback)
    return assignment.store_result("concat", out, result)


def stack(arrays: Iterable[Any], /, axis: int = 0, out: Array | None = None, *, dtype: Any = None) -> Array:
    """Arrays of one shape, joined along a new axis."""
    parts = _parts("stack", arrays)
    for number, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ValueError(
                f"stack: array {number} has shape {part.shape}, but array 0 has {parts[0].shape}"
            )
    along = arguments.as_axis("stack", axis, parts[0].ndim + 1)
    return concat([views.expand_dims(part, along) for part in parts], along, out, dtype=dtype)
