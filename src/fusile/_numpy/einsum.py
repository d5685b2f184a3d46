"""`einsum`. Operands are contracted two at a time, in NumPy's order, through matmul wherever it is one."""

from __future__ import annotations

import math
import re
import string
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fusile import _dtypes as dt
from fusile._core import arguments
from fusile._core.array import Array, window
from fusile._core.views import in_c_order
from fusile._fusion.graph import as_view
from fusile._fusion.layout import Shape
from fusile._numpy import assignment, creation, views
from fusile._numpy.contractions import summed_product
from fusile._numpy.dtypes import check_cast, result_type
from fusile._numpy.inspection import shape as shape_of

__all__ = ["einsum", "einsum_path"]

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_LETTERS = string.ascii_uppercase + string.ascii_lowercase

#: The axes under an ellipsis get labels of their own, counted from the right so that they broadcast.
_UNNAMED = "".join(chr(0x100 + i) for i in range(64))


class _Labelled(NamedTuple):
    array: Array
    labels: str

    def arranged(self, order: str) -> Array:
        """The array with an axis for each label of `order`: of length 1 for those that it lacks."""
        x = self.array.transpose([self.labels.index(label) for label in order if label in self.labels])
        return views.expand_dims(x, [axis for axis, label in enumerate(order) if label not in self.labels])


def einsum(
    *operands: Any, out: Array | None = None, dtype: Any = None, casting: str = "safe", optimize: Any = False
) -> Array:
    """Products and sums over labelled axes, as in `einsum("bij,bjk->bik", a, b)`.

    `optimize` orders the contractions as in NumPy, except that False and True both mean "greedy".
    """
    subscripts, values = _unpacked(operands)
    arrays = creation.operands("einsum", *values)
    inputs, output = _parsed(subscripts, arrays)
    extents = _extents(subscripts, inputs, arrays)
    dtype = result_type(*arrays) if dtype is None else dt.canonical(dtype)
    for x in arrays:
        check_cast("einsum", x.dtype, dtype, casting)

    terms = [
        _distinct(x.astype(dtype, copy=False), own, extents) for x, own in zip(arrays, inputs, strict=True)
    ]
    for group in _order(subscripts, tuple([x.shape for x in arrays]), _hashable(optimize)):
        product, *others = (terms[n] for n in group)
        terms = [term for n, term in enumerate(terms) if n not in group]
        while others:
            factor = others.pop(0)
            needed = output + "".join(term.labels for term in terms + others)
            product = _contracted(product, factor, needed, extents)
        terms.append(product)
    result = _summed(terms[0], output).arranged(output)
    if not output:
        result = result[()]
    elif len(arrays) > 1:
        result = in_c_order(result)
    return assignment.store_result("einsum", out, result)


def einsum_path(*operands: Any, optimize: Any = "greedy") -> tuple[list[Any], str]:
    """An order of contractions to pass as `einsum`'s `optimize`, and NumPy's report on it."""
    subscripts, values = _unpacked(operands)
    return _path(subscripts, [shape_of(x) for x in values], optimize)


def _path(subscripts: str, shapes: Sequence[Shape], optimize: Any) -> tuple[list[Any], str]:
    return np.einsum_path(subscripts, *[np.broadcast_to(False, each) for each in shapes], optimize=optimize)


def _hashable(optimize: Any) -> Any:
    return tuple(map(_hashable, optimize)) if isinstance(optimize, list | tuple) else optimize


@lru_cache(maxsize=1024)
def _order(subscripts: str, shapes: tuple[Shape, ...], optimize: Any) -> list[Sequence[int]]:
    """The positions of the terms that each step replaces by their product, which goes last."""
    if optimize in (None, False, True):
        optimize = "greedy"
    if isinstance(optimize, str):
        # Under its default limit on memory, NumPy leaves all terms to one loop, which Fusile does not have.
        optimize = optimize, arguments.MOST_ELEMENTS
    elif isinstance(optimize, tuple) and optimize[:1] == ("einsum_path",):
        optimize = list(optimize)
    steps = _path(subscripts, shapes, optimize)[0][1:]
    if sum(len(group) - 1 for group in steps) != len(shapes) - 1:
        raise ValueError(f"einsum: the path {steps} does not contract all {len(shapes)} operands")
    return steps


