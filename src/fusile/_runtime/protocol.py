"""The contract between the runtime and a back end.

A back end allocates, copies, compiles, launches, offers its libraries' routines and reports completion. It
decides nothing: ordering, caching, faults and waiting are the runtime's. It is the package
`fusile._backends.<kind>`, whose module `discovery` is a `Discovery`. Its methods may be called from any
thread, and raise `DeviceError` when the driver fails.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from fusile._dtypes import DType

if TYPE_CHECKING:
    from fusile._compiler.ir import Kernel
    from fusile._native import Code, Mailbox
    from fusile._runtime.backlog import Gate
    from fusile._runtime.streams import Stream

T = TypeVar("T")

Bytes: TypeAlias = NDArray[np.uint8]
Extents: TypeAlias = tuple[int, int, int]
#: Puts one operation on a queue.
Action: TypeAlias = Callable[["Queue"], None]

#: This many multiplications take a CPU about as long as waking a thread.
BRIEF_PRODUCT = 1 << 20

#: The work-items that a multiprocessor holds at once, which keep it busy.
OCCUPANCY = 2048

#: In bytes, for the rows of a `Strided` array.
ROW_ALIGNMENT = 16

#: Batched Jacobi methods, for eigenvalues and singular values, take matrices up to this order.
JACOBI_ORDER = 32


@dataclass(frozen=True, eq=False)
class Limits:
    """What a schedule needs to know about a device."""

    simt: bool  #: work-items run side by side, rather than as a loop
    gpu: bool
    cores: int  #: multiprocessors, compute units or threads
    warp: int  #: 0 where there is no `Shuffle`
    group_size: int
    shared_bytes: int
    argument_bytes: int
    allocation_bytes: int
    memory_bytes: int
    float64: bool
    cluster: int = 1  #: groups that can wait for each other, and read each other's shared memory
    atomic_bytes: int = 8  #: of the widest atomics
    half_row_multiple: int = 1  #: products in half precision are fast only if their rows' lengths are of this
    tensor_cores: bool = False  #: it has the instructions of `_compiler/tensor_cores.py`
    square_products: bool = False  #: even `add_square_product`
    early_starts: bool = False  #: an early kernel is launched while the one before it still runs
    vector_bytes: int = 32  #: of the vectors that a CPU's kernel should keep in registers


class Matrix(NamedTuple):
    """A batch of row-major matrices within a buffer, in elements."""

    offset: int
    leading: int
    batch_stride: int
    transposed: bool  #: the unit stride runs down the rows

    def for_blas(self, rows: int, columns: int) -> Matrix:
        """A BLAS checks the leading dimension even where there is one line, and it means nothing."""
        lines, length = (columns, rows) if self.transposed else (rows, columns)
        return self._replace(leading=length) if lines == 1 else self


class Gemm(NamedTuple):
    """`out = a @ b` for `batch` pairs of shapes (m, k) and (k, n). No size is 0; `out` is not transposed.

    The operands are `out`, `a` and `b`.
    """

    dtype: DType
    batch: int
    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    out: Matrix
    tf32: bool = False  #: float32 operands may be rounded to 10 bits

    @property
    def matrices(self) -> tuple[int, ...]:
        """The fields of `a`, `b` and `out`, as a BLAS wants them."""
        m, n, k = self.m, self.n, self.k
        return *self.a.for_blas(m, k), *self.b.for_blas(k, n), *self.out.for_blas(m, n)


class Transform(NamedTuple):
    """A batch of dense, unscaled Fourier transforms. The operands are the source and the target.

    Where one side is real, the other holds half of its last axis. A real target destroys the source.
    """

    source: DType
    target: DType
    batch: int
    lengths: tuple[int, ...]
    inverse: bool


class Lapack(NamedTuple):
    """A factorization of `batch` dense column-major matrices, none empty, in place.

    `sizes` and then the operands are the arguments of the method of that name in `_backends/cuda/solver.py`.
    Whether a device has it depends on the name and the dtype alone.
    """

    name: str
    dtype: DType
    batch: int = 1
    sizes: tuple[int, ...] = ()


class Strided(NamedTuple):
    """An array within a buffer, in elements. Its start, and that of each dense row, is aligned."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


