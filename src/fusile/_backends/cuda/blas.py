"""Matrix products through cuBLAS, accumulated in at least float32.

One handle serves every stream of a device, which the runtime allows: it makes one call at a time.
"""

from __future__ import annotations

import ctypes
from array import array
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fusile import _dtypes as dt
from fusile import _native
from fusile._backends.cuda.driver import loading
from fusile._errors import DeviceError, OutOfMemoryError
from fusile._runtime.protocol import Gemm, NativeCall, Routine

if TYPE_CHECKING:
    from fusile._backends.cuda.backend import CudaQueue

#: cudaDataType_t
DATA_TYPES = {dt.float32: 0, dt.float64: 1, dt.float16: 2, dt.complex64: 4, dt.complex128: 5, dt.bfloat16: 14}

#: cublasComputeType_t
COMPUTE_32F, COMPUTE_64F, COMPUTE_TF32 = 68, 70, 77

#: cublasMath_t
DISALLOW_REDUCED_PRECISION_REDUCTION = 16

#: cublasStatus_t
ALLOCATION_FAILED = 3


def error(status: int) -> Exception:
    kind = OutOfMemoryError if status == ALLOCATION_FAILED else DeviceError
    return kind(f"matmul: cuBLAS failed with status {status}")


def _call(function: str, *arguments: object) -> None:
    """Through ctypes, since importing NVIDIA's bindings stalls an event loop for tens of milliseconds."""
    with loading("cuBLAS") as path:
        status = ctypes.CDLL(path)[function](*arguments)
    if status:
        raise error(status)


def version() -> str:
    parts = [ctypes.c_int() for _ in range(3)]
    for index, part in enumerate(parts):
        _call("cublasGetProperty", index, ctypes.byref(part))
    return ".".join(str(part.value) for part in parts)


class Blas:
    def __init__(self) -> None:
        #: By class of kernel. The warm path takes a class on once its first call has loaded the code.
        self._codes: dict[Hashable, _native.Code] = defaultdict(_native.Code)

    def routine(self, spec: Gemm) -> Routine:
        dtype, batch, m, n, k, a, b, _, tf32 = spec
        compute = COMPUTE_64F if dt.real_part(dtype) is dt.float64 else COMPUTE_32F
        if tf32 and dt.real_part(dtype) is dt.float32:
            compute = COMPUTE_TF32
        # Roughly what cuBLAS chooses its kernel by.
        is_aligned = not any(size % 8 for size in (a.leading, b.leading, a.offset, b.offset, n))
        magnitudes = [size.bit_length() for size in (batch, m, n, k)]
        variant = dtype, compute, a.transposed, b.transposed, is_aligned, *magnitudes
        numbers = DATA_TYPES[dtype], compute, dtype.itemsize, batch, m, n, k, *spec.matrices
        call = NativeCall(self._codes[variant], (1, 1, 1), numbers)
        return Routine("gemm", partial(self._multiply, call), variant, enqueues=True, native=call)

    def _multiply(self, call: NativeCall, queue: CudaQueue, *addresses: int) -> None:
        with queue.context:
            queue.reserve_workspace()
            queue.multiply(self._library, array("q", (*addresses, *call.numbers)).tobytes())
        call.code.written, call.code.entry = 1, self._library.entry

    @cached_property
    def _library(self) -> _native.Cublas:
        handle = ctypes.c_void_p()
        _call("cublasCreate_v2", ctypes.byref(handle))
        _call("cublasSetMathMode", handle, DISALLOW_REDUCED_PRECISION_REDUCTION)
        with loading("cuBLAS") as path:
            return _native.Cublas(path, handle.value or 0)
