"""Fourier transforms: unscaled, over the last axes. Where one side is real, the other has half its last axis.

The matrix of a transform is symmetric, so each pullback is a transform again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms import stockham
from fusile._compiler import ops
from fusile._core import borrowing, filling, taping
from fusile._core.array import Array, own
from fusile._core.elementwise import apply, as_dtype, converted
from fusile._core.host_data import Host
from fusile._core.primitive import Primitive, Result, Saved, bind, with_leading_axis
from fusile._fusion.layout import Shape
from fusile._fusion.procedures import launch_algorithm, procedure
from fusile._primitives import host_library, routines
from fusile._primitives.concat import concat
from fusile._runtime.protocol import HostFunction, Transform
from fusile._sizes import pinned

MOST_AXES = 3

#: Handing a transform of up to this many elements to the CPU's stream would take about as long as doing it.
_FEW = 4096
_ANY = Transform(dt.complex64, dt.complex64, 1, (2,), False)


def to_complex(x: Array, rank: int, inverse: bool) -> Array:
    """Over `rank` axes. A real `x` goes only forward, and loses the negative frequencies of its last axis."""
    return _bind(x, x.shape[-rank:], inverse, False)


def to_real(x: Array, length: int) -> Array:
    """The inverse transform along the last axis, which holds `length // 2 + 1` frequencies."""
    return _bind(x, (length,), True, True)


def _bind(x: Array, lengths: Shape, inverse: bool, real: bool) -> Array:
    """A library's call can be a recipe. NumPy's short transforms cannot, since they are done at once."""
    primitive = _by_library if routines.is_offered(_ANY, x) else _fourier
    return bind(primitive, x, lengths=lengths, inverse=inverse, real=real)


def _infer(x: Array, lengths: Shape, inverse: bool, real: bool) -> Result:
    last = lengths[-1] if x.dtype in dt.COMPLEX else lengths[-1] // 2 + 1
    return Result((*x.shape[:-1], last), dt.real_part(x.dtype) if real else ops.result_type(x.dtype, complex))


def _lower(result: Result, x: Array, lengths: Shape, inverse: bool, real: bool) -> Array:
    x = taping.untracked(x)
    if math.prod(lengths) == 1:
        return converted(x.real if real else x, result.dtype)
    spec = pinned(Transform(x.dtype, result.dtype, math.prod(x.shape[: -len(lengths)]), lengths, inverse))
    if routines.is_offered(spec, x):
        operand = routines.InPlace(_of_real_signal(x, lengths[0])) if real else x
        return routines.call(spec, operand, pinned(result))[-1]
    function = HostFunction("fft", _with_numpy, (spec,), work=64 * math.prod(result.shape))
    if not routines.is_offered(function, x):
        return _generated(x, spec)
    if x.size <= _FEW and (done := borrowing.call_at_hand(partial(_at_once, result, spec), x)) is not None:
        return done
    return host_library.run(function, [x], [result])[0]


def _generated(x: Array, spec: Transform) -> Array:
    """An axis at a time. A real signal is transformed as a complex one."""
    last, length = x.ndim - 1, spec.lengths[-1]
    if spec.target not in dt.COMPLEX:
        negatives = x[..., (length - 1) // 2 : 0 : -1].conj()
        return apply(ops.real, _along(concat([_of_real_signal(x, length), negatives], last), last, True))
    y = _along(as_dtype(x, spec.target), last, spec.inverse)
    if spec.source not in dt.COMPLEX:
        y = _of_real_signal(y[..., : length // 2 + 1], length)
    for axis in range(x.ndim - len(spec.lengths), last):
        y = _along(y, axis, spec.inverse)
    return y


def _along(x: Array, axis: int, inverse: bool) -> Array:
    sizes = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if stockham.factors(x.shape[axis]) is None:
        return _by_convolution(x.reshape(sizes), inverse).reshape(x.shape).copy()
    results = [(x.shape, x.dtype)]
    (node,) = procedure(launch_algorithm, [x._value], results, stockham.transform, x.dtype, *sizes, inverse)
    return own(node)


def _by_convolution(x: Array, inverse: bool) -> Array:
    """Bluestein's transform of the middle axis: `2jk = j² + k² - (k - j)²` makes it a convolution.

    That may be padded to a length that is fast.
    """
    engine, (outer, n, inner) = x._value.engine, x.shape
    length = stockham.fast_length(2 * n - 1)
    j = filling.iota(engine, (1, length, 1), dt.int64)
    half_turns = (
        as_dtype((apply(ops.minimum, j, length - j) ** 2 + n) % (2 * n) - n, dt.real_part(x.dtype)) / n
    )
    chirp = apply(ops.exp, half_turns * (math.pi * (1j if inverse else -1j)))
    padded = concat([x * chirp[:, :n], filling.full(engine, (outer, length - n, inner), x.dtype, 0)], 1)
    spectrum = _along(padded, 1, False) * _along(chirp.conj() / length, 1, False)
    return _along(spectrum, 1, True)[:, :n] * chirp[:, :n]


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


def _of_real_signal(spectrum: Array, length: int) -> Array:
    """Without the imaginary parts that no real signal could have, which NumPy ignores."""
    return apply(ops.where, _is_unpaired(spectrum, length), apply(ops.real, spectrum), spectrum)


def _is_unpaired(spectrum: Array, length: int) -> Array:
    """Which frequencies of a real signal are their own negatives."""
    frequency = filling.iota(spectrum._value.engine, spectrum.shape[-1:], dt.int64)
    return (frequency == 0) | (2 * frequency == length)


_fourier = Primitive("fft", _infer, _lower, _pullback, batch=with_leading_axis)
_by_library = replace(_fourier, depends_on="layouts")
