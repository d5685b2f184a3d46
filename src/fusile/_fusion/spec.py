"""Separates a nest into what its kernel is compiled for, and what it is launched with.

A `Spec` holds no sizes: only the shortest strides, and how wide an access may be.
A schedule is handed the spec alone, so that a kernel is right for every nest with that spec.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from fusile._compiler.pointer import ACCESS_BYTES
from fusile._dtypes import DType
from fusile._fusion.layout import c_strides
from fusile._fusion.nest import Access, Nest, Output, Term
from fusile._fusion.operations import FOLD_LIMIT

#: A schedule loops over *axes*: runs of the nest's dimensions that it counts through with one number.
Axes = Sequence[Sequence[int]]


class Pattern(NamedTuple):
    """The part of an access that a kernel is compiled for."""

    buffer: int | None
    dtype: DType
    #: For each axis, a stride for each dimension, or a single one if the axis is walked evenly.
    #: None stands for a stride that is an argument.
    strides: tuple[tuple[int | None, ...], ...]
    like: int  #: the first access with the same strides, whose arithmetic this one shares
    has_offset: bool
    vector_axis: int  #: along which `vector_width` neighbours can be moved at once
    vector_width: int


class Spec(NamedTuple):
    terms: tuple[Term, ...]
    outputs: tuple[Output, ...]
    patterns: tuple[Pattern, ...]
    ranks: tuple[int, ...]  #: dimensions in each of the schedule's axes
    folds: tuple[int, ...]  #: extents of the further axes that are unrolled
    picks: int  #: axes after those
    wide: bool


class Geometry(NamedTuple):
    """The numbers that a launch supplies."""

    nest: Nest
    extents: list[list[int]]  #: by axis and dimension
    strides: list[list[list[int]]]  #: by access, axis and dimension
    slots: list[int]  #: by buffer
    sizes: Mapping[str, int]  #: what else the schedule has chosen

    def size(self, axis: int) -> int:
        return math.prod(self.extents[axis])


def strides_along(nest: Nest, access: Access, dims: Sequence[int]) -> list[int]:
    """One stride if the access walks `dims` evenly, so that no division is needed; else one for each."""
    strides = [access.strides[dim] for dim in dims]
    step = strides[-1] if strides else 0
    dense = c_strides(tuple(nest.extents[dim] for dim in dims))
    return [step] if strides == [step * unit for unit in dense] else strides


def _every_axis(nest: Nest, axes: Axes) -> Axes:
    return [*axes, *([dim] for dim in (*nest.folds, *nest.picks))]


def alignment(nest: Nest, access: Access, axes: Axes, axis: int) -> int:
    """How many neighbours along `axis` the access can move at once, at most an access's worth."""
    strides = [strides_along(nest, access, dims) for dims in _every_axis(nest, axes)]
    if strides[axis].pop() != 1:
        return 1
    return _common_power(ACCESS_BYTES // access.dtype.itemsize, access.offset, *chain(*strides))


def _common_power(power: int, *numbers: int) -> int:
    """The greatest power of two, up to that one, that divides the numbers. `math.gcd` would pin them."""
    for number in numbers:
        while number % power:
            power //= 2
    return power


def is_aligned(nest: Nest, access: Access, axes: Axes, axis: int, width: int) -> bool:
    if access.strides[axes[axis][-1]] != 1:
        return False
    return alignment(nest, access, axes, axis) >= min(width, ACCESS_BYTES // access.dtype.itemsize)


def separate(
    nest: Nest,
    axes: Axes,
    sizes: Mapping[str, int],
    packed_axis: int | tuple[int, ...] = 0,
    width: int = 1,
    unrolled: bool = False,
    reverses: bool = False,
) -> tuple[Spec, Geometry]:
    """`width` is how many neighbours along `packed_axis`, or each of several, the schedule takes together.

    A compiler that `reverses` whole vectors is told of a stride of -1 too.
    """
    every_axis = _every_axis(nest, axes)
    # Small matrices and `unrolled` rows have strides as fixed as their extents, worth folding into addresses.
    least, most = -1 if reverses else 0, FOLD_LIMIT if nest.folds or unrolled else 1
    slots: dict[int, int] = {}
    patterns, all_strides = [], []
    for access in nest.accesses:
        strides = [strides_along(nest, access, dims) for dims in every_axis]
        all_strides.append(strides)
        vectors = [
            (_common_power(alignment(nest, access, axes, axis), nest.extents[dim]), axis)
            for axis, dim in enumerate(nest.folds, start=len(axes))
        ]
        for axis in packed_axis if isinstance(packed_axis, tuple) else (packed_axis,):
            if width > 1 and is_aligned(nest, access, axes, axis, width):
                vectors = [(width, axis)]
        vector_width, vector_axis = max(vectors, default=(1, 0))
        pattern = Pattern(
            buffer=None if access.slot is None else slots.setdefault(access.slot, len(slots)),
            dtype=access.dtype,
            strides=tuple(
                tuple(stride if least <= stride <= most else None for stride in row) for row in strides
            ),
            like=all_strides.index(strides),
            has_offset=access.view is not None or access.offset != 0,
            vector_axis=vector_axis,
            vector_width=vector_width,
        )
        patterns.append(pattern)

    folds = tuple(nest.extents[dim] for dim in nest.folds)
    spec = Spec(
        tuple(nest.terms),
        tuple(nest.outputs),
        tuple(patterns),
        tuple(map(len, axes)),
        folds,
        len(nest.picks),
        nest.wide,
    )
    extents = [[nest.extents[dim] for dim in dims] for dims in every_axis]
    return spec, Geometry(nest, extents, all_strides, list(slots), sizes)
