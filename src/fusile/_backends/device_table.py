"""Devices as users name them. There is one `Device` for each name, and it opens on first use."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusile._backends import discovery
from fusile._backends.discovery import KINDS
from fusile._errors import DeviceError
from fusile._runtime import lifecycle
from fusile._runtime.engine import Engine
from fusile._runtime.interrupts import Lock, scoped
from fusile._runtime.streams import Event, current_stream

_lock = Lock()
_by_name: dict[str, Device] = {}
_chosen: ContextVar[Device | None] = ContextVar("fusile.default_device", default=None)
_best: Device | None = None


class Device:
    """A GPU or the CPU. Get one from `fs.device` or `fs.devices`. It compares equal to its name."""

    def __init__(self, kind: str, index: int) -> None:
        self._kind = kind
        self._index = index
        self._description = discovery.findings[kind].descriptions[index]

    @property
    def name(self) -> str:
        """Such as "cuda:0", "opencl:1" or "cpu"."""
        return "cpu" if self._kind == "cpu" else f"{self._kind}:{self._index}"

    def synchronize(self) -> None:
        """Waits for the work that every stream has launched on this device.

        It raises the faults of the current stream only.
        """
        if "_engine" in vars(self):
            checks = list(current_stream()._checks)
            Event([lane.fence() for lane in self._engine.lanes], [], checks).wait()

    @cached_property
    def _engine(self) -> Engine:
        with _lock:
            if "_engine" not in vars(self):  # another thread may have opened it meanwhile
                self._engine = Engine(self, discovery.open_device(self._kind, self._index))
                lifecycle.engines.append(self._engine)
            return self._engine

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and self.name == other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self.name,)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Device({self.name!r})"


def devices() -> list[Device]:
    """Every device that was found. Listing them starts no driver in this process."""
    found = discovery.find_all()
    return [_device_at(kind, index) for kind in KINDS for index in found[kind].usable()]


def device(name: str | Device | None = None) -> Device:
    """The device of that name ("cuda" means the first CUDA device), or with no name the default device.

    The default is that of `with default_device(...)`, or else of the environment variable FUSILE_DEVICE,
    or else a CUDA GPU, an OpenCL GPU or the CPU, in that order.
    """
    if name is None:
        return _chosen.get() or _best or _choose_best()
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        raise TypeError(f'device: expected a Device or a name such as "cuda:0" or "cpu", got {name!r}')
    return _by_name.get(name) or _look_up(name)


@scoped
def default_device(name: str | Device) -> Iterator[Device]:
    """Makes a device the default within a block, for this thread or task and the tasks that it starts."""
    chosen = device(name)
    token = _chosen.set(chosen)
    try:
        yield chosen
    finally:
        _chosen.reset(token)


def prefer(chosen: Device) -> None:
    """Makes it the default of the whole process."""
    global _best
    _best = chosen


_resolve = device  # for functions with a parameter of that name


def _device_at(kind: str, index: int) -> Device:
    return _by_name.setdefault(f"{kind}:{index}", Device(kind, index))


def _find(kind: str) -> discovery.Finding:
    with _lock:
        return discovery.find(kind)


def _look_up(name: str) -> Device:
    kind, colon, number = name.partition(":")
    if kind not in KINDS or (colon and not number.isdecimal()):
        problem = f'"{name}" is not the name of a device: names look like "cuda:0", "opencl:0" and "cpu".'
    else:
        descriptions, reason = finding = _find(kind)
        index = int(number or min(finding.usable(), default=0))
        if index in finding.usable():
            return _by_name.setdefault(name, _device_at(kind, index))
        if index < len(descriptions):
            reason = descriptions[index].problem
        problem = f'there is no device "{name}"' + (f": {reason}" if reason else ".")
    found = ", ".join(f"{each} ({each._description.model})" for each in devices())
    raise DeviceError(f"{problem}\nFound: {found}.")


def _choose_best() -> Device:
    global _best
    if name := os.environ.get("FUSILE_DEVICE"):
        try:
            _best = device(name)
        except DeviceError as error:
            raise DeviceError(f"FUSILE_DEVICE: {error}") from None
    else:
        kinds = (kind for kind in KINDS if any(each.gpu for each in _find(kind).descriptions))
        _best = device(next(kinds, "cpu"))
    return _best


@dataclass(frozen=True)
class MemoryStats:
    """Bytes of one device's memory."""

    used: int  #: held by arrays
    cached: int  #: freed, and kept for reuse
    peak: int  #: the most that `used` has been since `reset_peak` or `reclaim()`


def memory_stats(device: str | Device | None = None, *, reset_peak: bool = False) -> MemoryStats:
    """How much memory Fusile holds on a device. With `reset_peak`, the peak then starts afresh."""
    engine = _resolve(device)._engine
    stats = MemoryStats(engine.used, engine.cached, engine.peak)
    if reset_peak:
        engine.peak = engine.used
    return stats


def reclaim() -> None:
    """Waits for every device, returns the cached memory to the drivers, and starts the peaks afresh."""
    for engine in lifecycle.engines:
        if engine.failure is None:
            engine.drain()
            engine.allocator.release(0)
            engine.staging.clear()
            engine.peak = engine.used
