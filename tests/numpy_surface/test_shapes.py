"""Joining, splitting, rearranging, padding, diagonals and grids, line by line against NumPy."""

import numpy as np
import pytest
from parity import agrees, refuses

import fusile as fs

test_stacking = agrees("""
    np.atleast_1d(1.5, v), np.atleast_2d(v), np.atleast_3d(v), np.atleast_3d(m), np.atleast_3d(c)
    np.hstack([v, u, 2]), np.hstack((m, i)), np.vstack([v, w]), np.dstack([m, m]), np.column_stack([v, w])
    np.concatenate([m, f], axis=1), np.append(v, [1, 2]), np.append(m, m[:1], axis=0)
    np.block([[m, m[:, :2]], [v]]), np.block([1, u]), np.block(s)
    np.split(m, 2), np.split(v, [2, 5, 9]), np.array_split(v, 3), np.split(v, k[1:3]), np.unstack(m, axis=1)
    np.hsplit(m, [1]), np.hsplit(v, 7), np.vsplit(m, 2), np.dsplit(c, [3])
    np.split(v, [3])[1][0] = 9; v
""")

test_rearranging = agrees("""
    np.roll(v, 2), np.roll(v, -9), np.roll(v, 0), np.roll(e, 1, 0)
    np.roll(m, 3), np.roll(m, (1, -2), (0, 1))
    np.roll(m, 1, (0, 1)), np.roll(m, (1, 2), 1), np.roll(m.T, 1, 0)
    np.roll(c[1:], 2, 1), np.roll(z[::2], 1), np.roll(b, -1, 1)
    np.roll(f.astype('f2'), 5, -1), np.roll(v[0], 1)
    y = np.roll(v, 1); v[0] = 5; y
    v[...] = np.roll(v, 1) + np.roll(v, -1); long += np.roll(long, 1); m[...] = np.roll(m, 1, 0); v, long, m
    np.tile(u, 2), np.tile(u, (2, 2)), np.tile(m, 2), np.tile(m, (2, 1, 0)), np.resize(v, (3, 4))
    np.fliplr(m), np.flipud(m), [np.rot90(m, n) for n in range(-1, 4)], np.rot90(c, 1, (2, 0))
    np.rollaxis(c, 2), np.rollaxis(c, 0, 3), np.ascontiguousarray(m.T).strides
    np.lib.stride_tricks.sliding_window_view(v, 3).mean(-1)
    np.lib.stride_tricks.sliding_window_view(m, (2, 3))
    np.lib.stride_tricks.sliding_window_view(m, (2, 2), axis=(1, 1))
    np.lib.stride_tricks.as_strided(v[1:], (2, 3), (16, 8))
""")

test_padding = agrees("""
    np.pad(v, 2), np.pad(m, ((1, 0), (2, 3)), constant_values=7), np.pad(e, 1), np.pad(m, 0, "edge")
    np.pad(i, (1, 2), constant_values=((1, 2), (3, 4)))
    [np.pad(m, ((1, 2), (3, 0)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")]
    [np.pad(u, (7, 8), mode) for mode in ("wrap", "reflect", "symmetric")], np.pad(u[:1], 2, "reflect")
    [np.pad(u, (7, 8), mode, reflect_type="odd") for mode in ("reflect", "symmetric")]
    np.pad(m, 2, "linear_ramp", end_values=(1, -1)), np.pad(k, 3, "linear_ramp")
    np.pad(m, 1, "maximum"), np.pad(v, 2, "minimum", stat_length=(2, 3)), np.pad(k, 1, "mean")
""")

test_matrices = agrees("""
    np.tril(m), np.triu(m, 1), np.tril(c, -1), np.triu(b), np.tril(u), np.triu(h)
    np.identity(3), np.eye(2, M=3), np.tri(3, 4, -1), np.tri(2, dtype=int)
    np.diag(u), np.diag(u, -2), np.diag(m, 1), np.diag(m, 9), np.diagflat(s[:2, :2], 1)
    np.diagonal(c, -1, 2, 1), m.diagonal(), np.trace(i), c.trace(1, 1, 2)
    np.fill_diagonal(m, 0); np.fill_diagonal(s, [1, 2]); m, s, np.diag_indices_from(s)
""")

