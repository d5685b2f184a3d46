"""Models as trees, and the optimizers that update them."""

import copy
import pickle
import re
import warnings

import numpy as np
import pytest
from jit.jit_rig import counted
from numpy.testing import assert_allclose, assert_array_equal

import fusile as fs
from fusile import nn, optim

pytestmark = pytest.mark.usefixtures("device")

X = np.random.default_rng(0).standard_normal((32, 4)).astype(np.float32)


class Tied(nn.Module):
    def __init__(self):
        self.first, self.norm, self.last = nn.Dense(4, 4, rng=0), nn.BatchNorm(4), nn.Dense(4, 4, rng=1)
        self.last.weight = self.first.weight
        self.order, self.name = fs.arange(4), "tied"

    def __call__(self, x):
        return self.last(self.norm(self.first(x)))


def loss(model, x):
    return nn.mse_loss(model(x), x)


def step(optimizer, model, state, x):
    return optimizer.update(model, fs.grad(loss)(model, x), state)


def test_a_model_prints_as_its_structure():
    model = nn.Chain(nn.freeze(nn.Conv(1, 200, (3, 2), nn.relu)), nn.Flatten(), Tied())
    assert repr(model).splitlines() == [
        "Chain(",
        "  Conv(weight=float32[200, 1, 3, 2], bias=float32[200], activation=relu, stride=(1, 1), "
        "padding=(0, 0), dilation=(1, 1), groups=1, frozen=True)  # 1,400 parameters, 1,400 frozen",
        "  Flatten()",
        "  Tied(",
        "    first=Dense(weight=float32[4, 4], bias=float32[4])  # 20 parameters",
        "    norm=BatchNorm(weight=float32[4], bias=float32[4], running_mean=float32[4], "
        "running_var=float32[4], eps=1e-05, momentum=0.1)  # 8 parameters",
        "    last=Dense(weight=float32[4, 4], bias=float32[4])  # 20 parameters",
        "    order=int64[4]",
        "    name='tied'",
        "  )  # 32 parameters",
        ")  # 1,432 parameters, 1,400 frozen",
    ]


def test_slots_are_refused_since_the_tree_would_miss_them():
    with pytest.raises(TypeError, match=r"Slim: .*__slots__"):
        type("Slim", (nn.Module,), {"__slots__": ("weight",)})


def test_a_mode_gives_a_new_model_with_the_same_arrays():
    model = Tied()
    fixed = nn.inference_mode(model)
    assert (model.norm.training, fixed.norm.training) == (True, False)
    assert all(fs.tree.leaves(fs.tree.map(lambda a, b: a is b, model, fixed)))
    assert nn.inference_mode(fixed, False).norm.training


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_keeps_its_ties_and_modes(clone):
    model = clone(nn.freeze(Tied()))
    assert model.first.weight is model.last.weight
    assert fs.grad(loss)(model, X).last.bias is None


def sgd(p, g, slots, t, momentum=0.0, nesterov=False, weight_decay=0.0):
    g = g + weight_decay * p
    slots[0] = momentum * slots[0] + g
    return p - 0.1 * (g + momentum * slots[0] if nesterov else slots[0])


def adam(p, g, slots, t, betas=(0.9, 0.999), weight_decay=0.0):
    slots[:] = (b * slot + (1 - b) * g**n for b, slot, n in zip(betas, slots, (1, 2), strict=True))
    mean, square = (slot / (1 - b**t) for b, slot in zip(betas, slots, strict=True))
    return p * (1 - 0.1 * weight_decay) - 0.1 * mean / (np.sqrt(square) + 1e-8)


@pytest.mark.parametrize(
    ("kind", "formula", "options"),
    [
        (optim.SGD, sgd, {}),
        (optim.SGD, sgd, {"momentum": 0.9}),
        (optim.SGD, sgd, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.Adam, adam, {}),
        (optim.Adam, adam, {"betas": (0.0, 0.9)}),
        (optim.AdamW, adam, {"weight_decay": 0.1}),
    ],
)
def test_an_optimizer_follows_its_formula(kind, formula, options):
    optimizer, p = kind(0.1, **options), fs.asarray(X[0])
    state, expected, slots = optimizer.init(p), np.float64(X[0]), [0, 0]
    for t, g in enumerate(X[1:6], 1):
        p, state = optimizer.update(p, fs.asarray(g), state)
        expected = formula(expected, np.float64(g), slots, t, **options)
    assert p.dtype == fs.float32
    assert int(state.step) == 5
    assert_allclose(fs.to_numpy(p), expected, atol=1e-6)


