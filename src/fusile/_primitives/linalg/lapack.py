"""The two ways to LAPACK: a device's own routines, and on the CPU NumPy's functions.

The routines work in place on column-major matrices. So an operand is copied, transposed, by the kernel that
would have computed it anyway, and the kernel that transposes a result back turns a bad status into a fault.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from numpy.linalg import LinAlgError

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import filling, taping, views
from fusile._core.array import Array
from fusile._core.elementwise import apply, converted
from fusile._core.primitive import Result
from fusile._fusion.layout import Shape
from fusile._primitives import checks, host_library, routines
from fusile._primitives.routines import InPlace
from fusile._runtime import recorder
from fusile._runtime.protocol import HostFunction, Lapack


def has(name: str, a: Array) -> bool:
    return routines.is_offered(Lapack(name, a.dtype), a)


def has_numpy(a: Array) -> bool:
    """Whether NumPy's functions can run on the device's own memory."""
    return a._value.engine.backend.host_memory


def call(name: str, a: Array, sizes: Shape, *operands: Array | InPlace | Result) -> list[Array]:
    """Runs a routine for the batch of `a`, and gives what it writes."""
    return routines.call(Lapack(name, a.dtype, math.prod(a.shape[:-2]), sizes), *operands)


def columns(a: Array) -> InPlace:
    return InPlace(converted(taping.untracked(a).mT, a.dtype))


def finite(a: Array) -> tuple[Array, Array]:
    """A copy that is safe to iterate on, and which of its matrices were not."""
    a = taping.untracked(a)
    is_finite = apply(ops.isfinite, a)
    return apply(ops.where, is_finite, a, 0), ~is_finite.all((-2, -1))


def room(a: Array, *shape: int, dtype: dt.DType | None = None) -> Result:
    """A result of that shape for each matrix of `a`."""
    return Result(a.shape[:-2] + shape, a.dtype if dtype is None else dtype)


def status(a: Array) -> InPlace:
    return InPlace(filling.full(a._value.engine, a.shape[:-2], dt.int32, 0))


def checked(failed: Array, message: str, *results: Array) -> list[Array]:
    """The results in C order. Raises if a matrix of the batch has failed.

    One result is enough to raise here. A recording cannot, so there each of them carries the fault.
    """

    smallest, found, carriers = min(results, key=attrgetter("size")), [], []
    for x in results:
        if x is smallest or recorder.local.recorder:
            wrong = views.expanded(failed, range(failed.ndim, x.ndim))
            carriers.append(x := checks.unless(wrong, LinAlgError, message, x))
        found.append(x if x._base is None else converted(x, x.dtype))
    checks.wait_for_success(carriers)
    return found


def with_numpy(
    function: Callable[..., Any],
    inputs: list[Array],
    results: list[Result],
    *options: Any,
    can_fail: bool = True,
) -> list[Array]:
    """`function(*inputs, *options)`, for a function of `numpy.linalg`."""
    work = 16 * max(x.size for x in inputs) * min(inputs[0].shape[-2:])
    spec = HostFunction(f"linalg.{function.__name__}", _fill, ((function, len(inputs), options),), work)
    found = host_library.run(spec, inputs, results)
    if can_fail:
        checks.wait_for_success(found)
    return found


def _fill(*arguments: Any) -> None:
    *arrays, (function, count, options) = arguments
    found = function(*arrays[:count], *options)
    for output, value in zip(arrays[count:], found if isinstance(found, tuple) else [found], strict=True):
        output[...] = value
