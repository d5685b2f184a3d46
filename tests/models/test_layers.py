"""Each layer against its formula in NumPy, and its gradient against finite differences of that formula."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusile as fs
from fusile import nn

pytestmark = pytest.mark.usefixtures("device")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def is_float(leaf):
    return isinstance(leaf, fs.Array | np.ndarray) and leaf.dtype.kind == "f"


def scrambled(layer):
    """With no zeros and ones among its weights, which would hide mistakes."""
    seeds = itertools.count(1)
    return fs.tree.map(
        lambda p: fs.asarray(normal(*p.shape, seed=next(seeds)) / 2) if is_float(p) else p, layer
    )


def check(f, formula, *args):
    """`f(*args)` is `formula(*args)`, and has its slope along a random direction in each floating leaf."""
    exact = fs.tree.map(lambda x: np.float64(x) if is_float(x) else x, fs.to_numpy(args))
    expected = formula(*exact)
    weights = normal(*np.shape(expected), seed=99)
    value, pullback = fs.vjp(f, *fs.to_device(args, fs.device(None)))
    value, grads = fs.to_numpy((value, pullback(fs.asarray(weights))))
    assert value.dtype == np.float32
    assert value.shape == np.shape(expected)
    assert_allclose(value, expected, rtol=1e-4, atol=1e-4)
    for leaf, g in zip(fs.tree.leaves(exact), fs.tree.leaves(grads), strict=True):
        if g is not None:
            step = 1e-6 * np.float64(normal(*leaf.shape, seed=7))
            leaf += step
            above = formula(*exact)
            leaf -= 2 * step
            below = formula(*exact)
            leaf += step
            assert_allclose((g * step).sum(), ((above - below) * weights).sum() / 2, rtol=2e-3, atol=1e-10)


def call(layer, *args):
    return layer(*args)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_dense():
    check(
        call, lambda m, x: np.tanh(x @ m.weight + m.bias), scrambled(nn.Dense(5, 3, fs.tanh)), normal(2, 4, 5)
    )


def test_a_layer_converts_its_input_to_the_dtype_of_its_weights():
    layer = fs.to_device(nn.Dense(5, 3, bias=False, rng=0), fs.device(None), fs.float16)
    result = layer(normal(4, 5))
    assert result.dtype == fs.float16
    assert_allclose(fs.to_numpy(result), normal(4, 5) @ fs.to_numpy(layer.weight), atol=1e-2)


def test_a_seed_fixes_the_weights():
    first, again, other = (fs.to_numpy(nn.MultiHeadAttention(8, 2, rng=seed)) for seed in (1, 1, 2))
    assert_array_equal(first.key.weight, again.key.weight)
    assert (first.key.weight != other.key.weight).all()
    assert (first.key.weight != first.query.weight).all()


def test_activations():
    formulas = {
        nn.relu: lambda x: np.maximum(x, 0),
        nn.leaky_relu: lambda x: np.maximum(x, 0.01 * x),
        nn.elu: lambda x: np.where(x > 0, x, np.exp(x) - 1),
        nn.sigmoid: sigmoid,
        nn.silu: lambda x: x * sigmoid(x),
        nn.softplus: lambda x: np.log(1 + np.exp(x)),
        nn.gelu: lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
        nn.softmax: softmax,
        nn.log_softmax: lambda x: np.log(softmax(x)),
    }
    for f, formula in formulas.items():
        check(f, formula, 2 * normal(3, 20))


def test_activations_and_their_slopes_are_finite_far_out():
    x = fs.asarray([-1e4, -100, 0, 100, 1e4], fs.float32)
    functions = [nn.elu, nn.sigmoid, nn.silu, nn.softplus, nn.gelu, nn.softmax, nn.log_softmax]
    results = fs.value_and_grad(lambda x: sum(f(x) for f in functions).sum())(x)
    assert all(np.isfinite(result).all() for result in fs.to_numpy(results))


@pytest.mark.parametrize(
    ("f", "slopes", "curvatures"),
    [(nn.sigmoid, [0, 0, 0.25, 0], [0, 0, 0, 0]), (nn.silu, [0, 0, 0.5, 1], [0, 0, 0.5, 0])],
)
def test_forward_and_second_derivatives_are_right_where_exp_overflows(f, slopes, curvatures):
    x = fs.asarray([-1e4, -95, 0, 95], fs.float32)
    slope = fs.grad(lambda x: f(x).sum())
    assert_allclose(fs.to_numpy(fs.jvp(f, (x,), (fs.ones_like(x),))[1]), slopes, atol=1e-6)
    assert_allclose(fs.to_numpy(fs.grad(lambda x: slope(x).sum())(x)), curvatures, atol=1e-6)


def test_masked_softmax_has_a_forward_and_a_second_derivative():
    mask, weights = np.arange(20) % 3 > 0, normal(20, seed=1)

    def slope(x):
        p = softmax(np.where(mask, x, -np.inf))
        return p * (weights - (p * weights).sum(-1, keepdims=True))

    def masked(x):
        return nn.softmax(x, where=mask)

    check(fs.grad(lambda x: (masked(x) * weights).sum()), slope, normal(20))
    _, tangent = fs.jvp(masked, (fs.asarray(normal(20)),), (fs.asarray(weights),))
    assert_allclose(fs.to_numpy(tangent), slope(normal(20)), atol=1e-6)  # the Jacobian is symmetric


def test_cross_entropy():
    labels = np.array([[0, 19, 3], [5, 5, 7]])
    logits = normal(2, 3, 20)
    check(
        nn.cross_entropy,
        lambda x, y: -np.log(np.take_along_axis(softmax(x), y[..., None], -1)).mean(),
        logits,
        labels,
    )
    check(nn.cross_entropy, lambda x, p: -(p * np.log(softmax(x))).sum(-1).mean(), logits, softmax(-logits))


def test_cross_entropy_has_a_second_derivative():
    logits, labels, direction = normal(1, 20), np.array([3]), normal(1, 20, seed=1)
    slope = fs.grad(lambda x: nn.cross_entropy(x, labels))
    found = fs.grad(lambda x: (slope(x) * direction).sum())(fs.asarray(logits))
    p = softmax(logits)
    assert_allclose(fs.to_numpy(found), p * (direction - (p * direction).sum()), atol=1e-6)


def test_cross_entropy_makes_no_array_but_its_gradient():
    logits, labels = fs.asarray(normal(256, 1000)), fs.asarray(np.arange(256))
    fs.synchronize(logits, labels)
    before = fs.memory_stats(reset_peak=True).used
    fs.synchronize(fs.value_and_grad(nn.cross_entropy)(logits, labels))
    assert fs.memory_stats().peak - before < 1.2 * logits.nbytes


def test_cross_entropy_takes_ruled_out_classes_and_sums_half_precision_in_float32():
    logits = fs.asarray([[0, -np.inf, 0], [60000, 0, -60000]], fs.float16)
    losses = fs.to_numpy(nn.cross_entropy(logits, [0, 2], "none"))
    assert losses.dtype == np.float32
    assert_allclose(losses, [math.log(2), 120000])
    assert_allclose(fs.to_numpy(nn.cross_entropy(logits, np.float32([[1, 0, 0], [0, 0, 1]]), "none")), losses)


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_that_is_no_class_raises(label):
    with pytest.raises(
        IndexError, match=f"cross_entropy: labels go from 0 to 3, but one is {label}"
    ) as caught:
        fs.synchronize(nn.cross_entropy(normal(2, 4), [0, label]))
    assert isinstance(caught.value, fs.KernelError)


@pytest.mark.parametrize(("loss", "curvature"), [(nn.mse_loss, 2), (nn.huber_loss, 1)])
def test_a_squared_error_is_curved_at_its_minimum(loss, curvature):
    x = fs.asarray([0, 0.5], fs.float32)
    slope = fs.grad(lambda x: loss(x, fs.zeros_like(x), "sum"))
    assert fs.grad(lambda x: slope(x).sum())(x).tolist() == [curvature] * 2


def test_other_losses():
    formulas = {
        nn.mse_loss: lambda x, y: (x - y) ** 2,
        nn.l1_loss: lambda x, y: abs(x - y),
        nn.huber_loss: lambda x, y: np.where(abs(x - y) < 1, (x - y) ** 2 / 2, abs(x - y) - 0.5),
        nn.binary_cross_entropy: lambda x, y: -y * np.log(sigmoid(x)) - (1 - y) * np.log(sigmoid(-x)),
    }
    for f, formula in formulas.items():
        check(f, lambda x, y, formula=formula: formula(x, y).mean(), normal(30), sigmoid(normal(30, seed=1)))


def convolve(m, x):
    n_out, per_group, *size = m.weight.shape
    spans = [(n - 1) * d for n, d in zip(size, m.dilation, strict=True)]
    margins = [(s // 2, s - s // 2) for s in spans] if m.padding == "same" else [(p, p) for p in m.padding]
    x = np.pad(x, [(0, 0), (0, 0), *margins])
    positions = [len(range(0, n - span, s)) for n, span, s in zip(x.shape[2:], spans, m.stride, strict=True)]
    y = np.zeros((len(x), n_out, *positions))
    for out, *at in np.ndindex(y.shape[1:]):
        for channel, *tap in np.ndindex(m.weight.shape[1:]):
            source = out // (n_out // m.groups) * per_group + channel
            place = np.multiply(at, m.stride) + np.multiply(tap, m.dilation)
            y[:, out, *at] += m.weight[out, channel, *tap] * x[:, source, *place]
    return y + m.bias.reshape(-1, *[1] * len(size))


@pytest.mark.parametrize(
    ("size", "extents", "options"),
    [
        (3, (9,), {"stride": 2, "padding": 1}),
        (4, (7,), {"padding": "same", "groups": 2}),
        ((3, 2), (7, 6), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3), "groups": 2}),
        ((3, 3), (11, 5), {"stride": (3, 1), "dilation": (2, 1)}),
    ],
)
def test_conv(size, extents, options):
    check(call, convolve, scrambled(nn.Conv(2, 4, size, **options)), normal(2, 2, *extents))


def test_pooling():
    def windows(x, fill):
        x = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
        return np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]

    x = normal(2, 3, 6, 7) - 3
    check(nn.MaxPool((3, 3), stride=2, padding=1), lambda x: windows(x, -np.inf).max((-1, -2)), x)
    check(nn.AvgPool((3, 3), stride=2, padding=1), lambda x: windows(x, 0).mean((-1, -2)), x)
    check(nn.MaxPool(2), lambda x: np.maximum(x[..., 0:6:2], x[..., 1::2]), x[0])


def test_embedding_sums_the_gradients_of_repeated_rows():
    check(call, lambda m, i: m.weight[i], nn.Embedding(6, 4, rng=0), np.array([[1, 5, 1], [0, 1, 2]]))


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_layer_norm_and_rms_norm():
    x = normal(2, 3, 40) + 3
    check(call, lambda m, x: standardized(x, -1) * m.weight + m.bias, scrambled(nn.LayerNorm(40)), x)
    check(
        call,
        lambda m, x: x / np.sqrt((x**2).mean(-1, keepdims=True)) * m.weight,
        scrambled(nn.RMSNorm(40)),
        x,
    )


def test_half_precision_statistics_do_not_overflow():
    x = np.float16(1000 * normal(3, 40))
    result = fs.to_numpy(nn.LayerNorm(40, dtype=fs.float16)(x))
    assert result.dtype == np.float16
    assert_allclose(result, standardized(np.float64(x), -1), atol=2e-3)


def test_batch_norm():
    def formula(m, x):
        return standardized(x, (0, 2)) * m.weight[:, None] + m.bias[:, None]

    check(call, formula, scrambled(nn.BatchNorm(3)), normal(4, 3, 10))


def test_batch_norm_tracks_statistics_under_grad_and_uses_them_for_inference():
    layer, x = nn.BatchNorm(3, momentum=0.25), 2 * normal(40, 3) + 5
    grads = fs.grad(lambda m: (m(x) ** 3).sum())(layer)
    assert grads.running_mean is None
    mean, variance = 0.25 * x.mean(0), 0.75 + 0.25 * x.var(0, ddof=1)
    for fixed in (nn.inference_mode(layer), nn.freeze(layer)):
        assert_allclose(fs.to_numpy(fixed(x)), (x - mean) / np.sqrt(variance + 1e-5), atol=1e-5)
    assert_allclose(fs.to_numpy((layer.running_mean, layer.running_var)), (mean, variance), rtol=1e-5)


def test_batch_norm_keeps_float32_statistics_in_a_half_precision_model():
    layer = fs.to_device(nn.BatchNorm(3), fs.device(None), fs.bfloat16)
    assert layer(normal(40, 3)).dtype == layer.weight.dtype == fs.bfloat16
    assert layer.running_mean.dtype == layer.running_var.dtype == fs.float32


def test_dropout():
    layer, x = nn.Dropout(0.25, rng=0), fs.ones(4000, fs.float32)
    y, pullback = fs.vjp(layer, x)
    first, slope, second = fs.to_numpy((y, pullback(x)[0], layer(x)))
    assert_allclose(np.unique(first), [0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.04)
    assert_array_equal(slope, first)
    assert (first != second).any()
    assert nn.inference_mode(nn.Chain(layer))(x) is x


def test_lstm():
    def formula(m, x, state):
        (h, c), outputs = state, []
        for row in x.swapaxes(0, 1):
            i, f, g, o = np.split(row @ m.input_weight + h @ m.hidden_weight + m.bias, 4, -1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
            outputs.append(h)
        return np.stack(outputs, 1) + (h * c)[:, None]

    def run(m, x, state):
        outputs, (h, c) = m(x, state)
        return outputs + (h * c)[:, None]

    check(run, formula, nn.LSTM(3, 5, rng=0), normal(2, 4, 3), (normal(2, 5), normal(2, 5, seed=1)))


def test_an_lstm_takes_no_steps_and_differentiates_its_last_state_alone():
    layer, x = nn.LSTM(3, 5, rng=0), fs.asarray(normal(4, 3))
    outputs, state = layer(x[:0], (normal(5), normal(5, seed=1)))
    assert outputs.shape == (0, 5)
    assert_array_equal(fs.to_numpy(state), [normal(5), normal(5, seed=1)])
    of_state = fs.grad(lambda x: layer(x)[1][0].sum())(x)
    assert_allclose(
        fs.to_numpy(of_state), fs.to_numpy(fs.grad(lambda x: layer(x)[0][-1].sum())(x)), atol=1e-6
    )


def test_multi_head_attention_with_both_masks():
    is_real = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 1, 0]], bool)[:, None, None, :]

    def formula(m, x, context):
        q, k, v = (
            (z @ dense.weight + dense.bias).reshape(2, -1, 2, 4).swapaxes(1, 2)
            for z, dense in [(x, m.query), (context, m.key), (context, m.value)]
        )
        weights = softmax(np.where(is_real & np.tri(3, 5, 2, bool), q @ k.mT / 2, -np.inf))
        return (weights @ v).swapaxes(1, 2).reshape(2, 3, 8) @ m.output.weight + m.output.bias

    layer = scrambled(nn.MultiHeadAttention(8, 2))
    inputs = normal(2, 3, 8), normal(2, 5, 8, seed=1)
    check(lambda m, x, context: m(x, context, mask=is_real, causal=True), formula, layer, *inputs)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_positions_multiply_pairs_as_complex_numbers(interleaved):
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(4), slice(4, None))
    positions = np.array([[0, 1, 2], [7, 8, 100]])[:, None]

    def formula(x, positions):
        z = (x[..., first] + 1j * x[..., second]) * np.exp(
            1j * positions[..., None] * 500 ** -(np.arange(4) / 4)
        )
        y = np.empty_like(x)
        y[..., first], y[..., second] = z.real, z.imag
        return y

    def turned(x, positions):
        angles = nn.rotary_angles(positions, 8, 500)
        return nn.rotary(x, fs.cos(angles), fs.sin(angles), interleaved=interleaved)

    check(turned, formula, normal(2, 5, 3, 8), positions)
    assert turned(np.float16(normal(2, 5, 3, 8)), positions).dtype == fs.float16


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [2, 8, 0, 4, 1, 4]),
        ({"temperature": 0.5}, [4, 64, 0, 16, 1, 16]),
        ({"top_k": 2}, [0, 8, 0, 4, 0, 0]),
        ({"top_p": 0.8, "top_k": 100}, [0, 8, 0, 4, 0, 4]),
        ({"top_k": 3, "top_p": 0.7}, [0, 8, 0, 4, 0, 0]),  # of the three, two have 0.75
        ({"temperature": 0}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e-38, "top_p": 0.99}, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_samples_of_half_precision_logits_have_the_right_shares(options, weights):
    row = np.float16(math.log(2) * np.array([1, 3, -np.inf, 2, 0, 2]) + 12)  # their exponentials overflow
    drawn = fs.to_numpy(nn.sample(np.tile(row, (2, 4000, 1)), rng=0, **options))
    assert drawn.shape == (2, 4000)
    shares, expected = np.bincount(drawn.ravel(), minlength=6) / drawn.size, np.divide(weights, sum(weights))
    assert_allclose(shares, expected, atol=0.02)
    assert_array_equal(shares == 0, expected == 0)


def test_a_mask_whose_first_axis_could_be_the_batch_is_refused():
    layer, x, mask = nn.MultiHeadAttention(6, 3, rng=0), normal(3, 3, 6), np.tri(3, dtype=bool)
    with pytest.raises(
        ValueError, match=r"could be the batch.*mask\[:, None, None, :\].*mask\[None, None, :, :\]"
    ):
        layer(x, mask=mask)
    with pytest.raises(ValueError, match=r"could be the batch.*mask\[:, None, :\]"):
        nn.attention(x, x, x, mask)
    with pytest.raises(ValueError, match=r"could be the batch.*mask\[:, None\].*mask\[None\]"):
        nn.attention(*normal(3, 2, 2, 3, 6), np.ones((2, 3, 3), bool))
    with pytest.raises(ValueError, match=r"does not broadcast.*\(batch, keys\) padding"):
        layer(x[:2], mask=mask[:2])

    causal = fs.to_numpy(layer(x, causal=True))
    for members, given in [(slice(3), mask[None, None]), (slice(2), mask), (0, mask)]:
        assert_allclose(fs.to_numpy(layer(x[members], mask=given)), causal[members], atol=1e-6)


def test_a_query_that_sees_nothing_gives_zeros_and_no_nan():
    x, mask = fs.asarray(normal(2, 4)), np.array([[True, False], [False, False]])
    y, pullback = fs.vjp(lambda x: nn.attention(x, x, x, mask), x)
    assert_allclose(fs.to_numpy(y), [normal(2, 4)[0], np.zeros(4)])
    assert_allclose(fs.to_numpy(pullback(fs.ones_like(y))[0]), [np.ones(4), np.zeros(4)])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: nn.Dense(5, 3)(normal(2, 4)), r"Dense: .*\(\.\.\., 5\).*\(5, 3\), got \(2, 4\)"),
        (lambda: nn.Chain(nn.relu, nn.LayerNorm(5))(normal(2, 1)), r"(?s)LayerNorm: .*\(2, 1\).*in layer 1"),
        (lambda: nn.Conv(2, 4, 3)(normal(1, 2, 8, 8)), r"Conv: .*2, extent\).*\(1, 2, 8, 8\).*size=\(3, 3\)"),
        (
            lambda: nn.Conv(2, 4, (3, 3))(normal(1, 2, 8, 2)),
            r"Conv: .*\(3, 3\) does not fit .*\(1, 2, 8, 2\)",
        ),
        (lambda: nn.Conv(3, 4, 3, groups=2), "groups=2 must divide"),
        (lambda: nn.Conv(2, 4, (3, 3), stride=(1, 1, 1)), r"Conv: stride .*\(1, 1, 1\)"),
        (lambda: nn.MaxPool(2)(normal(1, 2, 8, 8)), r"MaxPool: .*extent\).*\(1, 2, 8, 8\).*size=\(2, 2\)"),
        (lambda: nn.MaxPool((2, 2))(fs.ones((1, 2, 8))), r"MaxPool: .*\(2, 2\), got \(1, 2, 8\)"),
        (lambda: nn.Chain(nn.LSTM(2, 3), nn.Dense(3, 1))(fs.ones((2, 2))), "Dense: .*a tuple of 2"),
        (
            lambda: nn.MultiHeadAttention(4, 2)(fs.ones((2, 3, 4)), mask=fs.ones((2, 3, 3), fs.bool)),
            r"MultiHeadAttention: .*\(2, 3, 3\).*mask\[:, None\]",
        ),
        (lambda: nn.LayerNorm((4,)), r"LayerNorm: size must be an integer, not \(4,\)"),
        (lambda: nn.BatchNorm(3)(normal(2, 4, 3)), r"BatchNorm: .*\(batch, 3, extent\).*\(2, 4, 3\)"),
        (lambda: nn.BatchNorm(3)(normal(1, 3)), "too few values"),
        (lambda: nn.LSTM(3, 5)(normal(2, 4, 3), (normal(5), normal(5))), r"LSTM: .*\(2, 5\), got \(5,\)"),
        (lambda: nn.MultiHeadAttention(8, 2)(normal(3, 4)), r"MultiHeadAttention: .*8\).*\(3, 4\)"),
        (lambda: nn.MultiHeadAttention(8, 2)(normal(3, 8), mask=np.ones(4, bool)), r"\(4,\) .*\(2, 3, 3\)"),
        (lambda: nn.attention(*normal(3, 2, 2), np.ones((2, 2), int)), "mask must be boolean.* not int64"),
        (
            lambda: nn.attention(normal(1, 6, 2, 4), *normal(2, 1, 4, 2, 4)),
            r"attention: the 4 heads .* divide the 6 .*\(1, 6, 2, 4\), \(1, 4, 2, 4\)",
        ),
        (
            lambda: nn.attention(normal(2, 4, 2, 4), *normal(2, 3, 2, 2, 4)),
            r"attention: the axes before the heads .*\(2, 4, 2, 4\), \(3, 2, 2, 4\)",
        ),
        (
            lambda: nn.attention(normal(4, 2, 4), *normal(2, 2, 3, 4), normal(2, 2, 3)),
            r"attention: a mask of shape \(2, 2, 3\) does not broadcast .*\(4, 2, 3\)",
        ),
        (lambda: nn.attention(*normal(3, 2, 2), dropout=1), r"attention: dropout must be in \[0, 1\), not 1"),
        (
            lambda: nn.attention(normal(1, 3, 4), normal(2, 3, 4), normal(4, 3, 4)),
            "attention: the 4 heads of the values must divide the 2 of the keys",
        ),
        (lambda: nn.MultiHeadAttention(8, 3), "MultiHeadAttention: heads=3 must divide size=8"),
        (lambda: nn.MultiHeadAttention(8, 4, key_heads=3), "MultiHeadAttention: key_heads=3 .* heads=4"),
        (
            lambda: nn.AvgPool((3, 3))(normal(1, 2, 8, 2)),
            r"AvgPool: .*\(3, 3\) does not fit .*\(1, 2, 8, 2\)",
        ),
        (lambda: nn.ConvTranspose(2, 4, 3)(normal(1, 4, 8)), r"ConvTranspose: .*2, extent\).*\(1, 4, 8\)"),
        (
            lambda: nn.ConvTranspose(2, 4, 3, padding=2)(normal(1, 2, 2)),
            r"ConvTranspose: .*\(1, 2, 2\) leaves no output .*\(3,\)",
        ),
        (lambda: nn.ConvTranspose(2, 4, 3, output_padding=1), "ConvTranspose: output_padding .* stride"),
        (lambda: nn.rotary(normal(3, 8), *normal(2, 3, 8)), r"rotary: .*\(3, 8\), \(3, 8\) and \(3, 8\)"),
        (lambda: nn.rotary_angles([0], 7), "rotary_angles: needs an even width.* 7"),
        (lambda: nn.sample(normal(3), top_p=0), "sample: .*top_p=0"),
        (lambda: nn.sample(normal(3, 0)), r"sample: .*\(3, 0\)"),
        (lambda: nn.Embedding(4, 2)(normal(3)), "Embedding: expected integers"),
        (lambda: nn.Dense(0, 3), "n_in must be at least 1"),
        (lambda: nn.Dense(2, 3, dtype=fs.int32), "must be floating"),
        (lambda: nn.Dense(2, 3, "relu"), "Dense: activation must be a function"),
        (lambda: nn.Conv(2, 3, 3, 2), "Conv: activation must be a function, .* not 2"),
        (lambda: nn.Dropout(1), "rate"),
        (lambda: nn.Chain([nn.relu]), "layer 0 is a list"),
        (lambda: nn.mse_loss(normal(4, 1), normal(4)), r"mse_loss: .*\(4, 1\).*\(4,\)"),
        (lambda: nn.mse_loss(normal(4), normal(4), "average"), "'average'"),
        (lambda: nn.cross_entropy(normal(4, 3), [0, 1]), r"cross_entropy: .*\(4, 3\).*\(2,\)"),
    ],
)
def test_misuse_names_the_layer_and_the_values(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()
