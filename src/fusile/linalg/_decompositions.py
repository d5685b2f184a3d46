"""Cholesky, QR, eigenvalues and singular values."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, overload

from fusile._core import taping
from fusile._core.array import Array
from fusile._core.primitive import bind
from fusile._primitives.linalg import eigen
from fusile._primitives.linalg import qr as _qr
from fusile._primitives.linalg import svd as _svd
from fusile._primitives.linalg.cholesky import cholesky as _cholesky
from fusile._primitives.linalg.notation import adjoint, from_lower
from fusile.linalg._matrices import matrices, squares

__all__ = [
    "EigResult", "EighResult", "QRResult", "SVDResult", "cholesky", "eig", "eigh", "eigvals", "eigvalsh",
    "qr", "svd", "svdvals",
]  # fmt: skip


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def cholesky(a: Any, /, *, upper: bool = False) -> Array:
    """The lower triangular L with `L @ L.conj().mT == a`, or with `upper` its adjoint.

    Only that triangle of `a` is read. A matrix that is not positive definite raises `LinAlgError`.
    """
    x = squares("cholesky", a)
    x = adjoint(x) if upper else x
    # LAPACK reads the lower triangle only. A derivative has to know that, and a diagonal has to be real.
    factor = bind(_cholesky, from_lower(x) if taping.is_tracked(x) or x.dtype.kind == "c" else x)
    return adjoint(factor).copy() if upper else factor


def qr(a: Any, mode: str = "reduced") -> Any:
    """Orthonormal columns Q and an upper triangular R with `Q @ R == a`.

    For (m, n) matrices Q has min(m, n) columns, or m in the mode "complete". The mode "r" gives R alone.
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'qr: mode is "reduced", "complete" or "r", not {mode!r}')
    factors = _qr.qr(matrices("qr", a), mode)
    return factors[-1] if mode == "r" else QRResult(*factors)


def eigh(a: Any, UPLO: str = "L") -> EighResult:
    """The rising eigenvalues of Hermitian matrices, and their eigenvectors as columns.

    Only the lower triangle is read, or with "U" the upper one.
    """
    return EighResult(*eigen.eigh(_in_lower("eigh", a, UPLO), True))


def eigvalsh(a: Any, UPLO: str = "L") -> Array:
    """The eigenvalues of `eigh` alone."""
    return eigen.eigh(_in_lower("eigvalsh", a, UPLO), False)[0]


def eig(a: Any) -> EigResult:
    """The eigenvalues of square matrices, in no order, and unit eigenvectors as columns. Both are complex."""
    return EigResult(*eigen.eig(squares("eig", a), True))


def eigvals(a: Any) -> Array:
    """The eigenvalues of `eig` alone."""
    return eigen.eig(squares("eigvals", a), False)[0]


@overload
def svd(
    a: Any, full_matrices: bool = ..., compute_uv: Literal[True] = ..., hermitian: bool = ...
) -> SVDResult: ...
@overload
def svd(a: Any, full_matrices: bool = ..., *, compute_uv: Literal[False], hermitian: bool = ...) -> Array: ...
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | Array:
    """U, the falling singular values S, and Vh, with `(U * S[..., None, :]) @ Vh == a`.

    That holds as written with `full_matrices=False`; otherwise U and Vh are completed to square matrices.
    With `hermitian`, only the lower triangle is read.
    """
    x = from_lower(squares("svd", a)) if hermitian else matrices("svd", a)
    return SVDResult(*_svd.svd(x, bool(full_matrices))) if compute_uv else _svd.svdvals(x)


def svdvals(x: Any, /) -> Array:
    """The singular values, falling."""
    return _svd.svdvals(matrices("svdvals", x))


def _in_lower(name: str, a: Any, triangle: str) -> Array:
    """Hermitian matrices, with the triangle that is to be read as their lower one."""
    if str(triangle).upper() not in ("L", "U"):
        raise ValueError(f'{name}: UPLO is "L" or "U", not {triangle!r}')
    x = squares(name, a)
    return x if triangle.upper() == "L" else adjoint(x)
