"""A model's weights are differentiated, trained, moved and saved wherever they are, or refused by path."""

import collections
import dataclasses
import functools
import logging
import queue
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import fusile as fs
from fusile import nn, optim

pytestmark = pytest.mark.usefixtures("device")


class Holding(nn.Module):
    def __init__(self, held, read=None):
        self.held, self.read, self.bias = held, read, fs.ones(2)

    def __call__(self):
        return (self.read(self.held) * 3 + self.bias).sum()


class Labelled(list):
    def __init__(self, w):
        super().__init__(["item"])
        self.w = w


class Table(dict):
    __slots__ = ("w",)

    def __init__(self, w):
        super().__init__(w="an item of the same name")
        self.w = w


class Mirror(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Shortcut(dict):
    def __init__(self, w):
        self.w = self["w"] = w


class Pair(collections.namedtuple("Pair", "a b")):
    pass


@dataclasses.dataclass
class Settings:
    initial: dataclasses.InitVar[object]
    name: str = "settings"

    def __post_init__(self, initial):
        self.w = initial


def pair_with(w):
    pair = Pair(1, 2)
    pair.w = w
    return pair


def identity(w):
    return w


def attribute(holder):
    return holder.w


def called(function):
    return function()


REACHED = {
    "deque": (lambda w: collections.deque([w], 3), lambda held: held[held.maxlen - 3]),
    "namespace": (lambda w: SimpleNamespace(w=w), attribute),
    "list subclass": (Labelled, attribute),
    "dict subclass": (Table, attribute),
    "dict of attributes": (lambda w: Mirror(w=w), attribute),
    "named tuple subclass": (pair_with, attribute),
    "dataclass": (Settings, attribute),
    "partial": (lambda w: functools.partial(identity, w), called),
    "partial by keyword": (lambda w: functools.partial(identity, w=w), called),
    "partial of a layer": (
        lambda w: functools.partial(nn.Chain(functools.partial(fs.multiply, w)), 1),
        called,
    ),
    "dict with a shortcut": (Shortcut, attribute),
    "NumPy": (fs.to_numpy, fs.asarray),
}


@pytest.mark.parametrize(("hold", "read"), REACHED.values(), ids=REACHED)
def test_a_weight_in_a_container_is_a_parameter(hold, read, tmp_path):
    model, optimizer = Holding(hold(fs.asarray([1.0, 2.0])), read), optim.SGD(1)
    value, grads = fs.value_and_grad(called)(model)
    trained, _ = optimizer.update(model, grads, optimizer.init(model))
    assert (float(value), read(trained.held).tolist()) == (11, [-2, -1])
    assert type(trained.held) is type(model.held) or isinstance(model.held, np.ndarray)
    assert read(fs.cpu(model, fs.float32).held).dtype == fs.float32
    assert {type(leaf) for leaf in fs.tree.leaves(fs.to_numpy(model)) if hasattr(leaf, "shape")} == {
        np.ndarray
    }
    assert not any(isinstance(g, fs.Array) for g in fs.tree.leaves(fs.grad(called)(nn.freeze(model))))
    nn.save(tmp_path / "model", trained)
    assert read(nn.load(tmp_path / "model", model).held).tolist() == [-2, -1]


@pytest.mark.parametrize("name", ["deque", "namespace", "dataclass", "partial", "partial of a layer"])
@pytest.mark.filterwarnings("error")
def test_a_step_is_replayed_with_weights_in_a_container(name):
    hold, read = REACHED[name]
    model, optimizer = Holding(hold(fs.asarray([1.0, 2.0])), read), optim.SGD(1)
    step = fs.jit(lambda model, state: optimizer.update(model, fs.grad(called)(model), state))
    state = optimizer.init(model)
    for _ in range(3):
        model, state = step(model, state)
    assert read(model.held).tolist() == [-8, -7]


class Plain:
    def __init__(self, w):
        self.w = w

    def get(self):
        return self.w


class Slotted:
    __slots__ = ("w",)

    def __init__(self, w):
        self.w = w


def queued(w):
    waiting = queue.Queue()
    waiting.put(w)
    return waiting


def boxed(w):
    box = np.empty(1, object)
    box[0] = Holding(w)
    return box


ELSEWHERE = None
HIDING = {
    "object": Plain,
    "NumPy in an object": lambda w: Plain({"deep": [fs.to_numpy(w)]}),
    "slots": Slotted,
    "set": lambda w: {Holding(w)},
    "queue": queued,
    "NumPy array of layers": boxed,
    "dict view": lambda w: {"w": w}.values(),
    "closure": lambda w: lambda: w,
    "default": lambda w: lambda w=w: w,
    "closure over a stranger": lambda w: (lambda layer: lambda: layer())(Holding(w)),
    "method of a stranger": lambda w: Holding(w).__call__,
    "method of an object": lambda w: Plain(w).get,
    "jitted layer": lambda w: fs.jit(Holding(w)),
}


@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
def test_a_weight_out_of_reach_is_refused_with_its_path(hide, tmp_path):
    model, optimizer, path = nn.Chain(Holding(None)), optim.SGD(), tmp_path / "model"
    state = optimizer.init(model)
    nn.save(path, model)
    model[0].held = [hide(fs.ones(2))]
    for use in [
        fs.grad(lambda m: m[0].bias.sum()),
        lambda m: fs.vjp(identity, m),
        lambda m: fs.jvp(identity, [m], [m]),
        optimizer.init,
        lambda m: optimizer.update(m, m, state),
        fs.cpu,
        fs.to_numpy,
        lambda m: nn.save(path, m),
        lambda m: nn.load(path, m),
        nn.freeze,
        nn.inference_mode,
        lambda m: fs.tree.map(identity, m),
    ]:
        with pytest.raises(TypeError, match=r"'layers\.0\.held\.0' is .* passed over"):
            use(model)


def test_what_is_hidden_outside_a_module_is_refused_where_it_would_be_missed(monkeypatch):
    layer = nn.Dense(2, 2)
    with pytest.raises(TypeError, match="grad: the value is a Plain that holds an array"):
        fs.grad(lambda p: p.w.sum())(Plain(fs.ones(2)))
    for use in (fs.cpu, nn.inference_mode, fs.grad(lambda p: p["w"].sum())):
        with pytest.raises(TypeError, match=r"'f' is .*lambda.*holds a Dense"):
            use({"w": fs.ones(2), "f": lambda x: layer(x)})
    monkeypatch.setitem(globals(), "ELSEWHERE", layer)
    with pytest.raises(TypeError, match=r"'layers\.0' is .*holds a Dense"):
        fs.cpu(nn.Chain(lambda x: ELSEWHERE(x)))
    dropout = nn.Dropout(0.5)
    with pytest.raises(TypeError, match="holds a Dropout"):
        nn.inference_mode(nn.Chain(lambda x: dropout(x)))
    batch = Plain(fs.ones(2))
    assert fs.cpu([batch])[0] is fs.to_numpy([batch])[0] is fs.tree.map(identity, batch) is batch


def test_what_holds_no_weight_is_left_alone(tmp_path):
    mean, data, pool = np.ones(2, np.float32), fs.ones((3, 2), fs.float32), nn.Flatten()
    dense = nn.Dense(2, 2, rng=0)
    doubled = fs.jit(lambda x: x * 2)
    model = nn.Chain(
        lambda x: x - 2 * mean, dense, doubled, lambda x: pool(x), functools.partial(fs.sum, axis=1)
    )
    model.log, model.words = logging.getLogger("model"), Plain({str(n): n for n in range(5000)})
    model.noise, model.device = fs.random.normal, data.device
    for _ in range(2):
        assert fs.grad(lambda m: m(data).sum())(model)[1].bias.tolist() == [6, 6]
    nn.save(tmp_path / "model", model)
    assert nn.load(tmp_path / "model", fs.cpu(model)).words is model.words
    for late in (data, ("word", mean)):
        model.words.w["table"] = late
        for use in (fs.grad(lambda m: m(data).sum()), lambda m: nn.save(tmp_path / "model", m)):
            with pytest.raises(TypeError, match="'words'"):
                use(model)


class Bound(nn.Module):
    def __init__(self, bind):
        self.body = None  # ahead of the layer that it refers to
        self.inner = nn.Dense(1, 1, bias=False)
        self.inner.weight[...] = 2
        self.body = nn.Chain(bind(self))

    def through(self, x):
        return self.inner(x)


@pytest.mark.parametrize(
    "bind",
    [
        lambda m: m.through,
        lambda m: m.inner.__call__,
        lambda m: lambda x: m.inner(x),
        lambda m: lambda x, layer=m.inner: layer(x),
        lambda m: functools.partial(m.through),
    ],
    ids=["own method", "layer's method", "closure", "default", "partial"],
)
@pytest.mark.parametrize("decorate", [identity, fs.jit], ids=["plain", "jit"])
@pytest.mark.filterwarnings("error")  # a step that cannot be replayed warns
def test_a_function_follows_its_module_into_each_new_model(bind, decorate, tmp_path):
    first, optimizer, x = Bound(bind), optim.SGD(0.125), fs.ones((1, 1), fs.float32)

    @decorate
    def step(model, state):
        return optimizer.update(model, fs.grad(lambda m: (m.body(x) ** 2).sum())(model), state)

    model, state = first, optimizer.init(first)
    for _ in range(3):
        model, state = step(model, state)
    assert (first.body(x).item(), model.body(x).item()) == (2, 2 * 0.75**3)
    assert fs.to_device(model, x.device, fs.float16).body(x).dtype == fs.float16
    nn.save(tmp_path / "model", model)
    assert nn.load(tmp_path / "model", first).body(x).item() == 2 * 0.75**3


def test_a_module_that_holds_itself_is_refused():
    model = Holding(None)
    model.held = functools.partial(called, model)
    for use in (fs.tree.leaves, fs.grad(called), fs.cpu):
        with pytest.raises(TypeError, match=r"cannot hold itself, but 'held\.args\.0'"):
            use(model)


def test_a_module_cannot_keep_weights_beside_its_attributes():
    for base, message in [(list, "container"), (Slotted, "__slots__")]:
        with pytest.raises(TypeError, match=message):
            type("Mixed", (base, nn.Module), {})


def test_a_dataclass_keeps_its_other_attributes_but_not_what_it_cached():
    @dataclasses.dataclass
    class Line:
        slope: fs.Array

        def __post_init__(self):
            self.scale = 3.0

        @functools.cached_property
        def steepness(self):
            return self.slope * self.scale

    line = Line(fs.ones(2))
    assert line.steepness.tolist() == [3, 3]
    assert fs.grad(lambda p: p.steepness.sum())(line).slope.tolist() == [3, 3]


class Counting(nn.Module):
    buffers = ("calls", "seen", "steps")

    def __init__(self):
        self.weight, self.calls, self.seen, self.steps = fs.ones(2), fs.zeros(()), {"total": fs.zeros(2)}, 0

    def __call__(self, x):
        y = x * self.weight
        self.calls = self.calls + 1
        self.seen["total"] = self.seen["total"] + y
        self.steps += 1
        return y * self.calls


@pytest.mark.parametrize("decorate", [identity, fs.jit], ids=["plain", "jit"])
@pytest.mark.filterwarnings("ignore:fs.jit runs step plain")  # because of the Python number
def test_a_rebound_buffer_is_kept(decorate, tmp_path):
    model, optimizer, x = nn.Chain(*[Counting()] * 2), optim.SGD(0), fs.ones(2)
    plain, state = nn.Chain(*[Counting()] * 2), optimizer.init(model)

    @decorate
    def step(model, state):
        value, grads = fs.value_and_grad(lambda m: m(x).sum())(model)
        return value, *optimizer.update(model, grads, state)

    for _ in range(3):
        value, model, state = step(model, state)
        assert value.item() == plain(x).sum().item()
    nn.save(tmp_path / "model", model)
    for layer in (*model, *nn.load(tmp_path / "model", nn.Chain(*[Counting()] * 2))):
        assert (layer.calls.item(), layer.steps) == (6, 6)
        assert layer.seen["total"].tolist() == plain[0].seen["total"].tolist()


def test_a_buffer_that_is_rebound_in_two_copies_is_refused():
    model = Counting()
    with pytest.raises(RuntimeError, match=r"'calls' of a Counting was rebound both"):
        fs.grad(lambda m: (m(1) + model(1)).sum())(model)


@pytest.mark.parametrize("weaken", [weakref.ref, weakref.proxy])
def test_a_weak_reference_to_a_layer_is_refused(weaken):
    layer = Holding(None)
    model = Holding(weaken(layer))
    with pytest.raises(TypeError, match=r"'held' is .* holds a Holding"):
        fs.cpu(model)


def test_a_rebound_integer_array_is_kept_without_being_listed():
    def counted(model):
        model.held = model.held + 1
        return model.bias.sum()

    model = Holding(fs.zeros(1, fs.int32))
    fs.grad(counted)(model), fs.vjp(counted, model)
    assert model.held.tolist() == [2]


def test_any_attribute_that_a_model_changes_under_grad_is_kept():
    class Tracking(nn.Module):
        def __init__(self):
            self.weight, self.mean, self.last, self.calls, self.sizes = (
                fs.ones(2),
                fs.zeros(()),
                fs.zeros(2),
                0,
                [],
            )

        def __call__(self, x):
            self.mean, self.last = (self.mean + x.mean()) / 2, x * self.weight
            self.calls += 1
            self.sizes.append(len(x))
            return self.last

    model, optimizer = nn.Chain(Tracking()), optim.Adam(0.25)
    state = optimizer.init(model)
    for _ in range(3):
        (layer,) = model
        grads = fs.grad(lambda m: m(fs.full(2, 8.0, fs.float32)).sum())(model)
        assert model[0] is layer
        model, state = optimizer.update(model, grads, state)
    assert (layer.mean.item(), layer.calls, layer.sizes) == (7, 3, [2, 2, 2])
    assert layer.last.tolist() == pytest.approx([4, 4], rel=1e-4)


def test_an_attribute_that_is_first_made_under_grad_is_kept():
    def loss(model):
        model.calls = getattr(model, "calls", 0) + 1
        if not hasattr(model, "scale"):
            model.scale = fs.full(2, 3.0)
        return (model.bias * model.scale * model.calls).sum()

    model, optimizer = Holding(None), optim.SGD(1)
    state, grads = optimizer.init(model), fs.grad(loss)(model)
    with pytest.raises(ValueError, match="the gradients have no 'scale'"):
        optimizer.update(model, grads, state)
    grads = fs.grad(loss)(model)
    assert (model.calls, grads.bias.tolist(), grads.scale.tolist()) == (2, [6, 6], [2, 2])


@pytest.mark.parametrize("call", [called, fs.grad(called)], ids=["forward", "gradient"])
def test_a_replay_rebinds_the_buffer_of_its_argument(call):
    class Ticking(Holding):
        buffers = ("held",)

        def __call__(self):
            self.held = self.held + 1
            return super().__call__()

    model, step = Ticking(fs.zeros(2), identity), fs.jit(call)
    for _ in range(4):
        step(model)
    assert model.held.tolist() == [4, 4]
