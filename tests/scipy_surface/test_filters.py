"""`fs.scipy.ndimage` and `fs.scipy.signal` agree with SciPy, at the edges too, and differentiate."""

import numpy as np
import pytest
from checks import assert_close, assert_same, draw, launches
from differences import numeric_gradient
from thinning import thin

import fusile as fs
from fusile.scipy import ndimage, signal

their_ndimage = pytest.importorskip("scipy.ndimage")
their_signal = pytest.importorskip("scipy.signal")

MODES = ["reflect", "mirror", "nearest", "wrap", "constant", "grid-wrap", "grid-constant"]
IMAGE, WEIGHTS = draw((7, 6), float), draw((2, 3), float)


def compare(call, host=IMAGE, modules=(ndimage, their_ndimage), check=assert_close):
    check(call(modules[0], fs.asarray(host)), call(modules[1], host))


@pytest.mark.parametrize("mode", MODES)
def test_boundaries(device, mode):
    thin(device)
    compare(lambda m, x: m.convolve(x, WEIGHTS, mode=mode, cval=2, origin=(-1, 1)))
    halves = np.random.default_rng(0).integers(-60, 60, (2, 300)) / 2  # ties, and far outside
    for order, points in (0, halves), (1, halves / 2):
        compare(lambda m, x, order=order, at=points: m.map_coordinates(x, at, None, order, mode, 2))


FILTERS = {
    "wider than the image": lambda m, x: m.correlate(x, draw((12, 12), float)),
    "gaussian": lambda m, x: m.gaussian_filter(x, (0.5, 1), order=(1, 2), mode=("wrap", "nearest")),
    "uniform": lambda m, x: m.uniform_filter(x, 4, origin=1, axes=0),
    "sobel": lambda m, x: m.sobel(x, 1) + m.prewitt(x, 0),
    "laplace": lambda m, x: m.laplace(x) + m.gaussian_laplace(x, 0.3),
    "magnitude": lambda m, x: m.gaussian_gradient_magnitude(x, 0.3),
    "extremes": lambda m, x: m.maximum_filter(x, (2, 3)) - m.minimum_filter(x, footprint=WEIGHTS > 0),
    "median": lambda m, x: m.median_filter(x, 3),
    "ranks": lambda m, x: m.rank_filter(x, -3, (2, 5)) + m.percentile_filter(x, 30, 6),
}


@pytest.mark.parametrize("name", FILTERS)
def test_filters(device, name):
    thin(device)
    compare(FILTERS[name])


def test_integers_are_truncated_as_in_scipy(device):
    thin(device)
    host = np.repeat(np.arange(0, 256, 5, np.uint8), 12)  # flat runs, whose sums fall just short or not
    compare(lambda m, x: m.gaussian_filter(x, 1), host, check=assert_same)
    compare(lambda m, x: m.map_coordinates(x, [[11.25, 23.5]], order=1), host, check=assert_same)
    output = fs.empty(host.shape, np.int16)
    assert ndimage.sobel(host[::-1], output=output) is output
    assert_same(output, their_ndimage.sobel(host[::-1], output=np.int16))


def test_a_weight_of_zero_hides_nan(device):
    thin(device)
    host, weights = np.array([1, np.nan, 3, 4]), np.array([1.0, 0, 1])
    for given in weights, fs.asarray(weights):
        assert_same(ndimage.correlate(host, given), their_ndimage.correlate(host, weights))


def test_a_filter_fuses_with_what_follows(device):
    result = fs.tanh(signal.correlate2d(fs.asarray(IMAGE), WEIGHTS, "valid"))
    assert len(launches(result)) == 1
    assert_close(result, np.tanh(their_signal.correlate2d(IMAGE, WEIGHTS, "valid")))


def test_a_long_filter_takes_a_pass_for_each_fifty_terms(device):
    thin(device)
    line, holes = draw((1 << 18,), float), draw((60,), float) * (np.arange(60) != 7)
    for call in (
        lambda m, x: m.gaussian_filter(x, 8),
        lambda m, x: m.correlate1d(x, draw((70,), float)),
        lambda m, x: m.correlate(x, holes),
        lambda m, x: m.maximum_filter(x, 70),
    ):
        x = fs.asarray(line)
        with fs.profile() as p:
            found = np.asarray(call(ndimage, x))
        assert np.allclose(found, call(their_ndimage, line), 1e-12, 1e-12)
        assert len(p.launches) == 3 + 2  # the first three add the margins


def test_empty_images(device):
    x = fs.zeros((0, 3))
    for y in ndimage.gaussian_filter(x, 1), ndimage.median_filter(x, 3), ndimage.correlate(x, WEIGHTS):
        assert y.shape == (0, 3)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_signals(device, mode):
    thin(device)
    large = draw((8, 7), complex)
    for call in (
        lambda m, x: m.convolve2d(x, WEIGHTS, mode, "symm"),
        lambda m, x: m.correlate2d(x, WEIGHTS, mode, fillvalue=2),
        lambda m, x: m.correlate(x[:2, :3], large, mode),
        lambda m, x: m.correlate(x, large, mode, "fft"),
        lambda m, x: m.fftconvolve(x, WEIGHTS[:1], mode, axes=1),
        lambda m, x: m.convolve((9 * x[0]).astype(int), [3, -1], mode, "fft"),
    ):
        compare(call, modules=(signal, their_signal))


def test_gradients(device):
    thin(device)

    def loss(images, signals, x, weights, points):
        y = images.correlate(images.median_filter(x, (1, 3)), weights)
        return (images.map_coordinates(signals.fftconvolve(y, weights), points, order=1) ** 2).sum()

    hosts = [IMAGE[:4, :4], WEIGHTS, np.array([[0.3, 2.6, 3.1], [1.2, 4.5, 0.7]])]
    found = fs.grad(lambda arrays: loss(ndimage, signal, *arrays))([*map(fs.asarray, hosts)])
    for i, host in enumerate(hosts):

        def moved(x, i=i):
            return loss(their_ndimage, their_signal, *hosts[:i], x, *hosts[i + 1 :])

        assert_close(found[i], numeric_gradient(moved, host), 1e-6)


def test_under_vmap_and_jit(device):
    thin(device)
    blur = fs.jit(fs.vmap(lambda row: ndimage.gaussian_filter(row, 0.5)))
    for host in IMAGE, 2 * IMAGE:
        assert_close(blur(fs.asarray(host)), their_ndimage.gaussian_filter1d(host, 0.5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ndimage.map_coordinates(x, [[0], [0]]), NotImplementedError, "order 3"),
        (lambda x: ndimage.map_coordinates(x, [[0]], order=1), RuntimeError, "do not suit"),
        (lambda x: ndimage.sobel(x, mode="edge"), RuntimeError, "mode 'edge'"),
        (lambda x: ndimage.correlate(x, [1, 2]), RuntimeError, "does not suit 2 axes"),
        (lambda x: ndimage.correlate1d(x, [1, 2], origin=1), ValueError, "origin"),
        (lambda x: ndimage.gaussian_filter(x, [1, 2, 3]), RuntimeError, "each of 2 axes"),
        (lambda x: ndimage.median_filter(x), RuntimeError, "size or footprint"),
        (lambda x: ndimage.rank_filter(x, 9, 3), RuntimeError, "rank 9"),
        (lambda x: signal.convolve(x, [1]), ValueError, "same number of axes"),
        (lambda x: signal.convolve(x, x.T, "valid"), ValueError, "must cover"),
        (lambda x: signal.convolve2d(x, x, boundary="reflect"), ValueError, "boundary"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(fs.empty(IMAGE.shape, device="cpu"))
