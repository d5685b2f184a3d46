"""What the filters share: their arguments, the margins around an image, and the dtype of the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.arguments import Axes
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._numpy import creation

#: SciPy's names for the modes of `pad`.
MODES = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}
MODES |= {"grid-mirror": "symmetric", "grid-wrap": "wrap", "grid-constant": "constant"}


def padding_mode(name: str, mode: Any) -> str:
    if not isinstance(mode, str) or mode not in MODES:
        raise RuntimeError(
            f"{name}: boundary mode {mode!r} is not supported. The modes are {', '.join(MODES)}."
        )
    return MODES[mode]


def image(name: str, input: Any, axes: Axes = None) -> tuple[Array, list[int]]:
    """The input, and the axes to filter in the order given."""
    x = creation.operand(name, input)
    listed = range(x.ndim) if axes is None else arguments.integers(name, axes)
    found = [arguments.as_axis(name, axis, x.ndim) for axis in listed]
    if len(set(found)) < len(found):
        raise ValueError(f"{name}: the axes {axes} repeat")
    return x, found


def per_axis(name: str, axes: Sequence[int], *options: Any) -> list[tuple[Any, ...]]:
    """Each axis with its options, which are given once for all axes or once for each."""
    columns = [[each] * len(axes) if np.ndim(each) == 0 else list(each) for each in options]
    for column in columns:
        if len(column) != len(axes):
            raise RuntimeError(f"{name}: {column} must have one entry for each of {len(axes)} axes")
    return list(zip(axes, *columns, strict=True))


def spread(name: str, window: Any, axes: Sequence[int], ndim: int) -> Any:
    """Weights or a footprint, with an extent of 1 along the axes that are not filtered."""
    if window.ndim != len(axes) or not window.size:
        raise RuntimeError(f"{name}: a filter of shape {window.shape} does not suit {len(axes)} axes")
    if list(axes) != sorted(axes):
        raise ValueError(f"{name}: the axes of a filter of several axes must ascend, unlike {list(axes)}")
    return window.reshape([window.shape[axes.index(axis)] if axis in axes else 1 for axis in range(ndim)])


def extended(
    name: str, x: Array, shape: Sequence[int], origins: dict[int, int], mode: str, cval: Any
) -> Array:
    """`x` with the margins that give each element a window of that shape, shifted by the origins."""
    margins = []
    for axis, size in enumerate(shape):
        before = size // 2 + origins.get(axis, 0)
        if not 0 <= before < size:
            raise ValueError(f"{name}: the origin along axis {axis} lies outside a filter of size {size}")
        margins.append((before, size - 1 - before))
    if padding_mode(name, mode) == "constant" or not x.size:
        return fs.pad(x, margins, constant_values=cval)
    return fs.pad(x, margins, MODES[mode])


def output_dtype(name: str, output: Any, x: Array, *others: DType) -> DType:
    """That of `output`, or of `x`, which complex weights make complex."""
    is_complex = any(dtype.kind == "c" for dtype in (x.dtype, *others))
    if output is None:
        return fs.result_type(x.dtype, dt.complex64) if is_complex else x.dtype
    dtype = dt.canonical(output.dtype if isinstance(output, Array | np.ndarray) else output)
    if is_complex and dtype.kind != "c":
        raise RuntimeError(f"{name}: the output must be complex, not {dtype}")
    return dtype


def working_dtype(x: Array, output: DType) -> DType:
    """SciPy works in float64. Where the result is of less precision, and not whole, float32 serves."""
    return dt.widened(fs.result_type(x.dtype, dt.inexact(output)))


def narrowed(x: Array, dtype: DType) -> Array:
    """As C converts: towards zero, with a negative number wrapping around if `dtype` is unsigned."""
    is_short = dtype.kind in "biu" and dtype.itemsize < 8 and dt.kind(x.dtype) == "f"
    return (x.astype(dt.int64) if is_short else x).astype(dtype, copy=False)


def delivered(name: str, result: Array, output: Any) -> Array:
    """The result, stored in `output` if that is an array."""
    if isinstance(output, np.ndarray):
        raise TypeError(f"{name}: output must be a dtype or a Fusile array, not a NumPy array")
    if not isinstance(output, Array):
        return result
    if output.shape != result.shape:
        raise RuntimeError(f"{name}: the output has shape {output.shape}, not {result.shape}")
    output[...] = result
    return output


def in_turn(name: str, x: Array, output: Any, step: Callable[..., Array], passes: Sequence[Any]) -> Array:
    """A separable filter: `step(x, dtype, *options)` for each pass, whose result has the output's dtype."""
    dtype = output_dtype(name, output, x)
    for options in passes:
        x = step(x, dtype, *options)
    return delivered(name, x if passes else narrowed(x, dtype).copy(), output)
