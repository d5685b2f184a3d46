"""Matrix products through our own copy of OpenBLAS, a tile for each group, as if it were a kernel."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fusile import _native
from fusile._integers import ceil_div
from fusile._runtime.protocol import BRIEF_PRODUCT, Extents, Gemm, Queue

#: Each tile packs its operands anew. With sides this long that costs little.
LARGE_SIDE = 512
SIDE_MULTIPLE = 16


def multiply(spec: Gemm, threads: int, queue: Queue, *operands: Any) -> None:
    grid, scalars = tile(spec, threads)
    # An array's own `ctypes.data` takes several times as long.
    addresses = list(map(ctypes.addressof, map(ctypes.c_char.from_buffer, operands)))
    is_brief = spec.batch * spec.m * spec.n * spec.k <= BRIEF_PRODUCT
    queue.launch(native_entry(), grid, (1, 1, 1), addresses, scalars, is_brief)


def preload(library: str) -> None:
    """Opens a library if it can. Python would hold the GIL meanwhile, for tens of milliseconds."""
    ctypes.CDLL(None).dlopen(os.fsencode(library), os.RTLD_LAZY)


@cache
def native_entry() -> int:
    # Importing the package would make its symbols global, where they would replace those of NumPy's OpenBLAS.
    package: Any = find_spec("scipy_openblas64")
    library = str(next(Path(package.origin).parent.glob("lib/libscipy_openblas64_*")))
    # As it loads, OpenBLAS starts a spinning thread for each further core that the loading thread may use.
    if sys.platform == "linux":
        cores = os.sched_getaffinity(0)
        try:
            os.sched_setaffinity(0, {min(cores)})
            preload(library)
        finally:
            os.sched_setaffinity(0, cores)
    return _native.product_entry(library)


@lru_cache(maxsize=1024)
def tile(spec: Gemm, threads: int) -> tuple[Extents, bytes]:
    """The grid and the scalars for the native entry."""
    dtype, batch, m, n, k, a, b, out, _ = spec
    rows, columns = m, n
    while True:
        grid = ceil_div(n, columns), ceil_div(m, rows), batch
        groups, longer = grid[0] * grid[1] * batch, max(rows, columns)
        # One tile for each thread, and while tiles stay large a few more, to even out the load.
        wanted = 4 * threads if threads > 1 and longer >= 2 * LARGE_SIDE else threads
        if groups >= wanted or rows * columns * k <= BRIEF_PRODUCT or longer <= SIDE_MULTIPLE:
            break
        half = ceil_div(longer, 2 * SIDE_MULTIPLE) * SIDE_MULTIPLE
        rows, columns = (half, columns) if rows == longer else (rows, half)

    matrices = *a.for_blas(m, k), *b.for_blas(k, n), *out.for_blas(m, n)
    return grid, struct.pack("19q", ord(dtype.char), dtype.itemsize, m, n, k, rows, columns, *matrices)
