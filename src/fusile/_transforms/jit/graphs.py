"""Running a launch list as one operation, on a back end that has graphs.

A graph has its addresses built in. Rather than copy arrays to fixed places, each lane keeps a graph for
every set of addresses that it meets repeatedly: the pool hands out the same few over and over. Only a slot
that keeps turning up at new addresses is *staged*, by a copy through the workspace. Whenever there is no
graph, the list runs step by step. The caller makes one run at a time.
"""

from __future__ import annotations

import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from fusile._native import Memory, addresses_of, pick, size_class
from fusile._runtime import profiling
from fusile._runtime.faults import GraphFaults
from fusile._runtime.lanes import Lane
from fusile._runtime.programs import Program
from fusile._runtime.protocol import Action, Graph, GraphMaker, Queue
from fusile._runtime.recorder import KernelCall
from fusile._runtime.streams import current_stream
from fusile._runtime.workers import Job, Workers
from fusile._transforms.jit.actions import RECORD_BYTES, Actions, Place, fault_report, unless_spoiled
from fusile._transforms.jit.chain import chained, is_worth_chaining
from fusile._transforms.jit.graph_plan import GraphPlan, peak_bytes
from fusile._transforms.jit.launch_list import LaunchList
from fusile._transforms.jit.steps import Link, fits_graph, within

#: Fewer steps are launched faster one by one.
FEWEST_STEPS = 3
#: A graph's results and workspace exist all through it. That may cost this much memory, or else a tenth.
MOST_EXTRA_BYTES = 64 << 20

MOST_GRAPHS = 16  #: for each lane
MOST_ADDRESSES = 6  #: a slot that has had more is staged, if it can be
MOST_STAGED_BYTES = 16 << 20

#: A loop that drops the GIL often, and only for an instant, can keep it from the builder for half a second.
#: So a run that finds a graph unfinished sleeps this long.
BUILDERS_TURN_SECONDS = 20e-6

#: After this many launches of graphs, their kernels may be compiled anew as a chain.
RUNS_BEFORE_CHAINING = 32

_builders, _chainers = Workers("graph", 1), Workers("chain", 1)


def graphs_for(launches: LaunchList) -> Graphs | None:
    steps = launches.steps
    count = sum(1 for _ in within(step.work for step in steps))
    if count < FEWEST_STEPS or (maker := steps[0].engine.backend.graph_maker) is None:
        return None
    if not all(fits_graph(step.work) and step.engine is steps[0].engine for step in steps):
        return None
    plan = GraphPlan(launches, set())
    return Graphs(launches, plan, maker) if _is_affordable(plan, launches) else None


