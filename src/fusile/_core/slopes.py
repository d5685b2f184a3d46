"""The pullbacks of the op table's entries, from their slopes. The C extension records and applies them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from fusile._compiler.builder import Builder
from fusile._compiler.op import OPS, Slope, Typed
from fusile._compiler.scalar import Scalar
from fusile._core import elementwise, filling, taping
from fusile._core.array import Array
from fusile._core.elementwise import as_dtype
from fusile._dtypes import DType

#: What a slope may name, in the order in which they are saved.
_NAMES = ("out", "x", "y", "z")


class _Arrays:
    """The op table over arrays, as the namespace of a slope's formula."""

    def __getattr__(self, name: str) -> Any:
        return partial(elementwise.apply, OPS[name])

    def astype(self, x: Array, dtype: DType) -> Array:
        return as_dtype(x, dtype)


class _SlopeProduct:
    """A cotangent times an op's slope in one operand.

    It is one elementwise operation, whose formula is spelled out inside the kernel. That keeps a backward
    pass as cheap for the host as a forward one.
    """

    def __init__(self, typed: Typed, place: int, slope: Slope) -> None:
        self.name, self.cost = f"d{typed.name}", typed.cost + 2
        self.slope, self._origin = slope, (typed, place)
        self.dtype = typed.inputs[place]
        dtypes = (typed.output, *typed.inputs)
        self.needs = tuple((i, dtypes[i]) for i in map(_NAMES.index, slope.values))

    def emit(self, builder: Builder, operands: Sequence[Any]) -> Scalar:
        g, *values = operands
        named = {
            _NAMES[i]: builder.astype(x, dtype) for (i, dtype), x in zip(self.needs, values, strict=True)
        }
        return builder.astype(self.slope.times(builder, g, named), self.dtype)

    def made_of(self) -> tuple[object, ...]:
        return self._origin


class _Pull(NamedTuple):
    """How a cotangent reaches one operand. The C reads the fields by position."""

    operation: _SlopeProduct | None  #: None where the slope is 1
    dtype: DType
    needs: tuple[tuple[int, DType], ...]  #: the operation's further operands, as places among `_NAMES`


def _pull(typed: Typed, place: int, slope: Slope) -> _Pull:
    product = _SlopeProduct(typed, place, slope)
    return _Pull(product if slope.needs or slope.formula() != 1 else None, product.dtype, product.needs)


@cache
def pulls_of(typed: Typed) -> list[_Pull | None] | None:
    """One for each operand, unless the result has no gradient."""
    if typed.output not in taping.DIFFERENTIABLE or not any(typed.op.slopes):
        return None
    return [_pull(typed, place, slope) if slope else None for place, slope in enumerate(typed.op.slopes)]


def pull_with_arrays(pull: _Pull, g: Array, saved: Sequence[Any]) -> Array:
    """The formula as operations on arrays, for a backward pass that may itself be differentiated."""
    assert pull.operation is not None
    named = {}
    for i, dtype in pull.needs:
        x = saved[i]
        if type(x) is not Array:
            x = filling.full(g._value.engine, (), dtype, x)
        named[_NAMES[i]] = as_dtype(x, dtype)
    return pull.operation.slope.times(_Arrays(), g, named)
