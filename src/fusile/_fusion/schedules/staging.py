"""Small blocks, such as short rows and little matrices, by way of shared memory.

An item's own accesses to such a block are narrow and scattered. The blocks of a whole group lie end to end,
so the group can move them 16 bytes an item, with all of them in flight at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from fusile._compiler.pointer import ACCESS_BYTES, Pointer
from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import Coordinate, Emitter, Window
from fusile._fusion.nest import Access, Nest
from fusile._fusion.spec import strides_along
from fusile._integers import power_below
from fusile._runtime import Limits

#: What a group may stage, so that eight groups fit on a multiprocessor.
MOST_BYTES = 24 << 10


class Panel(NamedTuple):
    access: int
    size: int  #: in elements
    slack: int = 0  #: it may be shorter by this many, and is then as long as the second axis


def blocks_of(nest: Nest, accesses: Iterable[Access], outer: Sequence[int]) -> tuple[Panel, ...] | None:
    """The block that each access covers at one position along `outer`. None unless they lie end to end."""
    blocks = []
    for access in dict.fromkeys(accesses):
        inner = sorted((stride, dim) for dim, stride in enumerate(access.strides) if dim not in outer)
        size = 1
        for stride, dim in inner:
            if stride and nest.extents[dim] > 1:
                if stride != size:
                    return None
                size *= nest.extents[dim]
        if (
            strides_along(nest, access, outer) != [size]
            or access.offset * access.dtype.itemsize % ACCESS_BYTES
        ):
            return None
        blocks.append(Panel(nest.accesses.index(access), size))
    return tuple(blocks)


def count_for(nest: Nest, blocks: Sequence[Panel], most: int, limits: Limits) -> int:
    """How many positions a group should stage, or 0 if those that fit do not end on a whole access."""
    sizes = [size * nest.accesses[access].dtype.itemsize for access, size, _ in blocks]
    count = power_below(min(most, min(MOST_BYTES, limits.shared_bytes) // sum(sizes)))
    units = [(1 if slack else size) * nest.accesses[access].dtype.itemsize for access, size, slack in blocks]
    return count if count > 1 and all(count * unit % ACCESS_BYTES == 0 for unit in units) else 0


class Stage:
    """The blocks at a group's `count` positions along the first axis. The last group may have fewer."""

    def __init__(self, emitter: Emitter, count: int, loads: Sequence[Panel], stores: Sequence[Panel]) -> None:
        self.emitter = emitter
        self.count = count
        self.first = emitter.builder.position("group_id") * count
        self.loads = {block: self._window(block) for block in loads}
        self.stores = {block: self._window(block) for block in stores}
        emitter.load_windows |= {block.access: window for block, window in self.loads.items()}
        emitter.store_windows |= {block.access: window for block, window in self.stores.items()}

    def _window(self, block: Panel) -> Window:
        emitter = self.emitter
        dtype = emitter.spec.patterns[block.access].dtype
        shared = emitter.builder.shared(dtype, self.count * block.size, "staged")
        return Window(shared, self.first, emitter.extent(1) if block.slack else block.size)

    def fill(self) -> None:
        self._copy(self.loads, inwards=True)
        self.emitter.builder.barrier()

    def flush(self) -> None:
        self.emitter.builder.barrier()
        self._copy(self.stores, inwards=False)

    def _copy(self, windows: dict[Panel, Window], inwards: bool) -> None:
        b, emitter = self.emitter.builder, self.emitter
        item, present = b.position("local_id"), emitter.extent(0) - self.first
        starts = {block: emitter.address(block.access, (Coordinate(self.first),)) for block in windows}

        def move(block: Panel, at: Scalar, width: int) -> Callable[[], None]:
            """Loads, and gives what stores."""
            shared, start = windows[block].copy, starts[block]
            ends: list[tuple[Pointer, Scalar]] = [(emitter.pointer(block.access), start + at), (shared, at)]
            (source, source_at), (target, target_at) = ends if inwards else ends[::-1]
            return partial(target.store, target_at, source.load(source_at, width))

        with b.when(present >= self.count) as whole:
            stores = []
            for block, (shared, _, size) in windows.items():
                width, length = ACCESS_BYTES // shared.dtype.itemsize, self.count * size
                for start in range(0, self.count * block.size, emitter.group * width):
                    at = start + item * width
                    is_ragged = start + emitter.group * width > self.count * (block.size - block.slack)
                    store = move(block, b.minimum(at, length - width) if is_ragged else at, width)
                    stores.append((store, at < length if is_ragged else None))
            for store, inside in stores:
                with b.provided(inside):
                    store()
        with b.otherwise(whole):
            for block, window in windows.items():
                with b.range(item, present * window.size, emitter.group, unroll=1) as at:
                    move(block, at, 1)()