def _is_affordable(plan: GraphPlan, launches: LaunchList) -> bool:
    peak = peak_bytes(launches)
    extra = plan.nbytes + sum(launches.sizes[slot] for slot in launches.results) - peak
    return extra <= max(MOST_EXTRA_BYTES, peak // 10)


class _AddressNumbers(dict[int, int]):
    """Numbers addresses in the order in which they are first met, which gives blocks a stable order."""

    def __missing__(self, address: int) -> int:
        if len(self) >= 1 << 14:
            self.clear()
        return self.setdefault(address, len(self))


class _LaneGraphs:
    """One lane's graphs, by their addresses."""

    def __init__(self, slots: int) -> None:
        self.ready: dict[bytes, Graph] = {}
        self.building: dict[bytes, tuple[Graph, Job[None]]] = {}
        self.sightings: Counter[bytes] = Counter()
        self.addresses: list[set[int]] = [set() for _ in range(slots)]
        self.captures = 0


class Graphs:
    def __init__(self, launches: LaunchList, plan: GraphPlan, maker: GraphMaker) -> None:
        self._launches = launches
        self._engine = launches.steps[0].engine
        self._maker = maker
        self._has_failed = False

        read = {slot for step in launches.steps for slot in step.reads}
        used = read | launches.written
        results = [slot for slot in launches.results if slot in used]
        self._reads = [slot for slot in read if slot not in launches.made]
        self._writes = [slot for slot in launches.written if slot not in launches.made] + results
        self._direct = [slot for slot in launches.given if slot in used] + results
        self._staged: list[int] = []
        self._results = results
        shared = {size_class(launches.sizes[slot]) for step in launches.steps for slot in step.last_uses}
        #: The results that would get the same blocks at their own steps, since no temporary could take them.
        self._deferrable = [slot for slot in results if size_class(launches.sizes[slot]) not in shared]
        self._address_numbers = _AddressNumbers()
        self._plan = plan
        self._by_lane: dict[Lane, _LaneGraphs] = {}
        self._launched = 0
        self._chaining: Job[tuple[LaunchList, list[Program]]] | None = None

    def _allocate(self, memories: list[Any]) -> tuple[bytes, Memory]:
        """Fills in the results. Gives the addresses that a graph would have built in, and its workspace."""
        allocate, sizes = self._engine.allocate, self._launches.sizes
        for slot in self._results:
            memories[slot] = allocate(sizes[slot])
        workspace = allocate(self._plan.nbytes)
        return addresses_of([*pick(memories, self._direct), workspace]), workspace

    def run(self, memories: list[Any]) -> bool:
        """Launches a graph if one fits. Either way the results may have been allocated."""
        if profiling.active or self._has_failed:
            return False
        if self._chaining and self._chaining.poll(0):
            self._take_chain(self._chaining)
        engine, plan, stream = self._engine, self._plan, current_stream()
        lane = stream._lanes[engine]
        cache = self._by_lane.get(lane) or self._by_lane.setdefault(lane, _LaneGraphs(len(self._direct)))
        key, workspace = self._allocate(memories)
        if (graph := cache.ready.get(key)) is None:
            del workspace
            # The same blocks return to the pool, but in any order. It hands out the last freed first.
            for slot in sorted(
                self._results, key=lambda slot: -self._address_numbers[memories[slot].address]
            ):
                memories[slot] = None
            key, workspace = self._allocate(memories)
            graph = cache.ready.get(key) or self._miss(lane, cache, key, memories)
        if graph is None:
            for slot in self._deferrable:
                memories[slot] = None
            return False

        reads, writes = pick(memories, self._reads), [workspace, *pick(memories, self._writes)]
        action: Action = graph.launch
        gate = report = None
        if self._staged or plan.fault_sites:
            report = fault_report(engine, plan.fault_sites)
            action = self._surround(graph, memories, workspace, report)
        if plan.has_loops:
            action, gate = unless_spoiled(engine, reads, action)
        checker = report.attach if report else None
        engine.submit(stream, None, action, reads, writes, gate=gate, keep=report, checker=checker)
        self._launched += 1
        if self._launched == RUNS_BEFORE_CHAINING and is_worth_chaining(self._launches):
            with suppress(RuntimeError):  # the interpreter is exiting
                self._chaining = _chainers.submit(partial(chained, self._launches))
        return True

    def _take_chain(self, job: Job[tuple[LaunchList, list[Program]]]) -> None:
        self._chaining = None
        try:
            launches, programs = job.result()
        except Exception as error:
            message = f"fs.jit: kernels could not be chained, so they run as before: {error}"
            return warnings.warn(message, RuntimeWarning, stacklevel=1)
        if _is_affordable(plan := GraphPlan(launches, set(self._staged)), self._launches):
            for program in programs:  # they load as they would for a launch
                self._engine.submit(current_stream(), None, lambda queue: None, [], [], gate=program)
            self._launches, self._plan = launches, plan
            self._by_lane.clear()

    def _surround(
        self, graph: Graph, memories: list[Any], workspace: Memory, report: GraphFaults | None
    ) -> Action:
        """The graph, between the copies of its staged slots, and followed by that of its fault records."""
        launches, copy, handle = self._launches, self._maker.copy, workspace.handle
        inward, outward = [], []
        for slot in self._staged:
            inside, outside = workspace.address + self._plan.places[slot].offset, memories[slot].address
            if slot in launches.given:
                inward.append((inside, outside, launches.sizes[slot]))
            if slot in launches.written:
                outward.append((outside, inside, launches.sizes[slot]))

        def run(queue: Queue) -> None:
            for each in inward:
                copy(queue, *each)
            graph.launch(queue)
            for each in outward:
                copy(queue, *each)
            if report is not None:
                queue.download(handle, 0, report.copy)

        return run

    # When there is no graph for these addresses

    def _miss(self, lane: Lane, cache: _LaneGraphs, key: bytes, memories: list[Any]) -> Graph | None:
        try:
            self._collect(cache)
            if key in cache.ready or key in cache.building or self._stage_moving_slots(cache, key):
                return cache.ready.get(key)
            if len(cache.sightings) > 16 * MOST_GRAPHS:
                cache.sightings.clear()
            cache.sightings[key] += 1
            # The more graphs a lane has captured, the more often addresses must recur to get another.
            if cache.sightings[key] > 1 + cache.captures // MOST_GRAPHS:
                self._capture(lane, cache, key, memories)
        except Exception as error:
            self._has_failed = True
            message = f"fs.jit: no graph could be made, so kernels are launched one by one: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None

    def _collect(self, cache: _LaneGraphs) -> None:
        for key, (graph, job) in list(cache.building.items()):
            if not job.poll(BUILDERS_TURN_SECONDS):
                return  # they are built in order
            job.result()
            del cache.building[key], cache.sightings[key]
            cache.ready[key] = graph
            if len(cache.ready) > MOST_GRAPHS:
                del cache.ready[next(iter(cache.ready))]

    def _stage_moving_slots(self, cache: _LaneGraphs, key: bytes) -> bool:
        """Returns whether the plan has changed, which makes every graph useless."""
        launches = self._launches
        moving = []
        for slot, known, address in zip(
            self._direct, cache.addresses, memoryview(key).cast("P"), strict=False
        ):
            if len(known) < MOST_ADDRESSES:
                known.add(address)
            elif address not in known:
                moving.append(slot)
        # One array that the user keeps, such as a loss, moves every slot of its size class. It is usually
        # the smallest, so only the smallest are staged.
        least = min((launches.sizes[slot] for slot in moving), default=0)
        moving = [slot for slot in moving if launches.sizes[slot] == least]
        staged = self._staged + moving
        # Past these bounds the copies would cost more than the graph saves.
        if not moving or len(staged) > max(4, len(launches.steps) // 3):
            return False
        if sum(launches.sizes[slot] for slot in staged) > MOST_STAGED_BYTES:
            return False
        self._staged = staged
        self._direct = [slot for slot in self._direct if slot not in moving]
        self._plan = GraphPlan(launches, set(staged))
        self._results.sort(key=staged.__contains__)  # those come last, and so get the blocks that are new
        self._by_lane.clear()
        cache.ready.clear()
        return True

    def _capture(self, lane: Lane, cache: _LaneGraphs, key: bytes, memories: list[Any]) -> None:
        engine, plan, workspace = self._engine, self._plan, memoryview(key).cast("P")[-1]
        addresses = [memory and memory.address for memory in memories]
        for slot, (host, offset) in plan.places.items():
            addresses[slot] = (workspace if host is None else addresses[host]) + offset

        def clear_records(queue: Queue) -> None:
            if plan.fault_sites:
                self._maker.clear(queue, workspace, RECORD_BYTES * len(plan.fault_sites))

        # Libraries take one call at a time. With the backlog empty, they have also loaded what these need.
        with engine.lock:
            works = list(within(step.work for step in self._launches.steps))
            is_loaded = all(work.program.is_open for work in works if isinstance(work, KernelCall | Link))
            if engine.diverted or not is_loaded or not all(map(fits_graph, works)):
                return
            actions = self._actions(addresses, workspace)
            graph = self._maker.capture(lane.queue, clear_records, plan.turns, actions)
        cache.captures += 1
        cache.building[key] = graph, _builders.submit(graph.instantiate)

    def _actions(self, addresses: list[int], records: int) -> list[Action]:
        adopt, sizes = self._engine.backend.adopt, self._launches.sizes
        actions = Actions(records, self._maker.repeater() if self._plan.has_loops else None)

        def place(slot: int) -> Place:
            return Place(addresses[slot], adopt(addresses[slot], sizes[slot]), sizes[slot])

        return [actions.of(step.work, [*map(place, step.operands)]) for step in self._launches.steps]
