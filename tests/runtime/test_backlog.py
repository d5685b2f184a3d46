"""Launching never waits: not for a compile, a load, or room in the driver's queue."""

import asyncio
import sys
import threading
from unittest.mock import patch

import numpy as np
import pytest
from runtime_rig import PATIENCE, add_kernel, novel_kernel, until

import fusile as fs
from fusile import _runtime as rt
from fusile._runtime import backlog, programs, staging
from fusile._runtime.protocol import Routine
from fusile._runtime.transfers import Download


def patch_compile(monkeypatch, engine, before):
    toolchain = engine.backend.toolchain()
    compile = toolchain.compile
    monkeypatch.setattr(toolchain, "compile", lambda source: (before(), compile(source))[1])


def test_work_behind_a_cold_compile_keeps_its_order(rig, monkeypatch):
    go = threading.Event()
    patch_compile(monkeypatch, rig.engine, lambda: go.wait(PATIENCE))

    async def main():
        x = rig.add(rig.full(1), 10, program=rig.engine.program(novel_kernel()))
        rig.add(x, 100, out=x)
        waiter = asyncio.ensure_future(rig.read_later(x))
        rig.add(x, 1000, out=x)
        await asyncio.sleep(0.01)
        assert not waiter.done()
        go.set()
        return await waiter, rig.read(x)

    assert asyncio.run(main()) == (111, 1111)


def test_cold_kernels_compile_in_parallel(rig, monkeypatch):
    if programs.compilers._size < 2:
        pytest.skip("one core")
    both = threading.Barrier(2)
    patch_compile(monkeypatch, rig.engine, lambda: both.wait(PATIENCE))
    x = rig.full(0)
    for _ in range(2):
        x = rig.add(x, 1, program=rig.engine.program(novel_kernel()))
    assert rig.read(x) == 2


def test_other_threads_run_while_pocl_generates_code(rig, monkeypatch):
    if rig.kind != "opencl" or rig.engine.limits.gpu:
        pytest.skip("only an OpenCL driver for the CPU generates code after the build")
    toolchain, built, ran = rig.engine.backend.toolchain(), threading.Event(), []
    build, interval = toolchain._build, sys.getswitchinterval()
    monkeypatch.setattr(toolchain, "_build", lambda program: (build(program), built.set())[0])
    other = threading.Thread(target=lambda: ran.append(built.wait(PATIENCE)))
    other.start()
    sys.setswitchinterval(PATIENCE)  # so that the GIL passes only when it is let go
    try:
        toolchain.compile(toolchain.translate(novel_kernel()))
        assert ran == [True]
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_the_same_source_is_compiled_once(rig):
    name = novel_kernel().name
    with rt.profile() as p:
        x = rig.full(0)
        for _ in range(3):
            x = rig.add(x, 1, program=rig.engine.program(add_kernel(name)))
    assert rig.read(x) == 3
    assert [entry.name for entry in p.compiles] == [name]


def test_five_thousand_launches_behind_a_stall_return_and_reuse_memory(rig):
    x = rig.full(0)
    cached = rig.engine.cached
    with rig.held():
        stalled = rt.current_stream().record()
        for _ in range(5000):
            x = rig.add(x, 1)
        assert not stalled.done()
        assert rig.engine.backlog.entries
    assert rig.read(x) == 5000
    assert rig.engine.cached - cached < 4096
    until(lambda: not rig.engine.diverted)


def test_a_first_launch_and_new_memory_behind_a_stall_return(rig):
    x = rig.full(0)
    with rig.held():
        stalled = rt.current_stream().record()
        program = rig.engine.program(add_kernel("second_add"))
        y = rig.add(x, 1, program=program)
        program.job.block()
        rig.engine.upload(np.zeros(3_333_333, np.uint8))
        assert not stalled.done()
    assert rig.read(y) == 1


def test_a_load_that_would_lock_the_driver_waits_for_an_idle_device(mock):
    x = mock.full(0)
    with mock.held(), rt.Stream() as other:
        program = mock.engine.program(add_kernel("second_add"))
        y = mock.add(x, 1, program=program)
        program.job.block()
        assert not other.record()._fences[0].poll(0.02)
        assert not program.is_open
    assert mock.read(y) == 1


def test_a_librarys_first_call_is_made_on_the_helper_thread(mock):
    threads, x = [], mock.full(0)
    for variant in ("a", "a", "b"):
        rt.wait()
        until(lambda: not mock.engine.backlog.entries)
        note = lambda queue: threads.append(threading.current_thread().name)  # noqa: E731
        mock.engine.call(Routine("library", note, variant=variant, brief=True), [], [x], [x])
    rt.wait()
    assert threads == ["fusile-backlog", threading.current_thread().name, "fusile-backlog"]


def test_past_its_bound_the_backlog_blocks_the_caller(mock, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_ENTRIES", 200)
    x, longest = mock.full(0), 0
    threading.Timer(0.1, mock.hold()).start()
    for _ in range(2000):
        x = mock.add(x, 1)
        longest = max(longest, len(mock.engine.backlog.entries))
    assert mock.read(x) == 2000
    assert longest <= 203


def test_ctrl_c_while_the_caller_drains_the_backlog_loses_nothing_in_silence(mock, monkeypatch):
    def interrupted(queue):
        raise KeyboardInterrupt

    x, lost, gate = mock.full(1), mock.full(0), backlog.Gate()
    until(lambda: not mock.engine.backlog._helper_called)
    monkeypatch.setattr(mock.engine.backlog, "_helper_called", True)  # so that only the caller drains
    mock.engine.submit(rt.current_stream(), None, interrupted, [], [lost], gate=gate)
    y = mock.add(x, 1)
    gate.open()
    with pytest.raises(KeyboardInterrupt):
        mock.add(x, 1)
    mock.add(x, 1)
    monkeypatch.undo()
    with pytest.raises(RuntimeError, match="interrupted"):
        mock.read(lost)
    assert mock.read(y) == 2


def test_the_copies_of_a_tree_list_the_backlog_once(device):
    """Once for each leaf, saving a model of many leaves from a busy device would be quadratic."""
    leaves = [fs.asarray(np.full(3, n)) for n in range(200)]
    go, stream = threading.Event(), rt.current_stream()
    device._engine.submit(stream, None, lambda queue: None, [], [], gate=backlog.Gate(go.wait))
    try:
        with patch.object(rt.Event, "__init__", autospec=True, side_effect=rt.Event.__init__) as made:
            copies = fs.aio.to_numpy(leaves)
    finally:
        go.set()
    assert np.array_equal(asyncio.run(copies), [[n] * 3 for n in range(200)])
    assert made.call_count == 1


def test_copies_that_cannot_be_pinned_return_too(rig, monkeypatch):
    monkeypatch.setattr(staging, "LARGEST_STAGED", 0)
    fs.reclaim()
    host = np.arange(1 << 20, dtype=np.int32)

    async def main():
        with rig.held():
            stalled = rt.current_stream().record()
            download = Download((rig.engine.upload(host), 0, host.nbytes)).results_later()
            await asyncio.sleep(0.01)
            assert not stalled.done()
        return await download

    np.testing.assert_array_equal(asyncio.run(main())[0].view(np.int32), host)
    until(lambda: rig.engine.backlog.host_bytes == 0)
