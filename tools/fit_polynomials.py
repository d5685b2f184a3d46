"""Prints src/fusile/_compiler/coefficients.py. Needs mpmath; pipe the output through `ruff format -`.

Each polynomial is the shortest whose weighted least-squares fit at Chebyshev nodes changes the result of
the function that uses it by less than a third of a rounding error.
"""

import mpmath as mp
import numpy as np

mp.mp.dps = 60
NODES = 96
HEADER = '''"""The math routines' polynomials, lowest power first. Written by tools/fit_polynomials.py."""

from fusile._dtypes import float32, float64'''


def odd_tail(function):
    """For f(x) = x + x^3 P(x^2): P, and how much an error in it matters."""

    def target(z):
        x = mp.sqrt(z)
        return (function(x) - x) / x**3, x**3 / function(x)

    return target


def exp_tail(r):
    return (mp.expm1(r) - r) / r**2, r**2 / abs(mp.expm1(r))


def cos_tail(z):
    cos = mp.cos(mp.sqrt(z))
    return (cos - 1 + z / 2) / z**2, z**2 / cos


def erf_head(z):
    x = mp.sqrt(z)
    return mp.erf(x) / x - 1, x / mp.erf(x)


def erf_tail(t):
    x = 2 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x), mp.exp(-x * x)


def normal_tail(t):
    a = 5 / (t + 0.5) - 5
    rest = mp.ncdf(-a) * mp.exp(a * a / 2) * (a + 5)
    return rest, 1 / rest


FITS = {
    "EXP": ("exp(r) = 1 + r + r^2 P(r), for |r| <= log(2) / 2", exp_tail, -0.3467, 0.3467),
    "ATANH": ("atanh(s) = s + s^3 P(s^2), for |s| <= 3 - 2 sqrt(2)", odd_tail(mp.atanh), 0, 0.02944),
    "SIN": ("sin(r) = r + r^3 P(r^2), for |r| <= pi / 4", odd_tail(mp.sin), 0, 0.617),
    "TAN": ("tan(r) = r + r^3 P(r^2), for |r| <= pi / 4", odd_tail(mp.tan), 0, 0.617),
    "COS": ("cos(r) = 1 - r^2 / 2 + r^4 P(r^2), for |r| <= pi / 4", cos_tail, 0, 0.617),
    "ATAN": ("atan(x) = x + x^3 P(x^2), for |x| <= 1", odd_tail(mp.atan), 0, 1),
    "ASIN": ("asin(x) = x + x^3 P(x^2), for |x| <= 1 / 2", odd_tail(mp.asin), 0, 0.25),
    "SINH": ("sinh(x) = x + x^3 P(x^2), for |x| <= 1", odd_tail(mp.sinh), 0, 1),
    "ERF": ("erf(x) = x + x P(x^2), for |x| <= 1", erf_head, 0, 1),
    "ERFC": ("erf(x) = 1 - exp(-x^2) P((x - 2) / (x + 2)), for 1 <= x <= 6", erf_tail, -1 / 3, 0.5),
    "NORMAL": (
        "Phi(-a) = exp(-a^2 / 2) r P(5 r - 1 / 2), with r = 1 / (a + 5), a <= 39",
        normal_tail,
        -0.387,
        0.5,
    ),
}


def fit(target, low, high, dtype):
    nodes = [low + (high - low) * (1 + mp.cospi(mp.mpf(2 * i + 1) / (2 * NODES))) / 2 for i in range(NODES)]
    samples = [(x, *target(x)) for x in nodes]
    wanted = mp.matrix([y * weight for _, y, weight in samples])
    for length in range(2, 40):
        powers = mp.matrix([[weight * x**n for n in range(length)] for x, _, weight in samples])
        coefficients = mp.lu_solve(powers.T * powers, powers.T * wanted)
        if mp.mnorm(powers * coefficients - wanted, mp.inf) < float(np.finfo(dtype).epsneg) / 3:
            return tuple(float(str(dtype(float(c)))) for c in coefficients)
    raise ArithmeticError("no polynomial is close enough")


if __name__ == "__main__":
    print(HEADER)
    for name, (meaning, *problem) in FITS.items():
        print(f"\n#: {meaning}\n{name} = {{")
        for dtype in (np.float32, np.float64):
            print(f"    {dtype.__name__}: {fit(*problem, dtype)},")
        print("}")
