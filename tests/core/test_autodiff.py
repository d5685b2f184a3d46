"""Gradients agree with finite differences, in both modes and to second order."""

import dataclasses

import numpy as np
import pytest
from checks import assert_close, assert_same, draw, launches, pair
from differences import central_difference
from thinning import is_pocl

import fusile as fs


def written(xp, x, y):
    out = xp.zeros((4, 5))
    out[0] = y
    for i in range(1, 4):
        out[i] = xp.tanh(out[i - 1]) * x[i]
    column = out[:, 1:3]
    column *= x[:, :2]
    out[2, 2] = 7
    return out


def overwritten_after_use(xp, x, y):
    t = x * y
    square = t * t
    t[::2] = x[1::2]
    t += square
    return t * square


FUNCTIONS = {
    "broadcast": lambda xp, x, y: xp.sin(x * y) / (2 + y * y) + x[:, :1],
    "views": lambda xp, x, y: x.T[::-1, 1:] * y[:, None] + x.reshape(5, 4)[:, :3] ** 2,
    "copying reshape": lambda xp, x, y: x.T.reshape(2, 10) ** 2 * y[2],
    "broadcast_to": lambda xp, x, y: xp.broadcast_to(y, (2, 4, 5)) * x,
    "join": lambda xp, x, y: xp.concat([x, xp.stack([y, y * y])]) ** 2,
    "sum and mean": lambda xp, x, y: x.sum(0) * y.mean() * x.mean((0, 1), keepdims=True),
    "extremes": lambda xp, x, y: x.max(1) * y.min() + x.min() ** 2,
    "prod": lambda xp, x, y: x.prod(0) * y,
    "prod with zeros": lambda xp, x, y: (x - draw((4, 5), float) * np.tri(4, 5, -1)).prod(1) * y[0],
    "var and std": lambda xp, x, y: x.var(0, ddof=1) * y.std(),
    "matmul": lambda xp, x, y: (x.T @ x) @ y * (y @ y),
    "batched matmul": lambda xp, x, y: (x.reshape(2, 2, 5) @ (x * y).T) @ x.reshape(1, 4, 5),
    "blas": lambda xp, x, y: (m := xp.sin(x.reshape(20, 1) * x.reshape(20) + y[0])) @ m.T[:, 1:],
    "complex": lambda xp, x, y: abs(xp.exp(x * 1j + y) + 2) * (xp.conj(x + 1j * y) ** 2).imag,
    "writes": written,
    "saved values are protected": overwritten_after_use,
}


@pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
def test_against_finite_differences(device, f):
    points, directions = [[draw(shape, float, seed) for shape in [(4, 5), (5,)]] for seed in (0, 1)]
    weights = draw(f(np, *points).shape, float, 2)

    def loss(xp, *args):
        return (f(xp, *args) * weights).sum()

    def along(*args):
        grads = fs.grad(lambda *args: loss(fs, *args), (0, 1))(*args)
        return sum((g * v).sum() for g, v in zip(grads, directions, strict=True))

    def slope_of(g):
        return central_difference(g, points, directions)

    arrays = [fs.asarray(x) for x in points]
    assert_close(along(*arrays), slope_of(lambda *a: loss(np, *a)), 1e-6)
    if is_pocl(device) and f is not written:
        return
    _, tangent = fs.jvp(lambda *args: f(fs, *args), arrays, directions)
    assert_close(tangent, slope_of(lambda *a: f(np, *a)), 1e-6)
    curvature = sum((g * v).sum() for g, v in zip(fs.grad(along, (0, 1))(*arrays), directions, strict=True))
    assert_close(curvature, slope_of(lambda *a: float(along(*map(fs.asarray, a)))), 1e-5)


def test_the_backward_pass_is_one_kernel(device):
    (a, x), (b, y) = pair((64, 64)), pair((64, 64), seed=1)
    grads = fs.grad(lambda x, y: (fs.tanh(x) * y + x * x).sum(), (0, 1))(x, y)
    assert len(launches(grads)) == 1
    assert_close(grads[0], (1 - np.tanh(a) ** 2) * b + 2 * a)
    assert_close(grads[1], np.tanh(a))


