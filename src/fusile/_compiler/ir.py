"""The one intermediate representation: typed registers and structured statements.

Every kernel, the library's and the user's, is a `Kernel`. The IR knows only what all targets have:
registers hold bool, integers, float32 or float64. Half precision and complex numbers are spelled out
in those by the builder, so that a code generator is a plain walk over the statements.

Registers live for the whole kernel and may be assigned any number of times.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fusile._dtypes import DType

#: What `Compute` can do. Operands share one type unless noted. No float primitive may be contracted
#: with another or reassociated, and subnormals are kept.
PRIMITIVES = {
    "move": "a copy",
    "add": "integers wrap",
    "sub": "integers wrap",
    "mul": "integers wrap",
    "neg": "integers wrap",
    "div": "correctly rounded; integers truncate, and the builder rules out / 0 and MIN / -1",
    "reciprocal": "1 / x as `div` gives it, for a float of moderate size or NaN, which needs no branch",
    "rem": "integers only, with the sign of the dividend; the same cases are ruled out",
    "mulhi": "the high half of the product of two uint32 or uint64",
    "fma": "a * b + c on floats, rounded once where the target has the instruction",
    "min": "a NaN wins, and either of two zeros may",
    "max": "a NaN wins, and either of two zeros may",
    "and": "bools and integers",
    "or": "bools and integers",
    "xor": "bools and integers",
    "not": "bools and integers",
    "shl": "the count is within the width",
    "shr": "the count is within the width; arithmetic on signed types",
    "popcount": "set bits",
    "eq": "gives bool; false with a NaN",
    "ne": "gives bool; true with a NaN",
    "lt": "gives bool; false with a NaN",
    "le": "gives bool; false with a NaN",
    "select": "(bool, a, b)",
    "convert": "to the target's type as C does; a float out of an integer's range gives some value",
    "bitcast": "the same bits as the target's type",
    "float_to_half": "float32 to the uint16 bits of the nearest float16",
    "half_to_float": "uint16 bits of a float16 to float32",
    "float_to_bfloat": "float32 to the uint16 bits of the nearest bfloat16",
    "bfloat_to_float": "uint16 bits of a bfloat16 to float32",
}


@dataclass(eq=False, slots=True)
class Register:
    dtype: DType
    name: str = ""  #: a hint, possibly a user's: any text, and not unique


@dataclass(frozen=True, slots=True)
class Literal:
    dtype: DType
    value: bool | int | float


Operand: TypeAlias = Register | Literal


@dataclass(eq=False, slots=True)
class Buffer:
    """Flat memory: "global" (an argument, aligned to 16 bytes), "shared" by a group, or "local" to an item.

    Two global buffers overlap only if neither is written, or if the kernel says `aliased`.
    """

    dtype: DType  #: never bool
    space: str
    name: str = ""
    length: int = 0  #: of shared and local buffers
    written: bool = False
    alignment: int = 16  #: of a shared buffer


@dataclass(eq=False, slots=True)
class Compute:
    target: Register
    primitive: str
    args: tuple[Operand, ...]


@dataclass(eq=False, slots=True)
class Call:
    """A function of C's math library, by its float64 name, on float32 or float64 operands."""

    target: Register
    function: str
    args: tuple[Operand, ...]
    rough: bool = False  #: the result is rounded to half precision, so 14 good bits will do


@dataclass(eq=False, slots=True)
class Load:
    """Reads neighbouring elements in one access: 1, 2, 4, 8 or 16 of them, and at most 16 bytes.

    The index is a multiple of their number.
    """

    targets: tuple[Register, ...]
    buffer: Buffer
    index: Operand


@dataclass(eq=False, slots=True)
class Store:
    """The mirror of `Load`."""

    buffer: Buffer
    index: Operand
    values: tuple[Operand, ...]


@dataclass(eq=False, slots=True)
class Turn:
    """Copies a square of 8 by 8 elements, transposed, between buffers of one dtype. Only the CPU has it.

    Each side is given by where its lines start. The lines are stored from the last to the first.
    """

    target: Buffer
    target_lines: tuple[Operand, ...]
    source: Buffer
    source_lines: tuple[Operand, ...]


@dataclass(eq=False, slots=True)
class Atomic:
    """A relaxed read-modify-write of 32 or 64 bits in global or shared memory that gives the old value.

    Integers have "add", "min", "max", "and", "or", "xor", "exchange" and "cas" (expected, new).
    Floats have "add" and "exchange". With `bits`, an integer kind works on the bits of a float buffer.
    """

    target: Register
    kind: str
    buffer: Buffer
    index: Operand
    args: tuple[Operand, ...]
    bits: bool = False


@dataclass(eq=False, slots=True)
class Position:
    """Reads "local_id", "group_id", "group_size" or "group_count" into an integer register."""

    target: Register
    kind: str
    axis: int


@dataclass(eq=False, slots=True)
class Shuffle:
    """Takes `value` from a lane of the warp: the one that an operand names, or this lane's xor an int.

    All lanes take part. Only devices whose limits name a warp size have it.
    """

    target: Register
    value: Operand
    lane: Operand | int


@dataclass(eq=False, slots=True)
class Ballot:
    """Gives a uint32 with a bit for each lane's `flag`, on the terms of `Shuffle`."""

    target: Register
    flag: Operand


@dataclass(eq=False, slots=True)
class Peek:
    """Reads the shared memory of a group of the same cluster, which must still be running."""

    target: Register
    buffer: Buffer
    index: Operand
    group: Operand  #: its number within the cluster


