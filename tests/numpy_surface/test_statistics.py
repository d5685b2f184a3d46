"""Masked reductions, quantiles, histograms and fits, line by line against NumPy."""

from parity import agrees, refuses

import fusile as fs

test_masked_reductions = agrees("""
    m.sum(0, where=b), np.sum(i, initial=2.5), f.prod(1, initial=2, where=b), b.sum(where=b[0])
    m.max(1, initial=0, where=b), np.min(i, initial=-99), e.max(0, initial=1), np.amin(e, initial=3)
    b.any(1, where=m > 1), b.all(0, where=m > 1), f.mean(0, where=b), i.mean(where=b)
    h.var(1, ddof=1, where=b), np.std(f, where=b, keepdims=True), np.var(z, where=v > 0)
""")

test_skipping_nan = agrees("""
    np.nansum(h), np.nansum(h, 1), np.nanprod(h, 0), np.nansum(i), np.nansum(h, where=b)
    np.nanmin(h, 1), np.nanmax(h), np.nanmax(odd), np.nanmin(i, 0), np.nanmax(h, 1, initial=0, where=b)
    np.nanmean(h, 1), np.nanmean(i), np.nanvar(h, 0, ddof=2), np.nanstd(h, 1, keepdims=True), np.nanstd(k)
    np.nanargmin(h, 0), np.nanargmax(h), np.nancumsum(h, 1), np.nancumprod(h)
    np.nanmedian(h, 1), np.nanmedian(h), np.nanquantile(h, [0.1, 1], 1), np.nanpercentile(h, 30, 0)
""")

test_moments = agrees("""
    np.ptp(i, 0), np.average(m), np.average(v, weights=w), np.average(f, 1, returned=True)
    np.average(i, 0, [1, 2, 3, 4], True), np.average(c, (2, 0), np.abs(c[:, 0]).T, keepdims=True)
    np.cov(m), np.cov(v), np.cov(v, w, bias=True), np.cov(f, rowvar=False, ddof=2), np.cov(z, z * z)
    np.cov(v, t, fweights=k, aweights=w), np.cov(v, w, rowvar=False)
    np.corrcoef(m), np.corrcoef(v, k), np.corrcoef(v), np.corrcoef(z, v)
""")

METHODS = [
    "lower",
    "higher",
    "nearest",
    "inverted_cdf",
    "closest_observation",
    "linear",
    "midpoint",
    "averaged_inverted_cdf",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "median_unbiased",
    "normal_unbiased",
]

test_quantile_methods = agrees(
    "\n".join(f"np.quantile(i, np.arange(41) / 40, method={method!r})" for method in METHODS)
)

test_quantiles = agrees("""
    np.median(v), np.median(i), np.median(f, 0), np.median(c, (0, 2), keepdims=True)
    np.median(h, 1), np.median(e, 0), np.median(e, 1), np.median([np.inf, np.inf, 1]), np.median(b)
    np.quantile(f, 0.3), np.quantile(f, [[0.3], [0.9]], 1), np.percentile(h, [25, 75], 1, keepdims=True)
    np.percentile(k, 50), np.percentile(f, 50), np.quantile(long, w / 2), np.quantile(k, 1)
""")

test_histograms = agrees("""
    np.histogram(long), np.histogram(i, 4), np.histogram(f, 3), np.histogram(e), np.histogram([2, 2])
    np.histogram(long, 5, (-1, 1), density=True), np.histogram(odd, 3, (-1.5, 2.5)), np.histogram(v, t)
    np.histogram(v, [-1, 0, 2], weights=w), np.histogram(v, 2, weights=k), np.histogram(k, range(7))
    [np.histogram_bin_edges(long, rule) for rule in ("auto", "fd", "scott", "rice", "sturges", "sqrt")]
    np.histogram(k, "auto"), np.histogram(long, "sqrt", (0, 1))
    np.histogram2d(long, long[::-1], (3, 4)), np.histogram2d(v, w, t, weights=w)
    np.histogram2d(v, w, 2, [[-1, 1], [0, 3]], density=True), np.histogramdd(long.reshape(-1, 4), 2)
    np.histogram2d(f[0], f[1], 10, [[-2, 2], [0, 1]]), np.histogram2d(f[0], f[1], 2), np.quantile(m, [], 1)
    np.digitize(v, t), np.digitize(k, [1, 2, 3], True), np.digitize(k, [3, 2, 1]), np.digitize(0.5, t)
""")

test_curves = agrees("""
    np.interp(m * 2, t, v), np.interp(t, t, z), np.interp(odd, t, k, -9, 9), np.interp(0.3, t, v)
    np.interp(m * 4, v, w, period=3), np.interp(k, [2], [7.0]), np.interp(k, [0, 2, 4], [1, np.inf, 1])
    np.hanning(6), np.hamming(5), np.blackman(4), np.bartlett(5), np.hanning(1), np.hanning(0)
    np.kaiser(6, 8.6), np.kaiser(1, 2), np.kaiser(0, 2), np.kaiser(k[0], w[0])
    np.unwrap(v * 5), np.unwrap(m * 9, 4, axis=0), np.unwrap(k, period=4)
""")

test_bad_input = refuses("""
    m.max(where=b)
    m.sum(where=i)
    m[0].sum(where=b)
    np.nanargmax(h, 1)
    np.nanmin(e)
    np.average(m, weights=u)
    np.average(m, 0, u)
    np.average(u, weights=[1, -2, 1])
    np.average(v, weights=k - k)
    np.average(m, 1, b * (i[:, :1] > i[0, 0]))
    np.average(e, 0, e)
    np.cov(m, aweights=np.zeros(5))
    np.cov(c)
    np.cov(v, fweights=w)
    np.cov(v, aweights=v)
    np.quantile(v, 1.5)
    np.percentile(v, v)
    np.quantile(z, 0.5)
    np.quantile(v, 0.5, method="best")
    np.median(m, 2)
    np.histogram(v, 0)
    np.histogram(v, 2.5)
    np.histogram(v, v)
    np.histogram(odd)
    np.histogram(v, 3, (1, 0))
    np.histogram(v, weights=u)
    np.histogram2d(v, u)
    np.digitize(v, v)
    np.interp(v, t, u)
""")


def test_edges_that_follow_the_samples_have_their_gradient(device):
    x = fs.asarray([0.0, 1.0, 4.0])
    assert fs.grad(lambda x: fs.histogram(x, 2)[1].sum())(x).tolist() == [1.5, 0, 1.5]
    # The densities add up to 2 / (max - min).
    assert fs.grad(lambda x: fs.histogram(x, 2, density=True)[0].sum())(x).tolist() == [0.125, 0, -0.125]
