"""Dynamic loss scaling, which keeps small gradients from vanishing in float16, with no host read."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import fusile as fs
from fusile import Array, _missing, tree
from fusile import _dtypes as dt
from fusile._core.recipes import repeatable
from fusile.nn._operands import as_array, check_sizes, is_floating, smallest_normal, widened
from fusile.optim._gradients import map_floating
from fusile.optim._optimizer import Optimizer, State, check_state, storable

_Tree = TypeVar("_Tree")


class LossScaledState(NamedTuple):
    """What `LossScaled` carries from one step to the next."""

    inner: State  #: of the optimizer, which does not count the steps that were skipped
    scale: Array
    streak: Array  #: how many steps were made since the scale changed


@_missing.advising(_missing.OPTIMIZER_METHODS)
@dataclasses.dataclass(frozen=True)
class LossScaled:
    """An optimizer for float16 models, whose `value_and_grad` multiplies the loss by a scale.

    A step whose gradients are not finite is skipped, and divides the scale by `factor`. After `interval`
    steps in a row with finite ones, the scale is multiplied by `factor`.
    """

    optimizer: Optimizer
    scale: float = 2.0**16
    _: dataclasses.KW_ONLY
    factor: float = 2.0
    interval: int = 2000

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"LossScaled: takes an SGD, Adam, AdamW or Grouped, not {self.optimizer!r:.60}")
        if not (0 < self.scale < 2.0**128 and 1 <= self.factor < math.inf):
            raise ValueError(
                "LossScaled: needs a positive scale that fits float32 and a factor of at least 1, "
                f"got {self.scale} and {self.factor}"
            )
        check_sizes(self, interval=self.interval)

    def init(self, model: Any) -> LossScaledState:
        """The state before the first step."""
        inner = self.optimizer.init(model)
        scale = fs.full((), self.scale, dt.float32, device=inner.step.device)
        state = LossScaledState(inner, storable(scale), storable(fs.zeros_like(inner.step)))
        fs.eval(state)
        return state

    def value_and_grad(
        self, f: Callable[..., Any], state: LossScaledState, has_aux: bool = False
    ) -> Callable[..., Any]:
        """Like `fs.value_and_grad(f)`, with the backward pass at the state's scale.

        The value and the gradients come without the scale, so they can be summed and clipped as usual.
        The gradients are in at least float32, with NaN where they overflowed.
        """
        check_state(self, "value_and_grad", "(f, state)", state, LossScaledState)

        def scaled(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            result = f(*args, **kwargs)
            is_pair = isinstance(result, tuple | list) and len(result) == 2
            if is_pair != bool(has_aux):
                raise TypeError("LossScaled: pass has_aux=True if and only if f returns a pair (value, aux)")
            return (result[0] if has_aux else result) * state.scale, result

        def gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            grads, result = fs.grad(scaled, has_aux=True)(*args, **kwargs)
            inverse = 1 / state.scale
            fs.eval(inverse)
            return result, map_floating(lambda g: _unscaled(g, inverse), grads)

        return gradient

    def update(self, model: _Tree, grads: Any, state: LossScaledState) -> tuple[_Tree, LossScaledState]:
        """The optimizer's update if all gradients are finite, and otherwise only a smaller scale."""
        check_state(self, "update", "(model, grads, state)", state, LossScaledState)
        distinct = {id(g): _is_finite(as_array(g, state.scale)) for g in tree.leaves(grads) if is_floating(g)}
        go = functools.reduce(operator.and_, distinct.values(), fs.ones_like(state.streak, dt.bool_))
        scale, streak = _adjusted(state.scale, state.streak, go, float(self.factor), int(self.interval))
        fs.eval(go, scale, streak)
        model, inner = self.optimizer._update(model, grads, state.inner, go)
        return model, LossScaledState(inner, scale, streak)


@repeatable
def _unscaled(g: Array, inverse: Array) -> Array:
    """Clipping would make an infinity finite, and hide it from the update. It keeps a NaN."""
    return fs.where(fs.isfinite(g), widened(g) * inverse, math.nan)


@repeatable
def _is_finite(g: Array) -> Array:
    return fs.isfinite(g).all()


@repeatable
def _adjusted(scale: Array, streak: Array, go: Array, factor: float, interval: int) -> tuple[Array, Array]:
    is_due = streak + 1 >= interval
    wanted = fs.where(go, fs.where(is_due, scale * factor, scale), scale / factor)
    fits = (wanted >= smallest_normal(dt.float32)) & (wanted < math.inf)
    return storable(fs.where(fits, wanted, scale)), storable(fs.where(go & ~is_due, streak + 1, 0))
