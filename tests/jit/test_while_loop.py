"""`fs.while_loop` under `fs.jit`: one recorded step for all, and the results of the plain loop."""

import asyncio
import threading
import warnings
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from jit_rig import counted
from thinning import thin

import fusile as fs
from fusile._runtime.protocol import Routine

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error")]


def numbers(*values):
    return fs.asarray(values, fs.float32)


def assert_same(found, expected):
    found, expected = fs.tree.leaves(found), fs.tree.leaves(expected)
    assert len(found) == len(expected)
    for a, b in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6, strict=True)


def check_replayed(f, *inputs):
    jitted = counted(f)
    for x in inputs:
        assert_same(jitted(x), f(x))
    assert jitted.runs == 1


def check_plain(f, reason, *inputs):
    jitted = fs.jit(f)
    with pytest.warns(RuntimeWarning, match=reason) as warned:
        for x in inputs * 2:
            assert_same(jitted(x), f(x))
    assert len(warned) == 1


def halved(x):
    return fs.while_loop(lambda s: s[0].max() > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))


def test_one_recording_serves_any_number_of_steps():
    check_replayed(halved, numbers(0, 1), numbers(3, 20), numbers(1.5, 0), numbers(1, 1), numbers(1e9, 1))
    with fs.profile() as p:
        jitted = fs.jit(halved)
        assert int(jitted(numbers(1e9, 1))[1]) == 30
    assert [launch.name for launch in p.launches].count("while_loop") == 1
    assert len(p.launches) <= 5


def test_each_member_takes_its_own_steps(device):
    thin(device)
    f = fs.vmap(halved)
    inputs = (
        numbers([3, 20], [0, 0], [9, 1]),
        numbers([0, 0], [0, 0], [0, 1]),
        numbers([99, 2], [2, 0], [0, 7]),
    )
    check_replayed(lambda x: f(x), *inputs)
    assert_same(fs.vmap(fs.jit(halved))(inputs[0]), f(inputs[0]))


def test_members_within_members_and_a_condition_that_comes_to_differ(device):
    thin(device)

    def steps(x):
        return fs.while_loop(
            lambda s: s[0] < 9, lambda s: (s[0] + x, s[1] + 1), (fs.zeros((), fs.float32), 0)
        )

    check_replayed(lambda x: fs.vmap(fs.vmap(steps))(x), numbers([1, 2], [3, 9]), numbers([5, 4], [0.5, 20]))


def test_python_numbers_stay_weak(device):
    thin(device)

    def f(x):
        def step(s):
            i, t, total, size = s["i"], s["t"], s["total"], s["size"]
            fits = fs.zeros(size, fs.int8) < 200 * (i + 1)
            return {"size": size, "total": total + (x * i * fits).sum() * t, "t": t + 0.5, "i": i + 1}

        return fs.while_loop(lambda s: s["i"] < x[0], step, {"size": 2, "total": 0.0, "t": 0.0, "i": 0})

    check_replayed(f, numbers(3, 1), numbers(5, 2))
    assert type(fs.jit(f)(numbers(3, 1))["size"]) is int


def test_leaves_that_swap_and_alias(device):
    thin(device)

    def f(x):
        def step(s):
            a, b, c, d, _, n = s
            return b, a, a + c[::-1], x, d[::-1], n + 1

        return fs.while_loop(lambda s: s[-1] < x[0], step, (x, 2 * x, x, x, x, 0))

    check_replayed(f, numbers(3, 1), numbers(0, 2), numbers(4, 5), numbers(1, 7))


def test_writes_to_the_value_leave_the_callers_arrays_alone(device):
    thin(device)

    def f(x):
        def step(s):
            old, new, n = s
            new[1:] = old[:-1] + 1
            return new, old, n + 1

        spare = fs.zeros_like(x)
        return fs.while_loop(lambda s: s[2] < x[0], step, (x, spare, 0)), spare, x

    check_replayed(f, numbers(3, 1, 2), numbers(0, 2, 5), numbers(4, 5, 1))
    assert f(numbers(3, 1, 2))[2].tolist() == [3, 1, 2]


