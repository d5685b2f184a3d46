"""A sparse matrix as a list of entries, whatever its format. NumPy works on their places, on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import fusile as fs
from fusile._algorithms.sparse_rows import Integers
from fusile._core import transfer
from fusile._core.array import Array
from fusile._fusion.layout import Shape
from fusile._primitives import sparse
from fusile._primitives.sparse import Labels, labels


class SparseIndexError(IndexError, ValueError):
    """An index lies outside the matrix. SciPy's constructors raise `ValueError` for that."""


class Entries(NamedTuple):
    """Values at the same place add up."""

    values: Array
    rows: Labels
    columns: Labels

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.count, self.columns.count

    @property
    def T(self) -> Entries:
        return Entries(self.values, self.columns, self.rows)

    @property
    def places(self) -> Integers:
        """Where each lies in the dense matrix, in C order."""
        return np.ravel_multi_index((self.rows.numbers, self.columns.numbers), self.shape)

    def with_values(self, values: Array) -> Entries:
        return Entries(values, self.rows, self.columns)

    def merged(self) -> Entries:
        """One for each place, in C order."""
        places = self.places
        if (places[:-1] < places[1:]).all():
            return self
        order = np.argsort(places, kind="stable")  # which merges runs that are in order already
        is_first = np.append(True, np.diff(places[order]) > 0)
        firsts, slots = order[is_first], np.empty_like(order)
        slots[order] = np.cumsum(is_first) - 1
        values = sums(self.values, labels(slots, len(firsts)).ordered_as(order))
        return placed(values, self.rows.numbers[firsts], self.columns.numbers[firsts], self.shape)

    def chosen(self, which: Integers) -> Entries:
        rows, columns = self.rows.numbers[which], self.columns.numbers[which]
        return placed(picks(self.values, which), rows, columns, self.shape)

    def of_rows(self, wanted: Integers) -> Entries:
        """The matrix of those rows, which may repeat."""
        rows, which = members(self.rows, wanted)
        shape = len(wanted), self.shape[1]
        return placed(picks(self.values, which), rows, self.columns.numbers[which], shape)

    def times(self, other: Entries) -> Entries:
        """The matrix product. It has an entry for every pair of entries that meet."""
        left, right = members(other.rows, self.columns.numbers)
        values = picks(self.values, left) * picks(other.values, right)
        shape = self.shape[0], other.shape[1]
        return placed(values, self.rows.numbers[left], other.columns.numbers[right], shape)


def placed(values: Array, rows: Integers, columns: Integers, shape: Shape) -> Entries:
    """For indices that are known to be in range."""
    return Entries(values, labels(rows, shape[0]), labels(columns, shape[1]))


def joined(parts: Sequence[Entries], corners: Sequence[Shape], shape: Shape) -> Entries:
    """All the entries, with each part moved to its corner."""
    pairs = list(zip(parts, np.array(corners, np.int64), strict=True))
    rows = np.concatenate([part.rows.numbers + top for part, (top, _) in pairs])
    columns = np.concatenate([part.columns.numbers + left for part, (_, left) in pairs])
    return placed(fs.concat([part.values for part in parts]), rows, columns, shape)


def picks(values: Array, which: Integers) -> Array:
    return sparse.picked(values[:, None], labels(which, len(values)))[:, 0]


def sums(values: Array, by: Labels) -> Array:
    return sparse.summed(values[:, None], by)[:, 0]


def members(by: Labels, wanted: Integers) -> tuple[Integers, Integers]:
    """Each pair of a position in `wanted` and an entry that has the label there."""
    counts = np.diff(by.starts)[wanted]
    positions = np.repeat(np.arange(len(wanted)), counts)
    ranks = np.arange(len(positions)) + (by.starts[wanted] - (np.cumsum(counts) - counts))[positions]
    return positions, ranks if by.order is None else by.order.numbers[ranks]


def on_host(name: str, x: Any) -> Any:
    """What decides where the entries lie."""
    return (
        transfer.peek(x, f"{name}, which keeps its indices on the host,")
        if type(x) is Array
        else np.asarray(x)
    )


def indices(name: str, what: str, given: Any) -> Integers:
    found = on_host(name, given)
    is_whole = found.dtype.kind in "iub" or (found.dtype.kind == "f" and (found % 1 == 0).all())
    if found.ndim != 1 or not is_whole:
        raise ValueError(
            f"{name}: {what} must be a list of integers, not {found.dtype} of shape {found.shape}"
        )
    return found if found.dtype.kind == "i" else found.astype(np.int64)


def checked(name: str, what: str, given: Any, count: int | None) -> Labels:
    """With no count, the least that holds them."""
    found = indices(name, f"the {what} indices", given)
    if count is None and not found.size:
        raise ValueError(f"{name}: there is no entry to infer the shape from. Pass shape=.")
    least, most = (int(found.min()), int(found.max())) if found.size else (0, -1)
    count = most + 1 if count is None else count
    if least < 0 or most >= count:
        bad = least if least < 0 else most
        raise SparseIndexError(f"{name}: {what} index {bad} is out of range for {count} {what}s")
    return labels(found, count)
