"""Averages of a model's parameters over the steps of a run."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import fusile as fs
from fusile import Array
from fusile._core.recipes import repeatable
from fusile.nn._operands import as_array, is_floating, wide_dtype, widened
from fusile.optim._optimizer import Parameters, State, check_state, require, storable

_Tree = TypeVar("_Tree")


@dataclasses.dataclass(frozen=True)
class Average:
    """Keeps average = decay * average + (1 - decay) * p for each parameter, in at least float32.

    The first update takes the parameters as they are. With no `decay`, all updates count equally.
    """

    decay: float | None = None

    def __post_init__(self) -> None:
        if self.decay is not None:
            require(self, "decay", self.decay, below=1)

    def init(self, model: Any) -> State:
        """The state before the first update."""
        found = Parameters.of(self, "init", model).required(self)
        slots = {
            name: {"average": storable(p.astype(wide_dtype(p.dtype)))} for name, p in found.arrays.items()
        }
        state = State(found.counter(), slots)
        fs.eval(state)
        return state

    def update(self, model: Any, state: State) -> State:
        """The state with the model's parameters taken in. The arguments are left as they are."""
        found, averages = self._matched("update", model, state)
        shares: dict[Any, Array] = {}
        slots = dict(state.slots)
        for name, p in found.arrays.items():
            if (kind := (p.device, p.dtype)) not in shares:
                count = state.step.to_device(p.device).astype(fs.finfo(wide_dtype(p.dtype)).dtype) + 1
                shares[kind] = fs.where((count == 1) | (self.decay is None), 1 / count, 1 - (self.decay or 0))
                fs.eval(shares[kind])
            slots[name] = {"average": _blended(averages[name], p, shares[kind])}
        state = State(storable(state.step + 1), slots)
        fs.eval(state)
        return state

    def averaged(self, model: _Tree, state: State) -> _Tree:
        """The model with the averages as its parameters, in their dtypes. Its buffers are shared."""
        found, averages = self._matched("averaged", model, state)
        arrays = {name: storable(averages[name].astype(p.dtype)) for name, p in found.arrays.items()}
        fs.eval(arrays)
        return found.replaced(arrays)

    def _matched(self, method: str, model: Any, state: State) -> tuple[Parameters, dict[str, Array]]:
        check_state(self, method, "(model, state)", state, State)
        found = Parameters.of(self, method, model)
        averages = {name: slots["average"] for name, slots in state.slots.items() if "average" in slots}
        # A parameter that has been frozen since keeps its average.
        arrays = {name: as_array(x) for name in averages if is_floating(x := found.leaves.get(name))}
        for name, p in (arrays := arrays | found.arrays).items():
            if name not in averages or averages[name].shape != p.shape:
                raise ValueError(
                    f"Average.{method}: the state has no average of {name!r} of shape {p.shape}. "
                    "Pass the state that Average.init made for this model."
                )
        return found._replace(arrays=arrays), averages


@repeatable
def _blended(average: Array, p: Array, share: Array) -> Array:
    return storable(fs.where(share == 1, widened(p), average + share * (widened(p) - average)))
