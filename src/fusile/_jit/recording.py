"""One recording of a function, and the warm path through it: from arguments to launches to a result."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile import _trees
from fusile._array.array import Array, Mode, own, window
from fusile._dtypes import DType
from fusile._fusion import writes
from fusile._fusion.boundary import Supply
from fusile._fusion.graph import Node, View, as_view, base_of, lock, stored
from fusile._fusion.layout import Layout, Shape
from fusile._jit import placement
from fusile._runtime import Memory
from fusile._runtime.faults import pass_marks
from fusile._runtime.graphs import graphs_for
from fusile._runtime.launch_list import LaunchList


class Result(NamedTuple):
    """A node that every run makes anew."""

    slot: int
    dtype: DType
    shape: Shape


class Source(enum.Enum):
    RESULT = enum.auto()
    ARGUMENT = enum.auto()
    EARLIER = enum.auto()  #: the same array as an earlier leaf
    CONSTANT = enum.auto()  #: a captured array, or no array


class Output(NamedTuple):
    """One leaf of what the function returns."""

    source: Source
    which: Any  #: an index, or the constant itself
    window: Layout | None = None
    mode: Mode = Mode.WRITABLE


_RESULT, _ARGUMENT, _EARLIER = Source.RESULT, Source.ARGUMENT, Source.EARLIER


class Recording:
    def __init__(
        self,
        launches: LaunchList,
        offsets: list[int],
        supplies: list[Supply],
        changed: list[Node],
        results: list[Result],
        outputs: list[Output],
        structure: _trees.Structure,
    ) -> None:
        """`changed` are the captured nodes that the function writes."""
        self.launches = launches
        self.offsets = offsets
        self._supplies = supplies
        self._changed = changed
        self._results = results
        self._outputs = outputs
        self._structure = structure
        self._graphs = graphs_for(launches)
        self.written = [number for number in range(len(offsets)) if number in launches.written]
        self._captured = frozenset(launches.held)

    def replay(self, arrays: Sequence[Array], memories: list[Memory], offsets: list[int]) -> Any:
        return self.build(arrays, self.run(arrays, memories, offsets)[1])

    def is_apart(self, memories: list[Memory]) -> bool:
        """A quick way to see that nothing which is written is shared. Otherwise ask for the `pins`."""
        return not (self.written or self._changed) or len(set(memories) - self._captured) == len(memories)

    def pins(self, arrays: Sequence[Array], memories: list[Memory]) -> placement.Pins:
        written = {node.memory for node in self._changed} | {memories[number] for number in self.written}
        return placement.pins_for(arrays, memories, self.offsets, self._captured, written)

    def run(
        self, arrays: Sequence[Array], memories: list[Memory], offsets: list[int], keep: Collection[int] = ()
    ) -> tuple[list[Any], list[Array]]:
        """Launches. Gives the table of slots, with the temporaries in `keep`, and the arrays that are new."""
        with lock:
            # A write to all of an argument leaves the fault of any memory that lies beyond it.
            marked = []
            for number in self.written:
                memory = writes.writable(base_of(arrays[number]._value))
                if memory.mark is not None and memory.nbytes > self.launches.sizes[number]:
                    marked.append((memory, memory.mark))
            for node in self._changed:
                writes.writable(node)
            copies: dict[int, View] = {}
            if offsets != self.offsets:
                memories = memories.copy()
                for number, offset in enumerate(self.offsets):
                    if offset != offsets[number]:
                        copies[number] = placement.shifted(arrays[number], offset)
                        memories[number] = writes.writable(copies[number].base)
            for table, takers in self._supplies:
                words = np.array([word for take in takers for word in take()], np.uint64)
                memories = [*memories, table.engine.upload(words)]

            memories = self.launches.table(memories)
            if keep or self._graphs is None or not self._graphs.run(memories):
                self.launches.run(memories, keep)
            for memory, mark in marked:
                pass_marks([memory], [memory], [mark])
            for number, copy in copies.items():
                if number in self.written:
                    writes.write(as_view(arrays[number]._value), copy)
        return memories, [own(stored(memories[slot], dtype, shape)) for slot, dtype, shape in self._results]

    def build(self, arrays: Sequence[Array], owners: Sequence[Array]) -> Any:
        leaves: list[Any] = []
        for source, which, layout, mode in self._outputs:
            if source is _RESULT:
                leaf, shift = owners[which], 0
                if layout is None:
                    leaf._mode = mode
            elif source is _ARGUMENT:
                leaf = arrays[which]
                shift = placement.offset_of(leaf) - self.offsets[which]
            else:
                leaf = leaves[which] if source is _EARLIER else which
            if layout is not None:
                shape, strides, offset = layout
                leaf = window(leaf, shape, strides, offset + shift, mode)
            leaves.append(leaf)
        return self._structure.build(leaves)
