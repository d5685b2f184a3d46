"""NumPy-style code as fused kernels on CUDA, OpenCL and the CPU, with gradients and asyncio."""

# ruff: noqa: F403
from math import e, inf, nan, pi

from fusile import _dtypes, aio, tree
from fusile._array import Array
from fusile._array.creation import *
from fusile._array.elementwise import *
from fusile._array.joining import *
from fusile._array.products import *
from fusile._array.reductions import *
from fusile._array.transfer import *
from fusile._array.ufuncs import UFUNCS as _UFUNCS
from fusile._array.views import *
from fusile._autodiff import *
from fusile._errors import CompileError, DeviceError, KernelArgumentError, KernelError, OutOfMemoryError
from fusile._runtime import (
    Device,
    Event,
    Stream,
    allow_tf32,
    current_stream,
    default_device,
    device,
    devices,
    forbid_transfers,
    memory_stats,
    profile,
    reclaim,
)

__version__ = "0.1.0"

newaxis = None

globals().update(_UFUNCS)
globals().update({dtype.name: dtype for dtype in _dtypes.ALL})
