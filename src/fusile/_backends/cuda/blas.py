"""Matrix products through cuBLAS, accumulated in at least float32.

One handle serves every stream of a device, which the runtime allows: it makes one call at a time.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusile import _dtypes as dt
from fusile._backends.cuda.driver import loading
from fusile._errors import DeviceError, OutOfMemoryError
from fusile._runtime.protocol import Gemm, Matrix

#: cudaDataType_t
DATA_TYPES = {dt.float32: 0, dt.float64: 1, dt.float16: 2, dt.complex64: 4, dt.complex128: 5, dt.bfloat16: 14}

#: cublasComputeType_t
COMPUTE_32F, COMPUTE_64F, COMPUTE_TF32 = 68, 70, 77
DEFAULT_ALGORITHM = -1

# Alpha and beta, as complex numbers: the real part of each serves for a real product.
_SCALARS: dict[int, NDArray[Any]] = {
    COMPUTE_32F: np.array([1, 0], np.complex64),
    COMPUTE_64F: np.array([1, 0], np.complex128),
}
_ONE_AND_ZERO = {
    kind: (pair.ctypes.data, pair.ctypes.data + pair.itemsize) for kind, pair in _SCALARS.items()
}


def kernel_class(spec: Gemm) -> str:
    """Roughly what cuBLAS chooses its kernel by."""
    dtype, batch, m, n, k, a, b, _, tf32 = spec
    magnitudes = [size.bit_length() for size in (batch, m, n, k)]
    aligned = not (a.leading | b.leading | a.offset | b.offset | n) & 7
    return f"{dtype} {a.transposed} {b.transposed} {magnitudes} {aligned} {tf32}"


class Blas:
    def __init__(self) -> None:
        with loading("cuBLAS"):
            from nvmath.bindings import cublas

            self.version = ".".join(str(cublas.get_property(part)) for part in range(3))
        self._cublas = cublas
        self._handle = 0
        self._stream = 0

    def gemm(self, stream: int, workspace: tuple[int, int], spec: Gemm, out: int, a: int, b: int) -> None:
        cublas = self._cublas
        try:
            if not self._handle:
                self._handle = cublas.create()
                cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
            if self._stream != stream:
                cublas.set_stream(self._handle, stream)  # which forgets the workspace
                cublas.set_workspace(self._handle, *workspace)
                self._stream = stream
            self._multiply(spec, out, a, b)
        except cublas.cuBLASError as error:
            kind = OutOfMemoryError if "ALLOC_FAILED" in str(error) else DeviceError
            raise kind(f"matmul: cuBLAS failed with {error} for {spec}") from None

    def _multiply(self, spec: Gemm, out: int, a: int, b: int) -> None:
        cublas = self._cublas
        multiply = cublas.gemm_ex_64 if spec.batch == 1 else cublas.gemm_strided_batched_ex_64
        head, (b_at, b_rest), (a_at, a_rest), zero, (out_at, out_rest), tail = _arguments(spec)
        multiply(
            self._handle, *head, b + b_at, *b_rest, a + a_at, *a_rest, zero, out + out_at, *out_rest, *tail
        )


@lru_cache(maxsize=1024)
def _arguments(spec: Gemm) -> tuple[Any, ...]:
    """cuBLAS's arguments, in order. It is column-major, so it is asked for the transpose: out' = b' a'."""
    dtype, batch, m, n, k, a, b, out, tf32 = spec
    compute = COMPUTE_64F if dt.real_part(dtype) is dt.float64 else COMPUTE_32F
    one, zero = _ONE_AND_ZERO[compute]
    if tf32 and dt.real_part(dtype) is dt.float32:
        compute = COMPUTE_TF32

    def operand(matrix: Matrix, rows: int, columns: int) -> tuple[int, tuple[int, ...]]:
        """Its offset in bytes, and what follows its address."""
        layout = DATA_TYPES[dtype], matrix.for_blas(rows, columns).leading
        return matrix.offset * dtype.itemsize, layout if batch == 1 else (*layout, matrix.batch_stride)

    head = b.transposed, a.transposed, n, m, k, one
    tail = (compute, DEFAULT_ALGORITHM) if batch == 1 else (batch, compute, DEFAULT_ALGORITHM)
    return head, operand(b, k, n), operand(a, m, k), zero, operand(out, m, n), tail
