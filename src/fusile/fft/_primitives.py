"""The Fourier transforms that a device provides: unscaled, over the last axes, of arrays that are not empty.

The matrix of a transform is symmetric, so each pullback is a transform again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import access, taping
from fusile._core.array import Array, own
from fusile._core.elementwise import converted
from fusile._core.transfer import Host
from fusile._dtypes import DType
from fusile._fusion.graph import lock, stored
from fusile._fusion.layout import Shape
from fusile._numpy import creation, elementwise, ranges
from fusile._primitives import host_library
from fusile._runtime.protocol import Routine, Transform

MOST_AXES = 3


def complex_to_complex(x: Array, rank: int, inverse: bool) -> Array:
    result = _transform(x, x.shape[-rank:], x.shape, x.dtype, inverse)
    return _recorded(result, x, lambda g: complex_to_complex(g, rank, inverse))


def real_to_complex(x: Array, rank: int) -> Array:
    """The forward transform, without the negative frequencies of the last axis."""
    shape, half = x.shape, x.shape[-1] // 2 + 1
    result = _transform(x, shape[-rank:], (*shape[:-1], half), ops.result_type(x.dtype, complex), False)

    def pullback(g: Array) -> Array:
        whole = creation.zeros_like(g, shape=shape)
        whole[..., :half] = g
        return complex_to_complex(whole, rank, False).real

    return _recorded(result, x, pullback)


def complex_to_real(x: Array, length: int) -> Array:
    """The inverse transform along the last axis, which holds `length // 2 + 1` frequencies."""
    frequency = ranges.arange(x.shape[-1], device=x.device)
    unpaired = (frequency == 0) | (2 * frequency == length)
    # NumPy ignores imaginary parts that no real signal could have. cuFFT's result would be undefined.
    spectrum = elementwise.apply(ops.where, unpaired, x.real, x)
    result = _transform(spectrum, (length,), (*x.shape[:-1], length), dt.real_part(x.dtype), True)

    def pullback(g: Array) -> Array:
        once = elementwise.apply(ops.conj, real_to_complex(g, 1))
        return elementwise.apply(ops.where, unpaired, once, 2 * once)

    return _recorded(result, x, pullback)


def _recorded(result: Array, x: Array, pullback: Callable[[Array], Array]) -> Array:
    if taping.is_tracked(x):
        taping.record(result, [x], lambda g, wanted: [pullback(g)])
    return result


def _transform(x: Array, lengths: Shape, shape: Shape, dtype: DType, inverse: bool) -> Array:
    """A transform to real numbers may destroy `x`."""
    spec = Transform(x.dtype, dtype, math.prod(shape[: -len(lengths)]), lengths)
    if math.prod(lengths) == 1:
        value = taping.detached(x)
        return converted(value if dtype in dt.COMPLEX else value.real, dtype)
    if x._value.engine.kind == "cuda":
        return _with_cufft(x, spec, shape, inverse)
    return _with_numpy(taping.detached(x), spec, shape, inverse)


def _with_cufft(x: Array, spec: Transform, shape: Shape, inverse: bool) -> Array:
    engine, destroys = x._value.engine, spec.target not in dt.COMPLEX
    target = engine.allocate(math.prod(shape) * spec.target.itemsize)

    def run(queue: Any, *addresses: int) -> None:
        queue.transform(spec, inverse, *addresses)

    with lock:
        source = access.for_writing(x).memory if destroys else access.dense(x)
        written = [target, source] if destroys else [target]
        engine.call(Routine("fft", run, (spec, inverse)), [source, target], [source], written)
    return own(stored(target, spec.target, shape))


def _with_numpy(x: Array, spec: Transform, shape: Shape, inverse: bool) -> Array:
    def run(source: Host, target: Host) -> None:
        along = np.fft.ifft if inverse else np.fft.fft
        unscaled: Any = "forward" if inverse else "backward"
        if spec.target not in dt.COMPLEX:
            np.fft.irfft(source, shape[-1], norm=unscaled, out=target)
        else:
            (along if spec.source in dt.COMPLEX else np.fft.rfft)(source, norm=unscaled, out=target)
        for axis in range(2, len(spec.lengths) + 1):
            along(target, axis=-axis, norm=unscaled, out=target)

    return host_library.run("fft", run, [x], [(shape, spec.target)], 64 * math.prod(shape))[0]
