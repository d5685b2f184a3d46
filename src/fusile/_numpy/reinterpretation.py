"""An array's bytes as another dtype: the parts of complex numbers, and `view`.

A storage has one dtype, so where NumPy gives a view these give a copy that mirrors the original.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.builder import Builder
from fusile._compiler.op import Op, own_op
from fusile._compiler.scalar import Scalar
from fusile._core import mirrors, taping
from fusile._core.array import Array, Mode, own
from fusile._dtypes import DType
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import lock
from fusile._numpy import creation, elementwise, joining


def part(op: Op, z: Array) -> Array:
    """The real or imaginary part."""
    compute = partial(elementwise.apply, op)
    return mirrors.mirror(z, compute, Mode.PART) if z.shape else compute(z)


def assign_part(op: Op, z: Array, value: Any) -> None:
    if z.dtype not in dt.COMPLEX:
        if op is ops.imag:
            raise TypeError(
                f"an array of {z.dtype} has no imaginary part to set. Make it complex with astype."
            )
        z[...] = value
        return
    new = creation.asarray(value, dt.real_part(z.dtype), device=z.device)
    with lock:  # the other part is written back, and must not undo another thread's write
        z[...] = elementwise.apply(ops.complex_from, *((new, z.imag) if op is ops.real else (z.real, new)))


@own_op("view", cost=1)
def _bitcast(b: Builder, x: Scalar, *, dtype: DType) -> Scalar:
    bits = b.to_half_bits(x.operand, x.dtype) if x.dtype in dt.HALVES else x.operand
    carrier = dt.uint16 if dtype in dt.HALVES else dtype
    if bits.dtype is not carrier:
        between_integers = bits.dtype.kind != "f" and carrier.kind != "f"
        bits = b.compute("convert" if between_integers else "bitcast", carrier, bits)
    return Scalar(b, dtype, bits if carrier is dtype else b.from_half_bits(bits, dtype))


def view(x: Array, dtype: DType) -> Array:
    if dtype is x.dtype:
        return x[...]
    return mirrors.mirror(x, partial(_reinterpreted, dtype), Mode.READ_ONLY)


def _reinterpreted(dtype: DType, x: Array) -> Array:
    kinds = {dt.kind(x.dtype), dt.kind(dtype)}
    if x.ndim and dt.real_part(x.dtype) is dtype:
        result = joining.stack([x.real, x.imag], -1).reshape(*x.shape[:-1], 2 * x.shape[-1])
    elif x.ndim and dt.real_part(dtype) is x.dtype and x.shape[-1] % 2 == 0:
        result = elementwise.apply(ops.complex_from, x[..., ::2], x[..., 1::2])
    elif dtype.itemsize != x.itemsize or "c" in kinds:
        raise ValueError(
            f"view: cannot show {x.dtype} of shape {x.shape} as {dtype}. The elements must be real and of "
            "one size, or complex numbers and pairs of their parts."
        )
    elif "b" in kinds:
        result = x.astype(dtype)
    else:
        taping.refuse_tracked(x, "view")
        result = own(pending(x._value.engine, _bitcast(dtype=dtype), (x._value,), dtype, x.shape))
    return result
