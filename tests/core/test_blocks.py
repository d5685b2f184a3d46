"""Reductions whose results share their loads: skinny products, and sums over all pairs."""

import numpy as np
import pytest
from checks import assert_close, assert_same, draw, launches, pair

import fusile as fs


def on_a_gpu(device, keep=False):
    """Other devices take seconds for each, and so run only those to `keep`."""
    if not (keep or device._engine.limits.gpu):
        pytest.skip("only a GPU is fast enough")


def whole(shape, dtype="float32", seed=0):
    """Small whole numbers, whose products add up exactly in any order."""
    host = (draw(shape, "int8", seed) // 3).astype(dtype)
    return host, fs.asarray(host)


@pytest.mark.parametrize(
    ("rows", "k", "n", "dtype"),
    [
        ((65_539,), 64, 8, "float32"),
        ((85_001,), 50, 3, "float32"),
        ((130_001,), 33, 16, "float32"),
        ((2053,), 2052, 10, "float32"),
        ((3, 22_001), 64, 6, "float64"),
        ((44_001,), 96, 5, "float16"),
        ((65_537,), 64, 2, "int32"),
        ((65_537,), 64, 4, "complex64"),
    ],
)
def test_many_rows_times_a_few_columns(device, rows, k, n, dtype):
    on_a_gpu(device, keep=n == 3)
    (a, x), (b, y), (c, z) = (whole(shape, dtype) for shape in ((*rows, k), (*rows[:-1], k, n), n))
    expected = (a.astype(wide := np.result_type(dtype, np.float32)) @ b.astype(wide)).astype(dtype)
    found = x @ y + z
    assert len(launches(found)) <= 2  # of which one may turn the columns
    assert_close(found, expected + c, 1e-9)
    assert_close(x @ y.mT.copy().mT, expected, 1e-9)


def squares(p, q):
    return ((p[..., None, :] - q[..., None, :, :]) ** 2).sum(-1)


def force(xp, p, q):
    d = q[None] - p[:, None]
    r2 = (d * d).sum(-1) + 1
    return (d / (r2 * xp.sqrt(r2))[..., None]).sum(1)


PAIRS = {
    "potential": lambda xp, p, q: (1 / xp.sqrt(squares(p, q) + 1)).sum(1),
    "down the columns": lambda xp, p, q: xp.sqrt(squares(p, q)).sum(0),
    "energy": lambda xp, p, q: ((squares(p, q) + 1) ** -1).sum(),
    "closest pair": lambda xp, p, q: squares(p, q).argmin(),
    "nearest": lambda xp, p, q: squares(p, q).argmin(1),
    "force": force,
    "batches": lambda xp, p, q: squares(p.reshape(3, -1, 3), q.reshape(3, -1, 3)).max(-1),
}


@pytest.mark.parametrize("name", PAIRS)
def test_all_pairs(device, name):
    on_a_gpu(device, keep=name in ("energy", "batches"))
    rows, columns = (3903, 3303) if name == "batches" else (2503, 1801)
    f, (a, p), (b, q) = PAIRS[name], pair((rows, 3)), pair((columns, 3))
    found = f(fs, p, q)
    assert len(launches(found)) <= 2 or not device._engine.limits.simt  # nothing is stored for each pair
    assert_close(found, f(np, a, b))


def test_components_that_share_no_loads_do_not_each_repeat_a_costly_factor(device):
    """Each point has neighbours of its own, so no block of results shares the distances."""
    host, x = pair((4099, 347, 3))

    def pull(xp, d):
        r2 = (d * d).sum(-1) + 1
        return (d / (r2 * xp.sqrt(r2))[..., None]).sum(1)

    found = pull(fs, x)
    assert len(launches(found)) == 2
    assert_close(found, pull(np, host))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_whole_and_half_powers(device, dtype):
    """On CUDA they are products, whether alone or four at a time."""
    on_a_gpu(device)
    host = np.exp(draw(4099, dtype) * np.linspace(0, 20, 4099, dtype=dtype))
    host[::3] *= -1
    host[:6] = 0, -0.0, np.inf, -np.inf, np.nan, 1
    x, ones = fs.asarray(host), fs.ones(2051, dtype)
    for exponent in (-31, -6, -2.5, -1.5, 1.5, 1.75, 4, 7, 12, 30.5):
        with np.errstate(all="ignore"):
            expected = (host.astype(np.longdouble) ** np.longdouble(exponent)).astype(dtype)
        found, is_number = fs.to_numpy(x**exponent), ~np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(found), ~is_number)
        np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(expected[is_number]))
        np.testing.assert_array_max_ulp(found[is_number], expected[is_number], 4)
        assert_same(((x[:, None] * ones) ** exponent).max(1), found)


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x, y: x / y,
        lambda xp, x, y: xp.sqrt(x * y),
        lambda xp, x, y: (x * y) ** -1,
        lambda xp, x, y: 1 / xp.sqrt(x + y),
    ],
    ids=["divide", "sqrt", "reciprocal", "reciprocal root"],
)
def test_quotients_and_roots_of_pairs_round_as_numpys_do(device, f):
    """The bits are added, so that no term hides behind a larger one."""
    on_a_gpu(device)
    rng = np.random.default_rng(0)
    a, b = (np.exp(rng.normal(0, 15, n)).astype(np.float32) for n in (4099, 2051))
    a[::97], b[::89] = (
        rng.integers(0, 1 << 32, len(x), np.uint32).view(np.float32) for x in (a[::97], b[::89])
    )
    a[:6] = b[:6] = 0, -0.0, np.inf, np.nan, 1e-45, -3

    def digests(xp, x, y):
        terms = f(xp, x[:, None], y)
        return xp.where(terms == terms, terms, 7).view(np.uint32).sum(1)

    with np.errstate(all="ignore"):
        assert_same(digests(fs, fs.asarray(a), fs.asarray(b)), digests(np, a, b))
