"""A thread that has to wait holds nothing that other threads need."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pytest
from runtime_rig import PATIENCE, in_thread, rig_for, until

import fusile as fs
from fusile._runtime import backlog, submitting
from fusile._runtime.protocol import Routine


@contextmanager
def waiting_in(rig, work, has_begun):
    """Meanwhile another thread is stuck in `work`, behind a stalled stream."""
    releases = []

    def run():
        releases.append(rig.hold())
        work()

    thread = threading.Thread(target=run)
    thread.start()
    until(lambda: releases and has_begun())
    try:
        yield
        thread.join(0.02)
        assert thread.is_alive()
    finally:
        releases[0]()
        thread.join(PATIENCE)


def test_waiting_for_a_write_to_shared_memory():
    host, other = np.zeros(4), fs.arange(4.0, device="cpu")
    shared = fs.from_dlpack(host)
    shared.fill(1)
    fs.synchronize(other + 1)
    with waiting_in(rig_for("cpu"), lambda: shared.fill(2), lambda: shared._value.memory.pending_write):
        assert (other + 1).tolist() == [1, 2, 3, 4]
        assert host.tolist() == [1] * 4
    assert host.tolist() == [2] * 4


def test_a_read_of_shared_memory_that_another_thread_launches_has_run_when_its_line_returns():
    host, results = np.ones(8), []
    shared = fs.from_dlpack(host)
    mine, theirs = shared[:4], shared[4:]

    def read():
        results.append(mine * 2)
        host[:4] = -1

    reader = threading.Thread(target=read)
    with submitting:
        threading.Timer(0.05, rig_for("cpu").hold()).start()
        reader.start()
        until(lambda: shared._value.readers)
        theirs[...] = 3
    reader.join(PATIENCE)
    assert results[0].tolist() == [2] * 4


def test_an_export_from_a_finalizer_that_interrupts_a_launch_is_up_to_date():
    x = fs.arange(4.0, device="cpu")
    with submitting:
        threading.Timer(0.05, rig_for("cpu").hold()).start()
        assert np.from_dlpack(x + 7).tolist() == [7, 8, 9, 10]


def test_the_pool_is_bounded_while_the_lock_is_held(mock, monkeypatch):
    monkeypatch.setattr(mock.engine, "threshold", 1 << 20)
    most = 0
    with submitting, mock.held():
        stalled = fs.current_stream().record()
        for doubling in range(12):
            for quarter in range(4, 8):  # each size has a class of its own, so none is reused
                memory = mock.engine.allocate(quarter << 8 + doubling)
                mock.engine.call(Routine("use", lambda queue: None, enqueues=True), [], [], [memory])
                most = max(most, mock.engine.cached)
                del memory
        assert not stalled.done()
    assert most <= 8 << 20


def test_waiting_for_room_in_another_devices_backlog(mock, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_ENTRIES", 20)
    x, other = mock.full(0), fs.arange(4.0, device="cpu")

    def flood():
        for _ in range(500):
            with submitting:
                mock.add(x, 1, out=x)

    with waiting_in(mock, flood, lambda: len(mock.engine.backlog.entries) > 21):
        assert (other + 1).tolist() == [1, 2, 3, 4]
    assert mock.read(x) == 500


def test_only_the_outermost_holder_starts_again_and_not_for_ever():
    events = []

    def work(name):
        events.append(name)
        submitting.wait_first(lambda: events.append("wait"))
        return name

    assert submitting.restartably(lambda name: submitting.restartably(work, name), "outer") == "outer"
    with submitting:
        assert submitting.restartably(work, "inner") == "inner"
    assert events == ["outer", "wait"] * 4 + ["inner", "wait"]


def test_an_attempt_gives_up_where_it_or_the_holder_would_wait():
    found = []

    def work(_):
        submitting.wait_first(lambda: found.append(in_thread(lambda: submitting.attempt(str, 1))))
        return "waited"

    assert submitting.attempt(lambda _: submitting.restartably(work, None), None) is None and not found
    with submitting:
        assert submitting.attempt(work, None) == "waited" and found == [None]
    assert in_thread(lambda: submitting.attempt(str, 1)) == "1"


def test_an_attempt_that_waits_for_the_lock_gives_up_once_the_holder_stalls():
    with ThreadPoolExecutor(1) as pool, submitting:
        attempt = pool.submit(submitting.attempt, str, 1)
        assert not wait([attempt], 0.02).done
        submitting.wait_first(lambda: attempt.result(PATIENCE))
    assert attempt.result() is None


def test_what_is_put_off_runs_in_order_after_the_last_release():
    events = []

    def take_lock():
        with submitting:
            events.append("taken")

    with submitting:
        with submitting:
            submitting.outside(lambda: in_thread(take_lock))
            submitting.outside(lambda: events.append("second"))
        in_thread(lambda: submitting.outside(lambda: events.append("no holder")))
    assert events == ["no holder", "taken", "second"]


@pytest.mark.parametrize(("error", "expected"), [(ValueError, [1]), (KeyboardInterrupt, [])])
def test_only_ctrl_c_drops_what_was_put_off(error, expected):
    events = []
    with pytest.raises(error), submitting:
        submitting.outside(lambda: events.append(1))
        raise error
    with submitting:
        pass
    assert events == expected
