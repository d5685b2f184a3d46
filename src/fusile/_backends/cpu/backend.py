"""The CPU back end. A handle is a NumPy array of bytes, and an event is a count of commands."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np

from fusile import _dtypes as dt
from fusile import _native
from fusile._backends.cpu import blas
from fusile._compiler.llvm import MAX_GROUP
from fusile._errors import DeviceError
from fusile._runtime.protocol import (
    BRIEF_PRODUCT,
    Bytes,
    DeviceType,
    Gemm,
    HostFunction,
    Limits,
    Loaded,
    Routine,
    RoutineSpec,
    Toolchain,
)
from fusile._runtime.workers import Workers

ALIGNMENT = 64

#: A library call uses every core. Several at once spin against each other, and all take far longer.
_library_turn = threading.Lock()


class CpuBackend:
    queue_depth = 4096
    host_memory = allocates_lazily = True
    loads_when_idle = False
    graph_maker = foreign_streams = reservations = None
    calls_later = True
    survives_fork = True
    dlpack_type = DeviceType.CPU

    def __init__(self, threads: int, memory_bytes: int, vector_bytes: int) -> None:
        self.limits = Limits(
            simt=False,
            gpu=False,
            cores=threads,
            warp=0,
            group_size=MAX_GROUP,
            shared_bytes=1 << 20,
            argument_bytes=_native.MAX_ARGUMENT_BYTES,
            allocation_bytes=memory_bytes,
            memory_bytes=memory_bytes,
            float64=True,
            vector_bytes=vector_bytes,
        )

    def versions(self) -> dict[str, str]:
        import llvmlite.binding

        llvm = ".".join(map(str, llvmlite.binding.llvm_version_info))
        return {"llvmlite": llvmlite.__version__, "LLVM": llvm}

    def toolchain(self) -> Toolchain:
        return _toolchain()

    def unload(self, code: Loaded, queues: Sequence[CpuQueue]) -> None:
        code.owner.close()

    def routine(self, spec: RoutineSpec) -> Routine | None:
        if isinstance(spec, HostFunction):
            return Routine(spec.name, partial(_call_on_arrays, spec), brief=spec.work <= BRIEF_PRODUCT)
        if not isinstance(spec, Gemm) or spec.dtype not in (dt.float32, dt.float64, *dt.COMPLEX):
            return None
        return blas.routine(spec, self.limits.cores)

    def carrier(self, rank: int, size: int, share: Callable[[bytes], bytes]) -> None:
        return None

    def peer_copy(self, target: object) -> None:
        return None

    def new_queue(self) -> CpuQueue:
        return CpuQueue(self.limits.cores)

    def allocate(self, nbytes: int, queue: CpuQueue | None = None) -> tuple[Bytes, int]:
        # NumPy asks for huge pages for a large array.
        padded = np.empty(nbytes + ALIGNMENT, np.uint8)
        address = padded.ctypes.data
        skip = -address % ALIGNMENT
        return padded[skip : skip + nbytes], address + skip

    def reachable_bytes(self) -> int:
        return self.limits.memory_bytes

    def adopt(self, address: int, nbytes: int) -> Bytes:
        return np.asarray((ctypes.c_uint8 * nbytes).from_address(address))

    def free(self, handles: list[Bytes], queue: CpuQueue | None = None) -> None:
        if queue is None:
            handles.clear()
        else:
            queue.call(handles.clear, brief=True)

    def pin(self, nbytes: int) -> Bytes:
        return np.empty(nbytes, np.uint8)

    def seconds_between(self, start: ctypes.c_double, end: ctypes.c_double) -> float:
        return end.value - start.value


def _call_on_arrays(spec: HostFunction, queue: CpuQueue, *handles: Bytes) -> None:
    arrays = [
        np.ndarray(shape, dtype, handle, offset * dtype.itemsize, [step * dtype.itemsize for step in strides])
        for handle, (dtype, (shape, strides, offset)) in zip(handles, spec.layouts, strict=True)
    ]
    with nullcontext() if spec.work <= BRIEF_PRODUCT else _library_turn, np.errstate(all="ignore"):
        spec.function(*arrays, *spec.options)


@cache
def _toolchain() -> Toolchain:
    # llvmlite would hold the GIL while it opens its large library.
    import llvmlite

    for library in Path(llvmlite.__file__).parent.glob("binding/libllvmlite.*"):
        blas.preload(str(library))
    from fusile._backends.cpu import toolchain

    return toolchain


class CpuQueue(_native.CpuQueue):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._caller = Workers("library", 1)

    def upload(self, handle: Bytes, host: Bytes) -> None:
        self.copy(handle, host)

    def download(self, handle: Bytes, offset: int, host: Bytes) -> None:
        self.copy(host, handle[offset:])

    def call(self, function: Callable[[], None], brief: bool) -> None:
        earlier = self.pushed
        if brief and self.poll(earlier, 0):
            function()
            return

        # The pool's threads run no Python. They hold the queue while an ordinary thread does.
        def run_in_turn() -> None:
            while not self.poll(earlier, 0.05):
                if Workers.stopped:
                    return
            try:
                function()
            finally:
                self.release()

        self._caller.submit(run_in_turn)
        self.hold()

    def record(self) -> int:
        return self.pushed

    def stamp(self) -> ctypes.c_double:
        time = ctypes.c_double()
        self.write_time(ctypes.addressof(time))
        return time

    def error(self, call: str, status: int) -> Exception:
        return DeviceError(f"{call} failed with status {status}")
