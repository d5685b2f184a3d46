"""How a launch list becomes a graph: where its temporaries lie, and which steps may overlap."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from fusile._integers import round_up
from fusile._runtime.faults import RECORD_WORDS
from fusile._runtime.launch_list import LaunchList, Step
from fusile._runtime.recorder import KernelStep

ALIGNMENT = 512
RECORD_BYTES = 4 * RECORD_WORDS

#: Temporaries that are this small together each get a place of their own. Their kernels leave most of a
#: device idle, so it pays to run them side by side, which sharing memory would prevent.
SMALL_BYTES = 2 << 20


class Turn(NamedTuple):
    branch: int  #: 0 or 1
    after: int | None  #: a step of the other branch that must come first


class Layout:
    """One workspace holds the kernels' fault records, then the `staged` slots, then the temporaries."""

    def __init__(self, launches: LaunchList, staged: Set[int]) -> None:
        steps = launches.steps
        self.fault_sites = [
            step.work.program.kernel.faults
            for step in steps
            if type(step.work) is KernelStep and step.work.program.kernel.faults
        ]
        self.offsets: dict[int, int] = {}
        self.nbytes = round_up(RECORD_BYTES * len(self.fault_sites), ALIGNMENT)
        sizes = [round_up(size, ALIGNMENT) for size in launches.sizes]
        for slot in staged:
            self.offsets[slot] = self.nbytes
            self.nbytes += sizes[slot]

        temporaries = {slot for step in steps for slot in step.last_uses}
        is_small = sum(sizes[slot] for slot in temporaries) <= SMALL_BYTES
        start = self.nbytes
        live: dict[int, tuple[int, int]] = {}
        for step in steps:
            for slot in step.first_uses:
                if slot in temporaries:
                    offset = (
                        self.nbytes if is_small else _first_gap(sorted(live.values()), start, sizes[slot])
                    )
                    self.offsets[slot], live[slot] = offset, (offset, offset + sizes[slot])
                    self.nbytes = max(self.nbytes, offset + sizes[slot])
            for slot in step.last_uses:
                del live[slot]
        self.turns = _branch(steps) if is_small else [Turn(0, None)] * len(steps)


def peak_bytes(launches: LaunchList) -> int:
    """The most that running step by step has allocated at one time."""
    peak = now = 0
    for step in launches.steps:
        now += sum(launches.sizes[slot] for slot in step.first_uses)
        peak = max(peak, now)
        now -= sum(launches.sizes[slot] for slot in step.last_uses)
    return peak


def _first_gap(taken: list[tuple[int, int]], start: int, nbytes: int) -> int:
    for low, high in taken:
        if low - start >= nbytes:
            break
        start = high
    return start


def _dependencies(steps: list[Step]) -> list[set[int]]:
    writers: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    found = []
    for number, step in enumerate(steps):
        earlier = {writers[slot] for slot in (*step.reads, *step.writes) if slot in writers}
        earlier.update(reader for slot in step.writes for reader in readers.pop(slot, ()))
        for slot in step.reads:
            readers.setdefault(slot, []).append(number)
        writers.update(dict.fromkeys(step.writes, number))
        found.append(earlier)
    return found


def _branch(steps: list[Step]) -> list[Turn]:
    """The longest chain is one branch, and all the rest is the other."""
    dependencies = _dependencies(steps)
    lengths: list[int] = []
    for step, earlier in zip(steps, dependencies, strict=True):
        cost = 1 if type(step.work) is KernelStep else 2
        lengths.append(cost + max((lengths[number] for number in earlier), default=0))
    chain: set[int] = set()
    candidates = set(range(len(steps)))
    while candidates:
        last = max(candidates, key=lengths.__getitem__)
        chain.add(last)
        candidates = dependencies[last]
    # A graph that is one straight line is the cheapest to launch.
    if len(steps) - len(chain) < max(2, len(steps) // 5):
        return [Turn(0, None)] * len(steps)

    turns: list[Turn] = []
    awaited = [-1, -1]
    for number, earlier in enumerate(dependencies):
        branch = int(number not in chain)
        after = max((other for other in earlier if turns[other].branch != branch), default=-1)
        turns.append(Turn(branch, after if after > awaited[branch] else None))
        awaited[branch] = max(awaited[branch], after)
    return turns
