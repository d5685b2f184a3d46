"""Small work that NumPy does on an array's own memory, on a device whose memory is the host's.

A few picks by an index array or a mask, or a short Fourier transform, take less time than launching them.
`_native/graph/borrowing.c` launches the operands, shows them to NumPy and copies its result to a new array.

Each function gives None where it has done nothing, and the caller then goes the usual way. So it is for much
work, for arrays that are tracked or not at hand (see `scalars.py`), and for whatever NumPy refuses.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core.array import Array
from fusile._native import call_at_hand, pick_at_hand, put_at_hand

__all__ = ["assign", "call_at_hand", "pick", "update"]

#: `x[index]`, where the index has arrays.
pick: Callable[[Array, Any], Array | None] = partial(pick_at_hand, operator.getitem)

#: The ops that round alike everywhere. No kernel warns of an overflow.
_UPDATES = {op.__name__: np.errstate(all="ignore")(op.at) for op in (np.add, np.subtract)}

_UPDATED = frozenset([dt.float64, dt.float32, *dt.SIGNED, *dt.UNSIGNED])


def assign(x: Array, index: Any, value: Any) -> bool | None:
    """`x[index] = value`, where the index has arrays."""
    return put_at_hand(operator.setitem, x, index, value, True)


def update(op: str, x: Array, index: Any, value: Any) -> bool | None:
    """`ufunc.at`. NumPy's own misreads values that are broadcast against an index of several axes."""
    if op not in _UPDATES or x.dtype not in _UPDATED:
        return None
    return put_at_hand(_UPDATES[op], x, index, value, False)
