"""NumPy-style code as fused kernels on CUDA, OpenCL and the CPU, with gradients and asyncio."""

# Whatever is imported here without a leading underscore is public, and lands in `__all__`.
# `import x as x` and `import *` are the two forms that type checkers take as exports.
# ruff: noqa: F403
import importlib as _importlib
import math as _math
import typing as _typing

from fusile import _edition, _missing, _stored_names  # noqa: F401 (`_edition` must come first)
from fusile import aio as aio
from fusile import lib as lib
from fusile import simt as simt
from fusile import tree as tree
from fusile._backends.device_table import Device as Device
from fusile._backends.device_table import MemoryStats as MemoryStats
from fusile._backends.device_table import default_device as default_device
from fusile._backends.device_table import device as device
from fusile._backends.device_table import devices as devices
from fusile._backends.device_table import memory_stats as memory_stats
from fusile._backends.device_table import reclaim as reclaim
from fusile._core.array import Array as Array
from fusile._core.transfer import *
from fusile._errors import CompileError as CompileError
from fusile._errors import DeviceError as DeviceError
from fusile._errors import KernelArgumentError as KernelArgumentError
from fusile._errors import KernelError as KernelError
from fusile._errors import KernelIndexError as KernelIndexError
from fusile._errors import LaunchError as LaunchError
from fusile._errors import OutOfMemoryError as OutOfMemoryError
from fusile._exchange.dlpack import from_dlpack as from_dlpack
from fusile._interop import *
from fusile._interop.lending import NAMES as _LENT
from fusile._numpy import conversions as _conversions  # noqa: F401
from fusile._numpy import operators as _operators  # noqa: F401
from fusile._numpy.calculus import *
from fusile._numpy.contractions import *
from fusile._numpy.creation import *
from fusile._numpy.dtypes import *
from fusile._numpy.editing import *
from fusile._numpy.einsum import *
from fusile._numpy.elementwise import *
from fusile._numpy.files import *
from fusile._numpy.flags import *
from fusile._numpy.flattening import FlatIterator as _Flat
from fusile._numpy.grids import *
from fusile._numpy.histograms import *
from fusile._numpy.host_kinds import *
from fusile._numpy.inspection import *
from fusile._numpy.joining import *
from fusile._numpy.matrices import *
from fusile._numpy.methods import API_VERSIONS as _API_VERSIONS
from fusile._numpy.moving import *
from fusile._numpy.nans import *
from fusile._numpy.padding import *
from fusile._numpy.pointwise import *
from fusile._numpy.polynomials import *
from fusile._numpy.products import *
from fusile._numpy.quantiles import *
from fusile._numpy.ranges import *
from fusile._numpy.rearranging import *
from fusile._numpy.reductions import *
from fusile._numpy.scalar_types import *
from fusile._numpy.scans import *
from fusile._numpy.searching import *
from fusile._numpy.sets import *
from fusile._numpy.sorting import *
from fusile._numpy.spellings import *
from fusile._numpy.statistics import *
from fusile._numpy.taking import *
from fusile._numpy.ufuncs import *
from fusile._numpy.views import *
from fusile._runtime import Event as Event
from fusile._runtime import Stream as Stream
from fusile._runtime import allow_tf32 as allow_tf32
from fusile._runtime import current_stream as current_stream
from fusile._runtime import forbid_transfers as forbid_transfers
from fusile._runtime import profile as profile
from fusile._transforms.autodiff import *
from fusile._transforms.checkpoint import *
from fusile._transforms.jacobians import *
from fusile._transforms.jit import *
from fusile._transforms.loops import *
from fusile._transforms.vmap import *

__version__ = "0.1.0"
__array_api_version__ = _API_VERSIONS[-1]

e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi
euler_gamma = 0.5772156649015329
newaxis = None
flatiter = _Flat

if _typing.TYPE_CHECKING:
    from fusile import distributed as distributed
    from fusile import emath as emath
    from fusile import exceptions as exceptions
    from fusile import fft as fft
    from fusile import linalg as linalg
    from fusile import ma as ma
    from fusile import nn as nn
    from fusile import optim as optim
    from fusile import polynomial as polynomial
    from fusile import random as random
    from fusile import scipy as scipy
    from fusile import simt as simt
    from fusile import testing as testing
    from fusile import typing as typing
    from fusile._kernels import *
    from fusile._numpy.bits import *
    from fusile._numpy.rarities import *
    from fusile._transforms.float_errors import *
else:
    #: Imported when they are first used.
    _SUBMODULES = ["distributed", "fft", "linalg", "nn", "optim", "random", "scipy", "simt"]
    _SUBMODULES += ["emath", "exceptions", "ma", "polynomial", "testing", "typing"]
    #: Likewise, by module. The decorators bring the whole front end with them.
    _LATER = {
        "fusile._kernels": ["Elementwise", "Kernel", "elementwise", "kernel", "vectorize"],
        "fusile._numpy.bits": ["packbits", "unpackbits"],
        "fusile._numpy.rarities": [
            "apply_over_axes", "asarray_chkfinite", "broadcast", "common_type", "mask_indices",
            "min_scalar_type", "sort_complex",
        ],
        "fusile._transforms.float_errors": ["errstate", "geterr", "seterr"],
        "fusile.scipy.special": ["i0"],
        "numpy": _LENT,
    }  # fmt: skip

    __all__ = sorted({name for name in globals() if name[0] != "_"}.union(_SUBMODULES, *_LATER.values()))

    def __getattr__(name):
        if name in _SUBMODULES:
            return _importlib.import_module(f"fusile.{name}")
        for module, names in _LATER.items():
            if name in names:
                found = {name: getattr(_importlib.import_module(module), name)}
                _stored_names.publish(__name__, found, found)
                return globals().setdefault(name, found[name])
        raise AttributeError(_missing.explain(name))

    def __dir__():
        return [*__all__, "__array_api_version__", "__array_namespace_info__", "__version__"]

    _stored_names.publish(__name__, globals(), [*__all__, "__array_namespace_info__"])
