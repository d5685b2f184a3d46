"""`python -m fusile info`: what was found, whether it works, and what is missing."""

from __future__ import annotations

import argparse
import platform
import sys
from importlib import metadata

import numpy as np

from fusile._backends import device_table, discovery
from fusile._backends.device_table import Device
from fusile._core.transfer import to_numpy
from fusile._errors import DeviceError
from fusile._numpy.creation import asarray
from fusile._runtime.memory import format_bytes


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _describe(device: Device) -> None:
    engine = device._engine
    limits = engine.limits
    precision = "" if limits.float64 else ", no float64"
    print(f"  {limits.cores} cores, {format_bytes(limits.memory_bytes)}{precision}")
    print("  " + ", ".join(f"{name} {version}" for name, version in engine.backend.versions().items()))


def _try_kernel(device: Device) -> None:
    host = np.arange(1000, dtype=np.float32)
    if not np.array_equal(to_numpy(asarray(host, device=device) * 2 + 1), host * 2 + 1):
        raise DeviceError("a test kernel gave wrong values")


def info() -> int:
    """Prints the report. Returns 1 if a device that was found does not work."""
    packages = ", ".join(f"{name} {_version(name)}" for name in ("fusile", "numpy", "ml_dtypes"))
    print(f"{packages}, Python {platform.python_version()}")
    status = 0
    for device in device_table.devices():
        print(f"\n{device}: {device._description.model}")
        try:
            _describe(device)
            _try_kernel(device)
            print("  test kernel: ok")
        except Exception as error:
            print(f"  FAILED: {error}")
            status = 1
    for kind, finding in discovery.find_all().items():
        if not finding.descriptions:
            print(f"\n{kind}: not available\n  {finding.reason}")
    try:
        print(f"\ndefault device: {device_table.device()}")
    except DeviceError as error:
        print(f"\nno default device: {error}")
        status = 1
    return status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m fusile")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the devices, and run a small kernel on each")
    parser.parse_args()
    sys.exit(info())
