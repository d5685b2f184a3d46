"""The transforms. Each checks its arguments, and hands the device up to three axes at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import fusile as fs
from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import arguments
from fusile._core.array import Array
from fusile._numpy import assignment, creation
from fusile._primitives import fourier

Integers: TypeAlias = Sequence[int] | None
AxisLength: TypeAlias = tuple[int, int]  #: an axis, and the length of the transform along it


def fft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The transform along one axis."""
    return _complex("fft", a, _length("fft", n), [axis], norm, out, inverse=False)


def ifft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `fft`."""
    return _complex("ifft", a, _length("ifft", n), [axis], norm, out, inverse=True)


def rfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The `n // 2 + 1` frequencies of a real signal that are not negative."""
    return _from_real("rfft", a, _length("rfft", n), [axis], norm, out, inverse=False)


def irfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `rfft`. By default, m frequencies give 2 * (m - 1) samples."""
    return _to_real("irfft", a, _length("irfft", n), [axis], norm, out, inverse=True)


def hfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The real spectrum of a signal with Hermitian symmetry, given its first half."""
    return _to_real("hfft", a, _length("hfft", n), [axis], norm, out, inverse=False)


def ihfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `hfft`."""
    return _from_real("ihfft", a, _length("ihfft", n), [axis], norm, out, inverse=True)


def fftn(
    a: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Array | None = None
) -> Array:
    """The transform along several axes, by default all."""
    return _complex("fftn", a, s, axes, norm, out, inverse=False)


def ifftn(
    a: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `fftn`."""
    return _complex("ifftn", a, s, axes, norm, out, inverse=True)


def rfftn(
    a: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Array | None = None
) -> Array:
    """`fftn` of a real signal, without the negative frequencies of the last of `axes`."""
    return _from_real("rfftn", a, s, axes, norm, out, inverse=False)


