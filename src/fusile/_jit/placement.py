"""Where arguments lie in memory, which a signature leaves out.

A recording gives each argument memory of its own, at the offset that it first had. Memory that is only read
may be shared without the recording knowing, and an argument at another offset is copied to the recorded
one. Where neither will do, the argument is *pinned*, and that takes a recording of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple, TypeAlias

from fusile._array.array import Array, Mode, own, window
from fusile._fusion import writes
from fusile._fusion.graph import View, as_view, stored
from fusile._fusion.layout import is_contiguous, span
from fusile._runtime import Memory, recorder

#: More than this is neither copied in and out again, nor allocated just to reach an offset.
LARGE_BYTES = 1 << 20


class Pin(NamedTuple):
    memory: int | Memory  #: that of the first argument that shares it, or a captured one
    offset: int


Pins: TypeAlias = tuple[Pin | None, ...]


def offset_of(x: Array) -> int:
    return x._value.offset if isinstance(x._value, View) and x.size else 0


def pins_for(
    arrays: Sequence[Array],
    memories: list[Memory],
    offsets: Sequence[int],
    captured: Set[Memory],
    written: Set[Memory | None],
) -> Pins:
    """`offsets` are the recorded ones, and `written` is all the memory that a replay would write."""
    sharers = Counter(memories)
    pins: list[Pin | None] = []
    for x, memory, offset in zip(arrays, memories, offsets, strict=True):
        if memory not in written:
            pins.append(None)
        elif memory in captured:
            pins.append(Pin(memory, offset_of(x)))
        elif sharers[memory] > 1 or (offset != offset_of(x) and x.nbytes > LARGE_BYTES):
            pins.append(Pin(memories.index(memory), offset_of(x)))
        else:
            pins.append(None)
    return tuple(pins)


def compact_offsets(arrays: Sequence[Array], offsets: Sequence[int]) -> list[int]:
    """The recorded offsets, lowered where an argument's copy would lie far into its memory."""
    compact = []
    for x, offset in zip(arrays, offsets, strict=True):
        unused = _span(x, offset)[0] if offset != offset_of(x) else 0
        compact.append(offset - unused if unused * x.itemsize > max(LARGE_BYTES, x.nbytes) else offset)
    return compact


def stand_ins(arrays: Sequence[Array], offsets: Sequence[int], pins: Pins) -> tuple[list[Array], list[Array]]:
    """What the function is recorded with, and the arrays that own each argument's placeholder."""
    sizes = [_span(x, offset)[1] + 1 for x, offset in zip(arrays, offsets, strict=True)]
    for size, pin in zip(sizes.copy(), pins, strict=True):
        if pin and isinstance(pin.memory, int):
            sizes[pin.memory] = max(sizes[pin.memory], size)

    found: list[Array] = []
    owners: list[Array] = []
    for x, offset, pin, size in zip(arrays, offsets, pins, sizes, strict=True):
        view = as_view(x._value)
        is_whole = not pin and not offset and is_contiguous(view.shape, view.strides)
        memory = recorder.placeholder(view.engine, size * x.itemsize)
        owners.append(own(stored(memory, x.dtype, x.shape if is_whole else (size,))))
        if is_whole:
            owners[-1]._mode = x._mode
            found.append(owners[-1])
        elif pin and not isinstance(pin.memory, int):
            found.append(x)
        else:
            owner = owners[pin.memory if pin else -1]  # type: ignore[index]
            found.append(window(owner, view.shape, view.strides, offset, x._mode))
    return found, owners


def shifted(x: Array, offset: int) -> View:
    """A copy of `x`, with the same strides, at an offset in new memory."""
    view = as_view(x._value)
    low, high = _span(x, offset)
    node = stored(view.engine.allocate((high + 1) * x.itemsize), x.dtype, (high + 1,))
    copy = View(node, view.shape, view.strides, offset)
    if x._mode is Mode.WRITABLE:
        writes.write(copy, view)
    else:  # its elements may overlap
        run = (high + 1 - low,)
        writes.write(View(node, run, (1,), low), View(view.base, run, (1,), low + view.offset - offset))
    return copy


def _span(x: Array, offset: int) -> tuple[int, int]:
    view = as_view(x._value)
    return span(view.shape, view.strides, offset) if x.size else (0, -1)