def test_writes_to_arrays_from_outside(device):
    thin(device)

    def f(x):
        log, shift = fs.zeros(6, fs.float32), 2 * x[1]
        before = log + 1

        def step(i):
            scratch = fs.asarray([1.0, 2.0], fs.float32)
            scratch += log.sum()
            log[i] = scratch.sum() + shift
            return i + 1

        fs.while_loop(lambda i: i < x[0], step, 0)
        return log, before, shift

    check_replayed(f, numbers(0, 1), numbers(4, 2), numbers(2, 3))

    given = numbers(1, 2)
    doubled = fs.jit(lambda x: fs.while_loop(lambda _: x[0] < 9, lambda n: (x.__imul__(2), n + 1)[1], 0))
    assert (int(doubled(given)), given.tolist()) == (4, [16, 32])


def triangle(x):
    def outer(s):
        inner = fs.while_loop(lambda t: t[0] < s[0], lambda t: (t[0] + 1, t[1] + x[1]), (0, s[1]))
        return s[0] + 1, inner[1]

    return fs.while_loop(lambda s: s[0] < x[0], outer, (0, fs.zeros((), fs.float32)))


def test_nested_loops():
    check_replayed(triangle, numbers(0, 1), numbers(1, 1), numbers(5, 2), numbers(9, 0.5))


def power_iteration(a):
    def step(s):
        v = fs.cumsum(fs.sort(a @ s[0], axis=0), axis=1)
        return v / abs(v).max(), s[1] + 1

    return fs.while_loop(lambda s: s[1] < 10 * a[0, 0], step, (fs.ones_like(a), 0))


def test_library_routines(device):
    thin(device)
    matrices = fs.asarray(np.random.default_rng(0).random((3, 64, 64), np.float32))

    def smoothed(a):
        def step(s):
            solved = fs.linalg.solve(a + 64 * fs.eye(64, dtype=fs.float32), s[0])
            return fs.fft.irfft(fs.fft.rfft(solved)) * 60, s[1] + 1

        return fs.while_loop(lambda s: s[1] < 5 * a[0, 0], step, (a[0], 0))

    for f in [power_iteration, smoothed][: 1 if device.name.startswith("opencl") else 2]:
        check_replayed(f, *[a.copy() for a in matrices])


def walk(x, rng):
    def step(s):
        inner = fs.while_loop(lambda y: y < 1, lambda y: y + rng.random(dtype=fs.float32), x[1])
        return s[0] + inner * rng.random(dtype=fs.float32), s[1] + 1

    first = rng.random(dtype=fs.float32)
    return first, fs.while_loop(lambda s: s[0] < x[0], step, (x[1], 0)), rng.random(dtype=fs.float32)


def test_random_draws_are_those_of_the_plain_loop(device):
    thin(device)
    inputs = numbers(0, 0), numbers(3, 0), numbers(0, 0), numbers(5, 0.5), numbers(4, 2)
    ours, theirs, jitted = fs.random.default_rng(1), fs.random.default_rng(1), counted(walk)
    assert_same([jitted(x, ours) for x in inputs], [walk(x, theirs) for x in inputs])
    assert (jitted.runs, ours.random(2).tolist()) == (1, theirs.random(2).tolist())
    check_replayed(lambda x: walk(x, fs.random.default_rng(2)), *inputs)


def seek(x):
    return fs.while_loop(lambda i: x[i] < 5, lambda i: i + 1, fs.zeros((), fs.int32))


def test_a_fault_ends_the_loop():
    jitted = fs.jit(seek)
    for _ in range(2):
        assert int(jitted(numbers(1, 2, 7))) == 2
        found = jitted(numbers(1, 2, 3))
        for _ in range(2):
            with pytest.raises(IndexError, match="index 3 is out of bounds"):
                int(found)


def test_a_loop_does_not_start_from_a_fault(device):
    thin(device)
    countdown = fs.jit(lambda x: fs.while_loop(lambda y: y > 0, lambda y: y - x, fs.ones((), fs.float32)))
    inside = fs.jit(lambda i: countdown(numbers(0.5, 0.25)[i]))
    for f in inside, lambda i: countdown(numbers(0.5, 0.25)[i]):
        for _ in range(4):
            assert float(f(fs.asarray(1))) == 0
            with pytest.raises(IndexError):
                float(f(fs.asarray(2)))


