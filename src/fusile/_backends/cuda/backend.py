"""The CUDA back end. A handle is a device pointer.

It works in the device's primary context, which other libraries share. The current context belongs to the OS
thread and tells them which device to use, so every call to the driver is in a block that borrows it.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
from cuda.bindings import driver

from fusile import _native
from fusile._backends.cuda import blas, graphs
from fusile._backends.cuda.driver import call, error
from fusile._backends.cuda.fourier import Fourier
from fusile._backends.cuda.nccl import Nccl
from fusile._backends.cuda.networks import Networks
from fusile._backends.cuda.reservations import CudaReservations, access_for
from fusile._backends.cuda.scratch import Scratch
from fusile._backends.cuda.solver import Solver, is_brief
from fusile._backends.cuda.toolchain import CudaToolchain
from fusile._integers import power_below
from fusile._runtime.protocol import (
    Action,
    Attention,
    Bytes,
    Convolution,
    DeviceType,
    Gemm,
    Lapack,
    Limits,
    Loaded,
    Routine,
    RoutineSpec,
    Transform,
    Turn,
)

NON_BLOCKING = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
#: Without blocking synchronization, a thread that waits for the event spins.
SLEEPING = int(driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC | driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
RESERVED = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
ADDS_WAITS = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES

TRIM_STEP_BYTES = 1 << 30

#: The largest cluster that a kernel may have without asking.
PORTABLE_CLUSTER = 8
#: A GPU with this many has room for that cluster. It is spared the question, which takes 80 ms.
AMPLE_MULTIPROCESSORS = 100
EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


class CudaBackend:
    queue_depth = 384  # the driver blocks at about 1,000 commands, and an operation can be two
    host_memory = allocates_lazily = False
    loads_when_idle = True
    calls_later = False
    survives_fork = False
    dlpack_type = DeviceType.CUDA

    def __init__(self, index: int) -> None:
        call(driver.cuInit, 0)
        device = self._device = call(driver.cuDeviceGet, index)
        self._context_handle = call(driver.cuDevicePrimaryCtxRetain, device)
        self.context = _native.CudaContext(int(self._context_handle), index == 0)

        attribute = self._attribute
        memory_bytes = call(driver.cuDeviceTotalMem, device)
        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.limits = Limits(
            simt=True,
            gpu=True,
            cores=attribute("MULTIPROCESSOR_COUNT"),
            warp=attribute("WARP_SIZE"),
            group_size=attribute("MAX_THREADS_PER_BLOCK"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
            argument_bytes=_native.MAX_ARGUMENT_BYTES,
            allocation_bytes=memory_bytes,
            memory_bytes=memory_bytes,
            float64=True,
            cluster=self._largest_cluster() if attribute("CLUSTER_LAUNCH") else 1,
            half_row_multiple=8,
            tensor_cores=major >= 8,
            square_products=(major, minor) == (9, 0),
            early_starts=major >= 9,
        )
        self._architecture = 10 * major + minor
        self._toolchain: CudaToolchain | None = None
        self._repeater: graphs.Repeater | None = None
        self._loading = threading.Lock()
        self._blas = blas.Blas()
        self._peer_copies: dict[CudaBackend, Callable[[CudaQueue, int, int, int], None]] = {}

        # Unlike cuMemFree, a pool frees without waiting for the device. Its stream never has any work.
        with self.context:
            self._pool = _new_pool(index) if attribute("MEMORY_POOLS_SUPPORTED") else None
            if self._pool is not None:  # or that stream could be made to wait for a queue that has freed
                call(driver.cuMemPoolSetAttribute, self._pool, ADDS_WAITS, 0)
            self._pool_stream = call(driver.cuStreamCreate, NON_BLOCKING)
            can_reserve = self._pool is not None and attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED")
            self.reservations = (
                CudaReservations(self.context, index, self._scratch_bytes) if can_reserve else None
            )
        self._index = index
        self.graph_maker = self.foreign_streams = self

    def _attribute(self, name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call(driver.cuDeviceGetAttribute, key, self._device)

    def _largest_cluster(self) -> int:
        """A small slice of a GPU holds fewer groups at once. The driver says how many for a given kernel."""
        if self._attribute("MULTIPROCESSOR_COUNT") >= AMPLE_MULTIPROCESSORS:
            return PORTABLE_CLUSTER
        shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        configuration = driver.CUlaunchConfig()
        configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = PORTABLE_CLUSTER, 1, 1
        configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = 1024, 1, 1
        with self.context:
            module = call(driver.cuModuleLoadData, EMPTY_KERNEL)
            try:
                kernel = call(driver.cuModuleGetFunction, module, b"empty")
                # With all the shared memory that a group can have, no two groups share one.
                allowance = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call(driver.cuFuncSetAttribute, kernel, allowance, shared_bytes)
                configuration.sharedMemBytes = shared_bytes
                largest = call(driver.cuOccupancyMaxPotentialClusterSize, kernel, configuration)
            finally:
                driver.cuModuleUnload(module)
        return power_below(min(largest, PORTABLE_CLUSTER))

    def versions(self) -> dict[str, str]:
        import cuda.bindings

        version = call(driver.cuDriverGetVersion)
        return {
            "driver for CUDA": f"{version // 1000}.{version % 1000 // 10}",
            "target": f"sm_{self._architecture}",
            "cuda-bindings": cuda.bindings.__version__,
            "NVRTC": self.toolchain().version,
            "cuBLAS": blas.version(),
        }

    def toolchain(self) -> CudaToolchain:
        with self._loading:
            if self._toolchain is None:
                self._toolchain = CudaToolchain(self._architecture, self.context)
            return self._toolchain

    def unload(self, code: Loaded, queues: Sequence[CudaQueue]) -> None:
        graphs.destroy_dropped()
        for queue in queues:
            queue.forget_runs(code.address)
        with self.context:
            call(driver.cuModuleUnload, code.owner)

    @cached_property
    def fourier(self) -> Fourier:
        return Fourier()

    @cached_property
    def networks(self) -> Networks:
        return Networks(self._architecture)

    @cached_property
    def scratch(self) -> Scratch:
        pool = None if self._pool is None else _new_pool(self._index)
        return Scratch(pool, kept_bytes=self.limits.memory_bytes // 64)

    def routine(self, spec: RoutineSpec) -> Routine | None:
        if isinstance(spec, Attention | Convolution):
            return self.networks.routine(spec)
        if isinstance(spec, Transform):
            return self.fourier.routine(spec)
        if isinstance(spec, Lapack):
            return Routine(
                f"linalg.{spec.name}", partial(_factorize, spec), spec, is_brief(spec), blocks=True
            )
        return self._blas.routine(spec) if isinstance(spec, Gemm) and spec.dtype in blas.DATA_TYPES else None

    def carrier(self, rank: int, size: int, share: Callable[[bytes], bytes]) -> Nccl:
        return Nccl(self.context, rank, size, share)

    def peer_copy(self, target: object) -> Callable[[CudaQueue, int, int, int], None] | None:
        if not isinstance(target, CudaBackend):
            return None
        if target not in self._peer_copies:
            self._open_to(target)
            target._open_to(self)
            self._peer_copies[target] = partial(self._copy_to, target)
        return self._peer_copies[target]

    def _open_to(self, peer: CudaBackend) -> None:
        """Lets the peer reach this memory. Where that fails, the driver stages its copies on the host."""
        if peer._index == self._index or not call(driver.cuDeviceCanAccessPeer, peer._device, self._device):
            return
        with peer.context:
            driver.cuCtxEnablePeerAccess(self._context_handle, 0)
            if self._pool is not None:
                driver.cuMemPoolSetAccess(self._pool, [access_for(peer._index)], 1)

    def _copy_to(self, peer: CudaBackend, queue: CudaQueue, target: int, source: int, nbytes: int) -> None:
        theirs, ours = peer._context_handle, self._context_handle
        with self.context:
            call(driver.cuMemcpyPeerAsync, target, theirs, source, ours, nbytes, queue.stream)

    def new_queue(self) -> CudaQueue:
        with self.context:
            return CudaQueue(self, call(driver.cuStreamCreate, NON_BLOCKING))

    def allocate(self, nbytes: int, queue: CudaQueue | None = None) -> tuple[int, int]:
        with self.context:
            if self._pool is None:
                pointer = int(call(driver.cuMemAlloc, nbytes))
            elif queue is not None:
                pointer = int(call(driver.cuMemAllocFromPoolAsync, nbytes, self._pool, queue.stream))
            else:
                pointer = int(call(driver.cuMemAllocFromPoolAsync, nbytes, self._pool, self._pool_stream))
                call(driver.cuStreamSynchronize, self._pool_stream)  # now every stream may use it
        if self.reservations:
            self.reservations.wanted[pointer] = nbytes
        return pointer, pointer

    def reachable_bytes(self) -> int:
        if self._pool is None:
            return self.limits.memory_bytes
        # In this order, memory that another thread is freeing or mapping is never missed.
        mapped = self.reservations.on_device if self.reservations else {}
        before = mapped.copy()
        with self.context:
            pooled = _bytes_in(self._pool) + self._scratch_bytes()
            status, free, _ = driver.cuMemGetInfo()
        if status:
            raise error("cuMemGetInfo", int(status))
        return pooled + free + sum((before | mapped).values())

    def _scratch_bytes(self) -> int:
        with self.context:
            return _bytes_in(self.scratch.pool) if "scratch" in vars(self) else 0

    def adopt(self, address: int, nbytes: int) -> int:
        return address

    def free(self, handles: list[int], queue: CudaQueue | None = None) -> None:
        if self.reservations:
            for pointer in handles:
                self.reservations.wanted.pop(pointer, None)
        with self.context:
            if self._pool is None:
                if queue is not None:
                    call(driver.cuStreamSynchronize, queue.stream)
                for pointer in handles:
                    call(driver.cuMemFree, pointer)
            elif queue is not None:
                for pointer in handles:
                    call(driver.cuMemFreeAsync, pointer, queue.stream)
            else:
                for pointer in handles:
                    if self.reservations and pointer in self.reservations.blocks:
                        self.reservations.free(pointer)
                    else:
                        call(driver.cuMemFreeAsync, pointer, self._pool_stream)
                call(driver.cuStreamSynchronize, self._pool_stream)
                _trim(self._pool)
            if "scratch" in vars(self):
                self.scratch.trim()

    def follow_stream(self, queue: CudaQueue, stream: int) -> None:
        queue.order(stream, queue.stream)

    def precede_stream(self, queue: CudaQueue, stream: int) -> None:
        queue.order(queue.stream, stream)

    def device_holding(self, address: int) -> int:
        with self.context:
            ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            return int(call(driver.cuPointerGetAttribute, ordinal, address))

    def wait_for_foreign_work(self, stream: int | None) -> None:
        """Waits for what is queued on a stream or, since that may be gone by now, in the whole context.

        An event on the whole context, or synchronizing it, would ruin any graph that is being captured.
        Freeing plain memory waits for the same work and is allowed then, but holds up other threads'
        launches.
        """
        with self.context:
            if stream is None:
                call(driver.cuMemFree, call(driver.cuMemAlloc, 1))
                return
            # If an event on this stream would ruin a capture, this call raises first, and does no harm.
            call(driver.cuStreamIsCapturing, stream)
            event = call(driver.cuEventCreate, SLEEPING)
            try:
                call(driver.cuEventRecord, event, stream)
                call(driver.cuEventSynchronize, event)
            finally:
                driver.cuEventDestroy(event)

    def pin(self, nbytes: int) -> Bytes:
        with self.context:
            address = int(call(driver.cuMemHostAlloc, nbytes, 0))
            buffer = (ctypes.c_uint8 * nbytes).from_address(address)
            weakref.finalize(buffer, self._unpin, address).atexit = False
            return np.asarray(buffer)

    def _unpin(self, address: int) -> None:
        # A finalizer has nobody to tell of an error, and a lost context has freed the memory anyway.
        with self.context:
            driver.cuMemFreeHost(address)

    def capture(
        self, queue: CudaQueue, first: Action, turns: Sequence[Turn], actions: Sequence[Action]
    ) -> graphs.CudaGraph:
        with self.context:
            return graphs.capture(self.context, queue.branches, first, turns, actions)

    def repeater(self) -> graphs.Repeater:
        if self._repeater is None:
            self._repeater = graphs.Repeater(self.context, self.toolchain())
        return self._repeater

    def copy(self, queue: CudaQueue, target: int, source: int, nbytes: int) -> None:
        with self.context:
            call(driver.cuMemcpyDtoDAsync, target, source, nbytes, queue.stream)

    def clear(self, queue: CudaQueue, address: int, nbytes: int) -> None:
        call(driver.cuMemsetD8Async, address, 0, nbytes, queue.stream)

    def seconds_between(self, start: _native.CudaEvent, end: _native.CudaEvent) -> float:
        with self.context:
            return call(driver.cuEventElapsedTime, start.handle, end.handle) / 1000


def _factorize(spec: Lapack, queue: CudaQueue, *addresses: int) -> None:
    getattr(queue.solver, spec.name)(spec.dtype, spec.batch, *spec.sizes, *addresses)


def _new_pool(index: int) -> Any:
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    return call(driver.cuMemPoolCreate, properties)


def _bytes_in(pool: Any) -> int:
    return int(call(driver.cuMemPoolGetAttribute, pool, RESERVED))


def _trim(pool: Any) -> None:
    """In steps, so that other threads' calls of the driver get their turn."""
    held = _bytes_in(pool)
    while held > TRIM_STEP_BYTES:
        call(driver.cuMemPoolTrimTo, pool, held - TRIM_STEP_BYTES)
        before, held = held, _bytes_in(pool)
        if held >= before:
            break
    call(driver.cuMemPoolTrimTo, pool, 0)


