"""The integer arrays that users index with: on the host they are checked now, and on the device later."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile._algorithms import addressing
from fusile._algorithms.addressing import Bounds
from fusile._algorithms.groups import position_type
from fusile._core import host_data
from fusile._core.array import Array
from fusile._numpy import creation
from fusile._primitives.selection import Index
from fusile._runtime import Engine

#: Up to this many indices on the host are searched for repeats, which a write must otherwise settle.
_FEW = 4096


def as_positions(name: str, given: Any, engine: Engine) -> Array | np.ndarray[Any, Any]:
    """An index as an array: on the device if it is there, else on the host, where it can be checked now."""
    found = given if type(given) is Array else creation.on_a_device(given, engine)
    if found is not None:
        return creation.operand(name, found, engine)
    host = host_data.as_numpy(name, given)
    return host if host.size or isinstance(given, np.ndarray) else host.astype(np.int64)


def checked(
    x: Array,
    axis: int,
    positions: Array | np.ndarray[Any, Any],
    bounds: Bounds = "raise",
    shown: int | None = None,
) -> Index:
    """Integers that a user gave for an axis of `x`. Errors call it the axis `shown`."""
    shown, extent = axis if shown is None else shown, x.shape[axis]
    if isinstance(positions, Array):
        return Index(axis, positions, bounds, site=addressing.calling_site(shown) if bounds == "raise" else 0)
    distinct = False
    if bounds == "raise" and positions.size:
        for extreme in int(positions.max()), int(positions.min()):
            if not -extent <= extreme < extent:
                raise IndexError(addressing.out_of_bounds(extreme, shown, extent))
        positions, bounds = positions.astype(position_type(extent), copy=False), "trust"
        distinct = positions.size <= _FEW and len(set((positions % extent).flat)) == positions.size
    return Index(axis, creation.implicit("indexing", positions, x._value.engine), bounds, distinct)
