"""The generator gives Philox's bits, the same on every device, and its distributions are right."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import same
from scipy import stats
from thinning import thin

import fusile as fs
from fusile._algorithms import samplers
from fusile._algorithms.philox import Sample, philox
from fusile._core.array import own
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import Constant

N = 100_000
UNLIKELY = 1e-4


def reference_block(key, counter):
    (k0, k1), (a, b, c, d) = key, counter
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def word_of_block(bits, *words):
    block = philox(words[:2], words[2:])
    return sum(bits.builder.select(bits.position == k, block[k], 0) for k in range(4))


@pytest.mark.parametrize(
    "words, expected",
    [
        ([0] * 6, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 6, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0xA4093822, 0x299F31D0, 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_published_answers_of_philox(device, words, expected):
    word, unused = np.dtype(np.uint32), Constant(0, np.dtype(np.uint64))
    args = unused, unused, fs.arange(4)._value, *[Constant(each, word) for each in words]
    assert own(pending(device._engine, Sample(word_of_block, word), args, word, (4,))).tolist() == expected
    assert reference_block(words[:2], words[2:]) == expected


def test_a_seed_gives_these_bits(device):
    key, rng = np.random.SeedSequence(7).generate_state(2).tolist(), fs.random.default_rng(7)
    for draw in range(2):
        words = np.ravel([reference_block(key, (block, 0, draw, 0)) for block in range(3)])
        same(rng.random((2, 5), fs.float32), np.float32((words[:10] >> 8) / 2**24).reshape(2, 5))


def test_positions_past_32_bits_count(device):
    wide, position = np.dtype(np.uint64), 2**35 + 1
    args = Constant(5, wide), Constant(9, wide), Constant(position, np.dtype(np.int64))
    found = own(pending(device._engine, Sample(samplers.word, wide), args, wide, ()))
    _, _, low, high = reference_block((5, 0), (0, 4, 9, 0))
    assert int(found) == high << 32 | low


def test_every_device_gives_the_same_bits(device):
    def draws():
        rng, n = fs.random.default_rng(1), 3000
        basic = rng.standard_normal(n, fs.float32), rng.lognormal(size=n), rng.integers(-5, 2**62, n)
        return fs.to_numpy((*basic, rng.gamma(0.3, size=n), rng.poisson(40, n), rng.permutation(n)))

    with fs.default_device("cpu"):
        expected = draws()
    assert [each.tobytes() for each in draws()] == [each.tobytes() for each in expected]


def test_draws_fuse_and_take_no_memory(device):
    rng = fs.random.default_rng(0)
    with fs.profile() as p, fs.forbid_transfers():
        inside = (rng.random((8, 1000)) ** 2 + rng.random((8, 1000)) ** 2 < 1).mean(1)
        fs.eval(inside)
    assert len(p.launches) == 1
    np.testing.assert_allclose(fs.to_numpy(inside), np.pi / 4, atol=0.06)


def test_a_draw_is_the_same_however_it_is_read(device):
    whole = fs.to_numpy(fs.random.default_rng(0).standard_normal((7, 9), fs.float32))
    same(fs.random.default_rng(0).standard_normal((7, 9), fs.float32).T[::-2] + 0, whole.T[::-2])


CONTINUOUS = [
    ("random", (), stats.uniform()),
    ("standard_normal", (), stats.norm()),
    ("uniform", (-2, 3), stats.uniform(-2, 5)),
    ("normal", (1, 2), stats.norm(1, 2)),
    ("lognormal", (0, 0.7), stats.lognorm(0.7)),
    ("exponential", (3,), stats.expon(0, 3)),
    ("gamma", (0.2, 2), stats.gamma(0.2, 0, 2)),
    ("gamma", (1,), stats.gamma(1)),
    ("gamma", (50,), stats.gamma(50)),
    ("beta", (0.3, 4), stats.beta(0.3, 4)),
    ("chisquare", (3,), stats.chi2(3)),
    ("standard_t", (2.5,), stats.t(2.5)),
    ("f", (3, 7), stats.f(3, 7)),
    ("standard_cauchy", (), stats.cauchy()),
    ("laplace", (1, 2), stats.laplace(1, 2)),
    ("logistic", (1, 2), stats.logistic(1, 2)),
    ("gumbel", (1, 2), stats.gumbel_r(1, 2)),
    ("rayleigh", (2,), stats.rayleigh(0, 2)),
    ("weibull", (1.5,), stats.weibull_min(1.5)),
    ("pareto", (3,), stats.lomax(3)),
    ("power", (3,), stats.powerlaw(3)),
    ("triangular", (1, 2, 5), stats.triang(0.25, 1, 4)),
    ("wald", (2, 3), stats.invgauss(2 / 3, 0, 3)),
    ("vonmises", (0, 0), stats.uniform(-np.pi, 2 * np.pi)),
    ("vonmises", (0, 1.5), stats.vonmises(1.5)),
    ("vonmises", (1, 1e12), stats.norm(1, 1e-6)),
    ("noncentral_chisquare", (0.5, 3), stats.ncx2(0.5, 3)),
    ("noncentral_f", (3, 7, 2), stats.ncf(3, 7, 2)),
]
DISCRETE = [
    ("integers", (-3, 10), stats.randint(-3, 10)),
    ("poisson", (9.5,), stats.poisson(9.5)),
    ("poisson", (10,), stats.poisson(10)),
    ("poisson", (1e6,), stats.poisson(1e6)),
    ("binomial", (20, 0.7), stats.binom(20, 0.7)),
    ("binomial", (21, 0.5), stats.binom(21, 0.5)),
    ("binomial", (10**9, 0.9), stats.binom(10**9, 0.9)),
    ("binomial", (10**17, 3e-17), stats.poisson(3)),
    ("geometric", (0.2,), stats.geom(0.2)),
    ("negative_binomial", (3.5, 0.3), stats.nbinom(3.5, 0.3)),
    ("logseries", (0.9,), stats.logser(0.9)),
    ("zipf", (2.5,), stats.zipf(2.5)),
    ("hypergeometric", (7, 2, 6), stats.hypergeom(9, 7, 6)),
    ("hypergeometric", (3, 500, 20), stats.hypergeom(503, 3, 20)),
    ("hypergeometric", (900, 500, 300), stats.hypergeom(1400, 900, 300)),
]


@pytest.mark.parametrize(
    "name, parameters, law", CONTINUOUS + DISCRETE, ids=lambda x: x if type(x) is str else ""
)
def test_distributions(device, name, parameters, law):
    thin(device, keep=name in ("random", "normal", "binomial"))
    x = fs.to_numpy(getattr(fs.random.default_rng(0), name)(*parameters, size=N))
    assert x.dtype == getattr(np.random.default_rng(), name)(*parameters, size=1).dtype
    edges = np.unique(law.ppf(np.r_[1e-3, np.linspace(0.02, 0.98, 49), 1 - 1e-3]))
    edges = edges[law.cdf(edges) < 1]
    expected = np.diff(law.cdf(edges), prepend=0, append=1) * N
    assert (
        stats.chisquare(np.bincount(np.searchsorted(edges, x), minlength=len(expected)), expected).pvalue
        > UNLIKELY
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normals_are_independent(device, dtype):
    rng = fs.random.default_rng(3)
    x, following, child = (fs.to_numpy(g.standard_normal(N, dtype)) for g in (rng, rng, *rng.spawn(1)))
    assert stats.kstest(x, "norm").pvalue > UNLIKELY
    for other in following, child, *[np.roll(x, lag) for lag in (1, 2, 3, 4)]:
        assert stats.pearsonr(x, other).pvalue > UNLIKELY
        assert stats.pearsonr(x * x, other * other).pvalue > UNLIKELY


def test_integers_have_no_bias_and_reach_their_ends(device):
    rng = fs.random.default_rng(0)
    # Without rejection, multiples of 3 would come up twice as often as the others.
    thirds = fs.to_numpy(rng.integers(3 * 2**62, size=N, dtype=fs.uint64) % 3).astype(int)
    assert stats.chisquare(np.bincount(thirds)).pvalue > UNLIKELY
    assert len(set(rng.integers(-128, 127, 5000, fs.int8, endpoint=True).tolist())) == 256
    assert max(rng.integers(2**64, size=64, dtype=fs.uint64).tolist()) > 2**63
    assert set(rng.integers(2, size=64, dtype=bool).tolist()) == {False, True}
    for high in [1, 6], fs.asarray([1, 6]):
        assert rng.integers([0, 5], high, (3, 2)).tolist() == [[0, 5]] * 3


def test_degenerate_parameters(device):
    rng = fs.random.default_rng(0)
    assert rng.binomial([0, 7, 7], [0.5, 0, 1]).tolist() == [0, 0, 7]
    assert (rng.poisson(0).item(), rng.gamma(0).item(), rng.geometric(1).item()) == (0, 0, 1)
    assert np.isfinite(fs.to_numpy(rng.beta(1e-5, 1e-5, 100))).all()


def test_draws_without_replacement(device):
    thin(device, keep=False)
    rng = fs.random.default_rng(fs.random.PCG64(0))
    assert rng.hypergeometric([0, 4, 4, 4], [0, 0, 3, 3], [0, 2, 7, 0]).tolist() == [0, 2, 4, 0]
    x = fs.to_numpy(rng.multivariate_hypergeometric([3, 0, 5], 4, 20_000))
    assert set(x.sum(1)) == {4} and not x[:, 1].any()
    expected = stats.hypergeom(8, 3, 4).pmf(range(4)) * len(x)
    assert stats.chisquare(np.bincount(x[:, 0]), expected).pvalue > UNLIKELY
    with pytest.raises(ValueError, match="nsample is more"):
        rng.hypergeometric(1, 2, 4)


def test_permutations_are_uniform(device):
    rng = fs.random.default_rng(0)
    rows = fs.to_numpy(rng.permuted(fs.broadcast_to(fs.arange(4), (24_000, 4)), axis=1))
    counts = np.unique(rows, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > UNLIKELY
    x, items = fs.arange(60).reshape(2, 30), list(range(30))
    rng.shuffle(x, axis=1)
    rng.shuffle(items)
    for order in x[0].tolist(), (x[1] - 30).tolist(), items, rng.permutation(30).tolist():
        assert order != sorted(order) == list(range(30))


def test_choice(device):
    rng, p = fs.random.default_rng(0), np.array([0.1, 0, 0.6, 0.3, 0])
    counts = np.bincount(fs.to_numpy(rng.choice(5, N, p=p)), minlength=5)
    assert not counts[p == 0].any() and stats.chisquare(counts[p > 0], N * p[p > 0]).pvalue > UNLIKELY
    assert sorted(rng.choice(5, 3, False, fs.asarray(p)).tolist()) == [0, 2, 3]
    for population in 1000, 200_000, 10**15:
        picks = rng.choice(population, 1000, replace=False).tolist()
        assert len(set(picks)) == 1000 and min(picks) >= 0 and population > max(picks) > population / 2
    assert rng.choice(fs.ones((2, 3, 4)), (5, 6), axis=1).shape == (2, 5, 6, 4)
    assert rng.choice([4, 4]).item() == 4


def test_vectors(device):
    rng, cov, p = fs.random.default_rng(0), np.array([[2, -1], [-1, 1.5]]), np.array([0.2, 0.5, 0, 0.1, 0.2])
    for method in "svd", "eigh", "cholesky":
        x = fs.to_numpy(rng.multivariate_normal([1, 2], cov, N, method=method))
        np.testing.assert_allclose(np.cov(x.T), cov, atol=0.04)
        np.testing.assert_allclose(x.mean(0), [1, 2], atol=0.02)
    with pytest.warns(RuntimeWarning, match="semidefinite"):
        rng.multivariate_normal([0, 0], [[1, 2], [2, 1]])
    np.testing.assert_allclose(fs.to_numpy(rng.dirichlet(p * 3, N)).mean(0), p, atol=0.005)
    counts = fs.to_numpy(rng.multinomial(30, p, N))
    assert (counts.sum(1) == 30).all()
    np.testing.assert_allclose(np.cov(counts.T), stats.multinomial(30, p).cov(), atol=0.15)


def test_gradients_flow_through_location_and_scale(device):
    z = fs.to_numpy(fs.random.default_rng(0).standard_normal(5))
    grad = fs.grad(lambda sigma: fs.random.default_rng(0).lognormal(0, sigma, 5).sum())(fs.asarray(0.5))
    assert float(grad) == pytest.approx((z * np.exp(z / 2)).sum(), rel=1e-14)
    with pytest.raises(TypeError, match="would lose that gradient"):
        fs.grad(lambda shape: fs.random.gamma(shape))(fs.asarray(0.5))


def test_bad_arguments(device):
    rng = fs.random.default_rng(0)
    for call, message in [
        (lambda: rng.normal(0, -1), "scale must not be negative, but is -1"),
        (lambda: rng.normal([0, 1], size=3), "do not broadcast"),
        (lambda: rng.binomial(3, np.nan), "p must be from 0 to 1"),
        (lambda: rng.integers(3, 3), "from 3 to 3 is empty"),
        (lambda: rng.integers(257, dtype=fs.uint8), "out of bounds for uint8"),
        (lambda: rng.choice(3, 4, replace=False), "replace=False"),
        (lambda: rng.choice(2, p=[0.5, 0.6]), "do not add up"),
        (lambda: rng.random(-1), "negative"),
        (lambda: fs.to_numpy(rng.poisson(fs.asarray([1.0, -1.0]))), "lam must be from 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="float32 or float64"):
        rng.random(dtype=fs.int32)


def test_the_default_generator_and_copies(device):
    fs.random.seed(4)
    rng = fs.random.default_rng(4)
    same(fs.random.rand(2, 3), fs.to_numpy(rng.random((2, 3))))
    twin, out = pickle.loads(pickle.dumps(rng)), fs.empty(3)
    rng.standard_normal(out=out)
    same(fs.random.randn(3), fs.to_numpy(out))
    same(twin.standard_normal(3), fs.to_numpy(out))


def test_threads_never_share_a_draw(device):
    rng = fs.random.default_rng(0)
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda _: rng.random(), range(200)))
    assert len({x.item() for x in draws}) == 200


def test_strings_and_objects_are_picked_as_their_indices_are(device):
    def both(method, items, *args, **kwargs):
        return [getattr(fs.random.default_rng(3), method)(x, *args, **kwargs) for x in (items, len(items))]

    names = ["sun", "rain", "snow"]
    for found, indices in (both("choice", names, 9, p=[0.5, 0, 0.5]), both("permutation", names)):
        assert found.tolist() == [names[i] for i in indices.tolist()]
    for items in (names, [len, None, abs]):
        found, index = both("choice", items)
        assert not isinstance(found, np.ndarray) and found == items[index]


def test_a_list_of_arrays_is_picked_from_on_the_device(device):
    rows, rng = list(fs.arange(6).reshape(3, 2)), fs.random.default_rng(fs.random.SeedSequence(0))
    with fs.forbid_transfers():
        drawn = rng.choice(rows, 3, replace=False), rng.permutation(rows)
    assert [sorted(x.tolist()) for x in drawn] == [[[0, 1], [2, 3], [4, 5]]] * 2


@pytest.mark.parametrize("call", ["weibull(2)", "triangular(0, 1, 2)", "laplace()", "geometric(0.5)"])
def test_adding_to_a_single_draw_leaves_its_other_names_alone(device, call):
    first = total = eval(f"rng.{call}", {"rng": fs.random.default_rng(0)})
    total += 1
    assert total == first + 1


def test_a_single_float_promotes_as_numpys_python_float_does(device):
    def results(xp):
        rng, x = xp.random.default_rng(0), xp.ones(2, np.float32)
        r = xp.random.rand()
        r += 1
        narrow = [x * r, x + -((0.1 * rng.normal()) ** 2), xp.maximum(x, rng.gamma(2.0, 1.0, None))]
        return [*narrow, x * xp.sqrt(r), x * rng.random(()), x * xp.asarray(r), xp.arange(2) * r]

    assert [x.dtype for x in results(fs)] == [x.dtype for x in results(np)]
    x, r = fs.asarray(np.linspace(1, 2, 50, dtype=np.float32)), fs.random.default_rng(1).random()
    np.testing.assert_array_equal(fs.to_numpy(x * r), fs.to_numpy(x) * float(r), strict=True)
    slope = fs.grad(lambda loc: (x * fs.random.default_rng(1).normal(loc)).sum())(fs.asarray(0.0))
    assert slope.dtype == fs.float64 and float(slope) == pytest.approx(75)
