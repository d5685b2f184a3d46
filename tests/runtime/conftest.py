import pytest
from runtime_rig import mock_rig, rig_for

from fusile import _runtime as rt


@pytest.fixture
def rig(device):
    """The device's engine, on a stream that no earlier test has left anything on."""
    with rt.Stream():
        yield rig_for(device)
    device._engine.drain()


@pytest.fixture
def mock():
    with rt.Stream():
        yield mock_rig()
