"""A stable sort of values, made of NumPy's unstable one.

Stability shows only in values that are equal but for their bits: the two zeros, and NaNs.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def sort(lines: NDArray[Any], out: NDArray[Any], descending: bool) -> None:
    """Along the last axis, with NaN last either way."""
    if descending:
        reversal(lines)(lines, out=out)
    else:
        out[...] = lines
    out.sort()
    if descending:
        reversal(lines)(out, out=out)
    restore_zeros(lines, out)
    if lines.dtype.kind == "f" and np.isnan(out[..., -1]).any():
        out[np.isnan(out)] = lines[np.isnan(lines)]


def reversal(lines: NDArray[Any]) -> np.ufunc:
    """What turns their order round, but for NaN, and undoes itself."""
    return np.negative if lines.dtype.kind == "f" else np.invert


def restore_zeros(lines: NDArray[Any], out: NDArray[Any]) -> None:
    """Each line has as many of them as before, so masks in C order put them back line by line."""
    bits = np.dtype(f"i{lines.itemsize}")  # as which -0.0 is the least of all
    if lines.dtype.kind == "f" and lines.view(bits).min() == np.iinfo(bits).min:
        out[out == 0] = lines[lines == 0]
