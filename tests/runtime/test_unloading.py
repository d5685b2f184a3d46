"""Code that nothing can launch any more is unloaded, and no other."""

import gc
import threading
import weakref
from functools import lru_cache

import numpy as np
import pytest
from runtime_rig import add_kernel

import fusile as fs
from fusile import _runtime as rt
from fusile._fusion import plan
from fusile._runtime.backlog import Gate
from fusile._sizes import cases

BOUND = 3
HOST = np.arange(1, 13, dtype=np.float32)


def watch_unloads(engine, monkeypatch):
    """Gives the list of the addresses that are unloaded from here on."""
    addresses, unload = [], engine.backend.unload

    def noting(code, queues):
        assert threading.current_thread().name in ("fusile-compile", "fusile-backlog")
        addresses.append(code.address)
        unload(code, queues)

    monkeypatch.setattr(engine.backend, "unload", noting)
    return addresses


def load_another(rig):
    """Unloading comes with loading. The fences that the first load asks for have passed by the second."""
    for name in ("first", "second"):
        assert rig.read(rig.add(rig.full(1), 1, program=rig.engine.program(add_kernel(name)))) == 2
        rig.engine.drain()


@pytest.fixture
def few(rig, monkeypatch):
    """Lowers the bounds, and sets the other tests' plans aside."""
    kept = list(plan.plans.values())  # with their kernels
    plan.plans.clear()
    monkeypatch.setattr(cases, "MOST_FAMILIES", BOUND)
    monkeypatch.setattr(plan, "_kernel", lru_cache(BOUND)(plan._kernel.__wrapped__))
    gc.collect()
    load_another(rig)
    yield watch_unloads(rig.engine, monkeypatch)
    del kept


def expression(number, x):
    """Each number has another structure."""
    y = x
    for digit in f"{number:04b}":
        y = -(y + x) if digit == "1" else -(y * x)
    return y


def meet(numbers, x):
    for number in numbers:
        np.testing.assert_array_equal(expression(number, x), expression(number, HOST))


def test_code_levels_off_and_a_hot_expression_stays(rig, few):
    x, before = fs.asarray(HOST), len(rig.engine.builds)
    with fs.profile() as profile:
        meet([15], x)
    hot = weakref.ref(profile.launches[0]._program)
    del profile
    for number in range(9):
        meet([number, 15], x)
        assert len(plan.plans) <= BOUND and len(rig.engine.builds) - before <= 2 * BOUND
    assert hot() is not None and plan._kernel.cache_info().misses == 10
    assert len(few) >= 9 - 2 * BOUND
    meet(range(3), x)
    assert plan._kernel.cache_info().misses == 13


def test_plans_for_many_sizes_are_bounded_together(device, monkeypatch):
    monkeypatch.setattr(cases, "MOST_CASES_IN_ALL", 10)
    table = cases.Cases()
    for number in range(40):
        key = cases.Key(number // 4, bytes([number // 4]), b"", [])
        table.add(key, table.begin(key), number)
        assert sum(len(family.cases) for family in table.values()) <= 10 + 4
    assert [case.result for case in table[9].cases] == [39, 38, 37, 36]


def test_a_recording_keeps_its_kernels_and_lets_go_of_them(rig, few):
    def steps(x):
        for number in (6, 7, 15):
            fs.eval(x := expression(number, x) / 64)
        return x

    x, jitted = fs.asarray(HOST / 8), fs.jit(steps)
    expected = fs.to_numpy(steps(x))
    with fs.profile() as profile:
        jitted(x)
    addresses = {launch._program.address for launch in profile.launches}
    del profile
    for number in range(2 * BOUND):
        meet([number], fs.asarray(HOST))
        for _ in range(4):
            np.testing.assert_array_equal(jitted(x), expected)
    assert few and addresses.isdisjoint(few) and jitted._variants.replays >= 8 * BOUND
    del jitted
    gc.collect()
    load_another(rig)
    assert addresses <= set(few)


def test_a_run_does_not_outlive_its_kernels(rig, few):
    """The next kernel may get the same address, and the very same arguments."""
    if rig.kind == "opencl":
        pytest.skip("it has no runs, and compiles slowly")
    x, y, host = fs.asarray(HOST), fs.zeros(12, fs.float32), np.zeros(12, np.float32)
    for number in range(3 * BOUND):
        for _ in range(3):
            for _ in range(40):
                y += expression(number, x) / 4096
                host += expression(number, HOST) / 4096
            np.testing.assert_array_equal(y, host)
    assert few


def test_code_stays_until_its_queued_launches_have_run(rig, monkeypatch):
    if rig.engine.backend.loads_when_idle:
        pytest.skip("nothing is loaded or unloaded while the device is busy")
    program, x = rig.engine.program(add_kernel("queued")), rig.full(1)
    assert rig.read(rig.add(x, 1, program=program)) == 2
    unloaded, address = watch_unloads(rig.engine, monkeypatch), program.address
    with rt.Stream(), rig.held():
        result = rig.add(x, 2, program=program)
        del program
        rig.engine.program(add_kernel("meanwhile")).job.result()
        assert address not in unloaded
        assert address in [code.loaded.address for code in rig.engine.dropped_code]
    assert rig.read(result) == 3
    load_another(rig)
    assert address in unloaded


def test_the_backlog_keeps_the_code_of_its_launches(mock, monkeypatch):
    engine, opened = mock.engine, threading.Event()
    program, x = engine.program(add_kernel("deferred")), mock.full(1)
    assert mock.read(mock.add(x, 1, program=program)) == 2
    unloaded, address = watch_unloads(engine, monkeypatch), program.address
    engine.submit(rt.current_stream(), None, lambda queue: None, [], [], gate=Gate(opened.wait))
    result = mock.add(mock.add(x, 1, program=engine.program(add_kernel("ahead"))), 1, program=program)
    del program
    assert not engine.dropped_code
    opened.set()
    assert mock.read(result) == 3 and not unloaded
    load_another(mock)
    assert address in unloaded


def test_a_finalizer_can_launch_code_that_only_garbage_holds(mock, monkeypatch):
    class Owner:
        def __del__(self):
            revived.append(self.program)

    owner, revived = Owner(), []
    owner.cycle, owner.program = owner, mock.engine.program(add_kernel("revived"))
    assert mock.read(mock.add(mock.full(1), 1, program=owner.program)) == 2
    unloaded = watch_unloads(mock.engine, monkeypatch)
    del owner
    gc.collect()
    load_another(mock)
    assert revived[0].address not in unloaded
    assert mock.read(mock.add(mock.full(1), 2, program=revived[0])) == 3
