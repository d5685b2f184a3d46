from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, Final, Self, TypeVar, final

from fusile._compiler.op import Typed
from fusile._core.array import Array, Mode
from fusile._core.taping import Edge, Need, Pullback, Record, Tape
from fusile._dtypes import DType, Number
from fusile._fusion.layout import Shape
from fusile._runtime import Engine, engine, faults, lanes, protocol
from fusile._runtime.protocol import Bytes, Extents
from fusile._runtime.streams import Stream
from fusile._runtime.workers import Signal
from fusile._sizes import Key

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

FENCE_INTERVAL: int
INLINE_BYTES: int
SMALLEST_STAGED: int
LONGEST_RUN: int
MAX_LANES: int
MAX_ARGUMENT_BYTES: int

def divert(change: int, /) -> None:
    """While the sum of the changes is positive, every launch and allocation takes the slow path."""

def running_loop() -> AbstractEventLoop | None: ...
def stream_stack() -> list[Stream]:
    """This task's or this thread's own stream, followed by those of the `with` blocks that it is in."""

def wait_if_idle() -> bool:
    """Does the whole wait for the current stream, if it has nothing to wait for, release or raise."""

def sole_fence(memories: Sequence[Memory], /) -> lanes.Fence | None:
    """A fence for the current stream, if no other is needed to wait for the memory and no fault can come."""

def copy_in_parallel(target: Bytes, source: Bytes, threads: int, /) -> None: ...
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

def product_entry(library: str, /) -> int:
    """The CPU kernel that multiplies through this OpenBLAS, which it holds to one thread."""

def size_class(nbytes: int, /) -> int:
    """The size of the reusable block that holds `nbytes`."""

class Mark:
    open: Final[int]  # how many calls of `settle` are still to come: one, or one for each mark that it joins
    fault: Final[faults.Fault | None]
    def settle(self, fault: faults.Fault | None, /) -> None: ...

def joined_mark(marks: list[Mark | None], /) -> Mark | None:
    """The mark of a result whose inputs have these marks."""

@final
class Memory:
    """Bytes on a device. They go back to the pool with the last reference."""

    mark: Mark | None
    shared: bool
    engine: Final[engine.Engine]
    nbytes: Final[int]
    handle: Final[Any]
    address: Final[int]
    pending_write: Final[tuple[lanes.Lane, int] | None]

@final
class PinnedLoan:
    """A loan of pinned memory, which ends with the last reference."""

    array: Final[Bytes]

def take_loan(spares: list[Bytes], nbytes: int, /) -> PinnedLoan | None: ...

class Code:
    entry: int
    lease: object
    written: int
    brief_bytes: int
    can_fault: bool
    def ignore(self, index: int, buffers: int, /) -> None: ...

class Fence:
    lane: Final[lanes.Lane]
    ticket: Final[int]
    kept: Final[list[object] | None]
    event: Any
    sent: Signal | None  # set when the driver gets it, if it went into the backlog
    fault_buffer: faults.FaultBuffer | None
    def __new__(cls, lane: Lane, /) -> Self: ...
    def poll(self, seconds: float, /) -> bool:
        """Whether it has ended, after waiting that long at most. If so, the lane retires what it covers."""

class Lane:
    limit: int
    fault_buffer: faults.FaultBuffer | None  # of the launches since the last fence
    def __init__(self, core: Core, queue: protocol.Queue, fence_type: type[Fence], /) -> None: ...
    finished: Final[int]
    kept: Final[list[object]]  # what must live until the operations since the last fence have run
    fences: Final[list[lanes.Fence]]  # those not known to have passed
    engine: Final[engine.Engine]
    queue: Final[protocol.Queue]
    issued: Final[int]
    def claim(self, reads: list[Memory], writes: list[Memory], /) -> tuple[Self, int] | None: ...
    def note_following(self, other: Self, ticket: int, /) -> None: ...
    def fence(self, ticket: int = ..., /) -> lanes.Fence:
        """A fence that covers the ticket, and as little more as can be. By default it covers everything."""

    def reopen(self) -> None:
        """Lets the warm path run up to where the next fence is due."""

