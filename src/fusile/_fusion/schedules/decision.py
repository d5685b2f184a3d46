"""What a schedule decides."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fusile._fusion.emitter import Template
from fusile._fusion.nest import Nest
from fusile._fusion.spec import Geometry, Spec

#: Up to this many elements, one more launch costs more than idle cores do.
SMALL = 1 << 15


class Schedule(NamedTuple):
    build: Callable[[Spec, Any], Template]
    options: Hashable
    spec: Spec
    geometry: Geometry
    grid: tuple[int, int, int]


class FirstStage(NamedTuple):
    """Of a reduction that takes two."""

    launch: Schedule
    rest: Nest
    sizes: dict[int, int]  #: the bytes of each new slot that lies between them
