"""A stable sort of values, made of NumPy's unstable one.

Stability shows only in values that are equal but for their bits: the two zeros, and NaNs.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def sort(lines: NDArray[Any], out: NDArray[Any], descending: bool) -> None:
    """Along the last axis, with NaN last either way."""
    is_float = lines.dtype.kind == "f"
    reverse = np.negative if is_float else np.invert
    if descending:
        reverse(lines, out=out)
    else:
        out[...] = lines
    out.sort()
    if descending:
        reverse(out, out=out)
    if is_float:
        # Each line has as many of them as before, so masks in C order put them back line by line.
        if (zeros := lines == 0).any():
            out[out == 0] = lines[zeros]
        if np.isnan(out[..., -1]).any():
            out[np.isnan(out)] = lines[np.isnan(lines)]
