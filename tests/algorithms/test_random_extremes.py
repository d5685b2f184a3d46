"""Distributions at the ends of their parameters' ranges keep their shape and their support, or refuse."""

import math

import numpy as np
import pytest
from scipy import special, stats
from thinning import thin

import fusile as fs

pytestmark = pytest.mark.usefixtures("device")

COUNT = 40_000


def drawn(method, *parameters, **options):
    return fs.to_numpy(getattr(fs.random.default_rng(5), method)(*parameters, size=COUNT, **options))


def assert_share(flags, chance):
    assert abs(flags.mean() - chance) <= 4.5 * math.sqrt(chance * (1 - chance) / COUNT)


@pytest.mark.parametrize(
    ("method", "parameters", "mean", "deviation"),
    [
        ("poisson", [1e13], 10**13, 10**6.5),
        ("poisson", [4e16], 4 * 10**16, 2e8),
        ("poisson", [9e18], 9 * 10**18, 3e9),
        ("binomial", [4 * 10**16, 0.5], 2 * 10**16, 1e8),
        ("binomial", [2**63 - 1, 0.75], 3 * 2**61, math.sqrt(3 * 2**59)),
        ("binomial", [10**18, 1e-9], 10**9, 10**4.5),
        ("negative_binomial", [2e16, 0.5], 2 * 10**16, 2e8),
    ],
)
def test_huge_counts_are_normal_down_to_their_last_digit(method, parameters, mean, deviation):
    counts = drawn(method, *parameters)
    assert stats.kstest((counts - mean) / deviation, "norm").pvalue > 1e-3
    assert_share(counts % 2, 0.5)


@pytest.mark.parametrize("rare", [3, 12, 100])
def test_rare_outcomes_of_very_many_trials_are_poisson(device, rare):
    thin(device)
    n = 2**62 + 1
    chance = rare / n
    samples = [drawn("binomial", n, chance), 2**50 + 1 - drawn("binomial", 2**50 + 1, 1 - rare * 2.0**-50)]
    samples.append(drawn("multinomial", n, [0.5, chance, 0.5])[:, 1])
    for counts in samples:
        for most in stats.poisson.ppf([0.1, 0.5, 0.99], rare):
            assert_share(counts <= most, stats.poisson.cdf(most, rare))


def test_certain_outcomes_keep_every_trial(device):
    thin(device)
    n = 2**63 - 1
    assert set(drawn("binomial", n, 1.0)) == {n} and set(drawn("binomial", n, 0.0)) == {0}
    assert set(drawn("multinomial", n, [0.25, 0.5, 0.25]).sum(1)) == {n}


#: A draw, what makes it a standard one, and the distribution of that.
SHAPES = [
    (("standard_gamma", 2e5), lambda x: x, stats.gamma(2e5)),
    (("standard_gamma", 1e26), lambda x: (x - 1e26) / 1e13, stats.norm),
    (("beta", 1e26, 1e26), lambda x: (x - 0.5) * math.sqrt(8e26), stats.norm),
    (("beta", 2, 1e200), lambda x: x * 1e200, stats.gamma(2)),
    (("standard_t", 1e300), lambda x: x, stats.norm),
    (("f", 4, 1e308), lambda x: 4 * x, stats.chi2(4)),
    (("pareto", 1e20), lambda x: x * 1e20, stats.expon),
    (("weibull", 1e10), lambda x: x**1e10, stats.expon),
    (("power", 1e10), lambda x: x**1e10, stats.uniform),
    (("geometric", 1e-17), lambda x: x * 1e-17, stats.expon),
    (("triangular", -1e300, 0, 3e300), lambda x: x / 1e300, stats.triang(0.25, -1, 4)),
    (("triangular", -1e-300, 0, 3e-300), lambda x: x * 1e300, stats.triang(0.25, -1, 4)),
    (("uniform", -8e307, 8e307), lambda x: x / 8e307, stats.uniform(-1, 2)),
    (("integers", -(2**63), 2**63), lambda x: x / 2**63, stats.uniform(-1, 2)),
]


