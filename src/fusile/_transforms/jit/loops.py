"""Recording a loop whose condition is on the device, as one step that repeats the launches of its body.

The body runs on stand-ins for the loop's value, until it gives a value of the same form as it got. That is as
good as running it at each step only if its Python has no state or effects, so it is followed as the whole
function is. If anything is amiss, the recording ends there, and the rest of the function runs plain.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from fusile import _dtypes as dt
from fusile import _trees
from fusile._algorithms.copies import copy_all
from fusile._compiler import ops
from fusile._core import batching, filling, mirrors, taping
from fusile._core.array import SCALARS, Array, Mode, own
from fusile._dtypes import DType
from fusile._frames import Line, users_line
from fusile._fusion import members, twins
from fusile._fusion.boundary import Generator, current
from fusile._fusion.evaluation import evaluate, pending, pending_copy
from fusile._fusion.graph import Node, stored
from fusile._fusion.layout import Shape
from fusile._fusion.operations import cast
from fusile._fusion.procedures import dense_node
from fusile._native import ABSENT, is_same, watch
from fusile._numpy import creation
from fusile._runtime import Engine, Memory
from fusile._runtime.interrupts import scoped, uninterrupted
from fusile._transforms.jit.boundary import GraphBoundary, copies_of_uploads
from fusile._transforms.jit.following import Follower
from fusile._transforms.jit.launch_list import as_loop
from fusile._transforms.jit.snapshot import Snapshot, Unreplayable, put
from fusile._transforms.jit.steps import Body

_NUMBERS = {bool: dt.bool_, int: dt.int64, float: dt.float64}


class _Unrecordable(BaseException):
    """It passes through the user's code, which is not to catch it."""

    def __init__(self, reason: str, line: Line, may_pass: bool = False) -> None:
        self.refusal = Unreplayable(reason, line, may_pass=may_pass)


class IrreversibleEffect(RuntimeError):
    """The body has done on stand-ins what cannot be taken back, so the loop cannot run plain either."""


class _Form(NamedTuple):
    """What a leaf of the loop's value is like at every step. A leaf that stays the same object has none."""

    shape: Shape
    dtype: DType
    mode: Mode
    batches: members.Batches
    first: int  #: the first place that has the same array


_Forms = list[_Form | None]


def record(step: Callable[[Any], Any], state: Any, functions: Sequence[Any]) -> Any:
    """The state after `step` has been applied for as long as its first leaf is true.

    `functions` are the user's, which `step` calls. It gives None if the loop is still to run plain.
    """
    if not isinstance(boundary := current(), GraphBoundary):
        return None
    try:
        return _LoopTrace(boundary, step, state, functions).run()
    except _Unrecordable as error:
        if boundary.notes.bodies:  # the loop around it cannot be recorded either
            raise
        refusal = error.refusal
    boundary.end_early(refusal)
    return None


