"""Sparse arrays from diagonals and from other arrays. With no `format` they are CSR."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

import fusile as fs
from fusile._core import arguments
from fusile._core.array import Array
from fusile._numpy import creation
from fusile.scipy.sparse._arrays import entries_of, is_any_sparse, made, sparray
from fusile.scipy.sparse._entries import Entries, joined, placed
from fusile.scipy.sparse._reading import as_shape

__all__ = ["block_array", "bmat", "diags", "diags_array", "eye", "eye_array", "hstack", "identity"]
__all__ += ["kron", "kronsum", "vstack"]


def _formatted(entries: Entries, format: str | None, is_matrix: bool) -> Any:
    return made("coo", is_matrix, entries).asformat(format or "csr")


def _are_matrices(*operands: Any) -> bool:
    """One sparse array among the operands, SciPy's too, makes the result an array."""
    return not any(base.__name__ == sparray.__name__ for x in operands for base in type(x).__mro__)


def eye_array(
    m: int, n: int | None = None, *, k: int = 0, dtype: Any = float, format: str | None = None
) -> Any:
    """Ones along the `k`-th diagonal."""
    return _formatted(_eye(m, n, k, dtype), format, False)


def eye(m: int, n: int | None = None, k: int = 0, dtype: Any = float, format: str | None = None) -> Any:
    """`eye_array` as a matrix."""
    return _formatted(_eye(m, n, k, dtype), format, True)


def identity(n: int, dtype: Any = "d", format: str | None = None) -> Any:
    """The identity matrix."""
    return eye(n, dtype=dtype, format=format)


def _eye(m: int, n: int | None, k: int, dtype: Any) -> Entries:
    height, width = as_shape("eye", (m, m if n is None else n))
    rows = np.arange(max(-k, 0), min(height, width - k))
    return placed(fs.ones(len(rows), dtype), rows, rows + k, (height, width))


def diags_array(
    diagonals: Any, /, *, offsets: Any = 0, shape: Any = None, format: str | None = None, dtype: Any = None
) -> Any:
    """From one diagonal or a sequence of them. A single number fills its diagonal, if there is a `shape`."""
    return _formatted(_diagonals(diagonals, offsets, shape, dtype), format, False)


def diags(
    diagonals: Any, offsets: Any = 0, shape: Any = None, format: str | None = None, dtype: Any = None
) -> Any:
    """`diags_array` as a matrix."""
    return _formatted(_diagonals(diagonals, offsets, shape, dtype), format, True)


def _diagonals(diagonals: Any, offsets: Any, shape: Any, dtype: Any) -> Entries:
    listed, shifts = (
        list(diagonals) if np.ndim(offsets) else [diagonals],
        arguments.integers("diags", offsets),
    )
    if not listed or len(listed) != len(shifts) or len(set(shifts)) < len(shifts):
        raise ValueError(f"diags: {len(listed)} diagonals need as many different offsets, unlike {shifts}")
    xp: Any = fs if any(type(leaf) is Array for leaf in fs.tree.leaves(listed)) else np
    lines = [xp.atleast_1d(x) for x in (creation.operands("diags", *listed) if xp is fs else listed)]
    height, width = as_shape("diags", (len(lines[0]) + abs(shifts[0]),) * 2 if shape is None else shape)
    parts, rows = [], []
    for line, k in zip(lines, shifts, strict=True):
        length = min(height + min(k, 0), width - max(k, 0))
        if line.ndim > 1 or length < 0 or (len(line) < length and len(line) != 1):
            raise ValueError(
                f"diags: shape {line.shape} does not fit diagonal {k} of shape {(height, width)}"
            )
        parts.append(xp.broadcast_to(line[:length], (length,)))
        rows.append(np.arange(length) + max(-k, 0))
    values, row = xp.concatenate(parts), np.concatenate(rows)
    column = row + np.repeat(shifts, list(map(len, rows)))
    if xp is np:
        values, row, column = (x[values != 0] for x in (values, row, column))
    if dtype is None and values.dtype.kind in "biu":
        dtype = float
    return placed(fs.asarray(values, dtype), row, column, (height, width))


def kron(A: Any, B: Any, format: str | None = None) -> Any:
    """The Kronecker product."""
    return _formatted(_kron(*_operands(A, B)), format, _are_matrices(A, B))


def kronsum(A: Any, B: Any, format: str | None = None) -> Any:
    """`kron(I, A) + kron(B, I)`, for square matrices."""
    a, b = _operands(A, B)
    if any(height != width for height, width in (a.shape, b.shape)):
        raise ValueError(f"kronsum: the matrices must be square, unlike {a.shape} and {b.shape}")
    with fs.default_device(a.values.device):
        parts = _kron(_eye(*b.shape, 0, bool), a), _kron(b, _eye(*a.shape, 0, bool))
    return _formatted(joined(parts, [(0, 0)] * 2, parts[0].shape).merged(), format, _are_matrices(A, B))


def _kron(a: Entries, b: Entries) -> Entries:
    rows, columns = (
        np.add.outer(outer.numbers.astype(np.int64) * inner.count, inner.numbers).ravel()
        for outer, inner in [(a.rows, b.rows), (a.columns, b.columns)]
    )
    shape = a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]
    return placed(fs.outer(a.values, b.values).reshape(-1), rows, columns, shape)


def _operands(*matrices: Any) -> list[Entries]:
    """Those that are on the host go where the others are."""
    engine = creation.engine_among(
        [x.data if is_any_sparse(x) and hasattr(x, "device") else x for x in matrices]
    )
    with fs.default_device(engine.device if engine else fs.device(None)):
        return [entries_of(x) for x in matrices]


def block_array(blocks: Any, *, format: str | None = None, dtype: Any = None) -> Any:
    """From rows of blocks, where None stands for zeros."""
    return _blocks(blocks, format, dtype, may_be_matrix=False)


def bmat(blocks: Any, format: str | None = None, dtype: Any = None) -> Any:
    """`block_array`, as a matrix unless a block is a sparse array."""
    return _blocks(blocks, format, dtype, may_be_matrix=True)


def hstack(blocks: Any, format: str | None = None, dtype: Any = None) -> Any:
    """Side by side."""
    return bmat([blocks], format, dtype)


def vstack(blocks: Any, format: str | None = None, dtype: Any = None) -> Any:
    """One above another."""
    return bmat([[block] for block in blocks], format, dtype)


def _blocks(blocks: Any, format: str | None, dtype: Any, may_be_matrix: bool) -> Any:
    grid = [list(row) for row in blocks]
    given = {(i, j): x for i, row in enumerate(grid) for j, x in enumerate(row) if x is not None}
    if not given or len(set(map(len, grid))) > 1:
        raise ValueError("the blocks must be rows of one length, and not all None")
    parts = dict(zip(given, _operands(*given.values()), strict=True))
    heights, widths = ({at[axis]: part.shape[axis] for at, part in parts.items()} for axis in (0, 1))
    for (i, j), part in parts.items():
        if part.shape != (heights[i], widths[j]):
            raise ValueError(
                f"block {i, j} has shape {part.shape}, where others leave {heights[i], widths[j]}"
            )
    tops = [0, *itertools.accumulate(heights.get(i, 0) for i in range(len(grid)))]
    lefts = [0, *itertools.accumulate(widths.get(j, 0) for j in range(len(grid[0])))]
    whole = joined(list(parts.values()), [(tops[i], lefts[j]) for i, j in parts], (tops[-1], lefts[-1]))
    whole = whole.with_values(fs.asarray(whole.values, dtype))
    return _formatted(whole, format, may_be_matrix and _are_matrices(*given.values()))
