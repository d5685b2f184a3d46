"""Arrays as text, in NumPy's format. Of a large array only the edges that are shown are copied."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile._core import taping, transfer
from fusile._core.array import Array
from fusile._numpy import joining


def show(x: Array) -> str:
    return _text(x, " ", "") if x.shape else str(transfer.peek(x, "printing")[()])


def represent(x: Array) -> str:
    shown = x.size and x.size <= np.get_printoptions()["threshold"]
    shape = "" if shown or x.shape == (0,) else f", shape={x.shape}"
    return f"Array({_text(x, ', ', 'Array(')}{shape}, dtype={x.dtype}, device='{x.device}')"


def _text(x: Array, separator: str, prefix: str) -> str:
    options: Any = np.get_printoptions()
    if x.size <= options["threshold"]:
        return np.array2string(transfer.peek(x, "printing"), separator=separator, prefix=prefix)

    # One element more than the edges is kept, for NumPy to replace with its ellipsis.
    edge, corners = options["edgeitems"], taping.detached(x)
    for axis, extent in enumerate(x.shape):
        if extent > 2 * edge + 1:
            before = (slice(None),) * axis
            ends = [corners[(*before, slice(edge + 1))], corners[(*before, slice(extent - edge, None))]]
            corners = joining.concat(ends, axis)
    return np.array2string(
        transfer.peek(corners, "printing"), separator=separator, prefix=prefix, threshold=0
    )
