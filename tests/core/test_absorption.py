"""A product in one kernel with what follows it, or with what computes its matrix.

The elements are small integers, so that a sum is exact in any order, and results must have NumPy's bits.
"""

import contextlib
import dataclasses

import numpy as np
import played_tensor_cores
import pytest
from checks import assert_close, assert_same, draw, launches, pair
from thinning import is_pocl, thin

import fusile as fs
from fusile._algorithms.fused_matmul import epilogue_cpu, readers, sources, tensor
from fusile._fusion import plan

#: PoCL is slow to compile the barriers that stand for each instruction.
SMALL_TILING = tensor.Tiling((32, 64), (2, 2), 32, 2)


@pytest.fixture
def eager(device, monkeypatch):
    """Every product that can absorb its reader does, whatever that costs."""
    monkeypatch.setattr(readers, "_saving", lambda *_: 1)
    monkeypatch.setattr(epilogue_cpu, "_pays", lambda *_: True)
    plan.plans.clear()
    yield
    plan.plans.clear()


@pytest.fixture
def tensor_cores(device, eager, monkeypatch):
    engine = device._engine
    if is_pocl(device):
        played_tensor_cores.play(monkeypatch)
        monkeypatch.setattr(engine, "limits", dataclasses.replace(engine.limits, tensor_cores=True))
        monkeypatch.setattr(readers, "BLOCKS", [readers.BLOCKS[0]._replace(tiling=SMALL_TILING)])
        monkeypatch.setattr(sources, "ON_TENSOR_CORES", ((2, 8), 64, 1))
    elif not engine.limits.tensor_cores:
        pytest.skip("the device has no tensor cores")


def integers(shape, dtype=np.float32, seed=0):
    host = draw(shape, np.int8, seed).astype(dtype)
    return host, fs.asarray(host)