class Core:
    log: list[Any]  # only a stand-in has one, to which its nodes are added
    diverted: bool
    peak: int
    threshold: int
    used: Final[int]
    rounding: Final[int]  # what the blocks in use have beyond `used`
    cached: Final[int]
    largest_cached: Final[int]
    has_chores: Final[bool]  # a wait may have memory to release, or the device may be lost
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
    def reuse_busy(self, nbytes: int, /) -> Memory | None: ...
    def wrap(
        self, handle: object, address: int, nbytes: int, size: int, owner: object = ..., /
    ) -> Memory: ...
    def evict(self, keep_bytes: int, heir: Memory = ..., /) -> list[Any]: ...

@final
class Lock:
    """Re-entrant. While the main thread holds it, signal handlers are held back."""

    can_start_again: Final[bool]  # this thread holds it within `restartably`, and may still be cut short
    can_give_up: Final[bool]  # this thread holds it within `attempt`
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def outside(self, function: Callable[[], None], /) -> None:
        """Calls it now or, if this thread holds the lock, as soon as it has let go."""

    def restartably(self, function: Callable[[Any], _T], argument: object, /) -> _T:
        """Calls it with the lock held. Unless that was held already, it may be cut short and called again."""

    def attempt(self, function: Callable[[Any], _T], argument: object, /) -> _T | None:
        """Calls it with the lock held. Gives None if it, or the lock's holder, comes to `wait_first`."""

    def end_attempt(self) -> None:
        """Cuts the holder short if it is making an attempt."""

    def wait_first(self, wait: Callable[[], object], /) -> None:
        """For a wait that cannot be put off. It cuts short a holder that can start again, or give up."""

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
    pushed: Final[int]
    def copy(self, target: Bytes, source: Bytes, /) -> None: ...
    def write_time(self, address: int, /) -> None: ...
    def follow(self, other: CpuQueue, count: int, /) -> None: ...
    def hold(self) -> None: ...
    def release(self) -> None: ...
    def poll(self, count: int, seconds: float, /) -> bool: ...
    def notify(self, count: int, ticket: int, mailbox: Mailbox, token: int, /) -> None: ...

class CudaContext:
    """A `with` block makes it current, and leaves the thread as other libraries had it."""

    def __init__(self, handle: int, is_default: bool, /) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Cublas(Code):
    def __init__(self, library: str, handle: int, /) -> None: ...

