from collections.abc import Callable, Sequence
from typing import Any, final

from fusile._array.array import Array, Mode
from fusile._array.recording import Edge, Need, Pullback, Record, Tape
from fusile._compiler.op import Typed
from fusile._dtypes import DType, Number
from fusile._fusion.layout import Shape
from fusile._fusion.plan import Plan
from fusile._runtime import Engine, Memory
from fusile._runtime.faults import Mark

ALIGNMENT_BITS: int

_Operands = tuple[Node | View | Table | Constant, ...]

@final
class Node:
    engine: Engine
    op: Any
    args: _Operands
    dtype: DType
    shape: Shape
    memory: Memory | None
    seen: bool  # a kernel has computed it without storing it
    exposed: bool  # foreign code can write its memory
    recorded: bool  # it was made within a recording that has not run yet
    held: bool  # the user has an array or a view of it
    readers: list[Node]  # the pending nodes that read it
    author: int  # the task whose checks it would run: 0 if it has none, -1 for several tasks
    first_mark: Mark | None  # that of its memory before it was written in place
    def __init__(self, engine: Engine, op: Any, args: _Operands, dtype: DType, shape: Shape, /) -> None: ...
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
    def __init__(self, value: Number, dtype: DType, /) -> None: ...

@final
class Flat:
    key: tuple[Any, ...]
    items: list[Node | View | Table | Constant]
    launched: bool  # every step of a plan has been
    def replay(self, plan: Plan, /) -> None: ...

@final
class Variable:
    """One version of an array's contents, and the tapes whose arguments it depends on."""

    dtype: DType
    shape: Shape
    tapes: tuple[Tape, ...]
    def __init__(self, array: Array, tapes: tuple[Tape, ...], /) -> None: ...

class Handle:
    _value: Node | View
    _base: Array | None  # the array that owns a view's node
    _mode: Mode
    _variable: Variable | None  # an owner's present contents, as autodiff knows them
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def ndim(self) -> int: ...

def Apply(op: Any, otherwise: Callable[..., Array], reflected: bool = False, /) -> Callable[..., Array]: ...
def configure(**settings: Any) -> None: ...
def pending(engine: Engine, op: Any, args: _Operands, dtype: DType, shape: Shape, /) -> Node: ...
def written_nodes() -> list[Node]: ...
def is_copy(node: Node, /) -> bool: ...
def flatten(roots: list[Node], /) -> Flat | None: ...
def evaluate(nodes: list[Node], /) -> None: ...
def nodes_of(trees: tuple[Any, ...], /) -> list[Node]:
    """The node behind each array of the trees."""

def own(node: Node, scalar: bool = False, /) -> Array: ...
def detached(x: Array, /) -> Array:
    """The present value of `x`, untracked: a pending copy, which is free unless `x` is written."""

def window(x: Array, shape: Shape, strides: Shape, offset: int, mode: Mode | None = None, /) -> Array: ...
def indexed(x: Array, parts: tuple[Any, ...], /) -> Array:
    """The view that integers, slices, None and `...` select."""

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
    tape: Tape, records: list[Record], cotangents: Any, sums: dict[Any, Array], costly: list[Variable], /
) -> None: ...
