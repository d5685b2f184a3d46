"""Running totals, and the functions that find and count elements."""

import numpy as np
import pytest
from samples import BFLOAT16, DTYPES, check_gradient, same, sample
from thinning import thin

import fusile as fs
from fusile._numpy.scans import scan


@pytest.mark.parametrize(
    "shape, axis",
    [
        ((1,), 0),
        ((33,), 0),
        ((2304,), 0),
        ((2305,), 0),
        ((300_001,), 0),
        ((70, 5), 1),
        ((1001, 10), 1),
        ((300, 33), 1),
        ((37, 224), 1),
        ((500, 6, 3), 1),
        ((3, 700), 1),
        ((3, 9001), 1),
        ((5000, 3), 0),
        ((2, 100, 300), 1),
        ((0, 4), 1),
        ((4, 0), 1),
    ],
)
def test_cumsum_of_any_shape(device, shape, axis):
    host = sample(shape, np.int32)
    same(fs.cumsum(fs.asarray(host), axis), np.cumsum(host, axis))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(device, dtype):
    thin(device, keep=dtype.char in "eD")
    host = sample(5000, dtype)
    halves = dtype in (np.float16, BFLOAT16)
    same(
        fs.cumsum(fs.asarray(host)),
        np.cumsum(host, dtype=np.float32).astype(dtype) if halves else host.cumsum(),
    )


def test_views_and_arguments(device):
    host = sample((6, 7), np.float64)
    x, out = fs.asarray(host), fs.empty((6, 7))
    same(fs.cumsum(x.T[::-1]), np.cumsum(host.T[::-1]))
    same(fs.cumprod(x / 2, 0, fs.int8), np.cumprod(host / 2, 0, np.int8))
    same(
        fs.cumulative_prod(x, axis=1, include_initial=True),
        np.cumulative_prod(host, axis=1, include_initial=True),
    )
    same(fs.cumulative_sum(x[0, :0], include_initial=True), [0.0])
    same(fs.cumsum(x[0, 0]), host[0, :1])
    assert fs.cumsum(x, 1, out=out) is out
    same(out, host.cumsum(1))
    with pytest.raises(ValueError, match="needs an axis"):
        fs.cumulative_sum(x)


@pytest.mark.parametrize(
    "name, dtype",
    [("maximum", "f"), ("fmin", "f"), ("bitwise_xor", "H"), ("logical_xor", "?"), ("subtract", "i")],
)
def test_other_ops(device, name, dtype):
    host = sample((2, 4000), dtype, special=True)
    same(scan(name, fs.asarray(host), 1), getattr(np, name).accumulate(host, 1))


def test_floats_repeat_bit_for_bit(device):
    host = np.random.default_rng(0).normal(size=200_000).astype(np.float32)
    x = fs.asarray(host)
    first = fs.to_numpy(fs.cumsum(x))
    np.testing.assert_allclose(first, np.cumsum(host, dtype=np.float64), atol=0.02)
    for _ in range(3):
        same(fs.cumsum(x), first)


@pytest.mark.parametrize("name", ["add", "multiply", "maximum", "logaddexp"])
def test_gradients(device, name):
    host = np.array([[0.5, -1.5, 0.0, 2.0, 1.2], [0.3, 0.0, 1.1, 0.0, -0.4]])
    check_gradient(lambda x: scan(name, x, 1), host)


def test_second_derivative_of_a_product_with_zeros(device):
    check_gradient(fs.grad(lambda x: fs.cumprod(x).sum()), np.array([2.0, 0.0, 3.0, 0.0]))


@pytest.mark.parametrize("size", [0, 1, 17, 4096, 4097, 200_003])
@pytest.mark.parametrize("density", [0, 0.4, 1])
def test_flatnonzero(device, size, density):
    mask = np.random.default_rng(size).random(size) < density
    same(fs.flatnonzero(fs.asarray(mask)), np.flatnonzero(mask))


def test_nonzero_and_its_kin(device):
    host = sample((3, 4, 5), np.float32, special=True)
    x = fs.asarray(host)
    for found, expected in zip(fs.nonzero(x.T), np.nonzero(host.T), strict=True):
        same(found, expected)
    same(fs.argwhere(x), np.argwhere(host))
    same(fs.argwhere(fs.asarray(2)), np.argwhere(2))
    same(fs.count_nonzero(x, axis=(0, 2), keepdims=True), np.count_nonzero(host, (0, 2), keepdims=True))
    with pytest.raises(ValueError, match="0-d"):
        fs.nonzero(x[0, 0, 0])


def test_a_mask_costs_one_read(device):
    x = fs.arange(10_000.0)
    with fs.profile() as p:
        fs.eval(x[x > 5])
    assert len(p.transfers) == 1


@pytest.mark.parametrize("bins", [1, 300, 3000, 20_000])
def test_bincount(device, bins):
    labels, weights = np.random.default_rng(0).integers(0, bins, 70_001), sample(70_001, np.float32)
    same(fs.bincount(fs.asarray(labels)), np.bincount(labels))
    same(fs.bincount(fs.asarray(labels), fs.asarray(weights), 5), np.bincount(labels, weights, 5))


def test_bincount_at_its_edges(device):
    same(fs.bincount(fs.zeros(0, int), minlength=2), [0, 0])
    same(fs.bincount(fs.asarray([True, True, False])), [1, 2])
    check_gradient(lambda w: fs.bincount(fs.asarray([2, 0, 2]), w), np.array([1.0, 2.0, 3.0]))
    with pytest.raises(ValueError, match="one is -1"):
        fs.bincount(fs.asarray([3, -1], fs.int8))
    with pytest.raises(TypeError, match="expected integers"):
        fs.bincount(fs.ones(2))


@pytest.mark.parametrize("dtype", [*map(np.dtype, "?bQefD")], ids=str)
@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(device, dtype, side):
    thin(device, keep=dtype.char in "fq")
    line, values = np.sort(sample(128, dtype, special=True)), sample((9, 30), dtype, 5, special=True)
    for part in slice(None), slice(3, None, 2), slice(1), slice(0):
        found = fs.searchsorted(fs.asarray(line)[part], fs.asarray(values), side=side)
        same(found, np.searchsorted(line[part], values, side))


@pytest.mark.parametrize(("length", "side"), [(1, "left"), (15, "right"), (16, "left"), (70_000, "right")])
def test_many_searches(device, length, side):
    dtype = np.dtype("f")
    line = np.sort(sample(2 * length, dtype, special=length > 1))
    values = np.resize(np.append(line, sample(1000, dtype, 5, special=True)), (1 << 18) + 3)
    same(
        fs.searchsorted(fs.asarray(line)[::2], fs.asarray(values), side), line[::2].searchsorted(values, side)
    )


def test_searchsorted_promotes_and_takes_a_sorter(device):
    same(fs.searchsorted(fs.asarray([3, 1, 2]), 1.5, sorter=[1, 2, 0]), np.int64(1))
    with pytest.raises(ValueError, match="side must be"):
        fs.searchsorted(fs.ones(2), 1, side="middle")
