import numpy as np
import pytest
from linalg_rig import assert_close, check_derivatives, sample
from thinning import thin

import fusile as fs

OF_REALS = {"rfft", "ihfft", "rfft2", "rfftn"}
ONE_AXIS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
SEVERAL_AXES = ["fftn", "ifftn", "rfftn", "irfftn"]
TWO_AXES = ["fft2", "ifft2", "rfft2", "irfft2"]


def signal(name, shape, single=False):
    dtype = np.float32 if single else np.float64
    return sample(shape, dtype if name in OF_REALS else np.result_type(dtype, 1j))


def compare(name, host, *args, **kwargs):
    x = fs.asarray(host)
    assert_close(getattr(fs.fft, name)(x, *args, **kwargs), getattr(np.fft, name)(host, *args, **kwargs))
    assert_close(x, host)


@pytest.mark.parametrize("name", ONE_AXIS)
@pytest.mark.parametrize("args", [(), (7, 0, "ortho"), (4, -1, "forward"), (1,), (1009,)])
def test_one_axis(library_device, name, args):
    compare(name, signal(name, (3, 10)), *args)


@pytest.mark.parametrize("name", SEVERAL_AXES)
@pytest.mark.parametrize(
    "args", [(), ((3, 6), (2, 0), "ortho"), ((4, 1, 5), (0, 1, 3)), ((2, 3, 4), (1, 1, 2))]
)
def test_several_axes(library_device, name, args):
    compare(name, signal(name, (2, 3, 4, 5)), *args)


@pytest.mark.parametrize("name", TWO_AXES)
def test_two_axes_in_single_precision(device, name):
    thin(device, keep=name == "ifft2")
    compare(name, signal(name, (2, 6, 5), single=True))


@pytest.mark.parametrize("n", [2, 3, 5, 7, 11, 96, 1009, 1680, 4096])
def test_any_length_stays_on_the_device(device, n):
    thin(device, keep=n not in (11, 96, 1009))
    host = signal("fft", (3, n), single=True)
    x, expected = fs.asarray(host), np.fft.fft(host.astype(np.complex128))
    with fs.profile() as profile, fs.forbid_transfers():
        fs.eval(spectrum := fs.fft.fft(x))
    assert not profile.transfers
    assert np.linalg.norm(fs.to_numpy(spectrum) - expected) < 1e-6 * np.linalg.norm(expected)


def test_a_prime_length_down_the_columns_and_back(device):
    host = signal("rfft2", (2, 11, 5), single=True)
    compare("rfft2", host)
    assert_close(fs.fft.irfft2(fs.fft.rfft2(host), (11, 5)), host)


@pytest.mark.parametrize("name", ONE_AXIS)
def test_empty_batches_and_other_dtypes(library_device, name):
    compare(name, signal(name, (0, 4)))
    compare(name, np.arange(6))


def test_views_and_out(library_device):
    host = sample((6, 9))
    out = fs.empty((3, 5), fs.complex128)
    assert fs.fft.rfft(fs.asarray(host)[::-2, 1:], out=out) is out
    assert_close(out, np.fft.rfft(host[::-2, 1:]))


def test_more_sizes_than_plans_are_kept(library_device, monkeypatch):
    if str(library_device).startswith("cuda"):
        monkeypatch.setattr("fusile._backends.cuda.fourier.MOST_PLANS", 2)
    for n in (2, 4, 8, 16, 2):
        assert complex(fs.fft.fft(fs.ones(n, fs.complex64))[0]) == pytest.approx(n, rel=1e-5)


def test_frequencies(device):
    for n in (1, 6, 7):
        assert_close(fs.fft.fftfreq(n, 0.5), np.fft.fftfreq(n, 0.5))
        assert_close(fs.fft.rfftfreq(n, d=0.5, dtype=fs.float32), np.fft.rfftfreq(n, 0.5).astype(np.float32))
    compare("fftshift", sample((4, 5)))
    compare("ifftshift", sample((4, 5)), 1)


@pytest.mark.parametrize("name", ONE_AXIS + TWO_AXES)
def test_derivatives(library_device, name):
    for n in (4, 7):
        lengths = n if name in ONE_AXIS else (2, n)
        transform = getattr(fs.fft, name)
        check_derivatives(lambda x: transform(x, lengths), signal(name, (3, 5)), forward=n == 4)  # noqa: B023


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("fft", (np.ones(4), 0)),
        ("fft", (np.ones(4), -1)),
        ("fft", (np.ones(0),)),
        ("fft", (np.ones(4), None, 1)),
        ("fft", (np.ones(4), None, -1, "both")),
        ("fft", (np.ones(4), 2.5)),
        ("irfft", (np.ones(1),)),
        ("rfft", (np.ones(4, complex),)),
        ("fftn", (np.ones((2, 2)), (2,), (0, 1))),
        ("fft2", (np.ones(4),)),
        ("fftfreq", (2.5,)),
    ],
)
def test_errors_have_numpys_type(device, name, args):
    with pytest.raises(Exception) as expected:
        getattr(np.fft, name)(*args)
    with pytest.raises(expected.type, match=name):
        getattr(fs.fft, name)(*args)


def test_replay_for_long_enough_to_become_a_graph(library_device):
    smooth = fs.jit(lambda x: fs.fft.irfft(fs.fft.rfft(x + 1)[:9], 1009) * 2)
    for seed in range(30):
        host = sample((1009,), seed=seed)
        assert_close(smooth(fs.asarray(host)), np.fft.irfft(np.fft.rfft(host + 1)[:9], 1009) * 2)
