"""Activations, losses, layers and optimizers far out and at infinity, against mpmath or a wider dtype."""

import math
from functools import partial

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from tails import assert_digits, derivatives, exact_derivatives
from thinning import thin

import fusile as fs
from fusile import nn

pytestmark = pytest.mark.usefixtures("device")

INF = math.inf


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def against_zero(x):
    return fs.stack([x, fs.zeros_like(x)], -1)


def first_class(x):
    return nn.cross_entropy(against_zero(x), fs.zeros(len(x), fs.int32), "none")


def certain_first_class(x):
    return nn.cross_entropy(against_zero(x), against_zero(fs.ones_like(x)), "none")


def binary(target):
    return lambda x: nn.binary_cross_entropy(x, fs.full_like(x, target), "none")


#: A function, the same in mpmath, and its values at -inf and +inf.
CURVES = {
    "sigmoid": (nn.sigmoid, sigmoid, [0, 1]),
    "softplus": (nn.softplus, softplus, [0, INF]),
    "silu": (nn.silu, lambda x: x * sigmoid(x), [0, INF]),
    "gelu": (nn.gelu, lambda x: x * mp.ncdf(x), [0, INF]),
    "tanh gelu": (
        partial(nn.gelu, approximate=True),
        lambda x: x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
        [0, INF],
    ),
    "elu": (nn.elu, lambda x: x if x > 0 else mp.expm1(x), [-1, INF]),
    "flat leaky_relu": (partial(nn.leaky_relu, slope=0), lambda x: max(x, 0), [0, INF]),
    "softmax": (lambda x: nn.softmax(against_zero(x))[:, 0], sigmoid, [0, 1]),
    "log_softmax": (lambda x: nn.log_softmax(against_zero(x))[:, 0], lambda x: -softplus(-x), [-INF, 0]),
    "cross_entropy": (first_class, lambda x: softplus(-x), [INF, 0]),
    "soft cross_entropy": (certain_first_class, lambda x: softplus(-x), [INF, 0]),
    "binary, of 1": (binary(1), lambda x: softplus(-x), [INF, 0]),
    "binary, of 0": (binary(0), softplus, [0, INF]),
    "binary, of 1/4": (binary(0.25), lambda x: softplus(x) - x / 4, [INF, INF]),
}
POINTS = [-700, -89, -80, -30, -12, -7, -3, -0.4, 0.3, 2.5, 7, 12, 20, 80, 89, 700]


@pytest.mark.parametrize("name", CURVES)
def test_tails_and_limits_to_third_order(device, name):
    thin(device, keep=name in ("gelu", "softplus"))
    f, exact, limits = CURVES[name]
    x = fs.asarray([*POINTS, -3e38, 3e38, -INF, INF], fs.float32)
    expected = exact_derivatives(exact, np.float32([*POINTS, -800, 800, -800, 800]), 3)
    ends = np.where(np.isinf(limits), expected[1, -2:] * [-3e38, 3e38], limits)
    expected[0, -4:] = [*ends, *limits]
    slope = fs.grad(lambda x: f(x).sum())
    forward = [fs.jvp(g, (x,), (fs.ones_like(x),))[1] for g in (f, slope)]
    for order, found in zip([0, 1, 2, 3, 1, 2], fs.to_numpy(derivatives(f, x, 3) + forward), strict=True):
        assert_digits(found, expected[order], label=f"order {order}")


@pytest.mark.parametrize(("dtype", "ulps"), [(fs.float16, 1), (fs.bfloat16, 1), (fs.float64, 1024)], ids=str)
def test_activations_keep_their_tails_in_other_dtypes(device, dtype, ulps):
    thin(device)
    points, curves = np.array(POINTS, dtype), list(CURVES.values())[:6]
    found = fs.to_numpy([derivatives(f, fs.asarray(points), 1) for f, *_ in curves])
    for name, rows, (_, exact, _) in zip(CURVES, found, curves, strict=False):
        assert_digits(np.array(rows), exact_derivatives(exact, points, 1), ulps, name)


@pytest.mark.parametrize("dtype", [fs.float32, fs.float64], ids=str)
def test_gelu_is_as_exact_as_its_argument_allows(dtype):
    x = np.linspace(-12.5, 6, 999).astype(dtype)
    with mp.workdps(30):
        expected = np.array([float(v * mp.ncdf(v)) for v in x.tolist()])
    error = abs(fs.to_numpy(nn.gelu(x)) / expected - 1) / np.finfo(dtype).eps
    assert (error < 6 + np.minimum(x, 0) ** 2 / 2).all()


