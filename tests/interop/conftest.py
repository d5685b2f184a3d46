import os

import pytest
from thinning import thin

# Otherwise JAX takes most of the GPU's memory as it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def sharing_device(device):
    if str(device).startswith("opencl"):
        pytest.skip("OpenCL memory cannot be shared")
    return device


@pytest.fixture
def quick_device(device):
    """For the tests of a whole library, which make hundreds of kernels."""
    thin(device)
    return device
