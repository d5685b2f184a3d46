"""The CPU is always there. This finds out how much of it the process may use."""

from __future__ import annotations

import os
from contextlib import suppress

from fusile._errors import DeviceError
from fusile._integers import ceil_div
from fusile._runtime.protocol import Backend, DeviceInfo

MAX_THREADS = 1024


def discover() -> list[DeviceInfo]:
    model = os.uname().machine
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        model = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return [DeviceInfo(model, gpu=False)]


def open_device(index: int) -> Backend:
    from fusile._backends.cpu.backend import CpuBackend

    return CpuBackend(_thread_count(), _memory_bytes(), _vector_bytes())


def _thread_count() -> int:
    if setting := os.environ.get("FUSILE_NUM_THREADS"):
        if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
            raise DeviceError(
                f"FUSILE_NUM_THREADS is {setting!r}. Set it to a number from 1 to {MAX_THREADS}."
            )
        return int(setting)
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())  # a container's quota; "max" if there is none
        count = min(count, ceil_div(quota, period))
    return count


def _memory_bytes() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError), open(path) as file:
            total = min(total, int(file.read()))
    return total


def _vector_bytes() -> int:
    """CPUs with narrower vectors mostly have registers enough to use them in pairs."""
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        if "avx512f" in next(line for line in lines if line.startswith("flags")).split():
            return 64
    return 32
