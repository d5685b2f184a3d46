"""Positions past 2**31, and the algorithms under replay."""

import numpy as np
import pytest
from samples import same, sample

import fusile as fs
from fusile._algorithms import groups


def test_kernels_with_64_bit_positions(device, monkeypatch):
    monkeypatch.setattr(groups, "NARROW_LIMIT", 0)
    host, labels = sample(5000, np.float32), abs(sample(5000, np.int16))
    x, index = fs.asarray(host), fs.asarray(labels)
    same(fs.cumsum(x), host.cumsum())
    same(x[x > 0], host[host > 0])
    same(fs.bincount(index), np.bincount(labels))
    same(fs.argsort(x), np.argsort(host, kind="stable"))
    x[index] = fs.arange(5000)
    host[labels] = np.arange(5000)
    same(x, host)


def test_more_than_2_to_the_31_elements(device):
    limits, size = device._engine.limits, 2**31 + 1000
    if not limits.gpu or limits.memory_bytes < 32 << 30 or limits.allocation_bytes < 2 * size:
        pytest.skip("takes a GPU with 32 GiB")
    x, far = fs.zeros(size, fs.uint8), [5, 2**31 - 1, 2**31 + 7]
    x[fs.asarray([*far, 5])] = fs.asarray([9, 1, 2, 3])
    assert x[fs.asarray(far)].tolist() == x[x > 0].tolist() == [3, 1, 2]
    assert fs.flatnonzero(x).tolist() == far
    assert fs.cumsum(x, dtype=fs.uint8)[fs.asarray([4, *far, -1])].tolist() == [0, 3, 4, 6, 6]
    assert fs.bincount(x).tolist() == [size - 3, 1, 1, 1]
    ordered = fs.sort(x)
    assert ordered[-4:].tolist() == [0, 1, 2, 3]
    assert int(fs.searchsorted(ordered, np.uint8(2))) == size - 2
    del x, ordered
    fs.reclaim()


def test_replay_sees_new_data_and_draws_new_numbers(device):
    rng, twin = fs.random.default_rng(0), fs.random.default_rng(0)

    def step(x, index, rng):
        y = fs.cumsum(fs.sort(x))
        y[index] = x[index + 1] + rng.integers(100, size=3)
        return y

    replayed = fs.jit(lambda x, index: step(x, index, rng))
    for seed in range(3):
        x, index = fs.asarray(sample(100, np.int64, seed)), fs.asarray([seed, 7, seed])
        same(replayed(x, index), fs.to_numpy(step(x, index, twin)))
