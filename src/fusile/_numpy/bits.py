"""Truth values packed eight to a byte."""

from __future__ import annotations

import operator
from typing import Any

from fusile import _dtypes as dt
from fusile._core import arguments, filling
from fusile._core.array import Array
from fusile._integers import ceil_div
from fusile._numpy import creation, joining, views

__all__ = ["packbits", "unpackbits"]


def packbits(a: Any, /, axis: int | None = None, bitorder: str = "big") -> Array:
    """Bytes that each hold whether eight elements along `axis` are nonzero. Zeros fill the last one."""
    x, axis = _lines("packbits", a, axis)
    if x.dtype.kind not in "biu":
        raise TypeError(f"packbits: needs integers or booleans, not {x.dtype}")
    count = ceil_div(x.shape[-1], 8)
    bits = _resized((x != 0).astype(dt.uint8), 8 * count).reshape(*x.shape[:-1], count, 8)
    return views.moveaxis((bits << _places("packbits", x, bitorder)).sum(-1, dt.uint8), -1, axis).copy()


def unpackbits(a: Any, /, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Array:
    """The bits of each byte along `axis`: the first `count` of them, or all but the last `-count`."""
    x, axis = _lines("unpackbits", a, axis)
    if x.dtype is not dt.uint8:
        raise TypeError(f"unpackbits: needs uint8, not {x.dtype}")
    total = 8 * x.shape[-1]
    count = total if count is None else operator.index(count)
    if count < -total:
        raise ValueError(f"unpackbits: cannot drop {-count} of {total} bits")
    bits = (x[..., None] >> _places("unpackbits", x, bitorder) & 1).reshape(*x.shape[:-1], total)
    return views.moveaxis(_resized(bits, count if count >= 0 else total + count), -1, axis).copy()


def _lines(name: str, a: Any, axis: int | None) -> tuple[Array, int]:
    """The array with `axis` last, and where that axis belongs."""
    x = creation.operand(name, a)
    x = x.ravel() if axis is None or not x.ndim else x
    axis = arguments.as_axis(name, axis or 0, x.ndim)
    return views.moveaxis(x, axis, -1), axis


def _places(name: str, beside: Array, bitorder: str) -> Array:
    if bitorder not in ("big", "little"):
        raise ValueError(f'{name}: bitorder must be "big" or "little", not {bitorder!r}')
    places = filling.iota(beside._value.engine, (8,), dt.uint8)
    return 7 - places if bitorder == "big" else places


def _resized(bits: Array, length: int) -> Array:
    if length <= bits.shape[-1]:
        return bits[..., :length]
    zeros = creation.zeros_like(bits, shape=(*bits.shape[:-1], length - bits.shape[-1]))
    return joining.concat([bits, zeros], -1)