def test_gradients_run_plain(device):
    thin(device)

    def f(x):
        scale = 2 * x[1]
        return fs.while_loop(lambda y: y < 10, lambda y: y * scale, fs.stop_gradient(x[0])) * x[0]

    inputs = numbers(1, 2), numbers(11, 1), numbers(3, 1.5)
    check_plain(fs.grad(f), "a gradient goes through fs.while_loop", *inputs)
    check_plain(fs.vmap(fs.grad(lambda x: halved(x)[0].sum())), "a gradient", numbers([3, 20], [1, 1]))
    check_plain(lambda x: fs.jvp(f, (x,), (x,)), "a gradient", *inputs)
    assert fs.jit(f)(inputs[0]).tolist() == 16


def test_a_gradient_within_the_body_or_past_the_loop_is_recorded(device):
    thin(device)

    def descend(x):
        slope = fs.grad(lambda y: ((y - x) ** 2).sum())
        return fs.while_loop(lambda y: abs(slope(y)).max() > 0.01, lambda y: y - slope(y) / 4, 0 * x)

    def scaled(x):
        return (fs.checkpoint(lambda x: fs.sin(x) * halved(fs.stop_gradient(x))[0])(x) * x).sum()

    check_replayed(descend, numbers(1, 2), numbers(0, 0), numbers(50, -3))
    check_replayed(lambda x: fs.grad(scaled)(x), numbers(1, 2), numbers(0, 0), numbers(50, -3))


@fs.custom_vjp
def root(x):
    return fs.while_loop(lambda y: abs(y * y - x).max() > 1e-4, lambda y: (y + x / y) / 2, x)


root.defvjp(lambda x: (y := root(x), y), lambda y, g: (g / (2 * y),))


def test_a_loop_with_a_rule_of_its_own_is_recorded(device):
    thin(device)
    slopes = fs.grad(lambda x: root(x).sum())
    check_replayed(lambda x: slopes(x), numbers(1, 1), numbers(4, 16))
    assert_same(fs.jit(slopes)(numbers(4, 16)), numbers(0.25, 0.125))


def counting(x):
    count = 0

    def step(y):
        nonlocal count
        count += 1
        return y / 2

    return fs.while_loop(lambda y: y[0] > 1, step, x), count


def iterating(x):
    divisors = iter(range(2, 9))
    return fs.while_loop(lambda y: y[0] > 1, lambda y: y / next(divisors), x)


def growing(x):
    return fs.while_loop(lambda y: y.sum() > 1, lambda y: fs.concatenate([y, y]) / 8, x)


def branching(x):
    def step(s):
        return s[0] / (2, 3)[s[1] % 2], s[1] + 1

    return fs.while_loop(
        lambda s: s[0][0] > 1, lambda s: fs.while_loop(lambda s: s[0][0] > 1, step, s), (x, 0)
    )


def tied_at_first(x):
    def step(s):
        s[0][1] += 1
        return s[0] / 2, s[1] * 1

    return fs.while_loop(lambda s: s[0][0] > 1, step, (x, x))


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (counting, "changes count"),
        (iterating, "divisors"),
        (growing, r"changes from float32 \(2,\) to float32 \(4,\)"),
        (branching, "a step of fs.while_loop cannot be recorded"),
        (tied_at_first, "an array that its value has twice"),
    ],
)
def test_a_loop_that_cannot_be_recorded_runs_plain(device, f, reason):
    thin(device)
    check_plain(f, reason, numbers(0, 0), numbers(20, 1))


def test_effects_happen_as_often_as_in_the_plain_loop(device, capsys):
    thin(device)
    total = numbers(0, 0)

    @fs.jit
    def f(x):
        total[0] += 1
        fs.while_loop(lambda y: y[0] > 1, lambda y: print("step") or y / 2, x)
        total[1] += 1

    with warnings.catch_warnings(action="ignore"):
        f(numbers(7, 0))
    assert (capsys.readouterr().out, total.tolist()) == ("step\n" * 3, [1, 1])


