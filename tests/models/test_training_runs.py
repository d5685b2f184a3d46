"""Groups of parameters, loss scaling, sums of gradients, averages and L-BFGS, against PyTorch's."""

import pickle

import numpy as np
import pytest
from jit.jit_rig import counted
from numpy.testing import assert_allclose, assert_array_equal
from thinning import thin

import fusile as fs
from fusile import nn, optim, tree

torch = pytest.importorskip("torch", reason="the reference is missing: pip install 'fusile[reference]'")

pytestmark = pytest.mark.filterwarnings("error:fs.jit")

X = np.random.default_rng(0).standard_normal((32, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def thinned(device, request):
    thin(device, keep="skips_and_grows" in request.node.name)


def assert_same(a, b):
    for ours, theirs in zip(*map(tree.leaves, fs.to_numpy([a, b])), strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_groups_have_their_own_rules_and_rates():
    theirs = [torch.tensor(x, requires_grad=True) for x in (X[:4], X[4], X[5], X[6])]
    references = [
        torch.optim.AdamW([{"params": theirs[:1]}, {"params": theirs[1:2], "weight_decay": 0}], 0.1),
        torch.optim.SGD(theirs[2:], 0.01, momentum=0.9),
    ]
    tied = fs.asarray(X[6])
    model = {"w": fs.asarray(X[:4]), "b": fs.asarray(X[4]), "a": tied, "head": [fs.asarray(X[5]), tied]}
    groups = {"head": optim.SGD(0.01, 0.9), lambda path, p: p.ndim < 2: optim.Adam(0.1)}
    optimizer = optim.Grouped(optim.AdamW(0.1), groups)
    step = counted(lambda model, state: optimizer.update(model, tree.map(fs.sin, model), state))
    state = optimizer.init(model)
    for _ in range(4):
        model, state = step(model, state)
        for p in theirs:
            p.grad = p.detach().sin()
        for reference in references:
            reference.step()
    assert step.runs == 1 and model["a"] is model["head"][1]
    for ours, p in zip(fs.to_numpy([model["w"], model["b"], *model["head"]]), theirs, strict=True):
        assert_allclose(ours, p.detach(), atol=1e-5)
    with pytest.raises(ValueError, match="Grouped: the path of no array matches 'haed'"):
        optim.Grouped(optim.Adam(), {"haed": optim.SGD()}).init(model)


def test_loss_scaling_skips_and_grows_like_pytorchs():
    p, scaler = torch.tensor(X[0], requires_grad=True), torch.amp.GradScaler("cpu", 1024, growth_interval=3)
    reference, optimizer = torch.optim.Adam([p], 0.1), optim.LossScaled(optim.Adam(0.1), 1024, interval=3)

    @counted
    def step(w, state, x):
        value, g = optimizer.value_and_grad(lambda w: (w * w * x).sum(), state)(w)
        return value, *optimizer.update(w, optim.clip_by_value(g, 0.5), state)

    w = fs.asarray(X[0])
    state = optimizer.init(w)
    for number, x in enumerate(X[1:13]):
        x = x * np.float32(1e37 if number in (1, 2, 7) else 1)  # only the scaled gradient overflows
        with fs.forbid_transfers():
            value, w, state = step(w, state, fs.asarray(x))
        reference.zero_grad()
        scaler.scale(expected := (p * p * torch.tensor(x)).sum()).backward()
        scaler.unscale_(reference)
        torch.nn.utils.clip_grad_value_(p, 0.5)
        scaler.step(reference)
        scaler.update()
        assert float(state.scale) == scaler.get_scale()
        assert_allclose(float(value), expected.item(), rtol=1e-3)
    assert (step.runs, int(state.inner.step)) == (1, 9)
    assert_allclose(fs.to_numpy(w), p.detach(), atol=1e-5)


def test_loss_scaling_keeps_gradients_that_float16_would_lose():
    def loss(w):
        return w.astype(fs.float32).sum() * 2.0**-30, "aux"

    w, optimizer = fs.ones(4, fs.float16), optim.LossScaled(optim.SGD(2.0**28))
    state = optimizer.init(w)
    (value, aux), g = optimizer.value_and_grad(loss, state, has_aux=True)(w)
    assert not fs.grad(loss, has_aux=True)(w)[0].any()
    assert (float(value), aux, g.tolist()) == (2.0**-28, "aux", [2.0**-30] * 4)
    w, state = optimizer.update(w, g, state)
    assert w.tolist() == [0.75] * 4
    skipped = optimizer.update(w, g * np.inf, state)
    assert_same([skipped[0], skipped[1].inner], [w, state.inner])
    with pytest.raises(TypeError, match="has_aux=True"):
        optimizer.value_and_grad(loss, state)(w)


def test_gradients_are_summed_in_float32():
    g, total = fs.ones(2, fs.bfloat16), None
    for weight in (256, 1, fs.asarray(0.5, fs.float16)):
        total = optim.accumulate(total, {"a": g, "tied": g, "frozen": None}, weight)
    assert total["a"] is total["tied"] and total["frozen"] is None
    assert (total["a"].dtype, total["a"].tolist()) == (fs.float32, [257.5] * 2)


@pytest.mark.parametrize("decay", [None, 0.9])
def test_averages_are_pytorchs(decay):
    tools, layer = torch.optim.swa_utils, torch.nn.Linear(4, 1, bias=False)
    reference = tools.AveragedModel(layer, multi_avg_fn=decay and tools.get_ema_multi_avg_fn(decay))
    average, model = optim.Average(decay), {"w": fs.full(4, np.inf, fs.float32), "count": fs.arange(2)}
    state = average.init(model)
    for x in X[:5]:
        model["w"], layer.weight.data = fs.asarray(x), torch.tensor(x[None])
        state = average.update(model, state)
        reference.update_parameters(layer)
    averaged = average.averaged(model, state)
    assert averaged["count"] is model["count"]
    assert_allclose(fs.to_numpy(averaged["w"]), reference.module.weight.detach()[0], atol=1e-6)
    with pytest.raises(ValueError, match="no average of 'w'"):
        average.update(model, optim.Adam().init(model))


def test_a_float16_run_with_all_of_them_resumes_bit_for_bit(tmp_path):
    grouped = optim.Grouped(optim.AdamW(optim.cosine_decay(0.05, 20)), {"bias": optim.Adam(0.01)})
    optimizer = pickle.loads(pickle.dumps(optim.LossScaled(grouped, 2.0**19, interval=4)))
    average, x = optim.Average(0.5), fs.asarray(X)

    def start():
        model = nn.Dense(4, 4, dtype=fs.float16, rng=0)
        return model, optimizer.init(model), average.init(model)

    @counted
    def step(model, state, averages):
        total = None
        for half in (x[:16], x[16:]):
            _, grads = optimizer.value_and_grad(lambda m, x: nn.mse_loss(m(x), x), state)(model, half)
            total = optim.accumulate(total, grads, 0.5)
        model, state = optimizer.update(model, total, state)
        return model, state, average.update(model, averages)

    unbroken, resumed = start(), start()
    for number in range(12):
        unbroken, resumed = step(*unbroken), step(*resumed)
        if number % 5 == 1:
            nn.save(tmp_path / "run", resumed)
            resumed = nn.load(tmp_path / "run", like=start())
    assert_same(resumed, unbroken)
    model, state, averages = unbroken
    assert step.runs == 1 and 0 < int(state.inner.step) < 12
    averaged = average.averaged(model, averages)
    assert (averaged.weight.dtype, averages.slots["weight"]["average"].dtype) == (fs.float16, fs.float32)
    assert nn.mse_loss(averaged(x), x) < 0.8 * nn.mse_loss(start()[0](x), x)


# L-BFGS


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_lbfgs_takes_pytorchs_steps():
    def loss(x, scales):
        return (scales * (x - 1) ** 2).sum()

    scales, start = np.linspace(0.2, 2, 6), np.linspace(-1, 0.5, 6)
    x = torch.tensor(start, requires_grad=True)
    options = {"history_size": 3, "line_search_fn": "strong_wolfe", "max_eval": 99}
    reference = torch.optim.LBFGS([x], max_iter=7, **options)

    def closure():
        reference.zero_grad()
        (value := loss(x, torch.tensor(scales))).backward()
        return value

    reference.step(closure)
    _, found, state = optim.LBFGS(3).minimize(lambda x: loss(x, scales), fs.asarray(start), steps=7)
    assert (int(state.step), int(state.used)) == (7, 3)
    assert_allclose(fs.to_numpy(found), x.detach(), rtol=1e-9)


def test_lbfgs_follows_a_curved_valley_and_resumes(tmp_path):
    optimizer, f, start = optim.LBFGS(), fs.jit(fs.value_and_grad(rosenbrock)), fs.full(6, -1.2)
    value, x, state = unbroken = optimizer.minimize(f, start, has_grad=True)
    assert float(value) < 1e-12 and int(state.step) < 80
    assert_allclose(fs.to_numpy(x), 1, atol=1e-6)

    nn.save(tmp_path / "run", optimizer.minimize(f, start, steps=13, has_grad=True)[1:])
    x, state = nn.load(tmp_path / "run", like=(start, optimizer.init(start)))
    assert_same(optimizer.minimize(f, x, state, has_grad=True), unbroken)


def test_lbfgs_fits_a_model_and_leaves_what_is_frozen():
    model = nn.freeze(nn.Dense(4, 4, rng=0), where="bias")
    _, fitted, state = optim.LBFGS().minimize(lambda m: nn.mse_loss(m(X), X + 0.1), model)
    assert fitted.bias is model.bias and int(state.step) < 100  # it stops where float32 sees no fall
    assert_allclose(fs.to_numpy(fitted.weight), np.linalg.lstsq(X, X + 0.1)[0], atol=1e-3)


def test_lbfgs_backs_out_of_undefined_places_and_takes_complex_numbers():
    _, x, _ = optim.LBFGS().minimize(lambda x: (50 * x - fs.log(x)).sum(), fs.ones(6))
    assert_allclose(fs.to_numpy(x), 0.02, rtol=1e-5)
    _, z, _ = optim.LBFGS().minimize(lambda z: (abs(z - 2j) ** 2).sum(), fs.ones(2, fs.complex64), steps=2)
    assert_allclose(fs.to_numpy(z), 2j, atol=1e-5)


def test_lbfgs_says_what_it_cannot_do():
    minimize, x = optim.LBFGS().minimize, fs.zeros(6)
    with pytest.raises(ValueError, match="the loss is nan"):
        minimize(rosenbrock, x + np.nan)
    with pytest.raises(TypeError, match="float16, which would round"):
        minimize(fs.sum, x.astype(fs.float16))
    with pytest.raises(ValueError, match="Call init again"):
        minimize(rosenbrock, x, optim.LBFGS(2).init(x))
    with pytest.raises(RuntimeError, match=r"fs\.jit"):
        fs.jit(lambda x: optim.LBFGS().minimize(rosenbrock, x))(x)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: optim.Grouped({"*": optim.Adam()}, optim.Adam()),
        lambda: optim.LossScaled(optim.LBFGS()),
        lambda: optim.LossScaled(optim.Adam(), factor=0.5),
        lambda: optim.LossScaled(optim.Adam()).update(X, X, optim.Adam().init(X)),
        lambda: optim.Average(1),
        lambda: optim.LBFGS(0),
    ],
)
def test_senseless_arguments_are_refused(misuse):
    with pytest.raises((TypeError, ValueError), match=r"takes|must be|needs"):
        misuse()
