"""Choosing, freezing, saving and raveling parameters by their paths."""

import gc
import pickle

import numpy as np
import pytest
from jit.jit_rig import counted
from numpy.testing import assert_allclose
from thinning import thin

import fusile as fs
from fusile import nn, optim, tree

X = np.random.default_rng(0).standard_normal((32, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def thinned(device):
    thin(device)


class Net(nn.Module):
    def __init__(self):
        self.first, self.norm, self.last = nn.Dense(4, 4, rng=0), nn.BatchNorm(4), nn.Dense(4, 4, rng=1)
        self.last.weight = self.first.weight
        self.scales = [fs.ones(4, fs.float32), fs.ones(4, fs.float32)]
        self.finish = lambda x: self.last(x) * self.scales[0] * self.scales[1]

    def __call__(self, x):
        return self.finish(self.norm(self.first(x)))


def loss(model):
    return nn.mse_loss(model(X), X)


def arrays(value):
    return [path for path, leaf in tree.named(value).items() if isinstance(leaf, fs.Array)]


def test_paths_are_the_names_in_a_checkpoint(tmp_path):
    run = {"model": Net(), "state": optim.Adam().init(Net())}
    nn.save(tmp_path / "run", run)
    assert sorted(arrays(run)) == sorted(nn.load(tmp_path / "run"))
    assert tree.named(run)["model.scales.1"] is run["model"].scales[1]


def test_mapping_with_paths_visits_a_tied_array_once():
    x = fs.ones(2)
    mapped = tree.map_with_path(
        lambda *row: row, {"a": [x, 1], "b": x, "c": 1}, {"a": [0, 2], "b": 0, "c": 3}
    )
    assert mapped["a"][0] is mapped["b"] and mapped["b"][0] == "a.0"
    assert (mapped["a"][1], mapped["c"]) == (("a.1", 1, 2), ("c", 1, 3))


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("*.bias", "first.bias norm.bias last.bias"),
        ("last", "first.weight last.weight last.bias"),
        (["scales.[1-9]", "*_var"], "norm.running_var scales.1"),
        (lambda path, x: x.ndim == 2, "first.weight last.weight"),
    ],
)
def test_a_split_is_joined_again_in_either_order(where, expected):
    model = Net()
    chosen, rest = tree.split(model, where)
    assert arrays(chosen) == expected.split()
    assert sorted(arrays(chosen) + arrays(rest)) == sorted(arrays(model))
    for joined in (tree.join(chosen, rest), tree.join(rest, chosen)):
        assert all(tree.named(joined)[path] is tree.named(model)[path] for path in arrays(model))
        assert float(loss(joined)) == float(loss(model))  # its lambda has followed


def test_a_part_is_trained_and_saved_alone(tmp_path):
    part, rest = tree.split(model := Net(), ["norm", "last.bias"])
    grads, whole = fs.grad(lambda part: loss(tree.join(rest, part)))(part), fs.grad(loss)(model)
    assert arrays(grads) == ["norm.weight", "norm.bias", "last.bias"]
    assert_allclose(*fs.to_numpy([grads.norm.weight, whole.norm.weight]), rtol=1e-5)
    part, _ = optim.SGD(1).update(part, grads, optim.SGD(1).init(part))
    nn.save(tmp_path / "part", part)
    loaded = tree.join(Net(), nn.load(tmp_path / "part"))
    assert len(nn.load(tmp_path / "part")) == 5
    assert_allclose(*fs.to_numpy([loaded.last.bias, -grads.last.bias]), atol=1e-6)


def test_joining_keeps_ties_and_refuses_what_does_not_fit():
    model, new = Net(), fs.zeros((4, 4))
    joined = tree.join(model, {"last.weight": new, "norm": {"eps": 1.0}})
    assert joined.first.weight is joined.last.weight is new and joined.norm.eps == 1
    for other, message in [
        ({"last.wieght": new}, r"no leaf at 'last.wieght'\. The nearest are 'last.weight'"),
        ({"last.bias": new}, r"'last.bias' has shape \(4,\), but its replacement has \(4, 4\)"),
        ({"first.weight": new, "last.weight": new + 1}, "are one array, but are given two"),
    ]:
        with pytest.raises(ValueError, match=message):
            tree.join(model, other)


