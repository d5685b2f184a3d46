"""Partitions, quantiles and `top_k` agree with a sort, which they do without."""

import numpy as np
import pytest
from samples import BFLOAT16, DTYPES, same, sample
from thinning import cpu_only, thin

import fusile as fs

CUT = 70_001  # a GPU spreads a few rows of this length over many groups


def comparable(host):
    return host.astype(np.float32) if host.dtype in (np.float16, BFLOAT16) else host


def assert_partitions(found, host, kth, axis):
    found, host = (np.moveaxis(comparable(x), axis, -1) for x in (found, host))
    ordered, places = np.sort(host), np.atleast_1d(kth) % host.shape[-1]
    pieces = np.split(found, sorted({*places, *places + 1}), -1)
    np.testing.assert_array_equal(np.concatenate([np.sort(piece) for piece in pieces], -1), ordered)
    if host.dtype.kind == "f":
        assert np.signbit(found[found == 0]).sum() == np.signbit(host[host == 0]).sum()


def check_partition(host, kth, axis=-1):
    x = fs.asarray(host)
    found, order = fs.to_numpy([fs.partition(x, kth, axis), fs.argpartition(x, kth, axis)])
    assert (found.dtype, order.dtype) == (host.dtype, np.int64)
    assert (np.sort(np.moveaxis(order, axis, -1)) == np.arange(host.shape[axis])).all()
    assert_partitions(found, host, kth, axis)
    assert_partitions(np.take_along_axis(host, order, axis), host, kth, axis)


def check_top(host, k):
    keys = comparable(host)
    order = np.argsort(-keys if keys.dtype.kind == "f" else ~keys, kind="stable")[..., :k]
    values, indices = fs.top_k(fs.asarray(host), k)
    same(indices, order)
    same(values, np.take_along_axis(host, order, -1))


def check_ranks(host):
    levels = [0, 0.3, 0.5, 1]
    found = fs.nanquantile(fs.asarray(host), levels, -1, method="lower")
    same(found, np.nanquantile(comparable(host), levels, -1, method="lower").astype(host.dtype))


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.kind != "c"], ids=str)
def test_every_real_dtype(device, dtype):
    thin(device)
    host = sample((3, 2501), dtype, special=True)
    for k in 0, 1250, 2400:
        check_partition(host, k)
    check_top(host, 1000)
    check_ranks(host)


def test_a_row_that_many_groups_share(device):
    host = sample((2, CUT), np.float32, special=True)
    assert_partitions(fs.to_numpy(fs.partition(fs.asarray(host), 40_000)), host, 40_000, -1)


@pytest.mark.parametrize("dtype", "fdbq")
@pytest.mark.parametrize("kind", ["special", "distinct", "equal"])
def test_long_rows(device, dtype, kind):
    thin(device)
    host = sample((2, CUT), dtype, special=True)
    if kind != "special":
        host = (np.random.default_rng(0).normal(size=host.shape) * 25 * (kind == "distinct")).astype(dtype)
    for k in CUT // 2, -50:
        check_partition(host, k)
    check_top(host, 50)
    check_ranks(host)


@pytest.mark.parametrize(
    ("shape", "axis", "kth"),
    [
        ((700, 3), 0, [5, -1]),
        ((2, 900, 2), 1, [0, 450, 451]),
        ((300, 9), 1, 4),
        ((999,), 0, range(0, 999, 99)),
    ],
)
def test_any_axis_and_several_positions(device, shape, axis, kth):
    thin(device)
    check_partition(sample(shape, np.float32, special=True), kth, axis)


def test_nan_counts_last_among_the_largest(device):
    thin(device)
    host = np.full((2, 2501), np.nan, np.float32)
    host[0, ::500], host[1, 1::2] = [0.0, -0.0, -np.inf, 0.0, -0.0, 1], -np.nan
    check_top(host, 1000)


