"""`fs.scipy.special` has SciPy's values, in its tails too, and exact derivatives."""

import math
import pickle
import subprocess
import sys

import mpmath
import numpy as np
import pytest
from checks import assert_close, draw, launches
from thinning import thin

import fusile as fs
from fusile.scipy import special

theirs = pytest.importorskip("scipy.special")
ufuncs = pytest.importorskip("scipy.special._ufuncs")  # never wrapped for the Array API

FAMILIES = {
    "gamma": "gamma gammaln loggamma gammasgn rgamma psi",
    "error": "erf erfc erfcx erfinv erfcinv ndtr log_ndtr ndtri",
    "waves": "j0 j1 y0 y1",
    "modified": "i0 i1 i0e i1e k0 k1 k0e k1e",
    "logarithms": "expit log_expit logit softplus exprel entr log1p expm1",
    "pairs": "beta betaln xlogy xlog1py rel_entr kl_div",
}
EDGES = [0.0, -0.0, 0.5, 1, -1, 2, -2, 3, 8, math.inf, -math.inf, math.nan]
TAILS = [1e-30, -1e-30, 1e-8, 1 - 1e-6, 34, 80, -80.5, 1000, -1000]


def evaluated(names, *arrays):
    """All in one kernel, as they share a shape."""
    return fs.to_numpy([getattr(special, name)(*arrays) for name in names])


def check(name, found, expected, ulps, floor=0):
    """Within `ulps` of the greater of the value and `floor`. GPUs' functions may flush the least numbers."""
    info = np.finfo(found.dtype)
    with np.errstate(over="ignore"):
        expected = np.asarray(expected, float).astype(found.dtype)
    rtol = ulps * float(info.eps)
    np.testing.assert_allclose(found, expected, rtol, rtol * floor + 1e3 * float(info.tiny), err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("family", FAMILIES)
def test_values(device, family, dtype):
    thin(device, keep=dtype is np.float32 and family == "error")
    rng, names = np.random.default_rng(0), FAMILIES[family].split()
    if family == "pairs":
        grid = np.meshgrid([0, 0.5, 1, 2, 9.5, 50], [0, 0.5, 1, 3, -0.25, -2, 12, 200])
        hosts = [np.concatenate([each.ravel(), [math.nan], rng.uniform(0, 30, 200)]) for each in grid]
    else:
        hosts = [np.concatenate([EDGES, TAILS, rng.uniform(-1, 2, 100), rng.uniform(-25, 25, 200)])]
    hosts = [each.astype(dtype) for each in hosts]
    for name, found in zip(names, evaluated(names, *map(fs.asarray, hosts)), strict=True):
        assert found.dtype == dtype
        with np.errstate(all="ignore"):
            expected = getattr(theirs, name)(*[each.astype(float) for each in hosts])
        if name in ("i0", "i1"):  # SciPy gives NaN for these limits, or not, by version
            expected = np.where(np.isinf(hosts[0]), found, expected)
        has_zeros = family == "waves" or name in ("gammaln", "loggamma", "psi", "betaln", "kl_div")
        is_steep = name in ("erfc", "erfcx", "ndtr", "log_ndtr", "beta", "betaln")
        check(name, found, expected, 1000 if is_steep else 100, floor=has_zeros)


def test_digits_where_the_plain_formula_has_none(device):
    thin(device)
    with mpmath.workdps(40):
        root, half = 1.4616321449683622, mpmath.mpf(0.5)
        for name, arguments, expected in [
            ("psi", [root], mpmath.digamma(root)),
            ("betaln", [0.5, 1e12], mpmath.log(mpmath.beta(half, 10**12))),
            ("beta", [-3.0, 2.0], 1 / 6),
            ("erfcinv", [1e-300], mpmath.findroot(lambda y: mpmath.log(mpmath.erfc(y) / 1e-300), 26)),
            ("log_ndtr", [-1e5], mpmath.log(mpmath.ncdf(-(10**5)))),
            ("j0", [1e15], mpmath.besselj(0, 10**15)),
            ("i0", [712.0], mpmath.besseli(0, 712)),
            ("gammaincc", [1e-12, 0.5], mpmath.gammainc(1e-12, half, regularized=True)),
            ("gammaincc", [4e5, 4.04e5], mpmath.gammainc(400_000, 404_000, regularized=True)),
        ]:
            (found,) = evaluated([name], *[fs.full(40, each) for each in arguments])
            check(name, found, float(expected), 500)


def ncdf_inverse(p):
    return mpmath.sqrt(2) * mpmath.erfinv(2 * p - 1)


#: References, and where to differentiate them.
SMOOTH = {
    "gamma": (mpmath.gamma, [-2.5, 0.3, 7]),
    "gammaln": (lambda x: mpmath.log(abs(mpmath.gamma(x))), [-2.3, 1, 1e6]),
    "rgamma": (mpmath.rgamma, [-3, 0, 2.5]),
    "psi": (mpmath.digamma, [-4.3, 0.01, 50]),
    "erfc": (mpmath.erfc, [-1, 0, 9]),
    "erfcx": (lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [-3, 0, 30]),
    "erfinv": (mpmath.erfinv, [-0.9999, 0, 0.5]),
    "erfcinv": (lambda x: mpmath.erfinv(1 - x), [0.001, 1, 1.5]),
    "ndtri": (ncdf_inverse, [0.001, 0.5, 0.9]),
    "log_ndtr": (lambda x: mpmath.log(mpmath.ncdf(x)), [-40, 0, 6]),
    "j0": (mpmath.j0, [-11, 0, 0.4]),
    "y0": (lambda x: mpmath.bessely(0, x), [0.1, 3, 11]),
    "i0": (lambda x: mpmath.besseli(0, x), [-11, 0, 0.4]),
    "i0e": (lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x)), [-11, 0.2, 3]),
    "k0": (lambda x: mpmath.besselk(0, x), [0.1, 0.9, 3]),
    "k0e": (lambda x: mpmath.besselk(0, x) * mpmath.exp(x), [0.1, 0.9, 3]),
    "log_expit": (lambda x: -mpmath.log1p(mpmath.exp(-x)), [-40, 0, 40]),
    "logit": (lambda x: mpmath.log(x / (1 - x)), [0.001, 0.5, 0.9]),
    "exprel": (lambda x: mpmath.hyp1f1(1, 2, x), [-5, 0, 0.4]),
    "entr": (lambda x: -x * mpmath.log(x), [0.001, 1, 9]),
}


