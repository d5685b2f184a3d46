"""Fourier transforms: unscaled, over the last axes. Where one side is real, the other has half its last axis.

The matrix of a transform is symmetric, so each pullback is a transform again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import borrowing, filling, taping
from fusile._core.array import Array
from fusile._core.elementwise import apply, converted
from fusile._core.host_data import Host
from fusile._core.primitive import Primitive, Result, Saved, bind, with_leading_axis
from fusile._fusion.layout import Shape
from fusile._primitives import host_library, routines
from fusile._runtime.protocol import HostFunction, Transform

MOST_AXES = 3

#: Handing a transform of up to this many elements to the CPU's stream would take about as long as doing it.
_FEW = 4096


def to_complex(x: Array, rank: int, inverse: bool) -> Array:
    """Over `rank` axes. A real `x` goes only forward, and loses the negative frequencies of its last axis."""
    return bind(_fourier, x, lengths=x.shape[-rank:], inverse=inverse, real=False)


def to_real(x: Array, length: int) -> Array:
    """The inverse transform along the last axis, which holds `length // 2 + 1` frequencies."""
    return bind(_fourier, x, lengths=(length,), inverse=True, real=True)


def _infer(x: Array, lengths: Shape, inverse: bool, real: bool) -> Result:
    last = lengths[-1] if x.dtype in dt.COMPLEX else lengths[-1] // 2 + 1
    return Result((*x.shape[:-1], last), dt.real_part(x.dtype) if real else ops.result_type(x.dtype, complex))


def _lower(result: Result, x: Array, lengths: Shape, inverse: bool, real: bool) -> Array:
    x = taping.untracked(x)
    if math.prod(lengths) == 1:
        return converted(x.real if real else x, result.dtype)
    spec = Transform(x.dtype, result.dtype, math.prod(x.shape[: -len(lengths)]), lengths, inverse)
    if not routines.is_offered(spec, x):
        if (
            x.size <= _FEW
            and (done := borrowing.call_at_hand(partial(_at_once, result, spec), x)) is not None
        ):
            return done
        function = HostFunction("fft", _with_numpy, (spec,), work=64 * math.prod(result.shape))
        return host_library.run(function, [x], [result])[0]
    if real:  # NumPy ignores imaginary parts that no real signal could have. A library need not.
        spectrum = apply(ops.where, _is_unpaired(x, lengths[0]), apply(ops.real, x), x)
        return routines.call(spec, routines.InPlace(spectrum), result)[1]
    return routines.call(spec, x, result)[0]


@np.errstate(all="ignore")
def _at_once(result: Result, spec: Transform, source: Host) -> Host:
    target = np.empty(result.shape, result.dtype)
    _with_numpy(source, target, spec)
    return target


def _with_numpy(source: Host, target: Host, spec: Transform) -> None:
    along = np.fft.ifft if spec.inverse else np.fft.fft
    unscaled: Any = "forward" if spec.inverse else "backward"
    if spec.target not in dt.COMPLEX:
        np.fft.irfft(source, spec.lengths[-1], norm=unscaled, out=target)
    else:
        (along if spec.source in dt.COMPLEX else np.fft.rfft)(source, norm=unscaled, out=target)
    for axis in range(2, len(spec.lengths) + 1):
        along(target, axis=-axis, norm=unscaled, out=target)


def _pullback(
    g: Array, wanted: Sequence[bool], saved: Saved, lengths: Shape, inverse: bool, real: bool
) -> list[Array]:
    if real:
        once = to_complex(g, 1, False).conj()
        return [apply(ops.where, _is_unpaired(once, lengths[0]), once, 2 * once)]
    if g.shape != saved.shapes[0]:  # the frequencies that a real signal lost have no cotangent
        half, g = g, filling.full(g._value.engine, saved.shapes[0], g.dtype, 0)
        g[..., : half.shape[-1]] = half
    return [to_complex(g, len(lengths), inverse)]


def _is_unpaired(spectrum: Array, length: int) -> Array:
    """Which frequencies of a real signal are their own negatives."""
    frequency = filling.iota(spectrum._value.engine, spectrum.shape[-1:], dt.int64)
    return (frequency == 0) | (2 * frequency == length)


_fourier = Primitive("fft", _infer, _lower, _pullback, batch=with_leading_axis)