@pytest.mark.parametrize("length", [3000, 32768])
def test_a_few_of_the_largest_are_found_through_blocks(device, length):
    cpu_only(device)  # a GPU takes this way only for much larger arrays
    copies = (1 << 16) // length + 1
    host = np.full((4, length), np.nan, np.float32)
    host[0], host[1], host[2, 700::500] = sample(length, np.float32, special=True), np.arange(length), -np.inf
    check_top(np.resize(host, (max(copies, 4), length)), 7)
    check_top(sample((copies, length), np.int16), 7)


def test_levels_on_the_device_are_checked_there(device):
    thin(device)
    x, replayed = fs.arange(1001.0), fs.jit(fs.quantile)
    for function in fs.quantile, replayed, replayed:
        levels = fs.asarray([0.25, 0.5])
        with fs.forbid_transfers():
            found = function(x, levels)
        assert found.tolist() == [250, 500]
    with pytest.raises(ValueError, match="q must lie from 0 to 1"):
        fs.quantile(x, fs.asarray([0.25, np.nan]))
    with pytest.raises(ValueError, match="q must lie from 0 to 1"):
        replayed(x, fs.asarray([0.25, np.nan])).tolist()


@pytest.mark.parametrize("length", [1000, 1001])
def test_medians_and_quantiles(device, length):
    thin(device)
    host = np.random.default_rng(0).normal(size=(4, length)).astype(np.float32)
    host[1, 7], host[2, :333] = np.nan, np.nan
    x = fs.asarray(host)
    same(fs.median(x, 1), np.median(host, 1))
    same(fs.nanmedian(x.T, 0), np.nanmedian(host, 1))
    for name in "percentile", "nanpercentile":
        found, expected = (getattr(xp, name)(x if xp is fs else host, [10, 99.9], 1) for xp in (fs, np))
        np.testing.assert_allclose(fs.to_numpy(found), expected, rtol=1e-6)


def test_a_selected_zero_has_its_sign(device):
    x = fs.asarray(np.full((1, 2501), -0.0, np.float32))
    assert np.signbit(fs.to_numpy(fs.quantile(x, 0.5, 1, method="lower"))).all()


def selections(x):
    return fs.partition(x, 100), fs.argpartition(x, 100), *fs.top_k(x, 5), fs.median(x, -1)


def test_nothing_long_is_sorted_or_read_back(device):
    thin(device)
    x = fs.asarray(sample((2, CUT), np.float32))
    with fs.profile() as profile, fs.forbid_transfers():
        fs.eval(selections(x), fs.nanquantile(x, 0.3, 1))
    assert not profile.transfers
    assert not {"sort", "count_digits", "move_by_digit"} & {launch.name for launch in profile.launches}


def test_under_jit_and_vmap(device):
    thin(device)
    replayed = fs.jit(selections)
    for seed in range(3):
        x = fs.asarray(sample((2, CUT), np.float32, seed) + np.float32(seed))
        expected = fs.to_numpy(selections(x))
        for found in replayed(x), fs.vmap(selections)(x):
            assert [y.tobytes() for y in fs.to_numpy(found)] == [y.tobytes() for y in expected]


def test_gradients_go_where_those_of_a_stable_sort_do(device):
    thin(device)
    host = sample((2, 1000), np.float32)
    host[1, 5] = np.nan
    x, weights = fs.asarray(host), fs.asarray([[1.0, 3.0]], fs.float32)
    found = fs.grad(lambda x: (fs.nanmedian(x, 1) * weights).sum())(x)
    order, expected = np.argsort(host, kind="stable"), np.zeros_like(host)
    expected[0, order[0, 499:501]], expected[1, order[1, 499]] = 0.5, 3
    same(found, expected)


@pytest.mark.parametrize("kth", [400, [10, 700]])
def test_the_gradient_of_a_partition_follows_its_elements(device, kth):
    thin(device)
    x = fs.asarray(np.random.default_rng(0).permutation(2000).reshape(2, 1000).astype(np.float32))
    y, pull = fs.vjp(lambda x: fs.partition(x, kth), x)
    same(y, fs.to_numpy(fs.partition(x, kth)))
    same(pull(y)[0], fs.to_numpy(x))