def test_the_untaken_branch_gives_no_nan(device):
    def f(x):
        return fs.where(x > 0, fs.sqrt(x), 0).sum()

    x = fs.asarray([-1.0, 0.0, 4.0])
    assert fs.grad(f)(x).tolist() == [0, 0, 0.25]
    assert fs.grad(lambda x: fs.grad(f)(x).sum())(x).tolist() == [0, 0, -1 / 32]
    assert float(fs.jvp(f, (x,), (fs.ones(3),))[1]) == 0.25


def test_a_zero_cotangent_still_has_a_derivative(device):
    assert float(fs.grad(fs.grad(lambda x: fs.sin(x) ** 2))(0.0)) == 2


def test_ties_share_the_gradient(device):
    assert fs.grad(fs.max)(fs.asarray([1.0, 3, 3])).tolist() == [0, 0.5, 0.5]


def test_nested_gradients_do_not_confuse_their_variables(device):
    assert float(fs.grad(lambda x: x * fs.grad(lambda y: x + y)(x))(1.0)) == 1
    assert float(fs.grad(lambda x: x * fs.grad(lambda y: x * y)(2.0))(3.0)) == 6


@dataclasses.dataclass
class Parameters:
    first: fs.Array
    second: fs.Array
    rest: dict


def test_trees_ties_and_leaves_that_are_not_floating(device):
    w = fs.asarray([1.0, 2.0], fs.float16)
    parameters = Parameters(w, w, {"count": fs.arange(2), "name": "a", "rate": 0.5, "unused": fs.ones(3)})

    def f(p):
        return (p.first * p.second * p.rest["count"] * p.rest["rate"]).sum(), p.rest["name"]

    (value, name), grads = fs.value_and_grad(f, has_aux=True)(parameters)
    assert (float(value), name) == (2, "a")
    assert grads.first is grads.second
    assert_same(grads.first, np.float16([0, 2]))
    assert [grads.rest[key] for key in ("count", "name", "rate")] == [None] * 3
    assert grads.rest["unused"].tolist() == [0, 0, 0]


def test_gradients_are_arrays_of_their_own(device):
    x = fs.ones(3)
    first, second = fs.grad(lambda a, b: (a + b).sum(), (0, 1))(x, x)
    first += 1
    assert (first.tolist(), second.tolist()) == ([2, 2, 2], [1, 1, 1])


def test_a_pullback_can_be_reused_after_its_inputs_change(device):
    x = fs.asarray([1.0, 2.0])
    result, pullback = fs.vjp(lambda x: {"y": fs.exp(x) * x}, x)
    x[...] = 0
    result["y"][...] = 0
    for scale in (1, 2):
        assert_close(pullback({"y": fs.full(2, scale, float)})[0], scale * np.exp([1.0, 2]) * [2, 3])
    with pytest.raises(ValueError, match=r"shape \(3,\) does not match"):
        pullback({"y": fs.ones(3)})


def test_a_gradient_crosses_devices(device):
    grad = fs.grad(lambda x: (x.to_device("cpu") ** 2).sum())(fs.asarray([1.0, 2.0]))
    assert (grad.device, grad.tolist()) == (device, [2, 4])


def test_custom_vjp_and_stop_gradient(device):
    @fs.custom_vjp
    def on_the_host(x, scale):
        return fs.asarray(np.sin(np.asarray(x))) * scale

    on_the_host.defvjp(
        lambda x, scale: (on_the_host(x, scale), (x, scale)), lambda r, g: (g * fs.cos(r[0]) * r[1], None)
    )
    host, x = pair(3, float)
    assert_close(
        fs.grad(lambda x: (on_the_host(x, 2) * fs.stop_gradient(x)).sum())(x), 2 * np.cos(host) * host
    )
    assert_close(fs.jvp(lambda x: on_the_host(x, scale=3), (x,), (x,))[1], 3 * np.cos(host) * host)


def test_a_custom_rule_may_give_numpy_values(device):
    total = fs.custom_vjp(lambda x: np.sin(np.asarray(x)).sum())
    total.defvjp(lambda x: (total(x), np.asarray(x)), lambda x, g: (float(g) * np.cos(x),))
    host, x = pair(3, float)
    with fs.default_device("cpu"):
        grad = fs.grad(lambda x: 2 * total(x))(x)
    assert grad.device is device
    assert_close(grad, 2 * np.cos(host))


