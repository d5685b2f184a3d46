"""Matrix products of every shape and layout, on the device."""

import dataclasses

import numpy as np
import pytest
from checks import assert_close, draw, launches, pair
from thinning import thin

import fusile as fs
from fusile._primitives import product as lowering


def product(a, b):
    dtype = np.result_type(a, b)
    wide = dtype if dtype.kind in "biu" else np.complex128 if dtype.kind == "c" else np.float64
    return (a.astype(wide) @ b.astype(wide)).astype(dtype)


SHAPES = [
    ((5,), (5,)),
    ((3000,), (3000,)),
    ((40, 300), (300,)),
    ((300,), (2, 300, 40)),
    ((33, 65), (65, 47)),
    ((2, 3, 33, 40), (40, 35)),
    ((33, 40), (3, 40, 35)),
    ((2, 1, 20, 30), (1, 3, 30, 25)),
    ((1, 20, 30), (4, 30, 25)),
    ((7, 1024, 3), (7, 3, 3)),
    ((100, 16, 16), (100, 16, 16)),
    ((70_000, 2, 3), (70_000, 3, 2)),
    ((66_000, 5, 17), (66_000, 17, 5)),
    ((3, 5000), (5000, 2)),
    ((40, 1), (1, 50)),
    ((0, 30), (30, 20)),
    ((20, 0), (0, 30)),
    ((0, 20, 30), (30, 20)),
]


@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_shapes(device, left, right):
    (a, x), (b, y) = pair(left), pair(right, seed=1)
    with fs.profile() as profile:
        result = x @ y
        fs.eval(result)
    assert profile.transfers == []
    assert_close(result, product(a, b))


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "int32", "uint64", "float16", "bfloat16", "float64", "complex64", "complex128"]
)
@pytest.mark.parametrize("size", [4, 40])
def test_dtypes(device, dtype, size):
    thin(device, keep=dtype in ("int32", "float16", "complex64"))
    (a, x), (b, y) = pair((3, size, size + 1), dtype), pair((3, size + 1, size), dtype, seed=1)
    assert_close(x @ y, product(a, b))


def test_mixed_dtypes_promote(device):
    (a, x), (b, y) = pair((30, 30), "int16"), pair((30, 30))
    assert_close(x @ y, product(a, b))


def test_half_precision_accumulates_in_float32(device):
    row = np.repeat(np.float16([200, -200]), 2048)
    result = fs.asarray(np.tile(row, (32, 1))) @ fs.full((4096, 32), 200, fs.float16)
    assert not fs.to_numpy(result).any()


LAYOUTS = {
    "transposed": (lambda xp, x: x.mT, 0),
    "sliced": (lambda xp, x: x[::2, 1:-1, 1:-1], 0),
    "every other row": (lambda xp, x: x[:, ::2, :24], 0),
    "batch in the middle": (lambda xp, x: x.reshape(48, 4, 48).transpose(1, 0, 2), 0),
    "repeated batch": (lambda xp, x: xp.broadcast_to(x[1], x.shape), 0),
    "a copy that is still pending": (lambda xp, x: x.mT.copy(), 0),
    "no unit stride": (lambda xp, x: x[:, ::2, ::2], 2),
    "reversed": (lambda xp, x: x[::-1, ::-1], 2),
}


@pytest.mark.parametrize(("view", "copies"), LAYOUTS.values(), ids=LAYOUTS)
def test_views_are_copied_only_where_blas_needs_it(device, view, copies):
    (a, x), (b, y) = pair((4, 48, 48)), pair((4, 48, 48), seed=1)
    with fs.profile() as profile:
        fs.eval(result := view(fs, x) @ view(fs, y))
    assert (len(profile.launches) > 1) == bool(copies)
    assert_close(result, product(view(np, a), view(np, b)))


def test_attention_heads(device):
    host, x = pair((3, 20, 4, 32))
    heads = lambda q: q.transpose(0, 2, 1, 3)  # noqa: E731
    assert_close(heads(x) @ heads(x).mT, product(heads(host), heads(host).mT))


