"""MPI, which brings the ranks of a job together, and carries the host's memory among them.

Only buffers travel. The methods of mpi4py that pickle are never called.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np

from fusile import _dtypes as dt
from fusile._errors import DeviceError
from fusile._runtime.protocol import Bytes, Collective

#: How launchers say how many processes they have started. Others set only `PMIX_RANK`.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

#: A wait spins this long, and then sleeps for a twentieth of the time that it has taken, up to `LONGEST_NAP`.
SPIN_SECONDS, LONGEST_NAP = 2e-3, 5e-3

#: The launcher gets this long to pass on what was printed. It drops the rest once the job is aborted.
FLUSH_SECONDS = 0.2


def is_launched() -> bool:
    return "mpi4py.MPI" in sys.modules or any(name in os.environ for name in (*SIZE_VARIABLES, "PMIX_RANK"))


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """For a start that waits for all ranks in native code, which nothing can interrupt but an exit."""

    def give_up() -> None:
        print(
            f"fs.distributed.init: not all ranks arrived within {seconds:g} s.", file=sys.stderr, flush=True
        )
        time.sleep(FLUSH_SECONDS)
        os._exit(1)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _started() -> Any:
    """The module `mpi4py.MPI`."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"MPI was not found ({error}). Run: pip install 'fusile[distributed]'") from None
    if not MPI.Is_initialized():  # mpi4py would hold the GIL meanwhile, and so stop the deadline's thread
        ctypes.CDLL(MPI.__file__).MPI_Init_thread(
            None, None, MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise DeviceError("MPI was started without MPI_THREAD_MULTIPLE, which fs.distributed needs")
    return MPI


class Ranks:
    """The processes of the job. It is also the `Carrier` of the CPU."""

    def __init__(self) -> None:
        self._mpi = mpi = _started()
        #: Each has one kind of traffic, which goes in one order on every rank.
        self.tickets, self.details, self._data = (mpi.COMM_WORLD.Dup() for _ in range(3))
        self.rank: int = self._data.rank
        self.size: int = self._data.size
        for communicator in (self.tickets, self.details, self._data):
            communicator.Set_errhandler(mpi.ERRORS_RETURN)
        neighbours = self._data.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = neighbours.rank
        neighbours.Free()

        started = next((os.environ[name] for name in SIZE_VARIABLES if name in os.environ), "1")
        if self.size == 1 and started != "1":
            raise DeviceError(
                f"the launcher has started {started} processes, but {mpi.get_vendor()[0]} sees only one. "
                "Use the mpiexec of the MPI that mpi4py loads, or the `srun --mpi=` that it was built for."
            )

    def share(self, data: bytes) -> bytes:
        """Those of rank 0. All ranks give as many."""
        self._data.Bcast(buffer := bytearray(data))
        return bytes(buffer)

    def is_finalized(self) -> bool:
        return self._mpi.Is_finalized()

    def abort(self) -> NoReturn:
        """Ends every rank, with a status of 1."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        time.sleep(FLUSH_SECONDS)
        if not self.is_finalized():
            self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)

    def run(self, queue: Any, spec: Collective, handles: Sequence[Bytes]) -> Callable[[], bool]:
        mpi, world, kind = self._mpi, self._data, spec.kind
        op = getattr(mpi, spec.op.upper(), None)
        targets = handles[len(spec.buffers) :]
        for (dtype, count), ours, theirs in zip(spec.buffers, handles, targets, strict=False):
            word, nbytes = dtype if spec.op else dt.WORDS[min(dtype.itemsize, 8)], count * dtype.itemsize
            source = ours[: nbytes * (self.size if kind == "reduce_scatter" else 1)].view(word)
            target = theirs[: nbytes * (self.size if kind == "all_gather" else 1)].view(word)
            if kind == "all_reduce":
                world.Allreduce(source, target, op)
            elif kind == "reduce_scatter":
                world.Reduce_scatter_block(source, target, op)
            elif kind == "all_gather":
                world.Allgather(source, target)
            elif kind == "broadcast":
                if self.rank == spec.source:
                    np.copyto(target, source)
                world.Bcast(target, spec.source)
            else:
                to, sender = (mpi.PROC_NULL if rank is None else rank for rank in (spec.to, spec.source))
                world.Sendrecv(source, to, recvbuf=target, source=sender)
        return lambda: True

    def close(self, abruptly: bool) -> None:
        """mpi4py finalizes MPI as the interpreter ends."""


def has_ended(request: Any, seconds: float) -> bool:
    """Waits that long at most. MPI's own wait would spin, and could not time out."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        if waited < SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 20, LONGEST_NAP))
    return True
