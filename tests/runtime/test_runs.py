"""Recurring launches go as one graph on CUDA. Whatever breaks a run, the results are the same."""

import random
import threading

import numpy as np
import pytest

import fusile as fs


def sweep(u, edge=0.0, after=lambda: None):
    u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    u[0] = u[1]
    u[:, 0] = u[:, 1] + 1
    after()
    u[-1] = edge
    u[:, -1] = u[:, -2]


def grids():
    host = np.random.default_rng(0).random((12, 12), np.float32)
    u = fs.asarray(host)
    for grid in (host, u):
        sweep(grid)
    fs.synchronize(u)  # its kernels are loaded
    return host, u


@pytest.mark.parametrize("launch", [fs.eval, lambda u: None], ids=["launched", "never asked for"])
def test_a_sweep_that_recurs_is_sent_as_graphs(device, launch):
    host, u = grids()
    queue = fs.current_stream()._lanes[device._engine].queue
    before = getattr(queue, "graphs_sent", None)
    for _ in range(300):
        sweep(host), sweep(u), launch(u)
    np.testing.assert_array_equal(u, host)
    assert queue.graphs_sent - before >= 30 if device.name.startswith("cuda") else before is None


def test_a_run_that_is_broken_anywhere_gives_the_same_values(device):
    rng, (host, u) = random.Random(0), grids()

    def on_another_thread():
        thread = threading.Thread(target=lambda: seen.append(fs.to_numpy(u)))
        thread.start(), thread.join()

    def on_another_stream():
        with fs.Stream():
            u[3] *= 2
            seen.append(fs.to_numpy(u))

    for _ in range(600):
        edge, seen, expected = rng.choice([0.0] * 30 + [1.0, 2.0]), [], []
        interruption = rng.choice([None] * 60 + [on_another_thread, on_another_stream])
        if interruption is None:
            sweep(host, edge), sweep(u, edge)
            continue
        factor = 2 if interruption is on_another_stream else 1
        sweep(host, edge, lambda f=factor, e=expected: (host[3].__imul__(f), e.append(host.copy())))
        sweep(u, edge, interruption)
        np.testing.assert_array_equal(seen, expected)
    np.testing.assert_array_equal(u, host)


def test_a_bad_index_within_a_run_raises_and_spoils_nothing_else(device):
    (host, u), place = grids(), fs.zeros(1, fs.int32)
    row = fs.asarray(np.ones(12, np.float32))

    def write():
        u[place] = row

    for step in range(200):
        if step == 150:
            place[...] = 12
            with pytest.raises(IndexError, match="index 12 is out of bounds"):
                sweep(u, after=write), fs.synchronize()
            place[...] = 0
            u[...] = host
        sweep(host, after=lambda: host.__setitem__(0, 1)), sweep(u, after=write), fs.synchronize()
    np.testing.assert_array_equal(u, host)
