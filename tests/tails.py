"""Comparing derivatives with mpmath's by their relative error, which is what shows in a function's tails."""

import mpmath as mp
import numpy as np

import fusile as fs


def derivatives(f, x, orders):
    """An elementwise `f` at `x` and its derivatives, as pending arrays."""
    found = [f(x)]
    for _ in range(orders):
        f = fs.grad(lambda x, f=f: f(x).sum())
        found.append(f(x))
    return found


def exact_derivatives(f, points, orders):
    """The same from mpmath, with a row for each order. A step is relative, so that it suits any point."""
    rows = []
    with mp.workdps(200 if points.dtype == np.float64 else 80):  # which `diff` at least doubles
        for x in map(mp.mpf, np.float64(points).tolist()):
            steps = {"h": mp.ldexp(abs(x) or 1, -200)}
            rows.append([float(mp.re(mp.diff(f, x, order, **steps))) for order in range(orders + 1)])
    return np.array(rows).T


def assert_digits(found, expected, ulps=256, label=""):
    """Equal to `expected` rounded, within `ulps` of each element's own size. Near underflow, within less."""
    found = fs.to_numpy(found)
    info = fs.finfo(found.dtype)
    with np.errstate(over="ignore"):
        rounded = np.asarray(expected, float).astype(found.dtype).astype(float)
    tolerance = ulps * float(info.eps)
    floor = float(info.smallest_normal) * min(1, 16 * tolerance)
    np.testing.assert_allclose(found.astype(float), rounded, rtol=tolerance, atol=floor, err_msg=label)