def test_activations_work_in_scalar_functions():
    x = fs.asarray([*POINTS, -INF, INF], fs.float32)
    inlined = fs.elementwise(lambda x: nn.gelu(x) + nn.silu(x) + nn.leaky_relu(x, 0.0) + nn.sigmoid(x))
    plain = derivatives(lambda x: nn.gelu(x) + nn.silu(x) + nn.leaky_relu(x, 0.0) + nn.sigmoid(x), x, 1)
    assert_digits(fs.stack(derivatives(inlined, x, 1)), fs.to_numpy(plain), 8)


def test_a_nan_is_not_hidden_and_nor_is_a_tie_at_infinity():
    x = fs.asarray([[math.nan, 0, 1], [INF, INF, 0], [-INF, -INF, -INF]], fs.float32)
    results = [nn.softmax(x), nn.log_softmax(x), nn.cross_entropy(x, [0, 1, 2], "none")]
    results += [f(x[0, :1]) for f, *_ in list(CURVES.values())[:6]]
    assert all(np.isnan(result).all() for result in fs.to_numpy(results))


def test_what_is_masked_out_leaves_no_trace_in_a_gradient():
    x = fs.asarray([[0, -INF, 0], [-INF, -INF, -INF]], fs.float32)

    def first_row(losses):
        return fs.where(fs.asarray([True, False]), losses, 0).sum()

    def surprise(x):
        return first_row(-(fs.log(nn.softmax(x)) * fs.asarray([1, 0, 0], fs.float32))[:, 0])

    for loss in (surprise, lambda x: first_row(nn.cross_entropy(x, [0, 0], "none"))):
        assert fs.grad(loss)(x).tolist() == [[-0.5, 0, 0.5], [0, 0, 0]]
    value, slope = fs.value_and_grad(nn.cross_entropy)(x[:1], np.float32([[0.75, 0, 0.25]]))
    assert (float(value), slope.tolist()) == (pytest.approx(math.log(2)), [[-0.25, 0, 0.25]])


def test_a_mean_fits_where_its_sum_does_not():
    huge, zeros = fs.full(64, 3e38, fs.float32), fs.zeros(64, fs.float32)
    one_error = fs.where(fs.arange(64) == 0, 2.0**65, zeros)
    found = [f(huge, zeros) for f in (nn.l1_loss, nn.huber_loss, nn.binary_cross_entropy)]
    found += [first_class(-huge)[0], nn.AvgPool(64)(huge[None, None])[0, 0, 0], nn.mse_loss(one_error, zeros)]
    assert_digits(np.array(fs.to_numpy(found)), [3e38] * 5 + [2.0**124], 8)
    half = fs.full((1, 1, 64), 6e4, fs.float16)
    assert float(nn.AvgPool(64)(half)[0, 0, 0]) == 6e4
    assert float(nn.mse_loss(half, -half)) == pytest.approx(1.44e10)


def standardized(x, axis, eps, centred):
    """With the pullback of a cotangent, in float64."""
    x = x.astype(np.float64)
    deviation = x - x.mean(axis, keepdims=True) * centred
    spread = np.sqrt((deviation**2).mean(axis, keepdims=True) + eps)
    y = deviation / spread
    return (
        y,
        lambda g: (
            (g - g.mean(axis, keepdims=True) * centred - y * (g * y).mean(axis, keepdims=True)) / spread
        ),
    )


@pytest.mark.parametrize("eps", [1e-5, 0])
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm, nn.BatchNorm])
def test_normalization_takes_any_size(device, kind, eps):
    thin(device, keep=kind is nn.LayerNorm and eps > 0)
    rng = np.random.default_rng(0)
    sizes = np.array([1e-30, 1e-12, 1, 1e13, 1e15, 1e20, 1e30, 2e38])[:, None]
    x, g = np.float32(rng.uniform(-1, 1.5, (8, 40)) * sizes), np.float32(rng.standard_normal((8, 40)))
    expected, pullback = standardized(x, 1, eps, centred=kind is not nn.RMSNorm)
    layer = kind(8 if kind is nn.BatchNorm else 40, eps=eps)
    y, pull = fs.vjp(lambda x: layer(x.T).T if kind is nn.BatchNorm else layer(x), fs.asarray(x))
    for found, rows in [(y, expected), (pull(g)[0], pullback(g))]:
        largest = abs(rows).max(1, keepdims=True)
        assert_allclose(np.float64(fs.to_numpy(found) / largest), np.float64(rows / largest), atol=1e-5)