def assert_equal(found, expected):
    """A zero may have either sign."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(np.complex128(fs.to_numpy(found)), np.complex128(expected))


def times(a, b):
    return a @ b if isinstance(a, fs.Array) else (np.float32(a.real) @ np.float32(b.real)).astype(a.dtype)


def matrix(rng, shape, dtype, run):
    """In either order, and perhaps within a larger one. Its lines start at multiples of the `run`."""
    is_turned, (top, left) = rng.random() < 0.5, run * rng.integers(0, 2, 2)
    *batch, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if is_turned else shape
    whole = integers((*batch, top + rows, left + columns), dtype, rng.integers(99))
    windows = [x[..., top:, left:] for x in whole]
    return [x.mT if is_turned else x for x in windows]


#: Each takes a namespace, the product, a row, a column and a matrix like the product.
EPILOGUES = {
    "dense": lambda xp, y, row, column, whole: [whole + xp.maximum(y + row, 0) * column],
    "nearest": lambda xp, y, row, column, whole: [(row - (y + y)).argmin(-1)],
    "several": lambda xp, y, row, column, whole: [y * row, y > whole, y.max(-1) + column[..., 0]],
    "kept": lambda xp, y, row, column, whole: [y, xp.abs(y).astype(np.int32).sum(-1), y.argmax(-1)],
    "alone": lambda xp, y, row, column, whole: [y + y],
    "heads": lambda xp, y, row, column, whole: [
        (y + row).reshape(*y.shape[:-1], 1, -1).swapaxes(-2, -3).copy()
    ],
}


def check_program(seed, dtype, run):
    rng, epilogue = np.random.default_rng(seed), list(EPILOGUES.values())[seed % len(EPILOGUES)]
    batch = (3,) * (seed % 4 == 3)
    n, k = (run * int(rng.integers(low // run + 1, high // run)) for low, high in ((32, 400), (17, 150)))
    m = run * (readers.SMALLEST // (n * run * 3 ** len(batch)) + int(rng.integers(1, 9)))
    operands = [matrix(rng, (*batch, m, k), dtype, run), matrix(rng, (*batch, k, n), dtype, run)]
    operands += [pair(shape, dtype) for shape in (n, (m, 1), (*batch, m, n))]
    (a, b, *others), (x, w, *arrays) = zip(*operands, strict=True)
    found = epilogue(fs, x @ w, *arrays)
    (name,) = launches(found)
    assert name.startswith("matmul")
    for ours, expected in zip(found, epilogue(np, times(a, b), *others), strict=True):
        assert_equal(ours, expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(device, eager, seed):
    thin(device, keep=seed < 4)
    check_program(seed, np.float32, 4)


@pytest.mark.parametrize(
    ("seed", "dtype"), [(0, "int32"), (1, "int32"), (1, "int64"), (2, "int16"), (9, "int32")]
)
def test_random_programs_at_odd_sizes(device, eager, seed, dtype):
    thin(device, keep=seed == 1)
    limits = device._engine.limits
    if dtype == "int64" and limits.gpu and not limits.warp:
        pytest.skip("with no warps, this argmin takes more shared memory than a GPU has, and is not fused")
    check_program(seed, ["float64", "complex64", "float32"][min(seed, 2)] if device == "cpu" else dtype, 1)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(("m", "n"), [(1031, 1301), (5, 300_007), (40_003, 33), (3, 1 << 19)])
@pytest.mark.parametrize("epilogue", ["dense", "nearest", "kept"])
def test_rows_and_columns_that_cross_blocks(device, eager, m, n, epilogue):
    (a, b, *others), (x, w, *arrays) = zip(*map(integers, [(m, 17), (17, n), n, (m, 1), (m, n)]), strict=True)
    found = EPILOGUES[epilogue](fs, x @ w, *arrays)
    assert len(launches(found)) == 1
    for ours, expected in zip(found, EPILOGUES[epilogue](np, a @ b, *others), strict=True):
        assert_equal(ours, expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_on_tensor_cores(device, tensor_cores, seed, monkeypatch):
    thin(device, keep=seed == 1)
    if seed >= 8:  # as on the GPUs before and after Hopper
        monkeypatch.setattr(readers, "SQUARES", readers.BLOCKS)
    check_program(seed, [fs.bfloat16, fs.float16][seed // 3 % 2], 8)


def layer(m=1100, k=24, n=1000):
    return zip(*[integers(shape) for shape in ((m, k), (k, n), n)], strict=True)


def test_nearest_centres_store_no_distances(device):
    (p, points), (c, centres) = integers((140_000, 24)), integers((256, 24))

    def nearest(p, c):
        return ((c * c).sum(-1) - 2 * (p @ c.T)).argmin(-1)

    before = fs.memory_stats(reset_peak=True).used
    assert_same(nearest(points, centres), nearest(p, c))
    assert fs.memory_stats().peak - before < p.nbytes


def test_a_layer_stores_only_its_result(device, eager):
    thin(device)
    (a, b, c), (x, w, bias) = layer()
    before = fs.memory_stats(reset_peak=True).used
    y = fs.maximum(x @ w + bias, 0)
    assert len(launches(y)) == 1
    assert fs.memory_stats().peak - before < 1.5 * y.nbytes
    assert_equal(y, np.maximum(a @ b + c, 0))


def test_other_sizes_reuse_the_kernel(device, eager):
    for turn, sizes in enumerate([(1100, 24, 1000), (1101, 40, 1004), (1299, 28, 996), (1303, 36, 992)]):
        (a, b, c), (x, w, bias) = layer(*sizes)
        with fs.profile() as profile:
            assert_equal(x @ w - bias, a @ b - c)
        assert len(profile.launches) == 1 and not (turn and profile.compiles)


def test_the_first_nan_or_tie_is_the_extreme(device, eager):
    (a, b, _), _ = layer()
    a[3], a[4, 0], b[0, :700], b[1, 901] = 0, np.inf, 1, 0
    a[5, 1] = np.inf

    def extremes(y):
        return y.argmin(-1), y.argmax(-1), (abs(y) + np.inf).argmin(-1)

    found = extremes(fs.asarray(a) @ b)
    assert len(launches(found)) == 1
    with np.errstate(invalid="ignore"):
        for ours, expected in zip(found, extremes(a @ b), strict=True):
            assert_same(ours, expected)


def test_a_product_that_is_still_needed_is_not_computed_again(device, eager):
    (a, b, c), (x, w, bias) = layer()
    before_activation = x @ w + bias
    assert len(launches(fs.maximum(before_activation, 0))) == 1
    assert launches(before_activation) == ["add"]
    assert_same(before_activation, a @ b + c)


def test_a_product_may_replace_its_own_operand(device, eager):
    (a, b, _), (x, w, _) = layer(4200, 256, 256)
    x += x @ w
    assert_same(x, a + a @ b)


def test_what_no_tile_can_do_runs_apart(device, eager):
    thin(device)
    (a, b, c), (x, w, bias) = layer()
    for f in (
        lambda y: y.max(0),
        lambda y: y.T * 2,
        lambda y: y[1:] - y[:-1],
        lambda y: y - y.max(-1)[:, None],
    ):
        assert_same(f(x @ w + bias), f(a @ b + c))


def test_an_op_never_sees_the_padding_of_a_tile(device, eager):
    @fs.elementwise
    def checked(y):
        assert y > 0
        return y

    found = checked(fs.asarray(np.ones((1100, 24), "f")) @ fs.asarray(np.ones((24, 1000), "f")))
    assert len(launches(found)) == 1 and (fs.to_numpy(found) == 24).all()


def test_a_fault_in_an_operand_spoils_every_result(device, eager):
    _, (x, w, bias) = layer()
    y = x[fs.arange(1100) + 1] @ w
    results = [y + bias, y - bias]
    del y
    fs.eval(results)
    for result in results:
        with pytest.raises(IndexError):
            fs.to_numpy(result)
    with contextlib.suppress(IndexError):
        fs.synchronize()


@pytest.mark.parametrize("dtype", [fs.float32, fs.bfloat16])
def test_results_repeat_with_and_without_jit(device, eager, dtype):
    thin(device)
    x, w, b, u = (pair(shape, dtype)[1] for shape in ((8200, 32), (32, 128), 128, (128, 32)))

    def f(x):
        y = x @ w + b
        return y, y.sum(-1), x + fs.nn.relu(x @ w + b) @ u, (x @ w * b).sum(-1)

    replayed, expected = fs.jit(f), fs.to_numpy(f(x))
    for call in (f, replayed, replayed):
        for ours, first in zip(fs.to_numpy(call(x)), expected, strict=True):
            assert_same(ours, first)
    # Read one by one, they are cut into other kernels. Only the sum of what is never stored may then differ.
    for ours, first in zip(f(x)[:3], expected[:3], strict=True):
        assert_same(ours, first)


def test_gradients(device, eager):
    thin(device)
    (a, b, c), arrays = layer()
    found = fs.grad(lambda x, w, bias: fs.nn.relu(x @ w + bias).sum(), (0, 1, 2))(*arrays)
    g = np.float32(a @ b + c > 0)
    for ours, expected in zip(found, (g @ b.T, a.T @ g, g.sum(0)), strict=True):
        assert_close(ours, expected)


#: Each takes weights (n, k) and their transpose, both dense, and scales (n, k / 32).
SCALINGS = {
    "by row": lambda w, turned, s: (w.astype(s.dtype) * s[:, :1]).T,
    "turned first": lambda w, turned, s: w.T.astype(s.dtype) * s[:, 0],
    "by column": lambda w, turned, s: turned.astype(s.dtype) * s[:, 0],
    "by group": lambda w, turned, s: (
        (w.reshape(len(w), -1, 32).astype(s.dtype) * s[..., None]).reshape(w.shape).T
    ),
}


def check_scaled(scaling, m, n, k, dtype, is_fused=True):
    (w, weights), (s, scales), (a, x) = (
        pair((n, k), np.int8),
        integers((n, k // 32), dtype),
        integers((m, k), dtype),
    )
    turned = fs.asarray(w.T.copy())
    before = fs.memory_stats(reset_peak=True).used
    y = x @ SCALINGS[scaling](weights, turned, scales)
    if is_fused:
        assert len(launches(y)) == 1 and fs.memory_stats().peak - before < w.nbytes
    assert_equal(y, times(a, SCALINGS[scaling](w, w.T, s)))


@pytest.mark.parametrize(("scaling", "m"), [*zip(SCALINGS, (16, 3, 7, 2), strict=True), ("by row", 9)])
@pytest.mark.parametrize("dtype", [fs.float32, fs.float16])
def test_weights_in_int8_are_not_stored_wide_for_a_few_rows(device, scaling, m, dtype):
    thin(device, keep=m in (3, 7) and dtype is fs.float32)
    check_scaled(
        scaling, m, 301 - (m == 7), 1120, dtype, device != "cpu" or scaling in ("by row", "turned first")
    )


@pytest.mark.parametrize(("scaling", "m"), [*zip(SCALINGS, (16, 3, 11, 8), strict=True)])
def test_weights_in_int8_on_tensor_cores(device, tensor_cores, scaling, m):
    thin(device, keep=m == 11)
    check_scaled(scaling, m, 300 - (m < 9), 1024 if is_pocl(device) else 1088, fs.bfloat16)


def test_wide_weights_that_are_held_are_stored_at_once(device):
    (w, weights), (a, x) = pair((300, 256), np.int8), integers((4, 256))
    wide = weights.astype(fs.float32) * 2
    assert_same(x @ wide.T, a @ np.float32(2 * w).T)
    assert launches(wide) == []
