"""Joining arrays along an axis, and cutting them into views along one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import arguments
from fusile._core.array import Array
from fusile._dtypes import DType
from fusile._numpy import assignment, creation, views
from fusile._numpy.dtypes import check_cast
from fusile._numpy.views import along, with_rank
from fusile._primitives import concat as primitive

__all__ = [
    "append", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "block", "column_stack", "concat",
    "dsplit", "dstack", "hsplit", "hstack", "split", "stack", "unstack", "vsplit", "vstack",
]  # fmt: skip


def _parts(name: str, arrays: Iterable[Any]) -> list[Array]:
    parts = creation.operands(name, *arrays)
    if not parts:
        raise ValueError(f"{name}: there are no arrays to join")
    return parts


def concat(
    arrays: Iterable[Any],
    /,
    axis: int | None = 0,
    out: Array | None = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Array:
    """The arrays joined along an existing axis, or flattened and joined if `axis` is None."""
    parts = _parts("concat", arrays)
    if axis is None:
        parts, axis = [views.ravel(part) for part in parts], 0
    if not parts[0].shape:
        raise ValueError("concat: 0-d arrays have no axis to join along. Use stack.")
    joined = primitive.concat(
        parts, arguments.as_axis("concat", axis, parts[0].ndim), _dtype(parts, dtype, out, casting)
    )
    return assignment.store_result("concat", out, joined)


def stack(
    arrays: Iterable[Any],
    /,
    axis: int = 0,
    out: Array | None = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Array:
    """Arrays of one shape, joined along a new axis."""
    parts = _parts("stack", arrays)
    joined = primitive.stack(
        parts, arguments.as_axis("stack", axis, parts[0].ndim + 1), _dtype(parts, dtype, out, casting)
    )
    return assignment.store_result("stack", out, joined)


def _dtype(parts: list[Array], asked: Any, out: Array | None, casting: str) -> DType | None:
    if asked is None and casting == "same_kind":
        return None
    given = {part.dtype for part in parts}
    dtype = (
        dt.canonical(asked) if asked is not None else ops.result_type(*given) if out is None else out.dtype
    )
    for each in given:
        check_cast("concat", each, dtype, casting)
    return dtype


def hstack(tup: Iterable[Any], *, dtype: Any = None, casting: str = "same_kind") -> Array:
    """The arrays side by side: along the second axis, or the only one."""
    parts = [with_rank(x, 1) for x in creation.operands("hstack", *tup)]
    return concat(parts, 0 if parts and parts[0].ndim == 1 else 1, dtype=dtype, casting=casting)


def vstack(tup: Iterable[Any], *, dtype: Any = None, casting: str = "same_kind") -> Array:
    """The arrays one below the other. Vectors become rows."""
    return concat([with_rank(x, 2) for x in creation.operands("vstack", *tup)], dtype=dtype, casting=casting)


def dstack(tup: Iterable[Any]) -> Array:
    """The arrays joined along the third axis."""
    return concat([_with_depth(x) for x in creation.operands("dstack", *tup)], 2)


def column_stack(tup: Iterable[Any]) -> Array:
    """The arrays side by side. Vectors become columns."""
    return concat(
        [x if x.ndim > 1 else with_rank(x, 2).T for x in creation.operands("column_stack", *tup)], 1
    )


def append(arr: Any, values: Any, axis: int | None = None) -> Array:
    """A new array with `values` after `arr`. With no `axis`, both are flattened."""
    return concat([arr, values], axis)


def block(arrays: Any) -> Array:
    """One array from nested lists of blocks. The innermost lists are joined along the last axis."""
    depths, leaves = zip(*_blocks(arrays, 0), strict=True)
    if len(set(depths)) > 1:
        raise ValueError(f"block: the lists are nested to different depths, {sorted(set(depths))}")
    found = creation.operands("block", *leaves)
    ndim = max(depths[0], *[x.ndim for x in found])
    parts = (with_rank(x, ndim) for x in found)

    def joined(item: Any, axis: int) -> Array:
        return concat([joined(each, axis + 1) for each in item], axis) if axis else next(parts)

    return joined(arrays, -depths[0]) if depths[0] else found[0].copy()


def _blocks(item: Any, depth: int) -> list[tuple[int, Any]]:
    if isinstance(item, tuple):
        raise TypeError("block: arrange the blocks in lists, not in tuples")
    if not isinstance(item, list):
        return [(depth, item)]
    if not item:
        raise ValueError("block: a list of blocks is empty")
    return [pair for each in item for pair in _blocks(each, depth + 1)]


def atleast_1d(*arys: Any) -> Any:
    """Each argument as an array of one axis or more. Several come back as a tuple."""
    return _one_or_all([with_rank(creation.operand("atleast_1d", x), 1) for x in arys])


def atleast_2d(*arys: Any) -> Any:
    """Each argument as an array of two axes or more. A vector becomes a row."""
    return _one_or_all([with_rank(creation.operand("atleast_2d", x), 2) for x in arys])


def atleast_3d(*arys: Any) -> Any:
    """Each argument with three axes or more: (n,) becomes (1, n, 1), and (m, n) becomes (m, n, 1)."""
    return _one_or_all([_with_depth(creation.operand("atleast_3d", x)) for x in arys])


def _with_depth(x: Array) -> Array:
    return x if x.ndim >= 3 else with_rank(x, 2)[..., None]


def _one_or_all(arrays: list[Array]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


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