test_grids = agrees("""
    np.meshgrid(u, k), np.meshgrid(u, v, k, indexing="ij"), np.meshgrid(u, v, sparse=True), np.meshgrid(u)
    x, y = np.meshgrid(u, v); x[0, 0] = 1; x, u
    np.mgrid[0:3, 0:1:4j], np.mgrid[:4], np.mgrid[-1:1:0.5], np.mgrid[:2, 1:3], np.ogrid[0:2, 0:1:3j]
    np.indices((2, 3)), np.indices((2, 3), sparse=True), np.fromfunction(lambda x, y: x * y, (2, 3))
    np.logspace(0, 2, 5), np.logspace(1, 3, 4, False, 2), np.logspace(0, 1, 3, base=[2, 3], axis=1)
    np.geomspace(1, 1000, 4), np.geomspace(-8, -1, 3, endpoint=False), np.geomspace(1j, 16j, 3)
    np.r_[1:4, 0, u], np.r_[0:1:3j], np.r_[f[0], 1.5], np.c_[v, w], np.c_[m, m[:, 0]], np.ix_(k, [0, 1])
    np.linspace(start=0, stop=1, num=3), np.arange(start=1, stop=4)
""")

test_bad_input = refuses("""
    np.split(v, 2)
    np.array_split(v, 0)
    np.vsplit(v, 1)
    np.vstack([v, u])
    np.block([[v], v])
    np.block((v, v))
    np.roll(m, (1, 2, 3), (0, 1))
    np.roll(m, 1, 2)
    np.tile(v, -1)
    np.fliplr(v)
    np.rot90(m, 1, (0, 0))
    np.lib.stride_tricks.sliding_window_view(v, 8)
    np.lib.stride_tricks.sliding_window_view(v, 2)[0] = 1; v
    np.pad(v, -1)
    np.pad(v, 1.5)
    np.pad(v, (1, 2, 3))
    np.pad(v, 1, "edge", constant_values=1)
    np.pad(v, 1, "mirror")
    np.pad(e, 1, "edge")
    np.diag(c)
    np.diagonal(v)
    np.diagonal(m)[0] = 1; m
    np.meshgrid(v, indexing="yx")
    np.geomspace(0, 1)
    np.ix_(m)
""")


@pytest.mark.parametrize(
    "source",
    [
        "fs.repeat(x, [2**62] * 4)",
        "fs.repeat(x, fs.asarray([2**62, 2**62, 2**62, 2**62 + 3]))",
        "fs.repeat(x, fs.asarray([2**64 - 1, 2, 1, 1], fs.uint64))",
        "fs.repeat(x, 2**62)",
        "fs.tile(x, (2**32, 2**32))",
        "fs.pad(x, 2**63 - 1, 'wrap')",
        "fs.pad(x, 2**50, 'reflect')",
        "fs.zeros((2**32, 2**32))",
        "fs.kron(*[fs.broadcast_to(x[0], 2**32)] * 2)",
        "fs.concat([fs.broadcast_to(x[0], 2**62)] * 4)",
        "fs.arange(2**63 - 2, 2**63 + 2)",
        "fs.arange(0, 2**64, 2**62)",
        "fs.bincount(fs.asarray([2**63 - 1]))",
    ],
)
def test_sizes_do_not_wrap(device, source):
    with pytest.raises((ValueError, OverflowError, MemoryError), match=r"too big|not fit|largest"):
        eval(source, {"fs": fs, "x": fs.arange(4.0)})


@pytest.mark.parametrize("name", ["tril_indices", "triu_indices"])
def test_the_indices_of_a_triangle_read_nothing_back(device, name):
    ours, theirs = getattr(fs, name), getattr(np, name)
    for n, m in (0, 3), (3, 0), (1, None), (5, None), (3, 7), (7, 3):
        for k in -9, -2, 0, 1, 6, 2**40, 2**63 - 3, 2**63 - 1:
            with fs.forbid_transfers():
                found = ours(n, k, m)
            np.testing.assert_array_equal(fs.to_numpy(found), theirs(n, k, m), strict=True)
    host = np.arange(16, dtype=np.float32).reshape(4, 4)
    picked = fs.jit(lambda x: x[ours(4, 1)])
    for scale in range(3):
        assert picked(fs.asarray(scale * host)).tolist() == (scale * host)[theirs(4, 1)].tolist()