class CudaQueue(_native.CudaQueue):
    def __init__(self, backend: CudaBackend, handle: Any) -> None:
        super().__init__(backend.context, int(handle))
        self.context = backend.context
        self._backend = backend

    def call(self, function: Callable[[], None], brief: bool) -> None:
        with self.context:
            function()

    @cached_property
    def solver(self) -> Solver:
        return Solver(self.stream, self._backend.scratch)

    def reserve_workspace(self) -> None:
        """cuBLAS's scratch memory. One for each stream lets products overlap, and repeat bit for bit."""
        if not self.workspace:
            self.workspace_bytes = 32 << 20 if self._backend.limits.memory_bytes > 64 << 30 else 4 << 20
            self.workspace = self._backend.allocate(self.workspace_bytes)[1]

    def borrow(self, nbytes: int) -> AbstractContextManager[int]:
        """Scratch memory for one call of a library. That of cuBLAS is free between its calls."""
        self.reserve_workspace()
        if nbytes <= self.workspace_bytes:
            return nullcontext(self.workspace)
        return self._backend.scratch.borrow(self.stream, nbytes)

    @cached_property
    def branches(self) -> list[CudaQueue]:
        """Two streams to capture this queue's graphs on. Only the second needs a workspace of its own."""
        main, side = self._backend.new_queue(), self._backend.new_queue()
        self.reserve_workspace()
        main.workspace, main.workspace_bytes = self.workspace, self.workspace_bytes
        return [main, side]

    def order(self, earlier: int, later: int) -> None:
        """Makes one stream wait for what another holds now. Either may be a foreign one."""
        with self.context:
            event = self.record(earlier)
            call(driver.cuStreamWaitEvent, later, event.handle, 0)

    def follow(self, other: CudaQueue, event: _native.CudaEvent) -> None:
        with self.context:
            call(driver.cuStreamWaitEvent, self.stream, event.handle, 0)

    def error(self, call: str, status: int) -> Exception:
        return blas.error(status) if call.startswith("cublas") else error(call, status)
