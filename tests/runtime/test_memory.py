"""The pool, running out of memory, and copies."""

import gc
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
from runtime_rig import rig_for

import fusile as fs
from fusile import _dtypes as dt
from fusile import _runtime as rt
from fusile._errors import OutOfMemoryError
from fusile._native import size_class
from fusile._runtime.transfers import Download

MIB = 1 << 20


@pytest.fixture
def small(rig, monkeypatch):
    """The engine, with room for 10 MiB more."""
    gc.collect()
    fs.reclaim()
    monkeypatch.setattr(rig.engine.allocator, "capacity", rig.engine.used + 10 * MIB)
    return rig.engine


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


def test_out_of_memory_first_waits_for_other_streams(small, rig):
    x = rig.full(1)
    with rt.Stream() as other:
        threading.Timer(0.02, rig.hold()).start()
        rig.add(x, 1, out=small.allocate(8 * MIB))
    assert small.allocate(8 * MIB).nbytes == 8 * MIB
    assert other.record().done()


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
