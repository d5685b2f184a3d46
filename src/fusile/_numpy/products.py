"""Matrix products, with NumPy's rules for vectors and for broadcasting."""

from __future__ import annotations

from typing import Any

from fusile._core import arguments
from fusile._core.array import Array, Mode
from fusile._core.recipes import repeatable
from fusile._fusion.graph import lock
from fusile._fusion.layout import Shape
from fusile._numpy import assignment, creation, views
from fusile._primitives.product import product

__all__ = ["batched_mul", "matmul", "matvec"]


@repeatable
def matmul(x1: Any, x2: Any, /, out: Array | None = None) -> Array:
    """The matrix product. Leading axes broadcast. A vector is a row on the left, a column on the right."""
    if out is not None:
        with lock:  # it may be an operand, and another thread's write to it meanwhile would be lost
            return assignment.store_result("matmul", out, matmul(x1, x2))
    a, b = x1, x2
    if type(a) is not Array or type(b) is not Array or a._value.engine is not b._value.engine:
        a, b = creation.operands("matmul", a, b)
    if a.ndim > 1 and b.ndim > 1 and a.shape[-1] == b.shape[-2]:
        return product(a, b)
    _check_inner("matmul", a.shape, b.shape)
    result = product(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    result = result.reshape(result.shape[:-2] + a.shape[-2:-1] + b.shape[1:][-1:])
    if not result.shape:
        result._mode = Mode.SCALAR
    return result


@repeatable
def matvec(x1: Any, x2: Any, /) -> Array:
    """Matrices (..., m, k) times vectors (..., k), which gives (..., m). Leading axes broadcast."""
    a, v = creation.operands("matvec", x1, x2)
    if a.ndim < 2 or v.ndim < 1 or a.shape[-1] != v.shape[-1]:
        raise ValueError(f"matvec: needs shapes (..., m, k) and (..., k), got {a.shape} and {v.shape}")
    return product(a, v[..., None])[..., 0]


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
    result = product(left, right)
    return views.moveaxis(result, 0, axis).copy() if axis else result


def _check_inner(name: str, a: Shape, b: Shape) -> None:
    if not a or not b:
        raise ValueError(f"{name}: cannot multiply {a} by {b}: a 0-d operand is no matrix. Use * to scale.")
    inner = b[-2:][0]
    if a[-1] != inner:
        culprit = "second" if a[-1] == b[-1] else "first" if a[-2:][0] == inner else None
        hint = f"\nDid you mean to transpose the {culprit} operand?" if culprit else ""
        raise ValueError(f"{name}: cannot multiply {a} by {b}: {a[-1]} != {inner}.{hint}")