class Attention(NamedTuple):
    """`y = softmax(scale * q @ k.mT + bias) @ v`, of arrays (batch, heads, length, width).

    The operands are `q`, `k`, `v`, the bias if there is one, `y`, and the logarithm of each row's sum of
    exponentials. The backward pass then takes the cotangent of `y`, and writes those of `q`, `k` and `v`.
    A row that is all -inf gives zeros. The bias broadcasts, but in the backward pass not along the queries,
    where cuDNN 9.19 misreads it. Whether a device has it depends on the dtype and the width alone.
    """

    dtype: DType
    width: int
    causal: bool = False  #: with as many queries as keys
    scale: float = 1.0
    has_bias: bool = False
    backward: bool = False
    operands: tuple[Strided, ...] = ()


class Convolution(NamedTuple):
    """The output of a cross-correlation, or the gradient of its images or of its filters.

    The operands are the two known ones in the order of `ROLES`, and then the unknown one. Each has its
    channels on axis 1. Whether a device has it depends on the dtype and the unknown alone.
    """

    dtype: DType
    unknown: str
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    operands: tuple[Strided, ...] = ()


#: The arrays of a `Convolution`.
ROLES = "images", "filters", "output"


def known_roles(unknown: str) -> list[str]:
    return [role for role in ROLES if role != unknown]


def in_order(unknown: str, *operands: T) -> tuple[T, ...]:
    """From the order of a `Convolution`'s operands to that of `ROLES`."""
    *known, last = operands
    known.insert(ROLES.index(unknown), last)
    return tuple(known)


class HostFunction(NamedTuple):
    """`function(*arrays, *options)`, with a NumPy array on each operand's memory. It fills the last ones."""

    name: str
    function: Callable[..., None]
    options: tuple[Hashable, ...]
    work: int  #: roughly its number of multiplications
    layouts: tuple[tuple[DType, Any], ...] = ()  #: each array's dtype, and its shape, strides and offset


#: What a library could be asked to do.
RoutineSpec: TypeAlias = Gemm | Transform | Lapack | Attention | Convolution | HostFunction


class Blocks(NamedTuple):
    """What each group of a CPU's product computes. The grid is blocks across, blocks down, and the batch."""

    rows: int
    columns: int
    numbers: tuple[int, ...]  #: with these scalars, a group leaves its block at the start of `out`


class NativeCall(NamedTuple):
    """A routine in a form that the warm path launches like a kernel."""

    code: Code
    grid: Extents
    numbers: tuple[int, ...]  #: its scalars, of 64 bits each
    is_brief: bool = False
    further_bytes: tuple[int, ...] = ()  #: of each result after the first
    blocks: Blocks | None = None


class Refusal(Exception):
    """The library has no way to do an `Attention` or a `Convolution`, and the routine has queued nothing.

    The caller then launches its own kernels. A handle is an address there, and the queue can `borrow` memory.
    """


class Routine(NamedTuple):
    """A call to a library. `run(queue, *handles)` takes the operands in the order that its spec gives.

    Libraries load code as they go, so the first call of each name and `variant` is made on the backlog's
    thread. An exception of `run` may surface as a fault.
    """

    name: str
    run: Callable[..., None]
    variant: Hashable = None
    brief: bool = False  #: it is not worth another thread
    blocks: bool = False  #: no graph can hold it. Unless brief, it may wait, so the backlog's thread calls it
    enqueues: bool = False  #: it only uses the queue's methods, and so needs no thread of its own
    native: NativeCall | None = None
    #: For work that other processes take part in. `Engine.call` calls it first, and it gives the gate, if
    #: one is needed. The body of a recorded loop runs without it, on the backlog's thread.
    announce: Callable[[], Gate | None] | None = None
    stream: Stream | None = None  #: where it runs, if not on the current stream


class Collective(NamedTuple):
    """What all ranks do together with some dense buffers. The operands are the sources, then the targets.

    A buffer is given as a dtype and a count, which is not 0. The target of "all_gather" and the source of
    "reduce_scatter" hold that many elements for each rank. What is reduced is real, and of 32 or 64 bits.
    """

    kind: str  #: "broadcast", "all_reduce", "all_gather", "reduce_scatter" or "exchange"
    buffers: tuple[tuple[DType, int], ...] = ()
    op: str = ""  #: "sum", "min" or "max", for a reduction
    to: int | None = None  #: the rank that an exchange sends to
    source: int | None = None  #: the rank that it receives from, or the root of a broadcast


