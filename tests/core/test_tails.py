"""Derivatives of every order keep their digits where a formula would overflow, cancel or divide by zero."""

import itertools
import math

import mpmath as mp
import numpy as np
import pytest
from tails import assert_digits, derivatives, exact_derivatives
from thinning import thin

import fusile as fs

WIDE = [1e-30, 1e-12, 0.3, 7.0, 1e12, 1e19, 1e30, 3e38]
INSIDE = [-0.999999, -0.5, -1e-10, 0.0, 1e-30, 0.3, 0.9, 0.9999]
STEEP = [-80.0, -20.0, -1e-6, 0.0, 0.3, 10.0, 40.0, 100.0]

#: A function, the same in mpmath, and where they are compared.
FUNCTIONS = {
    "tanh": (fs.tanh, mp.tanh, STEEP),
    "logaddexp": (lambda x: fs.logaddexp(x, 0), lambda x: mp.log1p(mp.exp(x)), STEEP),
    "logaddexp2": (lambda x: fs.logaddexp2(0, x), lambda x: mp.log(1 + 2**x, 2), STEEP),
    "expm1": (fs.expm1, mp.expm1, STEEP),
    "erf": (fs.erf, mp.erf, [-30.0, -8.0, -1e-6, 0.0, 0.3, 2.0, 5.0, 20.0]),
    "atan": (fs.atan, mp.atan, WIDE),
    "asinh": (fs.asinh, mp.asinh, WIDE),
    "asin": (fs.asin, mp.asin, INSIDE),
    "atanh": (fs.atanh, mp.atanh, INSIDE),
    "sinc": (fs.sinc, mp.sincpi, [0.0, 1e-20, 1e-5, 0.01, 0.15, 0.17, 0.4, 2.25]),
    "acosh": (fs.acosh, mp.acosh, [1.001, 1.5, 2.0, *WIDE[3:]]),
    "log10": (fs.log10, mp.log10, [1e-12, 1e-6, *WIDE[2:]]),
    "hypot": (lambda x: fs.hypot(x, 2), lambda x: mp.hypot(x, 2), WIDE),
    "atan2": (lambda x: fs.atan2(2, x), lambda x: mp.atan2(2, x), WIDE),
    "divide": (lambda x: 1e20 / x, lambda x: 1e20 / x, [1e-4, 1e-3, *WIDE[2:]]),
    "pow": (lambda x: x**2.5, lambda x: x**2.5, WIDE),
    "exponent": (lambda x: 0.5**x, lambda x: 0.5**x, STEEP),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_three_derivatives_in_the_tails(device, name):
    thin(device, keep=name == "tanh")
    f, exact, points = FUNCTIONS[name]
    x = fs.asarray(points, fs.float32)
    expected = exact_derivatives(exact, np.float32(points), 3)
    forward = fs.jvp(fs.grad(lambda x: f(x).sum()), (x,), (fs.ones_like(x),))[1]
    for order, found in zip([0, 1, 2, 3, 2], fs.to_numpy([*derivatives(f, x, 3), forward]), strict=True):
        assert_digits(found, expected[order], label=f"order {order}")


def test_scalar_functions_have_the_same_derivatives(device):
    f = fs.elementwise(lambda x: math.tanh(x) + fs.logaddexp(x, 0) if x < 0 else math.tanh(x))
    points = np.float32([-80, -20, -3, 0.3, 10, 40])
    expected = exact_derivatives(lambda x: mp.tanh(x) + mp.log1p(mp.exp(x)) * (x < 0), points, 3)
    assert_digits(fs.stack(derivatives(f, fs.asarray(points), 3)), expected)


@pytest.mark.parametrize(
    ("dtype", "cases"),
    [
        (
            fs.float32,
            [
                (fs.hypot, 3e38, 3e38, [0.5**0.5] * 2),
                (fs.hypot, -math.inf, 1, [-1, 0]),
                (fs.atan2, 3e-30, 4e-30, [1.6e29, -1.2e29]),
                (fs.atan2, 3e30, 4e30, [1.6e-31, -1.2e-31]),
                (fs.atan2, math.inf, 1, [0, 0]),
                (fs.atan2, 0, 0, [0, 0]),
                (fs.divide, 0, 1e-40, [math.inf, 0]),
                (fs.logaddexp, -math.inf, -math.inf, [0.5, 0.5]),
                (fs.logaddexp, math.inf, 0, [1, 0]),
                (fs.pow, math.inf, -1, [0, 0]),
            ],
        ),
        (
            fs.float16,
            [
                (fs.atan2, 300, 400, [1.6e-3, -1.2e-3]),
                (lambda x, y: fs.asinh(x) + fs.atan(y) * 1024, 1000, 1000, [1e-3, 1.024e-3]),
                (lambda x, y: (x / y) / 1024, 2**-18, 2**-18, [256, -256]),
                (lambda x, y: (fs.log(x) + y**-2) / 1024, 2**-20, 2**-6, [1024, -512]),
            ],
        ),
    ],
    ids=["float32", "float16"],
)
def test_slopes_that_fit_do_not_overflow_on_the_way(device, dtype, cases):
    found = [fs.grad(f, (0, 1))(fs.asarray(x, dtype), fs.asarray(y, dtype)) for f, x, y, _ in cases]
    assert_digits(np.array(fs.to_numpy(found)), [slopes for *_, slopes in cases], ulps=8)


def test_equal_elements_give_the_deviation_no_slope(device):
    assert fs.grad(fs.std)(fs.ones(3)).tolist() == [0, 0, 0]


def repeated_at_one_place(x):
    total = fs.ones(2)
    fs.multiply.at(total, fs.asarray([1] * len(x)), x)
    return total[1]


@pytest.mark.parametrize("product", [fs.prod, lambda x: fs.cumprod(x)[-1], repeated_at_one_place])
@pytest.mark.parametrize("factors", [[0.0, 0, 0], [0.0, 2, 1, 0, -1, 1, 3, 1, 0, 1, 0.5]])
def test_products_with_zeros_have_every_derivative(device, product, factors):
    thin(device, keep=product is fs.prod and len(factors) == 3)
    x = fs.asarray(factors)
    found = derivatives(lambda t: product(x + t), fs.zeros(()), 3)
    polynomial = np.poly(np.negative(factors))[::-1]
    assert list(fs.to_numpy(found)) == [polynomial[order] * math.factorial(order) for order in range(4)]


def test_the_slope_of_a_product_outlives_its_underflow(device):
    x = np.float32([[1e-30, 1e-30], [1e30, 1e30]])
    assert_digits(fs.grad(lambda x: x.prod(1).sum())(fs.asarray(x)), x)


def test_a_zero_in_a_running_product_wins_over_an_overflow(device):
    slope = fs.grad(lambda x: fs.cumprod(x)[-1])(fs.asarray([0, 1e30, 1e30, 1e30, 0], fs.float32))
    assert slope.tolist() == [0] * 5


def test_the_slope_of_a_product_over_several_axes(device):
    x = np.random.default_rng(0).uniform(0.5, 1.5, (7, 2, 11))
    assert_digits(fs.grad(lambda x: x.prod((2, 0)).sum())(fs.asarray(x)), x.prod((0, 2), keepdims=True) / x)


def test_powers_of_zero_have_every_derivative(device):
    thin(device)
    exponents = fs.asarray([0.0, 1, 2, 3, 4])
    found = fs.to_numpy(derivatives(lambda x: x**exponents, fs.zeros(5), 3))
    for order, power in itertools.product(range(4), range(5)):
        assert found[order][power] == (order == power) * math.factorial(order)