def test_tied_leaves_move_once_and_other_leaves_not_at_all():
    model, optimizer = Tied(), optim.SGD(0.5, weight_decay=0.1)
    model.norm = nn.freeze(model.norm)
    before = fs.to_numpy(model.first.weight)
    grads = fs.grad(loss)(model, fs.asarray(X))
    assert grads.norm.weight is grads.order is grads.name is None
    updated, state = optimizer.update(model, grads, optimizer.init(model))
    assert list(state.slots) == ["first.weight", "first.bias", "last.bias"]
    assert updated.first.weight is updated.last.weight
    assert_allclose(
        fs.to_numpy(updated.last.weight), 0.95 * before - 0.5 * fs.to_numpy(grads.last.weight), atol=1e-6
    )
    assert_array_equal(fs.to_numpy(model.first.weight), before)
    assert updated.norm.weight is model.norm.weight
    assert updated.norm.running_var is model.norm.running_var
    assert (updated.order is model.order, updated.name) == (True, "tied")


def test_a_layer_can_be_frozen_midway_but_needs_a_state_to_thaw():
    model, optimizer, x = Tied(), optim.Adam(), fs.asarray(X)
    state = optimizer.init(model)
    model.last = nn.freeze(model.last)
    updated, _ = step(optimizer, model, state, x)
    assert updated.first.weight is model.first.weight  # tied to a frozen layer's
    assert updated.first.bias is not model.first.bias
    with pytest.raises(ValueError, match=r"nothing for 'first.weight'.*Call init again"):
        step(optimizer, nn.freeze(model, False), optimizer.init(model), x)


def test_gradients_of_another_model_are_refused():
    optimizer, model = optim.Adam(), {"w": fs.asarray(X)}
    with pytest.raises(ValueError, match=r"'w' has shape \(32, 4\), but its gradient has \(4,\)"):
        optimizer.update(model, {"w": X[0]}, optimizer.init(model))
    with pytest.raises(ValueError, match="gradients have no 'w'"):
        optimizer.update(model, {"v": X}, optimizer.init(model))


def test_parameters_of_one_shape_are_updated_in_one_kernel():
    optimizer, model = optim.AdamW(optim.cosine_decay(0.1, 10)), [fs.asarray(X), fs.asarray(-X)]
    state = optimizer.init(model)
    with fs.profile() as profile:
        fs.synchronize(optimizer.update(model, model, state))
    assert len(profile.launches) <= 3  # the step's scalars, the parameters, and the count


def test_a_float32_step_needs_no_float64(device):
    if not device.name.startswith("opencl"):
        pytest.skip("every other back end has float64")
    with fs.profile() as profile:
        model, optimizer = nn.Chain(Tied(), nn.Dropout(0.1)), optim.AdamW(optim.cosine_decay(0.1, 10))
        grads = fs.grad(lambda m: nn.cross_entropy(m(X), np.arange(32) % 4))(model)
        fs.synchronize(optimizer.update(model, optim.clip_by_global_norm(grads, 1), optimizer.init(model)))
    assert [launch.name for launch in profile.launches if re.search(r"\bdouble", launch.source)] == []


@pytest.mark.parametrize("replay", [False, True])
def test_training_settles_into_the_same_kernels_and_memory(replay):
    optimizer, model, x = optim.Adam(optim.linear_decay(0.05, 30, warmup=3)), Tied(), fs.asarray(X)

    def clipped_step(model, state):
        value, grads = fs.value_and_grad(loss)(model, x)
        return value, *optimizer.update(model, optim.clip_by_global_norm(grads, 1), state)

    run = counted(clipped_step) if replay else clipped_step
    first, model, state = run(model, optimizer.init(model))
    first = float(first)
    used = []
    for _ in range(3):
        with fs.profile() as profile, fs.forbid_transfers(), warnings.catch_warnings(action="error"):
            for _ in range(10):
                value, model, state = run(model, state)
            fs.synchronize(value)
        used.append(fs.memory_stats().used)
    assert profile.compiles == []
    assert used[2] <= used[1]
    assert not replay or run.runs == 1
    assert float(value) < first / 2
    assert model.first.weight is model.last.weight
    assert (fs.to_numpy(model.norm.running_mean) != 0).all()


