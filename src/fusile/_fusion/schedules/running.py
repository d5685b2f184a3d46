"""The running state of a reduction, in a work-item's registers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import Emitter, Point


class Running:
    def __init__(self, emitter: Emitter, reduction: int, name: str = "total") -> None:
        self._emitter, self._builder = emitter, emitter.builder
        _, _, self.reducer, self.operands = emitter.spec.terms[reduction]
        self.state = [emitter.builder.variable(value, name=name) for value in emitter.identity(reduction)]

    def add(self, elements: Iterable[Sequence[Scalar]], wanted: Scalar | None = None) -> None:
        """Merges in the values of the operands at some points, unless `wanted` is false."""
        b = self._builder
        merged: Sequence[Scalar] = self.state
        for element in elements:
            merged = self.reducer.merge(b, merged, element)
        for variable, value in zip(self.state, merged, strict=True):
            variable.set(value if wanted is None else b.select(wanted, value, variable))

    def visit(self, points: Iterable[Point]) -> None:
        """`add`, which computes the operands itself, and so need not round the terms of a matrix product."""
        merged = self._emitter.merged(self.reducer, self.operands, self.state, points)
        for variable, value in zip(self.state, merged, strict=True):
            variable.set(value)

    def extend(self, elements: Iterable[Sequence[Scalar]]) -> None:
        """`add`, for points whose indices rise from the state's own."""
        for element in elements:
            merged = self.reducer.extend(self._builder, self.state, element)
            for variable, value in zip(self.state, merged, strict=True):
                variable.set(value)
