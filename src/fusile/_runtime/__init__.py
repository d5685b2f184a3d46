"""Open devices, streams, memory and waiting: everything between a kernel's IR and a back end."""

from fusile._native import Memory
from fusile._runtime.engine import Engine, allow_tf32
from fusile._runtime.profiling import profile
from fusile._runtime.programs import Program
from fusile._runtime.protocol import Gemm, Limits, Matrix
from fusile._runtime.streams import Event, Stream, current_stream, wait, wait_later
from fusile._runtime.transfers import forbid_transfers, implicit_transfer, may_read_back
from fusile._runtime.waiting import submitting

__all__ = [
    "Engine",
    "Event",
    "Gemm",
    "Limits",
    "Matrix",
    "Memory",
    "Program",
    "Stream",
    "allow_tf32",
    "current_stream",
    "forbid_transfers",
    "implicit_transfer",
    "may_read_back",
    "profile",
    "submitting",
    "wait",
    "wait_later",
]