class Carrier(Protocol):
    """Moves one device's memory among the ranks of a job."""

    def run(self, queue: Any, spec: Collective, handles: Sequence[Any]) -> Callable[[], bool]:
        """Gives a function that says whether it has ended, and raises if the connection has failed."""

    def close(self, abruptly: bool) -> None: ...


class DeviceInfo(NamedTuple):
    model: str
    gpu: bool
    problem: str = ""  #: why it cannot be used. It keeps its place, so that the others keep their numbers


class DeviceType(enum.IntEnum):
    """What DLPack calls the places where memory can be."""

    CPU = 1
    CUDA = 2
    CUDA_HOST = 3
    OPENCL = 4
    CUDA_MANAGED = 13


class Discovery(Protocol):
    def discover(self) -> list[DeviceInfo]:
        """The devices, best first. If there are none, a `DeviceError` says why and what to install."""

    def open_device(self, index: int) -> Backend: ...


class Toolchain(Protocol):
    def identity(self) -> str:
        """All that a binary depends on besides its source: options, target and compiler version."""

    def translate(self, kernel: Kernel) -> str: ...

    def compile(self, source: str) -> bytes: ...

    def load(self, binary: bytes, outline: Outline) -> Loaded: ...

    def assembly(self, source: str) -> str: ...


class Outline(NamedTuple):
    """What it takes to load and launch a kernel. See `Kernel`."""

    name: str
    group: Extents | None
    early: bool
    open_ended: bool
    writes: list[bool]  #: for each buffer that the caller supplies
    letters: str  #: for each such scalar, as `struct` has them

    @classmethod
    def of(cls, kernel: Kernel) -> Outline:
        writes = [buffer.written for buffer in (kernel.buffers[:-1] if kernel.faults else kernel.buffers)]
        letters = kernel.packer().format[1:]
        return cls(kernel.name, kernel.group, kernel.early, kernel.open_ended(), writes, letters)


class Loaded(NamedTuple):
    """Code that is ready to launch."""

    address: int  #: what `Queue.launch` takes as its entry
    owner: Any  #: the address is valid while this lives, and until `Backend.unload`


class Backend(Protocol):
    """One open device. A handle is whatever `allocate` gave."""

    limits: Limits
    queue_depth: int  #: how many operations a queue takes before submitting one more could block
    host_memory: bool  #: handles are `Bytes`, which the host can use directly
    allocates_lazily: bool  #: a block takes no memory until its first use
    loads_when_idle: bool  #: loading code waits for running kernels, and blocks other threads meanwhile
    calls_later: bool  #: `Queue.call` can return before its function has run
    survives_fork: bool  #: a forked child can go on using it, if it was idle
    dlpack_type: DeviceType

    @property
    def graph_maker(self) -> GraphMaker | None: ...

    @property
    def foreign_streams(self) -> ForeignStreams | None: ...

    @property
    def reservations(self) -> Reservations | None: ...

    def versions(self) -> dict[str, str]:
        """The driver and the libraries, for people."""

    def toolchain(self) -> Toolchain:
        """May be slow the first time."""

    def unload(self, code: Loaded, queues: Sequence[Any]) -> None:
        """For code whose launches have all run, on any of these queues. It may wait as loading does."""

    def routine(self, spec: RoutineSpec) -> Routine | None:
        """None if the device has no library for it. Asking is quick, and loads nothing."""

    def carrier(self, rank: int, size: int, share: Callable[[bytes], bytes]) -> Carrier | None:
        """Joins the other ranks' devices, if it has a library for that. `share` gives all rank 0's bytes."""

    def peer_copy(self, target: Backend) -> Callable[[Any, Any, Any, int], None] | None:
        """`copy(queue, target, source, nbytes)` for its own queues, if it can write the other's memory.

        The other's queues can then `follow` its events.
        """

    def new_queue(self) -> Queue: ...

    def allocate(self, nbytes: int, queue: Any = None) -> tuple[Any, int]:
        """A handle, and the address that a launch takes. Raises `MemoryError`.

        It is usable on every queue, or if one is given, after all that this holds now.
        """

    def reachable_bytes(self) -> int:
        """No less than could be allocated, if all that it has allocated were freed first."""

    def adopt(self, address: int, nbytes: int) -> Any:
        """A handle for memory that someone else owns."""

    def free(self, handles: list[Any], queue: Any = None) -> None:
        """Hands memory back to the driver. It is idle, or will be once the queue has run what it holds."""

    def pin(self, nbytes: int) -> Bytes:
        """Host memory that copies can use without blocking. It is freed with its last view."""

    def seconds_between(self, start: Any, end: Any) -> float:
        """The time between two stamps that have passed."""


