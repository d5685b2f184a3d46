"""Polynomials and their fits, line by line against NumPy."""

import numpy as np
import pytest
from parity import SAMPLES, agrees, refuses

import fusile as fs

test_arithmetic = agrees("""
    np.polyval(u, m), np.polyval([1, 2], k), np.polyval(u, 2), np.polyder(v, 2), np.polyadd(u, v)
    np.polysub(u, 1), np.polymul(u, v), np.vander(u), np.vander(k, 3, True)
    np.polyint(k, 2), np.polyint(u, 2, 3), np.polyint(u, 2, [1, 1j]), np.polyint(f[0]), np.polyint(k, 0)
    np.polydiv(v, u), np.polydiv(u, v), np.polydiv([1, 0, -1], [1, 1]), np.polydiv(k, 2), np.polydiv(z, w[:2])
""")

test_roots = agrees("""
    np.sort(np.roots([1, -3, 2])), np.sort(np.roots([0, 1, 0, 4, 0, 0]).imag)
    np.roots([3]), np.roots([0, 0]), np.roots([]), np.roots([2, 0]), np.roots(f[0, :2]), np.roots([1j, 2j])
    np.poly(u), np.poly(k), np.poly(z), np.poly([1j, 2, -1j]), np.poly(s), np.poly(f[0]), np.poly([])
    np.sort(abs(np.roots(z)))
""")

test_objects = agrees("""
    p = np.poly1d([0, 1, 2, 3]); p(m), p(2), p.c, p.order, len(p), p[0], p[2], p[7], list(p), np.asarray(p)
    p = np.poly1d(u); [q.coeffs for q in (p + 1, 1 - p, 2 * p, p * p, p / 2, -p, p**3, p**0, p - p, p(p))]
    p = np.poly1d(u); [q.coeffs for q in (p.deriv(), p.deriv(4), p.integ(2, 1), np.polyder(p), *p / [1, 2])]
    np.polymul([0, 0, 1, 2], [0, 3]), np.polymul(k - 3, u), np.polymul(0 * u, v), np.polymul(0, 0)
    p = np.poly1d(u); u * p, u[:1] + p, u[0] - p, u / p, (p * u).c, (p + u[0]).c, ([0, 1, 1] * p).c, (2 / p).c
    p = np.poly1d(f[0]); (p * 2.0).c, (2 * p).c, (p / 2).c, (p * 0).c, p == f[0], f[1] != p
    p = np.poly1d([1, 2], True, "s"); str(p), repr(p), np.sort(p.r), np.polyval(p, v), p == p * 1, p != p + 1
""")

test_fits = agrees("""
    np.polyfit(t, v, 2), np.polyfit(k, np.c_[v, t], 1, w=w), np.polyfit(k, v, 2.0)
    np.polyfit(t, v, 2, full=True), np.polyfit(t, np.c_[v, w], 1, None, True), np.polyfit(u, u, 2, full=True)
    np.polyfit(t, v, 1, cov=True), np.polyfit(t, np.c_[v, w], 2, w=w, cov=True), np.polyfit(t, z, 0)
    np.polyfit(t, v, 1, w=w, cov="unscaled"), np.polyfit(f[0], f[1], 1), np.polyfit(t, v, 3, 0.3, True)
""")

test_bad_input = refuses("""
    np.polyfit(t, u, 1)
    np.polyfit(t, v, -1)
    np.polyfit(u, u, 2, cov=True)
    np.polyint(u, 3, [1, 2])
    np.roots(m)
    np.poly(m)
    np.poly1d(m)
    np.poly1d(u) ** -1
""")


@pytest.mark.parametrize(("x", "degree"), [([1, 1, 1], 1), ([1, 1, 2, 2], 2), ([1, 2], 2)])
def test_too_few_distinct_points_give_the_least_fit_and_a_warning(device, x, degree):
    y = SAMPLES["v"][: len(x)]
    with pytest.warns(np.exceptions.RankWarning):
        expected = np.polyfit(x, y, degree)
    with pytest.warns(np.exceptions.RankWarning, match="barely determine"):
        found = fs.polyfit(x, y, degree)
    np.testing.assert_allclose(fs.to_numpy(found), expected, 1e-10)


def test_a_fit_can_be_replayed(device):
    slope = fs.jit(lambda x, y: fs.polyfit(x, y, 1)[0])
    x = fs.arange(5.0)
    assert [float(slope(x, a * x + 1)) for a in (2, 3, 4)] == pytest.approx([2, 3, 4])
    with pytest.warns(np.exceptions.RankWarning):
        slope(0 * x + 1, x)