def test_no_write_in_a_custom_rule_is_lost(device):
    @fs.custom_vjp
    def counted(x, calls):
        calls += 1
        return x * 2

    counted.defvjp(lambda x, calls: (counted(x, calls), None), lambda _, g: (2 * g, None))
    calls = fs.zeros(1)
    assert float(fs.grad(counted)(1.0, calls)) == 2
    assert calls.tolist() == [1]
    with pytest.raises(ValueError, match="being differentiated"):
        fs.grad(lambda x: counted(x, x * 3).sum())(fs.ones(2))


def test_a_scalar_stays_one_under_a_custom_rule_and_stop_gradient(device):
    total = fs.custom_vjp(lambda x: x.sum())
    total.defvjp(lambda x: (x.sum(), x), lambda x, g: (g * fs.ones_like(x),))

    def f(x):
        terms = [total(x), fs.stop_gradient(x.sum())]
        for term in terms:
            term += 1  # rebinds, as it does for a NumPy scalar
        return terms[0] + terms[1]

    assert float(fs.value_and_grad(f)(fs.ones(3))[0]) == 6


def test_a_custom_rule_may_not_capture_what_an_outer_gradient_tracks(device):
    def square(a):
        scaled = fs.custom_vjp(lambda x: x * a)
        scaled.defvjp(lambda x: (x * a, None), lambda _, g: (g * a,))
        return fs.value_and_grad(scaled)(a)[0]

    with pytest.raises(TypeError, match="Pass it as an argument"):
        fs.grad(square)(3.0)


def test_custom_vjp_to_second_order(device):
    exp = fs.custom_vjp(lambda x: fs.exp(x))
    exp.defvjp(lambda x: (y := exp(x), y), lambda y, g: (g * y,))
    assert float(fs.grad(fs.grad(lambda x: exp(2 * x)))(0.0)) == 4


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: x, TypeError, r"real scalar, not float64 of shape \(2,\)"),
        (lambda x: (x > 0).sum(), TypeError, "real scalar, not int64"),
        (lambda x: x[:1].__iadd__(1), ValueError, "being differentiated"),
        (lambda x: np.asarray(x * 2), TypeError, "stop_gradient"),
        (lambda x: fs.asarray(float(x[0])), TypeError, "stop_gradient"),
        (lambda x: fs.to_numpy([x]), TypeError, "stop_gradient"),
        (lambda x: fs.custom_vjp(fs.sum)(x), TypeError, "defvjp"),
    ],
)
def test_a_gradient_is_never_lost_in_silence(device, f, error, message):
    x = fs.asarray([1.0, 2.0])
    with pytest.raises(error, match=message):
        fs.grad(f)(x)
    assert x.tolist() == [1, 2]


def test_the_tape_does_not_outlive_the_gradient(device):
    _, x = pair((200, 200))
    fs.synchronize(x)
    before = fs.memory_stats().used
    value, grad = fs.value_and_grad(lambda x: fs.tanh(fs.tanh(x @ x) @ x).sum())(x)
    fs.synchronize(value, grad)
    assert fs.memory_stats().used - before < 1.5 * x.nbytes


def test_a_deep_network_lets_go_of_each_cotangent(device):
    def loss(biases):
        h = x
        for bias in biases:
            h = fs.tanh(h @ w + bias)
        return h.sum()

    (host_x, x), (host_w, w) = pair((8192, 32)), pair((32, 32))
    biases = [fs.zeros(32, fs.float32) for _ in range(8)]
    fs.synchronize(x, w, biases)
    before = fs.memory_stats().used
    grads = fs.grad(loss)(biases)
    assert fs.memory_stats().used - before < 3.5 * x.nbytes

    for _ in biases:
        host_x = np.tanh(host_x @ host_w)
    np.testing.assert_allclose(fs.to_numpy(grads[-1]), (1 - host_x**2).sum(0), rtol=0.02)


@pytest.mark.parametrize("length", [4, 8], ids=["whole", "slice"])
def test_so_does_one_without_matrix_products(device, length):
    def loss(biases):
        h = x
        for bias in biases:
            h = fs.cumsum(h, 1) + (bias if length == 4 else bias[:4])
        return h.sum()

    x = fs.asarray(np.ones((1 << 16, 4), np.float32))
    biases = [fs.zeros(length, fs.float32) for _ in range(12)]
    before = fs.memory_stats(reset_peak=True).used
    grads = fs.to_numpy(fs.grad(loss)(biases))
    assert fs.memory_stats().peak - before < 8 * x.nbytes
    assert grads[-2][:4].tolist() == [k << 16 for k in (4, 3, 2, 1)]


