"""The devices of every OpenCL platform that works, each once, GPUs first."""

from __future__ import annotations

from functools import cache
from typing import Any

from fusile._errors import DeviceError
from fusile._runtime.protocol import Backend, DeviceInfo

INSTALL_DRIVER = (
    "Install your GPU vendor's OpenCL driver or, for the CPU, PoCL (apt install pocl-opencl-icd)."
)


def discover() -> list[DeviceInfo]:
    return [description for description, _ in _devices()]


def open_device(index: int) -> Backend:
    from fusile._backends.opencl.backend import OpenClBackend

    return OpenClBackend(_devices()[index][1])


@cache
def _devices() -> list[tuple[DeviceInfo, Any]]:
    try:
        import pyopencl as cl
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"pyopencl cannot be imported ({error}). Run: pip install 'fusile[opencl]'"
        ) from None
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL platform is installed ({error}). {INSTALL_DRIVER}") from None

    found: dict[tuple[str, str, int], tuple[DeviceInfo, Any]] = {}
    problems = []
    for platform in platforms:
        try:
            for position, device in enumerate(platform.get_devices()):
                if device.available and device.compiler_available and device.endian_little:
                    description = DeviceInfo(device.name.strip(), gpu=bool(device.type & cl.device_type.GPU))
                    # Two .icd files can name the same driver.
                    found.setdefault((platform.name, description.model, position), (description, device))
        except cl.Error as error:
            problems.append(f" A platform was skipped: {error}.")
    if not found:
        raise DeviceError(f"no OpenCL platform has a usable device.{''.join(problems)} {INSTALL_DRIVER}")
    return sorted(found.values(), key=lambda entry: not entry[0].gpu)
