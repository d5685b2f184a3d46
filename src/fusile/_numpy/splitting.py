"""Cutting an array into views along an axis."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from fusile._core import arguments
from fusile._core.array import Array
from fusile._numpy import creation, views
from fusile._numpy.views import along

__all__ = ["array_split", "dsplit", "hsplit", "split", "unstack", "vsplit"]


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The views of `x` at each position along `axis`."""
    return tuple(views.moveaxis(creation.operand("unstack", x), axis, 0))


def _split(
    name: str, ary: Any, cuts: Any, axis: int, *, evenly: bool = True, least_axes: int = 0
) -> list[Array]:
    x = creation.operand(name, ary)
    if x.ndim < least_axes:
        raise ValueError(f"{name}: needs {least_axes} or more axes, got shape {x.shape}")
    axis = arguments.as_axis(name, axis, x.ndim)
    extent = x.shape[axis]
    cuts = cuts.tolist() if hasattr(cuts, "tolist") else cuts
    if isinstance(cuts, Iterable):
        edges = [0, *map(operator.index, cuts), extent]
    else:
        count = int(cuts)
        if count <= 0:
            raise ValueError(f"{name}: the number of parts must be positive, not {count}")
        length, longer = divmod(extent, count)
        if evenly and longer:
            raise ValueError(f"{name}: {extent} elements make no {count} equal parts. Use array_split.")
        edges = [i * length + min(i, longer) for i in range(count + 1)]
    return [along(x, axis, slice(*bounds)) for bounds in itertools.pairwise(edges)]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Views of `ary`, cut into a number of equal parts or before each of some indices."""
    return _split("split", ary, indices_or_sections, axis)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Like `split`, but the first parts may be one longer than the rest."""
    return _split("array_split", ary, indices_or_sections, axis, evenly=False)


def hsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the second axis, or the only one."""
    x = creation.operand("hsplit", ary)
    return _split("hsplit", x, indices_or_sections, int(x.ndim > 1), least_axes=1)


def vsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the first of two or more axes."""
    return _split("vsplit", ary, indices_or_sections, 0, least_axes=2)


def dsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the third axis."""
    return _split("dsplit", ary, indices_or_sections, 2, least_axes=3)
