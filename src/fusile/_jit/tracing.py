"""Running a function once, on stand-ins for its arguments, to write down what it launches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fusile import _dtypes as dt
from fusile import _trees
from fusile._array.array import Array, owner_of
from fusile._array.recording import refuse_tracked
from fusile._fusion import writes
from fusile._fusion._warm import flatten
from fusile._fusion.boundary import Boundary
from fusile._fusion.evaluation import deferring_exposed, evaluate
from fusile._fusion.graph import Node, View, as_view, base_of, lock, stored
from fusile._jit import placement, signature
from fusile._jit.placement import Pins
from fusile._jit.recording import Output, Recording, Result, Source
from fusile._runtime import Memory, recorder
from fusile._runtime.launch_list import LaunchList
from fusile._runtime.recorder import Noted, Placeholder, Recorder, is_placeholder

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


class Trace:
    """A new recording, and what only its first run needs. If the function raised, it ends at that point."""

    def __init__(
        self,
        function: Callable[..., Any],
        call: Arguments,
        arrays: Sequence[Array],
        offsets: list[int],
        pins: Pins,
    ) -> None:
        self.error: Exception | None = None
        notes = Recorder()
        with recorder.recording(notes), Boundary(evaluate) as boundary, deferring_exposed():
            stand_ins, owners = placement.stand_ins(arrays, offsets, pins)
            try:
                leaves, structure = _run(function, call, stand_ins)
                evaluate([base_of(leaf._value) for leaf in leaves if type(leaf) is Array])
                _refuse_hidden_arrays(leaves, boundary)
                for leaf in leaves:  # it captured an array that another thread is differentiating
                    refuse_tracked(leaf, "fs.jit")
            except Exception as error:
                self.error, leaves, structure = error, [None], _trees.LEAF
            outputs, nodes = _outputs(leaves, stand_ins, owners)
            results = [_memory(node) for node in nodes]
            steps = _copies_of_uploads(notes, results) + notes.steps

        supplies = list(boundary.supplies.values())
        given = [_memory(base_of(owner._value)) for owner in owners] + [supply.memory for supply in supplies]
        launches = LaunchList(steps, given, results)
        made = [Result(slot, n.dtype, n.shape) for slot, n in zip(launches.results, nodes, strict=True)]
        self.recording = Recording(
            launches, offsets, supplies, list(boundary.written), made, outputs, structure
        )
        self._inside = boundary.inside
        boundary.written.clear()  # a generator that was seeded inside still refers to the boundary

    def replay(self, arrays: Sequence[Array], memories: list[Memory], offsets: list[int]) -> Any:
        """The first run, which also gives memory to the arrays that have escaped from the function."""
        with lock:
            owners = self._first_run(arrays, memories, offsets)
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # or the traceback's frames, and their arrays, would wait for the collector
        return self.recording.build(arrays, owners)

    def _first_run(self, arrays: Sequence[Array], memories: list[Memory], offsets: list[int]) -> list[Array]:
        slots = self.recording.launches.slots
        escaped = list(self._inside)
        waiting = [node for node in escaped if is_placeholder(node.memory)]
        keep = {slots[node.memory] for node in waiting if node.memory in slots}
        memories, owners = self.recording.run(arrays, memories, offsets, keep)

        nodes = {node.memory: node for node in (base_of(x._value) for x in (*arrays, *owners))}
        for node in waiting:
            memory: Any = node.memory
            found = memories[slots[memory]] if memory in slots else memory.contents
            node.settle(found or node.engine.allocate(memory.nbytes))
            if twin := nodes.get(node.memory):  # a write to either must first run the readers of both
                node.share_readers(twin)
                node.exposed = twin.exposed
        for node in escaped:
            node.recorded = False
        evaluate([node for node in escaped if node.held and _reads_exposed(node)])
        return owners


def _reads_exposed(node: Node) -> bool:
    """Such a node was left pending only for the sake of the recording."""
    flat = flatten([node])
    return flat is not None and any(type(item) is Node and item.exposed for item in flat.items)


def _run(
    function: Callable[..., Any], call: Arguments, stand_ins: Sequence[Array]
) -> tuple[list[Any], _trees.Structure]:
    leaves, structure = _trees.flatten(call)
    numbers: dict[int, int] = {}
    args, kwargs = structure.build(
        stand_ins[numbers.setdefault(id(leaf), len(numbers))] if signature.is_array(leaf) else leaf
        for leaf in leaves
    )
    before = dict(signature.named_leaves(args, kwargs))
    results, structure = _trees.flatten(function(*args, **kwargs))

    returned = {id(leaf) for leaf in results}
    for name, leaf in signature.named_leaves(args, kwargs):
        if type(leaf) is Array and leaf is not before.get(name) and id(leaf) not in returned:
            message = (
                f"fs.jit: the function put a new array in {name}, which its caller will not see. "
                "Return it, or write into the old one with x[...] = value."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=6)
            break
    return results, structure


def _refuse_hidden_arrays(leaves: Sequence[Any], boundary: Boundary) -> None:
    for leaf in leaves:
        for value in _trees.held_by(leaf):
            if type(value) is Array and base_of(value._value) in boundary.inside:
                cls, attributes = type(leaf).__name__, getattr(leaf, "__dict__", {}).items()
                place = next((f"in {cls}.{name}" for name, x in attributes if x is value), f"inside a {cls}")
                raise TypeError(
                    f"fs.jit: the result holds an array {place}, where a replay "
                    "cannot put a new one. Use a tuple, a dict or a dataclass, or fs.tree.register."
                )


def _outputs(
    leaves: Sequence[Any], stand_ins: Sequence[Array], owners: Sequence[Array]
) -> tuple[list[Output], list[Node]]:
    """How to make each leaf of the result, and the nodes that are new at every run."""
    known = {id(x): Output(Source.ARGUMENT, number) for number, x in enumerate(stand_ins)}
    arguments = {id(owner): number for number, owner in enumerate(owners)}
    fresh: dict[Node, int] = {}
    outputs: list[Output] = []
    for leaf in leaves:
        if id(leaf) in known:
            outputs.append(known[id(leaf)])
        elif type(leaf) is not Array or not is_placeholder(base_of(leaf._value).memory):
            outputs.append(Output(Source.CONSTANT, leaf))
        else:
            view = as_view(leaf._value)
            layout = (view.shape, view.strides, view.offset) if type(leaf._value) is View else None
            if id(owner_of(leaf)) in arguments:
                outputs.append(Output(Source.ARGUMENT, arguments[id(owner_of(leaf))], layout, leaf._mode))
            else:
                outputs.append(
                    Output(Source.RESULT, fresh.setdefault(view.base, len(fresh)), layout, leaf._mode)
                )
            known[id(leaf)] = Output(Source.EARLIER, len(outputs) - 1)
    return outputs, list(fresh)


def _memory(node: Node) -> Memory:
    assert node.memory is not None
    return node.memory


def _copies_of_uploads(notes: Recorder, results: Sequence[Memory]) -> list[Noted]:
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
