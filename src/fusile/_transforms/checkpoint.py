"""`checkpoint`: trades the time of a second forward pass for the memory of the first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from fusile._core import taping, transfer
from fusile._fusion.twins import twinning

__all__ = ["checkpoint"]

P = ParamSpec("P")
T = TypeVar("T")


def checkpoint(f: Callable[P, T]) -> Callable[P, T]:
    """`f`, but a gradient computes its intermediate results again, rather than keep them in memory.

    Only the kernels run again. So dropout draws the same numbers, and running statistics move once.
    """

    @functools.wraps(f, updated=())
    def forgetful(*args: P.args, **kwargs: P.kwargs) -> T:
        if not taping.is_under_grad():
            return f(*args, **kwargs)
        with twinning() as twins:
            result = f(*args, **kwargs)
            transfer.eval(result)
        twins.give_up_memory()
        return result

    return forgetful
