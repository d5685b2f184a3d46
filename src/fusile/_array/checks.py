"""Errors that depend on values. The device records them as faults, so that a check costs no wait."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusile._array import arguments, recording
from fusile._array.array import SCALARS, Array, own
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._fusion.evaluation import pending_check


def unless(wrong: Array, error: type[Exception], message: str, x: Array) -> Array:
    """`x` broadcast against `wrong`. Reading it raises the error if any of `wrong` is true."""
    shape = arguments.broadcast("a check", x.shape, wrong.shape)
    node = pending_check(x._value.engine, _Check(error, message), (wrong._value, x._value), x.dtype, shape)
    result = own(node, x._mode in SCALARS)
    if recording.is_tracked(x):
        recording.record(result, [x], recording.pass_through)
    return result


@dataclass(frozen=True)
class _Check:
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
