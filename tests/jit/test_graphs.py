"""Replay as one graph. Each test fails if no graph was launched."""

import asyncio
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusile as fs
from fusile._transforms.jit import graphs

pytestmark = pytest.mark.filterwarnings("error")
rng = np.random.default_rng(0)


def random(*shape):
    return fs.asarray(rng.standard_normal(shape).astype(np.float32))


def chain(x, steps=4):
    for _ in range(steps):
        x = x * 0.5 + 1
        fs.eval(x)
    return x


def loss(params, x, y):
    w1, b1, w2, b2, w3, b3 = params
    hidden = fs.tanh(fs.tanh(x @ w1 / 8 + b1) @ w2 / 8 + b2)
    return fs.mean((hidden @ w3 + b3 - y) ** 2)


def network():
    params = [random(*shape) for shape in [(96, 64), (64,), (64, 64), (64,), (64, 32), (32,)]]
    return params, random(48, 96), random(48, 32)


def test_a_gradient_with_library_products_runs_as_a_graph_with_two_branches(graph_counter):
    params, x, y = network()
    gradient = fs.jit(fs.grad(loss))
    graph_counter.warm(lambda: gradient(params, x, y))
    ((_, recording, _),) = gradient._variants.known
    assert {turn.branch for turn in recording.graphs._plan.turns} == {0, 1}

    before = graph_counter.launches
    for _ in range(20):
        x[...] = random(*x.shape)
        found = fs.to_numpy(gradient(params, x, y))
        for got, expected in zip(found, fs.to_numpy(fs.grad(loss)(params, x, y)), strict=True):
            assert_allclose(got, expected, rtol=1e-4, atol=1e-6)
    assert graph_counter.launches > before


def test_a_training_loop_settles_on_graphs(graph_counter):
    def step(params, x, y):
        value, grads = fs.value_and_grad(loss)(params, x, y)
        return [p - 0.01 * g for p, g in zip(params, grads, strict=True)], value

    def train(step):
        params, losses = start, []
        for _ in range(150):
            params, value = step(params, fs.asarray(batch), y)
            losses.append(value)  # so each is at a new address
            fs.synchronize(params, value)
        return fs.to_numpy(losses)

    start, x, y = network()
    batch = fs.to_numpy(x)
    assert_allclose(train(fs.jit(step)), train(step), rtol=1e-3)
    assert graph_counter.launches > 75


def test_small_arrays_at_ever_new_addresses_are_copied_and_large_ones_are_not(graph_counter):
    @fs.jit
    def step(cache, token):
        cache += chain(token)[0]
        token += 1
        return chain(token)

    cache, kept = fs.zeros(1 << 16, fs.float32), []

    def call():
        token = fs.full(4, len(kept), fs.float32)
        kept.append((token, step(cache, token)))

    graph_counter.warm(call, launches=10)
    counts = np.arange(len(kept))
    tokens, results = np.array(fs.to_numpy(kept))[:, :, 0].T
    assert_array_equal(tokens, counts + 1)
    assert_array_equal(results, (counts + 1) / 16 + 1.875)
    assert_array_equal(cache, np.full(cache.shape, (counts / 16 + 1.875).sum()))
    ((_, recording, _),) = step._variants.known
    assert 0 not in recording.graphs._staged


def test_temporaries_share_a_workspace_that_goes_back_to_the_pool(graph_counter):
    x = fs.zeros(1 << 20, fs.float32)
    f = fs.jit(lambda x: chain(x, 12))
    graph_counter.warm(lambda: f(x))
    before = fs.memory_stats(reset_peak=True).used
    graph_counter.warm(lambda: f(x))
    assert fs.memory_stats().used == before
    assert fs.memory_stats().peak <= before + 3 * x.nbytes
    assert_array_equal(f(x), chain(x, 12))


