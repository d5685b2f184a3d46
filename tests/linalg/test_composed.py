"""The functions of `linalg` that are written with other array operations, against NumPy's."""

import numpy as np
import pytest
from linalg_rig import assert_close, positive_definite, sample, well_conditioned

import fusile as fs
from fusile import linalg

TALL, SQUARE, STACK = sample((5, 3)), well_conditioned((3, 3)), sample((2, 3, 4))
VECTOR, COMPLEX = sample((5,)), sample((5, 3), np.complex64)
LOW_RANK = TALL[:, :2] @ sample((2, 4))
INTEGERS = np.arange(9).reshape(3, 3)
INF = np.inf

CASES = [
    *[("norm", (VECTOR, order), {}) for order in (None, 0, 1, 2, 3, -1, INF, -INF)],
    *[("norm", (TALL, order), {}) for order in (None, "fro", "nuc", 1, -1, 2, -2, INF, -INF)],
    ("norm", (STACK,), {}),
    ("norm", (STACK, 1, (2, 0), True), {}),
    ("norm", (COMPLEX, None, 1), {}),
    ("norm", (INTEGERS,), {}),
    ("norm", (np.zeros((2, 0)), INF, 1), {}),
    ("vector_norm", (STACK,), {"axis": (0, 2), "ord": 1, "keepdims": True}),
    ("matrix_norm", (STACK,), {"ord": "nuc", "keepdims": True}),
    *[("cond", (SQUARE, p), {}) for p in (None, -2, 1, "fro")],
    ("cond", (np.ones((2, 2)), 1), {}),
    ("cond", (np.array([[np.nan, 1], [1, 1]]), 1), {}),
    ("matrix_rank", (LOW_RANK,), {}),
    ("matrix_rank", (STACK, np.array([0.1, 1.5])), {}),
    ("matrix_rank", (STACK,), {"rtol": 0.5}),
    ("pinv", (LOW_RANK, 1e-10), {}),
    ("pinv", (COMPLEX,), {"rtol": None}),
    ("pinv", (np.tril(SQUARE + SQUARE.T),), {"hermitian": True}),
    ("lstsq", (TALL, VECTOR), {}),
    ("lstsq", (LOW_RANK, TALL), {}),
    ("lstsq", (TALL.T, SQUARE), {}),
    ("cholesky", (np.triu(positive_definite((3, 3), np.complex128)),), {"upper": True}),
    ("eigvalsh", (SQUARE, "U"), {}),
    ("tensorinv", (well_conditioned((6, 6)).reshape(2, 3, 6),), {}),
    ("tensorsolve", (well_conditioned((6, 6)).reshape(6, 2, 3), sample((2, 3)), (0,)), {}),
    *[("matrix_power", (SQUARE, n), {}) for n in (0, 1, 6, -3)],
    ("matrix_power", (INTEGERS, 3), {}),
    ("multi_dot", ([VECTOR, TALL, SQUARE, TALL.T, VECTOR],), {}),
    ("multi_dot", ([TALL, SQUARE, SQUARE],), {}),
    ("cross", (TALL, SQUARE[0]), {}),
    ("outer", (VECTOR, SQUARE[0]), {}),
    ("diagonal", (STACK,), {"offset": 1}),
    ("trace", (STACK,), {"offset": -1}),
    ("vecdot", (COMPLEX, COMPLEX), {"axis": 0}),
    ("tensordot", (TALL, SQUARE), {"axes": 1}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), CASES, ids=[case[0] for case in CASES])
def test_values(library_device, name, args, kwargs):
    results = (fs.tree.leaves(getattr(module, name)(*args, **kwargs)) for module in (linalg, np.linalg))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


ERRORS = [
    ("inv", (TALL,)),
    ("inv", (SQUARE.astype(np.float16),)),
    ("det", (VECTOR,)),
    ("svd", (VECTOR,)),
    ("qr", (TALL, "thin")),
    ("eigh", (SQUARE, "X")),
    ("solve", (SQUARE, VECTOR)),
    ("solve", (sample((2, 3, 3)), sample((4, 3, 1)))),
    ("lstsq", (SQUARE, VECTOR)),
    ("norm", (STACK, 2)),
    ("norm", (VECTOR, "fro")),
    ("norm", (TALL, 3)),
    ("norm", (TALL, None, 2)),
    ("cond", (np.zeros((0, 0)),)),
    ("matrix_power", (SQUARE, 0.5)),
    ("matrix_power", (TALL, 2)),
    ("multi_dot", ([TALL],)),
    ("outer", (TALL, VECTOR)),
    ("cross", (VECTOR, VECTOR)),
]


@pytest.mark.parametrize(("name", "args"), ERRORS, ids=[case[0] for case in ERRORS])
def test_errors_have_numpys_type(device, name, args):
    with pytest.raises(Exception) as expected:
        getattr(np.linalg, name)(*args)
    with pytest.raises(expected.type, match=name):
        getattr(linalg, name)(*args)


def test_a_norm_is_one_kernel_and_does_not_overflow_half_precision(device):
    x = fs.asarray(np.full((4, 100), 300, np.float16))
    with fs.profile() as profile:
        norms = fs.to_numpy(linalg.vector_norm(x, axis=1))
    assert norms.tolist() == [3000] * 4 and norms.dtype == np.float16
    assert len(profile.launches) == 1


def test_multi_dot_avoids_the_large_product(device):
    column = fs.ones((1 << 20, 1), fs.float32)
    assert float(linalg.multi_dot([column, column.T, column])[5, 0]) == 1 << 20


def test_least_squares_can_be_replayed(device):
    a, solve = np.vander(np.arange(5.0), 2), fs.jit(fs.linalg.lstsq)
    for b in np.random.default_rng(0).normal(size=(3, 5)):
        found = fs.to_numpy(solve(fs.asarray(a), fs.asarray(b)))
        for pair in zip(found, np.linalg.lstsq(a, b), strict=True):
            np.testing.assert_allclose(*pair, 1e-10)
