"""A search along a line for a step that meets the strong Wolfe conditions. It runs on the host."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

#: The value must fall by this share of what the first slope promises, and the slope shrink to this share.
DECREASE, CURVATURE = 1e-4, 0.9
MOST_PROBES = 25


class Probe(NamedTuple):
    t: float
    value: float
    slope: float
    point: Any  #: the caller's


def search(probe: Callable[[float], Probe], start: Probe, t: float) -> Probe:
    """The first probe that meets both conditions, or else the lowest, which may be `start`.

    It lengthens the step until a minimum lies between `low` and `high`, and then narrows that interval.
    """
    low, high = start, None
    for _ in range(MOST_PROBES):
        new, before = probe(t), low
        has_fallen = new.value <= start.value + DECREASE * t * start.slope and new.value <= low.value
        if not (has_fallen and math.isfinite(new.value + new.slope)):
            high = new
        elif abs(new.slope) <= -CURVATURE * start.slope:
            return new
        else:
            if new.slope * (1 if high is None else high.t - low.t) >= 0:
                high = low
            low = new
        if high is None:
            t = _least(before, low, 1.1 * t, 10 * t)
        else:
            margin = 0.1 * (high.t - low.t)
            t = _least(low, high, *sorted([low.t + margin, high.t - margin]))
            if t in (low.t, high.t):
                break
    return low


def _least(a: Probe, b: Probe, first: float, last: float) -> float:
    """Where the cubic through two probes has its minimum, within the bounds. With none, their middle."""
    d1 = a.slope + b.slope - 3 * (a.value - b.value) / (a.t - b.t)
    try:
        d2 = math.copysign(math.sqrt(d1 * d1 - a.slope * b.slope), b.t - a.t)
        t = b.t - (b.t - a.t) * (b.slope + d2 - d1) / (b.slope - a.slope + 2 * d2)
    except (ValueError, ZeroDivisionError):
        t = math.nan
    return min(max(t, first), last) if math.isfinite(t) else (first + last) / 2