def test_what_raises(device):
    thin(device)

    def appending(x):
        seen = []
        return fs.while_loop(lambda y: y[0] > 1, lambda y: seen.append(y) or y / 2, x), seen

    with pytest.raises(RuntimeError, match="cannot change the length of seen"):
        fs.jit(appending)(numbers(3, 1))
    with pytest.raises(RuntimeError, match="cannot be replayed"):
        fs.jit(lambda x: fs.while_loop(lambda y: y[0] > 1, lambda y: y / float(y[1]), x))(numbers(3, 2))
    with pytest.raises(ValueError, match="broadcast"):
        fs.jit(lambda x: fs.while_loop(lambda y: y[0] > 1, lambda y: y / fs.ones(3), x))(numbers(3, 2))


def test_graphs_hold_loops(graph_counter):
    matrix = fs.asarray(np.random.default_rng(0).random((64, 64), np.float32))
    for f, x, others in [
        (triangle, numbers(5, 2), [numbers(0, 1), numbers(7, 3)]),
        (power_iteration, matrix, [matrix / 2]),
        (seek, numbers(1, 2, 7), [numbers(9, 9, 9)]),
    ]:
        jitted = fs.jit(f)
        graph_counter.warm(partial(jitted, x), launches=8)
        for other in others:
            x[...] = other
            assert_same(jitted(x), f(other))
            graph_counter.warm(partial(jitted, x))
            assert_same(jitted(x), f(other))
    x[...] = 0
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        int(jitted(x))


def lone_loop(monkeypatch):
    """A call of a function that has no graph around its loop, and the list of that loop's captures."""
    monkeypatch.setattr("fusile._transforms.jit.graphs.FEWEST_STEPS", 1000)
    maker, jitted, captures = fs.device()._engine.backend.graph_maker, fs.jit(halved), []
    capture, x = maker.capture, numbers(3, 20)
    monkeypatch.setattr(maker, "capture", lambda *args: captures.append(None) or capture(*args))
    assert int(jitted(x)[1]) == 5
    return partial(jitted, x), captures


def test_a_loop_on_the_same_memory_is_captured_once(graph_counter, monkeypatch):
    call, captures = lone_loop(monkeypatch)
    x = call.args[0]
    for steps in range(2, 42):
        x[1] = 2.0**steps
        assert int(call()[1]) == steps
    assert graph_counter.launches == 40 and 1 <= len(captures) <= 8


def test_a_loop_is_not_captured_during_a_call_of_a_library(graph_counter, monkeypatch, device):
    (call, captures), begun, may_end = lone_loop(monkeypatch), threading.Event(), threading.Event()
    slow = Routine("slow", lambda queue: begun.set() or may_end.wait(20), blocks=True, enqueues=True)
    device._engine.call(slow, [], [], [])
    assert begun.wait(20)
    _, steps = call()
    may_end.set()
    assert int(steps) == 5 and not captures
    assert int(call()[1]) == 5 and graph_counter.launches == 1


def test_one_spoiled_capture_does_not_cost_a_loop_its_graphs(graph_counter, monkeypatch, device):
    call, _ = lone_loop(monkeypatch)
    with patch.object(device._engine.backend.graph_maker, "capture", side_effect=fs.DeviceError):
        assert int(call()[1]) == 5 and graph_counter.launches == 0
    assert int(call()[1]) == 5 and graph_counter.launches == 1


def test_a_loop_gets_a_graph_where_its_function_can_have_none(graph_counter):
    def f(x):
        return seek(fs.linalg.solve(fs.eye(3, dtype=fs.float32) / 2, x))

    jitted = fs.jit(f)
    graph_counter.warm(partial(jitted, numbers(1, 2, 3)))
    assert [int(jitted(x)) for x in (numbers(3, 0, 0), numbers(0, 0, 3))] == [0, 2]
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        int(jitted(numbers(0, 0, 0)))


def test_a_call_returns_at_once_and_its_wait_can_be_cancelled(device):
    thin(device)
    jitted = fs.jit(lambda n: fs.while_loop(lambda i: i < n, lambda i: i + 1, 0))
    assert int(jitted(fs.asarray(3))) == 3
    steps = 200_000 if device.name.startswith("cuda") else 50_000

    async def main():
        count = jitted(fs.asarray(steps))
        waiter = asyncio.ensure_future(fs.aio.to_numpy(count))
        await asyncio.sleep(0)
        assert not fs.current_stream().record().done()
        waiter.cancel()
        return await fs.aio.to_numpy(count)

    assert asyncio.run(main()) == steps
