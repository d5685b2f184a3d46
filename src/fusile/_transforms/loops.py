"""Loops with JAX's signatures. Their bodies run as Python at each step, so transforms see through them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusile import _trees, tree
from fusile._compiler import ops
from fusile._core import batching
from fusile._core.array import Array
from fusile._fusion import members
from fusile._numpy import creation, elementwise, joining

__all__ = ["scan", "while_loop"]


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along the first axis of `xs`. Gives the carry and the ys.

    All three may be trees. With no `xs` it takes `length` steps. `unroll` changes nothing.
    """
    xs = tree.map(lambda x: creation.operand("scan", x) if isinstance(x, np.ndarray) else x, xs)
    arrays = [x for x in tree.leaves(xs) if type(x) is Array]
    lengths = {len(x) for x in arrays} | (set() if length is None else {length})
    if len(lengths) != 1 or min(lengths) < 1:
        raise ValueError(f"scan: xs and length must give one positive number of steps, not {sorted(lengths)}")
    (count,), (leaves, structure) = lengths, _trees.flatten(xs)
    carry, ys = init, []
    for step in reversed(range(count)) if reverse else range(count):
        carry, y = f(carry, structure.build([x[step] if type(x) is Array else x for x in leaves]))
        ys.append(tree.map(_snapshot, y))
    return carry, tree.map(_stacked, *(ys[::-1] if reverse else ys))


def _snapshot(leaf: Any) -> Any:
    """A later step may write to what this one gave."""
    return leaf.copy() if isinstance(leaf, Array | np.ndarray) else leaf


def _stacked(*leaves: Any) -> Array | None:
    return None if leaves[0] is None else joining.stack(leaves)


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Runs `value = body_fun(value)` while `cond_fun(value)` holds, which the host reads at each step.

    Under `vmap` it goes on until every member has ended, and those that have keep their value.
    """
    value = given = init_val
    while True:
        goes_on = cond_fun(value)
        if type(goes_on) is not Array or not batching.is_member(goes_on):
            if not goes_on:
                return value
            given = tree.map(_snapshot, value) if members.within.batches else value
            value = body_fun(value)
            continue
        somewhere = goes_on = goes_on.astype(bool).reshape(())
        for batch in members.in_order(batching.batches_of([goes_on])):
            somewhere = batching.joined(somewhere, batch).any()
        if not somewhere:
            return value
        given = _where(goes_on, value, given)  # a member that has ended must not step out of bounds
        value = _where(goes_on, body_fun(tree.map(_snapshot, given)), value)


def _where(condition: Array, new: Any, old: Any) -> Any:
    return tree.map(lambda a, b: a if a is b else elementwise.apply(ops.where, condition, a, b), new, old)
