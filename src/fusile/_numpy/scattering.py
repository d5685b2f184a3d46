"""Writing to the elements that integer arrays pick, with any value that NumPy takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core.array import Array, check_writable
from fusile._core.elementwise import type_of
from fusile._numpy import assignment, creation
from fusile._primitives import gather_scatter
from fusile._primitives.selection import Selection


def assign(target: Array, selection: Selection, value: Any) -> None:
    """`target[selection] = value`."""
    check_writable(target)
    gather_scatter.assign(target, selection, assignment.fitted(value, selection.shape, target))


def update(name: str, target: Array, selection: Selection, value: Any) -> None:
    """`target[pick] = op(target[pick], value)` for each pick in turn."""
    check_writable(target)
    if not isinstance(value, int | float | complex | np.generic):
        value = creation.operand(name, value, target._value.engine)
    dtype = gather_scatter.operand_type(name, target, dt.bool_ if type(value) is bool else type_of(value))
    gather_scatter.update(name, target, selection, assignment.fitted(value, selection.shape, target, dtype))