@dataclass(eq=False, slots=True)
class Instruction:
    """One of those in `tensor_cores.py` or `batches.py`, which only some devices have."""

    name: str
    targets: tuple[Register, ...] = ()
    places: tuple[tuple[Buffer, Operand], ...] = ()  #: it writes no global memory
    args: tuple[Operand, ...] = ()


@dataclass(eq=False, slots=True)
class NativeGroup:
    """Runs one group of a routine's `NativeCall`, which writes only local buffers. Only the CPU has it."""

    entry: Operand  #: the address of the code. All operands are int64
    place: tuple[Operand, ...]  #: in the grid
    buffers: tuple[Buffer, ...]
    numbers: tuple[Operand, ...]


@dataclass(eq=False, slots=True)
class Barrier:
    """Waits for the whole group, and orders its accesses to shared and global memory."""

    cluster: bool = False  #: it does so for the whole cluster


@dataclass(eq=False, slots=True)
class LoadHint:
    """A hint for a GPU's compiler not to put off the loads before it until they are needed."""


@dataclass(eq=False, slots=True)
class Prefetch:
    """A hint for a CPU to bring an element into its cache. The index may lie outside the buffer."""

    buffer: Buffer
    index: Operand


@dataclass(eq=False, slots=True)
class Await:
    """Where an early kernel waits for those before it. One that has this lets its successor start at once.

    Every item reaches one. Until then it writes nothing, and reads nothing that a running kernel may write.
    """


@dataclass(eq=False, slots=True)
class Print:
    """Writes one line: text as it stands, operands as numbers."""

    pieces: tuple[str | Operand, ...]


@dataclass(eq=False, slots=True)
class Comment:
    """Text for the reader of the generated source, such as the user's line."""

    text: str


class Compound:
    """A statement that holds others."""

    __slots__ = ()
    body: list[Statement]


@dataclass(eq=False, slots=True)
class If(Compound):
    condition: Operand
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Block(Compound):
    """Runs its body once. It exists to be left early: by `continue`, or an inlined `return`."""

    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class FaultBlock(Block):
    """A block that records a fault as `Kernel` describes. A target may do that its own way instead."""

    number: int = 0  #: of the site, plus one
    details: tuple[Operand, ...] = ()  #: as int64


@dataclass(eq=False, slots=True)
class Loop(Compound):
    """Runs its body until it is left."""

    body: list[Statement] = field(default_factory=list)
    may_not_end: bool = False  #: a user wrote it, so no compiler may assume that it is left


@dataclass(eq=False, slots=True)
class For(Compound):
    """Counts from `start` while below `stop`. The step is positive, and the counter does not overflow.

    The body assigns none of the four.
    """

    counter: Register
    start: Operand
    stop: Operand
    step: Operand
    independent: bool = False  #: no iteration touches memory that another writes: a CPU should vectorize
    unroll: int = 0  #: a hint, in whole vectors where a CPU vectorizes; 0 leaves it to the compiler
    body: list[Statement] = field(default_factory=list)
    open_ended: bool = False  #: a user chose the bounds, so they say nothing about the size of the data


@dataclass(eq=False, slots=True)
class Leave:
    """Goes on after an enclosing statement."""

    scope: Block | Loop | For


Statement: TypeAlias = (
    Compute
    | Call
    | Load
    | Store
    | Turn
    | Atomic
    | Position
    | Shuffle
    | Ballot
    | Peek
    | Instruction
    | NativeGroup
    | Barrier
    | LoadHint
    | Prefetch
    | Await
    | Print
    | Comment
    | If
    | Block
    | Loop
    | For
    | Leave
)

#: Turns the integers that a work-item recorded with its fault into the exception to raise.
FaultSite: TypeAlias = Callable[[Sequence[int]], Exception]


@dataclass(eq=False)
class Kernel:
    """What one work-item runs.

    The arguments are the buffers, then the scalars. Scalars are 4 or 8 bytes wide and travel as one
    block of bytes, laid out like a C struct with no padding at its end.

    A kernel with `faults` has one more buffer and one more scalar, both last, which the runtime supplies:
    a table of uint32 words, and the index of this launch's zeroed record in it. The first item to fail
    claims the record's word 0 with its site's number plus one, and writes its details from word 2 on,
    each as an int64 (low word first).
    """

    name: str
    buffers: list[Buffer] = field(default_factory=list)
    scalars: list[Register] = field(default_factory=list)
    scratch: list[Buffer] = field(default_factory=list)  #: shared and local buffers
    body: list[Statement] = field(default_factory=list)
    group: tuple[int, int, int] | None = None  #: the size of every group, where it is known
    cluster: int = 1  #: this many neighbouring groups along the first axis run at the same time
    faults: list[FaultSite] = field(default_factory=list)
    aliased: bool = False
    #: A hint to launch it while the kernel before it ends. That costs it `restrict`, so it should load first.
    early: bool = False
    resident: int = 0  #: a hint to divide a multiprocessor's registers among this many groups

    def packer(self) -> struct.Struct:
        """Packs the scalars that the caller supplies."""
        supplied = self.scalars[:-1] if self.faults else self.scalars
        return struct.Struct("@" + "".join(scalar.dtype.char for scalar in supplied))

    def open_ended(self) -> bool:
        """Whether a group's running time may be out of all proportion to the memory that it is given."""
        return any(
            type(statement) in (Loop, Print) or (type(statement) is For and statement.open_ended)
            for statement in walk(self.body)
        )


def walk(body: Sequence[Statement]) -> list[Statement]:
    """Every statement, outer ones first."""
    found = []
    for statement in body:
        found.append(statement)
        if type(statement) is not Compute and isinstance(statement, Compound):  # the first test is quicker
            found += walk(statement.body)
            if isinstance(statement, If):
                found += walk(statement.otherwise)
    return found
