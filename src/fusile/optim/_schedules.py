"""Learning rates that depend on the step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import fusile as fs
from fusile import Array
from fusile.nn._operands import as_array

#: Takes the number of steps done so far, as a floating 0-d array, and gives the learning rate.
Schedule: TypeAlias = Callable[[Any], Array]


class _Made:
    """A schedule of this module. It is pickled as the call that made it."""

    def __init__(self, rate: Schedule, call: Callable[[], Schedule]) -> None:
        self._rate, self._call = rate, call

    def __call__(self, step: Any) -> Array:
        return self._rate(step)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call, ()


def cosine_decay(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Rises in a line to `peak` over `warmup` steps, then falls along half a cosine to `final` at `steps`."""
    return _decay(cosine_decay, _half_cosine, peak, steps, warmup, final)


def linear_decay(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Rises in a line to `peak` over `warmup` steps, then falls in a line to `final` at `steps`."""
    return _decay(linear_decay, _line, peak, steps, warmup, final)


def exponential_decay(initial: float, steps: int, factor: float, *, staircase: bool = False) -> Schedule:
    """Shrinks by `factor` every `steps` steps: smoothly, or all at once with `staircase`."""
    if steps < 1 or factor <= 0:
        raise ValueError(f"exponential_decay: needs steps >= 1 and factor > 0, got {steps} and {factor}")
    call = functools.partial(exponential_decay, initial, steps, factor, staircase=staircase)
    return _Made(functools.partial(_exponential, initial, steps, factor, staircase), call)


def _decay(maker: Any, curve: Schedule, peak: float, steps: int, warmup: int, final: float) -> Schedule:
    if not 0 <= warmup < steps:
        raise ValueError(
            f"{maker.__name__}: needs 0 <= warmup < steps, got warmup={warmup} and steps={steps}"
        )
    call = functools.partial(maker, peak, steps, warmup=warmup, final=final)
    return _Made(functools.partial(_warmed_up, curve, peak, steps, warmup, final), call)


# Pickles of version 0.1.0 call the four functions below, with these arguments.


def _warmed_up(curve: Schedule, peak: float, steps: int, warmup: int, final: float, step: Any) -> Array:
    step = as_array(step)
    progress = fs.minimum((step - warmup) / (steps - warmup), 1)
    return fs.where(
        step < warmup, peak * (step + 1) / max(warmup, 1), final + (peak - final) * curve(progress)
    )


def _half_cosine(progress: Array) -> Array:
    return 0.5 + 0.5 * fs.cos(math.pi * progress)


def _line(progress: Array) -> Array:
    return 1 - progress


def _exponential(initial: float, steps: int, factor: float, staircase: bool, step: Any) -> Array:
    periods = as_array(step) / steps
    return initial * factor ** (fs.floor(periods) if staircase else periods)
