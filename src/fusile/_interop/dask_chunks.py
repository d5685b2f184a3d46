"""Arrays as Dask's chunks. Dask reaches them through NumPy's protocols, so it needs little of its own."""

from __future__ import annotations

import sys
from collections.abc import Hashable

from fusile._core.array import Array
from fusile._interop import pickling


def tokenize(x: Array) -> Hashable:
    """Arrays can be written, so only their contents tell two of them apart."""
    register()
    import hashlib

    digest = hashlib.sha256(pickling.elements_of(x).data).hexdigest()
    return "fusile", x.device.name, x.dtype.name, x.shape, digest


def register() -> None:
    """Tells Dask, if it is in use, that it may wrap arrays. Either of the two can be imported first."""
    chunk_types = sys.modules.get("dask.array.chunk_types")
    if chunk_types is not None and not chunk_types.is_valid_chunk_type(Array):
        chunk_types.register_chunk_type(Array)
