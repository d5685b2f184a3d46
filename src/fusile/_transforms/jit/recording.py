"""One recording of a function, and the warm path through it: from inputs to launches to a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile._core import mirrors
from fusile._core import taping as autodiff
from fusile._core.array import Array
from fusile._fusion import writes
from fusile._fusion.boundary import Generator
from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import View, as_view, base_of, lock
from fusile._native import locate, pick
from fusile._primitives.write import refresh_mirrors
from fusile._runtime import Memory, wait
from fusile._runtime.faults import pass_marks
from fusile._runtime.interrupts import uninterrupted
from fusile._runtime.transfers import count_later
from fusile._transforms.jit.boundary import Supply
from fusile._transforms.jit.graphs import Graphs
from fusile._transforms.jit.launch_list import LaunchList
from fusile._transforms.jit.outputs import Outputs
from fusile._transforms.jit.placement import Placement

#: What a replay gives if its inputs lie so that it cannot run.
MISFIT: Any = object()
#: What a run gives if the function must run plain instead, as when `linalg` has failed and it may catch that.
FAILED: Any = object()


@dataclass(slots=True, eq=False)
class Recording:
    """Its methods take the values that its guards have fetched, of which the launches use the `inputs`."""

    launches: LaunchList
    graphs: Graphs | None
    inputs: list[int]
    placement: Placement
    supplies: list[Supply]
    outputs: Outputs
    assumes_success: bool
    counted: list[Generator]  #: the last results are the numbers of draws that loops have made from these

    @uninterrupted
    def replay(self, values: list[Any], originals: list[Any]) -> Any:
        """`originals` are the values with the caller's own in place of uploads."""
        inputs, placement, launches = self.inputs, self.placement, self.launches
        memories, offsets = locate(values, inputs) or self._evaluated(values)
        moved = placement.moved(memories, offsets)
        if moved is None or (moved and not all(placement.can_copy(n, values[inputs[n]]) for n in moved)):
            return MISFIT
        if autodiff.tapes and autodiff.is_tracked(*pick(values, self.inputs)):  # by another thread
            return MISFIT
        written = [base_of(x._value) for x in self.written(values)] if placement.written else []
        mirrored = written if mirrors.live else ()
        if mirrored and mirrors.followers(mirrored) & {base_of(x._value) for x in pick(values, self.inputs)}:
            return FAILED

        for generator in self.counted:
            generator.catch_up()  # here, since it may wait

        with lock:
            writes.all_writable(written)
            # A write to all of an input leaves the fault of any memory that lies beyond it.
            marked = [
                (memory, memory.mark)
                for number in placement.written
                if (memory := memories[number]).nbytes > launches.sizes[number] and memory.mark is not None
            ]
            copies: dict[int, View] = {}
            for number in moved:
                copies[number] = placement.copy(number, values[inputs[number]])
                memories[number] = writes.writable(copies[number].base)
            memories[placement.distinct :] = fill(self.supplies) if self.supplies else ()

            memories = launches.table(memories)
            if self.graphs is None or not self.graphs.run(memories):
                launches.run(memories)
            for place, generator in enumerate(self.counted, -len(self.counted)):
                generator.owe(count_later(memories[launches.results[place]]))
            for memory, mark in marked:
                pass_marks([memory], [memory], [mark])
            for number, copy in copies.items():
                if number in placement.written:
                    writes.write(as_view(values[inputs[number]]._value), copy)
        for node in mirrored:
            refresh_mirrors(node)
        if self.assumes_success and has_failed(self):
            return FAILED
        return self.outputs.build(originals, pick(memories, launches.results))

    def has_effects(self) -> bool:
        """Whether its launches change an array or a generator, which cannot be taken back."""
        return bool(self.placement.written or self.supplies)

    def written(self, values: list[Any]) -> list[Array]:
        return pick(values, pick(self.inputs, self.placement.written))

    def slices(self, values: list[Any]) -> list[Array]:
        """The inputs that a recording made for small copies of them would serve at any offset."""
        return self.placement.slices(pick(values, self.inputs), self._evaluated(values)[0])

    def _evaluated(self, values: list[Any]) -> tuple[list[Memory], list[int]]:
        evaluate([base_of(x._value) for x in pick(values, self.inputs)])
        found = locate(values, self.inputs)
        assert found is not None
        return found


def has_failed(recording: Recording | None) -> bool:
    """Waits for a run of `linalg`'s routines. Their error stands if the function cannot be run again."""
    try:
        wait()
    except np.linalg.LinAlgError as error:
        if recording and not recording.has_effects():
            return True
        error.add_note(
            "fs.jit found this after the function had ended, and cannot run one with effects a second time. "
            "To handle the case inside the function, remove fs.jit."
        )
        raise
    return False


def fill(supplies: Sequence[Supply]) -> list[Memory]:
    """Each table with the words of one run."""
    return [
        table.engine.upload(np.array([word for take in takers for word in take()], np.uint64))
        for table, takers in supplies
    ]
