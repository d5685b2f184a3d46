"""The pullbacks of the op table's entries, from their slopes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from fusile._array import elementwise, recording
from fusile._array.array import Array, own
from fusile._compiler.builder import Builder
from fusile._compiler.op import OPS, Slope, Typed
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._fusion._warm import configure
from fusile._fusion.evaluation import pending
from fusile._fusion.operations import cast

#: What a slope may name, in the order in which they are saved.
_NAMES = ("out", "x", "y", "z")


class _Arrays:
    """The op table over arrays, as the namespace of a slope's formula."""

    def __getattr__(self, name: str) -> Any:
        return partial(elementwise.apply, OPS[name])

    def astype(self, x: Array, dtype: DType) -> Array:
        return elementwise.as_dtype(x, dtype)


class _Pull:
    """A cotangent times an op's slope in one operand.

    It is one elementwise operation, whose formula is spelled out inside the kernel. That keeps a backward
    pass as cheap for the host as a forward one. Only a pass that is itself being differentiated needs the
    formula as operations on arrays.
    """

    def __init__(self, typed: Typed, place: int, slope: Slope) -> None:
        self.name, self.cost = f"d{typed.name}", typed.cost + 2
        self._slope = slope
        self._dtype = typed.inputs[place]
        self._dtypes = (typed.output, *typed.inputs)
        self.needs = [_NAMES.index(name) for name in slope.values]
        self._is_identity = not slope.needs and slope.formula() == 1

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        g, *values = operands
        named = {
            _NAMES[i]: builder.astype(x, self._dtypes[i]) for i, x in zip(self.needs, values, strict=True)
        }
        return builder.astype(self._slope.times(builder, g, named), self._dtype)

    def of(self, g: Array, saved: Sequence[Any]) -> Array:
        if self._is_identity:
            return g
        value = g._value
        args = [value]
        for i in self.needs:
            args.append(elementwise.operand(saved[i], self._dtypes[i]))  # type: ignore[arg-type]
        if not recording.tapes:
            return own(pending(value.engine, self, tuple(args), self._dtype, value.shape))

        named = {}
        for i, arg in zip(self.needs, args[1:], strict=True):
            x, dtype = saved[i], self._dtypes[i]
            x = x if type(x) is Array else own(pending(value.engine, cast(dtype), (arg,), dtype, ()))
            named[_NAMES[i]] = elementwise.as_dtype(x, dtype)
        return self._slope.times(_Arrays(), g, named)


@cache
def _pulls(typed: Typed) -> list[_Pull | None]:
    """One for each operand. There are none if the result has no gradient."""
    if typed.output not in recording.DIFFERENTIABLE or not any(typed.op.slopes):
        return []
    return [_Pull(typed, place, slope) if slope else None for place, slope in enumerate(typed.op.slopes)]


def record(typed: Typed, *values: Any) -> None:
    """Records an op, given its result and then its operands. It saves only what the slopes in use name."""
    pulls = _pulls(typed)
    if pulls:
        saved: list[Any] = [None] * len(values)
        edges = recording.record(values[0], values[1:], partial(_pullback, pulls, saved))
        for place, edge in enumerate(edges):
            if edge and (pull := pulls[place]):
                for i in pull.needs:
                    if saved[i] is None:
                        saved[i] = recording.save(values[i])


def _pullback(
    pulls: Sequence[_Pull | None], saved: Sequence[Any], g: Array, wanted: Sequence[bool]
) -> list[Array | None]:
    pulled = []
    for place, pull in enumerate(pulls):
        pulled.append(pull.of(g, saved) if pull and wanted[place] else None)
    return pulled


configure(record=record)