def test_a_pattern_that_matches_nothing_raises():
    with pytest.raises(ValueError, match=r"no array matches 'bias'\. The nearest are '\w+\.bias'"):
        tree.split(Net(), ["first", "bias"])
    with pytest.raises(TypeError, match="chosen by a pattern"):
        tree.split(Net(), 3)
    with pytest.raises(TypeError, match="Write where='first'"):
        nn.freeze(Net(), "first")
    with pytest.raises(TypeError, match="'1' is in no Module"):
        nn.freeze([Net(), fs.ones(2)], where="1")


def test_single_arrays_are_frozen_and_thawed():
    def trained(model):
        return arrays(fs.grad(loss)(model))

    model = pickle.loads(pickle.dumps(nn.freeze(nn.Dense(4, 4), where="bias")))
    assert trained(model) == ["weight"] and repr(model).endswith("20 parameters, 4 frozen")
    model = nn.freeze(Net(), where=["last.weight", "scales.0", "norm.bias"])
    assert trained(model) == ["first.bias", "norm.weight", "last.bias", "scales.1"]
    assert model.norm.running_mean.any()
    assert trained(nn.freeze(nn.freeze(model), False, where="first.weight")) == [
        "first.weight",
        "last.weight",
    ]
    assert trained(nn.freeze(model, False)) == trained(Net())
    model = nn.freeze(Net(), where="norm")
    assert "norm.weight" not in trained(model) and not model.norm.running_mean.any()


def test_a_replayed_step_sees_which_arrays_are_frozen():
    optimizer = optim.SGD(0.5)
    step = counted(lambda model, state: optimizer.update(model, fs.grad(loss)(model), state))
    model = nn.Dense(4, 4, rng=0)
    state = optimizer.init(model)
    for name in ("weight", "bias"):
        start = model = nn.freeze(nn.freeze(model, False), where=name)
        for _ in range(3):
            model, state = step(model, state)
        assert [key for key in ("weight", "bias") if getattr(model, key) is getattr(start, key)] == [name]
    assert step.runs == 2


def test_raveling_takes_each_parameter_once_and_is_differentiated():
    model = nn.freeze(Net(), where="first.bias")
    vector, unravel = tree.ravel(model)
    assert vector.shape == (16 + 5 * 4,)
    expected = tree.ravel(fs.grad(loss)(model))[0]
    assert_allclose(*fs.to_numpy([fs.grad(lambda v: loss(unravel(v)))(vector), expected]), atol=1e-6)

    again = unravel(vector)
    vector[...] = 0
    assert again.first.weight is again.last.weight and again.first.bias is model.first.bias
    assert fs.array_equal(again.last.weight, model.last.weight) and model.last.weight.any()
    with pytest.raises(ValueError, match=r"shape \(36,\), got \(35,\)"):
        unravel(vector[1:])


def test_raveling_keeps_dtypes_and_shares_no_memory():
    parts = [np.ones((), np.float32), fs.ones(2, fs.bfloat16), fs.ones(1, fs.complex64), fs.arange(2), 0.5]
    vector, unravel = tree.ravel(parts)
    assert [getattr(x, "dtype", x) for x in unravel(vector)] == [getattr(x, "dtype", x) for x in parts]
    for x in (np.ones(2, np.float32), fs.ones(2, fs.float32)):
        vector, unravel = tree.ravel(x)
        vector[0] = 0
        assert type(vector) is type(unravel(vector)) is type(x) and x.tolist() == [1, 1]


def test_scipy_minimizes_a_raveled_model():
    optimize = pytest.importorskip("scipy.optimize")
    start, unravel = tree.ravel(nn.Dense(4, 4, rng=0))

    def objective(vector):
        value, grads = fs.value_and_grad(loss)(unravel(vector))
        return float(value), np.float64(tree.ravel(grads)[0])

    found = unravel(optimize.minimize(objective, np.asarray(start), jac=True, method="L-BFGS-B").x)
    assert found.weight.dtype == fs.float32
    assert_allclose(fs.to_numpy(found.weight), np.eye(4), atol=1e-3)


def test_a_tree_with_a_module_twice_frees_its_leaves_without_the_collector():
    layer, large = nn.Dense(4, 4), np.ones(1 << 16, np.float32)
    fs.synchronize(layer), gc.collect(), gc.disable()
    try:
        before = fs.memory_stats().used
        tree.map(lambda leaf: fs.asarray(large), [layer, layer])
        fs.synchronize()
        assert fs.memory_stats().used == before
    finally:
        gc.enable()
