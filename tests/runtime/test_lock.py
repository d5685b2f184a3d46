"""A thread that has to wait holds nothing that other threads need."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest
from runtime_rig import PATIENCE, in_thread, rig_for, until

import fusile as fs
from fusile._runtime import backlog, submitting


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