def test_replayed_training_is_the_same_as_plain_training():
    optimizer, x, results = optim.SGD(0.1, momentum=0.5), fs.asarray(X), []
    for run in (step, fs.jit(step)):
        model = Tied()
        state = optimizer.init(model)
        for _ in range(4):
            model, state = run(optimizer, model, state, x)
        results.append(fs.to_numpy([model.first.weight, model.norm.running_var]))
    for plain, replayed in zip(*results, strict=True):
        assert_allclose(replayed, plain, rtol=1e-5)


def test_replayed_dropout_draws_anew_and_obeys_the_mode():
    run, x = fs.jit(lambda layer, x: layer(x)), fs.ones(200, fs.float32)
    for layer in (nn.Dropout(0.5), nn.Dropout(0.5, rng=1)):
        assert len({fs.to_numpy(run(layer, x)).tobytes() for _ in range(3)}) == 3
        assert_array_equal(fs.to_numpy(run(nn.inference_mode(layer), x)), 1)


@pytest.mark.parametrize("dtype", [fs.float16, fs.bfloat16])
def test_steps_too_small_for_half_precision_add_up(dtype):
    optimizer, p, g = optim.Adam(1e-4), fs.ones(4, dtype), fs.full(4, 1e-4, dtype)
    state = optimizer.init(p)
    for _ in range(100):
        p, state = optimizer.update(p, g, state)
    assert p.dtype == dtype
    assert {slot.dtype for slot in fs.tree.leaves(state.slots)} == {fs.float32}
    assert_allclose(np.float32(fs.to_numpy(p)), 0.99, atol=2e-3)

    p[0] = 5  # a change by hand overrides the master copy
    assert float(optimizer.update(p, g, state)[0][0]) == 5


def test_schedules():
    steps = fs.asarray([0, 1, 2, 4, 6, 10, 50], fs.float32)
    schedules = [
        (optim.cosine_decay(2, 10, warmup=2, final=1), [1, 2, 2, 1.5 + 0.5**1.5, 1.5, 1, 1]),
        (optim.linear_decay(1, 10), [1, 0.9, 0.8, 0.6, 0.4, 0, 0]),
        (optim.exponential_decay(4, 2, 0.25), [4, 2, 1, 2**-2, 2**-4, 2**-8, 2**-48]),
        (optim.exponential_decay(4, 4, 0.5, staircase=True), [4, 4, 4, 2, 2, 1, 2**-10]),
    ]
    for schedule, expected in schedules:
        restored = pickle.loads(pickle.dumps(optim.SGD(schedule))).lr
        assert_allclose(fs.to_numpy([schedule(steps), restored(steps)]), [expected] * 2, rtol=1e-5)
    optimizer, p = optim.SGD(schedules[1][0]), fs.zeros(2, fs.float32)
    state = optimizer.init(p)
    for _ in range(3):
        p, state = optimizer.update(p, fs.ones_like(p), state)
    assert_allclose(fs.to_numpy(p), -2.7, rtol=1e-6)


def test_clipping():
    shared = fs.asarray([300, 0], fs.float16)  # its square is beyond float16
    grads = [shared, shared, fs.asarray([-400], fs.float32), None]
    assert float(optim.global_norm(grads)) == 500
    for clipped, expected in [
        (optim.clip_by_global_norm(grads, 5), [3, 0, -4]),
        (optim.clip_by_global_norm(grads, 600), [300, 0, -400]),
        (optim.clip_by_value(grads, 2), [2, 0, -2]),
    ]:
        assert (clipped[0] is clipped[1], clipped[0].dtype, clipped[3]) == (True, fs.float16, None)
        assert_allclose(np.concatenate(fs.to_numpy(clipped[1:3])), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: optim.SGD(-1),
        lambda: optim.SGD(0.1, momentum=1),
        lambda: optim.Adam(betas=(0.9, 1.0)),
        lambda: optim.AdamW(weight_decay=-1),
        lambda: optim.cosine_decay(1, 5, warmup=5),
        lambda: optim.clip_by_global_norm([], 0),
    ],
)
def test_senseless_settings_are_refused(misuse):
    with pytest.raises(ValueError, match=r"must be|needs"):
        misuse()


