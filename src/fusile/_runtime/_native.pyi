from asyncio import AbstractEventLoop
from collections.abc import Callable
from typing import Any, Self, TypeVar, final

from fusile._runtime import engine, faults, lanes, protocol
from fusile._runtime.protocol import Bytes, Extents
from fusile._runtime.streams import Stream

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

MAX_LANES: int
MAX_ARGUMENT_BYTES: int

def divert(change: int, /) -> None:
    """While the sum of the changes is positive, every launch and allocation takes the slow path."""

def bind_streams(
    thread_local: object, tasks: dict[int, list[Stream]], new_task_stack: Callable[[Any], list[Stream]], /
) -> None: ...
def running_loop() -> AbstractEventLoop | None: ...
def stream_stack() -> list[Stream]:
    """This task's or this thread's own stream, followed by those of the `with` blocks that it is in."""

def wait_if_idle() -> bool:
    """Does the whole wait for the current stream, if it has nothing to wait for, release or raise."""

def export_tensor(owner: object, tensor: tuple[Any, ...], versioned: bool, /) -> object:
    """A DLPack capsule, which holds `owner` until its deleter is called."""

def import_tensor(capsule: object, /) -> tuple[object, tuple[Any, ...]]:
    """Consumes a DLPack capsule. Gives an object that calls its deleter when dropped, and the tensor."""

def uninterrupted(function: _F, /) -> _F:
    """The function or method, with signal handlers held back until it has returned."""

def interruptibly(function: Callable[..., _T], /, *args: Any) -> _T:
    """Calls it with signal handlers free to run, beginning with those that were held back."""

def any_overlap(these: list[Memory], those: list[Memory], /) -> bool:
    """Whether one of these and another of those have bytes in common, as only shared memory can."""

def preload(path: str, /) -> None:
    """Opens a shared library without the GIL, if it can."""

def product_entry(library: str, /) -> int:
    """The CPU kernel that multiplies through the OpenBLAS which the library is linked to. Raises OSError."""

def size_class(nbytes: int, /) -> int:
    """The size of the reusable block that holds `nbytes`."""

@final
class Memory:
    """Bytes on a device. They go back to the pool with the last reference."""

    mark: faults.Mark | None
    shared: bool
    @property
    def engine(self) -> engine.Engine: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def handle(self) -> Any: ...
    @property
    def address(self) -> int: ...
    @property
    def pending_write(self) -> tuple[lanes.Lane, int] | None: ...

class Code:
    entry: int
    written: int
    brief_bytes: int
    def ignore(self, index: int, buffers: int, /) -> None: ...

class Lane:
    finished: int
    limit: int
    def __init__(self, core: Core, queue: protocol.Queue, /) -> None: ...
    @property
    def engine(self) -> engine.Engine: ...
    @property
    def queue(self) -> protocol.Queue: ...
    @property
    def index(self) -> int: ...
    @property
    def issued(self) -> int: ...
    def claim(self, reads: list[Memory], writes: list[Memory], /) -> tuple[Self, int] | None: ...
    def note_following(self, other: Self, ticket: int, /) -> None: ...

class Core:
    diverted: bool
    peak: int
    threshold: int
    @property
    def used(self) -> int: ...
    @property
    def cached(self) -> int: ...
    def launch(
        self,
        program: Code,
        grid: Extents,
        group: Extents,
        memories: list[Memory],
        scalars: bytes,
        overwritten: int,
        /,
    ) -> None:
        """Runs a program on the current stream. Bit i of `overwritten`: buffer i is replaced unread."""

    def allocate(self, nbytes: int, /) -> Memory: ...
    def reuse(self, nbytes: int, lane: Lane | None, /) -> Memory | None: ...
    def wrap(
        self, handle: object, address: int, nbytes: int, size: int, owner: object = ..., /
    ) -> Memory: ...
    def evict(self, keep_bytes: int, /) -> list[Any]: ...

@final
class Lock:
    """Re-entrant. While the main thread holds it, signal handlers are held back."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def outside(self, function: Callable[[], None], /) -> None:
        """Calls it now or, if this thread holds the lock, as soon as it has let go."""

    def reset(self) -> None:
        """For a forked child."""

@final
class Mailbox:
    def fileno(self) -> int: ...
    def post(self, token: int, /) -> None: ...
    def take(self) -> list[tuple[int, int]]:
        """The token and the status of each notice posted since the last call."""

class Queue:
    def launch(
        self, entry: int, grid: Extents, group: Extents, addresses: list[int], scalars: bytes, brief: bool, /
    ) -> None: ...

class CpuQueue(Queue):
    def __init__(self, threads: int, /) -> None: ...
    @property
    def pushed(self) -> int: ...
    def copy(self, target: Bytes, source: Bytes, /) -> None: ...
    def write_time(self, address: int, /) -> None: ...
    def wait_for(self, other: CpuQueue, count: int, /) -> None: ...
    def hold(self) -> None: ...
    def release(self) -> None: ...
    def poll(self, count: int, seconds: float, /) -> bool: ...
    def notify(self, count: int, mailbox: Mailbox, token: int, /) -> None: ...

class CudaContext:
    """A `with` block makes it current, and leaves the thread as other libraries had it."""

    def __init__(self, handle: int, is_default: bool, /) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class CudaQueue(Queue):
    def __init__(self, context: CudaContext, stream: int, /) -> None: ...
    def record_event(self, event: int, /) -> None: ...
    def poll_event(self, event: int, seconds: float, /) -> bool: ...
    def watch_event(self, event: int, mailbox: Mailbox, token: int, /) -> int:
        """Returns how many of the latest events given to this method are still in use."""

class OpenClQueue(Queue):
    def __init__(self, library: str, queue: int, spin_seconds: float, /) -> None: ...
    def transfer(self, buffer: int, offset: int, host: Bytes, to_host: bool, /) -> None: ...
    def poll_event(self, event: int, seconds: float, /) -> bool: ...
    def watch_event(self, event: int, mailbox: Mailbox, token: int, /) -> None: ...
