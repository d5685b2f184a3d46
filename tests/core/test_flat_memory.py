"""Loops that never read hold a bounded amount of memory, and ordinary programs fuse as ever."""

import threading
import weakref

import numpy as np
import pytest

import fusile as fs
from fusile._runtime import lanes, submitting

BATCH = np.ones((1024, 1024), np.float32)  # 4 MiB


def growth_in_mib(loop):
    fs.reclaim()
    before = fs.memory_stats().used
    results = loop()
    return (fs.memory_stats().peak - before) >> 20, results


KEPT = {
    "mean": lambda batch: batch.mean(),
    "element": lambda batch: batch[3, 4],
    "loss": lambda batch: fs.value_and_grad(lambda scale: (batch * scale).mean())(fs.ones((), fs.float32))[0],
}


@pytest.mark.parametrize("name", KEPT)
def test_a_list_of_numbers_does_not_keep_their_batches(device, name):
    growth, kept = growth_in_mib(lambda: [KEPT[name](fs.asarray(BATCH * step)) for step in range(50)])
    assert growth < 100
    assert [float(number) for number in kept] == pytest.approx(range(50), rel=1e-4)


def test_batches_are_freed_even_if_running_their_readers_waits_for_memory(device, monkeypatch):
    allocator = device._engine.allocator
    allocate = allocator.allocate

    def after_a_wait(nbytes, lane):
        submitting.wait_first(lambda: None)
        return allocate(nbytes, lane)

    monkeypatch.setattr(allocator, "allocate", after_a_wait)
    growth, kept = growth_in_mib(lambda: [fs.asarray(BATCH * step).mean() for step in range(50)])
    assert growth < 100
    assert [float(number) for number in kept] == pytest.approx(range(50), rel=1e-4)


def test_many_running_sums_are_bounded_together(device):
    def loop():
        totals = [0] * 4
        for _ in range(24):
            totals = [total + fs.asarray(BATCH) for total in totals]
        return totals

    growth, totals = growth_in_mib(loop)
    assert growth < 160
    assert [float(total[0, 0]) for total in totals] == [24] * 4


def test_results_as_large_as_their_operands_stay_pending(device):
    with fs.profile() as profile:
        results = [fs.asarray(BATCH) * 2 + 1 for _ in range(24)]
    assert not profile.launches and float(results[0][0, 0]) == 3


def test_the_host_waits_for_a_device_that_is_behind(monkeypatch):
    monkeypatch.setattr(lanes, "STRETCH_BYTES", BATCH.nbytes)
    with fs.default_device("cpu"), fs.Stream() as stream:
        total, engine = fs.asarray(BATCH), fs.device()._engine
        total += fs.asarray(BATCH)
        fs.reclaim()
        queue = stream._lanes[engine].queue
        engine.submit(stream, None, lambda queue: queue.hold(), [], [])
        threading.Timer(0.2, queue.release).start()
        for _ in range(20):
            total += fs.asarray(BATCH)
        assert fs.memory_stats().cached <= 4 * BATCH.nbytes
        assert float(total[0, 0]) == 22


def test_imported_batches_are_let_go():
    total, batches = 0, []
    for _ in range(20):
        batch = np.ones(8)
        batches.append(weakref.ref(batch))
        total = total + fs.from_dlpack(batch).sum()
    assert sum(batch() is not None for batch in batches) <= 2
    assert float(total) == 160