def test_first_and_second_derivatives(device):
    """The second derivatives of order 0 are the first of order 1."""
    thin(device)
    points = {name: fs.asarray(at, float) for name, (_, at) in SMOOTH.items()}
    first = fs.grad(lambda xs: sum(getattr(special, name)(x) for name, x in xs.items()).sum())
    second = fs.grad(lambda xs: sum(first(xs).values()).sum())
    for order, found in enumerate(fs.to_numpy([first(points), second(points)]), 1):
        for name, (reference, at) in SMOOTH.items():
            with mpmath.workdps(40):
                expected = [float(mpmath.diff(reference, x, order, h=mpmath.mpf(1e-12))) for x in at]
            atol = 1e-14 * np.equal(at, 0 if name not in ("erfcinv", "ndtri", "logit") else at)
            assert np.all(abs(found[name] - expected) <= 1e-10 * np.abs(expected) + atol), (name, order)


@pytest.mark.parametrize(
    ("names", "points"),
    [
        ("beta betaln xlogy xlog1py rel_entr kl_div", [[0.5, 3, 150, 20], [2, 0.7, 0.01, 30]]),
        ("gammainc", [[0.5, 0.5, 1, 3, 3, 40, 2e5], [0.2, 4, 5, 1, 9, 40, 2e5]]),
        ("betainc", [[0.5, 2, 3, 40], [0.7, 1, 2, 30], [0.3, 0.2, 0.9, 0.5]]),
    ],
)
def test_derivatives_in_every_operand(device, names, points):
    thin(device)
    points = np.array(points, float)
    gradient = fs.grad(lambda xs, name: getattr(special, name)(*xs).sum())
    found = fs.to_numpy({name: gradient([*map(fs.asarray, points)], name) for name in names.split()})
    for name, slopes in found.items():
        for slope, point, unit in zip(slopes, points, np.eye(len(points))[..., None], strict=True):
            step, f = 1e-4 * np.sqrt(point), getattr(theirs, name)
            expected = (f(*points + step * unit) - f(*points - step * unit)) / (2 * step)
            np.testing.assert_allclose(slope, expected, rtol=1e-5, err_msg=name)


def test_a_zero_weight_has_no_nan_in_its_gradient(device):
    thin(device)
    slopes = fs.grad(lambda y: special.xlogy(fs.asarray([0.0, 2.0]), y).sum())(fs.asarray([0.0, 4.0]))
    assert slopes.tolist() == [0, 0.5]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_incomplete_gamma_and_beta(device, dtype):
    thin(device)
    rng = np.random.default_rng(0)
    a, b = 10 ** rng.uniform(-1, 3, (2, 200))
    x, p = rng.gamma(a) * rng.choice([0.5, 1, 2], 200), rng.beta(a, b) ** rng.choice([0.8, 1, 1.2], 200)
    a[:5], x[:7], p[:7] = (
        [1, 2, 2, -1, 3e5],
        [0, math.inf, -1, 1, 3e5, math.nan, 0],
        [0, 1, 2, 0.5, 1, math.nan, 0],
    )
    for names, hosts in (["gammainc", "gammaincc"], [a, x]), (["betainc", "betaincc"], [a, b, p]):
        hosts = [each.astype(dtype) for each in hosts]
        for name, found in zip(names, evaluated(names, *map(fs.asarray, hosts)), strict=True):
            check(name, found, getattr(theirs, name)(*[each.astype(float) for each in hosts]), 10_000)


