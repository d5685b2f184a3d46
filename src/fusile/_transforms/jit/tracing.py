"""Running a function once, to write down what it launches, what it reads and what it changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from fusile import _dtypes as dt
from fusile._core import mirrors
from fusile._core.array import owner_of
from fusile._core.taping import refuse_tracked
from fusile._frames import users_frame
from fusile._fusion import writes
from fusile._fusion.evaluation import deferring_exposed, evaluate
from fusile._fusion.graph import Node, as_view, base_of, lock, stored
from fusile._native import ABSENT, attributes_of, flatten, keys_of, watch
from fusile._runtime import Memory, recorder
from fusile._runtime.interrupts import uninterrupted
from fusile._transforms.jit.boundary import GraphBoundary
from fusile._transforms.jit.following import Follower
from fusile._transforms.jit.guards import Line
from fusile._transforms.jit.launch_list import LaunchList
from fusile._transforms.jit.outputs import Description
from fusile._transforms.jit.placement import Placement
from fusile._transforms.jit.recording import Recording, ResultSlot, fill, has_failed
from fusile._transforms.jit.snapshot import Snapshot, Unreplayable, put
from fusile._transforms.jit.steps import Placeholder, RecordedStep, StepRecorder, is_placeholder

_MIRROR = "a picked row, a complex part or a view as another dtype"


class Trace:
    """One call whose Python has run, on the user's own objects, and whose launches have not.

    It has a `recording`, or the `refusal` that says why not, or neither if the function raised.
    """

    def __init__(self, roots: tuple[Any, ...], call: Callable[..., Any]) -> None:
        """The roots are the function, its arguments, its keyword arguments, and settings to guard.

        Signal handlers are held back until it is run or undone, unless `call` lets them into the function.
        """
        self.recording: Recording | None = None
        self.refusal: Unreplayable | None = None
        self.changes: dict[int, Any] = {}
        self._call = call
        self._result: Any = None
        self._error: BaseException | None = None
        self._notes = notes = StepRecorder()
        self.snapshot = snapshot = Snapshot(roots, _definition(roots[0]))

        follower, description = Follower(snapshot), None
        evaluate([base_of(snapshot.values[n]._value) for n in snapshot.arrays])  # together, as in a replay
        with recorder.recording(notes), GraphBoundary(notes) as self._boundary, deferring_exposed():
            try:
                description = self._run(follower, *roots[:3])
            except Unreplayable as refusal:
                self.refusal = Unreplayable(refusal.reason, refusal.line, may_pass=refusal.may_pass)
            except BaseException as error:  # what it has done so far stands, even after Ctrl-C
                self._error = error
            finally:
                follower.close()
            results = [_memory(node) for node in description.results] if description else []
            notes.steps[:0] = _copies_of_uploads(notes, results)
        if description:
            self._assemble(description, results)

    def _run(
        self, follower: Follower, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Description:
        snapshot = self.snapshot
        self._result, saw_all = self._call(
            watch, follower.watched, uninterrupted(follower.notice), function, args, kwargs
        )
        if self._notes.refused_read:  # it was caught, so the function has not done what it would have
            raise self._notes.refused_read
        follower.finish()
        self.changes = snapshot.changes()
        if not saw_all:
            raise Unreplayable("a debugger keeps it from being followed", snapshot.line, may_pass=True)
        if follower.refusal:
            raise follower.refusal
        description = Description(snapshot, self._result, self.changes)
        for x in description.arrays:  # it captured an array that another thread is differentiating
            refuse_tracked(x, "fs.jit")
            if id(owner_of(x)) in mirrors.live and base_of(x._value).recorded:
                raise Unreplayable(f"it gives out {_MIRROR} that follows its array. Copy that", snapshot.line)
        evaluate([*description.results, *description.viewed])
        inputs = {base_of(snapshot.values[number]._value) for number in snapshot.arrays}
        followers = mirrors.followers(self._boundary.written)
        if followers & inputs:
            raise Unreplayable(f"it writes to an array and is given {_MIRROR} of it", snapshot.line)
        if not (inputs | followers).issuperset(self._boundary.written):
            raise Unreplayable(
                "it writes to an array that it gets in a way that cannot be followed", snapshot.line
            )
        return description

    def _assemble(self, description: Description, results: list[Memory]) -> None:
        # A replay brings up to date the mirrors that there are by then.
        followers = {node.memory for node in mirrors.followers(self._boundary.written)}
        steps = [step for step in self._notes.steps if followers.isdisjoint(step.writes)]
        values = self.snapshot.values
        written = {memory for step in steps for memory in step.writes}
        used = {memory for step in steps for memory in step.reads} | written
        used.update(map(_memory, description.viewed))

        firsts: dict[Memory, int] = {}
        others: list[int] = []
        for number in self.snapshot.arrays:
            node = base_of(values[number]._value)
            is_used = node.memory in used and values[number].size
            if is_used and firsts.setdefault(_memory(node), number) != number:
                others.append(number)
        inputs = [*firsts.values(), *others]
        arrays = [values[number] for number in inputs]
        placement = Placement(arrays, [_memory(base_of(x._value)) for x in arrays], written)

        supplies = list(self._boundary.supplies.values())
        launches = LaunchList(steps, [*firsts, *[supply.memory for supply in supplies]], results)
        made = [
            ResultSlot(slot, n.dtype, n.shape)
            for slot, n in zip(launches.results, description.results, strict=True)
        ]
        self.recording = Recording(
            launches, inputs, placement, supplies, made, description.outputs, self._notes.assumes_success
        )

    def makes_state(self) -> bool:
        """Whether the call has added an attribute or filled an empty place, as only a first call does."""
        guards, values = self.snapshot.guards, self.snapshot.values
        return any(
            any(values[number] is empty for empty in (ABSENT, None, False))
            or (guards[number].operand is keys_of and guards[guards[number].parent].operand is attributes_of)
            for number in self.changes
        )

    def run(self) -> Any:
        """Makes the launches, which gives memory to the function's arrays. Returns or raises as it did."""
        boundary = self._boundary
        supplies = list(boundary.supplies.values())
        with lock:
            made = list(boundary.inside)
            waiting = [node for node in made if is_placeholder(node.memory)]
            kept = [_memory(node) for node in waiting]
            launches = LaunchList(self._notes.steps, [supply.memory for supply in supplies], kept)
            for node in boundary.written:
                writes.writable(node)
            boundary.written.clear()  # a generator that was seeded inside still refers to the boundary
            memories = launches.table(fill(supplies))
            launches.run(memories)
            for node, slot in zip(waiting, launches.results, strict=True):
                node.settle(memories[slot])
            for node in made:
                node.recorded = False
            evaluate([node for node in made if node.held and _reads_exposed(node)])
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = self._notes.refused_read = None  # or its arrays would wait for the collector

    def has_failed(self) -> bool:
        """After `run`, whether the function must run plain instead. Its stores are then taken back."""
        failed = self._notes.assumes_success and has_failed(self.recording)
        if failed:
            self.undo()
        return failed

    def undo(self) -> None:
        """For a trace that has a recording: takes back what the function has stored."""
        snapshot = self.snapshot
        for number in self.changes:
            guard = snapshot.guards[number]
            put(guard, snapshot.values[guard.parent], snapshot.values[number])


def _definition(function: Any) -> Line:
    """Where the function begins, or else the line that calls it."""
    function = inspect.unwrap(function)
    for each in (function, type(function).__call__):
        if code := getattr(each, "__code__", None):
            return Line(code.co_filename, code.co_firstlineno)
    frame, _ = users_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _reads_exposed(node: Node) -> bool:
    """Such a node was left pending only for the sake of the recording."""
    flat = flatten([node])
    return flat is not None and any(type(item) is Node and item.exposed for item in flat.items)


def _memory(node: Node) -> Memory:
    assert node.memory is not None
    return node.memory


def _copies_of_uploads(notes: StepRecorder, results: Sequence[Memory]) -> list[RecordedStep]:
    """An upload is made once and kept. Each run needs a copy of those that it writes or returns."""
    start = len(notes.steps)
    memory: Any
    for memory in [*results, *[memory for step in notes.steps for memory in step.writes]]:
        if type(memory) is Placeholder and memory.contents is not None:
            target, source = (stored(each, dt.uint8, (memory.nbytes,)) for each in (memory, memory.contents))  # type: ignore[arg-type]
            writes.write(as_view(target), source)
            memory.contents = None
    copies = notes.steps[start:]
    del notes.steps[start:]
    return copies