@pytest.mark.parametrize(("draw", "standardized", "law"), SHAPES, ids=[str(row[0]) for row in SHAPES])
def test_extreme_parameters_keep_the_shape(device, draw, standardized, law):
    thin(device, keep=draw[0] == "standard_gamma")
    assert stats.kstest(standardized(drawn(*draw)), law.cdf).pvalue > 1e-3


def test_float32_draws_keep_their_spread_and_their_range():
    x = drawn("standard_gamma", 2.0**40, dtype=fs.float32)
    assert (np.float64(x) - 2**40).std() == pytest.approx(2**20, rel=0.02)
    x = drawn("uniform", 2**24, 2**24 + 8, dtype=fs.float32)
    for value in range(2**24, 2**24 + 10, 2):
        assert_share(x == value, 0.25 * (value < 2**24 + 8))


@pytest.mark.parametrize("tiny", [1e-5, 1e-300, 1e-320])
def test_tiny_shapes_give_all_to_one_share(device, tiny):
    thin(device)
    x, shares = drawn("beta", tiny, 3 * tiny), drawn("dirichlet", [tiny, 0, 3 * tiny])
    assert ((x >= 0) & (x <= 1)).all() and not shares[:, 1].any()
    np.testing.assert_allclose(shares.sum(1), 1)
    for wins in (x > 0.5, shares[:, 0] > 0.5, drawn("f", 2 * tiny, 6 * tiny) > 1):
        assert_share(wins, 0.25)


def test_few_degrees_of_freedom_reach_the_end_of_the_floats():
    df, far = 0.002, 1e250
    tail = math.exp(df / 2 * (math.log(df) - 2 * math.log(far))) / (df / 2 * special.beta(df / 2, 0.5))
    assert_share(abs(drawn("standard_t", df)) > far, tail)


def test_the_ends_themselves_are_numpys():
    for method, parameter in [
        ("standard_gamma", 0.0),
        ("standard_gamma", math.inf),
        ("dirichlet", [0.0, 0.0]),
    ]:
        assert set(drawn(method, parameter).ravel()) == {math.inf if parameter == math.inf else 0}
    assert set(drawn("geometric", 1e-300)) == {2**63 - 1}


def test_a_list_of_bounds_may_reach_the_end_of_uint64():
    picks = fs.random.default_rng(0).integers([2**64 - 1, 4], [2**64, 5], dtype=fs.uint64)
    assert picks.tolist() == [2**64 - 1, 4]


def test_a_chance_of_zero_loses_to_the_smallest_other():
    picks = fs.random.default_rng(0).choice(4, 3, replace=False, p=[0, 5e-324, 1, 1e-310])
    assert picks.tolist() == [2, 3, 1]


@pytest.mark.parametrize(
    ("draw", "error"),
    [
        (lambda rng: rng.uniform(-3e38, 3e38, dtype=fs.float32), OverflowError),
        (lambda rng: rng.uniform([0, -1e308], 1e308), OverflowError),
        (lambda rng: rng.uniform(fs.asarray([0, -1e308]), 1e308), OverflowError),
        (lambda rng: rng.triangular(-1e308, 0, 1e308), OverflowError),
        (lambda rng: rng.choice(2**64), ValueError),
        (lambda rng: rng.poisson(1e19), ValueError),
        (lambda rng: rng.binomial(2**63, 0.5), ValueError),
        (lambda rng: rng.negative_binomial(10, 1e-18), ValueError),
        (lambda rng: rng.negative_binomial(math.nan, 0.5), ValueError),
    ],
)
def test_what_does_not_fit_is_refused(draw, error):
    with pytest.raises(error, match=r"uniform|triangular|choice|poisson|binomial"):
        fs.synchronize(draw(fs.random.default_rng(0)))