class _LoopTrace:
    def __init__(
        self, boundary: GraphBoundary, step: Callable[[Any], Any], state: Any, functions: Sequence[Any]
    ) -> None:
        self._boundary, self._step, self._functions = boundary, step, tuple(functions)
        self._leaves, self._structure = _trees.flatten(state)
        self._engine: Engine = self._leaves[0]._value.engine
        self._line = users_line()
        self._counts = boundary.counts
        self._generators: list[Generator] = []  #: those that it draws from. Their counts are the last leaves

    def run(self) -> Any:
        engine, leaves = self._engine, self._leaves
        self._refuse_gradients(leaves)
        forms: _Forms = [
            self._form(x, first) if type(x) is Array else None
            for x, first in zip(leaves, _firsts(leaves), strict=True)
        ]
        while True:
            memories = {
                place: engine.allocate(int(np.prod(_whole_shape(form))) * form.dtype.itemsize)
                for place, form in enumerate(forms)
                if form and form.first == place
            }
            with self._speculating() as body:
                new = self._after_step(self._standing_in(forms, memories))
                if (wider := self._widened(forms + [None] * (len(new) - len(forms)), new)) == forms:
                    self._refuse_shared_writes(body, forms, memories, new)
                    self._store(new, forms, memories)
                    body.steps[:0] = copies_of_uploads(body.steps, [], body.made)
                    break
            forms = wider
        self._refuse_what_no_loop_holds(body)
        self._store(leaves, forms, memories)
        self._boundary.notes.note(engine, *as_loop(body, memories[0]))
        return self._structure.build(self._with_counts(self._standing_in(forms, memories)))

    def _with_counts(self, leaves: list[Any]) -> list[Any]:
        """Gives the boundary the counts among the leaves, and returns the others."""
        end = len(leaves) - len(self._generators)
        self._boundary.counts = self._counts | dict(zip(self._generators, leaves[end:], strict=True))
        return leaves[:end]

    def _refusal(self, reason: str) -> _Unrecordable:
        return _Unrecordable(reason, self._line)

    # Running the body

    @scoped
    def _speculating(self) -> Iterator[Body]:
        """Leaves no trace of the body but its steps."""
        tapes = [(tape, len(tape.records)) for tape in taping.own_tapes()]
        with ExitStack() as scopes:
            body = scopes.enter_context(self._boundary.loop_body())
            if twins.active:
                scopes.enter_context(twins.twinning())
            if tapes or members.around():  # a write could tie an array to a gradient or a batch for good
                scopes.enter_context(members.protecting_older_nodes())
            try:
                yield body
            finally:
                for tape, count in tapes:
                    del tape.records[count:]

    def _after_step(self, leaves: list[Any]) -> list[Any]:
        """There may be more than before, if it comes upon a generator."""
        try:
            new, counts = self._follow(self._with_counts(leaves)), self._boundary.counts
        finally:
            self._boundary.counts = self._counts
        for generator, count in counts.items():
            if generator not in self._generators and count is not (first := self._counts.get(generator)):
                self._generators.append(generator)
                self._leaves.append(np.uint64(0) if first is None else first)
        return new + [counts[generator] for generator in self._generators]

    def _follow(self, leaves: list[Any]) -> list[Any]:
        """The leaves after one step. It stops short of a line that could have an effect of another kind."""
        build, notes = self._structure.build, self._boundary.notes
        snapshot = Snapshot((None, (*self._functions, build(leaves)), {}), self._line)
        follower, refused_read = Follower(snapshot, ()), notes.refused_read

        def stop_if_refused() -> None:
            if found := follower.refusal:
                raise _Unrecordable(f"in fs.while_loop, {found.reason}", found.line, found.may_pass)

        @uninterrupted
        def notice(frame: FrameType) -> None:
            if follower.refusal is None:
                follower.notice(frame)
                stop_if_refused()

        try:
            stop_if_refused()
            state, saw_all = watch(follower.watched, notice, self._step, (build(leaves),), {})
            stop_if_refused()
            if notes.refused_read is not refused_read and notes.refused_read:
                raise notes.refused_read
            new = self._structure.pick(state)
        except IrreversibleEffect:
            raise
        except Exception as error:  # if the plain loop meets it too, it raises it
            reason = f"a step of fs.while_loop cannot be recorded ({str(error).partition(chr(10))[0]})"
            raise _Unrecordable(reason, snapshot.line) from None
        finally:
            notes.refused_read = refused_read
            follower.close()
            _refuse_changes(snapshot)
        if not saw_all:
            raise _Unrecordable("a debugger keeps it from being followed", self._line, may_pass=True)
        if not _is_alike(self._structure, _trees.flatten(state)[1]):
            raise self._refusal("the value of fs.while_loop changes its structure")
        self._refuse_gradients(new)
        return new

    # The forms of the leaves

    def _form(self, x: Any, first: int) -> _Form:
        if type(x) is Array:
            if x._value.engine is not self._engine:
                raise self._refusal("fs.while_loop uses two devices")
            mode = x._mode if x._mode in SCALARS else Mode.WRITABLE
            return _Form(x.shape, x.dtype, mode, batching.batches_of([x]), first)
        if type(x) in _NUMBERS and (type(x) is not int or x in dt.integer_range(dt.int64)):
            form = _Form(
                (), _NUMBERS[type(x)], Mode.SCALAR if type(x) is bool else Mode.WEAK, members.NONE, first
            )
        elif type(x) is np.ndarray or isinstance(x, np.number | np.bool_):
            mode = Mode.WRITABLE if type(x) is np.ndarray else Mode.SCALAR
            form = _Form(x.shape, dt.canonical(x.dtype), mode, members.NONE, first)
        else:
            raise self._refusal(f"a {type(x).__name__} in the value of fs.while_loop changes")
        return form

    def _widened(self, forms: _Forms, new: list[Any]) -> _Forms:
        """The forms that hold the new leaves too. Arrays stay tied only where the step keeps them so."""
        ties: dict[tuple[int, int], int] = {}
        wider: _Forms = []
        for place, (form, old, x, first) in enumerate(
            zip(forms, self._leaves, new, _firsts(new), strict=True)
        ):
            if form is None and is_same(old, x):
                wider.append(None)
                continue
            before, after = form or self._form(old, place), self._form(x, first)
            like = _holder(before, after)
            if like is None:
                change = f"{before.dtype} {before.shape} to {after.dtype} {after.shape}"
                raise self._refusal(f"the value of fs.while_loop changes from {change}")
            first = ties.setdefault((before.first, after.first), place)
            wider.append(like._replace(batches=before.batches | after.batches, first=first))
        return wider

    def _standing_in(self, forms: _Forms, memories: dict[int, Memory]) -> list[Any]:
        leaves = self._leaves.copy()
        for place, form in enumerate(forms):
            if form and form.first < place:
                leaves[place] = leaves[form.first]
            elif form:
                whole = stored(memories[place], form.dtype, _whole_shape(form))
                leaves[place] = own(members.member(whole, form.batches))
                leaves[place]._mode = form.mode
        return leaves

    def _store(self, leaves: list[Any], forms: _Forms, memories: dict[int, Memory]) -> None:
        """Puts the leaves in the loop's memories, all at once, since each may read any of those."""
        nodes = {place: self._dense(leaves[place], forms[place]) for place in memories}
        targets = set(memories.values())
        for place, node in list(nodes.items()):
            if node.memory is memories[place]:
                del nodes[place]
            elif node.memory in targets:
                nodes[place] = pending_copy(node)
        evaluate(list(nodes.values()))
        sources: list[Any] = [node.memory for node in nodes.values()]
        copy_all(self._engine, [memories[place] for place in nodes], sources)

    def _dense(self, x: Any, form: _Form | None) -> Node:
        assert form is not None
        if type(x) is np.ndarray:
            x = creation.operand("while_loop", x, self._engine)
        elif type(x) is not Array:
            x = filling.full(self._engine, (), form.dtype, x)
        value, shape = members.in_whole(x._value, form.batches, x.ndim), _whole_shape(form)
        if (value.shape, value.dtype) != (shape, form.dtype):
            value = pending(self._engine, cast(form.dtype), (value,), form.dtype, shape)
        return dense_node(value)

    # What cannot be recorded

    def _refuse_gradients(self, leaves: list[Any]) -> None:
        if taping.is_tracked(*leaves):
            raise self._refusal("a gradient goes through fs.while_loop, and must keep each of its steps")

    def _refuse_shared_writes(
        self, body: Body, forms: _Forms, memories: dict[int, Memory], new: list[Any]
    ) -> None:
        """Where two leaves are one array at some steps only, a write to one would not reach the other."""
        written = {memory for step in body.steps for memory in step.writes}
        for firsts in _firsts(self._leaves), _firsts(new):
            for place, first in enumerate(firsts):
                pair = {form.first for form in (forms[place], forms[first]) if form}
                if len(pair) > 1 and any(memories[each] in written for each in pair):
                    raise self._refusal("fs.while_loop writes to an array that its value has twice")

    def _refuse_what_no_loop_holds(self, body: Body) -> None:
        if any(step.work is None or step.engine is not self._engine for step in body.steps):
            raise self._refusal("fs.while_loop uses two devices")
        followers = {node.memory for node in mirrors.followers(self._boundary.written)}
        if any(not followers.isdisjoint(step.writes) for step in body.steps):
            raise self._refusal("fs.while_loop writes to an array that a picked row or a part still follows")


