"""Loops with JAX's signatures. Their bodies run as Python at each step, so transforms see through them.

The exception is a `while_loop` that `fs.jit` records, as `jit/loops.py` describes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusile import _trees, tree
from fusile._compiler import ops
from fusile._core import batching
from fusile._core.array import SCALARS, Array, Mode
from fusile._fusion import members
from fusile._fusion.graph import Node
from fusile._native import next_birth
from fusile._numpy import creation, elementwise, joining, operators
from fusile._runtime import recorder
from fusile._transforms.jit import loops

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
    """Runs `value = body_fun(value)` while `cond_fun(value)` holds. The body may write to its argument.

    Under `vmap` it goes on until every member has ended, and those that have keep their value. The host reads
    the condition at each step, except under `fs.jit`, which records one step for all.
    """
    birth = next_birth()

    def step(state: _State) -> _State:
        _, goes_on, value, given = state
        if not _is_member(goes_on):
            given = tree.map(_snapshot, value) if members.around() else None
            value = _separate(body_fun(value), birth)
            return _state(_truth(cond_fun(value)), value, given)
        given = _where(goes_on, value, given)  # a member that has ended must not step out of bounds
        with members.protecting_older_nodes():
            value = _where(goes_on, body_fun(tree.map(_snapshot, given)), value)
        return _state(goes_on & _truth(cond_fun(value)), value, given)  # a random one could start again

    value = _separate(init_val, birth)
    state = _state(_truth(cond_fun(value)), value, tree.map(_snapshot, value) if members.around() else None)
    while True:
        if type(state.in_any) is Array and (last := loops.record(step, state, [cond_fun, body_fun])):
            return last.value
        if not _holds(state.in_any):
            return state.value
        state = step(state)


class _State(NamedTuple):
    in_any: Array | bool  #: whether any member goes on
    goes_on: Any
    value: Any
    given: Any  #: under `vmap`, what each member's last step began with


def _state(goes_on: Any, value: Any, given: Any) -> _State:
    in_any = goes_on
    for batch in members.in_order(batching.batches_of([goes_on])) if _is_member(goes_on) else ():
        in_any = batching.joined(in_any, batch).any()
    return _State(in_any, goes_on, value, given)


def _separate(value: Any, birth: int) -> Any:
    """The value in arrays of the loop's own, so that a write to one changes nothing else."""

    def of_its_own(leaf: Any) -> Any:
        if type(leaf) is not Array:
            return leaf
        is_own = type(leaf._value) is Node and leaf._value.birth > birth and leaf._mode is Mode.WRITABLE
        return leaf if is_own and leaf._base is None else _snapshot(leaf)

    return _trees.mapped(of_its_own, _trees.walk(value))


def _is_member(x: Any) -> bool:
    return type(x) is Array and batching.is_member(x)


def _truth(condition: Any) -> Any:
    if not isinstance(condition, Array):
        return bool(condition)
    if condition.size != 1:
        raise ValueError(f"while_loop: the condition must be one value, but has shape {condition.shape}")
    return condition.astype(bool).reshape(())


def _holds(condition: Array | bool) -> bool:
    """A jitted function that runs plain may make this one read on the host."""
    if not recorder.local.runs_plain:
        return bool(condition)
    with recorder.running_plain(False):
        return bool(condition)


def _where(condition: Array, new: Any, old: Any) -> Any:
    def chosen(a: Any, b: Any) -> Any:
        if a is b:
            return a
        if (after := np.shape(a)) != (before := np.shape(b)):
            raise ValueError(f"while_loop: under fs.vmap shapes must not change, but {before} became {after}")
        result = elementwise.apply(ops.where, condition, a, b)
        if operators.is_weak(a) and operators.is_weak(b):
            result._mode = Mode.WEAK
        return result

    return tree.map(chosen, new, old)
