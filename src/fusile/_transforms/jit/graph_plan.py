"""How a launch list becomes a graph: where its temporaries lie, and which steps may overlap."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from fusile._integers import round_up
from fusile._runtime.protocol import Routine, Turn
from fusile._transforms.jit.actions import RECORD_BYTES, fault_sites
from fusile._transforms.jit.launch_list import LaunchList, ListedStep
from fusile._transforms.jit.steps import Loop

ALIGNMENT = 512

#: Temporaries that are this small together share no memory with each other. Their kernels leave most of a
#: device idle, so it pays to run them side by side, which sharing would prevent.
SMALL_BYTES = 2 << 20

#: Only the largest results are searched for room.
MOST_HOSTS = 8


class SlotPosition(NamedTuple):
    host: int | None  #: the slot of a result, or None for the workspace
    offset: int


class GraphPlan:
    """One workspace holds the kernels' fault records, then the `staged` slots, then temporaries.

    Results exist from the start of a graph, so until one is first used, it hosts temporaries too.
    """

    def __init__(self, launches: LaunchList, staged: Set[int]) -> None:
        steps = launches.steps
        works = [step.work for step in steps]
        self.fault_sites = fault_sites(works)
        self.has_loops = Loop in map(type, works)
        self.places: dict[int, SlotPosition] = {}
        self.nbytes = round_up(RECORD_BYTES * len(self.fault_sites), ALIGNMENT)
        for slot in staged:
            self.places[slot] = SlotPosition(None, self.nbytes)
            self.nbytes += round_up(launches.sizes[slot], ALIGNMENT)

        ends = {slot: number for number, step in enumerate(steps) for slot in step.last_uses}
        is_small = sum(round_up(launches.sizes[slot], ALIGNMENT) for slot in ends) <= SMALL_BYTES
        self._place_temporaries(launches, ends, staged, reuses=not is_small)
        # A loop looks at the fault records of all the steps before it.
        is_forked = is_small and not self.has_loops
        self.turns = _branch(steps, self.places) if is_forked else [Turn(0, None)] * len(steps)

    def _place_temporaries(
        self, launches: LaunchList, ends: dict[int, int], staged: Set[int], reuses: bool
    ) -> None:
        sizes, steps, reserved = launches.sizes, launches.steps, self.nbytes
        starts = {slot: number for number, step in enumerate(steps) for slot in step.first_uses}
        hosts = heapq.nlargest(MOST_HOSTS, starts.keys() - ends.keys() - staged, key=sizes.__getitem__)
        taken: dict[int | None, dict[int, tuple[int, int]]] = {host: {} for host in (*hosts, None)}

        def find(slot: int) -> SlotPosition:
            for host in hosts:
                if ends[slot] < starts[host]:
                    offset = _first_gap(taken[host].values(), 0, sizes[slot])
                    if offset + sizes[slot] <= sizes[host]:
                        return SlotPosition(host, offset)
            return SlotPosition(None, _first_gap(taken[None].values(), reserved, sizes[slot]))

        for step in steps:
            for slot in step.first_uses:
                if slot in ends:
                    host, offset = self.places[slot] = find(slot)
                    end = offset + round_up(sizes[slot], ALIGNMENT)
                    if reuses:
                        taken[host][slot] = offset, end
                    else:  # one span for all so far, which keeps the search short
                        taken[host] = {slot: (0, end)}
                    if host is None:
                        self.nbytes = max(self.nbytes, end)
            for slot in step.last_uses if reuses else ():
                del taken[self.places[slot].host][slot]


def peak_bytes(launches: LaunchList) -> int:
    """The most that running step by step has allocated at one time."""
    peak = now = 0
    for step in launches.steps:
        now += sum(launches.sizes[slot] for slot in step.first_uses)
        peak = max(peak, now)
        now -= sum(launches.sizes[slot] for slot in step.last_uses)
    return peak


def _first_gap(taken: Iterable[tuple[int, int]], start: int, nbytes: int) -> int:
    for low, high in sorted(taken):
        if low - start >= nbytes:
            break
        start = high
    return start


def dependencies(steps: list[ListedStep], places: Mapping[int, SlotPosition]) -> list[set[int]]:
    """For each step, the earlier ones that it must follow."""
    guests: dict[int | None, list[int]] = {}
    for slot, place in places.items():
        guests.setdefault(place.host, []).append(slot)
    writers: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    found = []
    for number, step in enumerate(steps):
        writes = step.writes + [guest for slot in step.first_uses for guest in guests.get(slot, ())]
        earlier = {writers[slot] for slot in (*step.reads, *writes) if slot in writers}
        earlier.update(reader for slot in writes for reader in readers.pop(slot, ()))
        for slot in step.reads:
            readers.setdefault(slot, []).append(number)
        writers.update(dict.fromkeys(step.writes + step.first_uses, number))
        found.append(earlier)
    return found


def _branch(steps: list[ListedStep], places: Mapping[int, SlotPosition]) -> list[Turn]:
    """The longest chain is one branch, and all the rest is the other."""
    needs = dependencies(steps, places)
    lengths: list[int] = []
    for step, earlier in zip(steps, needs, strict=True):
        cost = 2 if type(step.work) is Routine else 1
        lengths.append(cost + max((lengths[number] for number in earlier), default=0))
    chain: set[int] = set()
    candidates = set(range(len(steps)))
    while candidates:
        last = max(candidates, key=lengths.__getitem__)
        chain.add(last)
        candidates = needs[last]
    # A graph that is one straight line is the cheapest to launch.
    if len(steps) - len(chain) < max(2, len(steps) // 5):
        return [Turn(0, None)] * len(steps)

    turns: list[Turn] = []
    awaited = [-1, -1]
    for number, earlier in enumerate(needs):
        branch = int(number not in chain)
        after = max((other for other in earlier if turns[other].branch != branch), default=-1)
        turns.append(Turn(branch, after if after > awaited[branch] else None))
        awaited[branch] = max(awaited[branch], after)
    return turns
