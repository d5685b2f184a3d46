"""The CPU is always there. This finds out how much of it the process may use."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from pathlib import Path

from fusile._backends.cpu.backend import CpuBackend
from fusile._errors import DeviceError
from fusile._integers import ceil_div
from fusile._runtime.protocol import Backend, DeviceInfo

MAX_THREADS = 1024


def discover() -> list[DeviceInfo]:
    model = platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        model = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return [DeviceInfo(model, gpu=False)]


def open_device(index: int) -> Backend:
    return CpuBackend(_thread_count(), _memory_bytes())


def _thread_count() -> int:
    if setting := os.environ.get("FUSILE_NUM_THREADS"):
        if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
            raise DeviceError(
                f"FUSILE_NUM_THREADS is {setting!r}. Set it to a number from 1 to {MAX_THREADS}."
            )
        return int(setting)
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota; "max" if there is none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, ceil_div(quota, period))
    return count


def _memory_bytes() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return total
