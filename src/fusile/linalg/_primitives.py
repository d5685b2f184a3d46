"""The few factorizations that a device provides. All else in `linalg` is composed from them.

Operands are stacks of one dtype that LAPACK has, and of one batch shape. Each function here picks the
device's library, covers the empty shapes that libraries refuse, and records its derivative.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import fusile as fs
from fusile import _dtypes as dt
from fusile._core import taping
from fusile._core.array import Array
from fusile._primitives import checks
from fusile.linalg import _cuda, _derivatives, _host
from fusile.linalg._matrices import complex_of, identity


def solve(a: Array, b: Array) -> Array:
    (x,) = _run("solve", [a, b]) if b.size else [fs.empty_like(b)]
    _derivatives.record([x], [a, b], _derivatives.solve)
    return x


def det(a: Array) -> Array:
    (value,) = _run("det", [a], can_fail=False) if a.size else [fs.ones_like(a, shape=a.shape[:-2])]
    _derivatives.record([value], [a], _derivatives.det)
    return value


def slogdet(a: Array) -> list[Array]:
    if a.size:
        results = _run("slogdet", [a], can_fail=False)
    else:
        results = [fs.ones_like(a, shape=a.shape[:-2]), fs.zeros_like(a.real, shape=a.shape[:-2])]
    _derivatives.record(results, [a], _derivatives.slogdet)
    return results


def cholesky(a: Array) -> Array:
    """The lower factor of Hermitian matrices."""
    (factor,) = _run("cholesky", [a]) if a.size else [fs.empty_like(a)]
    _derivatives.record([factor], [a], _derivatives.cholesky)
    return factor


def qr(a: Array, inner: int, with_q: bool) -> list[Array]:
    """R, with `inner` rows, and before it Q if that was asked for or a derivative needs it."""
    *batch, m, n = a.shape
    if a.size:
        results = _run("qr", [a], inner, with_q or taping.is_tracked(a), can_fail=False)
    else:
        results = [_identity(a, m, inner), fs.zeros_like(a, shape=(*batch, inner, n))]
    _derivatives.record(results, [a], _derivatives.qr)
    return results


def eigh(a: Array, vectors: bool) -> list[Array]:
    """The eigenvalues of Hermitian matrices, then the vectors if they were asked for or are needed."""
    return _eigen("eigh", a, vectors, dt.real_part(a.dtype), a.dtype, _derivatives.eigh)


def eig(a: Array, vectors: bool) -> list[Array]:
    dtype = complex_of(a.dtype)
    return _eigen("eig", a, vectors, dtype, dtype, _derivatives.eig)


def _eigen(
    name: str,
    a: Array,
    vectors: bool,
    of_values: dt.DType,
    of_vectors: dt.DType,
    rule: Callable[..., list[Array]],
) -> list[Array]:
    if a.size:
        results = _run(name, [a], vectors or taping.is_tracked(a))
    else:
        results = [fs.empty_like(a, of_values, shape=a.shape[:-1]), fs.empty_like(a, of_vectors)]
    _derivatives.record(results, [a], rule)
    return results


def svd(a: Array, full: bool) -> list[Array]:
    *batch, m, n = a.shape
    k = min(m, n)
    if a.size:
        results = _run("svd", [a], True, full)
    else:
        values = fs.empty_like(a.real, shape=(*batch, k))
        results = [_identity(a, m, m if full else k), values, _identity(a, n if full else k, n)]
    _derivatives.record(results, [a], _derivatives.svd)
    return results


def svdvals(a: Array) -> Array:
    if taping.is_tracked(a) or not a.size:
        return svd(a, False)[1]
    return _run("svd", [a], False, False)[0]


def _identity(a: Array, rows: int, columns: int) -> Array:
    return identity(a, rows, columns).copy()


def _run(name: str, operands: list[Array], *options: int, can_fail: bool = True) -> list[Array]:
    library: ModuleType = _cuda if operands[0]._value.engine.kind == "cuda" else _host
    plain = [taping.detached(x) if taping.is_tracked(x) else x for x in operands]
    results: list[Array] = getattr(library, name)(*plain, *options)
    if can_fail:
        checks.wait_for_success(results)
    return results
