"""Checkpoints that do not depend on the number of ranks: each is the file that one process would write."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import fusile as fs
from fusile import Array, _trees
from fusile.distributed._split import SplitState, part_of, whole_of
from fusile.optim._optimizer import State

if TYPE_CHECKING:
    from fusile.distributed._world import World

_Path = str | os.PathLike[str]
_Slots = dict[str, dict[str, Any]]


def save(world: World, path: _Path, tree: Any) -> None:
    def gathered(part: Array, shape: tuple[int, ...]) -> Any:
        """One at a time, so that a device never holds the whole state."""
        parts = world.all_gather(part)
        return fs.to_numpy(whole_of(parts, shape)) if world.rank == 0 else None

    def whole(state: SplitState) -> State:
        return State(state.step, _each_slot(gathered, state.slots, state.shapes))

    plain = _replaced(tree, SplitState, whole)
    fs.synchronize(tree)
    world.barrier()  # a rank whose work has failed does not get here, and what it sent may be wrong
    try:
        if world.rank == 0:
            fs.nn.save(path, plain)
    except Exception:
        fs.synchronize(world.broadcast(fs.zeros((), bool, device=world.device)))
        raise
    if not fs.to_numpy(world.broadcast(fs.ones((), bool, device=world.device))):
        raise OSError(f"rank 0 could not save {os.fspath(path)}, and has raised the reason")


def load(world: World, path: _Path, like: Any) -> Any:
    def template(part: Array, shape: tuple[int, ...]) -> Any:
        """It takes no memory, and keeps what is loaded on the host."""
        return np.broadcast_to(np.zeros((), part.dtype), shape)

    def whole(state: SplitState) -> _Whole:
        return _Whole(state.step, _each_slot(template, state.slots, state.shapes))

    def own(host: Any, shape: tuple[int, ...]) -> Array:
        return fs.asarray(part_of(host, world), device=world.device)

    def split(state: _Whole) -> SplitState:
        shapes = next(all_shapes)
        return SplitState(state.step, _each_slot(own, state.slots, shapes), shapes)

    states: list[SplitState] = []
    _replaced(like, SplitState, states.append)
    all_shapes = (state.shapes for state in states)
    return _replaced(fs.nn.load(path, _replaced(like, SplitState, whole)), _Whole, split)


class _Whole(State):
    """One that is to be split once it is loaded."""

    __slots__ = ()


def _each_slot(f: Callable[..., Any], slots: _Slots, shapes: dict[str, tuple[int, ...]]) -> _Slots:
    return {name: {slot: f(x, shapes[name]) for slot, x in own.items()} for name, own in slots.items()}


def _replaced(node: Any, cls: type, f: Callable[[Any], Any]) -> Any:
    """The tree with `f` of each node of that class. It does not look into modules."""
    if type(node) is cls:
        return f(node)
    if (kind := _trees.kind_of(type(node))) is None or kind.role:
        return node
    children, data = kind.split(node)
    return kind.join(type(node), data, [_replaced(child, cls, f) for child in children])
