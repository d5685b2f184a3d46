import numpy as np
import pytest

from fusile._runtime.transfers import Download


@pytest.fixture
def run(device):
    """Launches a kernel on copies of host arrays, and gives what they hold afterwards.

    An array that is passed twice is one buffer.
    """
    engine = device._engine

    def launch(kernel, arrays, scalars=(), grid=(1, 1, 1), group=None):
        if not engine.limits.float64 and any(buffer.dtype == np.float64 for buffer in kernel.buffers):
            pytest.skip("the device has no float64")
        uploaded = {id(array): engine.upload(array) for array in arrays}
        memories = [uploaded[id(array)] for array in arrays]
        packed = kernel.packer().pack(*scalars)
        engine.launch(engine.program(kernel), grid, group or kernel.group, memories, packed, 0)
        return [
            Download((memory, 0, array.nbytes)).results()[0].view(array.dtype).reshape(array.shape)
            for memory, array in zip(memories, arrays, strict=True)
        ]

    return launch