def _refuse_changes(snapshot: Snapshot) -> None:
    """Takes back what the body has stored, so that the plain loop starts afresh."""
    changes = snapshot.changes()
    for number in changes:
        path, line = snapshot.origins[number]
        if not snapshot.can_put(number) or snapshot.values[number] is ABSENT:
            raise IrreversibleEffect(
                f"fs.jit records one step of fs.while_loop for all, so it cannot change {path}.\n{line}\n"
                "Keep that in the loop's value, or write to an array."
            )
        guard = snapshot.guards[number]
        put(guard, snapshot.values[guard.parent], snapshot.values[number])
    if changes:
        raise _Unrecordable(f"fs.while_loop changes {path}", line)


def _holder(a: _Form, b: _Form) -> _Form | None:
    """The one that can stand for both. A Python number takes the dtype of an array, as in arithmetic."""
    if a.shape != b.shape:
        return None
    for weak, other in (b, a), (a, b):
        if weak.mode is Mode.WEAK:
            kind = float if weak.dtype is dt.float64 else int
            if ops.result_type(kind, other.dtype) is other.dtype:
                return other
    return None if a.dtype is not b.dtype else a if a.mode is Mode.SCALAR else b


def _firsts(leaves: list[Any]) -> list[int]:
    """For each leaf, the first place that has the same array."""
    found: dict[int, int] = {}
    return [found.setdefault(id(x), place) if type(x) is Array else place for place, x in enumerate(leaves)]


def _whole_shape(form: _Form) -> Shape:
    return members.sizes_of(form.batches) + form.shape


def _is_alike(a: _trees.Structure, b: _trees.Structure) -> bool:
    """Of two with the same keys, whether they differ at most in the order of a dict."""
    others = dict(zip(b.keys(), b.children, strict=True))
    return (
        a.cls is b.cls
        and (a.cls is dict or a.data == b.data)
        and all(_is_alike(child, others[key]) for key, child in zip(a.keys(), a.children, strict=True))
    )
