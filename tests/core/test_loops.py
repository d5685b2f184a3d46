"""A first call costs what is new in it: more turns of a loop, or more leaves, add no plans and no kernels."""

import numpy as np
import pytest
from checks import assert_close, draw

import fusile as fs
from fusile._fusion import partition, plan


@pytest.fixture
def planned(monkeypatch):
    made, make = [], plan._plan
    monkeypatch.setattr(plan, "_plan", lambda *args: made.append(args) or make(*args))
    plan.plans.clear()
    return made


def runge_kutta(slope, y, steps, h=0.01):
    for _ in range(steps):
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        k4 = slope(y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return y


def chain(xp, x, steps):
    for _ in range(steps):
        x = abs(x * 0.75 - 0.5) + 0.125
    return x


def lorenz(xp, x, steps):
    y, z = x + 1, x + 2
    for _ in range(steps):
        x, y, z = x + 0.01 * (y - x), y + 0.001 * (x * (28 - z) - y), z + 0.001 * (x * y - 3 * z)
    return x + y + z


def decay(xp, x, steps):
    return runge_kutta(lambda y: -0.1 * y * y - y, x, steps)


@pytest.mark.parametrize("program", [chain, lorenz, decay])
def test_a_recurrence_is_cut_alike_each_time_round(device, planned, program):
    host = draw(100)
    assert_close(program(fs, fs.asarray(host), 500), program(np, host, 500))
    assert len(planned) <= 4  # the start, the middle and the end


def test_a_running_sum_that_each_turn_reads_is_not_recomputed_from_the_start(device, planned):
    host = draw(100)
    x, total = fs.asarray(host), fs.asarray(host)
    for turn in range(2, 60):
        total = total + x
        assert_close(total.max(), turn * host.max())
    assert len(planned) <= 4


def spring(xp, stiffness, start, steps):
    x, v = start, start
    for _ in range(steps):
        v = v - 0.01 * (stiffness * x + 0.1 * v)
        x = x + 0.01 * v
    return (x * x).sum()


def network(xp, weights, start, steps):
    return runge_kutta(lambda y: xp.tanh(y @ weights + weights[0]), start, steps).sum()


@pytest.mark.parametrize(("program", "steps", "most"), [(spring, 400, 16), (network, 60, 24)])
def test_the_gradient_through_a_loop_needs_few_plans(device, planned, program, steps, most):
    parameter, start, direction = (draw((20, 20), seed=seed) / 4 for seed in range(3))
    gradient = fs.grad(lambda p: program(fs, p, fs.asarray(start), steps))(fs.asarray(parameter))
    above, below = (program(np, parameter + h * direction.astype(float), start, steps) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(np.vdot(fs.to_numpy(gradient), direction), (above - below) / 2e-6, rtol=2e-3)
    assert len(planned) <= most


@pytest.mark.parametrize("shape_of", [lambda leaf: (8, 8), lambda leaf: (leaf + 2, 3)], ids=["alike", "all"])
def test_planning_an_update_takes_work_in_proportion_to_the_leaves(planned, monkeypatch, shape_of):
    tried = []
    for name in ("_related", "_alike"):
        proposal = getattr(partition, name)
        monkeypatch.setattr(partition, name, lambda a, b, f=proposal: tried.append(None) or f(a, b))
    model = [fs.asarray(np.ones(shape_of(leaf), np.float32), device="cpu") for leaf in range(300)]
    optimizer = fs.optim.Adam(0.25)
    state = optimizer.init(model)
    tried.clear()
    model, state = optimizer.update(model, [leaf.copy() for leaf in model], state)
    assert len(model) <= len(tried) <= (partition.NEIGHBOURS + 8) * len(model)
    assert_close(model[-1], np.full(shape_of(299), 0.75, np.float32))