def test_a_gradient_ends_with_one_cotangent_beside_its_results(device):
    def loss(w1, b1, w2, b2):
        return ((fs.tanh(x @ w1 + b1) @ w2 + b2) ** 2).sum()

    (_, x), *pairs = map(pair, [(64, 512), (512, 96), 96, (96, 80), 80])
    parameters = [parameter for _, parameter in pairs]
    fs.synchronize(x, parameters)
    before = fs.memory_stats(reset_peak=True).used
    with fs.profile() as profile:
        fs.synchronize(fs.grad(loss, (0, 1, 2, 3))(*parameters))
    assert fs.memory_stats().peak - before == sum(p.nbytes for p in parameters) + 64 * 96 * 4
    fused = [launch.name for launch in profile.launches if not launch.name.startswith(("gemm", "matmul"))]
    assert fused == ["add_tanh", "add_dsquare_sum", "add_dtanh_sum"]


def test_a_loop_of_gathers_costs_their_table_once(device):
    def loss(table):
        return sum((table[rows] ** 2).sum() for rows in picks)

    host, table = pair((500, 8))
    picks = np.random.default_rng(0).integers(500, size=(12, 3))
    fs.synchronize(table)
    before = fs.memory_stats().used
    grad = fs.grad(loss)(table)
    assert fs.memory_stats().used - before < 1.5 * table.nbytes

    counts = np.bincount(picks.ravel(), minlength=500).astype(host.dtype)[:, None]
    assert_close(grad, 2 * counts * host)
    _, curvature = fs.jvp(fs.grad(loss), (table,), (table,))
    assert_close(curvature, 2 * counts * host)


def test_a_tied_array_has_one_tangent(device):
    def f(pair):
        return 3 * pair[0] + pair[1]

    x, v = fs.zeros(1), fs.ones(1)
    for other in (v, fs.ones(1)):
        assert fs.jvp(f, ((x, x),), ((v, other),))[1].tolist() == [4]
    for other in (x, None):
        with pytest.raises(
            ValueError, match=r"primals\[0\]\[0\] and primals\[0\]\[1\] .* different tangents"
        ):
            fs.jvp(f, ((x, x),), ((v, other),))
    assert fs.jvp(lambda *pair: f(pair), (x, x), (v, x))[1].tolist() == [3]


def test_a_repeated_result_takes_both_cotangents(device):
    _, pullback = fs.vjp(lambda x: (y := 2 * x, y, x), fs.ones(1))
    assert pullback((fs.ones(1), fs.full(1, 10.0), fs.full(1, 100.0)))[0].tolist() == [122]


def test_a_custom_rule_counts_a_tied_argument_once_for_each_place(device):
    product = fs.custom_vjp(plain := lambda pair: pair[0] * pair[1] ** 2)
    product.defvjp(lambda pair: (plain(pair), pair), lambda pair, g: fs.vjp(plain, pair)[1](g))
    assert float(fs.grad(lambda x: product((x, x)))(2.0)) == 12

    layer = fs.nn.Dense(1, 1, bias=False, rng=0)
    run = fs.custom_vjp(call := lambda model: model(fs.ones(1, fs.float32))[0])
    run.defvjp(lambda model: (call(model), model), lambda model, g: fs.vjp(call, model)[1](g))
    assert fs.grad(run)(fs.nn.Chain(layer, layer))[0].weight.tolist() == (2 * layer.weight).tolist()


def test_a_tangent_is_never_dropped_in_silence(device):
    x, layer = fs.ones(2), fs.nn.LayerNorm(2)
    for primal, tangent in [(2, 1.0), (fs.arange(2), x), ((x, 1.0), (x, 1.0)), (fs.nn.freeze(layer),) * 2]:
        with pytest.raises(ValueError, match="has a tangent, but is not differentiated"):
            fs.jvp(lambda _: x, (primal,), (tangent,))
    with pytest.raises(TypeError, match="tangent of dtype complex128"):
        fs.jvp(fs.sin, (x,), (x * 1j,))
    with pytest.raises(ValueError, match="names an argument twice"):
        fs.grad(fs.sum, (0, -1))(x)

    # Settings and counts that stand in both trees are no tangents, and nor are zeros.
    count = fs.arange(2)
    _, tangent = fs.jvp(lambda p: p[0].weight * p[1] * p[2], ((layer, count, 2.0),), ((layer, count, 0.0),))
    assert tangent.tolist() == [0, 2]