@pytest.mark.parametrize("length", [1 << 10, 1 << 20])
def test_temporaries_lie_in_a_result_until_it_is_written(graph_counter, length):
    def f(x, wide):
        fs.eval(early := chain(x, 2).max())
        return wide * chain(x[:1], 5), early

    x, wide, replayed = random(length), random(8, length), fs.jit(f)
    graph_counter.warm(lambda: replayed(x, wide))
    before = fs.memory_stats(reset_peak=True).used
    graph_counter.warm(lambda: replayed(x, wide))
    assert fs.memory_stats().peak - before < wide.nbytes + x.nbytes
    for _ in range(5):
        x += 1
        for found, expected in zip(fs.to_numpy(replayed(x, wide)), fs.to_numpy(f(x, wide)), strict=True):
            assert_array_equal(found, expected)


def test_a_run_with_no_graph_yet_does_not_hold_its_results_from_the_start(graph_counter):
    def f(x, wide):
        fs.eval(early := chain(x, 2).max())
        return wide * early

    x, wide, replayed = random(1 << 12), random(8, 1 << 12), fs.jit(f)
    fs.synchronize(replayed(x, wide))
    before = fs.memory_stats(reset_peak=True).used
    fs.synchronize(replayed(x, wide))
    assert graph_counter.launches == 0 and fs.memory_stats().peak - before < wide.nbytes + x.nbytes


def test_a_fault_within_a_graph_is_raised_and_the_next_run_is_clean(graph_counter):
    @fs.kernel
    def pick(out, values, index):
        out[0] = values[index[0]]

    @fs.jit
    def f(values, first, second):
        outs = [fs.empty(1, fs.float32), fs.empty(1, fs.float32)]
        pick(outs[0], chain(values), first, size=1)
        pick(outs[1], values, second, size=1)
        return outs[0] + outs[1]

    values, first, second = fs.asarray(np.zeros(4, np.float32)), fs.asarray([1]), fs.asarray([2])
    graph_counter.warm(lambda: f(values, first, second))
    before = graph_counter.launches
    for index in [first, second] * 3:
        index[0] = 77
        with pytest.raises(fs.KernelError, match="77") as caught:
            fs.to_numpy(f(values, first, second))
        assert caught.value.filename == __file__
        del caught
        index[0] = 1
        assert fs.to_numpy(f(values, first, second)) == 1.875
    assert graph_counter.launches > before + 3


def test_a_profile_still_sees_each_kernel(graph_counter):
    f, x = fs.jit(chain), random(64)
    graph_counter.warm(lambda: f(x))
    with fs.profile() as profile:
        f(x)
    assert len(profile.launches) == 4


def test_threads_and_tasks_launch_graphs_at_once(graph_counter, device):
    weights = random(64, 64)

    def model(x):
        return chain(fs.tanh(x @ weights) @ weights)

    f = fs.jit(model)
    inputs = [random(32, 64) for _ in range(6)]
    expected = fs.to_numpy([model(x) for x in inputs])
    errors = []

    def work(number):
        with fs.default_device(device):
            errors.extend(abs(fs.to_numpy(f(inputs[number])) - expected[number]).max() for _ in range(50))

    async def task(number):
        for _ in range(50):
            errors.append(abs(await fs.aio.to_numpy(f(inputs[number])) - expected[number]).max())

    async def main():
        await asyncio.gather(*map(task, range(3, 6)))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    asyncio.run(main())
    for thread in threads:
        thread.join()
    assert len(errors) == 300 and max(errors) < 1e-4
    assert graph_counter.launches > 0


def test_a_failed_capture_warns_and_falls_back_to_the_launch_list(graph_counter, monkeypatch):
    def refuse(queue):
        raise fs.DeviceError("not while capturing")

    x, broken = random(64), fs.jit(chain)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="not while capturing"):
        patch.setattr(graphs.Graphs, "_actions", lambda *args: [refuse] * 4)
        if x.device == "cpu":
            patch.setattr(x.device._engine.backend.graph_maker, "capture", lambda queue, *work: refuse(queue))
        for _ in range(20):
            assert_array_equal(broken(x), chain(x))
    healthy = fs.jit(chain)
    graph_counter.warm(lambda: healthy(x))
