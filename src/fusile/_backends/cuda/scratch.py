"""Workspace for libraries, whose size is known only once a call is under way.

It is taken and given back in the order of the stream, so neither step waits for the device.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from fusile._backends.cuda.driver import call


class Scratch:
    def __init__(self, pool: Any, kept_bytes: int) -> None:
        self.pool = pool
        if pool is not None:
            threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(kept_bytes))

    @contextmanager
    def borrow(self, stream: int, nbytes: int) -> Iterator[int]:
        """The address of memory for the work that is put on `stream` within the block."""
        nbytes = max(nbytes, 1)
        if self.pool is None:
            pointer = call(driver.cuMemAlloc, nbytes)
        else:
            pointer = call(driver.cuMemAllocFromPoolAsync, nbytes, self.pool, stream)
        try:
            yield int(pointer)
        finally:
            if self.pool is None:
                call(driver.cuStreamSynchronize, stream)
                call(driver.cuMemFree, pointer)
            else:
                call(driver.cuMemFreeAsync, pointer, stream)

    def trim(self) -> None:
        if self.pool is not None:
            call(driver.cuMemPoolTrimTo, self.pool, 0)
