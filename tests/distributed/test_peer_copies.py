"""Copies between two GPUs of one process. With one GPU or none, a device is opened twice."""

import time

import numpy as np
import pytest
from checks import assert_same, draw

import fusile as fs
from fusile._backends import discovery
from fusile._runtime.backlog import Gate


@pytest.fixture
def peer(device, monkeypatch):
    if device.name.startswith("opencl"):
        pytest.skip("OpenCL devices copy through the host")
    if device == "cpu":  # it plays a GPU, for the sake of the ordering

        def copy(queue, target, source, nbytes):
            queue.copy(target[:nbytes], source)

        monkeypatch.setattr(type(device._engine.backend), "peer_copy", lambda *_: copy)
    others = [index for index in discovery.find(device._kind).usable() if index != device._index]
    return fs.device(f"{device._kind}:{others[0]}") if others else fs.Device(device._kind, device._index)


def test_a_copy_goes_directly_and_has_a_gradient(device, peer):
    host = draw((300, 1000))
    x = fs.asarray(host)
    with fs.profile() as profile:
        fs.synchronize(moved := (x * 2).to_device(peer))
    assert [each.name for each in profile.transfers] == ["peer copy"] and moved.device is peer
    assert_same(moved, host * 2)
    assert_same(fs.grad(lambda x: (x.to_device(peer) * 3).sum())(x), np.full_like(host, 3))
    assert x[:0].to_device(peer).shape == (0, 1000)


def test_a_copy_waits_for_its_source_and_a_write_for_the_copy(device, peer):
    x = fs.asarray(np.zeros(1 << 20, np.float32))
    device._engine.submit(
        fs.current_stream(), None, lambda queue: None, [], [], gate=Gate(lambda: time.sleep(0.1))
    )
    copies = []
    for _ in range(20):
        x += 1
        copies.append(x.to_device(peer) + 0)
    assert [np.unique(each).tolist() for each in fs.to_numpy(copies)] == [[n + 1] for n in range(20)]


def test_a_copy_to_a_device_with_no_idle_room_goes_through_the_host(device, peer, monkeypatch):
    x, engine = fs.asarray(host := draw((300, 1000))), peer._engine
    engine.drain(), engine.allocator.release(0)
    engine.allocate(2 * x.nbytes)
    monkeypatch.setattr(engine.allocator, "capacity", engine.used + engine.cached)
    with fs.profile() as profile:
        fs.synchronize(moved := x.to_device(peer))
    assert [each.name for each in profile.transfers] == ["download", "upload"]
    assert_same(moved, host)


def test_a_fault_goes_along(device, peer):
    moved = fs.ones(3)[fs.asarray([0, 7])].to_device(peer)
    with pytest.raises(IndexError):
        fs.to_numpy(moved)