def test_a_cotangent_is_never_lost_inside_a_plain_object(device):
    class Box:
        def __init__(self, x):
            self.x = x

    x, boxed = fs.ones(2), fs.custom_vjp(lambda x: Box(2 * x))
    boxed.defvjp(lambda x: (Box(2 * x), None), lambda _, g: (2 * g.x,))
    with pytest.raises(TypeError, match="is a Box that holds an array"):
        fs.grad(lambda x: boxed(x).x.sum())(x)
    with pytest.raises(TypeError, match="is a Box that holds an array"):
        fs.vjp(Box, x)[1](Box(x))


def rewritten_between_uses(w, weights):
    total, w = 0, w.copy()
    for weight in weights:
        total, w[1] = total + weight * w[0].sum(), 0
    return total


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, weights: sum(weight * w.sum() for weight in weights),
        lambda w, weights: sum(weight * w[0].sum() for weight in weights),
        lambda w, weights: sum(weight * w[fs.zeros(1, fs.int32)].sum() for weight in weights),
        lambda w, weights: w[fs.zeros(sum(weights), fs.int32)].sum(),
        lambda w, weights: (w * fs.ones((sum(weights), 1, 1), w.dtype)).sum(),
        lambda w, weights: sum(weight * y.sum() for y in [w * w / 2] for weight in weights),
        rewritten_between_uses,
    ],
    ids=["whole", "window", "gathers", "one gather", "broadcast", "intermediate", "writes"],
)
def test_half_precision_cotangents_are_summed_in_float32(device, loss):
    weights = [1] * 4 + [32] * 8  # the backward pass begins at the end, and in bfloat16 256 + 1 is 256
    grad = fs.grad(loss)(fs.ones((2, 3), fs.bfloat16), weights)
    assert (grad.dtype, grad[0].tolist()) == (fs.bfloat16, [260] * 3)


@pytest.mark.parametrize("last", [np.s_[:], np.s_[:2], np.s_[::2]])
def test_a_few_half_precision_slices_that_overlap_are_summed_in_float32(device, last):
    grad = fs.grad(lambda w: w[:1].sum() + w[:2].sum() + 256 * w[last].sum())(fs.ones(3, fs.bfloat16))
    assert grad[0].item() == 258


@pytest.mark.parametrize("std", [fs.std, fs.nanstd])
def test_the_deviation_of_equal_elements_has_no_slope(device, std):
    assert fs.grad(std)(fs.ones(3, fs.float32)).tolist() == [0, 0, 0]


@pytest.mark.parametrize("edges", [[4], [3, 4], [1, 2, 7], [1, 2, 3, 5, 6]])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("whole", [0, 1])
def test_the_parts_of_a_split_make_up_its_gradient(device, edges, axis, whole):
    def loss(x):
        parts = fs.split(x.transpose(2, 0, 1), edges, axis)
        total = sum((n * part * part).sum() + part.sum() for n, part in enumerate(parts))
        return total + x.sum() if whole else total

    x = np.arange(512, dtype=np.float32).reshape(8, 8, 8)
    counts = np.expand_dims(np.searchsorted(edges, range(8), "right"), [a for a in range(3) if a != axis])
    expected = 2 * counts.transpose(1, 2, 0) * x + 1 + whole
    np.testing.assert_array_equal(fs.grad(loss)(fs.asarray(x)), expected)


@pytest.mark.parametrize("dtype", [fs.float16, fs.bfloat16])
def test_float32_terms_of_a_half_precision_slice_are_not_rounded_one_by_one(device, dtype):
    weights = [1, 1000.25, -1000, 0.5]

    def loss(x):
        y = x * 2
        return sum((y[:32].astype(fs.float32) * fs.full(32, w, fs.float32)).sum() for w in weights)

    found = fs.grad(loss)(fs.ones(64, dtype)).astype(fs.float32)
    assert found.tolist() == [2 * sum(weights)] * 32 + [0] * 32
