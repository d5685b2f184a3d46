"""Matrix products through our own copy of OpenBLAS, a tile for each group, as if it were a kernel."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from array import array
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fusile import _native
from fusile._integers import ceil_div
from fusile._runtime.protocol import BRIEF_PRODUCT, Blocks, Gemm, NativeCall, Queue, Routine

#: Each tile packs its operands anew. With sides this long that costs little.
LARGE_SIDE = 512
SIDE_MULTIPLE = 16

#: The most bytes of a tile, up to each depth. What reads the product finds a small one in the cache.
TILE_BYTES = (128, 1 << 20), (1024, 8 << 20)


def routine(spec: Gemm, threads: int) -> Routine:
    dtype, batch, m, n, k, *_ = spec
    rows, columns = _tile(spec, threads)
    grid = ceil_div(n, columns), ceil_div(m, rows), batch
    numbers = ord(dtype.char), dtype.itemsize, m, n, k, rows, columns, *spec.matrices
    blocks = Blocks(rows, columns, (*numbers, 1))
    call = NativeCall(_code(), grid, (*numbers, 0), batch * m * n * k <= BRIEF_PRODUCT, blocks=blocks)
    return Routine("gemm", partial(_multiply, call), enqueues=True, native=call)


def _multiply(call: NativeCall, queue: Queue, *operands: Any) -> None:
    # An array's own `ctypes.data` takes several times as long.
    addresses = list(map(ctypes.addressof, map(ctypes.c_char.from_buffer, operands)))
    scalars = array("q", call.numbers).tobytes()
    queue.launch(call.code.entry, call.grid, (1, 1, 1), addresses, scalars, call.is_brief)


def preload(library: str) -> None:
    """Opens a library if it can. Python would hold the GIL meanwhile, for tens of milliseconds."""
    ctypes.CDLL(None).dlopen(os.fsencode(library), os.RTLD_LAZY)


@cache
def _code() -> _native.Code:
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
    code = _native.Code()
    code.entry, code.written, code.brief_bytes = _native.product_entry(library), 1, 1
    return code


def _tile(spec: Gemm, threads: int) -> tuple[int, int]:
    """The rows and columns that a group takes."""
    _, batch, m, n, k, *_ = spec
    rows, columns = m, n
    most_bytes = next((size for depth, size in TILE_BYTES if k <= depth), math.inf)
    while rows * columns * k > BRIEF_PRODUCT and (longer := max(rows, columns)) > SIDE_MULTIPLE:
        # One tile for each thread, and while tiles stay large a few more, to even out the load.
        wanted = 4 * threads if threads > 1 and longer >= 2 * LARGE_SIDE else threads
        is_small = rows * columns * spec.dtype.itemsize <= most_bytes
        if is_small and ceil_div(n, columns) * ceil_div(m, rows) * batch >= wanted:
            break
        half = ceil_div(longer, 2 * SIDE_MULTIPLE) * SIDE_MULTIPLE
        rows, columns = (half, columns) if rows == longer else (rows, half)
    return rows, columns
