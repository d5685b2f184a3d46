"""What a convolution computes, apart from its sizes. Recipes and plans are then free to serve many."""

from __future__ import annotations

from typing import NamedTuple

from fusile._fusion.layout import Shape
from fusile._primitives.windows import Sliding
from fusile._runtime.protocol import in_order


class Form(NamedTuple):
    unknown: str
    sliding: Sliding
    groups: int
    spare: Shape  #: the elements of the padded images beyond the last window

    def shape(self, a: Shape, b: Shape) -> Shape:
        """That of the unknown, from those of the other two."""
        if self.unknown == "output":
            return (a[0], b[0], *self.sliding.positions(a))
        if self.unknown == "filters":
            return (b[1], a[1] // self.groups, *self.sliding.size)
        return (b[0], a[1] * self.groups, *self.sliding.extents(b[2:], self.spare))

    def shapes(self, a: Shape, b: Shape) -> tuple[Shape, ...]:
        """All three, in the order of `ROLES`."""
        return in_order(self.unknown, a, b, self.shape(a, b))
