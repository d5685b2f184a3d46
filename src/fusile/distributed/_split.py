"""An optimizer whose state is split across the ranks.

Each parameter is flattened, padded with zeros to a multiple of the world's size, and cut into equal parts.
The rules work element by element, so updating the parts gives the bits that updating the whole would.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import fusile as fs
from fusile import Array, _trees
from fusile._integers import ceil_div
from fusile.nn._operands import as_array
from fusile.optim._optimizer import Optimizer, Parameters, Rule, State, check_state

if TYPE_CHECKING:
    from fusile.distributed._world import World

_Tree = TypeVar("_Tree")


class SplitState(NamedTuple):
    """One rank's part of an optimizer's state. `world.save` and `world.load` take it."""

    step: Array  #: how many updates were made
    slots: dict[str, dict[str, Array]]  #: by the dotted name of each parameter, with one axis
    shapes: dict[str, tuple[int, ...]]  #: of the whole parameters


SplitState._storing_advice = "is one rank's part of an optimizer's state. Use world.save and world.load."  # type: ignore[attr-defined]


class SplitOptimizer(Optimizer):
    """An SGD, Adam, AdamW or Grouped, with each rank keeping the state of its own part of the parameters.

    `update` takes gradients that are the same on all ranks, as those of `world.data_parallel` are. Each rank
    updates its part, and all gather the whole model.
    """

    def __init__(self, optimizer: Optimizer, world: World) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, SplitOptimizer):
            raise TypeError(f"SplitOptimizer: takes an SGD, Adam, AdamW or Grouped, not {optimizer!r:.60}")
        self.optimizer, self.world = optimizer, world

    def __repr__(self) -> str:
        return f"SplitOptimizer({self.optimizer})"

    def _rules(self, leaves: dict[str, Any], parameters: Collection[str]) -> dict[str, Rule]:
        return self.optimizer._rules(leaves, parameters)

    def init(self, model: Any) -> Any:
        """This rank's `SplitState` before the first step."""
        found = Parameters.of(self, "init", model).required(self)
        state = self._for_parts(found).init(
            {name: part_of(p, self.world) for name, p in found.arrays.items()}
        )
        return SplitState(*state, {name: p.shape for name, p in found.arrays.items()})

    def update(self, model: _Tree, grads: Any, state: Any) -> tuple[_Tree, Any]:
        """The model and the state after one step. All ranks call it."""
        check_state(self, "update", "(model, grads, state)", state, SplitState)
        return self._update(model, grads, state, None)

    def _update(self, model: _Tree, grads: Any, state: Any, go: Array | None) -> tuple[_Tree, Any]:
        found, gradients = Parameters.of(self, "update", model), _trees.named(grads)
        parts, slopes = {}, {}
        for name, p in found.arrays.items():
            if (g := gradients.get(name, p)) is None:
                continue
            parts[name] = part_of(p, self.world)
            if state.shapes.get(name) != p.shape:
                raise self._misfit(f"the state has nothing for {name!r} of shape {p.shape}. Call init again.")
            if (g := as_array(g, p)).shape != p.shape:
                raise self._misfit(f"{name!r} has shape {p.shape}, but its gradient has {g.shape}")
            if name in gradients:
                slopes[name] = part_of(g, self.world)
        parts, new = self._for_parts(found)._update(parts, slopes, State(state.step, state.slots), go)
        moved = {name: whole_of(x, state.shapes[name]) for name, x in self.world.all_gather(parts).items()}
        fs.eval(moved)
        return found.replaced(moved), SplitState(*new, state.shapes)

    def _for_parts(self, found: Parameters) -> Optimizer:
        return _ByName(self._rules(found.leaves, found.arrays), type(self).__name__)


class _ByName(Optimizer):
    """With the rules that were chosen for the whole parameters, perhaps by their shapes."""

    def __init__(self, rules: dict[str, Rule], title: str) -> None:
        self._chosen, self._title = rules, title

    def _rules(self, leaves: dict[str, Any], parameters: Collection[str]) -> dict[str, Rule]:
        return {name: self._chosen[name] for name in parameters}

    def _misfit(self, complaint: str) -> ValueError:
        return ValueError(f"{self._title}.update: {complaint}")


def part_of(x: Any, world: World) -> Any:
    """This rank's part of a whole array, which may be NumPy's."""
    length = ceil_div(x.size, world.size)
    part = x.reshape(-1)[world.rank * length : (world.rank + 1) * length]
    if (missing := length - len(part)) == 0:
        return part
    library = part.__array_namespace__()
    return library.concat([part, library.zeros(missing, dtype=part.dtype, device=part.device)])


def whole_of(parts: Array, shape: tuple[int, ...]) -> Array:
    """From the parts of all ranks, as rows."""
    return parts.reshape(-1)[: math.prod(shape)].reshape(shape).copy()