@pytest.mark.parametrize("size", [3, 24])
def test_batched_mul(device, size):
    (a, x), (b, y) = pair((size, size + 1, 6)), pair((size + 1, 5, 6), seed=1)
    last = fs.batched_mul(x, y, batch_axis=-1)
    assert len(launches(last)) == (1 if size == 3 else 2)  # a library's product, and then its copy
    assert_close(last, np.einsum("ikb,kjb->ijb", a, b))
    assert last.strides == (5 * 6 * 4, 6 * 4, 4)
    assert_close(fs.batched_mul(x, y[..., :1], -1), np.einsum("ikb,kj->ijb", a, b[..., 0]))
    assert_close(fs.batched_mul(x.transpose(2, 0, 1), y[..., 0]), np.einsum("ikb,kj->bij", a, b[..., 0]))
    with pytest.raises(ValueError, match="batches of 6 and 2"):
        fs.batched_mul(x, y[..., :2], -1)


def test_small_matrices_of_another_library_need_no_temporary():
    host = draw((2000, 16, 16))
    x = fs.from_dlpack(host)
    with fs.profile() as profile:
        result = x @ x
    assert len(profile.launches) == 1
    assert_close(result, host @ host)


def test_matvec(device):
    (a, x), (b, y) = pair((4, 5, 30)), pair((2, 1, 30))
    assert_close(fs.matvec(x, y), np.matvec(a, b))


@pytest.mark.parametrize(
    ("turned", "m", "k", "n"), [("", 42, 43, 44), ("a", 45, 47, 48), ("b", 41, 40, 43), ("ab", 42, 43, 44)]
)
def test_odd_half_precision_products_are_padded_for_tensor_cores(device, monkeypatch, turned, m, k, n):
    engine, rows = fs.device(None)._engine, []
    monkeypatch.setattr(engine, "limits", dataclasses.replace(engine.limits, half_row_multiple=8))
    monkeypatch.setattr(lowering, "WORTH_PADDING", 1)
    monkeypatch.setattr(lowering, "FEWEST_USES", 40)
    monkeypatch.setattr(lowering, "_product", dataclasses.replace(lowering._product))  # it has no recipes yet
    calls = lowering._calls

    def noting_calls(*arguments):
        gemms = calls(*arguments)
        rows.extend(int(matrix.leading) for gemm in gemms for matrix in (gemm.a, gemm.b, gemm.out))
        return gemms

    monkeypatch.setattr(lowering, "_calls", noting_calls)
    rng = np.random.default_rng(0)
    a, b, g = (rng.integers(-3, 4, shape).astype(np.float16) for shape in [(3, m, k), (3, k, n), (3, m, n)])
    x, y = (
        fs.asarray(z.mT.copy()).mT if name in turned else fs.asarray(z) for name, z in [("a", a), ("b", b)]
    )
    z, pullback = fs.vjp(fs.matmul, x, y)
    assert z.strides == g.strides
    for found, expected in zip([z, *pullback(g)], [a @ b, g @ b.mT, a.mT @ g], strict=True):
        np.testing.assert_array_equal(fs.to_numpy(found), expected)
    assert rows and not any(length % 8 for length in rows)


def test_a_large_half_precision_product_of_odd_sizes(device):
    if not fs.device(None)._engine.limits.gpu:
        pytest.skip("only a GPU is fast enough")
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, shape).astype(np.float32) for shape in [(1025, 513), (9001, 513)])
    y, pullback = fs.vjp(lambda x, w: x @ w.T, *(fs.asarray(z, fs.float16) for z in (x, w)))
    g = np.sign(x @ w.T)
    for found, expected in zip([y, *pullback(np.float16(g))], [x @ w.T, g @ w, g.T @ x], strict=True):
        np.testing.assert_array_equal(fs.to_numpy(found), expected)


@pytest.mark.parametrize("dtype", [fs.float32, fs.float16])
def test_weights_in_int8_are_not_stored_wide_for_a_vector(device, dtype):
    (w, weights), (s, scale), (v, x) = pair((300, 256), np.int8), pair((300, 1), dtype), pair((1, 256), dtype)
    before = fs.memory_stats(reset_peak=True).used
    y = x @ (weights.astype(dtype) * scale).T
    assert len(launches(y)) == 1 and fs.memory_stats().peak - before < w.nbytes
    assert_close(y, product(v, (w.astype(dtype) * s).T))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8])
@pytest.mark.parametrize(("k", "n"), [(64, 40), (577, 33), (1536, 96), (3000, 18)])
def test_a_vector_times_a_small_matrix(device, dtype, k, n):
    x, w = (np.random.default_rng(0).integers(-1, 2, shape).astype(dtype) for shape in (k, (k, n)))
    np.testing.assert_array_equal(fs.asarray(x) @ fs.asarray(w) + 1, x @ w + 1)
