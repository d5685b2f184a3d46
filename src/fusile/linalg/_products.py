"""Products. Those that differ from their namesakes at the top level work on the last axes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from numpy.linalg import LinAlgError

import fusile as fs
from fusile import matmul, matrix_transpose, tensordot, vecdot
from fusile._core.array import Array
from fusile._core.views import as_scalar
from fusile._numpy import assignment, creation
from fusile._primitives.linalg.notation import identity
from fusile.linalg._matrices import check_square
from fusile.linalg._systems import inv

__all__ = [
    "cross", "diagonal", "matmul", "matrix_power", "matrix_transpose", "multi_dot", "outer", "tensordot",
    "trace", "vecdot",
]  # fmt: skip


def diagonal(x: Any, /, *, offset: int = 0) -> Array:
    """A diagonal of the last two axes."""
    return fs.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of a diagonal of the last two axes."""
    return diagonal(x, offset=offset).sum(-1, dtype)


def outer(x1: Any, x2: Any, /) -> Array:
    """The outer product of two vectors."""
    a, b = creation.operands("outer", x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(
            f"linalg.outer: needs two vectors, got shapes {a.shape} and {b.shape}. fs.outer flattens."
        )
    return a[:, None] * b


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of length 3 along `axis`."""
    return fs.cross(x1, x2, axis=axis)


def matrix_power(a: Any, n: int) -> Array:
    """Square matrices to an integer power, by repeated squaring. A negative one inverts them first."""
    x = creation.operand("matrix_power", a)
    check_square("matrix_power", x)
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"matrix_power: the exponent must be an integer, not {n!r}") from None
    if n == 0:
        return identity(x, *x.shape[-2:]).copy()
    result = base = inv(x) if n < 0 else x.copy()
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result
        if digit == "1":
            result = result @ base
    return result


def multi_dot(arrays: Sequence[Any], *, out: Array | None = None) -> Array:
    """The product of a chain of matrices, in the cheapest order. The first and the last may be vectors."""
    chain = creation.operands("multi_dot", *arrays)
    if len(chain) < 2:
        raise ValueError(f"multi_dot: needs at least two arrays, got {len(chain)}")
    if len(chain) == 2:
        return assignment.store_result("multi_dot", out, fs.dot(*chain))
    first, *middle, last = chain
    chain = [first[None] if first.ndim == 1 else first, *middle, last[:, None] if last.ndim == 1 else last]
    if any(x.ndim != 2 for x in chain):
        raise LinAlgError(f"multi_dot: needs matrices, got shapes {[x.shape for x in chain]}")
    cuts = _cheapest_cuts([*[len(x) for x in chain], chain[-1].shape[1]])

    def product(start: int, stop: int) -> Array:
        if stop - start == 1:
            return chain[start]
        return product(start, cuts[start, stop]) @ product(cuts[start, stop], stop)

    result = product(0, len(chain)).reshape(first.shape[:-1] + last.shape[1:])
    return assignment.store_result("multi_dot", out, as_scalar(result))


def _cheapest_cuts(sides: list[int]) -> dict[tuple[int, int], int]:
    """Where to split each run of a chain whose matrix i is sides[i] by sides[i + 1]."""
    costs = dict.fromkeys(itertools.pairwise(range(len(sides))), 0)
    cuts = {}
    for length in range(2, len(sides)):
        for i in range(len(sides) - length):
            j = i + length
            options = [
                (costs[i, k] + costs[k, j] + sides[i] * sides[k] * sides[j], k) for k in range(i + 1, j)
            ]
            costs[i, j], cuts[i, j] = min(options)
    return cuts
