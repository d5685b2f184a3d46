import warnings

import pytest


@pytest.fixture(autouse=True)
def quiet_about_the_host():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* runs on the host", RuntimeWarning)
        yield


@pytest.fixture
def library_device(device):
    """For the long grids, which on OpenCL would only repeat the CPU's work at the cost of many kernels."""
    if str(device).startswith("opencl"):
        pytest.skip("OpenCL borrows the CPU's libraries, which a shorter test covers")
    return device
