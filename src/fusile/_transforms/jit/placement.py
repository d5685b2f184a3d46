"""Where a recording's inputs lie in memory, which their guards leave out.

The launches were recorded for certain offsets, and with certain inputs in one memory. Memory that is only
read may be shared without the recording knowing, and an input at another offset can be copied to the recorded
one. Where neither will do, the call takes a recording of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fusile._core.array import Array, Mode, own, window
from fusile._fusion import writes
from fusile._fusion.graph import View, as_view, stored
from fusile._fusion.layout import span
from fusile._native import any_overlap
from fusile._runtime import Memory

#: More than this is neither copied in and out again, nor allocated just to reach an offset.
LARGE_BYTES = 1 << 20


class Placement:
    """The first inputs each had a memory of their own, and the rest were in one of those."""

    def __init__(self, arrays: Sequence[Array], memories: list[Memory], written: set[Memory]) -> None:
        firsts = {memory: number for number, memory in enumerate(dict.fromkeys(memories))}
        self.offsets = [offset_of(x) for x in arrays]
        self.sizes = [memory.nbytes for memory in memories]
        self.distinct = len(firsts)
        self.written = [number for memory, number in firsts.items() if memory in written]
        self._sharers = [(n, firsts[memories[n]]) for n in range(len(firsts), len(memories))]
        self._shared = {number for pair in self._sharers for number in pair}
        #: A kernel that was planned for part of a memory may rely on the size of the whole.
        self._parts = [n for n, x in enumerate(arrays) if _span_bytes(x) < self.sizes[n]]

    def moved(self, memories: list[Memory], offsets: list[int]) -> list[int] | None:
        """The inputs that do not lie as recorded, or None if they do not share memory as recorded."""
        for number, first in self._sharers:
            if memories[number] is not memories[first]:
                return None
        if self.written and len(set(memories)) < self.distinct:
            sharers = Counter(memories[: self.distinct])
            if any(sharers[memories[number]] > 1 for number in self.written):
                return None
        if self.written and any_overlap([memories[number] for number in self.written], memories):
            return None  # steps are ordered by the memories that they name
        moved = [n for n in self._parts if memories[n].nbytes < self.sizes[n]] if self._parts else []
        if offsets != self.offsets:
            moved += [n for n, offset in enumerate(offsets) if offset != self.offsets[n] and n not in moved]
        return moved

    def can_copy(self, number: int, x: Array) -> bool:
        if number in self._shared or (number in self.written and x.nbytes > LARGE_BYTES):
            return False
        return self.sizes[number] <= max(LARGE_BYTES, 2 * _span_bytes(x))

    def copy(self, number: int, x: Array) -> View:
        """A copy of `x` that lies as the recorded input did."""
        view, offset = as_view(x._value), self.offsets[number]
        node = stored(view.engine.allocate(self.sizes[number]), x.dtype, (self.sizes[number] // x.itemsize,))
        copy = View(node, view.shape, view.strides, offset)
        if x._mode is Mode.WRITABLE:
            writes.write(copy, view)
        else:  # its elements may overlap
            low, high = _span(x, offset)
            run = (high + 1 - low,)
            writes.write(View(node, run, (1,), low), View(view.base, run, (1,), low + view.offset - offset))
        return copy

    def slices(self, arrays: Sequence[Array], memories: list[Memory]) -> list[Array]:
        """The inputs that are parts of a larger memory, and could as well be copies."""
        sharers = Counter(memories)
        written = {memories[n] for n, first in self._sharers if first in self.written}
        written |= {memories[number] for number in self.written}
        return [
            x
            for x, memory in zip(arrays, memories, strict=True)
            if _span_bytes(x) < memory.nbytes
            and (memory not in written or (sharers[memory] == 1 and x.nbytes <= LARGE_BYTES))
        ]


def stand_in(x: Array) -> Array:
    """An array like `x` at the start of a memory of its own, with no contents."""
    view, nbytes = as_view(x._value), _span_bytes(x)
    node = stored(view.engine.allocate(nbytes), x.dtype, (nbytes // x.itemsize,))
    node.exposed = view.base.exposed
    return window(own(node), view.shape, view.strides, -_span(x, 0)[0], x._mode)


def offset_of(x: Array) -> int:
    return x._value.offset if isinstance(x._value, View) and x.size else 0


def _span(x: Array, offset: int) -> tuple[int, int]:
    view = as_view(x._value)
    return span(view.shape, view.strides, offset) if x.size else (0, -1)


def _span_bytes(x: Array) -> int:
    low, high = _span(x, 0)
    return (high + 1 - low) * x.itemsize
