"""The GPUs that NVIDIA's driver shows to this process."""

from __future__ import annotations

import ctypes
from importlib.util import find_spec

from fusile._backends.cuda import INSTALL
from fusile._errors import DeviceError
from fusile._runtime.protocol import Backend, DeviceInfo

OLDEST_DRIVER = 13000
OLDEST_CAPABILITY = (7, 5)  #: that CUDA 13 compiles for, though its driver runs older cards
CAPABILITY_ATTRIBUTES = (75, 76)  #: CUdevice_attribute: major and minor


def discover() -> list[DeviceInfo]:
    # Plain ctypes, so that a machine with no GPU imports nothing, and one with no bindings is told so.
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(
            "NVIDIA's driver (libcuda.so.1) was not found. "
            "With an NVIDIA GPU, install the driver, then: pip install 'fusile[cuda]'"
        ) from None
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        raise DeviceError(f"NVIDIA's driver is there, but cuda-bindings is not installed. {INSTALL}")

    version, count = ctypes.c_int(), ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        reason = text.value.decode() if text.value else f"status {status}"
        raise DeviceError(
            f"NVIDIA's driver did not start: {reason}. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < OLDEST_DRIVER:
        raise DeviceError(
            f"NVIDIA's driver supports CUDA {version.value // 1000}.{version.value % 1000 // 10}, "
            "and Fusile needs CUDA 13. Install driver 580 or later."
        )

    descriptions = [_describe(driver, index) for index in range(count.value)]
    if descriptions and all(each.problem for each in descriptions):
        raise DeviceError(descriptions[0].problem)
    return descriptions


def _describe(driver: ctypes.CDLL, index: int) -> DeviceInfo:
    name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetName(name, len(name), index)
    for number, attribute in zip((major, minor), CAPABILITY_ATTRIBUTES, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, index)
    model = name.value.decode()
    if (major.value, minor.value) >= OLDEST_CAPABILITY:
        return DeviceInfo(model, gpu=True)
    problem = (
        f"the {model} has compute capability {major.value}.{minor.value}, and CUDA 13 compiles for "
        "7.5 and later. It works through OpenCL: pip install 'fusile[opencl]'"
    )
    return DeviceInfo(model, gpu=True, problem=problem)


def open_device(index: int) -> Backend:
    from fusile._backends.cuda.backend import CudaBackend

    return CudaBackend(index)
