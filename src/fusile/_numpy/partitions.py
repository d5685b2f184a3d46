"""Partitions. Each is a full sort, which is one of the orders that NumPy allows."""

from __future__ import annotations

from typing import Any

from fusile._core import arguments
from fusile._core.array import Array
from fusile._numpy.editing import with_axis
from fusile._numpy.sorting import argsort, sort

__all__ = ["argpartition", "partition"]


def _to_partition(name: str, a: Any, kth: Any, axis: int | None) -> tuple[Array, int]:
    x, axis = with_axis(name, a, axis)
    extent = x.shape[axis]
    if x.size and not all(-extent <= k < extent for k in arguments.integers(name, kth)):
        raise ValueError(f"{name}: kth={kth} is out of bounds for axis {axis} with size {extent}")
    return x, axis


def partition(a: Any, kth: Any, axis: int | None = -1) -> Array:
    """A copy with no greater element before position `kth` and no lesser one after. It is fully sorted."""
    x, axis = _to_partition("partition", a, kth, axis)
    return sort(x, axis=axis)


def argpartition(a: Any, kth: Any, axis: int | None = -1) -> Array:
    """The indices that would `partition` the array."""
    x, axis = _to_partition("argpartition", a, kth, axis)
    return argsort(x, axis=axis)
