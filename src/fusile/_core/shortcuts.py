"""Functions whose usual calls run in C. Any other goes to the Python, which can do the whole job."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar

from fusile._native import Shortcut

F = TypeVar("F", bound=Callable[..., Any])

#: apply: the op that is the detail, to arrays and numbers. So do apply_reflected and apply_in_place.
#: apply_named, apply_own: the op that is the first argument, or that argument's `_op`.
#: get_item, set_item: with integers (see `scalars.py`), slices, None and `...`.
#: reshape: of an array in C order. The detail says whether the extents may be separate arguments.
#: read: a 0-d array in the host's memory. The detail is a conversion or None, and whether to take only
#: integers. repeat: see `recipes.py`. launch: the pending work of trees.
Way: TypeAlias = Literal[
    "apply", "apply_reflected", "apply_in_place", "apply_named", "apply_own",
    "get_item", "set_item", "reshape", "read", "repeat", "launch",
]  # fmt: skip


def shortcut(way: Way, detail: object = None) -> Callable[[F], F]:
    def decorate(function: Any) -> Any:
        return functools.update_wrapper(Shortcut(way, detail, function), function)

    return decorate
