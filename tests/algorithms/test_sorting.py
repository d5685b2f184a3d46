"""Sorting is stable and in NumPy's order, and the set functions agree with NumPy's."""

import numpy as np
import pytest
from samples import BFLOAT16, DTYPES, check_gradient, same, sample
from thinning import thin

import fusile as fs


def check(host, axis=-1):
    x = fs.asarray(host)
    order = np.argsort(host.astype(np.float32) if host.dtype == BFLOAT16 else host, axis, kind="stable")
    same(fs.argsort(x, axis=axis), order)
    # Bytes, since stability shows in the signs of zeros.
    found, expected = fs.to_numpy(fs.sort(x, axis=axis)), np.take_along_axis(host, order, axis)
    if host.dtype in (np.float16, BFLOAT16):  # reading these may change the payload of a NaN
        found, expected = (np.where(each != each, np.ones_like(each), each) for each in (found, expected))
    assert found.shape == expected.shape and found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [100, 9000])
def test_every_dtype(device, dtype, length):
    thin(device, keep=dtype.char in "fq")
    check(sample(length, dtype, special=True))


@pytest.mark.parametrize(
    "shape, axis",
    [
        ((0,), 0),
        ((3, 0), 0),
        ((4, 1), 1),
        ((3001, 2), 1),
        ((5, 2048), 1),
        ((3, 2049), 1),
        ((3840, 2), 0),
        ((4, 37, 5), 1),
        ((200_001,), 0),
    ],
)
def test_any_shape(device, shape, axis):
    check(sample(shape, np.float32, special=True), axis)


@pytest.mark.parametrize("dtype", [*map(np.dtype, "fqBF")], ids=str)
@pytest.mark.parametrize("length", [50, 5000])
def test_descending_is_stable_with_nan_last(device, dtype, length):
    thin(device, keep=dtype.char in "fq")
    host = sample(length, dtype, special=True)
    order = np.argsort(~host if dtype.kind in "iu" else -host, kind="stable")
    same(fs.argsort(fs.asarray(host), descending=True), order)
    assert fs.to_numpy(fs.sort(fs.asarray(host), descending=True)).tobytes() == host[order].tobytes()


def test_arguments(device):
    host = sample((3, 4), np.float32)
    x = fs.asarray(host)
    same(fs.sort(x.T, None, "mergesort"), np.sort(host, None))
    same(fs.lexsort(x), np.lexsort(host))
    with pytest.raises(ValueError, match="kind must be"):
        fs.sort(x, kind="bogosort")
    with pytest.raises(np.exceptions.AxisError):
        fs.sort(x, axis=2)


def test_gradient(device):
    check_gradient(
        lambda x: fs.sort(x, axis=0, descending=True), np.random.default_rng(0).normal(size=(3, 2))
    )


@pytest.mark.parametrize("shape", [(), (0,), (40, 90)])
@pytest.mark.parametrize("equal_nan", [True, False])
def test_unique(device, shape, equal_nan):
    host = sample(shape, np.float32, special=True)
    found = fs.unique(fs.asarray(host), True, True, True, equal_nan=equal_nan)
    for part, expected in zip(found, np.unique(host, True, True, True, equal_nan=equal_nan), strict=True):
        same(part, expected)


@pytest.mark.parametrize("axis", [0, -1])
def test_unique_slices(device, axis):
    host = np.moveaxis(sample((50, 2, 1), np.int64) // 3, 0, axis)
    found = fs.unique(fs.asarray(host), True, True, True, axis)
    for part, expected in zip(found, np.unique(host, True, True, True, axis), strict=True):
        same(part, expected)


def test_the_standard_names(device):
    host = np.array([2, np.nan, 1, 2, np.nan], np.float32)
    x, expected = fs.asarray(host), np.unique_all(host)
    same(fs.unique_values(x), expected.values)
    for found in fs.unique_all(x), fs.unique_counts(x), fs.unique_inverse(x):
        for field in found._fields:
            same(getattr(found, field), getattr(expected, field))


@pytest.mark.parametrize("count", [0, 3, 200])
def test_isin(device, count):
    host, candidates = sample((5, 8), np.float32, special=True), sample(count, np.float32, 1, special=True)
    same(fs.isin(fs.asarray(host), candidates), np.isin(host, candidates))
    same(fs.isin(fs.asarray(host), candidates, invert=True), ~np.isin(host, candidates))


def test_isin_compares_large_integers_exactly(device):
    candidates = fs.asarray(np.array([*range(2**62, 2**62 + 40, 2), 2**64 - 1], np.uint64))
    same(fs.isin(fs.asarray([2**62 + 2, 2**62 + 3, -1]), candidates), [True, False, False])


def test_top_k(device):
    thin(device)
    host = np.array([[2, np.nan, 5, 2, -1], [0, 3, 1, 4, 3]], np.float32)
    x, indices = fs.asarray(host), np.array([[2, 0, 3], [3, 1, 4]])
    values = np.take_along_axis(host, indices, 1)
    for found in fs.top_k(x, 3), fs.vmap(lambda row: fs.top_k(row, 3))(x), [y.T for y in fs.top_k(x.T, 3, 0)]:
        same(found[0], values)
        same(found[1], indices)
    slopes = fs.grad(lambda x: fs.top_k(x, 2)[0].sum())(x)
    assert slopes.tolist() == [[1, 0, 1, 0, 0], [0, 1, 0, 1, 0]]
    assert fs.top_k(x, 0)[1].shape == (2, 0)
    with pytest.raises(ValueError, match="k=6 is out of bounds for axis 1 with size 5"):
        fs.top_k(x, 6)