def _unpacked(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the arrays, also from the form `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    if len(operands) < 2:
        raise ValueError("einsum: needs subscripts and at least one array")
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]

    def spelled(labels: Sequence[Any]) -> str:
        if not all(label is ... or 0 <= label < len(_LETTERS) for label in labels):
            raise ValueError(f"einsum: the labels {labels} must lie from 0 to {len(_LETTERS) - 1}")
        return "".join("..." if label is ... else _LETTERS[label] for label in labels)

    inputs = ",".join(map(spelled, operands[1::2]))
    return f"{inputs}->{spelled(operands[-1])}" if len(operands) % 2 else inputs, operands[:-1:2]


def _parsed(subscripts: str, arrays: Sequence[Array]) -> tuple[list[str], str]:
    """One label for each axis of each operand and of the result."""
    left, arrow, output = subscripts.partition("->")
    written = left.split(",")
    if not all(_TERM.fullmatch(term) for term in (*written, output)):
        raise ValueError(f"einsum: each part of {subscripts!r} must be letters, with one '...' at most")
    if len(written) != len(arrays):
        raise ValueError(f"einsum: {subscripts!r} describes {len(written)} operands, not {len(arrays)}")
    inputs, widest = [], ""
    for term, x in zip(written, arrays, strict=True):
        count = x.ndim - len(term.replace("...", ""))
        if count < 0 or (count and "..." not in term):
            raise ValueError(f"einsum: {term!r} does not label the axes of shape {x.shape}")
        unnamed = _UNNAMED[:count][::-1]
        inputs.append(term.replace("...", unnamed))
        widest = max(widest, unnamed, key=len)
    if not arrow:
        return inputs, widest + "".join(label for label in _LETTERS if left.count(label) == 1)
    if widest and "..." not in output:
        raise ValueError(f"einsum: the result of {subscripts!r} needs a '...' for the unnamed axes")
    output = output.replace("...", widest)
    if len(set(output)) != len(output) or not set(output) <= set("".join(inputs)):
        raise ValueError(
            f"einsum: in {subscripts!r}, the result's labels must be distinct ones of the operands"
        )
    return inputs, output


def _extents(subscripts: str, inputs: Sequence[str], arrays: Sequence[Array]) -> dict[str, int]:
    """Each label's extent. An extent of 1 broadcasts between operands, but not within one."""
    extents: dict[str, int] = {}
    for labels, x in zip(inputs, arrays, strict=True):
        for label, extent in zip(labels, x.shape, strict=True):
            known = extents.get(label, 1)
            if extent != x.shape[labels.index(label)] or len({1, known, extent}) > 2:
                shapes = " and ".join(str(each.shape) for each in arrays)
                axes = repr(label) if label in _LETTERS else "'...'"
                raise ValueError(f"einsum: in {subscripts!r}, shapes {shapes} disagree about {axes}")
            extents[label] = extent if known == 1 else known
    return extents


def _distinct(x: Array, labels: str, extents: dict[str, int]) -> _Labelled:
    """A view with one axis for each label: the diagonal of repeated ones, and none for a broadcast one."""
    view = as_view(x._value)
    strides: dict[str, int] = {}
    for label, extent, stride in zip(labels, view.shape, view.strides, strict=True):
        if extent == extents[label]:
            strides[label] = strides.get(label, 0) + stride
    shape = tuple(extents[label] for label in strides)
    return _Labelled(window(x, shape, tuple(strides.values()), view.offset), "".join(strides))


def _summed(term: _Labelled, needed: str) -> _Labelled:
    x = term.array
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if axes:
        x = x.any(axes) if x.dtype is dt.bool_ else x.sum(axes, x.dtype)
    return _Labelled(x, "".join(label for label in term.labels if label in needed))


def _contracted(a: _Labelled, b: _Labelled, needed: str, extents: dict[str, int]) -> _Labelled:
    a, b = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    batch = "".join(label for label in a.labels if label in b.labels and label in needed)
    inner = "".join(label for label in a.labels if label not in needed)
    rows = "".join(label for label in a.labels if label not in b.labels)
    columns = "".join(label for label in b.labels if label not in a.labels)
    labels = batch + rows + columns
    if not (inner and rows and columns):  # no matrix product, so it fuses with what makes the operands
        x, y = a.arranged(labels + inner), b.arranged(labels + inner)
        return _Labelled(summed_product(x, y, range(len(labels), x.ndim)) if inner else x * y, labels)

    leading = [extents[label] for label in batch]
    m, k, n = (math.prod(extents[label] for label in group) for group in (rows, inner, columns))
    left = a.arranged(batch + rows + inner).reshape(*leading, m, k)
    right = b.arranged(batch + inner + columns).reshape(*leading, k, n)
    return _Labelled((left @ right).reshape([extents[label] for label in labels]), labels)
