"""The primitives, on NumPy's LAPACK."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._core.array import Array
from fusile._core.transfer import Host
from fusile._dtypes import DType
from fusile._fusion.layout import Shape
from fusile._primitives import host_library
from fusile.linalg._matrices import complex_of


def solve(a: Array, b: Array) -> list[Array]:
    return _run("solve", np.linalg.solve, [a, b], (b.shape, b.dtype))


def det(a: Array) -> list[Array]:
    return _run("det", np.linalg.det, [a], (a.shape[:-2], a.dtype))


def slogdet(a: Array) -> list[Array]:
    batch = a.shape[:-2]
    return _run("slogdet", np.linalg.slogdet, [a], (batch, a.dtype), (batch, dt.real_part(a.dtype)))


def cholesky(a: Array) -> list[Array]:
    return _run("cholesky", np.linalg.cholesky, [a], (a.shape, a.dtype))


def qr(a: Array, inner: int, with_q: bool) -> list[Array]:
    *batch, m, n = a.shape
    q, r = ((*batch, m, inner), a.dtype), ((*batch, inner, n), a.dtype)
    if not with_q:
        return _run("qr", partial(np.linalg.qr, mode="r"), [a], r)
    return _run("qr", partial(np.linalg.qr, mode="complete" if inner > n else "reduced"), [a], q, r)


def eigh(a: Array, vectors: bool) -> list[Array]:
    values = a.shape[:-1], dt.real_part(a.dtype)
    if vectors:
        return _run("eigh", np.linalg.eigh, [a], values, (a.shape, a.dtype))
    return _run("eigvalsh", np.linalg.eigvalsh, [a], values)


def eig(a: Array, vectors: bool) -> list[Array]:
    dtype = complex_of(a.dtype)
    if vectors:
        return _run("eig", np.linalg.eig, [a], (a.shape[:-1], dtype), (a.shape, dtype))
    return _run("eigvals", np.linalg.eigvals, [a], (a.shape[:-1], dtype))


def svd(a: Array, vectors: bool, full: bool) -> list[Array]:
    *batch, m, n = a.shape
    k = min(m, n)
    values = (*batch, k), dt.real_part(a.dtype)
    if not vectors:
        return _run("svdvals", np.linalg.svdvals, [a], values)
    u, vh = ((*batch, m, m if full else k), a.dtype), ((*batch, n if full else k, n), a.dtype)
    return _run("svd", partial(np.linalg.svd, full_matrices=full), [a], u, values, vh)


def _run(
    name: str, routine: Callable[..., Any], inputs: list[Array], *results: tuple[Shape, DType]
) -> list[Array]:
    count = len(inputs)

    def fill(*arrays: Host) -> None:
        found = routine(*arrays[:count])
        for output, value in zip(arrays[count:], found if len(results) > 1 else [found], strict=True):
            output[...] = value

    work = 16 * max(x.size for x in inputs) * min(inputs[0].shape[-2:])
    return host_library.run(f"linalg.{name}", fill, inputs, results, work)
