"""Running a function once, to write down what it launches, what it reads and what it changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

from fusile._core import mirrors
from fusile._core.array import Array, owner_of
from fusile._core.taping import refuse_tracked
from fusile._frames import Line, users_line
from fusile._fusion import members, writes
from fusile._fusion.evaluation import deferring_exposed, evaluate
from fusile._fusion.graph import Node, base_of, lock
from fusile._native import ABSENT, attributes_of, flatten, keys_of, watch
from fusile._runtime import Memory, recorder
from fusile._runtime.interrupts import uninterrupted
from fusile._runtime.transfers import count_later
from fusile._transforms.jit.boundary import GraphBoundary, copies_of_uploads
from fusile._transforms.jit.following import Follower
from fusile._transforms.jit.graphs import graphs_for
from fusile._transforms.jit.launch_list import LaunchList
from fusile._transforms.jit.outputs import Description
from fusile._transforms.jit.placement import Placement
from fusile._transforms.jit.recording import Recording, fill, has_failed
from fusile._transforms.jit.snapshot import Snapshot, Unreplayable, put
from fusile._transforms.jit.steps import StepRecorder, is_placeholder

_MIRROR = "a picked row, a complex part or a view as another dtype"

#: The function, its arguments and keyword arguments, settings to guard, and the places of uploads.
Roots: TypeAlias = tuple[Any, ...]


class Trace:
    """One call whose Python has run, on the user's own objects, and whose launches have not.

    It has a `recording`, or the `refusal` that says why not, or the `error` that the function raised.
    """

    def __init__(
        self, roots: Roots, call: Callable[..., Any], given: Sequence[Any] = (), may_launch: bool = True
    ) -> None:
        """`given` are the NumPy arrays among the arguments, or their uploads. Unless it `may_launch`, a loop
        that cannot be recorded ends the call.

        Signal handlers are held back until it is run or undone, unless `call` lets them into the function.
        """
        self.recording: Recording | None = None
        self.refusal: Unreplayable | None = None
        self.given_out: Container[int] = ()  #: the ids of what it has returned or stored
        self.viewed: Container[Node] = ()
        self.changes: dict[int, Any] = {}
        self.has_launched = False  #: it has ended early, and the rest of the function has run plain
        self._call, self._may_launch = call, may_launch
        self._result: Any = None
        self.error: BaseException | None = None
        self._notes = notes = StepRecorder()
        self.snapshot = snapshot = Snapshot(roots, _definition(roots[0]))

        self._hosts = {id(x): (x, x.copy()) for x in given if type(x) is not Array}
        uploads = {id(x): base_of(x._value) for x in given if type(x) is Array}

        follower, description = Follower(snapshot, given), None
        evaluate([base_of(snapshot.values[n]._value) for n in snapshot.arrays])  # together, as in a replay
        self._boundary = GraphBoundary(notes, uploads.values(), self._end_early)
        with ExitStack() as self._scopes:
            for scope in recorder.recording(notes), self._boundary, deferring_exposed():
                self._scopes.enter_context(scope)
            try:
                description = self._run(follower, *roots[:3])
            except Unreplayable as refusal:
                self.refusal = Unreplayable(refusal.reason, refusal.line, may_pass=refusal.may_pass)
            except BaseException as error:  # what it has done so far stands, even after Ctrl-C
                self.error = error
            finally:
                self.lines, is_followed = follower.users_lines, follower.refusal is None
                self.attributes, self.computes_names = follower.attributes()
                follower.close()
            results = [_memory(node) for node in description.results] if description else []
            notes.steps[:0] = copies_of_uploads(notes.steps, results)
        #: The ids of the given arrays that it has written to.
        self.written = {key for key, (x, before) in self._hosts.items() if x.tobytes() != before.tobytes()}
        self.written |= {key for key, node in uploads.items() if node in self._boundary.written}
        if description:
            self.given_out, self.viewed = set(description.values), description.viewed
            self._assemble(description, results)
        elif self.error:
            self.changes = snapshot.changes()
        #: With no line seen, as at a debugger's prompt, nothing is known of what it did.
        self.can_undo = bool(description) or (
            is_followed
            and not self.has_launched
            and bool(self.lines)
            and all(snapshot.can_put(n) and snapshot.values[n] is not ABSENT for n in self.changes)
        )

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
        if self.refusal:
            raise self.refusal
        if not saw_all:
            raise Unreplayable("a debugger keeps it from being followed", snapshot.line, may_pass=True)
        if follower.refusal:
            raise follower.refusal
        if any((x.shape, x.dtype) != (before.shape, before.dtype) for x, before in self._hosts.values()):
            raise Unreplayable("it changes the shape or the dtype of a NumPy argument", snapshot.line)
        description = Description(snapshot, self._result, self.changes)
        for x in [x for x in description.values.values() if type(x) is Array]:
            refuse_tracked(x, "fs.jit")  # it captured an array that another thread is differentiating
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

    @uninterrupted
    def _end_early(self, refusal: Unreplayable) -> None:
        """Called from within the function: makes the launches so far, and lets the rest of it run plain."""
        self.refusal = refusal
        if not self._may_launch:
            raise Unreplayable(refusal.reason, refusal.line)
        self._notes.steps[:0] = copies_of_uploads(self._notes.steps, [])
        self._scopes.close()
        self._scopes.enter_context(recorder.running_plain())
        self.has_launched = True
        self._launch()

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
        counts = {each: x for each, x in self._boundary.counts.items() if each.born is not self._boundary}
        results = results + [_memory(base_of(x._value)) for x in counts.values()]
        launches = LaunchList(steps, [*firsts, *[supply.memory for supply in supplies]], results)
        graphs = graphs_for(launches)
        self.recording = Recording(
            launches,
            graphs,
            inputs,
            placement,
            supplies,
            description.outputs,
            self._notes.assumes_success,
            [*counts],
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
        if not self.has_launched:
            self._launch()
        if self.error is None:
            return self._result
        try:
            raise self.error
        finally:
            self.error = self._notes.refused_read = None  # or its arrays would wait for the collector

    def _launch(self) -> None:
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
            while boundary.counts:
                generator, count = boundary.counts.popitem()
                generator.owe(count_later(_memory(base_of(count._value))))
            for node in made:
                node.recorded = False
            evaluate([node for node in made if node.held and _reads_exposed(node)])

    def has_failed(self) -> bool:
        """After `run`, whether the function must run plain instead. Its stores are then taken back."""
        failed = self._notes.assumes_success and has_failed(self.recording)
        if failed:
            self.undo()
        return failed

    def undo(self) -> None:
        """Takes back what the function has stored, and what it has written to NumPy arguments."""
        snapshot = self.snapshot
        if self.error:
            self.error.__traceback__ = None  # or its arrays would wait for the collector
        for host, before in map(self._hosts.__getitem__, self.written & self._hosts.keys()):
            host[...] = before
        for number in filter(snapshot.can_put, self.changes):
            guard = snapshot.guards[number]
            put(guard, snapshot.values[guard.parent], snapshot.values[number])


def _definition(function: Any) -> Line:
    """Where the function begins, or else the line that calls it."""
    function = inspect.unwrap(function)
    for each in (function, type(function).__call__):
        if code := getattr(each, "__code__", None):
            return Line(code.co_filename, code.co_firstlineno)
    return users_line()


def _reads_exposed(node: Node) -> bool:
    """Such a node was left pending only for the sake of the recording."""
    flat = flatten([node])
    return flat is not None and any(type(item) is Node and item.exposed for item in flat.items)


def _memory(node: Node) -> Memory:
    members.refuse(node, "fs.jit", "Pass it as an argument.")
    assert node.memory is not None
    return node.memory
