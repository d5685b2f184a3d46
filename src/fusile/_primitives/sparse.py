"""Sparse products, and the picks and sums by label that their derivatives need. All repeat bit for bit.

The entries of a sparse matrix have values, which are an array, and two sets of `Labels`, their rows and their
columns. Labels are constants on the host. They are checked when they are made, so kernels trust them.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from fusile import _dtypes as dt
from fusile._algorithms import sparse_rows
from fusile._algorithms.groups import position_type
from fusile._algorithms.sparse_rows import Extents, Integers, Level, Operands
from fusile._compiler import ops
from fusile._core import filling, taping, transfer, views
from fusile._core.array import Array, own
from fusile._core.elementwise import as_dtype
from fusile._core.primitive import Primitive, Result, Saved, bind, with_leading_axis
from fusile._fusion.procedures import procedure
from fusile._primitives import gather_scatter
from fusile._runtime import Engine, Memory, recorder


class Labels:
    """A number in `range(count)` for each entry, and what has been worked out from those numbers.

    They never change, and `labels` gives one object for equal ones. So `fs.jit` and trees compare them by
    identity, and a matrix that is made again finds its tables on the device.
    """

    def __init__(self, numbers: Integers, count: int, digest: bytes) -> None:
        self.numbers, self.count, self.digest = numbers, count, digest
        self._uploads: dict[Engine, Array] = {}
        self._plans: dict[Engine, tuple[Array, tuple[Level, ...]]] = {}
        self._reordered: WeakKeyDictionary[Labels, Labels] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def order(self) -> Labels | None:
        """The entries, stably sorted by label. None if they come that way."""
        if (self.numbers[:-1] <= self.numbers[1:]).all():
            return None
        return labels(np.argsort(self.numbers, kind="stable"), len(self))

    def ordered_as(self, order: Integers) -> Labels:
        """Spares `order` its sorting, for a caller that has done it."""
        if "order" not in vars(self) and (order[:-1] > order[1:]).any():
            self.order = labels(order, len(self))
        return self

    @cached_property
    def starts(self) -> Integers:
        """For each label, and then for `count`, how many entries have a smaller one."""
        return _frozen(np.append(0, np.cumsum(np.bincount(self.numbers, minlength=self.count))), len(self))

    def sorted_by(self, other: Labels) -> Labels:
        if other.order is None:
            return self
        if other not in self._reordered:
            self._reordered[other] = labels(self.numbers[other.order.numbers], self.count)
        return self._reordered[other]

    def on(self, engine: Engine) -> Array:
        if engine not in self._uploads:
            self._uploads[engine] = _upload(self.numbers, engine)
        return self._uploads[engine]

    def plan(self, engine: Engine) -> tuple[Array, tuple[Level, ...]]:
        if engine not in self._plans:
            table, levels = sparse_rows.plan(self.starts)
            self._plans[engine] = _upload(table, engine), levels
        return self._plans[engine]


_known: WeakValueDictionary[bytes, Labels] = WeakValueDictionary()


def labels(numbers: Integers, count: int) -> Labels:
    """The numbers are in `range(count)`, and are copied."""
    numbers = _frozen(numbers, count)
    hashed = hashlib.sha256(int(count).to_bytes(8))
    hashed.update(numbers.data)
    return _known.setdefault(hashed.digest(), Labels(numbers, int(count), hashed.digest()))


def _frozen(numbers: Integers, most: int) -> Integers:
    """NumPy lets nobody make an array writable whose memory is a `bytes`."""
    dtype = position_type(most)
    return np.frombuffer(numbers.astype(dtype, copy=False).tobytes(), dtype)


def _upload(numbers: Integers, engine: Engine) -> Array:
    with recorder.recording(None):  # it outlasts a recording
        return transfer.upload(numbers, engine)


def picked(x: Array, by: Labels) -> Array:
    """`x[..., by, :]`."""
    return bind(_pick, x, by=by)


def summed(x: Array, by: Labels) -> Array:
    """The sums of the rows of `x` that have each label: the transpose of `picked`."""
    return as_dtype(bind(_sum, x, rows=by, columns=by.order), x.dtype)


def by_rows(values: Array, rows: Labels, columns: Labels) -> tuple[Array, Labels, Labels]:
    """The same entries, in the order of their rows."""
    if rows.order is None:
        return values, rows, columns
    return picked(values[..., None], rows.order)[..., 0], rows.sorted_by(rows), columns.sorted_by(rows)


def product(values: Array, rows: Labels, columns: Labels, x: Array) -> Array:
    """For values (..., entries) and `x` (..., columns, width), whose leading axes are the same."""
    values, rows, columns = by_rows(values, rows, columns)
    return as_dtype(
        bind(_product, x, values, rows=rows, columns=columns), ops.result_type(values.dtype, x.dtype)
    )


# Lowering


def _infer_pick(x: Array, by: Labels) -> Result:
    return Result((*x.shape[:-2], len(by), x.shape[-1]), x.dtype)


def _lower_pick(result: Result, x: Array, by: Labels) -> Array:
    return gather_scatter.take(taping.untracked(x), by.on(x._value.engine), x.ndim - 2)


def _infer(x: Array, *values: Array, rows: Labels, columns: Labels | None) -> Result:
    dtype = ops.result_type(*[each.dtype for each in (x, *values)])
    return Result((*x.shape[:-2], rows.count, x.shape[-1]), dt.widened(dtype))


def _lower(result: Result, x: Array, *values: Array, rows: Labels, columns: Labels | None) -> Array:
    engine = x._value.engine
    if not len(rows):
        return filling.full(engine, result.shape, result.dtype, 0)
    table, levels = rows.plan(engine)
    operands = [table, x, *([] if columns is None else [columns.on(engine)]), *values]
    dtypes = Operands(result.dtype, *[each.dtype for each in operands])
    extents = Extents(math.prod(x.shape[:-2]), rows.count, len(rows), *x.shape[-2:])
    (node,) = procedure(_launch, [each._value for each in operands], [result], dtypes, extents, levels)
    return own(node)


def _launch(engine: Engine, *arguments: Any) -> list[Memory]:
    *places, dtypes, extents, levels = arguments
    return [sparse_rows.sum_rows(engine, [place.memory for place in places], dtypes, extents, levels)]


def _pull_product(
    g: Array, wanted: Sequence[bool], saved: Saved, rows: Labels, columns: Labels
) -> list[Array | None]:
    x, values = saved.operands
    return [
        product(values, columns, rows, g) if wanted[0] else None,
        (picked(g, rows) * picked(x, columns)).sum(-1) if wanted[1] else None,
    ]


def _batch(primitive: Primitive, mapped: Sequence[bool], x: Array, *values: Array, **params: Any) -> Array:
    if not values or mapped[1]:
        return with_leading_axis(primitive, mapped, x, *values, **params)
    # Members that share the matrix become further columns, so that it is read once.
    (size, *others, width), last = x.shape, x.ndim - 2
    y = bind(primitive, views.moved(x, [0], [last]).reshape(*others, size * width), *values, **params)
    return views.moved(y.reshape(*y.shape[:-1], size, width), [last], [0])


_pick = Primitive("sparse pick", _infer_pick, _lower_pick, lambda g, wanted, saved, by: [summed(g, by)])
_sum = Primitive(
    "sparse sum", _infer, _lower, lambda g, wanted, saved, rows, columns: [picked(g, rows)], batch=_batch
)
_product = Primitive("sparse product", _infer, _lower, _pull_product, ("other",), batch=_batch)
