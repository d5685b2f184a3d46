"""What a schedule decides, and the arithmetic that all of them use."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fusile._fusion.emitter import Template
from fusile._fusion.spec import Geometry, Spec


class Launch(NamedTuple):
    build: Callable[[Spec, Any], Template]
    options: Hashable
    spec: Spec
    geometry: Geometry
    grid: tuple[int, int, int]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def power_below(n: int) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << max(n.bit_length() - 1, 0)


def log2(power: int) -> int:
    return power.bit_length() - 1
