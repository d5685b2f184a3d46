"""The pool, running out of memory, and copies."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from runtime_rig import MIB, PATIENCE, busy_block, in_thread, rig_for

import fusile as fs
from fusile import _dtypes as dt
from fusile import _runtime as rt
from fusile._errors import OutOfMemoryError
from fusile._native import size_class
from fusile._runtime.backlog import Gate
from fusile._runtime.transfers import Download


def test_size_classes_waste_at_most_an_eighth():
    for nbytes in [*range(512, 5000), *(2**power + step for power in range(12, 62) for step in (-1, 0, 1))]:
        assert nbytes <= size_class(nbytes) <= nbytes + nbytes // 8
        assert size_class(size_class(nbytes)) == size_class(nbytes)


def test_freed_memory_is_cached_reused_and_reclaimed(small):
    start = fs.memory_stats()
    assert (start.cached, start.peak) == (0, start.used)
    memory = small.allocate(MIB)
    address = memory.address
    assert fs.memory_stats().used == start.used + MIB
    del memory
    stats = fs.memory_stats(small.device.name)
    assert (stats.used, stats.cached, stats.peak) == (start.used, MIB, start.used + MIB)
    assert fs.memory_stats(reset_peak=True) == stats and fs.memory_stats().peak == start.used
    assert small.allocate(MIB - 100).address == address
    fs.reclaim()
    assert fs.memory_stats() == start


def test_the_rounding_of_arrays_takes_room_on_a_device_that_maps_memory_at_once(mock, monkeypatch):
    engine, nbytes = mock.engine, 8 * MIB + 1
    held, start = engine.allocate(nbytes), engine.rounding
    monkeypatch.setattr(engine.backend, "allocates_lazily", False)
    monkeypatch.setattr(engine.backend, "reachable_bytes", lambda: 80 * MIB + MIB // 2)
    with pytest.raises(OutOfMemoryError):
        engine.allocate(72 * MIB)
    del held
    assert start - engine.rounding == size_class(nbytes) - nbytes
    assert engine.allocate(72 * MIB).nbytes == 72 * MIB


def test_a_wait_releases_what_is_cached_above_the_threshold(small, monkeypatch):
    memories = [small.allocate(MIB) for _ in range(6)]
    del memories
    monkeypatch.setattr(small, "threshold", 2 * MIB)
    fs.synchronize()
    assert small.cached == 2 * MIB


@pytest.mark.parametrize("nbytes", [1 << 50, 1 << 70])
def test_an_impossible_size_is_refused_at_once(rig, nbytes):
    with rig.held():
        with pytest.raises(OutOfMemoryError, match=f"{nbytes:,} bytes. on {rig.engine.device}: its largest"):
            rig.engine.allocate(nbytes)
        assert not rt.current_stream().record().done()


def test_out_of_memory_gives_the_sizes_and_the_program_goes_on(small, rig):
    held = small.allocate(8 * MIB)
    with pytest.raises(MemoryError, match=r"cannot allocate 4 MiB .* arrays hold .* of its"):
        small.allocate(4 * MIB)
    del held
    assert small.allocate(4 * MIB).nbytes == 4 * MIB
    assert rig.read(rig.add(rig.full(1), 1)) == 2


def test_out_of_memory_first_collects_garbage(small):
    gc.disable()
    try:
        cycle = [small.allocate(8 * MIB)]
        cycle.append(cycle)
        del cycle
        assert small.allocate(6 * MIB).nbytes == 6 * MIB
    finally:
        gc.enable()


@pytest.mark.parametrize("nbytes", [8 * MIB, 5 * MIB, 9 * MIB])
def test_out_of_memory_makes_the_stream_wait_for_busy_blocks_and_not_the_host(small, rig, nbytes):
    if nbytes > 8 * MIB and not small.backend.allocates_lazily:
        pytest.skip("it cannot make a busy block larger")
    x = rig.full(10)
    with busy_block(rig, 8 * MIB) as (stalled, let_go):
        with rt.submitting:
            memory = rig.add(x, 1, out=small.allocate(nbytes))
        written = rt.current_stream().record()
        if not (small.backend.allocates_lazily and small.limits.gpu):  # there it waits in the backlog
            assert in_thread(lambda: rig.read(rig.add(x, 2))) == 12
        assert not stalled.done() and not written.done()
        let_go()
        assert rig.read(memory) == 11
    assert small.used + small.cached <= small.allocator.capacity


def test_other_tasks_run_on_while_one_recovers(small, rig):
    x, events = fs.asarray(np.float32([1])), []
    large = lambda: fs.broadcast_to(x, (6 * MIB // 4,)) + 1  # noqa: E731
    fs.synchronize(large(), x * 2), fs.synchronize(large()), fs.synchronize(x * 2)
    fs.reclaim()

    async def recovering():
        await fs.aio.synchronize(y := large())
        events.append("recovered")
        return y

    async def other(stalled, let_go):
        fs.eval(x * 2)
        events.append(("submitted", stalled.done()))
        let_go()

    async def main():
        with busy_block(rig, 8 * MIB) as stall:
            return (await asyncio.gather(recovering(), other(*stall)))[0]

    assert (fs.to_numpy(asyncio.run(main())) == 2).all()
    assert events == [("submitted", False), "recovered"]


@pytest.mark.parametrize("force", [fs.eval, fs.to_numpy])
def test_an_evaluation_that_has_to_wait_for_memory_lets_go_of_the_lock(small, rig, monkeypatch, force):
    x, waiting, drain = fs.asarray(np.ones(32, np.float32)), threading.Event(), small.drain

    def two_launches():
        return fs.broadcast_to(x[0], (6 * MIB // 4,)) + x.sum()

    force(two_launches()), fs.synchronize(x * 2), fs.reclaim()
    monkeypatch.setattr(small.allocator, "_free_in_order", lambda lane: False)
    monkeypatch.setattr(small, "drain", lambda: waiting.set() or drain())
    with ThreadPoolExecutor(1) as pool, busy_block(rig, 8 * MIB) as (stalled, let_go):
        recovering = pool.submit(force, y := two_launches())
        assert waiting.wait(PATIENCE)
        fs.eval(x * 2)
        assert not stalled.done() and not recovering.done()
        let_go()
        recovering.result()
    assert (fs.to_numpy(y) == 33).all()


def test_an_allocation_that_no_wait_could_help_fails_without_one(small, rig):
    held = small.allocate(4 * MIB)
    with busy_block(rig, 4 * MIB) as (stalled, _):
        with pytest.raises(OutOfMemoryError, match="arrays hold"):
            small.allocate(10 * MIB - held.nbytes + 1)
        assert not stalled.done()


def test_idle_memory_of_a_gpu_is_waited_for(small, rig):
    if small.backend.host_memory:
        pytest.skip("the host has new memory at once")
    with busy_block(rig, 8 * MIB) as (stalled, let_go):
        threading.Timer(0.02, let_go).start()
        assert small.allocator.allocate(8 * MIB, None).nbytes == 8 * MIB
        assert stalled.done()


@pytest.mark.parametrize("nbytes", [8 * MIB, 5 * MIB])
def test_an_upload_does_not_wait_for_a_busy_block_or_spoil_it(small, rig, nbytes):
    host = np.full(nbytes, 7, np.uint8)
    small.staging.take(nbytes, grow=True)
    with busy_block(rig, 8 * MIB) as (stalled, _):
        with rt.submitting:
            x = fs.asarray(host)
        host[:] = 0
        assert not stalled.done()
    assert (fs.to_numpy(x) == 7).all()
    assert small.used + small.cached <= small.allocator.capacity


def test_a_lazy_gpu_gets_no_launch_on_new_memory_until_the_old_is_free(mock):
    engine = mock.engine
    engine.limits, engine.allocator.capacity = replace(engine.limits, gpu=True), engine.used + 10 * MIB
    x = mock.full(10)
    with busy_block(mock, 8 * MIB) as (stalled, let_go):
        memory = mock.add(x, 1, out=engine.allocate(5 * MIB))
        assert len(engine.backlog.entries) >= 2 and not stalled.done()
        let_go()
        assert mock.read(memory) == 11


@pytest.mark.parametrize("allocates_lazily", [True, False])
def test_no_block_is_freed_ahead_of_its_launch_in_the_backlog(mock, monkeypatch, allocates_lazily):
    engine, opened = mock.engine, threading.Event()
    monkeypatch.setattr(engine.backend, "allocates_lazily", allocates_lazily)
    engine.allocator.capacity = engine.used + 10 * MIB
    engine.submit(rt.current_stream(), None, lambda queue: None, [], [], gate=Gate(opened.wait))
    block = mock.add(mock.full(1), 1, out=engine.allocate(8 * MIB))
    result, alive = mock.add(block, 1), weakref.ref(block.handle)
    del block
    if not allocates_lazily:
        threading.Timer(0.02, opened.set).start()
    engine.allocate(5 * MIB)
    assert (alive() is not None) is allocates_lazily is not opened.is_set()
    opened.set()
    assert mock.read(result) == 3 and alive() is None


def test_the_last_bytes_are_not_lost_to_rounding(small):
    held = small.allocate(MIB // 2)
    assert small.allocate(10 * MIB - held.nbytes).nbytes < size_class(10 * MIB - held.nbytes)


def test_a_driver_that_runs_out_gives_the_same_error(rig, monkeypatch):
    """A size that nearly fits would take the whole GPU for a moment, from the tests that run beside this."""
    if rig.kind != "cuda":
        pytest.skip("only CUDA refuses an allocation when it is asked for")
    monkeypatch.setattr(rig.engine, "limits", replace(rig.engine.limits, allocation_bytes=1 << 50))
    monkeypatch.setattr(rig.engine.allocator, "capacity", 1 << 50)
    with pytest.raises(OutOfMemoryError, match="arrays hold"):
        rig.engine.allocate(1 << 46)
    assert rig.read(rig.full(1)) == 1


def test_foreign_memory_keeps_its_owner_until_its_uses_end():
    rig = rig_for("cpu")
    owner = np.full(4, 5, np.int32)
    alive, memory = weakref.ref(owner), rig.engine.adopt(owner.ctypes.data, owner.nbytes, owner)
    with rig.held():
        result = rig.add(memory, 1)
        del owner, memory
        rig.engine.allocator.trim()
        assert alive() is not None
    assert rig.read(result) == 6
    assert alive() is None


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (1000, 1001)])
@pytest.mark.parametrize("dtype", [dt.bool_, dt.bfloat16, dt.complex128], ids=str)
def test_an_upload_is_a_snapshot_in_c_order(rig, shape, dtype):
    host = np.random.default_rng(0).integers(0, 2, shape).astype(dtype).T
    expected = host.tobytes()
    with rig.held():
        memory = rig.engine.upload(host)
        host[...] = 0
    assert Download((memory, 0, memory.nbytes)).results()[0].tobytes() == expected


def test_a_download_takes_a_range_and_belongs_to_the_caller(rig):
    memory = rig.engine.upload(np.arange(100, dtype=np.uint8))
    first = Download((memory, 10, 5)).results()[0]
    Download((memory, 50, 5)).results()[0]
    assert first.tolist() == [10, 11, 12, 13, 14]
    first[0] = 0
    with pytest.raises(ValueError, match="not within 100 bytes"):
        Download((memory, 99, 2)).results()[0]


def test_implicit_transfers_can_be_forbidden():
    with rt.forbid_transfers(), pytest.raises(RuntimeError, match=r"(?s)float\(x\) copies .* fs\.to_numpy"):
        rt.implicit_transfer("float(x)")
    rt.implicit_transfer("float(x)")
