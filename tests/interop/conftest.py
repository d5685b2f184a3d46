import os

import pytest

# Otherwise JAX takes most of the GPU's memory as it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def sharing_device(device):
    if str(device).startswith("opencl"):
        pytest.skip("OpenCL memory cannot be shared")
    return device


@pytest.fixture
def quick_device(device):
    if str(device).startswith("opencl") and not device._engine.limits.gpu:
        pytest.skip("OpenCL on a CPU compiles too slowly for a whole library's kernels")
    return device
