"""What ran, on which stream, and for how long.

A profile sees every thread and task. Times are taken on the device, so profiling waits for nothing;
looking at a time waits for its operation.
"""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from fusile import _native
from fusile._files import replacing
from fusile._runtime.interrupts import scoped
from fusile._runtime.protocol import Queue

if TYPE_CHECKING:
    from fusile._runtime.lanes import Lane
    from fusile._runtime.programs import Program
    from fusile._runtime.protocol import Action
    from fusile._runtime.streams import Stream

active: list[Profile] = []


class Label(NamedTuple):
    name: str
    nbytes: int
    program: Program | None = None
    transfer: bool = False


class Operation:
    """A transfer, and the base of `Launch`."""

    def __init__(self, label: Label, stream: Stream, lane: Lane) -> None:
        self.name = label.name
        self.nbytes = label.nbytes  #: of the memory that it was given
        self.device = lane.engine.device
        self._program = label.program
        self._stream_number = stream._number
        self._lane = lane
        self._ticket = lane.issued
        self._stamps: list[Any] = []
        self._sent_at = 0.0

    @property
    def seconds(self) -> float:
        """The time that it took on the device. Asking waits for it. It is 0 if it could not start."""
        return self._lane.engine.backend.seconds_between(*self._stamps) if self._ran() else 0.0

    def _ran(self) -> bool:
        if self._lane.finished < self._ticket:
            self._lane.fence(self._ticket).block()
        self._lane.engine.raise_if_lost()
        return len(self._stamps) == 2

    def __repr__(self) -> str:
        return f"<{self.name} of {self.nbytes:,} bytes on {self.device}>"


class Launch(Operation):
    """A kernel, or a call of a library, which has no source and no assembly."""

    @property
    def source(self) -> str:
        """The generated CUDA C, OpenCL C or LLVM IR."""
        return self._program.source if self._program else ""

    @cached_property
    def assembly(self) -> str:
        """PTX, or the CPU's assembly."""
        return self._program.assembly() if self._program else ""


@dataclass(frozen=True)
class Compile:
    name: str
    seconds: float
    source: str = field(repr=False)


class Profile:
    """The launches, transfers and compiles of a `with fs.profile()` block. Print it for a table."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.transfers: list[Operation] = []
        self._programs: list[Program] = []

    @property
    def compiles(self) -> list[Compile]:
        """The kernels that neither this process nor the disk cache had. Asking waits for them."""
        found = []
        for program in self._programs:
            program.job.block()
            build = program.build
            if program.is_first and build is not None and build.compile_seconds is not None:
                found.append(Compile(program.outline.name, build.compile_seconds, build.source))
        return found

    def __str__(self) -> str:
        groups: defaultdict[tuple[str, str], list[Operation]] = defaultdict(list)
        for operation in (*self.launches, *self.transfers):
            groups[operation.name, str(operation.device)].append(operation)
        seconds = {key: sum(operation.seconds for operation in group) for key, group in groups.items()}

        rows = [("name", "device", "calls", "total µs", "mean µs", "GB/s")]
        for key in sorted(groups, key=seconds.__getitem__, reverse=True):
            calls, total = len(groups[key]), seconds[key]
            nbytes = sum(operation.nbytes for operation in groups[key])
            bandwidth = f"{nbytes / total / 1e9:,.1f}" if total else "-"
            rows.append((*key, f"{calls:,}", f"{total * 1e6:,.1f}", f"{total * 1e6 / calls:,.1f}", bandwidth))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>>", widths, strict=True)
            )
            for row in rows
        ]
        launches, transfers, compiles = len(self.launches), len(self.transfers), len(self.compiles)
        lines.append(f"launches: {launches}, transfers: {transfers}, compiles: {compiles}")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace that Perfetto opens, with a group for each device and a row for each stream."""
        operations = [operation for operation in (*self.launches, *self.transfers) if operation._ran()]
        operations.sort(key=lambda operation: operation._sent_at)
        events: list[dict[str, Any]] = []
        firsts: dict[str, tuple[int, Operation]] = {}
        rows = set()
        for operation in operations:
            device = str(operation.device)
            process, first = firsts.setdefault(device, (len(firsts) + 1, operation))
            # Thread numbers must differ between processes too.
            place = {"pid": process, "tid": 100 * (operation._stream_number + 1) + process}
            if first is operation:
                events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": device}})
            if place["tid"] not in rows:
                rows.add(place["tid"])
                row = f"stream {operation._stream_number}"
                events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": row}})

            # Each device's clock is tied to the host's at its first operation.
            start = first._sent_at - operations[0]._sent_at
            start += operation._lane.engine.backend.seconds_between(first._stamps[0], operation._stamps[0])
            span = {"ts": start * 1e6, "dur": operation.seconds * 1e6, "args": {"bytes": operation.nbytes}}
            events.append({"ph": "X", "name": operation.name, **place, **span})

        earliest = min((event["ts"] for event in events if "ts" in event), default=0)
        for event in events:
            if "ts" in event:
                event["ts"] -= earliest
        with replacing(path) as file:
            file.write(json.dumps({"traceEvents": events}).encode())


@scoped
def profile() -> Iterator[Profile]:
    """Records what is launched, copied and compiled within the block, by every thread and task."""
    report = Profile()
    active.append(report)
    _native.divert(+1)
    try:
        yield report
    finally:
        _native.divert(-1)
        active.remove(report)


def note_operation(label: Label, action: Action, stream: Stream, lane: Lane) -> Action:
    """Adds the lane's latest operation to the active profiles. Returns the action with a clock around it."""
    operation = Operation(label, stream, lane) if label.transfer else Launch(label, stream, lane)
    for report in active:
        if isinstance(operation, Launch):
            report.launches.append(operation)
        else:
            report.transfers.append(operation)
    lane.kept.append(operation)

    def timed(queue: Queue) -> None:
        operation._sent_at = time.perf_counter()
        operation._stamps.append(queue.stamp())
        action(queue)
        operation._stamps.append(queue.stamp())

    return timed
