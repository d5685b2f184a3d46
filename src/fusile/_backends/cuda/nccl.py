"""Collectives through NCCL, on the caller's stream."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any

from fusile import _dtypes as dt
from fusile._backends.cuda.driver import loading
from fusile._errors import DeviceError
from fusile._native import CudaContext
from fusile._runtime.protocol import Collective

if TYPE_CHECKING:
    from fusile._backends.cuda.backend import CudaQueue

BYTE = 1
DATA_TYPES = {dt.int32: 2, dt.uint32: 3, dt.int64: 4, dt.uint64: 5, dt.float32: 7, dt.float64: 8}
OPS = {"sum": 0, "max": 2, "min": 3}


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_FROM_TO, _ONE_WAY, _WHERE = [c_void_p, c_void_p, c_size_t], [c_void_p, c_size_t], [c_void_p, c_void_p]
_PARAMETERS: dict[str, list[Any]] = {
    "GetUniqueId": [c_void_p],
    "CommInitRank": [c_void_p, c_int, _UniqueId, c_int],
    "CommGetAsyncError": [c_void_p, c_void_p],
    "CommAbort": [c_void_p],
    "CommDestroy": [c_void_p],
    "GroupStart": [],
    "GroupEnd": [],
    "Broadcast": [*_FROM_TO, c_int, c_int, *_WHERE],
    "AllReduce": [*_FROM_TO, c_int, c_int, *_WHERE],
    "AllGather": [*_FROM_TO, c_int, *_WHERE],
    "ReduceScatter": [*_FROM_TO, c_int, c_int, *_WHERE],
    "Send": [*_ONE_WAY, c_int, c_int, *_WHERE],
    "Recv": [*_ONE_WAY, c_int, c_int, *_WHERE],
}


class Nccl:
    def __init__(self, context: CudaContext, rank: int, size: int, share: Callable[[bytes], bytes]) -> None:
        with loading("NCCL") as path:
            self._library = library = ctypes.CDLL(path)
        library.ncclGetErrorString.restype = library.ncclGetLastError.restype = ctypes.c_char_p
        self._functions = {name: library[f"nccl{name}"] for name in _PARAMETERS}
        for name, function in self._functions.items():
            function.argtypes = _PARAMETERS[name]

        self._context, self._communicator, address = context, c_void_p(), _UniqueId()
        with context:
            if rank == 0:
                self._call("GetUniqueId", byref(address))
            address = _UniqueId.from_buffer_copy(share(bytes(address)))
            self._call("CommInitRank", byref(self._communicator), size, address, rank)

    def run(self, queue: CudaQueue, spec: Collective, handles: Sequence[int]) -> Callable[[], bool]:
        call, where, kind = self._call, (self._communicator, queue.stream), spec.kind
        call("GroupStart")
        try:
            targets = handles[len(spec.buffers) :]
            for (dtype, count), source, target in zip(spec.buffers, handles, targets, strict=False):
                nbytes = count * dtype.itemsize
                if spec.op:
                    name = "AllReduce" if kind == "all_reduce" else "ReduceScatter"
                    call(name, source, target, count, DATA_TYPES[dtype], OPS[spec.op], *where)
                elif kind == "broadcast":
                    call("Broadcast", source, target, nbytes, BYTE, spec.source, *where)
                elif kind == "all_gather":
                    call("AllGather", source, target, nbytes, BYTE, *where)
                else:
                    if spec.to is not None:
                        call("Send", source, nbytes, BYTE, spec.to, *where)
                    if spec.source is not None:
                        call("Recv", target, nbytes, BYTE, spec.source, *where)
        finally:
            call("GroupEnd")
        event = queue.record()
        return lambda: queue.poll(event, 0) or self._raise_if_failed()

    def close(self, abruptly: bool) -> None:
        with self._context:
            self._call("CommAbort" if abruptly else "CommDestroy", self._communicator)

    def _raise_if_failed(self) -> bool:
        status = c_int()
        self._call("CommGetAsyncError", self._communicator, byref(status))
        if status.value:
            raise self._error("NCCL", status.value)
        return False

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise self._error(f"nccl{name}", status)

    def _error(self, what: str, status: int) -> DeviceError:
        kind, detail = self._library.ncclGetErrorString(status), self._library.ncclGetLastError(None)
        return DeviceError(f"{what} failed with {kind.decode()}. {detail.decode(errors='replace')}".strip())
