"""What is done to gradients before an update: summing those of several batches, and clipping."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import fusile as fs
from fusile import Array, tree
from fusile import _dtypes as dt
from fusile._core.recipes import repeatable
from fusile.nn._magnitudes import scaled_norm
from fusile.nn._operands import as_array, is_floating, widened

_Tree = TypeVar("_Tree")


def accumulate(total: _Tree | None, grads: _Tree, weight: float | Array = 1.0) -> _Tree:
    """`total + weight * grads` in at least float32, where a `total` of None starts a sum."""

    def added(g: Any, before: Any = None) -> Any:
        if not is_floating(g):
            return g if before is None else before
        share = widened(as_array(g))
        share = share * (weight.astype(share.dtype) if isinstance(weight, Array) else float(weight))
        return share if before is None else before + share

    summed = tree.map(added, grads) if total is None else tree.map(added, grads, total)
    fs.eval(summed)  # left pending, it would keep the gradients of every batch
    return summed


def global_norm(grads: Any) -> Array:
    """The Euclidean norm of all floating leaves together, in at least float32. Tied leaves count once."""
    norm, scale = _scaled_global_norm(grads)
    return norm / scale


def _scaled_global_norm(grads: Any) -> tuple[Array, Array]:
    distinct = {id(g): as_array(g) for g in tree.leaves(grads) if is_floating(g)}
    return scaled_norm(list(distinct.values()) or [fs.zeros((), dt.float32)])


def clip_by_global_norm(grads: _Tree, max_norm: float) -> _Tree:
    """The gradients, scaled down together if their `global_norm` is above `max_norm`."""
    if not max_norm > 0:
        raise ValueError(f"clip_by_global_norm: max_norm must be positive, not {max_norm}")
    norm, scale = _scaled_global_norm(grads)
    fits = norm / scale <= float(max_norm)
    # Two factors, since the norm may overflow, and their product underflow.
    first, second = fs.where(fits, 1, scale), fs.where(fits, 1, float(max_norm) / norm)
    fs.eval(first, second)
    return map_floating(lambda g: _scaled(g, first, second), grads)


@repeatable
def _scaled(g: Array, first: Array, second: Array) -> Array:
    return (widened(g) * first * second).astype(g.dtype, copy=False)


def clip_by_value(grads: _Tree, limit: float) -> _Tree:
    """The gradients with each element, or each part of a complex one, brought within [-limit, limit]."""
    if not limit > 0:
        raise ValueError(f"clip_by_value: limit must be positive, not {limit}")

    def clipped(g: Array) -> Array:
        if g.dtype.kind == "c":
            return clipped(g.real) + 1j * clipped(g.imag)
        return fs.minimum(fs.maximum(g, -float(limit)), float(limit))

    return map_floating(clipped, grads)


def map_floating(f: Callable[[Array], Array], grads: _Tree) -> _Tree:
    return tree.map(lambda g: f(as_array(g)) if is_floating(g) else g, grads)
