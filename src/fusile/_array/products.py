"""Matrix products, with NumPy's rules for vectors and for broadcasting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fusile._array import arguments, assignment, creation, recording, views
from fusile._array.array import Array, Mode, own
from fusile._compiler import ops
from fusile._fusion import matmul as fusion
from fusile._fusion.layout import Shape

__all__ = ["batched_mul", "matmul", "matvec"]


def matmul(x1: Any, x2: Any, /, out: Array | None = None) -> Array:
    """The matrix product. Leading axes broadcast. A vector is a row on the left, a column on the right."""
    a, b = x1, x2
    if type(a) is not Array or type(b) is not Array or a._value.engine is not b._value.engine:
        a, b = creation.operands("matmul", a, b)
    if a.ndim > 1 and b.ndim > 1 and a.shape[-1] == b.shape[-2]:
        return assignment.store_result("matmul", out, _matrices(a, b))
    _check_inner("matmul", a.shape, b.shape)
    product = _matrices(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    product = product.reshape(product.shape[:-2] + a.shape[-2:-1] + b.shape[1:][-1:])
    if not product.shape:
        product._mode = Mode.SCALAR
    return assignment.store_result("matmul", out, product)


def matvec(x1: Any, x2: Any, /) -> Array:
    """Matrices (..., m, k) times vectors (..., k), which gives (..., m). Leading axes broadcast."""
    a, v = creation.operands("matvec", x1, x2)
    if a.ndim < 2 or v.ndim < 1 or a.shape[-1] != v.shape[-1]:
        raise ValueError(f"matvec: needs shapes (..., m, k) and (..., k), got {a.shape} and {v.shape}")
    return _matrices(a, v[..., None])[..., 0]


def batched_mul(a: Any, b: Any, batch_axis: int = 0) -> Array:
    """The product of two batches of matrices along `batch_axis`: 0, or -1 for batch-last data.

    A batch of one, or a plain matrix, is used for every member of the other batch.
    """
    a, b = creation.operands("batched_mul", a, b)
    if {a.ndim, b.ndim} not in ({3}, {2, 3}):
        raise ValueError(
            f"batched_mul: needs a 3-d array and a 2-d or 3-d one, got shapes {a.shape} and {b.shape}. "
            "For other ranks use matmul."
        )
    axis = arguments.as_axis("batched_mul", batch_axis, 3)
    left, right = (views.moveaxis(x, axis, 0) if x.ndim == 3 else x for x in (a, b))
    _check_inner("batched_mul", left.shape[-2:], right.shape[-2:])
    if len({1, *left.shape[:-2], *right.shape[:-2]}) > 2:
        raise ValueError(
            f"batched_mul: shapes {a.shape} and {b.shape} have batches of {len(left)} and {len(right)} "
            f"along axis {batch_axis}. They must be equal, or one must be 1."
        )
    product = _matrices(left, right)
    return views.moveaxis(product, 0, axis).copy() if axis else product


def _check_inner(name: str, a: Shape, b: Shape) -> None:
    if not a or not b:
        raise ValueError(f"{name}: cannot multiply {a} by {b}: a 0-d operand is no matrix. Use * to scale.")
    inner = b[-2:][0]
    if a[-1] != inner:
        culprit = "second" if a[-1] == b[-1] else "first" if a[-2:][0] == inner else None
        hint = f"\nDid you mean to transpose the {culprit} operand?" if culprit else ""
        raise ValueError(f"{name}: cannot multiply {a} by {b}: {a[-1]} != {inner}.{hint}")


def _matrices(a: Array, b: Array) -> Array:
    left, right = a._value, b._value
    batch: Shape = ()
    if len(left.shape) > 2 or len(right.shape) > 2:
        batch = left.shape[:-2]
        if batch != right.shape[:-2]:
            batch = arguments.broadcast("matmul, in the batch axes", batch, right.shape[:-2])
        if b.ndim == 2:
            # One tall product is faster than a batch, and its gradient needs no batch of weights.
            tall = (math.prod(a.shape[:-1]), a.shape[-1])
            rows = a.reshape(tall) if recording.is_tracked(b) else views.reshaped_view(a, tall)
            if rows is not None:
                return _matrices(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    dtype = left.dtype if left.dtype is right.dtype else ops.result_type(left.dtype, right.dtype)
    result = own(fusion.matmul(left, right, batch, dtype))
    if recording.tapes:
        _record(a, b, result)
    return result


def _record(a: Array, b: Array, result: Array) -> None:
    def pullback(g: Array, wanted: Sequence[bool]) -> list[Array | None]:
        return [_matrices(g, right.mT) if wanted[0] else None, _matrices(left.mT, g) if wanted[1] else None]

    from_a, from_b = recording.record(result, (a, b), pullback, recording.Need.MEMORY)
    left: Any = from_b and recording.save(a)
    right: Any = from_a and recording.save(b)