def irfftn(
    a: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `rfftn`."""
    return _to_real("irfftn", a, s, axes, norm, out, inverse=True)


def fft2(
    a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Array | None = None
) -> Array:
    """The transform along two axes, by default the last."""
    return _complex("fft2", a, s, axes, norm, out, inverse=False)


def ifft2(
    a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `fft2`."""
    return _complex("ifft2", a, s, axes, norm, out, inverse=True)


def rfft2(
    a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Array | None = None
) -> Array:
    """`fft2` of a real signal, without the negative frequencies of the last of `axes`."""
    return _from_real("rfft2", a, s, axes, norm, out, inverse=False)


def irfft2(
    a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `rfft2`."""
    return _to_real("irfft2", a, s, axes, norm, out, inverse=True)


def _complex(
    name: str, a: Any, s: Integers, axes: Integers, norm: str | None, out: Array | None, inverse: bool
) -> Array:
    x = _inexact(name, a)
    steps = _steps(name, x, s, axes)
    scale = _scale(name, steps, norm, inverse)
    if x.dtype not in dt.COMPLEX:
        x = x.astype(ops.result_type(x.dtype, complex))
    return _finished(name, _transformed(x, steps[::-1], inverse), scale, out)


def _from_real(
    name: str, a: Any, s: Integers, axes: Integers, norm: str | None, out: Array | None, inverse: bool
) -> Array:
    x = _inexact(name, a)
    if x.dtype in dt.COMPLEX:
        raise TypeError(f"{name}: the input must be real, not {x.dtype}. Use x.real, or a complex transform.")
    steps = _steps(name, x, s, axes)
    if not steps:
        raise IndexError(f"{name}: there is no axis to transform in shape {x.shape}")
    scale = _scale(name, steps, norm, inverse)
    spectrum = _transformed(x, steps[::-1], False)
    return _finished(name, fs.conj(spectrum) if inverse else spectrum, scale, out)


def _to_real(
    name: str, a: Any, s: Integers, axes: Integers, norm: str | None, out: Array | None, inverse: bool
) -> Array:
    x = _inexact(name, a)
    steps = _steps(name, x, s, axes, halved=True)
    if not steps:
        raise IndexError(f"{name}: there is no axis to transform in shape {x.shape}")
    scale = _scale(name, steps, norm, inverse)
    *others, (axis, length) = steps
    x = x.astype(ops.result_type(x.dtype, complex), copy=False)
    x = _transformed(x if inverse else fs.conj(x), others, True)
    half = fs.moveaxis(_resized(x, [(axis, length // 2 + 1)]), axis, -1)
    return _finished(name, fs.moveaxis(fourier.to_real(half, length), -1, axis), scale, out)


def _transformed(x: Array, steps: list[AxisLength], inverse: bool) -> Array:
    """Takes the steps in order. If `x` is real, the first of them halves its axis."""
    while steps:
        group: dict[int, int] = {}
        for axis, length in steps[: fourier.MOST_AXES]:
            if axis in group or (group and (length == 1 or 1 in group.values())):
                break
            group[axis] = length
        steps, real = steps[len(group) :], x.dtype not in dt.COMPLEX
        first, *others = group
        axes = [*sorted(others), first] if real else sorted(group)
        places = range(-len(axes), 0)
        x = fs.moveaxis(_resized(x, list(group.items())), axes, places)
        x = fs.moveaxis(fourier.to_complex(x, len(axes), inverse), places, axes)
    return x


def _resized(x: Array, steps: list[AxisLength]) -> Array:
    shape = tuple(dict(steps).get(axis, extent) for axis, extent in enumerate(x.shape))
    shared = tuple(slice(min(pair)) for pair in zip(shape, x.shape, strict=True))
    kept = x[shared]
    if kept.shape == shape:
        return kept
    padded = fs.zeros_like(x, shape=shape)
    padded[shared] = kept
    return padded


def _finished(name: str, x: Array, scale: float, out: Array | None) -> Array:
    if out is not None and getattr(out, "shape", x.shape) != x.shape:
        raise ValueError(f"{name}: the result has shape {x.shape}, but out has {out.shape}")
    return assignment.store_result(name, out, _in_c_order(x) if scale == 1 else x * scale)


def _in_c_order(x: Array) -> Array:
    """The array that a view rearranges, if it leaves it as it is."""
    base = x._base
    return base if base is not None and (base.shape, base.strides) == (x.shape, x.strides) else x.copy()


def _inexact(name: str, a: Any) -> Array:
    x = creation.operand(name, a)
    return x.astype(dt.widened(dt.inexact(x.dtype)), copy=False)


def _length(name: str, n: int | None) -> Integers:
    if n == -1:  # which means "as it is" only among several
        raise ValueError(f"{name}: the length of a transform must be at least 1, not {n}")
    return None if n is None else [n]


def _steps(name: str, x: Array, s: Integers, axes: Integers, halved: bool = False) -> list[AxisLength]:
    given = None if s is None else arguments.integers(name, s)
    if axes is None:
        axes = range(x.ndim) if given is None else range(-len(given), 0)
    found = [arguments.as_axis(name, axis, x.ndim) for axis in arguments.integers(name, axes)]
    if given is not None and len(given) != len(found):
        raise ValueError(f"{name}: s={given} and axes={tuple(axes)} differ in length")
    lengths = [x.shape[axis] for axis in found]
    if given is not None:
        lengths = [extent if n == -1 else n for n, extent in zip(given, lengths, strict=True)]
    elif halved and lengths:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if min(lengths, default=1) < 1:
        raise ValueError(f"{name}: the length of a transform must be at least 1, not {min(lengths)}")
    return list(zip(found, lengths, strict=True))


def _scale(name: str, steps: list[AxisLength], norm: str | None, inverse: bool) -> float:
    size = math.prod(length for _, length in steps)
    if norm == "ortho":
        return 1 / math.sqrt(size)
    if norm not in (None, "backward", "forward"):
        raise ValueError(f'{name}: norm is "backward", "ortho" or "forward", not {norm!r}')
    return 1 / size if inverse != (norm == "forward") else 1
