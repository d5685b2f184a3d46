"""Reductions agree with NumPy in every layout that has a schedule of its own."""

import numpy as np
import pytest
from checks import assert_close, assert_same, draw, pair
from thinning import thin

import fusile as fs
from fusile._dtypes import ALL

LAYOUTS = [
    ((1,), None),
    ((13,), 0),
    ((1_000_003,), None),
    ((1 << 20,), 0),
    ((3000, 3), 1),
    ((3000, 17), 1),
    ((700, 260), -1),
    ((1003, 301), -1),
    ((3, 70_001), 1),
    ((70_001, 3), 0),
    ((33_001, 37), 0),
    ((2000, 512), 0),
    ((5, 3001), 0),
    ((9, 400, 31), 1),
    ((40, 7, 300), (0, 2)),
    ((3, 50, 4), (0, 2)),
    ((6, 7), ()),
]


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
def test_layouts(device, shape, axis):
    host, x = pair(shape)
    counts, y = pair(shape, "int16")  # full of ties, which the first must win
    found = [x.sum(axis), x.max(axis), y.sum(axis)]
    expected = [host.sum(axis, np.float64).astype(np.float32), host.max(axis), counts.sum(axis)]
    if not isinstance(axis, tuple):
        found, expected = [*found, y.argmax(axis)], [*expected, counts.argmax(axis)]
    fs.eval(found)
    for pair_ in zip(found, expected, strict=True):
        assert_close(*pair_)


@pytest.mark.parametrize("axis", [None, 0, 1, 2])
def test_strided_and_broadcast_operands(device, axis):
    host, x = pair((40, 50, 60), "int32")
    for view in (
        lambda xp, a: a.transpose(2, 0, 1)[::-1, 1:, ::2],
        lambda xp, a: xp.broadcast_to(a[:, :1], a.shape),
    ):
        found = [view(fs, x).argmin(axis, keepdims=True), view(fs, x).sum(axis, keepdims=True)]
        fs.eval(found)
        assert_same(found[0], view(np, host).argmin(axis, keepdims=True))
        assert_same(found[1], view(np, host).sum(axis, keepdims=True))


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_every_reduction_of_every_dtype(device, dtype):
    thin(device, keep=dtype in (fs.bool, fs.uint8, fs.float16, fs.complex64))
    host, x = pair((6, 20), dtype)
    names = ["sum", "prod", "min", "max", "any", "all", "argmin", "argmax", "mean", "var", "std"]
    found = [getattr(x, name)(1) for name in names]
    fs.eval(found)
    half = dtype in (fs.float16, fs.bfloat16)
    for name, result in zip(names, found, strict=True):
        expected = getattr(host.astype(np.float32) if half else host, name)(1)
        assert_close(result, expected.astype(dtype) if half and expected.dtype.kind == "f" else expected)


@pytest.mark.parametrize("length", [9, 300])
def test_nan_and_infinity(device, length):
    host = draw((4, length))
    host[0, [5, 7]], host[1], host[2] = np.nan, -np.inf, np.inf
    x = fs.asarray(host)
    names = ["min", "max", "argmin", "argmax"]
    found = [getattr(x, name)(1) for name in names]
    fs.eval(found)
    for name, result in zip(names, found, strict=True):
        assert_same(result, getattr(host, name)(1))


def test_empty_reductions(device):
    x = fs.zeros((0, 3))
    assert [x.sum(0).tolist(), x.prod().item(), x.all().item(), x.any().item()] == [[0, 0, 0], 1, True, False]
    assert x.max(1).shape == (0,) and np.isnan(x.mean().item())


def test_sums_are_accurate_and_repeat(device):
    assert float(fs.ones(5000, fs.float16).mean()) == 1
    host = np.random.default_rng(0).random(1 << 24, np.float32)
    x = fs.asarray(host)
    sums = {float(x.sum()) for _ in range(5)}
    assert len(sums) == 1
    assert sums.pop() == pytest.approx(host.sum(dtype=np.float64), rel=1e-6)
    assert float((x + 1000).var()) == pytest.approx(1 / 12, rel=1e-2)


def test_options(device):
    host, x = pair((4, 30))
    assert_close(x.var(1, ddof=1), host.var(1, ddof=1))
    assert_close(fs.std(x, axis=0, correction=2, keepdims=True), host.std(0, ddof=2, keepdims=True))
    assert_close(x.sum(1, "int8"), host.sum(1, "int8"))
    out = fs.empty(4, fs.float64)
    assert x.max(1, out) is out
    assert_same(out, host.max(1).astype(np.float64))


@pytest.mark.parametrize(("dtype", "big"), [(np.float32, 2.0**20), (np.float64, 2.0**300)])
@pytest.mark.parametrize("pairs", [100, 50_000])
def test_a_product_overflows_only_if_its_result_does(device, dtype, big, pairs):
    """Every second factor is large, so those of one lane or work-item overflow by themselves."""
    rows = np.tile(np.array([big, 1 / big], dtype), (7, pairs))
    rows[:, 0] = -3 * big, 0, np.inf, np.nan, np.finfo(dtype).max, 1, 1
    rows[4, 2] = rows[5, 4] = rows[5, 6] = np.finfo(dtype).max
    rows[6, 1:3] = 3 * np.finfo(dtype).smallest_subnormal, 2.0**20
    rows[6, 3] = 1
    with np.errstate(all="ignore"):
        expected = rows.prod(1)
    np.testing.assert_array_equal(fs.to_numpy(fs.asarray(rows).prod(1)), expected, strict=True)
    np.testing.assert_array_equal(fs.to_numpy(fs.asarray(rows.T.copy()).prod(0)), expected, strict=True)


@pytest.mark.parametrize("rows", [1, 16])
def test_a_kernel_for_few_rows_serves_its_shortest_and_its_longest(device, rows):
    for length in (8, 13, 1024, 1025, 2048, 4096, 4097, 16384, 16385, 32768):
        if rows * length <= 32768:
            host, x = pair((rows, length + 1))
            host, x = host[:, 1:], x[:, 1:]
            assert_same(x.argmax(1), host.argmax(1))
            if length <= 4096:
                assert_same(x - x.max(1, keepdims=True), host - host.max(1, keepdims=True))


@pytest.mark.parametrize("dtype", [fs.float32, fs.float64])
def test_a_nan_that_is_made_of_constants_is_found(device, dtype):
    x = fs.arange(3, dtype=dtype)
    assert fs.isnan(x / x).any()
    x = fs.arange(3, dtype=dtype)
    assert not (x / x == x / x).all()


@pytest.mark.parametrize(("dtype", "worst"), [("float32", np.inf), ("uint8", 255)])
@pytest.mark.parametrize("shape", [(3, 300_000), (70, 41)])
def test_the_first_of_equally_bad_elements_is_the_least(device, dtype, worst, shape):
    thin(device)
    host = np.full(shape, worst, dtype)
    host[1, -2:] = host[2, 17::9] = 3
    x = fs.asarray(host)
    for axis in (0, 1, None):
        assert_same(x.argmin(axis), host.argmin(axis))
