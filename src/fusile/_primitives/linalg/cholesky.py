"""The lower Cholesky factor of Hermitian matrices."""

from __future__ import annotations

import numpy as np

from fusile._algorithms import factorizations
from fusile._core.array import Array
from fusile._core.primitive import Result, like_operand
from fusile._primitives.linalg import generated, lapack
from fusile._primitives.linalg import notation as nt
from fusile._primitives.linalg.lu import right_solve, solve
from fusile._primitives.linalg.notation import adjoint


def _lower(result: Result, a: Array) -> Array:
    if found := generated.attempt(factorizations.cholesky, [a], [result]):
        return found[0]
    if not lapack.has("potrf", a):
        return lapack.with_numpy(np.linalg.cholesky, [a], [result])[0]
    factor, info = lapack.call("potrf", a, a.shape[-1:], lapack.columns(a), lapack.status(a))
    # A batched routine can miss a bad pivot, and leave a NaN.
    failed = (info != 0) | ~(nt.diagonal_of(factor).real > 0).all(-1)
    lower = nt.where(nt.offsets(a) <= 0, factor.mT, 0)
    return lapack.checked(failed, "Matrix is not positive definite", lower)[0]


def _pullback(a: Array, factor: Array, g: Array) -> list[Array]:
    upper = adjoint(factor)
    return [solve(upper, right_solve(nt.from_lower(upper @ g) / 2, factor))]


cholesky = nt.primitive("cholesky", like_operand, _lower, _pullback)
