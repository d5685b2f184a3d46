"""Loops with JAX's signatures. Their bodies run as Python at each step, so transforms see through them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusile import _trees, tree
from fusile._compiler import ops
from fusile._core import batching
from fusile._core.array import SCALARS, Array, Mode
from fusile._fusion import members
from fusile._native import next_birth, protect_older
from fusile._numpy import creation, elementwise, joining, operators
from fusile._runtime.interrupts import scoped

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
    if any(x.ndim == 0 for x in arrays):
        raise ValueError("scan: an array in xs has shape (), and so no first axis to go along")
    lengths = {len(x) for x in arrays} | (set() if length is None else {length})
    if len(lengths) != 1 or min(lengths) < 1:
        raise ValueError(
            f"scan: the arrays in xs and length must give one positive number of steps, not {sorted(lengths)}"
        )
    (count,), (leaves, structure) = lengths, _trees.flatten(xs)
    carry, ys = init, []
    for step in reversed(range(count)) if reverse else range(count):
        pair = f(carry, structure.build([x[step] if type(x) is Array else x for x in leaves]))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                "scan: the function must return a pair (carry, y). Let y be None if there is none."
            )
        carry, y = pair
        ys.append(tree.map(_snapshot, y))
    return carry, tree.map(_stacked, *(ys[::-1] if reverse else ys))


def _snapshot(leaf: Any) -> Any:
    """A later step may write to what this one gave."""
    is_writable = leaf._mode not in SCALARS if type(leaf) is Array else isinstance(leaf, np.ndarray)
    return leaf.copy() if is_writable else leaf


def _stacked(*leaves: Any) -> Array | None:
    return None if leaves[0] is None else joining.stack(leaves)


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Runs `value = body_fun(value)` while `cond_fun(value)` holds, which the host reads at each step.

    Under `vmap` it goes on until every member has ended, and those that have keep their value.
    """
    value = given = init_val
    while not _is_member(goes_on := cond_fun(value)):
        if not goes_on:
            return value
        given = tree.map(_snapshot, value) if members.around() else value
        value = body_fun(value)
    goes_on = _truth(goes_on)
    while _holds_somewhere(goes_on):
        given = _where(goes_on, value, given)  # a member that has ended must not step out of bounds
        with _protecting_older_arrays():
            value = _where(goes_on, body_fun(tree.map(_snapshot, given)), value)
        goes_on = goes_on & _truth(cond_fun(value))  # a random condition could start one again
    return value


def _is_member(x: Any) -> bool:
    return type(x) is Array and batching.is_member(x)


def _truth(condition: Any) -> Any:
    if not isinstance(condition, Array):
        return bool(condition)
    if condition.size != 1:
        raise ValueError(f"while_loop: the condition must be one value, but has shape {condition.shape}")
    return condition.astype(bool).reshape(())


def _holds_somewhere(condition: Array) -> bool:
    for batch in members.in_order(batching.batches_of([condition])):
        condition = batching.joined(condition, batch).any()
    return bool(condition)


@scoped
def _protecting_older_arrays() -> Iterator[None]:
    before = protect_older(next_birth())
    try:
        yield
    finally:
        protect_older(before)


def _where(condition: Array, new: Any, old: Any) -> Any:
    def chosen(a: Any, b: Any) -> Any:
        if a is b:
            return a
        if (after := np.shape(a)) != (before := np.shape(b)):
            raise ValueError(f"while_loop: under fs.vmap shapes must not change, but {before} became {after}")
        result = elementwise.apply(ops.where, condition, a, b)
        if operators.is_weak(a) and operators.is_weak(b) and result.dtype.kind == "f":
            result._mode = Mode.WEAK
        return result

    return tree.map(chosen, new, old)
