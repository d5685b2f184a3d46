"""A recording keeps the arrays that it captured, and warns once their names have moved on."""

import re

import pytest

import fusile as fs
from fusile import nn

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error")]


def stale(name):
    return pytest.warns(RuntimeWarning, match=re.escape(f"{name} has been rebound"))


def test_a_model_that_an_optimizer_has_replaced():
    model, x = nn.Dense(2, 1), fs.zeros((1, 2), fs.float32)

    def predict(x):
        return model(x).sum()

    evaluate, optimizer = fs.jit(lambda x: predict(x)), fs.optim.SGD(1)
    evaluate(x)
    model, _ = optimizer.update(model, fs.grad(lambda m: m(x).sum())(model), optimizer.init(model))
    with stale("model.weight") as caught:
        assert [float(evaluate(x)) for _ in range(9)] == [0] * 9
    assert [warning.filename for warning in caught] == [__file__]


def test_a_method_that_rebinds_its_own_state():
    class Trainer:
        def __init__(self):
            self.params = {"w": fs.ones(2, fs.float32)}

        @fs.jit
        def step(self):
            self.params["w"] = self.params["w"] / 2

    trainer = Trainer()
    trainer.step()
    with stale("argument 1.params['w']"):
        trainer.step()


def test_swapped_arrays_and_a_moved_window():
    data = fs.arange(4)
    a, b = data[:2], data[2:]
    difference = fs.jit(lambda: a - b)
    difference()
    a, b = b, a
    with stale("a"):
        assert difference().tolist() == [-2, -2]


def test_writes_and_names_that_the_recording_does_not_need_are_no_cause():
    class Simulation:
        def __init__(self):
            self.state = self.shown = fs.zeros(2, fs.float32)
            self.unused, self.loop = fs.zeros(2, fs.float32), [self]

        @fs.jit
        def step(self):
            self.state += 1
            return self.state * 2

    simulation = Simulation()
    for _ in range(9):
        simulation.shown = simulation.unused = simulation.step()
    assert simulation.state.tolist() == [9, 9]