def test_group_norm_takes_channels_of_unlike_sizes(device):
    thin(device)
    rng = np.random.default_rng(0)
    sizes = np.array([[1e-30, 1e-28], [0, 1e-25], [1, 1e30], [1e-20, 2e38]])[:, :, None]
    x, g = np.float32(rng.uniform(-1, 1.5, (4, 2, 20)) * sizes), np.float32(rng.standard_normal((4, 40)))
    expected, pullback = standardized(x.reshape(4, 40), 1, 0, centred=True)
    y, pull = fs.vjp(lambda x: nn.GroupNorm(4, 8, eps=0)(x).reshape(4, 40), fs.asarray(x.reshape(1, 8, 20)))
    for found, rows in [(y, expected), (pull(g)[0].reshape(4, 40), pullback(g))]:
        largest = abs(rows).max(1, keepdims=True)
        assert_allclose(np.float64(fs.to_numpy(found) / largest), np.float64(rows / largest), atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_group_norm_of_nothing(shape):
    grads = fs.grad(lambda layer: layer(fs.zeros(shape, fs.float32)).sum())(nn.GroupNorm(2, 4))
    assert grads.weight.tolist() == grads.bias.tolist() == [0] * 4


def test_a_huge_constant_row_normalizes_to_zero():
    assert nn.LayerNorm(4)(fs.full((1, 4), 2.0**120, fs.float32)).tolist() == [[0] * 4]


def test_half_precision_attention_takes_scores_beyond_its_range(device):
    thin(device)
    rng = np.random.default_rng(0)
    q, k, v = np.float16(rng.standard_normal((3, 2, 20, 32)))
    q[0], k[0] = 300 * q[0], 300 * k[0]
    found, expected = (
        fs.to_numpy(fs.value_and_grad(lambda *a: (nn.attention(*a) * v).sum(), (0, 1, 2))(*arrays))
        for arrays in ((q, k, v), np.float32([q, k, v]))
    )
    assert abs(np.float64(q) @ k.mT).max() / 32**0.5 > 2 * 65504
    for ours, theirs in zip(fs.tree.leaves(found), fs.tree.leaves(expected), strict=True):
        assert ours.dtype == np.float16
        assert_allclose(ours, theirs, atol=0.02, rtol=0.01)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(fs.float32, [1e-42, 1e-25, 1, 1e20, 2.7e37]), (fs.float64, [1e-300, 1e300]), (fs.float16, [5e3])],
    ids=str,
)
def test_the_global_norm_takes_any_size(dtype, sizes):
    for size in sizes:
        a, b = np.array([3, 4], dtype) * dtype.type(size), np.array([12], dtype) * dtype.type(size)
        grads = [fs.asarray(a), None, fs.asarray(b)]
        assert_digits(fs.optim.global_norm(grads), math.hypot(*a.tolist(), *b.tolist()), 4)
        clipped = fs.optim.clip_by_global_norm(grads, 13 * 2.0**-10)
        assert_digits(clipped[0], np.array([3, 4]) * 2.0**-10 if size >= 1 else a, 4)


def test_a_global_norm_of_zero_has_no_slope():
    assert fs.grad(fs.optim.global_norm)(fs.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize("eps", [1e-8, 1e-36])
def test_adam_takes_gradients_whose_squares_do_not_fit(eps):
    sizes = np.float32([0, 1e-30, 1e-21, 1, 1e19, 1e21, 1e30, 1e38])
    optimizer = fs.optim.Adam(0.1, betas=(0.5, 0.75), eps=eps)
    p = fs.zeros(len(sizes), fs.float32)
    state, expected, mean, square = optimizer.init(p), 0, 0, 0
    for step, factor in enumerate([1, -3, 1e-3, *[1e-5] * 20, 0.5], start=1):
        g = np.float64(sizes * np.float32(factor))
        p, state = optimizer.update(p, np.float32(g), state)
        mean, square = 0.5 * mean + 0.5 * g, 0.75 * square + 0.25 * g * g
        expected -= 0.1 * mean / (1 - 0.5**step) / (np.sqrt(square / (1 - 0.75**step)) + eps)
    assert_allclose(fs.to_numpy(p), expected, rtol=1e-4)
