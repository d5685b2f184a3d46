"""Numbers from the host that are new at every run, even of a replayed function: a generator's state."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusile import _dtypes as dt
from fusile._fusion import boundary
from fusile._fusion.graph import Constant, View, stored
from fusile._runtime import Engine, recorder


def supply(
    engine: Engine, take: Callable[[], Sequence[int]], count: int, born: boundary.Boundary | None
) -> list[Constant | View]:
    """The `count` words that `take` gives, as 0-d uint64 operands. Each run calls `take` once.

    `born` is what `boundary.current()` was when the state behind `take` was made. State that is made
    within a recorded function starts over at every call, so its words are constants of the recording.
    """
    recording = boundary.current()
    if recording is None or recording is born:
        return [Constant(word, dt.uint64) for word in take()]
    table = recording.supplies.setdefault(engine, boundary.Supply(recorder.placeholder(engine, 0), []))
    first = table.memory.nbytes // dt.uint64.itemsize
    table.memory.nbytes += count * dt.uint64.itemsize  # type: ignore[misc]
    table.takers.append(take)
    words = stored(table.memory, dt.uint64, (first + count,))
    return [View(words, (), (), first + index) for index in range(count)]
