"""Data for the tests of the algorithms, and the comparison with NumPy."""

from functools import partial

import ml_dtypes
import numpy as np
from differences import numeric_gradient

import fusile as fs

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [*map(np.dtype, "?bhiqBHIQefdFD"), BFLOAT16]


def sample(shape, dtype, seed=0, special=False):
    """Values of both signs, with many ties. `special` ones span the dtype, and include NaN and both zeros."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "c":
        values = np.empty(shape, dtype)
        values.real, values.imag = (sample(shape, values.real.dtype, seed + k, special) for k in (1, 2))
        return values
    values = rng.integers(-4, 5, shape).astype(dtype)
    if not special:
        return values
    if dtype.kind in "iu":
        wide = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    else:
        odd = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
        wide = np.where(rng.random(shape) < 0.3, odd, rng.normal(size=shape)).astype(dtype)
    return np.where(rng.random(shape) < 0.7, wide, values)


def same(found, expected):
    assert isinstance(found, fs.Array)
    found, expected = fs.to_numpy(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    wide = np.float32 if found.dtype == BFLOAT16 else found.dtype
    np.testing.assert_array_equal(found.astype(wide), expected.astype(wide))


def check_gradient(f, *hosts):
    """Compares the gradient of a weighted sum of `f` with central differences, in every argument."""

    def loss(*arrays):
        y = f(*arrays)
        return (y * fs.cos(fs.arange(y.size, dtype=fs.float64)).reshape(y.shape)).sum()

    def loss_with(number, moved):
        return float(loss(*map(fs.asarray, [*hosts[:number], moved, *hosts[number + 1 :]])))

    grads = fs.grad(loss, tuple(range(len(hosts))))(*map(fs.asarray, hosts))
    for number, (host, grad) in enumerate(zip(hosts, grads, strict=True)):
        expected = numeric_gradient(partial(loss_with, number), host)
        np.testing.assert_allclose(fs.to_numpy(grad), expected, rtol=1e-5, atol=1e-7)
