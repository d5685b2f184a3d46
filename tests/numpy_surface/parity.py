"""Evaluates an expression under both namespaces, and compares values, dtypes, shapes or exception types."""

import warnings

import numpy as np
import pytest
from thinning import thin

import fusile as fs

_rng = np.random.default_rng(0)
_holes = _rng.normal(size=(4, 5))
_holes[0, 1] = _holes[2, 0] = _holes[2, 3] = _holes[3] = np.nan

SAMPLES = {
    "v": _rng.normal(size=7),
    "w": _rng.uniform(0.5, 2, size=7),
    "u": _rng.normal(size=3),
    "t": np.sort(_rng.uniform(-2, 2, size=7)),
    "m": _rng.normal(size=(4, 5)),
    "s": _rng.normal(size=(3, 3)),
    "c": _rng.normal(size=(3, 4, 5)),
    "f": _rng.normal(size=(4, 5)).astype(np.float32),
    "z": _rng.normal(size=7) + 1j * _rng.normal(size=7),
    "i": _rng.integers(-50, 50, size=(4, 5)).astype(np.int32),
    "k": np.array([3, 0, 2, 2, 5, 1, 2]),
    "b": _rng.random((4, 5)) > 0.5,
    "h": _holes,
    "odd": np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 2.5, -1.5]),
    "e": np.zeros((0, 3)),
    "long": _rng.normal(size=200),
}


def evaluate(source, xp):
    """Statements separated by semicolons, of which the last is the result."""
    *statements, expression = source.split("; ")
    used = {name: xp.asarray(x.copy()) for name, x in SAMPLES.items() if name in source}
    scope = {"np": xp, **used}
    exec("\n".join(statements), scope)
    return eval(expression, scope)


def assert_same(found, expected):
    if isinstance(expected, tuple | list):
        assert type(found) is type(expected) and len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic) and isinstance(found, fs.Array):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (found, expected)
        tolerance = 500 * np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
        np.testing.assert_allclose(fs.to_numpy(found), expected, min(tolerance, 0.01), tolerance / 20)
    else:
        assert not isinstance(expected, np.ndarray)
        assert found == expected


def _lines(table):
    return [line.strip() for line in table.strip().splitlines()]


def agrees(table):
    """A test that each line gives NumPy's result. PoCL gets every eighth line."""

    @pytest.mark.parametrize("source", _lines(table))
    def test(device, source):
        thin(device, keep=_lines(table).index(source) % 8 == 0)
        with warnings.catch_warnings(action="ignore"):
            expected = evaluate(source, np)
        assert_same(evaluate(source, fs), expected)

    return test


def refuses(table):
    """A test that each line raises the built-in exception type that NumPy raises."""

    @pytest.mark.parametrize("source", _lines(table))
    def test(source):
        with pytest.raises(Exception) as expected:
            evaluate(source, np)
        builtin = next(kind for kind in expected.type.__mro__ if kind.__module__ == "builtins")
        with pytest.raises(builtin):
            fs.to_numpy(evaluate(source, fs))

    return test
