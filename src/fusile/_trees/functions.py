"""Methods and closures that refer to modules of their own tree. A new tree gets copies bound to it."""

from __future__ import annotations

from types import CellType, FunctionType, MethodType
from typing import Any

BINDERS = frozenset([FunctionType, MethodType])


def references(function: Any) -> list[Any]:
    """What `rebound` can replace: a method's object, or a function's captured variables and defaults."""
    if type(function) is MethodType:
        return [function.__self__]
    return [*map(_contents, function.__closure__ or ()), *(function.__defaults__ or ())]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def rebound(function: Any, new: dict[int, Any]) -> Any:
    """A copy with other `references` at some positions. The remaining variables stay shared."""
    if type(function) is MethodType:
        return MethodType(function.__func__, new[0])
    cells = [CellType(new[i]) if i in new else cell for i, cell in enumerate(function.__closure__ or ())]
    defaults = [new.get(i, value) for i, value in enumerate(function.__defaults__ or (), len(cells))]
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, (*defaults,), (*cells,))
    copy.__qualname__, copy.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy
