"""The primitives, on cuSOLVER and cuBLAS.

Those work in place on column-major matrices. So an operand is copied, transposed, by the kernel that would
have computed it anyway, and the kernel that transposes a result back also turns a bad status into a fault.
"""

from __future__ import annotations

import math
from typing import Any

from numpy.linalg import LinAlgError

import fusile as fs
from fusile import _dtypes as dt
from fusile._core import access
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._fusion.layout import Shape
from fusile._primitives import checks
from fusile._runtime.protocol import JACOBI_ORDER, Routine
from fusile.linalg._matrices import adjoint, complex_of, conj, diagonal_of, identity


def solve(a: Array, b: Array) -> list[Array]:
    lu, pivots, info = _lu(a)
    x = b.mT.copy()
    _call("getrs", a, *b.shape[-2:], lu, pivots, x)
    return _checked(info != 0, "Singular matrix", x.mT)


def det(a: Array) -> list[Array]:
    sign, magnitude = _determinant(a)
    return [(sign * fs.exp(magnitude)).astype(a.dtype)]


def slogdet(a: Array) -> list[Array]:
    sign, magnitude = _determinant(a)
    return [sign.astype(a.dtype), magnitude.astype(dt.real_part(a.dtype))]


def _determinant(a: Array) -> tuple[Array, Array]:
    """Its sign and its logarithm, in double precision, since the exponential magnifies an error."""
    lu, pivots, info = _lu(a)
    diagonal = diagonal_of(lu).astype(dt.complex128 if a.dtype in dt.COMPLEX else dt.float64)
    exchanged = pivots != fs.arange(1, a.shape[-1] + 1, device=a.device)
    sign = (fs.sign(diagonal) * fs.where(exchanged, -1.0, 1.0)).prod(-1)
    return fs.where(info > 0, 0, sign), fs.where(info > 0, -math.inf, fs.log(abs(diagonal)).sum(-1))


def _lu(a: Array) -> tuple[Array, Array, Array]:
    lu, pivots, info = a.mT.copy(), _new(a, a.shape[-1:], dt.int32), _status(a)
    _call("getrf", a, a.shape[-1], lu, pivots, info)
    return lu, pivots, info


def cholesky(a: Array) -> list[Array]:
    factor, info = a.mT.copy(), _status(a)
    _call("potrf", a, a.shape[-1], factor, info)
    # The batched routine can miss a bad pivot, and leave a NaN.
    failed = (info != 0) | ~(diagonal_of(factor).real > 0).all(-1)
    return _checked(failed, "Matrix is not positive definite", fs.tril(factor.mT))


def qr(a: Array, inner: int, with_q: bool) -> list[Array]:
    m, n = a.shape[-2:]
    k = min(m, n)
    packed, tau = a.mT.copy(), _new(a, (k,), a.dtype)
    _call("geqrf", a, m, n, packed, tau)
    r = fs.triu(packed.mT[..., :inner, :])
    if not with_q:
        return [r]
    if math.prod(a.shape[:-2]) > k and m * inner <= 1 << 14:
        return [_reflected(packed.mT, tau, identity(a, m, inner)), r]
    q = _new(a, (inner, m), a.dtype)
    q[..., :k, :] = packed[..., :k, :]
    q[..., k:, :] = 0
    _call("orgqr", a, m, inner, k, q, tau)
    return [q.mT.copy(), r]


def _reflected(packed: Array, tau: Array, q: Array) -> Array:
    """Applies Householder reflections to a whole batch at a time, which no library routine does."""
    rows = fs.arange(q.shape[-2], device=q.device)[:, None]
    for j in reversed(range(tau.shape[-1])):
        v = fs.where(rows > j, packed[..., j, None], rows == j)
        q = q - tau[..., j, None, None] * v * (conj(v) * q).sum(-2, keepdims=True)
        fs.eval(q)
    return q


def eigh(a: Array, vectors: bool) -> list[Array]:
    n = a.shape[-1]
    v, invalid = _finite(a.mT)
    w, info = _new(a, (n,), dt.real_part(a.dtype)), _status(a)
    _call("syev", a, n, vectors, v, w, info)
    return _checked(invalid | (info != 0), "Eigenvalues did not converge", w, *[v.mT] * vectors)


def eig(a: Array, vectors: bool) -> list[Array]:
    n = a.shape[-1]
    columns, invalid = _finite(a.mT)
    w, v, info = _new(a, (n,), complex_of(a.dtype)), _new(a, (n, n), a.dtype), _status(a)
    _call("geev", a, n, vectors, columns, w, v, info)
    if vectors and a.dtype not in dt.COMPLEX:
        before, after, imag = fs.roll(v, 1, -2), fs.roll(v, -1, -2), w.imag[..., None]
        v = fs.where(imag > 0, v + 1j * after, fs.where(imag < 0, before - 1j * v, v))
    message = "Eigenvalues did not converge, or the array contains infs or NaNs"
    return _checked(invalid | (info != 0), message, w, *[v.mT] * vectors)


def svd(a: Array, vectors: bool, full: bool) -> list[Array]:
    m, n = a.shape[-2:]
    if m < n:
        flipped = svd(a.mT, vectors, full)
        return [flipped[2].mT.copy(), flipped[1], flipped[0].mT.copy()] if vectors else flipped
    columns, invalid = _finite(a.mT)
    s, info = _new(a, (n,), dt.real_part(a.dtype)), _status(a)
    width = (m if full else n) if vectors else 0
    if math.prod(a.shape[:-2]) > 1 and m <= JACOBI_ORDER:
        left, right = _new(a, (m, m), a.dtype), _new(a, (n, n), a.dtype)
        _call("gesvdj", a, m, n, vectors, columns.copy(), s, left, right, info)
        # Jacobi's method may not converge. QR iteration then takes over, and gives Vh instead of V.
        retried = (info != 0)[..., None, None]
        _call("gesvd_where_failed", a, m, n, m * vectors, columns, s, left, right, info)
        u, vh = left.mT[..., :width], fs.where(retried, right.mT, adjoint(right.mT))
    else:
        left, right = _new(a, (width, m), a.dtype), _new(a, (min(n, width), n), a.dtype)
        _call("gesvd", a, m, n, width, columns, s, left, right, info)
        u, vh = left.mT, right.mT
    return _checked(invalid | (info != 0), "SVD did not converge", *([u, s, vh] if vectors else [s]))


def _finite(a: Array) -> tuple[Array, Array]:
    """A copy that is safe to iterate on, and which of its matrices were not."""
    finite = fs.isfinite(a)
    return fs.where(finite, a, 0), ~finite.all((-2, -1))


def _new(a: Array, shape: Shape, dtype: DType) -> Array:
    """Room for a result of each matrix of `a`."""
    return fs.empty(a.shape[:-2] + shape, dtype, device=a.device)


def _status(a: Array) -> Array:
    return fs.zeros(a.shape[:-2], dt.int32, device=a.device)


def _call(routine: str, a: Array, *args: int | Array) -> None:
    """Runs a method of the back end's `Solver` for the batch of `a`. It may write to all of the arrays."""
    memories = {id(x): access.for_writing(x).memory for x in args if isinstance(x, Array)}
    operands = [memories[id(x)] for x in args if isinstance(x, Array)]
    numbers = [None if isinstance(x, Array) else x for x in args]
    dtype, count, used = a.dtype, math.prod(a.shape[:-2]), list(memories.values())

    def run(queue: Any, *addresses: int) -> None:
        remaining = iter(addresses)
        plain = [next(remaining) if number is None else number for number in numbers]
        getattr(queue.solver, routine)(dtype, count, *plain)

    a._value.engine.call(Routine(f"linalg.{routine}", run, blocks=True), operands, used, used)


def _checked(failed: Array, message: str, *results: Array) -> list[Array]:
    """The results in C order, unreadable if a matrix of the batch has failed."""
    flags = [failed.reshape(failed.shape + (1,) * (x.ndim - failed.ndim)) for x in results]
    return [checks.unless(wrong, LinAlgError, message, x) for wrong, x in zip(flags, results, strict=True)]
