"""The OpenCL back end. A handle is a pyopencl buffer."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from fusile import _native
from fusile._compiler import c
from fusile._compiler.c_dialects import RESIDENT_COMMENT
from fusile._errors import CompileError, DeviceError, OutOfMemoryError
from fusile._runtime.protocol import Bytes, DeviceType, Limits, Loaded, Outline, RoutineSpec

if TYPE_CHECKING:
    from fusile._compiler.ir import Kernel

OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
WIDE_ATOMICS = {"cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics"}

#: The largest group that the library's own kernels take on a device with no warps.
USUAL_GROUP = 256

#: It keeps 256 numbers in registers across a barrier.
GREEDY_KERNEL = """
__kernel void greedy(__global volatile float16 *x) {
    float16 kept[16];
    #pragma unroll
    for (int i = 0; i < 16; i++) kept[i] = x[16 * get_global_id(0) + i];
    barrier(CLK_GLOBAL_MEM_FENCE);
    #pragma unroll
    for (int i = 0; i < 16; i++) x[16 * get_global_id(0) + i] = kept[i] + kept[15 - i];
}"""


def _error(call: str, status: int) -> Exception:
    message = f"{call} failed with {cl.status_code.to_string(status, 'status %d')}"
    return OutOfMemoryError(message) if status in OUT_OF_MEMORY else DeviceError(message)


@contextmanager
def _driver_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise _error(error.routine, error.code) from None


class OpenClBackend:
    queue_depth = 256
    host_memory = False
    allocates_lazily = True
    loads_when_idle = False
    graph_maker = foreign_streams = reservations = None
    calls_later = False
    survives_fork = False
    dlpack_type = DeviceType.OPENCL

    def __init__(self, device: Any) -> None:
        with _driver_errors():
            self._device = device
            self._context = cl.Context([device])
            self._mapping_queue = cl.CommandQueue(self._context)
            self._toolchain = OpenClToolchain(self._context, device)
            self.limits = Limits(
                simt=True,
                gpu=bool(device.type & cl.device_type.GPU),
                cores=device.max_compute_units,
                warp=0,
                group_size=self._largest_group(),
                shared_bytes=device.local_mem_size,
                argument_bytes=min(device.max_parameter_size, _native.MAX_ARGUMENT_BYTES),
                allocation_bytes=device.max_mem_alloc_size,
                memory_bytes=device.global_mem_size,
                float64="cl_khr_fp64" in device.extensions.split(),
                atomic_bytes=8 if WIDE_ATOMICS.issubset(device.extensions.split()) else 4,
            )

    def _largest_group(self) -> int:
        """A kernel that needs many registers may be allowed a smaller group than the device's largest.

        That is known only once it is compiled, long after its group was chosen. So the limit is that
        of a kernel that wants more registers than any device has. If that is a usual group, the device's
        figure stands: NVIDIA's driver answers 256 for every kernel, and launches larger groups all the same.
        """
        device = self._device
        most = min(device.max_work_group_size, device.max_work_item_sizes[0])
        allowed = self._toolchain.group_allowed(GREEDY_KERNEL, "greedy")
        return most if allowed >= USUAL_GROUP else min(most, allowed)

    def versions(self) -> dict[str, str]:
        platform = self._device.platform
        return {
            platform.name: platform.version,
            "driver": self._device.driver_version,
            "pyopencl": cl.VERSION_TEXT,
        }

    def toolchain(self) -> OpenClToolchain:
        return self._toolchain

    def unload(self, code: Loaded, queues: Sequence[OpenClQueue]) -> None:
        _loader().clReleaseKernel(code.owner)

    def routine(self, spec: RoutineSpec) -> None:
        return None

    def carrier(self, rank: int, size: int, share: Callable[[bytes], bytes]) -> None:
        return None

    def peer_copy(self, target: object) -> None:
        return None

    def new_queue(self) -> OpenClQueue:
        with _driver_errors():
            queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        # Spinning while a CPU device works would take a core from it.
        return OpenClQueue(queue, spin_seconds=20e-3 if self.limits.gpu else 50e-6)

    def allocate(self, nbytes: int, queue: OpenClQueue | None = None) -> tuple[Any, int]:
        with _driver_errors():
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
        return buffer, buffer.int_ptr

    def reachable_bytes(self) -> int:
        return self.limits.memory_bytes

    def adopt(self, address: int, nbytes: int) -> Any:
        raise BufferError("an OpenCL device cannot share memory with other libraries. Copy it through NumPy.")

    def free(self, handles: list[Any], queue: OpenClQueue | None = None) -> None:
        handles.clear()  # the driver keeps a buffer while commands that use it are queued

    def pin(self, nbytes: int) -> Bytes:
        if not self.limits.gpu:
            return np.empty(nbytes, np.uint8)
        with _driver_errors():
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            return cl.enqueue_map_buffer(self._mapping_queue, buffer, access, 0, (nbytes,), np.uint8)[0]

    def seconds_between(self, start: Any, end: Any) -> float:
        with _driver_errors():
            return (end.profile.end - start.profile.end) * 1e-9


class OpenClQueue(_native.OpenClQueue):
    def __init__(self, queue: Any, spin_seconds: float) -> None:
        super().__init__(cl._cl.__file__, queue.int_ptr, spin_seconds)
        self._queue = queue

    def upload(self, handle: Any, host: Bytes) -> None:
        self.transfer(handle.int_ptr, 0, host, False)

    def download(self, handle: Any, offset: int, host: Bytes) -> None:
        self.transfer(handle.int_ptr, offset, host, True)

    def call(self, function: Callable[[], None], brief: bool) -> None:
        function()

    def record(self) -> Any:
        with _driver_errors():
            event = cl.enqueue_marker(self._queue)
            self._queue.flush()  # another queue can wait only for an event that has been flushed
        return event

    def stamp(self) -> Any:
        return self.record()

    def follow(self, other: OpenClQueue, event: Any) -> None:
        with _driver_errors():
            cl.enqueue_barrier(self._queue, wait_for=[event])

    def poll(self, event: Any, seconds: float) -> bool:
        return self.poll_event(event.int_ptr, seconds)

    def notify(self, event: Any, ticket: int, mailbox: _native.Mailbox, token: int) -> None:
        self.watch_event(event.int_ptr, ticket, mailbox, token)

    def error(self, call: str, status: int) -> Exception:
        return _error(call, status)


@cache
def _loader() -> ctypes.CDLL:
    """The OpenCL that pyopencl is linked to, for calls that must let go of the GIL."""
    return ctypes.CDLL(cl._cl.__file__)


def _binary_of(program: Any) -> bytes:
    """PoCL generates its code only when asked for it, and pyopencl would ask with the GIL held."""
    get_info = _loader().clGetProgramInfo
    get_info.argtypes = [ctypes.c_void_p, ctypes.c_uint32, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p]

    def ask(name: int, answer: Any) -> None:
        if status := get_info(program.int_ptr, name, ctypes.sizeof(answer), ctypes.byref(answer), None):
            raise _error("clGetProgramInfo", status)

    size = ctypes.c_size_t()
    ask(cl.program_info.BINARY_SIZES, size)
    binary = ctypes.create_string_buffer(size.value)
    ask(cl.program_info.BINARIES, ctypes.c_void_p(ctypes.addressof(binary)))
    return binary.raw


def with_resident_groups(binary: bytes, source: str) -> bytes:
    """NVIDIA's binary is PTX, assembled when it is loaded, so the source's hint can be written into it.

    That driver ignores `launch_bounds`, and also `-cl-nv-maxrregcount` once a group's size is fixed.
    """
    hint = re.search(rf"^{RESIDENT_COMMENT}(\d+)$", source, re.MULTILINE)
    if not hint or not binary.startswith(b"//\n// Generated by NVIDIA"):
        return binary
    return binary.replace(b"\n.reqntid ", f"\n.minnctapersm {hint[1]}\n.reqntid ".encode())


class OpenClToolchain:
    """It uses pyopencl's plain programs, since the usual ones bring a cache and warnings of their own."""

    def __init__(self, context: Any, device: Any) -> None:
        self._context = context
        self._device = device
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = b"-cl-fp32-correctly-rounded-divide-sqrt" if exact else b""

    def identity(self) -> str:
        device = self._device
        return f"{device.platform.version} {device.name} {device.driver_version} {self._options!r}"

    def translate(self, kernel: Kernel) -> str:
        return c.translate(kernel, "opencl")

    def compile(self, source: str) -> bytes:
        if "EXTENSION cl_khr_fp64" in source and "cl_khr_fp64" not in self._device.extensions.split():
            raise CompileError(
                f"{self._device.name} has no float64, which NumPy's promotion calls for in this kernel, "
                "as where an integer meets a Python float. Make the integer with dtype=fs.float32, "
                "or convert it with astype."
            )
        with _driver_errors():
            binary = _binary_of(self._build(cl._cl._Program(self._context, source)))
        return with_resident_groups(binary, source)

    def load(self, binary: bytes, outline: Outline) -> Loaded:
        with _driver_errors():
            program = self._build(cl._cl._Program(self._context, [self._device], [binary]))
            function = cl._cl.Kernel(program, c.entry_name(outline.name))
        # pyopencl would release it with the GIL held, and a driver may then wait for running kernels.
        _loader().clRetainKernel(handle := ctypes.c_void_p(function.int_ptr))
        return Loaded(function.int_ptr, handle)

    def group_allowed(self, source: str, name: str) -> int:
        kernel = cl._cl.Kernel(self._build(cl._cl._Program(self._context, source)), name)
        return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)

    def assembly(self, source: str) -> str:
        binary = self.compile(source).rstrip(b"\0")
        if b"\0" in binary:
            return f"// The driver gives this kernel only as a binary, of {len(binary):,} bytes."
        return binary.decode(errors="replace")

    def _build(self, program: Any) -> Any:
        try:
            program._build(options=self._options, devices=[self._device])
        except cl.Error as error:
            log = program.get_build_info(self._device, cl.program_build_info.LOG).strip()
            raise CompileError(
                f"the OpenCL driver of {self._device.name} refused a kernel: {log or error}"
            ) from None
        return program
