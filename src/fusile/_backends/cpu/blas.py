"""Matrix products through NumPy's BLAS.

The OpenBLAS of NumPy's wheels is called natively, a tile for each group, as if it were a kernel. Any other
is reached through `numpy.matmul`.
"""

from __future__ import annotations

import struct
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusile import _native
from fusile._integers import ceil_div
from fusile._runtime.protocol import BRIEF_PRODUCT, Bytes, Extents, Gemm, Matrix

#: Each tile packs its operands anew. With sides this long that costs little.
LARGE_SIDE = 512
SIDE_MULTIPLE = 16


@cache
def native_entry() -> int | None:
    from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

    try:
        return _native.product_entry(_multiarray_umath.__file__)
    except OSError:
        return None


def is_brief(spec: Gemm) -> bool:
    return spec.batch * spec.m * spec.n * spec.k <= BRIEF_PRODUCT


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


def multiply_in_numpy(spec: Gemm, out: Bytes, a: Bytes, b: Bytes) -> None:
    def view(handle: Bytes, matrix: Matrix, rows: int, columns: int) -> NDArray[Any]:
        size = spec.dtype.itemsize
        steps = (size, size * matrix.leading) if matrix.transposed else (size * matrix.leading, size)
        strides = (size * matrix.batch_stride, *steps)
        return np.ndarray((spec.batch, rows, columns), spec.dtype, handle, size * matrix.offset, strides)

    left, right = view(a, spec.a, spec.m, spec.k), view(b, spec.b, spec.k, spec.n)
    with np.errstate(all="ignore"):
        np.matmul(left, right, out=view(out, spec.out, spec.m, spec.n))