class Queue(Protocol):
    """Runs operations in order. It extends a queue type of the C extension, which supplies `launch`.

    Nothing but `poll` waits for the device, unless a copy is given memory that is not pinned.
    The caller keeps host arrays and stamps alive until their operation has run.
    """

    def launch(
        self, entry: int, grid: Extents, group: Extents, addresses: list[int], scalars: bytes, brief: bool, /
    ) -> None: ...

    def upload(self, handle: Any, host: Bytes, /) -> None: ...

    def download(self, handle: Any, offset: int, host: Bytes, /) -> None: ...

    def call(self, function: Callable[[], None], brief: bool) -> None:
        """Runs a function that uses a library on this queue. A brief one is not worth another thread."""

    def record(self) -> Any:
        """An event that passes once everything before it has run."""

    def stamp(self) -> Any:
        """Notes the time at which everything before it has run."""

    def follow(self, other: Any, event: Any) -> None:
        """Makes later operations wait for an event of another queue."""

    def poll(self, event: Any, seconds: float, /) -> bool:
        """Waits that long at most, without the GIL. Success ends with the driver's real synchronization."""

    def notify(self, event: Any, ticket: int, mailbox: Mailbox, token: int, /) -> None:
        """Has native code post the token once the event has passed or failed. Tickets order events."""

    def error(self, call: str, status: int) -> Exception:
        """The exception for a driver's status code."""


class Turn(NamedTuple):
    """Where one step of a graph runs."""

    branch: int  #: 0 or 1
    after: int | None  #: a step of the other branch that must come first


class Graph(Protocol):
    def instantiate(self) -> None:
        """Makes it ready to launch, which is slow."""

    def launch(self, queue: Any) -> None: ...


class Repeat(Protocol):
    def __call__(self, body: Sequence[Action], flag: Any, records: int, count: int, queue: Any, /) -> None:
        """Runs `body` while the first byte of a handle is not zero, and `count` fault records are blank."""


class GraphMaker(Protocol):
    """Turns many operations into one. An address plus an offset must be an address."""

    def capture(self, queue: Any, first: Action, turns: Sequence[Turn], actions: Sequence[Action]) -> Graph:
        """A graph of `first` and then the actions, to be launched on `queue` only. Nothing runs now."""

    def repeater(self) -> Repeat:
        """What adds a loop to a graph that is being captured. May be slow the first time."""

    def copy(self, queue: Any, target: int, source: int, nbytes: int) -> None: ...

    def clear(self, queue: Any, address: int, nbytes: int) -> None: ...


class Reservations(Protocol):
    """Blocks that get their addresses before their memory. `Backend.free` takes them, but with no queue."""

    page_bytes: int  #: every size is a multiple of this
    blocks: dict[Any, int]  #: the sizes of those that have not been freed, by handle

    def give_up(self, handles: list[Any]) -> int:
        """Notes that these blocks will be freed. Gives the most that all others can keep taken after that."""

    def reserve(self, nbytes: int) -> tuple[Any, int]:
        """A handle and an address, which the driver must not be given before `back`."""

    def back(self, handle: Any) -> None:
        """Gives the block its memory. It may be slow."""


class ForeignStreams(Protocol):
    """For a device on which other libraries queue work. Streams are named as DLPack names them."""

    def follow_stream(self, queue: Any, stream: int) -> None:
        """Makes the queue wait for what the stream holds now."""

    def precede_stream(self, queue: Any, stream: int) -> None:
        """Makes the stream wait for what the queue holds now."""

    def wait_for_foreign_work(self, stream: int | None) -> None:
        """Blocks until what is queued on the stream has run, or with None on every stream."""

    def device_holding(self, address: int) -> int: ...
