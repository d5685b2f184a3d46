import gc

import pytest
from runtime_rig import MIB, mock_rig, rig_for

import fusile as fs
from fusile import _runtime as rt


@pytest.fixture
def rig(device):
    """The device's engine, on a stream that no earlier test has left anything on."""
    with rt.Stream():
        yield rig_for(device)
    device._engine.drain()


@pytest.fixture
def small(rig, monkeypatch):
    """The engine, with room for 10 MiB more."""
    gc.collect()
    fs.reclaim()
    monkeypatch.setattr(rig.engine.allocator, "capacity", rig.engine.used + 10 * MIB)
    return rig.engine


@pytest.fixture
def mock():
    with rt.Stream():
        yield mock_rig()