def test_arguments_in_the_wrong_place_are_refused():
    model, optimizer = nn.Dense(2, 2), optim.Adam()
    for setting in (model, [model.weight], "1e-3"):
        with pytest.raises(TypeError, match="Adam: lr must be a number"):
            optim.Adam(setting)
    with pytest.raises(TypeError, match=r"takes \(model, grads, state\).*Dense"):
        optimizer.update(model, optimizer.init(model), model)


@pytest.mark.parametrize("optimizer", [optim.SGD(0.1), optim.Adam(0.1)], ids=["SGD", "Adam"])
def test_complex_parameters_descend(optimizer):
    w = fs.asarray([3 + 4j], fs.complex64)
    grads = fs.grad(lambda w: (abs(w) ** 2).sum())(w)
    moved, _ = optimizer.update(w, grads, optimizer.init(w))
    shrunk = 0.8 if isinstance(optimizer, optim.SGD) else 0.98
    assert_allclose(fs.to_numpy(moved), [shrunk * (3 + 4j)], rtol=1e-5)
    assert optim.clip_by_value(w - 2.5, 1).tolist() == [0.5 + 1j]


def test_settings_that_would_do_nothing_or_harm_are_refused():
    with pytest.raises(ValueError, match="needs a momentum"):
        optim.SGD(0.1, nesterov=True)
    with pytest.raises(ValueError, match="lr must be in"):
        optim.SGD(np.float32(-1))


def test_a_subclass_keeps_the_buffers_of_its_base():
    class Counting(nn.BatchNorm):
        buffers = ("calls",)

    layer = Counting(4)
    layer.calls = fs.zeros((), fs.float32)
    grads = fs.grad(lambda m: m(fs.asarray(X)).sum())(layer)
    assert [getattr(grads, name) for name in ("calls", *nn.BatchNorm.buffers)] == [None] * 3


@pytest.mark.parametrize("head", [lambda old: nn.Dense(4, 2), lambda old: nn.freeze(old, False)])
def test_a_layer_that_is_not_frozen_trains_within_a_frozen_model(head):
    model = nn.freeze(nn.Chain(nn.Dense(4, 4), nn.Dense(4, 2)))
    model.scales = [fs.ones(2, fs.float32)]
    model[1] = head(model[1])
    grads = fs.grad(lambda m: (m(X) * m.scales[0]).sum())(model)
    assert grads[0].weight is None and grads.scales == [None]
    assert grads[1].bias.tolist() == [len(X)] * 2
    optimizer = optim.SGD(1)
    moved, _ = optimizer.update(model, grads, optimizer.init(model))
    assert moved[0].weight is model[0].weight and moved[1].bias.tolist() == [-len(X)] * 2


def test_what_an_optimizer_could_not_use_is_refused_at_once():
    for numbers in (1.0, {"slope": 1.0, "offset": np.float32(0)}):
        with pytest.raises(TypeError, match="no floating arrays to train"):
            optim.SGD().init(numbers)
    with pytest.raises(TypeError, match="only lr can be a schedule"):
        optim.SGD(0.1, optim.linear_decay(0.9, 10))


def test_an_optimizer_with_nothing_to_train_raises():
    model, optimizer = nn.Dense(2, 2), optim.Adam()
    state = optimizer.init(model)
    with pytest.raises(TypeError, match="All are frozen or buffers"):
        optimizer.init(nn.freeze(model))
    for idle, grads in [(nn.freeze(model), model), (model, fs.tree.map(lambda _: None, model))]:
        with pytest.raises(ValueError, match="nothing to train"):
            optimizer.update(idle, grads, state)
