"""Errors that depend on values. The device records them as faults, so that a check costs no wait."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.linalg import LinAlgError

from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._core import arguments, batching, transfer
from fusile._core.array import SCALARS, Array, own
from fusile._core.primitive import Primitive, Result, Saved, bind
from fusile._fusion.evaluation import pending_check
from fusile._runtime import recorder


def unless(wrong: Array, error: type[Exception], message: str, x: Array) -> Array:
    """`x` broadcast against `wrong`. Reading it raises the error if any of `wrong` is true."""
    return bind(_checked, x, wrong, check=_Raise(error, message))


def can_read(*arrays: Any) -> bool:
    """Whether the host may look at their values, which it may not under `vmap` or `fs.jit`."""
    return not recorder.is_inside_jit() and not batching.batches_of([x for x in arrays if type(x) is Array])


def refusing(wrong: Array, error: type[Exception], message: str, x: Array) -> Array:
    """`x`, or the error if any of `wrong` is true: at once if the host can look, else as in `unless`."""
    if not can_read(wrong):
        return unless(wrong.any(), error, message, x)
    if wrong.any():
        raise error(message)
    return x


def wait_for_success(results: Sequence[Array]) -> None:
    """Raises their `LinAlgError` here, since programs catch it around the call.

    A recording cannot wait. It goes on as if all were well, and `fs.jit` finds out after the launches.
    """
    if notes := recorder.local.recorder:
        notes.assumes_success = True
    transfer.synchronize(results)


def has_full_rank(name: str, rank: Array, full: int) -> bool:
    """Waits to find out. A lower rank takes the way of a failure, which `fs.jit` knows how to handle."""
    try:
        wait_for_success([unless(rank != full, LinAlgError, f"{name}: the matrix lacks full rank", rank)])
    except LinAlgError:
        return False
    return True


@dataclass(frozen=True)
class _Raise:
    error: type[Exception]
    message: str
    name = "check"
    cost = 2

    @property
    def check(self) -> str:
        return self.message

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        wrong, value = operands
        with builder.when(wrong):
            builder.fault(lambda details: self.error(self.message))
        return value


def _infer(x: Array, wrong: Array, check: _Raise) -> Result:
    return Result(arguments.broadcast("a check", x.shape, wrong.shape), x.dtype)


def _lower(result: Result, x: Array, wrong: Array, check: _Raise) -> Array:
    node = pending_check(x._value.engine, check, (wrong._value, x._value), x.dtype, result.shape)
    return own(node, x._mode in SCALARS)


def _pullback(g: Array, wanted: Sequence[bool], saved: Saved, check: _Raise) -> list[Array]:
    return [g]


_checked = Primitive("check", _infer, _lower, _pullback)
