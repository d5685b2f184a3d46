"""An array's bytes as another dtype: the parts of complex numbers, and `view`.

A storage has one dtype, so where NumPy gives a view these give a copy. The copy refuses a write that
NumPy would have passed on to the original.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from fusile import _dtypes as dt
from fusile._array import creation, elementwise, joining, recording
from fusile._array.array import Array, Mode, own, owner_of
from fusile._compiler import ops
from fusile._compiler.builder import Builder
from fusile._compiler.op import Op
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._fusion.evaluation import pending

#: Keeps the callbacks of `part` alive, by the id of the part.
_watches: dict[int, tuple[weakref.ref[Array], ...]] = {}


def part(op: Op, z: Array) -> Array:
    """The real or imaginary part. It becomes writable once `z` is gone, as in `ifft(x).real`."""
    result = elementwise.apply(op, z)
    if result.shape:
        result._mode = Mode.PART
        key = id(result)

        def release(_: object) -> None:
            watch = _watches.pop(key, None)
            if watch and (survivor := watch[0]()) is not None:
                survivor._mode = Mode.WRITABLE

        _watches[key] = weakref.ref(result, release), weakref.ref(owner_of(z), release)
    return result


def assign_part(op: Op, z: Array, value: Any) -> None:
    if z.dtype not in dt.COMPLEX:
        if op is ops.imag:
            raise TypeError(
                f"an array of {z.dtype} has no imaginary part to set. Make it complex with astype."
            )
        z[...] = value
        return
    new = creation.asarray(value, dt.real_part(z.dtype), device=z.device)
    z[...] = elementwise.apply(ops.complex_from, *((new, z.imag) if op is ops.real else (z.real, new)))


@dataclass(frozen=True, eq=False)
class _Bitcast:
    dtype: DType
    name = "view"
    cost = 1

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        (x,) = operands
        bits = builder.to_half_bits(x.operand, x.dtype) if x.dtype in dt.HALVES else x.operand
        carrier = dt.uint16 if self.dtype in dt.HALVES else self.dtype
        if bits.dtype is not carrier:
            between_integers = bits.dtype.kind != "f" and carrier.kind != "f"
            bits = builder.compute("convert" if between_integers else "bitcast", carrier, bits)
        return Scalar(
            builder, self.dtype, bits if carrier is self.dtype else builder.from_half_bits(bits, self.dtype)
        )


_bitcast = cache(_Bitcast)


def view(x: Array, dtype: DType) -> Array:
    if dtype is x.dtype:
        return x[...]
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
        recording.refuse_tracked(x, "view")
        result = own(pending(x._value.engine, _bitcast(dtype), (x._value,), dtype, x.shape))
    result._mode = Mode.READ_ONLY
    return result
