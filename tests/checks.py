"""What the tests of the core share."""

import numpy as np

import fusile as fs

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "complex64": 2e-5}


def draw(shape, dtype=np.float32, seed=0):
    """Small numbers of both signs, the same on every run."""
    rng = np.random.default_rng([seed, *np.atleast_1d(shape).astype(int)])
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        low, high = {"b": (0, 2), "u": (0, 10), "i": (-9, 10)}[dtype.kind]
        return rng.integers(low, high, shape).astype(dtype)
    values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)
    return np.asarray(values).astype(dtype)


def pair(shape, dtype=np.float32, seed=0):
    host = draw(shape, dtype, seed)
    return host, fs.asarray(host)


def assert_same(found, expected):
    """The same dtype, shape and bits, but for the payloads of NaNs."""
    found, expected = fs.to_numpy(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.dtype == fs.bfloat16:
        found, expected = found.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(found, expected)
    if found.dtype.kind == "f":
        np.testing.assert_array_equal(
            np.signbit(found) | np.isnan(found), np.signbit(expected) | np.isnan(found)
        )


def assert_close(found, expected, tolerance=None):
    """The same dtype and shape, and values that differ by what reordering a sum explains."""
    found, expected = fs.to_numpy(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.dtype.kind in "biu":
        return np.testing.assert_array_equal(found, expected)
    tolerance = tolerance or TOLERANCES.get(found.dtype.name, 1e-12)
    found, expected = found.astype(np.complex128), expected.astype(np.complex128)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale)


def launches(*trees):
    """The names of the kernels that evaluating the trees launches."""
    with fs.profile() as profile:
        fs.synchronize(*trees)
    return [launch.name for launch in profile.launches]
