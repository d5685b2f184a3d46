import pytest


@pytest.fixture
def library_device(device):
    """For the long grids, whose kernels PoCL would take minutes to compile."""
    if str(device).startswith("opencl"):
        pytest.skip("shorter tests cover the kernels that OpenCL has")
    return device
