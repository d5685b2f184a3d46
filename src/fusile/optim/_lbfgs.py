"""Limited-memory BFGS. The vectors stay on the device, and a few numbers are read for each evaluation."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import fusile as fs
from fusile import Array, _missing, tree
from fusile.nn._operands import as_array, check_sizes
from fusile.optim._line_search import Probe, search
from fusile.optim._optimizer import Parameters, check_state, require, storable

_Tree = TypeVar("_Tree")


class LBFGSState(NamedTuple):
    """What `LBFGS` has learnt about the curvature. The first `used` rows hold it, oldest first."""

    step: Array  #: how many steps were made
    used: Array
    moves: Array  #: (history, parameters)
    changes: Array  #: of the gradient, over each move


class _Point(NamedTuple):
    model: Any
    x: Array
    value: Array
    g: Array


class _Pair(NamedTuple):
    move: Array
    change: Array
    curvature: Array  #: their product


@_missing.advising({"step": "Use value, model, state = optimizer.minimize(f, model, state)."})
@dataclasses.dataclass(frozen=True)
class LBFGS:
    """A quasi-Newton method for smooth losses that are the same at every evaluation.

    It keeps the last `history` steps, and stops where no element of the gradient is above `tolerance`.
    """

    history: int = 10
    _: dataclasses.KW_ONLY
    tolerance: float = 1e-7

    def __post_init__(self) -> None:
        check_sizes(self, history=self.history)
        require(self, "tolerance", self.tolerance)

    def init(self, model: Any) -> LBFGSState:
        """The state before the first step."""
        found, x = Parameters.of(self, "init", model).required(self), as_array(tree.ravel(model)[0])
        moves, changes = (fs.zeros((self.history, x.size), x.dtype, device=x.device) for _ in range(2))
        return LBFGSState(found.counter(), found.counter(), moves, changes)

    def minimize(
        self,
        f: Callable[[_Tree], Any],
        model: _Tree,
        state: LBFGSState | None = None,
        *,
        steps: int = 100,
        has_grad: bool = False,
    ) -> tuple[Array, _Tree, LBFGSState]:
        """The value of `f`, the model and the state after `steps` steps, or fewer if `f` stops falling.

        The line search reads values, so this cannot be called under `fs.jit`. With `has_grad`, `f` gives
        its value and its gradient, and can be `fs.jit(fs.value_and_grad(loss))`.
        """
        state = self.init(model) if state is None else state
        check_state(self, "minimize", "(f, model, state)", state, LBFGSState)
        evaluate = functools.partial(_evaluated, f if has_grad else fs.value_and_grad(f))
        here, unravel = evaluate(model), tree.ravel(model)[1]
        self._check(here, state)
        used, taken = int(fs.to_numpy(state.used)), 0
        pairs = deque(map(_pair, state.moves[:used], state.changes[:used]), self.history)

        def probe(direction: Array, t: float) -> Probe:
            point = evaluate(unravel(here.x + t * direction))
            value, slope = _read(point.value, _dot(point.g, direction))
            return Probe(t, value, slope, point)

        while taken < steps:
            direction, sizes = _direction(here.g, pairs), abs(here.g)
            value, slope, largest, total = _read(
                here.value, _dot(here.g, direction), sizes.max(), sizes.sum()
            )
            if not math.isfinite(value + largest):
                raise ValueError(f"LBFGS.minimize: the loss is {value}, and its gradient up to {largest}")
            if largest <= self.tolerance:
                break
            start, first = Probe(0, value, slope, here), 1 if pairs else min(1, 1 / total)
            found = search(functools.partial(probe, direction), start, first) if slope < 0 else start
            if found.value >= value and not abs(found.slope) < abs(slope):
                break
            pair = _pair(found.point.x - here.x, found.point.g - here.g)
            if _read(pair.curvature)[0] > 0:
                pairs.append(pair)
            here, taken = found.point, taken + 1

        moves, changes = fs.zeros_like(state.moves), fs.zeros_like(state.changes)
        for row, pair in enumerate(pairs):
            moves[row], changes[row] = pair.move, pair.change
        count = fs.full_like(state.used, len(pairs))
        return (
            here.value,
            here.model,
            LBFGSState(storable(state.step + taken), storable(count), moves, changes),
        )

    def _check(self, here: _Point, state: LBFGSState) -> None:
        for name, p in Parameters.of(self, "minimize", here.model).arrays.items():
            if p.dtype.itemsize == 2:
                raise TypeError(f"LBFGS.minimize: {name!r} is {p.dtype}, which would round its steps away")
        if state.moves.shape != (self.history, here.x.size) or state.moves.dtype != here.x.dtype:
            raise ValueError(
                f"LBFGS.minimize: the state has {state.moves.dtype} of shape {state.moves.shape}, but needs "
                f"{here.x.dtype} of shape {(self.history, here.x.size)}. Call init again."
            )


def _evaluated(f: Callable[[Any], Any], model: Any) -> _Point:
    result = f(model)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("LBFGS.minimize: with has_grad=True the function must return (value, gradient)")
    x = as_array(tree.ravel(model)[0])
    value, g = as_array(result[0], x), as_array(tree.ravel(result[1])[0], x)
    if g.shape != x.shape:
        raise ValueError(f"LBFGS.minimize: there are {x.size} parameters, but the gradient has {g.size}")
    g = g.conj().astype(x.dtype, copy=False)  # the loss rises fastest along the conjugate
    fs.eval(value, x, g)
    return _Point(model, x, value, g)


def _direction(g: Array, pairs: Sequence[_Pair]) -> Array:
    """-g times the estimate of the inverse Hessian, by the two-loop recursion.

    Each turn of a loop is launched, so that all have the same kernels.
    """
    q, alphas = -g, []
    for s, y, curvature in reversed(pairs):
        fs.eval(q)
        alphas.append(_dot(s, q) / curvature)
        q = q - alphas[-1] * y
    if pairs:
        q = q * (pairs[-1].curvature / _dot(pairs[-1].change, pairs[-1].change))
    for (s, y, curvature), alpha in zip(pairs, reversed(alphas), strict=True):
        fs.eval(q, alpha)
        q = q + (alpha - _dot(y, q) / curvature) * s
    fs.eval(q)
    return q


def _pair(move: Array, change: Array) -> _Pair:
    """Of copies, so that a row of a state is summed in the same order as the vector that it was made from."""
    move, change = move.copy(), change.copy()
    fs.eval(move, change)
    fs.eval(curvature := _dot(move, change))
    return _Pair(move, change, curvature)


def _dot(a: Array, b: Array) -> Array:
    return (a.conj() * b).real.sum()


def _read(*numbers: Array) -> list[float]:
    return [float(x) for x in fs.to_numpy(numbers)]
