"""Libraries that know nothing of Fusile, run on its arrays and on NumPy's. A missing one skips its tests."""

import numpy as np
import pytest

import fusile as fs

_rng = np.random.default_rng(0)
LABELS = _rng.integers(0, 3, 60)
SAMPLES = _rng.standard_normal((60, 5)) * [5, 4, 3, 2, 1] + LABELS[:, None]
TARGETS = SAMPLES @ [1.0, -2, 0, 3, 1] + _rng.standard_normal(60)


def compare(device, program, *hosts):
    found, expected = program(*fs.to_device(hosts, device)), program(*hosts)
    for ours, theirs in zip(fs.tree.leaves(found), fs.tree.leaves(expected), strict=True):
        assert type(ours) is fs.Array and ours.device == device
        np.testing.assert_allclose(fs.to_numpy(ours), theirs, rtol=1e-7, atol=1e-9)


@pytest.fixture
def sklearn():
    module = pytest.importorskip("sklearn")
    with module.config_context(array_api_dispatch=True):
        yield module


def test_standard_scaler(device, sklearn):
    from sklearn.preprocessing import StandardScaler

    compare(device, lambda x: StandardScaler().fit_transform(x), SAMPLES)


@pytest.mark.parametrize("solver", ["full", "covariance_eigh"])
def test_pca(quick_device, sklearn, solver):
    from sklearn.decomposition import PCA

    def program(x):
        model = PCA(3, svd_solver=solver).fit(x)
        return model.transform(x), model.explained_variance_, model.score_samples(x)

    compare(quick_device, program, SAMPLES)


def test_ridge(device, sklearn):
    from sklearn.linear_model import Ridge

    compare(device, lambda x, y: Ridge(0.5, solver="svd").fit(x, y).predict(x), SAMPLES, TARGETS)


def test_linear_discriminant_analysis(quick_device, sklearn):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    def program(x, y):
        model = LinearDiscriminantAnalysis().fit(x, y)
        return model.predict(x), model.predict_proba(x)

    compare(quick_device, program, SAMPLES, LABELS)


@pytest.mark.parametrize(
    "call",
    [
        "scipy.special.logsumexp(x, axis=1)",
        "scipy.special.softmax(x, axis=0)",
        "scipy.special.erf(x)",
        "scipy.stats.zscore(x)",
        "scipy.stats.skew(x)",
        "scipy.stats.entropy(abs(x))",
        "scipy.fft.rfft(x, axis=0)",
        "scipy.integrate.trapezoid(x, dx=0.5)",
        "scipy.cluster.vq.whiten(x)",
    ],
)
def test_scipy(quick_device, call):
    scipy = pytest.importorskip("scipy")
    compare(quick_device, lambda x: eval(call, {"scipy": scipy, "x": x}), SAMPLES)


def test_einops(device):
    einops = pytest.importorskip("einops.array_api")

    def program(x):
        return (
            einops.rearrange(x, "(a b) c -> b (c a)", a=4),
            einops.reduce(x, "(a b) c -> a", "mean", b=6),
            einops.repeat(x, "a b -> a (r b)", r=2),
            einops.pack([x, x[:, 0]], "a *")[0],
        )

    compare(device, program, SAMPLES)


@pytest.mark.parametrize(
    "call",
    [
        "(a - a.mean('time')) / a.std('time')",
        "np.exp(a).sel(site=['b', 'd']).T",
        "a.where(a > 0).sum('site')",
        "xr.concat([a, a * 2], 'run').max('time')",
        "a.isel(time=slice(None, None, 7)).cumsum('time')",
        "a.groupby('label').mean()",
        "xr.dot(a, a, dim='time')",
    ],
)
def test_xarray(quick_device, call):
    xr = pytest.importorskip("xarray")

    def program(x):
        a = xr.DataArray(x, {"site": list("abcde"), "label": ("time", LABELS)}, ["time", "site"])
        return eval(call, {"np": np, "xr": xr, "a": a}).data

    compare(quick_device, program, SAMPLES)
