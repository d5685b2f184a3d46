"""Asking the back ends what devices they have.

Asking starts a driver, and no GPU driver survives a fork. So a mere listing asks in a child process, which
also keeps a driver that crashes from taking this process with it.
"""

from __future__ import annotations

import json
import os
import sys
from typing import NamedTuple

from fusile._backends.cpu import discovery as cpu
from fusile._backends.cuda import discovery as cuda
from fusile._backends.opencl import discovery as opencl
from fusile._errors import DeviceError
from fusile._runtime.lifecycle import USE_SPAWN
from fusile._runtime.protocol import Backend, DeviceInfo, Discovery

#: In order of preference. These modules are small, and load a driver only when they are called.
KINDS: dict[str, Discovery] = {"cuda": cuda, "opencl": opencl, "cpu": cpu}
PROBE_SECONDS = 60


class Finding(NamedTuple):
    descriptions: list[DeviceInfo]
    reason: str = ""  #: why there are none, and what to install

    def usable(self) -> list[int]:
        return [index for index, each in enumerate(self.descriptions) if not each.problem]


findings: dict[str, Finding] = {}
_started_by: dict[str, int] = {}  #: for each kind, the process that first used its driver


def _discovery(kind: str) -> Discovery:
    _started_by.setdefault(kind, os.getpid())
    return KINDS[kind]


def open_device(kind: str, index: int) -> Backend:
    if kind != "cpu" and _started_by.get(kind, os.getpid()) != os.getpid():
        raise DeviceError(f"the {kind} driver was started before this process was forked. {USE_SPAWN}")
    return _discovery(kind).open_device(index)


def find(kind: str) -> Finding:
    """Asks in this process, which is about to use the answer."""
    if kind not in findings:
        try:
            findings[kind] = Finding(_discovery(kind).discover())
        except DeviceError as error:
            findings[kind] = Finding([], str(error))
    return findings[kind]


def find_all() -> dict[str, Finding]:
    """Asks without starting any driver here."""
    find("cpu")
    if unknown := [kind for kind in KINDS if kind not in findings]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor() as pool:
            for kind, finding in zip(unknown, pool.map(_find_in_child, unknown), strict=True):
                findings.setdefault(kind, finding)
    return {kind: findings[kind] for kind in KINDS}


def _find_in_child(kind: str) -> Finding:
    import subprocess

    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as d; d.report({kind!r})"
    try:
        child = subprocess.run(
            [sys.executable, "-c", code, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Finding([], f"its driver did not answer within {PROBE_SECONDS} s.")
    except OSError:  # an embedded interpreter may have no executable
        return find(kind)
    for line in child.stdout.decode(errors="replace").splitlines():
        if line.startswith(__name__):
            descriptions, reason = json.loads(line.removeprefix(__name__))
            return Finding([DeviceInfo(*fields) for fields in descriptions], reason)
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return Finding(
        [], f"its driver ended a trial process with status {child.returncode}. {last_words}".strip()
    )


def report(kind: str) -> None:
    """The child's half. Drivers print too, so the answer has a line and a prefix of its own."""
    print(f"\n{__name__}{json.dumps(find(kind))}", flush=True)
