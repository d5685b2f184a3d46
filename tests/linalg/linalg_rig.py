import numpy as np
from differences import central_difference

import fusile as fs

DTYPES = [np.float32, np.float64, np.complex64, np.complex128]


def sample(shape, dtype=np.float64, seed=0):
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(a):
    return a.conj().mT


def well_conditioned(shape, dtype=np.float64):
    """Its largest elements are off the diagonal, so that LU has to exchange rows."""
    n = shape[-1]
    return (sample(shape, dtype) / (4 * n**0.5) + np.roll(np.eye(n), 1, 0)).astype(dtype)


def positive_definite(shape, dtype=np.float64):
    a = well_conditioned(shape, dtype)
    return a @ adjoint(a)


def assert_close(found, expected):
    found, expected = fs.to_numpy(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = 2000 * np.finfo(found.dtype).eps if found.dtype.kind in "fc" else 0
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale)


def check_derivatives(f, x, forward=False):
    """Compares the derivative of `f` along a random direction with a central difference."""
    direction = sample(x.shape, x.dtype, seed=1)
    difference = central_difference(lambda moved: fs.to_numpy(f(fs.asarray(moved))), [x], [direction])
    cotangent = sample(difference.shape, difference.dtype, seed=2)
    (gradient,) = fs.vjp(f, fs.asarray(x))[1](fs.asarray(cotangent))
    along = (fs.to_numpy(gradient) * direction).sum().real
    np.testing.assert_allclose(along, (cotangent * difference).sum().real, rtol=1e-5, atol=1e-7)
    if forward:
        tangent = fs.jvp(f, [fs.asarray(x)], [fs.asarray(direction)])[1]
        np.testing.assert_allclose(fs.to_numpy(tangent), difference, rtol=1e-5, atol=1e-6)
