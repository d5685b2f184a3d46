"""Blocks that get their addresses at once and their memory later, through the driver's virtual memory."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from fusile._backends.cuda.driver import call
from fusile._native import CudaContext

#: A block is backed piece by piece, so that only what the device lacks has to come from the host.
PIECE_BYTES = 256 << 20
#: A pool gives memory back in chunks of this size, and only those in which no block lies.
CHUNK_BYTES = 32 << 20

DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
HOST = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA


def access_for(index: int) -> Any:
    """The right of a device to read and write."""
    access = driver.CUmemAccessDesc()
    access.location.type, access.location.id = DEVICE, index
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


def _memory_at(kind: Any, index: int) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = kind, index
    return properties


class CudaReservations:
    def __init__(self, context: CudaContext, index: int, scratch_bytes: Callable[[], int]) -> None:
        self._context, self._access, self._scratch_bytes = context, access_for(index), scratch_bytes
        self._device_memory, self._host_memory = _memory_at(DEVICE, index), _memory_at(HOST, 0)
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.page_bytes: int = call(driver.cuMemGetAllocationGranularity, self._device_memory, smallest)
        self.blocks: dict[int, int] = {}  #: the size of each, by its address
        self.wanted: dict[int, int] = {}  #: the same for the pool's blocks too, until they are given up
        self.on_device: dict[int, int] = {}  #: how much of the device's memory each has

    def give_up(self, handles: list[int]) -> int:
        for handle in handles:
            self.wanted.pop(handle, None)
        starts, sizes = np.array(sorted(self.wanted.copy().items()), np.int64).reshape(-1, 2).T
        gaps = np.diff(starts) - sizes[:-1]
        margins = np.minimum(gaps, 2 * CHUNK_BYTES).sum() + 2 * CHUNK_BYTES
        return int(sizes.sum() + margins) + self._scratch_bytes()

    def reserve(self, nbytes: int) -> tuple[int, int]:
        with self._context:
            address = int(call(driver.cuMemAddressReserve, nbytes, 0, 0, 0))
        self.blocks[address] = self.wanted[address] = nbytes
        return address, address

    def back(self, handle: int) -> None:
        size, on_host = self.blocks[handle], 0
        with self._context:
            for offset in range(0, size, PIECE_BYTES):
                nbytes = min(PIECE_BYTES, size - offset)
                self.on_device[handle] = offset - on_host + nbytes  # first, so that it is never missed
                try:
                    piece = call(driver.cuMemCreate, nbytes, self._device_memory, 0)
                except MemoryError:  # it is too late to refuse, since launches have been given the addresses
                    piece = call(driver.cuMemCreate, nbytes, self._host_memory, 0)
                    on_host += nbytes
                    self.on_device[handle] -= nbytes
                call(driver.cuMemMap, handle + offset, nbytes, 0, piece, 0)
                call(driver.cuMemRelease, piece)  # the mapping keeps it
            call(driver.cuMemSetAccess, handle, size, [self._access], 1)
        if on_host:
            logging.getLogger("fusile").warning(
                "The GPU has less memory left than expected, so %d MiB of an array are in the host's, "
                "which is slow. fs.reclaim() frees them once the array is gone.",
                on_host >> 20,
            )

    def free(self, handle: int) -> None:
        """For a block that is idle. The context is current."""
        size = self.blocks[handle]
        for offset in range(0, size, PIECE_BYTES):
            call(driver.cuMemUnmap, handle + offset, min(PIECE_BYTES, size - offset))
        del self.blocks[handle], self.on_device[handle]
        call(driver.cuMemAddressFree, handle, size)
