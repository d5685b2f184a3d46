"""A plan or a recipe that was made for one size serves a class of them, and decides as if made for each."""

import itertools
import math
import random

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from fusile._fusion import plan
from fusile._integers import ceil_div, power_above
from fusile._runtime import Engine
from fusile._sizes import Arithmetic, Size


def formula(rng, depth=4):
    """A random function of three integers, with branches."""
    if not depth:
        leaf = rng.choice([0, 1, 2, 0, 1, 2, None])
        constant = rng.randint(-3, 9)
        return lambda xs: constant if leaf is None else xs[leaf]
    f, g, h = (formula(rng, depth - 1) for _ in range(3))
    return rng.choice([
        lambda xs: f(xs) + g(xs),
        lambda xs: f(xs) - g(xs),
        lambda xs: f(xs) * g(xs),
        lambda xs: ceil_div(f(xs), g(xs) or 1),
        lambda xs: f(xs) % (g(xs) or 5),
        lambda xs: power_above(abs(f(xs))) + (g(xs) >> 1),
        lambda xs: min(f(xs), g(xs)),
        lambda xs: f(xs) if g(xs) <= h(xs) else -g(xs),
        lambda xs: f(xs) if g(xs) == h(xs) else g(xs) << 2,
    ])  # fmt: skip


def repeated(sizes, inputs):
    """What `cases.c` does: the registers, or None if one is out of its range."""
    registers = []
    for size in sizes:
        operation, a, b = size.step
        if operation < 2:
            value = a if operation else inputs[a]
        elif operation in (5, 6) and not registers[b]:
            return None
        else:
            name = ["__add__", "__sub__", "__mul__", "__floordiv__", "__mod__", "__eq__"][operation - 2]
            value = int(getattr(registers[a], name)(registers[b]))
        if not size.low <= value <= size.high:
            return None
        registers.append(value)
    return registers


def test_arithmetic_that_passes_its_checks_gives_what_python_would():
    rng, served = random.Random(0), 0
    for _ in range(300):
        f, example = formula(rng, 3), [rng.randint(-4, 12) for _ in range(3)]
        arithmetic = Arithmetic(example, True)
        result = f([arithmetic.input(varies=True) for _ in example])
        for _ in range(30):
            inputs = [x + rng.randint(-2, 2) for x in example]
            if (registers := repeated(arithmetic._steps.values(), inputs)) is not None:
                assert (registers[result.register] if type(result) is Size else result) == f(inputs)
                served += inputs != example
    assert served > 2000


def test_a_size_cannot_be_used_once_its_arithmetic_is_closed():
    arithmetic = Arithmetic([40], True)
    size = arithmetic.input()
    arithmetic.close()
    for use in (lambda: size + 1, lambda: size < 50, lambda: range(size)):
        with pytest.raises(RuntimeError, match="outlived"):
            use()


def softmax(xp, x):
    weights = xp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def shifted(xp, x):
    y = x.copy()
    y[1:-1] = y[2:] + y[:-2]
    y[0] = y[-1] * 2
    return y


PROGRAMS = {
    "softmax": softmax,
    "columns": lambda xp, x: (x - x.mean(0)).T.reshape(-1)[3:],
    "product": lambda xp, x: x.T @ (x + 1),
    "writes": shifted,
}


@pytest.fixture
def launches(monkeypatch):
    """All that reaches the device, with its arguments."""
    seen, launch = [], Engine.launch_slowly

    def noting(engine, program, grid, group, memories, *rest):
        seen.append((program, grid, group, [memory.nbytes for memory in memories], *rest))
        launch(engine, program, grid, group, memories, *rest)

    monkeypatch.setattr(Engine, "launch_slowly", noting)
    return seen


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_shared_plan_launches_just_what_a_new_one_would(device, launches, name):
    f, rng = PROGRAMS[name], np.random.default_rng(0)
    hosts = [rng.random((rows, columns), np.float32) for rows in range(36, 64, 4) for columns in (40, 44, 52)]

    def run(host):
        launches.clear()
        with fs.profile():
            np.testing.assert_allclose(f(fs, fs.asarray(host)), f(np, host), rtol=1e-4, atol=1e-6)
        return launches.copy()

    shared = [run(host) for host in hosts]
    for host, expected in zip(hosts, shared, strict=True):
        plan.plans.clear()
        assert run(host) == expected


@pytest.fixture
def planned(monkeypatch):
    made, make = [], plan._plan
    monkeypatch.setattr(plan, "_plan", lambda *args: made.append(args) or make(*args))
    return made


def test_a_growing_cache_needs_few_plans(device, planned):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in [(2, 1, 8), (2, 200, 8), (2, 200, 8)])
    query, keys, values = map(fs.asarray, (q, k, v))
    for n in range(132, 196, 4):
        expected = softmax(np, q @ k[:, :n].mT / math.sqrt(8)) @ v[:, :n]
        np.testing.assert_allclose(nn.attention(query, keys[:, :n], values[:, :n]), expected, atol=1e-5)
    assert len(planned) <= 24  # of 16 lengths, with 4 plans for each


def test_a_scalar_loop_needs_few_plans(device, planned):
    host = np.arange(400, dtype=np.float32).reshape(20, 20)
    x = fs.asarray(host)
    for a, i, j in itertools.product([host, x], range(1, 20), range(1, 20)):
        a[i, j] = (a[i - 1, j] + a[i, j - 1]) / 2
    np.testing.assert_array_equal(x, host)
    assert len(planned) <= 8
