"""Factorizations as generated kernels, and where they are used in place of LAPACK."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from numpy.linalg import LinAlgError

from fusile._algorithms import factorizations
from fusile._algorithms.factorizations import FEW, SMALL, Method
from fusile._core.array import Array, own
from fusile._core.primitive import Result
from fusile._dtypes import DType
from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import lock, stored
from fusile._fusion.layout import Shape
from fusile._fusion.procedures import dense_node
from fusile._primitives import checks
from fusile._primitives.linalg import lapack
from fusile._runtime import Engine, Memory


def attempt(
    method: Method,
    operands: list[Array],
    results: list[Result],
    *,
    can_fail: bool = True,
    has_arbitrary_signs: bool = False,
) -> list[Array] | None:
    """The results of a method, or None where LAPACK is to give them.

    Kernels take small matrices, and all others on a device with no LAPACK. Where NumPy's is at hand, programs
    count on its signs and orders, and on what it makes of a matrix that is not finite.
    """
    a = operands[0]
    shape, has_numpy = a.shape, lapack.has_numpy(a)
    is_small = max(*shape[-2:], operands[-1].shape[-1]) <= SMALL
    if has_numpy and (has_arbitrary_signs or not is_small or math.prod(shape[:-2]) < FEW):
        return None
    if not is_small and lapack.has("getrf", a):
        return None
    found = run(method, operands, results)
    try:
        if can_fail:
            checks.wait_for_success(found)
    except LinAlgError:
        if has_numpy:
            return None
        raise
    return found


def run(method: Method, operands: list[Array], results: list[Result]) -> list[Array]:
    """The results of a method. If it fails, reading them raises.

    It is launched at once: most callers go on to wait, and a plan would take as long as a small kernel.
    """
    engine, arrays = operands[0]._value.engine, tuple([(x.shape, x.dtype) for x in operands])
    launch = _prepared(engine, method, arrays, *results)
    with lock:  # no write may come between looking through a copy and reading its source
        nodes = [dense_node(x._value) for x in operands]
        evaluate(nodes)
        made = launch([node.memory for node in nodes])
        return [own(stored(memory, x.dtype, x.shape)) for memory, x in zip(made, results, strict=False)]


@lru_cache(maxsize=1024)
def _prepared(
    engine: Engine, method: Method, operands: tuple[tuple[Shape, DType], ...], *results: Result
) -> Callable[[list[Any]], list[Memory]]:
    batch, forms = operands[0][0][:-2], []
    for shape, dtype in *operands, *[x[:2] for x in results]:
        rows, columns, *_ = *shape[len(batch) :], 1, 1  # a vector is one column
        forms.append((rows, columns, dtype))
    return factorizations.prepare(engine, method, math.prod(batch), forms, len(operands))
