"""OpenCL on a CPU (PoCL) takes half a second for each kernel, so it runs a sample of the larger grids."""

import pytest


def is_pocl(device):
    return device.name.startswith("opencl") and not device._engine.limits.gpu


def thin(device, keep=False):
    """Skips the test on PoCL, unless it is one to `keep`."""
    if is_pocl(device) and not keep:
        pytest.skip("thinned out on PoCL")


def cpu_only(device, keep=False):
    """Skips a test that compiles many kernels for logic that no back end sees, unless it is one to `keep`."""
    thin(device)
    if device != "cpu" and not keep:
        pytest.skip("the CPU covers it")
