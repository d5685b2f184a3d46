"""What belongs to the host: buffers, iterables and settings. NumPy does the work, and arrays are moved."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ContextDecorator, nullcontext
from typing import Any

import numpy as np
from numpy import get_printoptions, printoptions, set_printoptions

from fusile._core.arguments import DeviceLike
from fusile._core.array import Array
from fusile._numpy.creation import asarray

__all__ = [
    "errstate", "frombuffer", "fromiter", "get_printoptions", "geterr", "printoptions", "set_printoptions",
    "seterr",
]  # fmt: skip


def fromiter(iter: Iterable[Any], dtype: Any, count: int = -1, *, device: DeviceLike = None) -> Array:
    """A vector of the numbers that an iterable gives."""
    return asarray(np.fromiter(iter, dtype, count), device=device)


def frombuffer(
    buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0, *, device: DeviceLike = None
) -> Array:
    """A vector that is a copy of the bytes in a buffer."""
    return asarray(np.frombuffer(buffer, dtype, count, offset), device=device)


_How = str | None


def geterr() -> dict[str, str]:
    """What happens on each kind of floating-point error, which on a device is always nothing."""
    return dict.fromkeys(["divide", "over", "under", "invalid"], "ignore")


def seterr(
    all: _How = None, divide: _How = None, over: _How = None, under: _How = None, invalid: _How = None
) -> dict[str, str]:
    """Accepts "ignore" for any kind of floating-point error, and refuses every other treatment."""
    for kind, treatment in {
        "all": all,
        "divide": divide,
        "over": over,
        "under": under,
        "invalid": invalid,
    }.items():
        if treatment not in (None, "ignore"):
            raise ValueError(
                f"{kind}={treatment!r} is not supported, since devices report no floating-point errors. "
                "Check results with isfinite."
            )
    return geterr()


class errstate(nullcontext[None], ContextDecorator):
    """A `with` block or a decorator for `seterr`. It changes nothing, since "ignore" is all that there is."""

    def __init__(
        self,
        *,
        all: _How = None,
        divide: _How = None,
        over: _How = None,
        under: _How = None,
        invalid: _How = None,
    ) -> None:
        super().__init__()
        seterr(all, divide, over, under, invalid)
