"""The transforms. Each checks its arguments, and hands the device up to three axes at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import arguments, views
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype
from fusile._core.recipes import repeatable
from fusile._numpy import assignment, creation
from fusile._primitives import fourier

__all__ = [
    "fft", "fft2", "fftn", "hfft", "ifft", "ifft2", "ifftn", "ihfft", "irfft", "irfft2", "irfftn", "rfft",
    "rfft2", "rfftn",
]  # fmt: skip

Integers: TypeAlias = Sequence[int] | None
AxisLength: TypeAlias = tuple[int, int]  #: an axis, and the length of the transform along it


@repeatable
def fft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The transform along one axis."""
    return _transform("fft", a, _length("fft", n), [axis], norm, out)


@repeatable
def ifft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `fft`."""
    return _transform("ifft", a, _length("ifft", n), [axis], norm, out, inverse=True)


@repeatable
def rfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The `n // 2 + 1` frequencies of a real signal that are not negative."""
    return _transform("rfft", a, _length("rfft", n), [axis], norm, out, real="input")


@repeatable
def irfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `rfft`. By default, m frequencies give 2 * (m - 1) samples."""
    return _transform("irfft", a, _length("irfft", n), [axis], norm, out, inverse=True, real="output")


def hfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The real spectrum of a signal with Hermitian symmetry, given its first half."""
    return _transform("hfft", a, _length("hfft", n), [axis], norm, out, real="output")


def ihfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `hfft`."""
    return _transform("ihfft", a, _length("ihfft", n), [axis], norm, out, inverse=True, real="input")


@repeatable
def fftn(
    a: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Array | None = None
) -> Array:
    """The transform along several axes, by default all."""
    return _transform("fftn", a, s, axes, norm, out)


@repeatable
def ifftn(
    a: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `fftn`."""
    return _transform("ifftn", a, s, axes, norm, out, inverse=True)


@repeatable
def rfftn(
    a: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Array | None = None
) -> Array:
    """`fftn` of a real signal, without the negative frequencies of the last of `axes`."""
    return _transform("rfftn", a, s, axes, norm, out, real="input")


@repeatable
def irfftn(
    a: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `rfftn`."""
    return _transform("irfftn", a, s, axes, norm, out, inverse=True, real="output")


@repeatable
def fft2(
    a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Array | None = None
) -> Array:
    """The transform along two axes, by default the last."""
    return _transform("fft2", a, s, axes, norm, out)


@repeatable
def ifft2(
    a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `fft2`."""
    return _transform("ifft2", a, s, axes, norm, out, inverse=True)


@repeatable
def rfft2(
    a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Array | None = None
) -> Array:
    """`fft2` of a real signal, without the negative frequencies of the last of `axes`."""
    return _transform("rfft2", a, s, axes, norm, out, real="input")


@repeatable
def irfft2(
    a: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Array | None = None
) -> Array:
    """The inverse of `rfft2`."""
    return _transform("irfft2", a, s, axes, norm, out, inverse=True, real="output")


def _transform(
    name: str,
    a: Any,
    s: Integers,
    axes: Integers,
    norm: str | None,
    out: Array | None,
    inverse: bool = False,
    real: Literal["input", "output"] | None = None,
) -> Array:
    x = creation.operand(name, a)
    dtype = dt.widened(dt.inexact(x.dtype))
    if real == "input" and dtype in dt.COMPLEX:
        raise TypeError(f"{name}: the input must be real, not {dtype}. Use x.real, or a complex transform.")
    steps = _steps(name, x, s, axes, halved=real == "output")
    if real and not steps:
        raise IndexError(f"{name}: there is no axis to transform in shape {x.shape}")
    scale = _scale(name, steps, norm, inverse)
    x = as_dtype(x, dtype if real == "input" else ops.result_type(dtype, complex))

    if real == "input":
        x = _transformed(x, steps[::-1], False)
        x = x.conj() if inverse else x
    elif real == "output":
        *others, (axis, length) = steps
        x = _transformed(x if inverse else x.conj(), others, True)
        x = _along([axis], _resized(x, {axis: length // 2 + 1}), fourier.to_real, length)
    else:
        x = _transformed(x, steps[::-1], inverse)

    if out is not None and getattr(out, "shape", x.shape) != x.shape:
        raise ValueError(f"{name}: the result has shape {x.shape}, but out has {out.shape}")
    if scale != 1:
        x = x * scale
    elif x._base is not None or not steps:
        x = x.copy()
    return assignment.store_result(name, out, x)


def _transformed(x: Array, steps: list[AxisLength], inverse: bool) -> Array:
    """Takes the steps in order. If `x` is real, the first of them halves its axis."""
    while steps:
        group: dict[int, int] = {}
        for axis, length in steps[: fourier.MOST_AXES]:
            if axis in group or (group and (length == 1 or 1 in group.values())):
                break
            group[axis] = length
        steps = steps[len(group) :]
        first, *others = group
        axes = sorted(group) if x.dtype in dt.COMPLEX else [*sorted(others), first]
        x = _along(axes, _resized(x, group), fourier.to_complex, len(axes), inverse)
    return x


def _along(axes: list[int], x: Array, transform: Callable[..., Array], *options: int) -> Array:
    """Applies a transform of the last axes to these."""
    last = [*range(x.ndim - len(axes), x.ndim)]
    if axes == last:
        return transform(x, *options)
    return views.moved(transform(views.moved(x, axes, last), *options), last, axes)


def _resized(x: Array, lengths: dict[int, int]) -> Array:
    shape = tuple(map(lengths.get, range(x.ndim), x.shape))
    if shape == x.shape:
        return x
    shared = tuple(slice(min(pair)) for pair in zip(shape, x.shape, strict=True))
    kept = x[shared]
    if kept.shape == shape:
        return kept
    padded = creation.zeros_like(x, shape=shape)
    padded[shared] = kept
    return padded


def _length(name: str, n: int | None) -> Integers:
    if n == -1:  # which means "as it is" only among several
        raise ValueError(f"{name}: the length of a transform must be at least 1, not {n}")
    return None if n is None else [n]


def _steps(name: str, x: Array, s: Integers, axes: Integers, halved: bool) -> list[AxisLength]:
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
    size = math.prod([length for _, length in steps])
    if norm == "ortho":
        return 1 / math.sqrt(size)
    if norm not in (None, "backward", "forward"):
        raise ValueError(f'{name}: norm is "backward", "ortho" or "forward", not {norm!r}')
    return 1 / size if inverse != (norm == "forward") else 1