class CudnnPlan(Code):
    """While any thread is within a `with` block of one, the warm path launches none."""

    def hold(
        self,
        library: str,
        handle: int,
        plan: int,
        workspace: int,
        numbers: list[int],
        constants: list[int],
        /,
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class CufftPlan(Code):
    handle: Final[int]
    workspace_bytes: Final[int]
    is_free: bool  # the warm path may launch it
    def hold(self, library: str, handle: int, workspace_bytes: int, /) -> None: ...

@final
class CudaEvent:
    handle: Final[int]

class CudaQueue(Queue):
    stream: Final[int]  # a CUstream, for libraries. Asking for it sends what the queue holds back
    graphs_sent: Final[int]
    workspace: int  # cuBLAS's, or 0
    workspace_bytes: int
    def multiply(self, cublas: Cublas, arguments: bytes, /) -> None: ...
    def __init__(self, context: CudaContext, stream: int, /) -> None: ...
    def upload(self, handle: int, host: Bytes, /) -> None: ...
    def download(self, handle: int, offset: int, host: Bytes, /) -> None: ...
    def record(self, foreign_stream: int = ..., /) -> CudaEvent: ...
    def stamp(self) -> CudaEvent: ...
    def poll(self, event: CudaEvent, seconds: float, /) -> bool: ...
    def notify(self, event: CudaEvent, ticket: int, mailbox: Mailbox, token: int, /) -> None: ...
    def forget_runs(self, function: int, /) -> None: ...

class OpenClQueue(Queue):
    def __init__(self, library: str, queue: int, spin_seconds: float, /) -> None: ...
    def transfer(self, buffer: int, offset: int, host: Bytes, to_host: bool, /) -> None: ...
    def poll_event(self, event: int, seconds: float, /) -> bool: ...
    def watch_event(self, event: int, ticket: int, mailbox: Mailbox, token: int, /) -> None: ...

_Operands = tuple[Node | View | Table | Constant, ...]

@final
class Node:
    engine: Engine
    op: Any
    args: _Operands
    dtype: DType
    shape: Shape
    memory: Memory | None
    seen: int  # 0 unless a kernel has computed it without storing it
    exposed: bool  # foreign code can write its memory
    recorded: bool  # it was made within a recording that has not run yet
    held: bool  # the user has an array or a view of it
    readers: list[Node]  # the pending nodes that read it
    author: int  # the task whose checks it would run: 0 if it has none, -1 for several tasks
    first_mark: Mark | None  # that of its memory before it was written in place
    birth: int  # a later node has a higher one
    writes: int  # how often it has been written in place
    batches: Any  # None unless it is a member: see `_fusion/members.py`
    whole: Any  # likewise
    def __init__(self, engine: Engine, op: Any, args: _Operands, dtype: DType, shape: Shape, /) -> None: ...
    def unsettle(self, op: Any, args: _Operands, /) -> None: ...
    def become_member(self, batches: frozenset[Any], whole: Array, /) -> None: ...
    def define(self, op: Any, args: _Operands, as_reader: bool, /) -> None: ...
    def settle(self, memory: Memory, /) -> None: ...
    def note_write(self) -> None:
        """It is about to be written in place, and so joins the `written_nodes`."""

    def forget_writes(self) -> None:
        """The writes so far were how it was made."""

    def disown(self) -> None: ...

@final
class View:
    base: Node
    engine: Engine
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    def __init__(self, base: Node, shape: Shape, strides: Shape, offset: int, /) -> None: ...

@final
class Table:
    base: Node
    def __init__(self, base: Node, /) -> None: ...

@final
class Constant:
    base: None
    dtype: DType
    real: Any
    def __init__(self, value: Number, dtype: DType, /) -> None: ...

@final
class Flat:
    key: Key
    items: list[Node | View | Table | Constant]

@final
class Variable:
    """One version of an array's contents, and the tapes whose arguments it depends on."""

    dtype: DType
    shape: Shape
    tapes: tuple[Tape, ...]
    batches: frozenset[Any] | None
    def __init__(self, array: Array, tapes: tuple[Tape, ...], /) -> None: ...

class Handle:
    _value: Node | View
    _base: Array | None  # the array that owns a view's node
    _mode: Mode
    _variable: Variable | None  # an owner's present contents, as autodiff knows them
    shape: Final[Shape]
    dtype: Final[DType]
    ndim: Final[int]

@final
class Shortcut:
    __name__: str
    __qualname__: str
    def __init__(self, way: str, detail: object, otherwise: Callable[..., Any], /) -> None: ...
    def __call__(self, *args: Any, **keywords: Any) -> Any: ...

def connect(state: type, /) -> None: ...
def pending(engine: Engine, op: Any, args: _Operands, dtype: DType, shape: Shape, /) -> Node: ...
def next_birth() -> int: ...
def protect_older(birth: int, /) -> int:
    """From now on this thread may not write to older nodes. Gives the birth that held until now."""

def written_nodes() -> list[Node]: ...
def oldest_part(node: Node, /) -> list[Node]: ...
def as_view(value: Node | View, /) -> View: ...
def through_copies(value: Node | View, /) -> View:
    """The same elements, in the node that pending copies take them from."""

def behind_copies(value: Node | View, /) -> Node | View:
    """The same, unknown to a recording or a rehearsal."""

def write(target: View, value: Node | View | Constant, /) -> None: ...
def run_for_room(nodes: list[Node], /) -> None: ...
def run_effect(op: Any, target: Node, shape: Shape, /, *args: Any) -> None: ...
def save_readers(node: Node, /) -> None:
    """Evaluates the nearest readers that somebody holds; those in between go when they do."""

def is_copy(node: Node, /) -> bool: ...
def flatten(roots: list[Node], /) -> Flat | None: ...
def evaluate(nodes: list[Node], /) -> None: ...
def nodes_of(*trees: Any) -> list[Node]:
    """The node behind each array of the trees."""

def launch(*trees: Any) -> list[Node]:
    """Evaluates those nodes, and sends what the stream holds back. Gives them."""

def launched(trees: tuple[Any, ...], /) -> list[Memory]:
    """The same, but it gives their memory."""

def upload_at_hand(host: Any, engine: Engine, /) -> Array | None:
    """A small NumPy array on a GPU, if copying it needs no decision."""

def download_at_hand(x: Array, /) -> tuple[lanes.Fence, Any] | None:
    """Likewise starts the copy back. The pinned NumPy array has the values once the fence has passed."""

def own(node: Node, scalar: bool = False, /) -> Array: ...
def detached(x: Array, /) -> Array:
    """The present value of `x`, untracked: a pending copy, which is free unless `x` is written."""

def window(x: Array, shape: Shape, strides: Shape, offset: int, mode: Mode | None = None, /) -> Array: ...
def indexed(x: Array, parts: tuple[Any, ...], /) -> Array:
    """The view that integers, slices, None and `...` select."""

def bind_operators() -> None:
    """Makes `Array`'s operators call the methods that it has at this time, with no lookup."""

def call_at_hand(function: Callable[[Any], Any], x: Array, /) -> Array | None:
    """The function gets `x` as a NumPy array and gives one. See `_core/borrowing.py` for these three."""

def pick_at_hand(function: Callable[..., Any], x: Array, index: Any, /) -> Array | None: ...
def put_at_hand(
    function: Callable[..., Any], x: Array, index: Any, value: Any, takes_matrices: bool, /
) -> bool | None: ...
def bytes_at_hand(x: Array, /) -> bytes | None:
    """Launches `x`, and gives its elements if the host can then read them in C order with no wait."""

def checked_at_hand(positions: Array, extent: int, /) -> Array | None:
    """A copy of the positions, if the host can see with no launch or wait that all are within the extent."""

def edge_to(x: Any, /) -> Edge | None:
    """None unless `x` is an array that an open tape tracks."""

def record(
    outputs: Array | Sequence[Array], inputs: Sequence[Any], pullback: Pullback, need: Need | None = None, /
) -> list[Edge | None]:
    """Makes the outputs, which own their nodes, depend on the tracked inputs. Gives the inputs' edges."""

def record_slopes(typed: Typed, result: Array, /, *operands: Any) -> None:
    """Records an op of the table. It saves only what the slopes in use name."""

def save(x: Any, /) -> Any:
    """The present value of an operand or a result, for a pullback. Save a result after `record`."""

def pull_back(
    tape: Tape,
    records: list[Record],
    cotangents: Any,
    sums: dict[Any, Array],
    pieces: dict[Any, Any],
    waiting: list[Variable],
    costly: list[Variable],
    /,
) -> None: ...
def take_apart(
    tree: Any, kinds: Any, leaves: list[Any], modules: list[Any] | None, leaf: Any, opens_modules: bool, /
) -> Any:
    """Appends to the lists, and gives the tree's `Structure`. `leaf` is that of a leaf, or None for none."""

def split_module(module: Any, /) -> tuple[Sequence[Any], Any]: ...
def join_module(cls: type, data: Any, values: list[Any], /) -> Any: ...
def put_together(kinds: Any, structure: Any, leaves: Iterable[Any], modules: list[Any] | None, /) -> Any: ...
def name_leaves(kinds: Any, structure: Any, /) -> list[str]:
    """Their dotted paths."""

def objects_among(leaves: list[Any], /) -> list[Any]:
    """Those that are no arrays, numbers, strings or None."""

def referents(holder: object, /) -> list[Any]:
    """As `gc.get_referents`, but without numbers, strings and tuples of them."""

ABSENT: Any

def check(guards: tuple[tuple[Any, ...], ...], roots: object, /) -> list[Any] | int:
    """The value that each guard has fetched, or the number of a guard that fails."""

def fetch(how: int, parent: object, operand: object, /) -> Any: ...
def is_same(a: object, b: object, /) -> bool:
    """Numbers, strings and tuples compare by type and value, and all else by identity."""

def attributes_of(value: object, /) -> dict[str, Any]:
    """The `__dict__` of an instance, a function or a module, without asking its class."""

def keys_of(table: dict[Any, Any], /) -> tuple[Any, ...]: ...
def signature_of(x: Array, /) -> tuple[Any, ...]:
    """Shape, dtype, strides unless contiguous, engine, mode, and the node's `exposed` and `recorded`."""

def locate(values: list[Any], numbers: list[int], /) -> tuple[list[Memory], list[int]] | None:
    """The memories and offsets of the arrays at those places in `values`, or None if one is pending."""

def addresses_of(memories: list[Memory], /) -> bytes: ...
def pick(values: list[_T], places: list[int], /) -> list[_T]: ...
def array_on(memory: Memory, dtype: DType, shape: Shape, mode: Mode, /) -> Array: ...
def watch(
    watched: Mapping[int, object],
    notice: Callable[[FrameType], None],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    /,
) -> tuple[Any, bool]:
    """Calls the function. Gives its result, and whether all of the call could be followed.

    `notice` is called before each line of the code objects whose ids are in `watched`, which may grow
    meanwhile, and at the start of any Python function that they call. Calls may nest, and the innermost
    hears first.
    """
