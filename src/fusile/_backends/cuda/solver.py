"""LAPACK's factorizations on one stream, through cuSOLVER and the batched routines of cuBLAS.

Every method takes the addresses of `count` dense column-major matrices, none empty, and works in place.
`info` receives LAPACK's int32 status of each. cuSOLVER may wait for the device, so these are for calls
that are allowed to block, unless they are brief.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver

from fusile import _dtypes as dt
from fusile._backends.cuda.blas import DATA_TYPES
from fusile._backends.cuda.driver import call, loading
from fusile._backends.cuda.scratch import Scratch
from fusile._dtypes import DType
from fusile._errors import DeviceError, OutOfMemoryError
from fusile._runtime.protocol import JACOBI_ORDER, Lapack

PREFIXES = {dt.float32: "s", dt.float64: "d", dt.complex64: "c", dt.complex128: "z"}
COMPLEX_NAMES = {"orgqr": "ungqr", "syevj_batched": "heevj_batched"}
LOWER = PLAIN = 0  #: cublasFillMode_t, cublasOperation_t
INT = 4

#: Batched routines put the batch on a short axis of the grid, or count their workspace in an int.
LONGEST_RUN = 1 << 15


def batching_pays(count: int, order: int) -> bool:
    """A batched routine gives each matrix one multiprocessor, and the plain one gives it the whole GPU."""
    return count > 1 and order <= 64 * count


def is_brief(spec: Lapack) -> bool:
    """Whether a call makes a few launches and never waits, so that it needs no other thread.

    Direct methods do not look at their results. A copy of up to 64 KB, the table of addresses, does not wait.
    """
    is_direct = spec.name in ("getrf", "getrs", "potrf")
    return is_direct and max(spec.sizes, default=0) <= 64 and 8 * spec.batch <= 64 << 10


class Solver:
    def __init__(self, stream: int, scratch: Scratch) -> None:
        with loading("cuSOLVER"):
            from nvmath.bindings import cublas, cusolver, cusolverDn

            cusolver.get_property(0)
        self._cublas, self._cusolver = cublas, cusolverDn
        self._errors = cublas.cuBLASError, cusolver.cuSOLVERError
        self._stream, self._scratch = stream, scratch
        self._blas = self._checked(cublas.create)
        self._handle = self._checked(cusolverDn.create)
        self._params = cusolverDn.create_params()
        self._syevj, self._gesvdj = cusolverDn.create_syevj_info(), cusolverDn.create_gesvdj_info()
        cublas.set_stream(self._blas, stream)
        cusolverDn.set_stream(self._handle, stream)

    def getrf(self, dtype: DType, count: int, n: int, a: int, pivots: int, info: int) -> None:
        """LU with row exchanges. The pivots are int32, and count from 1."""
        step = n * n * dtype.itemsize
        if batching_pays(count, n):
            for i, run in _runs(count):
                with self._pointers(a + i * step, step, run) as matrices:
                    places = pivots + i * n * INT, info + i * INT
                    self._batched(dtype, "getrf", n, matrices, n, *places, run)
            return
        size = self._typed(dtype, "getrf_buffer_size", n, n, a, n)
        with self._borrow(size * dtype.itemsize) as work:
            for i in range(count):
                self._typed(dtype, "getrf", n, n, a + i * step, n, work, pivots + i * n * INT, info + i * INT)

    def getrs(self, dtype: DType, count: int, n: int, k: int, lu: int, pivots: int, b: int) -> None:
        """Solves for `k` columns, given the results of `getrf`."""
        step, b_step = n * n * dtype.itemsize, n * k * dtype.itemsize
        if batching_pays(count, max(n, k // 16)):
            unused = np.zeros(1, np.int32)  # a status on the host, which repeats what the call returns
            for i, run in _runs(count):
                with (
                    self._pointers(lu + i * step, step, run) as factors,
                    self._pointers(b + i * b_step, b_step, run) as sides,
                ):
                    system = factors, n, pivots + i * n * INT, sides, n
                    self._batched(dtype, "getrs", PLAIN, n, k, *system, unused.ctypes.data, run)
            return
        with self._borrow(INT) as info:
            for i in range(count):
                system = lu + i * step, n, pivots + i * n * INT, b + i * b_step, n
                self._typed(dtype, "getrs", PLAIN, n, k, *system, info)

    def potrf(self, dtype: DType, count: int, n: int, a: int, info: int) -> None:
        """The Cholesky factor, in the lower triangle."""
        step = n * n * dtype.itemsize
        if batching_pays(count, n):
            for i, run in _runs(count):
                with self._pointers(a + i * step, step, run) as matrices:
                    self._typed(dtype, "potrf_batched", LOWER, n, matrices, n, info + i * INT, run)
            return
        size = self._typed(dtype, "potrf_buffer_size", LOWER, n, a, n)
        with self._borrow(size * dtype.itemsize) as work:
            for i in range(count):
                self._typed(dtype, "potrf", LOWER, n, a + i * step, n, work, size, info + i * INT)

    def geqrf(self, dtype: DType, count: int, m: int, n: int, a: int, tau: int) -> None:
        """R in the upper triangle, and Q as Householder reflections below it."""
        step, tau_step = m * n * dtype.itemsize, min(m, n) * dtype.itemsize
        if batching_pays(count, 4 * max(m, n)):
            unused = np.zeros(1, np.int32)
            for i, run in _runs(count):
                with (
                    self._pointers(a + i * step, step, run) as matrices,
                    self._pointers(tau + i * tau_step, tau_step, run) as scales,
                ):
                    self._batched(dtype, "geqrf", m, n, matrices, m, scales, unused.ctypes.data, run)
            return
        size = self._typed(dtype, "geqrf_buffer_size", m, n, a, m)
        with self._borrow(size * dtype.itemsize) as work, self._borrow(INT) as info:
            for i in range(count):
                self._typed(dtype, "geqrf", m, n, a + i * step, m, tau + i * tau_step, work, size, info)

    def orgqr(self, dtype: DType, count: int, m: int, n: int, k: int, a: int, tau: int) -> None:
        """Multiplies `k` reflections out into the `n` columns of Q."""
        size = self._typed(dtype, "orgqr_buffer_size", m, n, k, a, m, tau)
        with self._borrow(size * dtype.itemsize) as work, self._borrow(INT) as info:
            for i in range(count):
                factors = a + i * m * n * dtype.itemsize, m, tau + i * k * dtype.itemsize
                self._typed(dtype, "orgqr", m, n, k, *factors, work, size, info)

    def syev(self, dtype: DType, count: int, n: int, vectors: bool, a: int, w: int, info: int) -> None:
        """Rising eigenvalues of Hermitian matrices. The eigenvectors replace `a`."""
        real = dt.real_part(dtype)
        step, w_step = n * n * dtype.itemsize, n * real.itemsize
        if count > 1 and n <= JACOBI_ORDER:
            for i, run in _runs(count):
                problem = int(vectors), LOWER, n, a + i * step, n, w + i * w_step
                size = self._typed(dtype, "syevj_batched_buffer_size", *problem, self._syevj, run)
                with self._borrow(size * dtype.itemsize) as work:
                    self._typed(
                        dtype, "syevj_batched", *problem, work, size, info + i * INT, self._syevj, run
                    )
            return
        kind = DATA_TYPES[dtype]
        # The batched routine wants a lot of workspace for each matrix, and counts their bytes in an int.
        for i, run in _runs(count, min(256, math.ceil((1 << 28) / step))):
            matrices, values = (kind, a + i * step, n), (DATA_TYPES[real], w + i * w_step)
            arguments = int(vectors), LOWER, n, *matrices, *values, kind
            if run == 1:
                self._generic("xsyevd", arguments, info + i * INT)
            else:
                self._generic("xsyev_batched", arguments, info + i * INT, run)

    def geev(
        self, dtype: DType, count: int, n: int, vectors: bool, a: int, w: int, v: int, info: int
    ) -> None:
        """Complex eigenvalues. For a real matrix, two columns hold the parts of a conjugate pair."""
        wide = dt.complex64 if dt.real_part(dtype) is dt.float32 else dt.complex128
        step, kind = n * n * dtype.itemsize, DATA_TYPES[dtype]
        for i in range(count):
            values, right = (DATA_TYPES[wide], w + i * n * wide.itemsize), (kind, v + i * step, n)
            left = right  # not computed, but its arguments are checked
            arguments = 0, int(vectors), n, kind, a + i * step, n, *values, *left, *right, kind
            self._generic("xgeev", arguments, info + i * INT)

    def gesvd(
        self,
        dtype: DType,
        count: int,
        m: int,
        n: int,
        columns: int,
        retry: bool,
        a: int,
        s: int,
        u: int,
        vh: int,
        info: int,
    ) -> None:
        """The SVD of matrices with m >= n. U gets `columns` columns: m, n, or 0 for no vectors at all.

        With `retry`, it takes only the matrices whose `info` is not zero.
        """
        real, kind, size = dt.real_part(dtype), DATA_TYPES[dtype], dtype.itemsize
        job = ord("N" if not columns else "A" if columns == m else "S")
        for i in self._failures(count, info) if retry else range(count):
            matrix = kind, a + i * m * n * size, m
            values = DATA_TYPES[real], s + i * n * real.itemsize
            left = kind, u + i * m * columns * size, m
            right = kind, vh + i * n * min(n, columns) * size, n
            self._generic("xgesvd", (job, job, m, n, *matrix, *values, *left, *right, kind), info + i * INT)

    def gesvdj(
        self,
        dtype: DType,
        count: int,
        m: int,
        n: int,
        vectors: bool,
        a: int,
        s: int,
        u: int,
        v: int,
        info: int,
    ) -> None:
        """U, S and V (not its adjoint) up to `JACOBI_ORDER`. It always needs room for the full vectors."""
        size = dtype.itemsize
        for i, run in _runs(count):
            matrices, values = (a + i * m * n * size, m), s + i * min(m, n) * dt.real_part(dtype).itemsize
            problem = int(vectors), m, n, *matrices, values, u + i * m * m * size, m, v + i * n * n * size, n
            length = self._typed(dtype, "gesvdj_batched_buffer_size", *problem, self._gesvdj, run)
            with self._borrow(length * size) as work:
                self._typed(
                    dtype, "gesvdj_batched", *problem, work, length, info + i * INT, self._gesvdj, run
                )

    def _failures(self, count: int, info: int) -> list[int]:
        """Waits to learn which matrices have a status other than zero."""
        statuses = np.empty(count, np.int32)
        call(driver.cuMemcpyDtoHAsync, statuses, info, statuses.nbytes, self._stream)
        call(driver.cuStreamSynchronize, self._stream)
        return np.flatnonzero(statuses).tolist()

    def _typed(self, dtype: DType, name: str, *args: int) -> Any:
        """A routine of cuSOLVER that has a name for each dtype."""
        if dtype in dt.COMPLEX:
            for real_name, complex_name in COMPLEX_NAMES.items():
                name = name.replace(real_name, complex_name)
        return self._checked(getattr(self._cusolver, PREFIXES[dtype] + name), self._handle, *args)

    def _batched(self, dtype: DType, name: str, *args: int) -> None:
        self._checked(getattr(self._cublas, f"{PREFIXES[dtype]}{name}_batched"), self._blas, *args)

    def _generic(self, name: str, arguments: tuple[int, ...], info: int, *batch: int) -> None:
        """A routine of cuSOLVER's 64-bit interface, which has a workspace on the host as well."""
        head = self._handle, self._params, *arguments
        on_device, on_host = self._checked(getattr(self._cusolver, f"{name}_buffer_size"), *head, *batch)
        host = np.empty(on_host, np.uint8)
        with self._borrow(on_device) as work:
            workspaces = work, on_device, host.ctypes.data, on_host
            self._checked(getattr(self._cusolver, name), *head, *workspaces, info, *batch)
        if on_host:
            call(driver.cuStreamSynchronize, self._stream)

    def _checked(self, function: Callable[..., Any], *args: int) -> Any:
        try:
            return function(*args)
        except self._errors as error:
            kind = OutOfMemoryError if "ALLOC_FAILED" in str(error) else DeviceError
            raise kind(f"linalg: {function.__module__}.{function.__name__} failed with {error}") from None

    def _borrow(self, nbytes: int) -> AbstractContextManager[int]:
        return self._scratch.borrow(self._stream, nbytes)

    @contextmanager
    def _pointers(self, first: int, step: int, count: int) -> Iterator[int]:
        """A table of evenly spaced addresses, on the device."""
        table = first + step * np.arange(count, dtype=np.int64)
        with self._borrow(table.nbytes) as address:
            # The driver has read memory that is not pinned by the time that it returns.
            call(driver.cuMemcpyHtoDAsync, address, table, table.nbytes, self._stream)
            yield address


def _runs(count: int, longest: int = LONGEST_RUN) -> list[tuple[int, int]]:
    """The start and the length of each piece of a batch."""
    return [(start, min(longest, count - start)) for start in range(0, count, longest)]
