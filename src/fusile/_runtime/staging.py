"""Pinned host memory, which copies to and from a GPU can use without blocking."""

from __future__ import annotations

from collections import defaultdict

from fusile._integers import power_above
from fusile._native import SMALLEST_STAGED, PinnedLoan, take_loan
from fusile._runtime.interrupts import uninterrupted
from fusile._runtime.protocol import Backend, Bytes

SLAB_BYTES = 1 << 20
LARGEST_STAGED = 256 << 20
MAX_PINNED_BYTES = 1 << 30


def _staged_size(nbytes: int) -> int:
    return max(power_above(nbytes), SMALLEST_STAGED)


class Staging:
    """Pinning is slow, so its memory is kept until `clear`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.clear()

    def clear(self) -> None:
        self.spares_by_size: defaultdict[int, list[Bytes]] = defaultdict(list)
        self.pinned_bytes = 0

    def has_spare(self, nbytes: int) -> bool:
        return bool(self.spares_by_size.get(_staged_size(nbytes)))

    @uninterrupted
    def take(self, nbytes: int, *, grow: bool) -> PinnedLoan | None:
        size = _staged_size(nbytes)
        spares = self.spares_by_size[size]
        if loan := take_loan(spares, nbytes):
            return loan
        slab_bytes = max(size, SLAB_BYTES)
        if not grow or size > LARGEST_STAGED or self.pinned_bytes + slab_bytes > MAX_PINNED_BYTES:
            return None
        try:
            pieces = self._backend.pin(slab_bytes).reshape(-1, size)
        except MemoryError:
            return None
        self.pinned_bytes += slab_bytes
        spares.extend(pieces)
        return take_loan(spares, nbytes)
