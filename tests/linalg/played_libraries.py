"""cuSOLVER and cuFFT, played on the CPU by SciPy and NumPy.

The CUDA back end answers the specs, so its calls are checked too. Where it would pass an address, the CPU
passes an array of bytes. As in the real libraries, matrices are column-major and what may be destroyed is.
"""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
from scipy.linalg import get_lapack_funcs

from fusile._backends.cpu.backend import CpuBackend, CpuQueue
from fusile._backends.cuda.backend import CudaBackend
from fusile._runtime.protocol import Lapack, Routine, Transform


def play(monkeypatch):
    """Gives the list of the specs that are asked for from here on."""
    own, cuda, asked = CpuBackend.routine, SimpleNamespace(fourier=Fourier()), []

    def routine(self, spec):
        if not isinstance(spec, Lapack | Transform):
            return own(self, spec)
        asked.append(spec)
        return CudaBackend.routine(cuda, spec)

    monkeypatch.setattr(CpuBackend, "routine", routine)
    monkeypatch.setattr(CpuQueue, "solver", Solver(), raising=False)
    return asked


def dense(memory, dtype, *shape):
    return np.ndarray(shape, dtype, memory)


def stack(memory, dtype, count, rows, columns):
    return dense(memory, dtype, count, columns, rows).mT


def lapack(name, dtype):
    return get_lapack_funcs(name, dtype=dtype)


def real(dtype):
    return np.finfo(dtype).dtype


class Solver:
    def getrf(self, dtype, count, n, a, pivots, info):
        pivots, info = dense(pivots, np.int32, count, n), dense(info, np.int32, count)
        for i, matrix in enumerate(stack(a, dtype, count, n, n)):
            matrix[...], pivots[i], info[i] = lapack("getrf", dtype)(matrix)
        pivots += 1

    def getrs(self, dtype, count, n, k, lu, pivots, b):
        lu, pivots = stack(lu, dtype, count, n, n), dense(pivots, np.int32, count, n)
        for i, sides in enumerate(stack(b, dtype, count, n, k)):
            sides[...] = lapack("getrs", dtype)(lu[i], pivots[i] - 1, sides)[0]

    def potrf(self, dtype, count, n, a, info):
        for i, matrix in enumerate(stack(a, dtype, count, n, n)):
            matrix[...], dense(info, np.int32, count)[i] = lapack("potrf", dtype)(matrix, lower=1, clean=0)

    def geqrf(self, dtype, count, m, n, a, tau):
        for i, matrix in enumerate(stack(a, dtype, count, m, n)):
            matrix[...], dense(tau, dtype, count, min(m, n))[i], *_ = lapack("geqrf", dtype)(matrix)

    def orgqr(self, dtype, count, m, n, k, a, tau):
        for i, matrix in enumerate(stack(a, dtype, count, m, n)):
            matrix[...] = lapack("orgqr", dtype)(matrix, dense(tau, dtype, count, k)[i])[0]

    def syev(self, dtype, count, n, vectors, a, w, info):
        matrices = stack(a, dtype, count, n, n)
        dense(w, real(dtype), count, n)[...], v = np.linalg.eigh(matrices)
        matrices[...] = v if vectors else np.nan

    def geev(self, dtype, count, n, vectors, a, w, v, info):
        w, v = dense(w, np.result_type(dtype, 1j), count, n), stack(v, dtype, count, n, n)
        for i, matrix in enumerate(stack(a, dtype, count, n, n)):
            *parts, _, right, _ = lapack("geev", dtype)(matrix, compute_vl=0)
            w[i] = parts[0] + 1j * parts[1] if len(parts) == 2 else parts[0]
            matrix[...], v[i] = np.nan, right if vectors else np.nan

    def gesvd(self, dtype, count, m, n, columns, retry, a, s, u, vh, info):
        assert m >= n
        statuses = dense(info, np.int32, count)
        chosen = np.flatnonzero(statuses) if retry else slice(None)
        matrices = stack(a, dtype, count, m, n)
        left, dense(s, real(dtype), count, n)[chosen], right = np.linalg.svd(matrices[chosen])
        stack(u, dtype, count, m, columns)[chosen] = left[..., :columns]
        stack(vh, dtype, count, min(n, columns), n)[chosen] = right[:, :columns]
        matrices[chosen], statuses[chosen] = np.nan, 0

    def gesvdj(self, dtype, count, m, n, vectors, a, s, u, v, info):
        """It never converges on the second matrix."""
        self.gesvd(dtype, count, m, n, m * vectors, False, a, s, u, v, info)
        right = stack(v, dtype, count, n, n)
        right[...] = right.conj().mT.copy()
        right[1] = stack(u, dtype, count, m, m)[1] = dense(s, real(dtype), count, n)[1] = np.nan
        dense(info, np.int32, count)[1] = n + 1


class Fourier:
    def routine(self, spec):
        return Routine("fft", partial(self.transform, spec), spec)

    @np.errstate(all="ignore")
    def transform(self, spec, queue, source, target):
        whole, axes = spec.lengths, range(1, len(spec.lengths) + 1)
        half = (*whole[:-1], whole[-1] // 2 + 1)
        x = dense(source, spec.source, spec.batch, *(whole if spec.target.kind == "c" else half))
        y = dense(target, spec.target, spec.batch, *(whole if spec.source.kind == "c" else half))
        if spec.target.kind != "c":
            assert not x[:, 0].imag.any()
            y[...], x[...] = np.fft.irfftn(x, whole, axes) * math.prod(whole), np.nan
        elif spec.inverse:
            y[...] = np.fft.ifftn(x, whole, axes) * math.prod(whole)
        else:
            y[...] = (np.fft.fftn if spec.source.kind == "c" else np.fft.rfftn)(x, whole, axes)