def test_functions_with_an_order(device):
    thin(device)
    n, x = np.arange(5)[:, None], np.array([-3.3, 0.01, 1, 2.5, 40, 1e5])
    np.testing.assert_allclose(fs.to_numpy(special.polygamma(n, x)), theirs.polygamma(n, x), 1e-11)
    assert_close(special.multigammaln(x[3:], 3), theirs.multigammaln(x[3:], 3))
    np.testing.assert_allclose(
        fs.to_numpy(special.factorial([-1, 0, 5, 20])), [0, 1, 120, math.factorial(20)]
    )


def test_logsumexp_and_softmax(device):
    thin(device)
    x, b = 300 * draw((3, 5), float), draw(5, float)
    x[0], x[1, 0], b[0] = -math.inf, math.inf, 0
    for options in {"axis": 1}, {"axis": 1, "b": abs(b), "keepdims": True}:
        assert_close(special.logsumexp(x, **options), theirs.logsumexp(x, **options))
    options = {"axis": 1, "b": b, "return_sign": True}
    for found, expected in zip(
        special.logsumexp(x[1:], **options), theirs.logsumexp(x[1:], **options), strict=True
    ):
        assert_close(found, expected)
    counts = draw((3, 5), int)
    for name in "softmax", "log_softmax", "logsumexp":
        assert_close(getattr(special, name)(counts), getattr(theirs, name)(counts.astype(float)))


def test_results_are_float32_or_float64():
    for dtype in np.bool_, np.int16, np.int32, np.uint64, np.float16, np.float32, np.float64:
        x = fs.ones(3, dtype)
        expected = np.float32 if dtype in (np.float16, np.float32) else np.float64
        assert special.j0(x).dtype == special.xlogy(2, x).dtype == expected
    assert special.gammainc(2, x.astype(np.float16)).dtype == np.float32
    assert special.j0(1).dtype == special.gammainc(2, 1.5).dtype == np.float64


def test_what_is_not_supported_raises():
    for call in special.gamma, special.logsumexp, lambda z: special.gammainc(1, z):
        with pytest.raises(TypeError, match="complex numbers are not supported"):
            call(fs.ones(3, complex))
    with pytest.raises(TypeError, match="order must be an integer"):
        special.polygamma(0.5, 1.0)
    with pytest.raises(NotImplementedError, match="exact"):
        special.factorial(3, exact=True)


def test_they_fuse_and_answer_for_scipys_ufuncs(device):
    thin(device)
    host = abs(draw(100, float))
    x = fs.asarray(host)

    def formula(x):
        return ufuncs.gammaln(x) + ufuncs.xlogy(x, 2) * ufuncs.gammaincc(2, x)

    found = formula(x)
    assert len(launches(found)) == 1
    assert_close(found, formula(host))
    assert_close(fs.vmap(formula)(x.reshape(2, 50)), formula(host).reshape(2, 50))
    with pytest.raises(TypeError, match="'struve' is not one of Fusile's"):
        ufuncs.struve(1, x)


def test_in_users_functions(device):
    thin(device)

    def formula(x):
        return (
            special.i0e(x) + ufuncs.ndtr(x) + theirs.gammainc(2, x) + special.polygamma(1, x) * special.j0(1)
        )

    @fs.kernel
    def store(out, x):
        i = fs.simt.global_id()
        out[i] = formula(x[i])

    x = fs.asarray(abs(draw(40, float)) + 0.5)
    store(out := fs.empty_like(x), x, size=40)
    host = fs.to_numpy(x)
    assert_close(
        out,
        theirs.i0e(host)
        + theirs.ndtr(host)
        + theirs.gammainc(2, host)
        + theirs.polygamma(1, host) * theirs.j0(1),
    )
    slope = fs.grad(lambda x: fs.elementwise(lambda v: special.psi(v))(x).sum())(x)
    assert_close(slope, theirs.polygamma(1, host))


def test_functions_pickle_by_name():
    assert all(pickle.loads(pickle.dumps(f)) is f for f in (special.digamma, special.erf, special.betainc))


def test_it_is_imported_at_first_use_and_never_imports_scipy():
    code = """import sys, fusile
assert "fusile.scipy" not in sys.modules
fusile.scipy.special.erf
assert "scipy" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
