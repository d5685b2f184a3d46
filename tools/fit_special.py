"""Prints src/fusile/scipy/special/_fits.py. Needs mpmath.

Each function is expanded in Chebyshev polynomials on its interval. The series is cut where the rest is less
than half a rounding error, and rewritten in powers of the distance from a centre.
"""

import textwrap

import mpmath as mp
import numpy as np

mp.mp.dps = 50
NODES = 56
HEADER = '''"""The special functions' polynomials. Written by tools/fit_special.py.

Each is a centre, and for each dtype the coefficients of the powers of the distance from it, lowest first.
"""

from fusile._dtypes import float32, float64'''

DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.5)


def erfcx(x):
    return mp.erfc(x) * mp.exp(x * x)


def erfcx_slope(x):
    return 2 * x * erfcx(x) - 2 / mp.sqrt(mp.pi)


def erfinv_ratio(w):
    """erfinv(x) / x, where w = -log(1 - x^2)."""
    x = mp.sqrt(-mp.expm1(-w))
    log_rest = -w - mp.log1p(x)  # of 1 - x
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_rest, mp.sqrt(w)) / x


def hankel(n, x):
    """P + iQ."""
    return mp.hankel1(n, x) * mp.sqrt(mp.pi * x / 2) * mp.expj((2 * n + 1) * mp.pi / 4 - x)


def y_rest(n, x):
    return (mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x)) / x**n


def k_rest(n, x):
    return (mp.besselk(n, x) + (-1) ** n * mp.log(x) * mp.besseli(n, x) - n / x) / x**n


def past_first_term(bessel, n):
    return of_square(lambda x: (bessel(n, x) / (x / 2) ** n - 1) / x**2)


def of_square(function):
    return lambda z: function(mp.sqrt(z))


def of_reciprocal(function, shift=0):
    return lambda r: function(1 / r - shift)


def bessel_fits(n):
    def scaled_i(x):
        return mp.besseli(n, x) * mp.exp(-x) * mp.sqrt(x)

    def scaled_k(x):
        return mp.besselk(n, x) * mp.exp(x) * mp.sqrt(x)

    half = " x / 2" * n
    yield f"J{n}", f"J{n}(x) ={half} (1 + x^2 P(x^2)), for x <= 8", past_first_term(mp.besselj, n), 0, 64, 32
    pole = " - 1 / x" * n
    meaning = f"Y{n}(x) = 2 / pi (log(x) J{n}(x){pole}) +{' x' * n} P(x^2), for x <= 8"
    yield f"Y{n}", meaning, of_square(lambda x: y_rest(n, x)), 0, 64, 32
    meaning = f"Hankel's P of order {n} is P(1 / x^2), for x >= 8"
    yield f"P{n}", meaning, of_square(lambda r: hankel(n, 1 / r).real), 0, 1 / 64, 1 / 128
    meaning = f"Hankel's Q of order {n} is P(1 / x^2) / x, for x >= 8"
    yield f"Q{n}", meaning, of_square(lambda r: hankel(n, 1 / r).imag / r), 0, 1 / 64, 1 / 128
    yield f"I{n}", f"I{n}(x) ={half} (1 + x^2 P(x^2)), for x <= 8", past_first_term(mp.besseli, n), 0, 64, 0
    meaning = f"I{n}(x) = exp(x) P(1 / x) / sqrt(x), for x >= 8"
    yield f"I{n}_FAR", meaning, of_reciprocal(scaled_i), 0, 1 / 8, 1 / 16
    meaning = f"K{n}(x) = {'1 / x + ' if n else '-'}log(x) I{n}(x) +{' x' * n} P(x^2), for x <= 1"
    yield f"K{n}", meaning, of_square(lambda x: k_rest(n, x)), 0, 1, 0
    meaning = f"K{n}(x) = exp(-x) P(1 / (x + 3)) / sqrt(x), for x >= 1"
    yield f"K{n}_FAR", meaning, of_reciprocal(scaled_k, 3), 0, 1 / 4, 1 / 8


#: A name, what it means, the function, its interval and the centre.
FITS = [
    (
        "DIGAMMA",
        "digamma(x) = (x - root) P(x), for 1 <= x <= 2",
        lambda x: mp.digamma(x) / (x - DIGAMMA_ROOT),
        1,
        2,
        1.5,
    ),
    (
        "ERFCX",
        "erfcx(x) = r P(r), with r = 1 / (x + 4) and x >= 0",
        of_reciprocal(lambda x: erfcx(x) * (x + 4), 4),
        0,
        1 / 4,
        1 / 8,
    ),
    (
        "ERFCX_SLOPE",
        "erfcx'(x) = r^2 P(r), likewise",
        of_reciprocal(lambda x: erfcx_slope(x) * (x + 4) ** 2, 4),
        0,
        1 / 4,
        1 / 8,
    ),
    ("ERFINV", "erfinv(x) = x P(w), with w = -log(1 - x^2) <= 6", erfinv_ratio, 0, 6, 3),
    (
        "ERFINV_FAR",
        "erfinv(x) = x sqrt(w) P(1 / (log(w) + 2)), for 6 <= w <= 750",
        of_reciprocal(lambda u: erfinv_ratio(mp.exp(u)) / mp.exp(u / 2), 2),
        0.115,
        0.264,
        0.1875,
    ),
    *bessel_fits(0),
    *bessel_fits(1),
]


def fits(function, low, high, centre):
    middle, radius = (mp.mpf(high) + low) / 2, (mp.mpf(high) - low) / 2
    angles = [mp.pi * (i + 0.5) / NODES for i in range(NODES)]
    values = [function(middle + radius * mp.cos(angle)) for angle in angles]
    series = [mp.fdot(values, [mp.cos(k * angle) for angle in angles]) * 2 / NODES for k in range(NODES)]
    series[0] /= 2
    has_zeros = min(values) < 0 < max(values)
    size = (max if has_zeros else min)(map(abs, values))
    for dtype in (np.float32, np.float64):
        bound = size * float(np.finfo(dtype).epsneg) / 2
        length = next(k for k in range(NODES - 4) if sum(map(abs, series[k:])) < bound)
        powers = np.polynomial.chebyshev.cheb2poly(np.array(series[:length]))
        shifted = np.polynomial.Polynomial(powers)(
            np.polynomial.Polynomial([(centre - middle) / radius, 1 / radius])
        )
        yield dtype, tuple(float(str(dtype(float(c)))) for c in shifted.coef)


if __name__ == "__main__":
    print(HEADER)
    print("\n#: The positive root, rounded, and the rest.\nDIGAMMA_ROOT = {")
    for dtype in (np.float32, np.float64):
        head = float(dtype(DIGAMMA_ROOT))
        print(f"    {dtype.__name__}: ({head}, {float(DIGAMMA_ROOT - head)}),")
    print("}")
    print("\n# fmt: off")
    for name, meaning, function, low, high, centre in FITS:
        print(f"\n#: {meaning}\n{name} = {float(centre)}, {{")
        for dtype, coefficients in fits(function, low, high, centre):
            print(
                textwrap.fill(
                    f"{dtype.__name__}: {coefficients},",
                    110,
                    initial_indent=" " * 4,
                    subsequent_indent=" " * 8,
                    break_on_hyphens=False,
                )
            )
        print("}")
